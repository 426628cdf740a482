// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! QEMU's command line for a driver VM: no disk, no network and no display.

use std::fs::{self, File};
use std::io::PipeWriter;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::Signal;
use tokio::process::Child;

use super::links::Links;
use super::{Args, child};
use crate::cmd::driver_vm::image::Image;
use crate::cmd::driver_vm::nic;
use crate::cmd::qemu;

const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";

/// Linux leaves an HPET ticking with its interrupt masked, and QEMU would wake for every tick.
const MACHINE: &str = "q35,memory-backend=ram,hpet=off,sata=off,smbus=off,i8042=off,vmport=off";

/// The x86-64-v2 level, which some distributions' libraries need, and SMAP and SMEP.
const EMULATED_CPU: &str = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand,+smap,+smep";

const KERNEL_ARGS: &[&str] = &[
    "console=ttyS0 loglevel=5",
    // Make a kernel in trouble end the VM at once. That includes a thread that is stuck in a
    // driver, as the engine could then never be replaced.
    "panic=-1 oops=panic sysctl.kernel.hung_task_panic=1 sysctl.kernel.hung_task_timeout_secs=60",
    // While no guest has a keyboard open, its keys reach the driver VM's kernel, and must not
    // control it.
    "sysctl.kernel.sysrq=0 sysctl.kernel.ctrl-alt-del=0",
    // tmpfs would let the image fill only half of the memory.
    "rootfstype=ramfs",
    // These shorten the boot.
    "cryptomgr.notests no_timer_check",
    // The kernel's watchdogs and proactive compaction would wake an idle VM several times a second.
    // A lock-up stops the pulse, so it is still noticed.
    "nowatchdog tsc=nowatchdog sysctl.vm.compaction_proactiveness=0",
];

/// `COMMAND_LINE_SIZE` of x86, less its NUL.
const MAX_COMMAND_LINE: usize = 2047;
/// The kernel panics at more than 32 arguments for init. Leave room for those of its own arguments
/// that it does not know, which it passes to init too.
const MAX_ENGINE_ARGS: usize = 28;

/// The most ports that `qemu-xhci` can have.
const USB_PORTS: usize = 15;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Accelerator {
    /// Hardware virtualization
    Kvm,
    /// Emulation
    Tcg,
}

impl Accelerator {
    fn detect() -> Self {
        // Check the processor first: /dev/kvm may exist on a machine where it cannot boot an
        // ordinary kernel.
        let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let mut flags = cpu.split_whitespace();
        if !flags.any(|flag| flag == "vmx" || flag == "svm") {
            log::warn!("this processor has no virtualization: the driver VM is emulated, and slow");
            return Self::Tcg;
        }
        if let Err(error) = File::options().read(true).write(true).open("/dev/kvm") {
            log::warn!(
                "/dev/kvm: {error}: the driver VM is emulated, and slow: load KVM, and add this \
                 user to the group \"kvm\""
            );
            return Self::Tcg;
        }
        Self::Kvm
    }
}

fn default_program() -> PathBuf {
    let directories = std::env::var_os("PATH").unwrap_or_default();
    let mut packaged = std::env::split_paths(&directories).map(|d| d.join("qemu-system-devfile"));
    let found = packaged.find(|path| path.exists());
    found.unwrap_or(qemu::system_program().into())
}

fn text(path: &Path) -> Result<&str> {
    let text = path.to_str();
    text.with_context(|| format!("{}: not UTF-8: choose another path", path.display()))
}

/// The kernel hands what follows `--` to init, which hands it to the engine.
fn command_line(kernel: &[String], engine: &[String]) -> Result<String> {
    let mut line = KERNEL_ARGS.join(" ");
    line.extend(kernel.iter().map(|arg| format!(" {arg}")));
    line += " --";
    for arg in engine {
        ensure!(
            arg.starts_with("--") && !arg.contains('"'),
            "{arg}: cannot be passed to the engine: write --OPTION=VALUE, without double quotes"
        );
        line += &format!(" \"{arg}\"");
    }
    ensure!(
        engine.len() <= MAX_ENGINE_ARGS && line.len() <= MAX_COMMAND_LINE,
        "the kernel's command line has room for {MAX_ENGINE_ARGS} of --device and --engine-arg, \
         in {MAX_COMMAND_LINE} bytes: use --device usb:VVVV:PPPP, or another driver VM"
    );
    Ok(line)
}

pub struct Qemu {
    program: PathBuf,
    own_args: Vec<String>,
    pub links: Links,
    /// These come last, so that they override ours.
    user_args: Vec<String>,
}

