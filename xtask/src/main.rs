// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Builds, tests and demonstrates virtio-devfile. docs/internals/testing.md is the manual.

mod agent;
mod analyze;
mod bench;
mod build;
mod cache;
mod checkout;
mod cmd;
mod demo;
mod footprint;
mod fuzz;
mod kvm;
mod lint;
mod package;
mod record;
mod report;
mod rig;
mod setup;
mod supervised;
mod system;
mod test;
mod vm;

use std::process::ExitCode;

use clap::Parser;

/// Builds, tests and demonstrates virtio-devfile
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Use a driver VM's camera, gamepad and serial port from a guest
    Demo,
    /// Run the lints, the unit tests and the system tests
    Test(test::Args),
    /// Run a command in a guest that has forwarded devices
    Vm(vm::Args),
    /// Measure forwarding against this machine's floors, and against devices built for one class
    Bench(bench::Args),
    /// Inflict many faults under load, and check that nothing leaks
    Soak(system::soak::Args),
    /// Analyse real drivers, and compare the drafts with the shipped specs
    Analyze(analyze::Args),
    /// Measure the memory and idle CPU of a driver VM
    Footprint(footprint::Args),
    /// Fuzz the parsers of the daemon and of the guest driver
    Fuzz(fuzz::Args),
    /// Build QEMU, the modules and the daemon, and print where they are
    Build,
    /// Build Debian packages of the daemon, the guest driver and QEMU
    Package,
    /// Export the KVM series for `git am`, build its modules, and print where they are
    Kvm,
    /// Runs a QMP command, for a rig whose monitors are in its outer VM
    #[command(hide = true)]
    Qmp(rig::qmp::Args),
    #[command(hide = true)]
    Agent(agent::Args),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Demo => demo::run(),
        Command::Test(args) => return test::run(args),
        Command::Vm(args) => return vm::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Soak(args) => system::soak::run(&args),
        Command::Analyze(args) => analyze::run(args),
        Command::Footprint(args) => footprint::run(args),
        Command::Fuzz(args) => fuzz::run(args),
        Command::Build => build::run(),
        Command::Package => package::run(),
        Command::Kvm => kvm::run(),
        Command::Qmp(args) => rig::qmp::run(&args),
        Command::Agent(args) => agent::run(args),
    };
    if let Err(error) = &result {
        eprintln!("xtask: {error:#}");
    }
    ExitCode::from(u8::from(result.is_err()))
}
