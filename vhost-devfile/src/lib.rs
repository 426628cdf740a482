// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `vhost-devfile` program, which forwards device files into a QEMU guest.
//!
//! `cmd` parses the command line, `supervisor` is the process that the user starts, and `worker` is
//! the process that serves one guest. Imports go only in that order. See
//! `docs/internals/architecture.md`.

mod cmd;
mod supervisor;
mod worker;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use devfile_base::{logging, sys};

use crate::cmd::args::Args;
use crate::cmd::config;
use crate::cmd::driver_vm::init;

/// The command line's definition, from which the manual page and completions are made.
pub fn command() -> clap::Command {
    Args::command()
}

fn run() -> anyhow::Result<ExitCode> {
    if init::is_this_process() {
        init::run();
    }
    let mut raw = std::env::args_os().skip(1).peekable();
    if raw.peek().is_some_and(|first| first == worker::FLAG) {
        return worker::run().map(|()| ExitCode::SUCCESS);
    }
    // vhost-user's conventions for back-end programs require that this flag makes the program
    // ignore all other arguments, valid or not.
    if raw.any(|argument| argument == "--print-capabilities") {
        let capabilities = serde_json::json!({ "type": "devfile", "features": [] });
        writeln!(std::io::stdout(), "{capabilities:#}")?;
        return Ok(ExitCode::SUCCESS);
    }
    let (matches, config) = config::parse(command(), std::env::args_os().collect())?;
    let mut args = Args::from_arg_matches(&matches)?;
    logging::init(args.log_level);
    if let Some(command) = args.command.take() {
        return command.run();
    }
    serve(args).map_err(|error| config.locate(error))?;
    Ok(ExitCode::SUCCESS)
}

fn serve(args: Args) -> anyhow::Result<()> {
    sys::machine::check()?;
    let log_level = args.log_level;
    supervisor::run(args.try_into()?, log_level)
}

/// The program's entry point, in all of its roles.
pub fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        logging::line(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}
