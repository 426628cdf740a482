// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Forwards device files into a QEMU guest; see `docs/architecture.md`.

mod catalog;
mod channel;
mod cli;
mod config;
mod control;
mod doctor;
mod driver_vm;
mod engine;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod host;
mod identity;
mod inventory;
mod launcher;
mod libvirt;
mod limits;
mod list;
mod local_site;
mod logging;
mod message;
mod monitor;
mod node;
mod output;
mod policy;
mod relay;
mod roster;
mod sandbox;
mod sharing;
mod status;
mod supervisor;
mod sys;
mod transport;
mod worker;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};

/// The command line's definition, from which the manual page and completions are made.
pub fn command() -> clap::Command {
    cli::Args::command()
}

fn run() -> anyhow::Result<ExitCode> {
    if launcher::init::is_this_process() {
        launcher::init::run();
    }
    let mut raw = std::env::args_os().skip(1).peekable();
    if raw.peek().is_some_and(|first| first == worker::FLAG) {
        return worker::run().map(|()| ExitCode::SUCCESS);
    }
    // The back-end conventions want all other arguments ignored, valid or not.
    if raw.any(|argument| argument == "--print-capabilities") {
        let capabilities = serde_json::json!({ "type": "devfile", "features": [] });
        writeln!(std::io::stdout(), "{capabilities:#}")?;
        return Ok(ExitCode::SUCCESS);
    }
    let (matches, config) = config::parse(command(), std::env::args_os().collect())?;
    let mut args = cli::Args::from_arg_matches(&matches)?;
    logging::init(args.log_level);
    if let Some(command) = args.command.take() {
        return command.run();
    }
    serve(args).map_err(|error| config.locate(error))?;
    Ok(ExitCode::SUCCESS)
}

fn serve(args: cli::Args) -> anyhow::Result<()> {
    let log_level = args.log_level;
    supervisor::run(args.try_into()?, log_level)
}

/// The whole program.
pub fn main() -> ExitCode {
    match run() {
        Ok(code) => code,
        Err(error) => {
            logging::line(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
