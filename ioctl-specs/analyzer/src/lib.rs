// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Drafts a spec from a driver's source. `docs/reference/analyzer.md` is the manual.
//!
//! `frontend` lowers libclang's syntax tree to the `ir`. `commands` finds the commands that an
//! ioctl handler accepts. `symex` executes the handler symbolically for each command, using the
//! terms and conditions of `logic`. `draft` turns the copies and descriptors found there into
//! rules.

mod commands;
mod compare;
mod draft;
mod frontend;
mod hints;
mod ir;
mod kernel;
mod logic;
mod program;
mod source_index;
mod symex;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, bail};
use devfile_spec_compiler::Spec;

pub use compare::Verdict;
pub use hints::Hints;
pub use kernel::Kernel;

use commands::IoctlNumber;
use ir::{Name, short};
use program::Program;

/// The executor recurses through calls, expressions and conditions, so it needs a large stack.
const STACK_SIZE: usize = 1 << 30;

pub struct Request<'a> {
    pub kernel: &'a Kernel,
    /// The driver's C files. The first has the handler, or the `file_operations` that names it.
    pub files: &'a [PathBuf],
    /// Needed if the first file has no `file_operations` with a handler, or several.
    pub handler: Option<&'a str>,
    pub hints: &'a Hints,
    /// The draft's spec name. `path` is where the draft will be written.
    pub name: &'a str,
    pub path: &'a Path,
    pub compare_with: Option<&'a Spec>,
    pub progress: &'a (dyn Fn(&str) + Sync),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Holds the text of the rule.
    Resolved(String),
    /// Holds the file, the line and the reason why no rule could be derived.
    Unresolved(String),
    AlwaysFails,
}

/// The result for one command, which is one `ioctl` line of the draft.
#[derive(Clone, Debug)]
pub struct Report {
    pub name: String,
    pub outcome: Outcome,
    /// The driver copies through an address that it has read from the caller.
    pub is_nested: bool,
    /// Assumptions behind the rule, which a reader should check.
    pub notes: Vec<String>,
    pub verdict: Option<Verdict>,
}

pub struct Draft {
    pub text: String,
    /// Why the spec compiler rejects the draft on this machine, if it does.
    pub problem: Option<String>,
    pub commands: Vec<Report>,
    /// Places in the source that may handle further commands, which could not be found.
    pub gaps: Vec<String>,
}

struct Command {
    number: IoctlNumber,
    outcome: Outcome,
    is_nested: bool,
    notes: Vec<String>,
    headers: BTreeSet<Rc<str>>,
}

struct Analysis {
    handler: String,
    file: String,
    commands: Vec<Command>,
    gaps: Vec<String>,
}

pub fn analyze(request: &Request) -> Result<Draft> {
    thread::scope(|scope| {
        let worker = thread::Builder::new()
            .stack_size(STACK_SIZE)
            .spawn_scoped(scope, || make_draft(request));
        worker
            .context("cannot start a thread")?
            .join()
            .map_err(|_| anyhow!("report this bug in the analyser"))?
    })
}

fn make_draft(request: &Request) -> Result<Draft> {
    let kernel = request.kernel;
    let mut program = Program::new(kernel, request.hints, request.progress)?;
    let hinted = request.hints.sources.iter();
    let hinted = hinted.map(|file| kernel.source.join(file));
    let mut files = Vec::new();
    for file in request.files.iter().cloned().chain(hinted) {
        let file =
            fs::canonicalize(&file).with_context(|| format!("cannot find {}", file.display()))?;
        files.push((program.read(&file)?, file.to_string_lossy().into_owned()));
    }
    let (variables, file) = files.first().context("name the driver's file")?;
    let handler = find_handler(&mut program, variables, file, request.handler)?;

    let discovery = commands::discover(&mut program, &handler, file)?;
    let relative = |texts: &[String]| texts.iter().map(|text| kernel.relative(text)).collect();
    let gaps = relative(&discovery.gaps);
    let mut analysis = Analysis {
        handler: short(&handler).to_owned(),
        file: file.clone(),
        commands: Vec::new(),
        gaps: discovery.gaps,
    };
    for number in discovery.numbers {
        (request.progress)(&number.name);
        analysis
            .commands
            .push(draft::command(&mut program, &handler, number));
    }
    let mut unnamed = Vec::new();
    for (value, location) in discovery.unnamed {
        let why = kernel.relative(&format!(
            "{location}: no macro in a header names the command {value:#x}"
        ));
        analysis.gaps.push(why.clone());
        unnamed.push(Report {
            name: format!("{value:#x}"),
            outcome: Outcome::Unresolved(why),
            is_nested: false,
            notes: Vec::new(),
            verdict: None,
        });
    }
    let (text, spec) = draft::emit::draft(&mut analysis, request.name, request.path);

    let report = |command: Command| Report {
        verdict: request
            .compare_with
            .and_then(|other| compare::compare(&command, spec.as_ref().ok()?, other)),
        notes: relative(&command.notes),
        outcome: match command.outcome {
            Outcome::Unresolved(why) => Outcome::Unresolved(kernel.relative(&why)),
            outcome => outcome,
        },
        is_nested: command.is_nested,
        name: command.number.name,
    };
    let shorten = |line: &str| match line.starts_with("include ") {
        true => line.to_owned(),
        false => kernel.relative(line),
    };
    let reports = analysis.commands.into_iter().map(report);
    Ok(Draft {
        text: text.split_inclusive('\n').map(shorten).collect(),
        commands: reports.chain(unnamed).collect(),
        gaps,
        problem: spec.err(),
    })
}

fn find_handler(
    program: &mut Program,
    variables: &[Name],
    file: &str,
    wanted: Option<&str>,
) -> Result<Name> {
    let mut found = program.handlers(variables);
    found.retain(|(handler, _)| wanted.is_none_or(|wanted| short(handler) == wanted));
    let names: BTreeSet<_> = found.iter().map(|(handler, _)| short(handler)).collect();
    if names.len() > 1 {
        bail!(
            "{file} has several handlers: choose one of {} with --handler",
            Vec::from_iter(names).join(", ")
        );
    }
    let name = match (found.first(), wanted) {
        (Some((handler, operations)), _) => {
            program.find_driver_structs(variables, operations);
            handler.clone()
        }
        (None, Some(wanted)) => program.named(wanted, file).unwrap_or(wanted.into()),
        (None, None) => bail!(
            "{file} has no file_operations with an unlocked_ioctl: name that file first, or the function with --handler"
        ),
    };
    let short = short(&name);
    match program.function(&name, file) {
        Ok(function) if function.parameters.len() == 3 => Ok(name),
        Ok(_) => bail!(
            "{short}() is no ioctl handler: name one that takes a file, a command and an argument"
        ),
        Err(reason) => bail!("the handler is {short}(), {reason}: name its file too"),
    }
}
