// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A rig is the set of VMs and daemons for one test or one `cargo xtask vm`. This module boots and
//! connects them.

mod console;
mod daemon;
mod daemon_args;
mod migration;
pub mod nesting;
mod outer;
pub mod qmp;
mod resources;
mod vm;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use clap::ValueEnum;
use serde::Deserialize;
use smart_default::SmartDefault;

use crate::agent::{Agent, Deadline, Job, Process};
use crate::setup::Artifacts;
use crate::setup::kernel::Kernel;
use crate::setup::stock_qemu::StockQemu;
pub use console::complaint;
pub use outer::kvm_modules;
use resources::Resources;
pub use resources::scratch_agent;
pub use vm::{EMULATED_CPU, Vm, has_kvm, option_value};

/// Waits for the nodes, because a process that the set-up left running may need a moment to make
/// its node. A node that never appears is reported later, by the daemon or the command.
const AWAIT_DEVICES: &str = r#"tries=$((TIMEOUT * 10))
for node; do
    case $node in usb:* | tap:*) continue ;; esac
    while [ ! -e "$node" ] && [ $((tries -= 1)) -gt 0 ]; do sleep 0.1; done
done"#;
const NODE_TIMEOUT: Duration = Duration::from_secs(10);

const CPUS: RangeInclusive<u32> = 1..=64;
/// With less, the VMs' system does not boot.
const MEMORY_MIB: RangeInclusive<u32> = 256..=65536;

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    /// The devices are in a driver VM
    #[default]
    DriverVm,
    /// The devices are this machine's
    Host,
    /// Nothing is forwarded: the command runs in the driver VM itself
    Native,
    /// As driver-vm, but within an outer VM whose KVM has the extension
    Kvm,
    /// As host, but within an outer VM on stock KVM, which has the devices
    NestedHost,
}

impl Mode {
    pub fn is_nested(self) -> bool {
        matches!(self, Self::Kvm | Self::NestedHost)
    }

    /// Whether the daemon is a relay.
    fn is_relayed(self) -> bool {
        matches!(self, Self::DriverVm | Self::Kvm)
    }
}