impl Qemu {
    pub fn new(args: &Args, image: &Image, devices: &[String]) -> Result<Self> {
        let program = args.qemu.clone().unwrap_or_else(default_program);
        let front_end = qemu::Qemu::probe(&program)
            .and_then(|found| found.front_end())
            .map_err(|error| anyhow!("{error:#}: name another QEMU with --qemu"))?;
        let sockets = args.link_sockets();
        let sockets = sockets.iter().map(|path| text(path).map(PathBuf::from));
        let links = Links::new(front_end, sockets.collect::<Result<_>>()?);

        let mut words = vec![
            "-nodefaults".to_owned(),
            "-no-user-config".into(),
            "-no-reboot".into(),
            // A QEMU that exits gives its USB devices back to the host's drivers. With this flag it
            // only stops the VM and reports that through QMP, and we then kill it.
            "-no-shutdown".into(),
        ];
        let mut add = |option: &str, value: &str| words.extend([option.into(), value.into()]);
        add("-name", "driver-vm");
        add("-sandbox", SANDBOX);
        add("-display", "none");
        add("-machine", MACHINE);

        let (cpus, memory) = (args.cpus, args.memory as usize + links.memory());
        if args.accel.unwrap_or_else(Accelerator::detect) == Accelerator::Kvm {
            add("-accel", "kvm");
            add("-cpu", "host");
            add("-smp", &cpus.to_string());
        } else {
            // QEMU's default cache of translated code may grow to 1 GiB.
            add("-accel", "tcg,thread=multi,tb-size=64");
            add("-cpu", EMULATED_CPU);
            // Unless a second processor is possible, QEMU drops barriers that the rings need.
            add("-smp", &format!("{cpus},maxcpus={}", cpus.max(2)));
        }
        add("-m", &format!("{memory}M"));
        let ram = format!("memory-backend-memfd,id=ram,size={memory}M,share=on");
        add("-object", &ram);

        let mut engine: Vec<_> = devices.iter().map(|d| format!("--device={d}")).collect();
        engine.extend(args.nic.iter().map(|name| format!("{}{name}", nic::OPTION)));
        engine.extend_from_slice(&args.engine_arg);
        add("-kernel", text(&image.kernel())?);
        add("-initrd", text(&image.initramfs())?);
        add("-append", &command_line(&args.kernel_arg, &engine)?);

        // Drivers of PCI Express devices expect a port above them.
        for (port, address) in (1..).zip(&args.pci) {
            let bridge = format!("pcie-root-port,id=port{port},chassis={port},hotplug=off");
            add("-device", &bridge);
            let device = format!("vfio-pci,host={address},bus=port{port}");
            add("-device", &device);
        }
        ensure!(
            args.usb.len() <= USB_PORTS,
            "--usb: a driver VM has {USB_PORTS} ports: use another for the rest"
        );
        if !args.usb.is_empty() {
            let ports = args.usb.len();
            let controller = format!("qemu-xhci,id=usb,p2={ports},p3={ports}");
            add("-device", &controller);
        }
        // Name each device's port, or QEMU may put a slow hub in front of the device.
        for (port, choice) in (1..).zip(&args.usb) {
            let choice = choice.qemu_properties();
            let device = format!("usb-host,bus=usb.0,port={port},{choice}");
            add("-device", &device);
        }
        Ok(Self {
            program,
            links,
            own_args: words,
            user_args: args.qemu_args.clone(),
        })
    }

    /// `console` and `pulse` become the VM's first two serial ports. Also returns the links that
    /// are still to be plugged in.
    pub fn spawn(
        &self,
        console: UnixStream,
        pulse: UnixStream,
        monitor: UnixStream,
        output: PipeWriter,
    ) -> Result<(Child, Vec<usize>)> {
        let mut command = child::command(&self.program, Signal::SIGKILL);
        let (link_args, late_links) = self.links.args();
        command.args(link_args).args(&self.own_args);
        let sockets = [
            ("console", console, "-serial"),
            ("pulse", pulse, "-serial"),
            ("events", monitor, "-qmp"),
        ];
        for (id, socket, option) in &sockets {
            // No other child inherits these sockets, because none is started before they are
            // closed.
            fcntl(socket, FcntlArg::F_SETFD(FdFlag::empty()))?;
            let chardev = format!("socket,id={id},fd={}", socket.as_raw_fd());
            command.args(["-chardev", &chardev, option, &format!("chardev:{id}")]);
        }
        command.args(&self.user_args);
        command.stdout(output.try_clone()?).stderr(output);
        let failed = || format!("cannot run {}", self.program.display());
        Ok((command.spawn().with_context(failed)?, late_links))
    }
}
