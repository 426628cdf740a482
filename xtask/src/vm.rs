// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask vm`: boots a rig and runs the user's command in its guests.

use std::ffi::OsString;
use std::io::{self, Read};
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::agent::{Job, Process, Sink};
use crate::cmd;
use crate::rig::{Config, Mode, Rig, Vm};
use crate::setup::Artifacts;
use crate::setup::kernel::Kernel;
use crate::setup::stock_qemu::StockQemu;
use crate::setup::versions::{VersionArgs, Versions};

/// The exit status when the command gave none, for example because its guest died. env(1) and
/// timeout(1) use the same number.
const NO_STATUS: u8 = 125;
/// How long the command has to report what it saw, once the daemon or the driver VM has gone.
const GRACE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Arch {
    #[default]
    #[value(name = "x86-64", aliases = ["x86_64", "amd64"])]
    X86_64,
    /// Emulated, on Debian 13's QEMU and with a smaller system
    #[value(alias = "aarch64")]
    Arm64,
}

#[derive(clap::Args)]
pub struct Args {
    /// The architecture of the VMs
    #[arg(long, value_enum, default_value_t)]
    arch: Arch,
    #[arg(long, value_enum, default_value_t)]
    mode: Mode,
    /// Run COMMAND in so many guests at once, with $GUEST counting from 0; they share the devices
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=12))]
    guests: u8,
    /// A script to run where the devices live, before the daemon starts; it may leave processes running
    #[arg(long, value_name = "SHELL")]
    setup: Option<String>,
    /// A node to forward; COMMAND finds the guest's paths, in order, in $DEVICES
    #[arg(long, value_name = "PATH")]
    device: Vec<String>,
    /// A directory to show read-only at /mnt in each VM
    #[arg(long, value_name = "DIR")]
    share: Option<PathBuf>,
    /// A Debian package to unpack in each VM, such as usbutils or alsa-utils:i386
    #[arg(long, value_name = "NAME")]
    package: Vec<String>,
    /// An argument for the QEMU of the VM that has the devices
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    qemu_arg: Vec<String>,
    /// An argument for the daemon, in whichever role takes it
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    daemon_arg: Vec<String>,
    #[command(flatten)]
    versions: VersionArgs,
    /// The outer VM's kernel, which with --mode nested-host has KVM and the devices' drivers
    #[arg(
        long,
        value_name = "VERSION",
        value_enum,
        conflicts_with = "debug_kernel"
    )]
    outer_kernel: Option<Kernel>,
    /// The virtual CPUs of each VM [default: 2 with KVM, otherwise 1]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// The memory of each guest and of the driver VM
    #[arg(long, value_name = "MIB", default_value_t = Config::default().memory_mib)]
    memory: u32,
    /// What to run, as root
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> ExitCode {
    ExitCode::from(boot_and_run(args).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        NO_STATUS
    }))
}

fn boot_and_run(args: Args) -> Result<u8> {
    ensure!(
        args.mode != Mode::Host || args.qemu_arg.is_empty(),
        "--qemu-arg is for the driver VM, and --mode host has none"
    );
    ensure!(
        args.mode != Mode::Native || args.guests == 1,
        "--guests is for sharing, and --mode native has one VM"
    );
    let config = Config {
        mode: args.mode,
        guests: args.guests.into(),
        // The user's script is for plain sh, and decides for itself which failures count.
        setup: (args.setup).map(|script| format!("exec sh -c {}", cmd::quote(&script))),
        devices: args.device,
        share: args.share,
        packages: args.package,
        qemu_args: args.qemu_arg,
        daemon_args: args.daemon_arg,
        outer_kernel: args.outer_kernel,
        cpus: args.cpus,
        memory_mib: args.memory,
        ..Config::default()
    };
    // Check the options before the builds, which can take minutes.
    config.check()?;
    let artifacts = match args.arch {
        Arch::X86_64 => artifacts(args.mode, args.versions.versions())?,
        Arch::Arm64 => arm64_artifacts(args.mode, args.versions.versions())?,
    };
    let rig = Rig::boot(&artifacts, config, artifacts.deadline())?;

    let start = |guest: &Vm| {
        let job = Job::new(&args.command).keep_stdin();
        guest.spawn(job.output(Sink::Stdout, Sink::Stderr))
    };
    let commands: Vec<_> = rig.guests().iter().map(start).collect::<Result<_>>()?;
    forward_stdin(commands[0].clone());
    commands[1..].iter().for_each(Process::close_stdin);
    let mut status = 0;
    for command in &commands {
        let own = wait(&rig, command).map_err(|error| rig.explain(error))?;
        status = if status == 0 { own } else { status };
    }
    if artifacts.has_debug_kernel() {
        rig.scan_for_leaks().map_err(|error| rig.explain(error))?;
        rig.check_kernels()?;
    } else if let Err(complaint) = rig.check_kernels() {
        eprintln!("xtask: {complaint}");
    }
    Ok(status)
}

fn artifacts(mode: Mode, versions: Versions) -> Result<Artifacts> {
    let Versions {
        guest,
        driver_vm,
        qemu,
    } = versions;
    let default = Kernel::default();
    match mode {
        Mode::DriverVm => Artifacts::with_versions(versions),
        Mode::Kvm | Mode::NestedHost => Artifacts::nested(versions),
        Mode::Host => {
            ensure!(
                driver_vm == default || driver_vm == guest,
                "--driver-kernel is for the driver VM, and --mode host has none"
            );
            Artifacts::with_versions(Versions {
                driver_vm: guest,
                ..versions
            })
        }
        // Either option can name the kernel of the only VM.
        Mode::Native if driver_vm == default => Artifacts::native_on(guest, qemu),
        Mode::Native if guest == default || guest == driver_vm => {
            Artifacts::native_on(driver_vm, qemu)
        }
        Mode::Native => bail!("--mode native has one VM: give only --kernel"),
    }
}

fn arm64_artifacts(mode: Mode, versions: Versions) -> Result<Artifacts> {
    ensure!(!mode.is_nested(), "--mode {mode} is only for x86-64");
    let qemu = versions.qemu.filter(|&qemu| qemu != StockQemu::Trixie);
    ensure!(
        Versions { qemu, ..versions } == Versions::default(),
        "--arch arm64 has only Debian 13's kernel and QEMU: leave out the options for others"
    );
    Artifacts::for_arm64()
}

fn wait(rig: &Rig, command: &Process) -> Result<u8> {
    loop {
        let output = command.wait_for(Duration::from_millis(200))?;
        match (rig.check_running(), output) {
            (Ok(()), Some(output)) => return Ok(output.status),
            (Ok(()), None) => {}
            (Err(error), _) => {
                let Some(output) = command.wait_for(GRACE)? else {
                    return Err(error);
                };
                eprintln!("xtask: {:#}", rig.explain(error));
                return Ok(output.status);
            }
        }
    }
}

fn forward_stdin(command: Process) {
    // A background job that read from its terminal would be stopped by SIGTTIN.
    let foreground = nix::unistd::tcgetpgrp(io::stdin()).ok();
    if foreground.is_some_and(|group| group != nix::unistd::getpgrp()) {
        return command.close_stdin();
    }
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            if command.write(&buffer[..length]).is_err() {
                break;
            }
        }
        command.close_stdin();
    });
}
