// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Launches and controls one virtual machine.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::ops::{Deref, DerefMut};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Resources, console, nesting, outer, qmp};
use crate::agent::{Agent, Deadline, Job, Process};
use crate::cmd::{self, words};
use crate::setup::Artifacts;
use crate::setup::kernel::Kernel;
use crate::setup::stock_qemu::{self, StockQemu};

/// A boot takes seconds, but many times that on a busy machine without KVM.
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);
const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(60);

const MACHINE: &str = "q35,memory-backend=mem,sata=off,smbus=off,i8042=off,vmport=off";
const ARM64_MACHINE: &str = "virt,memory-backend=mem";
/// It runs 32-bit programs, and lacks pointer authentication, which is slow to emulate.
const ARM64_CPU: &str = "cortex-a72";
const KERNEL_ARGS: &str = "loglevel=5 panic=-1 oops=panic \
                           cryptomgr.notests mitigations=off no_timer_check";
/// Makes kmemleak print its findings on the console, as the other checks do.
const DEBUG_KERNEL_ARGS: &str = " kmemleak.verbose=1";
/// Extra memory for the bookkeeping of KASAN, lockdep and kmemleak.
const DEBUG_KERNEL_MIB: u32 = 512;
/// kmemleak reports only objects that are 5 s old and unchanged since an earlier scan, so scan
/// twice.
const SCAN_FOR_LEAKS: &str = "exec 3>/sys/kernel/debug/kmemleak
sleep 5 & echo scan >&3 && wait && echo scan >&3";
/// Probing absent buses is very slow when nested.
const NESTED_KERNEL_ARGS: &str = " pci=noearly,lastbus=0";
/// Extra memory for the outer VM's own processes and page cache.
const OUTER_MIB: u32 = 1024;
/// SMAP and SMEP make a stray use of a user's address an oops, as on real hardware.
pub const EMULATED_CPU: &str = "qemu64,+smap,+smep,+rdrand,+ssse3,+sse4.1,+sse4.2,+popcnt";

/// Whether KVM can be used. /dev/kvm may also exist where it cannot boot a stock kernel.
pub fn has_kvm() -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpuinfo
        .split_whitespace()
        .any(|flag| flag == "vmx" || flag == "svm")
        && File::options()
            .read(true)
            .write(true)
            .open("/dev/kvm")
            .is_ok()
}

