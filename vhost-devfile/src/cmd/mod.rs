// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The command line: the daemon's options, its configuration file, and each subcommand.

pub mod args;
pub mod config;
mod doctor;
pub mod driver_vm;
mod guest;
mod libvirt;
mod list;
mod output;
mod qemu;
mod restrictions;
mod sharing;
mod status;

use std::process::ExitCode;

use clap::Subcommand;

/// The subcommands. Without one, the program is the daemon.
#[derive(Subcommand)]
pub enum Command {
    /// Forward devices to a libvirt domain
    Libvirt(libvirt::Args),
    /// List this machine's nodes, and the specs that cover them
    List(list::Args),
    /// Check QEMU, the kernel and permissions, and say how to fix what is wrong
    Doctor(doctor::Args),
    /// Show a running daemon's guests, open files, mappings, operations and refusals
    Status(status::Args),
    /// Add or remove a guest of a running daemon, or bring one to the foreground
    Guest(guest::Args),
    /// Build and run a driver VM
    #[command(subcommand)]
    DriverVm(driver_vm::Command),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Libvirt(args) => libvirt::run(args).map(|()| ExitCode::SUCCESS),
            Self::List(args) => list::run(&args),
            Self::Doctor(args) => doctor::run(&args),
            Self::Status(args) => status::run(&args),
            Self::Guest(args) => guest::run(args).map(|()| ExitCode::SUCCESS),
            Self::DriverVm(command) => command.run().map(|()| ExitCode::SUCCESS),
        }
    }
}
