// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vhost-devfile driver-vm`: makes a driver VM's image, and keeps the VM running. See
//! `docs/user/driver-vm.md`.

mod build;
pub mod image;
pub mod init;
mod nic;
pub mod run;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a driver VM's image from a list of kernel modules
    Build(build::Args),
    /// Start a driver VM, and restart it when it fails
    Run(Box<run::Args>),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        anyhow::ensure!(
            cfg!(target_arch = "x86_64"),
            "driver-vm makes only x86-64 machines: forward the device from this host with --device"
        );
        match self {
            Self::Build(args) => build::run(&args),
            Self::Run(args) => run::run(&args),
        }
    }
}