/// Escapes a path for use in one of QEMU's comma-separated options.
pub fn option_value(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

/// A running VM. It dereferences to the `Agent` that runs commands in it.
pub struct Vm {
    name: String,
    agent: Agent,
    qemu: Process,
    listener: UnixListener,
    /// The QMP socket. For an inner VM, this is a path within `outer`.
    monitor: PathBuf,
    outer: Option<Rc<Vm>>,
    console: PathBuf,
    /// QEMU's own output, if the rig keeps logs.
    log: PathBuf,
    deadline: Deadline,
    kernel: Kernel,
    powered_off: bool,
    /// How many bytes at the start of the console are not searched for kernel warnings.
    excused: usize,
}

impl Vm {
    /// Starts QEMU. `id` names its files; `wait_ready` waits for the boot.
    pub(super) fn launch(resources: &Resources, id: &str, extra_args: &[String]) -> Result<Self> {
        let artifacts = resources.artifacts_of(id);
        let (extra_args, kernel_args) = take_kernel_args(extra_args);
        let name = format!("the {}", id.replace("-vm", " VM"));
        let monitor = resources.socket(&format!("{id}.qmp"));
        let console = resources.console(id);
        let listener = resources.agent_listener(id)?;

        let channels = resources.channels(id, "xtask-");
        let mut channels = Vec::from(channels.map(|(name, chardev)| match resources.outer {
            Some(_) => outer::port(id, name),
            None => chardev,
        }));
        let path = option_value(&monitor);
        channels.push(format!(
            "socket,id=xtask-qmp,path={path},server=on,wait=off"
        ));
        // An inner QEMU reads end-of-file from a port of the outer VM that is not connected yet, so
        // accept the connection before starting it.
        let connect = |qemu| accept(&name, &listener, qemu, &resources.deadline);
        let early = resources.outer.as_ref().map(|outer| connect(&outer.qemu));
        let early = early.transpose()?;
        let job = machine(resources, artifacts, id, &kernel_args)?
            .args(["-name", id])
            .args(channels.iter().flat_map(|channel| ["-chardev", channel]))
            .args(["-serial", "chardev:xtask-console"])
            .args(["-qmp", "chardev:xtask-qmp"])
            .args(["-device", "virtio-serial-pci,max_ports=2"])
            .args(["-device", "virtserialport,chardev=xtask-agent,name=xtask"])
            .args(extra_args);
        let qemu = resources.spawn_logged(resources.host(), &format!("{id}-qemu"), job)?;
        let mut agent = early.map_or_else(|| connect(&qemu), Ok)?;
        for (name, value) in &resources.config.vm_env {
            agent.set_env(name, value);
        }
        Ok(Self {
            agent,
            deadline: resources.deadline.clone(),
            kernel: artifacts.root.kernel,
            powered_off: false,
            excused: 0,
            outer: resources.outer.clone(),
            name,
            qemu,
            listener,
            monitor,
            log: resources.logs.join(format!("{id}-qemu.log")),
            console,
        })
    }

    pub(super) fn wait_ready(&self) -> Result<()> {
        self.deadline
            .until(&format!("{} to boot", self.name), BOOT_TIMEOUT, || {
                self.check_running()?;
                Ok(self.agent.is_ready())
            })
    }

    /// Runs a QMP command, such as `stop`, `cont` or `pmemsave`.
    pub fn qmp(&self, command: &str, arguments: Value) -> Result<Value> {
        match &self.outer {
            Some(outer) => qmp::execute_in(outer, &self.monitor, command, arguments),
            None => qmp::execute(&self.monitor, command, arguments),
        }
        .with_context(|| self.name.clone())
    }

    pub fn pause(&self) -> Result<()> {
        self.qmp("stop", json!({})).map(drop)
    }

    pub fn resume(&self) -> Result<()> {
        self.qmp("cont", json!({})).map(drop)
    }

    /// Crashes the kernel, and waits for its report. The VM then reboots.
    pub fn panic(&self, timeout: Duration) -> Result<()> {
        self.qmp("set-action", json!({ "reboot": "reset" }))?;
        let earlier = self.console().len();
        self.spawn(Job::shell("echo c >/proc/sysrq-trigger"))?;
        self.deadline.until("the panic", timeout, || {
            let console = self.console();
            let news = console.get(earlier..).unwrap_or_default();
            Ok(news.contains("Kernel panic"))
        })
    }

    /// Presses the reset button and waits for the next boot, in which nothing has been set up.
    pub fn reset(&mut self) -> Result<()> {
        ensure!(self.outer.is_none(), "an inner VM's agent cannot reconnect");
        self.pause()?;
        self.qmp("set-action", json!({ "reboot": "reset" }))?;
        self.qmp("system_reset", json!({}))?;
        // A new connection, as the reset may have cut a message short.
        self.agent.disconnect();
        let next = accept(&self.name, &self.listener, &self.qemu, &self.deadline)?;
        self.agent.replace_connection(next);
        self.resume()?;
        self.wait_ready()?;
        // This must wait for the boot, because the firmware resets the machine once more.
        self.qmp("set-action", json!({ "reboot": "shutdown" }))
            .map(drop)
    }

    /// Has the kernel shut its devices down and power off, and checks that it did.
    pub fn power_off(&mut self) -> Result<()> {
        if let Some(scan) = self.scan_for_leaks()? {
            scan.wait()?.success()?;
        }
        self.agent.spawn(Job::new(["busybox", "poweroff", "-f"]))?;
        let qemu = self.qemu.wait_for(POWER_OFF_TIMEOUT)?;
        let qemu = qemu.with_context(|| format!("{} did not power off", self.name))?;
        ensure!(
            qemu.status == 0,
            qemu.describe(&format!("{}'s QEMU", self.name))
        );
        // QEMU also exits with 0 after a panic.
        let clean = self.console().contains("reboot: Power down");
        ensure!(clean, "{} died while powering off", self.name);
        self.powered_off = true;
        Ok(())
    }

    /// Kills QEMU, without any shutdown.
    pub fn kill(&mut self) -> Result<()> {
        self.powered_off = true;
        self.qemu.signal(Signal::SIGKILL)?;
        self.qemu.wait().map(drop)
    }

    /// All that has appeared on the console, which includes the kernel's log.
    pub fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.console).unwrap_or_default()).into_owned()
    }

    /// Ignores the kernel's warnings so far, for a test that has crashed the kernel on purpose.
    pub fn excuse_console(&mut self) {
        self.excused = self.console().rfind('\n').unwrap_or(0);
    }

    pub(super) fn is_off(&self) -> bool {
        self.powered_off
    }

    pub fn qemu(&self) -> &Process {
        &self.qemu
    }

    /// Hands over QEMU, whose end is then no failure of the rig.
    pub fn take_qemu(&mut self) -> Process {
        self.powered_off = true;
        self.qemu.clone()
    }

    /// Starts a kmemleak scan, if this is a running VM with the debug kernel. Leaks appear on the
    /// console.
    pub(super) fn scan_for_leaks(&self) -> Result<Option<Process>> {
        if self.kernel != Kernel::Debug
            || self.powered_off
            || self.qmp("query-status", json!({}))?["running"] != true
        {
            return Ok(None);
        }
        self.agent.spawn(Job::shell(SCAN_FOR_LEAKS)).map(Some)
    }

    pub(super) fn check_kernel(&self) -> Result<()> {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        if let Some(line) = log.lines().find(|line| line.contains(": virtio: ")) {
            bail!("a virtio ring of {} is corrupt: {line}", self.name);
        }
        match console::complaint(&self.console()[self.excused..]) {
            Some(report) => bail!("the kernel of {} complained:\n{report}", self.name),
            None => Ok(()),
        }
    }

    pub(super) fn check_running(&self) -> Result<()> {
        if self.powered_off {
            Ok(())
        } else {
            check_qemu(&self.name, &self.qemu)
        }
    }

    /// The part of the console that best explains a failure.
    pub(super) fn output_tail(&self) -> String {
        let console = self.console();
        let calm = console::before_complaint(&console);
        let mut lines = vec![cmd::tail(calm.as_bytes(), 12)];
        lines.extend(console::complaint(&console));
        format!("\n  console of {}:\n{}", self.name, lines.join("\n"))
    }
}

