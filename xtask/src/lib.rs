// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Builds virtio-devfile and its VMs' system, and launches VMs. `cargo xtask` is made of this
//! library, and the system tests in ci/ use it too.

pub mod agent;
pub mod cache;
pub mod checkout;
pub mod cmd;
pub mod package;
pub mod portable;
pub mod rig;
pub mod setup;
pub mod spec_abi;
mod vm;

use std::process::ExitCode;

use anyhow::Result;

/// The subcommands that a program must have in order to launch VMs. A rig runs the current
/// executable as its agent, both on this machine and in each VM.
#[derive(clap::Subcommand)]
pub enum RigCommand {
    /// Run a command in a guest that has forwarded devices
    Vm(vm::Args),
    /// Runs a QMP command, for a rig whose monitors are in its outer VM
    #[command(hide = true)]
    Qmp(rig::qmp::Args),
    #[command(hide = true)]
    Agent(agent::Args),
}

impl RigCommand {
    pub fn run(self) -> ExitCode {
        match self {
            Self::Vm(args) => vm::run(args),
            Self::Qmp(args) => exit_code(rig::qmp::run(&args)),
            Self::Agent(args) => exit_code(agent::run(args)),
        }
    }
}

/// Prints a subcommand's error, if there is one.
pub fn exit_code(result: Result<()>) -> ExitCode {
    if let Err(error) = &result {
        eprintln!("xtask: {error:#}");
    }
    ExitCode::from(u8::from(result.is_err()))
}
