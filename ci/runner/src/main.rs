// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The tests and measurements of `cargo xtask`, which builds this program and hands over to it.

mod analyze;
mod bench;
mod footprint;
mod lint;
mod record;
mod runner;
mod soak;
mod system;
mod unit;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use xtask::setup::versions::VersionArgs;
use xtask::{RigCommand, checkout};

use crate::record::Record;
use crate::runner::{Runner, Selection};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Run the lints, the unit tests and the system tests
    Test(TestArgs),
    /// Measure forwarding against this machine's floors, and against devices built for one class
    Bench(bench::Args),
    /// Inflict many faults under load, and check that nothing leaks
    Soak(soak::Args),
    /// Analyse real drivers, and compare the drafts with the shipped specs
    Analyze(analyze::Args),
    /// Measure the memory and idle CPU of a driver VM
    Footprint(footprint::Args),
    #[command(flatten)]
    Rig(RigCommand),
}

#[derive(clap::Args)]
struct TestArgs {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    versions: VersionArgs,
}

fn main() -> ExitCode {
    xtask::exit_code(match Command::parse() {
        Command::Test(args) => match test(args) {
            Ok(passed) => return ExitCode::from(u8::from(!passed)),
            Err(error) => Err(error),
        },
        Command::Bench(args) => bench::run(args),
        Command::Soak(args) => soak::run(&args),
        Command::Analyze(args) => analyze::run(args),
        Command::Footprint(args) => footprint::run(args),
        Command::Rig(command) => return command.run(),
    })
}

/// Returns whether the run has passed.
fn test(args: TestArgs) -> Result<bool> {
    let start = Instant::now();
    let versions = args.versions.versions();
    let path = checkout::target_dir()?.join("test-record.jsonl");
    let record = Record::open(path, &checkout::top(), &format!("{versions:?}"))?;
    let mut runner = Runner::new(args.selection, record);
    lint::run(&mut runner);
    runner.stage("unit", unit::run);
    runner.stage("system", |runner| system::run(runner, versions));
    println!("the run took {} s", start.elapsed().as_secs());
    Ok(runner.finish())
}
