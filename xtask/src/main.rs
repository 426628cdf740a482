// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask`. docs/internals/testing.md is the manual.

mod build;
mod demo;
mod fuzz;
mod kvm;

use std::env;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use xtask::{RigCommand, checkout, package, portable, spec_abi};

/// Builds, tests and demonstrates virtio-devfile
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Use a driver VM's camera, gamepad and serial port from a guest
    Demo(demo::Args),
    /// Run the lints, the unit tests and the system tests
    Test(RunnerArgs),
    #[command(flatten)]
    Rig(RigCommand),
    /// Measure forwarding against this machine's floors, and against devices built for one class
    Bench(RunnerArgs),
    /// Inflict many faults under load, and check that nothing leaks
    Soak(RunnerArgs),
    /// Analyse real drivers, and compare the drafts with the shipped specs
    Analyze(RunnerArgs),
    /// Measure the memory and idle CPU of a driver VM
    Footprint(RunnerArgs),
    /// Fuzz the parsers of the daemon and of the guest driver
    Fuzz(fuzz::Args),
    /// Build QEMU, the modules and the daemon, and print where they are
    Build,
    /// Build a static daemon, a tarball of the guest driver, and Debian packages
    Package {
        /// Build only the first two, which suit any distribution and need no QEMU
        #[arg(long)]
        portable: bool,
        /// Leave out the package of our QEMU, which takes most of the time
        #[arg(long, conflicts_with = "portable")]
        no_qemu: bool,
    },
    /// Build the packages of the daemon and the guest driver, and install the daemon's
    Install,
    /// Export the KVM series for `git am`, build its modules, and print where they are
    Kvm,
    /// Update the constants and layouts from which the built-in specs are compiled
    Specs,
}

// Accepts anything, even --help, because the program in ci/runner parses these command lines.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct RunnerArgs {
    /// Give --help for a list
    #[arg(allow_hyphen_values = true)]
    options: Vec<std::ffi::OsString>,
}

fn main() -> ExitCode {
    use Command::*;
    xtask::exit_code(match Command::parse() {
        Demo(args) => demo::run(args),
        Test(_) | Bench(_) | Soak(_) | Analyze(_) | Footprint(_) => exec_runner(),
        Rig(command) => return command.run(),
        Fuzz(args) => fuzz::run(args),
        Build => build::run(),
        Package { portable: true, .. } => portable::run(),
        Package { no_qemu, .. } => portable::run().and_then(|()| package::run(no_qemu)),
        Install => package::install(),
        Kvm => kvm::run(),
        Specs => spec_abi::update(),
    })
}

/// Builds ci/runner and replaces this process with it, keeping the arguments and the directory.
fn exec_runner() -> Result<()> {
    let error = checkout::cargo()
        .current_dir(env::current_dir()?)
        .args(["run", "--quiet", "--manifest-path"])
        .arg(checkout::top().join("ci/runner/Cargo.toml"))
        .arg("--")
        .args(env::args_os().skip(1))
        .exec();
    Err(error).context("cannot run cargo")
}
