// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Measures the daemon at native speed, and prints the rows as JSON; see `docs/internals/performance.md`.

mod floor;
mod measure;
mod rows;
mod sharing;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;

use floor::PingPong;
use rows::Bench;

/// Measures vhost-devfile through its vhost-user socket, with no VM.
#[derive(Parser)]
struct Arguments {
    /// Measure only the rows whose names contain this
    #[arg(default_value = "")]
    filter: String,

    /// The vhost-devfile binary; use a release build
    #[arg(long, value_name = "PATH", required_unless_present = "echo")]
    daemon: Option<PathBuf>,

    /// How often to measure each thing
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,

    /// Be the echo process of a ping-pong
    #[arg(long, hide = true)]
    echo: Option<PingPong>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let Some(kind) = arguments.echo {
        return floor::echo(kind);
    }
    let daemon = arguments.daemon.context("--daemon is missing")?;
    let bench = Bench::new(daemon, arguments.runs)?;
    let mut rows = Vec::new();
    for (name, measure) in rows::ALL {
        if name.contains(&arguments.filter) {
            eprintln!("measuring {name}");
            rows.push(bench.row(name, *measure).context(*name)?);
        }
    }
    Ok(serde_json::to_writer(std::io::stdout(), &rows)?)
}
