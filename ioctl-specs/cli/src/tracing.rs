// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `devfile-spec trace`, `verify` and `learn`: the commands that record and use traces of real
//! ioctls.

use std::ffi::OsString;
use std::fs;
use std::io::{BufWriter, ErrorKind, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, ensure};
use devfile_spec::input;
use devfile_spec::survey::Survey;
use devfile_tracer::learn::Learner;
use devfile_tracer::record::record;
use devfile_tracer::trace::{self, Record, Writer};
use devfile_tracer::verify::Verifier;
use tempfile::NamedTempFile;

#[derive(clap::Args)]
pub struct TraceArgs {
    /// Record only this node, and the descriptors that it makes; may repeat [default: all nodes]
    #[arg(long, value_name = "PATH")]
    device: Vec<PathBuf>,
    /// Where to write the trace
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct VerifyArgs {
    /// A file or a shipped spec's name, to be chosen before the others; may repeat
    #[arg(long, value_name = "SPEC")]
    spec: Vec<PathBuf>,
    /// With COMMAND, verify only this node; may repeat [default: all that a spec matches]
    #[arg(long, value_name = "PATH", conflicts_with = "trace")]
    device: Vec<PathBuf>,
    /// Files that `trace` wrote
    #[arg(required_unless_present = "command", conflicts_with = "command")]
    trace: Vec<PathBuf>,
    /// A program to trace now, and its arguments
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct LearnArgs {
    /// Files that `trace` wrote
    #[arg(required = true)]
    trace: Vec<PathBuf>,
    /// A header that names the ioctls, as linux/rtc.h or ./own.h; may repeat
    #[arg(long, value_name = "HEADER")]
    include: Vec<String>,
    /// The node to learn, as rtc0, if the traces have several
    #[arg(long, value_name = "NAME")]
    device: Option<PathBuf>,
    /// Where to write the draft; the spec is named after the file
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Replace files that exist
    #[arg(long)]
    force: bool,
}

fn run(words: &[OsString], nodes: &[PathBuf], each: &mut dyn FnMut(Record)) -> Result<ExitStatus> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    record(command, nodes, each)
}

/// Returns the traced program's exit code.
pub fn trace(args: TraceArgs) -> Result<ExitCode> {
    let output = args.output;
    let unwritable = || format!("cannot write {}", output.display());
    ensure!(
        !fs::symlink_metadata(&output).is_ok_and(|old| !old.is_file()),
        "{} is not a regular file: name another output",
        output.display()
    );
    // A temporary file is readable only by its owner. That suits a trace, which holds the data that
    // the program and the driver exchanged.
    let directory = output.parent().unwrap_or(Path::new(""));
    let file = NamedTempFile::new_in(Path::new(".").join(directory)).with_context(unwritable)?;
    let mut writer = Writer::new(BufWriter::new(file.as_file()))?;
    let (mut failure, mut calls, mut lost) = (None, 0u64, 0);
    let status = run(&args.command, &args.device, &mut |record| {
        match record {
            Record::Ioctl(_) => calls += 1,
            Record::End { lost: count, .. } => lost = count,
            _ => {}
        }
        if failure.is_none() {
            failure = writer.write(&record).err();
        }
    })?;
    failure.map_or(Ok(()), Err).with_context(unwritable)?;
    drop(writer);
    ensure!(
        calls > 0 || !output.exists(),
        "no ioctl was recorded, so {} stays as it was",
        output.display()
    );
    file.persist(&output).with_context(unwritable)?;
    ensure!(
        lost == 0,
        "the tracer lost {lost} events: trace less at a time, on a quiet machine"
    );
    eprintln!("{}: ioctls recorded: {calls}", output.display());
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code
        .and_then(|code| u8::try_from(code).ok())
        .unwrap_or(1)
        .into())
}

pub fn verify(args: VerifyArgs, out: &mut impl Write) -> Result<bool> {
    let own = args.spec.iter().map(|name| crate::find(name));
    let mut verifier = Verifier::new(own.collect::<Result<_>>()?);
    for (index, path) in args.spec.iter().enumerate() {
        let text = input::read(path, input::MAX_TEXT_SIZE).unwrap_or_default();
        let survey = Survey::new(&String::from_utf8_lossy(&text), path);
        // Without headers, as for a compiled spec, the report shows ioctl numbers in place of
        // names.
        let commands = survey.and_then(|survey| survey.commands());
        for command in commands.unwrap_or_default() {
            verifier.name(index, command.number, command.name);
        }
    }
    for path in &args.trace {
        trace::read(path, &mut |record| verifier.take(&record))?;
    }
    if !args.command.is_empty() {
        run(&args.command, &args.device, &mut |record| {
            verifier.take(&record)
        })?;
    }
    write!(out, "{verifier}")?;
    Ok(verifier.passed())
}

pub fn learn(args: LearnArgs, out: &mut impl Write) -> Result<()> {
    let name = args.device.as_deref().and_then(Path::file_name);
    let mut learner = Learner::new(name.map(|name| name.to_string_lossy().into_owned()));
    for path in &args.trace {
        trace::read(path, &mut |record| learner.take(record))?;
    }
    let files = learner.draft(&args.include, &args.output)?;
    for file in &files {
        let is_absent =
            fs::symlink_metadata(&file.path).is_err_and(|e| e.kind() == ErrorKind::NotFound);
        ensure!(
            is_absent || args.force,
            "{} exists: name another output, or add --force",
            file.path.display()
        );
    }
    for file in &files {
        let name = file.path.display();
        fs::write(&file.path, &file.text).with_context(|| format!("cannot write {name}"))?;
        writeln!(out, "{name}: {}", file.summary)?;
    }
    Ok(())
}
