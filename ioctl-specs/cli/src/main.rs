// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `devfile-spec`: the command-line tools for writing and checking specs.

mod analyze;
mod check;
mod dump;
mod tracing;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, io};

use anyhow::{Context, Result};
use clap::Parser;
use devfile_spec::Spec;

/// Write, check and compile the ioctl specs of virtio-devfile
#[derive(Parser)]
#[command(name = "devfile-spec", version)]
enum Command {
    /// Draft a spec from a driver's source
    Analyze(analyze::Args),
    /// Validate specs, and list the commands of their headers that they leave out
    Check(check::Args),
    /// Run a program, and record its ioctls and what the drivers touch; needs root
    Trace(tracing::TraceArgs),
    /// Draft a spec from traces
    Learn(tracing::LearnArgs),
    /// Report what a program's drivers did that their specs do not declare
    Verify(tracing::VerifyArgs),
    /// Compile a spec, so that loading it needs no C compiler
    Compile {
        spec: PathBuf,
        /// Where to write the compiled spec
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Show a spec's table
    Dump {
        /// A shipped spec's name, or a file
        spec: PathBuf,
    },
}

fn find(name_or_file: &Path) -> Result<Spec> {
    let is_named = |spec: &Spec| name_or_file.as_os_str() == spec.table().name();
    match devfile_spec::builtin().into_iter().find(is_named) {
        Some(spec) => Ok(spec),
        None => Ok(devfile_spec::load(name_or_file)?),
    }
}

fn run(command: Command) -> Result<ExitCode> {
    let out = &mut io::stdout();
    let passed = match command {
        Command::Analyze(args) => analyze::run(args).map(|()| true)?,
        Command::Check(args) => check::run(args, out)?,
        Command::Trace(args) => return tracing::trace(args),
        Command::Learn(args) => tracing::learn(args, out).map(|()| true)?,
        Command::Verify(args) => tracing::verify(args, out)?,
        Command::Compile { spec, output } => {
            fs::write(&output, devfile_spec::load(&spec)?.to_bytes())
                .with_context(|| format!("cannot write {}", output.display()))?;
            true
        }
        Command::Dump { spec } => match dump::dump(&find(&spec)?, out) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => true,
            result => result
                .map(|()| true)
                .context("cannot write to standard output")?,
        },
    };
    Ok(ExitCode::from(u8::from(!passed)))
}

fn main() -> ExitCode {
    run(Command::parse()).unwrap_or_else(|error| {
        eprintln!("{error:#}");
        ExitCode::FAILURE
    })
}