impl Deref for Vm {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        &self.agent
    }
}

impl DerefMut for Vm {
    fn deref_mut(&mut self) -> &mut Agent {
        &mut self.agent
    }
}

/// Separates the values of `-append` from QEMU's other arguments. QEMU would keep only the last
/// value, and a VM cannot find its disks without ours.
fn take_kernel_args(qemu_args: &[String]) -> (Vec<&String>, String) {
    let (mut others, mut kernel_args) = (Vec::new(), String::new());
    let mut args = qemu_args.iter().peekable();
    while let Some(arg) = args.next() {
        match args.next_if(|_| arg == "-append") {
            Some(value) => kernel_args += &format!(" {value}"),
            None => others.push(arg),
        }
    }
    (others, kernel_args)
}

/// QEMU's command line for the processor, the memory, the kernel and the disks.
fn machine(
    resources: &Resources,
    artifacts: &Artifacts,
    id: &str,
    extra_kernel_args: &str,
) -> Result<Job> {
    let is_inner = resources.outer.is_some();
    let cpus = resources.config.cpus;
    let is_arm64 = artifacts.arm64.is_some();
    let (machine, emulated_cpu, console) = match is_arm64 {
        true => (ARM64_MACHINE, ARM64_CPU, "ttyAMA0"),
        false => (MACHINE, EMULATED_CPU, "ttyS0"),
    };
    let (accel, cpu, cpus) = if has_kvm() && !is_arm64 {
        ("kvm", "host", cpus.unwrap_or(2).to_string())
    } else if is_inner {
        ("kvm", EMULATED_CPU, cpus.unwrap_or(1).to_string())
    } else {
        // Default to one CPU: with two emulated CPUs, the stock kernel can oops while it patches
        // its own text. But always allow a second with `maxcpus`. Otherwise QEMU turns locked
        // instructions into plain ones, which loses a memory barrier that the daemon's view of a
        // ring depends on.
        let cpus = cpus.unwrap_or(1);
        let smp = format!("{cpus},maxcpus={}", cpus.max(2));
        ("tcg,thread=multi", emulated_cpu, smp)
    };
    let mut memory_mib = resources.config.memory_mib;
    let mut kernel_args = format!("console={console} {KERNEL_ARGS}");
    if id == "outer-vm" {
        memory_mib =
            (1 + u32::try_from(resources.config.guests).unwrap_or(1)) * memory_mib + OUTER_MIB;
        kernel_args += " intel_iommu=on";
    }
    if id == "driver-vm" && resources.stock_qemu_of(id).is_some() {
        memory_mib += u32::try_from(resources.config.guests)? * stock_qemu::LINK_MIB;
    }
    if artifacts.root.kernel == Kernel::Debug {
        memory_mib += DEBUG_KERNEL_MIB;
        kernel_args += DEBUG_KERNEL_ARGS;
    }
    let memory = format!("{}K", memory_mib * 1024 + resources.config.extra_kib);
    let mut disks = resources.disks.to_vec();
    let optional = [
        ("share", resources.share.clone()),
        ("packages", resources.packages.clone()),
        ("modules", artifacts.root.modules_image()),
    ];
    let optional = optional
        .into_iter()
        .filter_map(|(name, disk)| Some((name, disk?)));
    for ((name, disk), node) in optional.zip(["vdc", "vdd", "vde"]) {
        kernel_args += &format!(" {name}={node}");
        disks.push(disk);
    }
    let stock_qemu = resources
        .stock_qemu_of(id)
        .filter(|_| !is_arm64)
        .map(StockQemu::get)
        .transpose()?;
    let mut files = [
        stock_qemu.as_ref().unwrap_or(&resources.artifacts.qemu),
        &artifacts.boot.kernel,
        &artifacts.boot.initramfs,
    ]
    .map(|p| &**p);
    if is_inner {
        files = ["qemu-system-x86_64", nesting::KERNEL, nesting::INITRAMFS].map(Path::new);
        kernel_args += NESTED_KERNEL_ARGS;
        // The outer VM has the same disks, in the same order.
        for (disk, letter) in disks.iter_mut().zip('a'..) {
            *disk = format!("/dev/vd{letter}").into();
        }
    }
    let [qemu, kernel, initramfs] = files;
    let mut job = Job::new([qemu])
        .args(words(
            "-nodefaults -no-user-config -no-reboot -display none",
        ))
        .args(["-machine", machine])
        .args(["-accel", accel, "-cpu", cpu, "-smp", &cpus, "-m", &memory])
        .args([
            "-object",
            &format!("memory-backend-memfd,id=mem,size={memory},share=on"),
        ])
        // Keeps the firmware from setting up the disks. QEMU puts the initramfs of a PVH kernel at
        // a fixed distance from the end of RAM, and with four disks the initramfs would overwrite
        // the firmware's rings.
        .args(["-boot", "strict=on"])
        .args([Path::new("-kernel"), kernel])
        .args([Path::new("-initrd"), initramfs])
        .args(["-append", &(kernel_args + extra_kernel_args)]);
    for (index, disk) in disks.iter().enumerate() {
        let (id, file) = (format!("xtask-disk{index}"), option_value(disk));
        job = job
            .args([
                "-drive",
                &format!("if=none,id={id},format=raw,readonly=on,file={file}"),
            ])
            .args(["-device", &format!("virtio-blk-pci,drive={id}")]);
    }
    Ok(job)
}

fn accept(
    name: &str,
    listener: &UnixListener,
    qemu: &Process,
    deadline: &Deadline,
) -> Result<Agent> {
    let socket = deadline.retry(&format!("{name}'s QEMU"), BOOT_TIMEOUT, || {
        match listener.accept() {
            Ok((socket, _)) => Ok(Some(socket)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                check_qemu(name, qemu).map(|()| None)
            }
            Err(error) => Err(error.into()),
        }
    })?;
    Agent::connect(name, socket, deadline.clone())
}

fn check_qemu(name: &str, qemu: &Process) -> Result<()> {
    qemu.check_running(&format!("{name} has died: QEMU"))
}