#[derive(Clone, PartialEq, SmartDefault)]
pub struct Config {
    pub mode: Mode,
    #[default(1)]
    pub guests: usize,
    /// A shell script that runs where the devices live, before the daemon opens them.
    pub setup: Option<String>,
    pub devices: Vec<String>,
    /// A directory for /mnt in each VM.
    pub share: Option<PathBuf>,
    /// Debian packages to lay over the system of each VM.
    pub packages: Vec<String>,
    /// QEMU's arguments for the VM that has the devices.
    pub qemu_args: Vec<String>,
    pub guest_qemu_args: Vec<String>,
    /// The guest's QEMU device, with any properties.
    #[default("virtio-devfile")]
    pub guest_device: &'static str,
    /// An unpatched QEMU for the guests, whichever QEMU the artifacts name.
    pub stock_qemu: Option<StockQemu>,
    /// Likewise for the driver VM.
    pub driver_vm_stock_qemu: Option<StockQemu>,
    pub outer_qemu_args: Vec<String>,
    /// Directories for the outer VM's /srv.
    pub outer_extras: Vec<(&'static str, PathBuf)>,
    /// Boot nothing within the outer VM.
    pub outer_only: bool,
    /// Further VMs that will be launched within the outer VM, which must have ports for them.
    pub later_inner_vms: Vec<String>,
    /// A script for the outer VM, before it starts the others.
    pub outer_setup: Option<String>,
    pub daemon_args: Vec<String>,
    /// A kernel for the outer VM, in place of the default.
    pub outer_kernel: Option<Kernel>,
    /// The virtual CPUs of each VM. The default is 2 with KVM, and otherwise 1.
    pub cpus: Option<u32>,
    /// The memory of each VM. An outer VM has room for the VMs within it, and 1 GiB more.
    #[default(1024)]
    pub memory_mib: u32,
    /// More memory for each VM, in multiples of 8 KiB.
    pub extra_kib: u32,
    /// Environment variables for commands on this machine.
    pub host_env: Vec<(String, String)>,
    /// Environment variables for commands in the VMs.
    pub vm_env: Vec<(String, String)>,
    /// Where to keep the consoles and logs. With none, logs go to standard error.
    pub logs: Option<PathBuf>,
}

fn strings(words: impl IntoIterator<Item: Into<String>>) -> Vec<String> {
    words.into_iter().map(Into::into).collect()
}

impl Config {
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            ..Self::default()
        }
    }

    pub fn setup(mut self, script: impl Into<String>) -> Self {
        self.setup = Some(script.into());
        self
    }

    pub fn devices(mut self, paths: impl IntoIterator<Item: Into<String>>) -> Self {
        self.devices = strings(paths);
        self
    }

    pub fn qemu_args(mut self, args: impl IntoIterator<Item: Into<String>>) -> Self {
        self.qemu_args = strings(args);
        self
    }

    pub fn guest_qemu_args(mut self, args: impl IntoIterator<Item: Into<String>>) -> Self {
        self.guest_qemu_args = strings(args);
        self
    }

    pub fn daemon_args(mut self, args: impl IntoIterator<Item: Into<String>>) -> Self {
        self.daemon_args = strings(args);
        self
    }

    /// Fails if no VM can be booted with these settings.
    pub fn check(&self) -> Result<()> {
        let within = |value: u32, range: RangeInclusive<u32>, unit| {
            let (least, most) = (range.start(), range.end());
            ensure!(
                range.contains(&value),
                "a VM can have {least} to {most} {unit}, not {value}"
            );
            Ok(())
        };
        within(self.cpus.unwrap_or(1), CPUS, "CPUs")?;
        within(self.memory_mib, MEMORY_MIB, "MiB of memory")?;
        match (self.outer_kernel, self.mode) {
            (None, _) => Ok(()),
            (Some(_), mode) if !mode.is_nested() => {
                bail!(
                    "--outer-kernel is for the outer VM, which only the modes nested-host and kvm have"
                )
            }
            (Some(Kernel::Debug), _) => {
                bail!("give --debug-kernel, in place of --outer-kernel debug")
            }
            (Some(kernel), Mode::Kvm) if kernel != Kernel::default() => bail!(
                "the KVM extension is for Linux {}: --outer-kernel {} needs --mode nested-host",
                Kernel::default().name(),
                kernel.name()
            ),
            (Some(_), _) => Ok(()),
        }
    }
}

/// The name of a guest's VM or socket, or of its link. The first has no number.
fn numbered(name: &str, index: usize) -> String {
    match index {
        0 => name.into(),
        _ => format!("{name}{index}"),
    }
}

/// The running VMs and daemons. Dropping a rig ends every process that it started.
pub struct Rig<'a> {
    guests: Vec<Vm>,
    driver: Option<Vm>,
    /// A VM without a forwarding device, for the other end of a network cable.
    peer: Option<Vm>,
    /// On this machine: the relay, or in host mode the whole daemon.
    daemon: Option<Process>,
    /// The daemon in the driver VM.
    engine: Option<Process>,
    resources: Resources<'a>,
}

impl<'a> Rig<'a> {
    /// Boots the VMs, runs the set-up, starts the daemon and waits for the guest's nodes.
    pub fn boot(artifacts: &'a Artifacts, config: Config, deadline: Deadline) -> Result<Self> {
        config.check()?;
        let mut rig = Self {
            guests: Vec::new(),
            driver: None,
            peer: None,
            daemon: None,
            engine: None,
            resources: Resources::new(artifacts, config, deadline)?,
        };
        rig.start().map_err(|error| rig.explain(error))?;
        Ok(rig)
    }

    /// The first guest, or in native mode the driver VM.
    pub fn guest(&self) -> &Vm {
        self.guests.first().unwrap_or_else(|| self.driver())
    }

    pub fn guest_mut(&mut self) -> &mut Vm {
        self.guests
            .first_mut()
            .or(self.driver.as_mut())
            .expect("a rig has a VM")
    }

