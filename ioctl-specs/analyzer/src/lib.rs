// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Drafts a spec from a driver's source. `docs/reference/analyzer.md` is the manual.
//!
//! `front` lowers what libclang has parsed to the `ir`. `commands` finds a handler's commands,
//! `run` interprets the handler for each on the symbolic values of `logic`, and `draft` turns the
//! copies and descriptors that it met into rules.

mod commands;
mod compare;
mod draft;
mod front;
mod hints;
mod index;
mod ir;
mod kernel;
mod logic;
mod program;
mod run;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, bail};
use devfile_spec_compiler::Spec;

pub use compare::Verdict;
pub use hints::Hints;
pub use kernel::Kernel;

use commands::Number;
use ir::{Name, short};
use program::Program;

/// The interpreter descends by recursion through calls, expressions and conditions.
const STACK_SIZE: usize = 1 << 30;

pub struct Request<'a> {
    pub kernel: &'a Kernel,
    /// The first has the handler, or the `file_operations` that name it.
    pub files: &'a [PathBuf],
    /// Needed if the first file has no `file_operations` with a handler, or several.
    pub handler: Option<&'a str>,
    pub hints: &'a Hints,
    /// The draft's name, and where it will be.
    pub name: &'a str,
    pub path: &'a Path,
    pub compare_with: Option<&'a Spec>,
    pub progress: &'a (dyn Fn(&str) + Sync),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The rule.
    Resolved(String),
    /// The file, the line and the reason.
    Unresolved(String),
    AlwaysFails,
}

/// What has been found out about one line of the draft.
#[derive(Clone, Debug)]
pub struct Report {
    pub name: String,
    pub outcome: Outcome,
    /// The driver copies through an address that it has read from the caller.
    pub is_nested: bool,
    /// What the rule takes for granted, and a reader should check.
    pub notes: Vec<String>,
    pub verdict: Option<Verdict>,
}

pub struct Draft {
    pub text: String,
    /// Why the compiler does not accept it on this machine.
    pub problem: Option<String>,
    pub commands: Vec<Report>,
    /// Where the driver may have commands besides these.
    pub gaps: Vec<String>,
}

struct Command {
    number: Number,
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
    let hinted = request
        .hints
        .sources
        .iter()
        .map(|file| kernel.source.join(file));
    let mut files = Vec::new();
    for file in request.files.iter().cloned().chain(hinted) {
        let file =
            fs::canonicalize(&file).with_context(|| format!("cannot find {}", file.display()))?;
        files.push((program.read(&file)?, file.to_string_lossy().into_owned()));
    }
    let (variables, file) = files.first().context("name the driver's file")?;
    let handler = find_handler(&mut program, variables, file, request.handler)?;

    let survey = commands::survey(&mut program, &handler, file)?;
    let mut analysis = Analysis {
        handler: short(&handler).to_owned(),
        file: file.clone(),
        commands: Vec::new(),
        gaps: survey.gaps,
    };
    for number in survey.numbers {
        (request.progress)(&number.name);
        analysis
            .commands
            .push(draft::command(&mut program, &handler, number));
    }
    let unnamed = survey.unnamed.iter().map(|(value, place)| Report {
        name: format!("{value:#x}"),
        outcome: Outcome::Unresolved(kernel.relative(&format!(
            "{place}: no macro in a header names the command {value:#x}"
        ))),
        is_nested: false,
        notes: Vec::new(),
        verdict: None,
    });
    let unnamed: Vec<_> = unnamed.collect();
    let gaps: Vec<_> = analysis
        .gaps
        .iter()
        .map(|gap| kernel.relative(gap))
        .collect();
    analysis
        .gaps
        .extend(unnamed.iter().filter_map(|report| match &report.outcome {
            Outcome::Unresolved(why) => Some(why.clone()),
            _ => None,
        }));
    let (text, spec) = draft::text::draft(&mut analysis, request.name, request.path);

    let report = |command: Command| Report {
        verdict: request
            .compare_with
            .and_then(|other| compare::compare(&command, spec.as_ref().ok()?, other)),
        notes: command
            .notes
            .iter()
            .map(|note| kernel.relative(note))
            .collect(),
        outcome: match command.outcome {
            Outcome::Unresolved(why) => Outcome::Unresolved(kernel.relative(&why)),
            outcome => outcome,
        },
        is_nested: command.is_nested,
        name: command.number.name,
    };
    let shorten = |line: &str| {
        if line.starts_with("include ") {
            line.to_owned()
        } else {
            kernel.relative(line)
        }
    };
    Ok(Draft {
        text: text.split_inclusive('\n').map(shorten).collect(),
        commands: analysis
            .commands
            .into_iter()
            .map(report)
            .chain(unnamed)
            .collect(),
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
            program.find_descriptions(variables, operations);
            handler.clone()
        }
        (None, Some(wanted)) => program.named(wanted, file).unwrap_or(wanted.into()),
        (None, None) => bail!(
            "{file} has no file_operations with an unlocked_ioctl: name that file first, or the function with --handler"
        ),
    };
    match program.function(&name, file) {
        Ok(function) if function.parameters.len() == 3 => Ok(name),
        Ok(_) => bail!(
            "{}() is no ioctl handler: name one that takes a file, a command and an argument",
            short(&name)
        ),
        Err(reason) => bail!(
            "the handler is {}(), {reason}: name its file too",
            short(&name)
        ),
    }
}
