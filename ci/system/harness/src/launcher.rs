// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Drives `vhost-devfile driver-vm`, the product's own launcher of driver VMs. Other tests use the
//! driver VM that a rig boots.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use nix::sys::stat::Mode as Permissions;
use nix::unistd::{Pid, mkfifo};
use xtask::agent::{Agent, Job, Process};
use xtask::rig::{Config, Mode, option_value};
use xtask::setup::Artifacts;

/// The modules for QEMU's `usb-serial` and `usb-kbd`, and the `--device` of each.
pub const SERIAL_MODULES: &[&str] = &["ftdi_sio"];
pub const SERIAL: &str = "--device=usb:0403:6001";
pub const KEYBOARD_MODULES: &[&str] = &["usbhid", "hid-generic", "evdev"];
pub const KEYBOARD: &str = "--device=usb:0627:0001";

/// Long timeouts, because an emulated VM on a busy machine can be silent for many seconds.
pub const LONG_TIMEOUTS: [&str; 2] = ["--hang-timeout=60", "--relay-arg=--heartbeat-timeout=60"];

/// A guest's script that waits for the looped-back serial port, and checks that 1 KiB comes back.
/// The node from any earlier driver VM must already have gone.
pub const USE_PORT: &str = r#"until [ -e /dev/ttyUSB0 ]; do sleep 0.1; done
exec 3<>/dev/ttyUSB0
stty raw -echo <&3
head -c 1024 /dev/urandom >/tmp/sent
cat /tmp/sent >&3
head -c 1024 <&3 | cmp - /tmp/sent"#;

pub fn link_module(artifacts: &Artifacts) -> Result<PathBuf> {
    let modules = artifacts.product()?.modules.join("usr/lib/modules");
    let updates = modules.join(&artifacts.root.release).join("updates");
    Ok(updates.join("virtio_devfile_link.ko"))
}

/// Makes an image from the VMs' Debian system.
pub fn build(host: &Agent, artifacts: &Artifacts, image: &Path, modules: &[&str]) -> Result<()> {
    let job = Job::new([&artifacts.product()?.daemon])
        .args(["driver-vm", "build", "--root"])
        .args([&artifacts.root.tree, image])
        .args(modules)
        .args([link_module(artifacts)?]);
    host.run(job)?.success().map(drop)
}

/// Configures a rig with only a guest, which has a virtio-devfile device for each of these sockets.
pub fn guest_of(sockets: &[&Path]) -> Config {
    let device = |(index, socket): (usize, &&Path)| {
        let path = option_value(socket);
        [
            "-chardev".into(),
            format!("socket,id=vm{index},path={path},reconnect-ms=200"),
            "-device".into(),
            format!("virtio-devfile,chardev=vm{index}"),
        ]
    };
    Config::new(Mode::Host).guest_qemu_args(sockets.iter().enumerate().flat_map(device))
}

/// QEMU's arguments for a USB controller and a serial port that receives what it sends.
pub fn looped_port(fifo: &Path) -> Result<Vec<String>> {
    mkfifo(fifo, Permissions::S_IRWXU)?;
    let line = format!("pipe,id=line,path={}", option_value(fifo));
    let port = "usb-serial,chardev=line,always-plugged=on";
    let args = ["-chardev", &line, "-device", "qemu-xhci", "-device", port];
    Ok(args.map(String::from).into())
}

/// The start of a `driver-vm run` whose log goes to its standard output.
pub fn command(artifacts: &Artifacts, image: &Path) -> Result<Job> {
    command_on(&artifacts.qemu, artifacts, image)
}

pub fn command_on(qemu: &Path, artifacts: &Artifacts, image: &Path) -> Result<Job> {
    Ok(Job::shell(r#"exec "$0" "$@" 2>&1"#)
        .args([&artifacts.product()?.daemon])
        .args(["driver-vm", "run", "--qemu"])
        .args([qemu, image]))
}

/// A running `vhost-devfile driver-vm run`.
pub struct Launcher {
    pub process: Process,
    /// The lines of the log that have been read so far.
    pub log: String,
}

impl Launcher {
    pub fn start(machine: &Agent, job: Job) -> Result<Self> {
        Ok(Self {
            process: machine.spawn(job)?,
            log: String::new(),
        })
    }

    /// Returns the next line of the log that has `text`.
    pub fn expect(&mut self, text: &str) -> Result<String> {
        loop {
            let context = || format!("waiting for \"{text}\" after:\n{}", self.log);
            let line = self.process.line().with_context(context)?;
            self.log += &format!("    {line}\n");
            if line.contains(text) {
                return Ok(line);
            }
        }
    }

    /// Waits for the next VM to be up, and returns the pid of its QEMU.
    pub fn up(&mut self) -> Result<Pid> {
        let line = self.expect("the driver VM is up")?;
        let pid = line.rsplit(' ').next().unwrap_or_default();
        Ok(Pid::from_raw(pid.parse()?))
    }

    /// Waits for the VM's end, which must be for `reason`.
    pub fn fails(&mut self, reason: &str) -> Result<String> {
        let line = self.expect("the driver VM has failed")?;
        ensure!(line.contains(reason), "not for \"{reason}\":\n{}", self.log);
        Ok(line)
    }

    pub fn stop(&self) -> Result<()> {
        self.process.signal(Signal::SIGTERM)?;
        let output = self.process.wait_for(Duration::from_secs(30))?;
        let output = output.context("the supervisor ignores SIGTERM")?;
        output.success().map(drop)
    }
}