    /// All guests, or in native mode the driver VM.
    pub fn guests(&self) -> &[Vm] {
        match self.guests.is_empty() {
            true => self.driver.as_slice(),
            false => &self.guests,
        }
    }

    pub fn guests_mut(&mut self) -> &mut [Vm] {
        &mut self.guests
    }

    pub fn driver(&self) -> &Vm {
        self.driver.as_ref().expect("host mode has no driver VM")
    }

    pub fn driver_mut(&mut self) -> &mut Vm {
        self.driver.as_mut().expect("host mode has no driver VM")
    }

    /// Whether the daemon is a relay.
    pub fn is_relayed(&self) -> bool {
        self.resources.config.mode.is_relayed()
    }

    /// This machine, or the outer VM.
    pub fn host(&self) -> &Agent {
        self.resources.host()
    }

    pub fn outer(&self) -> &Vm {
        self.resources
            .outer
            .as_ref()
            .expect("the mode is not nested")
    }

    /// Where the devices live: the driver VM, or in host mode this machine.
    pub fn device_side(&self) -> &Agent {
        self.driver.as_deref().unwrap_or(self.host())
    }

    /// Fails if a VM or a daemon has ended unasked.
    pub fn check_running(&self) -> Result<()> {
        self.vms().try_for_each(Vm::check_running)?;
        self.check_daemon()
    }

    /// Has kmemleak scan each debug kernel. `check_kernels` then reports any leak.
    pub fn scan_for_leaks(&self) -> Result<()> {
        let scans: Result<Vec<_>> = self.vms().map(Vm::scan_for_leaks).collect();
        let mut scans = scans?.into_iter().flatten();
        scans.try_for_each(|scan| scan.wait()?.success().map(drop))
    }

    /// Fails if either kernel has printed a warning, an oops or the like.
    pub fn check_kernels(&self) -> Result<()> {
        self.vms().try_for_each(Vm::check_kernel)
    }

