// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `devfile-spec analyze`: drafts a spec from a driver's source.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use devfile_spec_analyzer::{Draft, Hints, Kernel, Outcome, Report, Request, Verdict, analyze};
use devfile_table::format::{NAME_SIZE, is_name};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// The C file with the driver's file_operations, then any others that it needs
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Write the draft to this new file [default: standard output]
    #[arg(short, long, value_name = "SPEC")]
    output: Option<PathBuf>,
    /// Overwrite that file
    #[arg(long, requires = "output")]
    force: bool,
    /// A build directory, a linux-headers directory or a compile_commands.json [default: the
    /// source if it is configured, or else its version's headers in /usr/src]
    #[arg(long, value_name = "PATH")]
    build: Option<PathBuf>,
    /// The kernel's source, for a driver outside of it [default: the tree around FILE]
    #[arg(long, value_name = "DIR")]
    source: Option<PathBuf>,
    /// The ioctl handler, if FILE has none in a file_operations, or several
    #[arg(long, value_name = "FUNCTION")]
    handler: Option<String>,
    /// What function pointers point to [default: NAME.hints, if that is beside the draft]
    #[arg(long, value_name = "FILE")]
    hints: Option<PathBuf>,
    /// A flag that the driver is compiled with, such as -I or -D. Repeats
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    cflag: Vec<String>,
    /// Say where the draft differs from this spec: a shipped one's name, or a file
    #[arg(long, value_name = "SPEC")]
    compare: Option<PathBuf>,
    /// Also write each command's outcome to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(output) = args.output.as_ref().filter(|_| !args.force) {
        ensure!(
            !output.exists(),
            "{} exists, and may have your changes: add --force to overwrite it",
            output.display()
        );
    }
    let beside = args.output.as_ref().map(|it| it.with_extension("hints"));
    let hints = args.hints.or(beside.filter(|hints| hints.exists()));
    let hints = hints.map_or(Ok(Hints::default()), |path| Hints::load(&path))?;
    let other = args.compare.as_deref().map(crate::find).transpose()?;
    let kernel = Kernel::find(
        &args.files[0],
        args.source.as_deref(),
        args.build.as_deref(),
        &args.cflag,
    )?;

    let show = |doing: &str| {
        if io::stderr().is_terminal() {
            eprint!("\r\x1b[K{doing}");
        }
    };
    let draft = analyze(&Request {
        kernel: &kernel,
        files: &args.files,
        handler: args.handler.as_deref(),
        hints: &hints,
        name: &spec_name(args.output.as_ref().unwrap_or(&args.files[0])),
        path: args.output.as_deref().unwrap_or(Path::new("draft.spec")),
        compare_with: other.as_ref(),
        progress: &show,
    });
    show("");
    let draft = draft?;

    match &args.output {
        Some(output) => fs::write(output, &draft.text)
            .with_context(|| format!("cannot write {}", output.display()))?,
        None => match io::stdout().write_all(draft.text.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            result => result.context("cannot write to standard output")?,
        },
    }
    if let Some(path) = &args.json {
        let file =
            File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        serde_json::to_writer_pretty(file, &Vec::from_iter(draft.commands.iter().map(to_json)))?;
    }
    summarize(&draft, other.is_some());
    draft
        .problem
        .map_or(Ok(()), |problem| Err(anyhow!(problem)))
}

fn spec_name(file: &Path) -> String {
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    let allowed = |c: char| if is_name(&c.to_string()) { c } else { '_' };
    stem.chars().map(allowed).take(NAME_SIZE - 1).collect()
}

fn to_json(command: &Report) -> serde_json::Value {
    let (outcome, text) = match &command.outcome {
        Outcome::Resolved(rule) => ("resolved", Some(rule)),
        Outcome::Unresolved(why) => ("unresolved", Some(why)),
        Outcome::AlwaysFails => ("always-fails", None),
    };
    let (verdict, differences) = match &command.verdict {
        None => (None, Vec::new()),
        Some(Verdict::Agrees) => (Some("agrees"), Vec::new()),
        Some(Verdict::Refused) => (Some("refused"), Vec::new()),
        Some(Verdict::Differs(differences)) => (Some("differs"), Vec::from_iter(differences)),
    };
    json!({
        "name": command.name,
        "outcome": outcome,
        "text": text,
        "nested": command.is_nested,
        "notes": command.notes,
        "verdict": verdict,
        "differences": differences,
    })
}

fn summarize(draft: &Draft, is_compared: bool) {
    for command in &draft.commands {
        let name = &command.name;
        match (&command.outcome, &command.verdict) {
            (Outcome::Unresolved(why), _) => eprintln!("{name} is refused: {why}"),
            (_, Some(Verdict::Differs(differences))) => {
                for difference in differences {
                    eprintln!("{name} differs: {difference}");
                }
            }
            (_, Some(Verdict::Refused)) => eprintln!("{name} is refused by the other spec"),
            _ => {}
        }
    }
    for gap in &draft.gaps {
        eprintln!("there may be more commands: {gap}");
    }
    let count = |is_it: fn(&Report) -> bool| draft.commands.iter().filter(|it| is_it(it)).count();
    eprint!(
        "{} commands: {} resolved, {} refused, {} that always fail",
        draft.commands.len(),
        count(|command| matches!(command.outcome, Outcome::Resolved(_))),
        count(|command| matches!(command.outcome, Outcome::Unresolved(_))),
        count(|command| command.outcome == Outcome::AlwaysFails),
    );
    if is_compared {
        eprint!(
            "; {} agree",
            count(|command| command.verdict == Some(Verdict::Agrees))
        );
    }
    eprintln!();
}