    /// Adds to `error` what else has gone wrong, and the consoles' last lines.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let mut text = format!("{error:#}");
        let other = self.check_running().err().map(|other| other.to_string());
        text.extend(
            other
                .filter(|other| !text.contains(other))
                .map(|other| format!("\n  {other}")),
        );
        text.extend(self.vms().map(Vm::output_tail));
        anyhow!(text)
    }

    fn vms(&self) -> impl Iterator<Item = &Vm> {
        let inner = self.guests.iter().chain(&self.driver).chain(&self.peer);
        inner.chain(self.resources.outer.as_deref())
    }

    fn start(&mut self) -> Result<()> {
        let config = self.resources.config.clone();
        for (name, value) in &config.host_env {
            self.resources.local.set_env(name, value);
        }
        if config.mode.is_nested() {
            self.resources.outer = Some(Rc::new(outer::boot(&self.resources)?));
        }
        match config.mode {
            _ if config.outer_only => return Ok(()),
            Mode::Native => {
                self.driver = Some(Vm::launch(&self.resources, "driver-vm", &config.qemu_args)?);
                self.driver_mut().set_env("GUEST", "0");
                return self.set_up_driver_vm();
            }
            Mode::Host | Mode::NestedHost => {
                self.resources
                    .set_host_env("DEVICES", &config.devices.join(" "));
                self.run_own_setup()?;
                self.start_on_host()?;
                self.launch_guests()?;
            }
            Mode::DriverVm | Mode::Kvm => {
                self.start_on_host()?;
                self.launch_driver_vm(&config.qemu_args)?;
                self.launch_guests()?;
                self.set_up_driver_vm()?;
                self.start_engine()?;
            }
        }
        for guest in &self.guests {
            guest.wait_ready()?;
            // udev has loaded the module already. If that failed, modprobe reports why.
            guest.sh("modprobe virtio_devfile")?;
        }
        self.wait_for_nodes()
    }

    fn launch_driver_vm(&mut self, qemu_args: &[String]) -> Result<()> {
        let mut args = Vec::new();
        for index in 0..self.resources.config.guests {
            let (id, name) = (numbered("devfile", index), numbered("link", index));
            args.extend(self.vhost_user_args("driver-vm", &id, &name)?);
        }
        args.extend_from_slice(qemu_args);
        self.driver = Some(Vm::launch(&self.resources, "driver-vm", &args)?);
        Ok(())
    }

    /// Kills the driver VM, after checking that no kernel has complained so far.
    pub fn kill_driver_vm(&mut self) -> Result<()> {
        self.check_kernels()?;
        self.take_engine()?;
        self.driver_mut().kill()
    }

    /// Replaces a driver VM that has been killed, and whose engine has been taken.
    pub fn relaunch_driver_vm(&mut self, qemu_args: &[String]) -> Result<()> {
        self.launch_driver_vm(qemu_args)?;
        self.set_up_driver_vm()?;
        self.start_engine()
    }

    pub fn launch_peer(&mut self, qemu_args: &[String]) -> Result<()> {
        self.peer = Some(Vm::launch(&self.resources, "peer-vm", qemu_args)?);
        self.peer().wait_ready()
    }

    pub fn peer(&self) -> &Vm {
        self.peer.as_ref().expect("no peer has been launched")
    }

    fn launch_guests(&mut self) -> Result<()> {
        for index in 0..self.resources.config.guests {
            let name = numbered("guest", index);
            let mut args = self.vhost_user_args(&name, "devfile", &name)?;
            args.extend_from_slice(&self.resources.config.guest_qemu_args);
            let mut guest = Vm::launch(&self.resources, &name, &args)?;
            guest.set_env("GUEST", index.to_string());
            self.guests.push(guest);
        }
        Ok(())
    }

    /// Prepares a driver VM that has just been started or reset, and runs the set-up in it.
    pub fn set_up_driver_vm(&mut self) -> Result<()> {
        self.driver().wait_ready()?;
        let devices = self.resources.config.devices.join(" ");
        self.driver_mut().set_env("DEVICES", devices);
        // With evdev loaded, an input device has its node as soon as it exists.
        self.driver().sh(match self.resources.config.mode {
            Mode::Native => "modprobe evdev",
            _ => "modprobe -a evdev virtio_devfile_link",
        })?;
        self.run_own_setup()?;
        self.driver().sh("udevadm settle").map(drop)
    }

    fn run_own_setup(&self) -> Result<()> {
        self.run_setup(self.device_side(), &self.resources.config.devices)
    }

    /// Runs the set-up script on `machine`, and waits for it to make `devices`.
    pub fn run_setup(&self, machine: &Agent, devices: &[String]) -> Result<()> {
        let Some(script) = &self.resources.config.setup else {
            return Ok(());
        };
        let job = Job::shell(script).env("DEVICES", devices.join(" "));
        let output = self.resources.spawn_logged(machine, "setup", job)?.wait()?;
        ensure!(output.status == 0, output.describe("the set-up"));
        let timeout = self.resources.deadline.stretch(NODE_TIMEOUT).as_secs();
        let wait = Job::shell(AWAIT_DEVICES).args(["sh"]).args(devices);
        let wait = wait.env("TIMEOUT", timeout.to_string());
        machine.run(wait)?.success().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_that_cannot_be_made_is_refused() {
        let refusal = |change: fn(&mut Config)| {
            let mut config = Config {
                mode: Mode::NestedHost,
                outer_kernel: Some(Kernel::Backports),
                cpus: Some(4),
                ..Config::default()
            };
            config.check().unwrap();
            change(&mut config);
            config.check().unwrap_err().to_string()
        };
        assert!(refusal(|it| it.cpus = Some(0)).contains("1 to 64 CPUs"));
        assert!(refusal(|it| it.memory_mib = 2).contains("256 to 65536 MiB"));
        assert!(refusal(|it| it.mode = Mode::Host).contains("is for the outer VM"));
        assert!(refusal(|it| it.mode = Mode::Kvm).contains("the KVM extension is for"));
        assert!(refusal(|it| it.outer_kernel = Some(Kernel::Debug)).contains("--debug-kernel"));
    }
}
