// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The faults. Each is inflicted while the victim has a read blocked, a buffer mapped and a load
//! running.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal::{self, SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use serde_json::{Value, json};
use xtask::agent::Job;
use xtask::rig::{Mode, Vm};

use super::fixture::{CALLS_FAIL, DEFAULT_HEARTBEAT, Fixture, RELEASE, TIMEOUT, check_time};
use crate::process_tree::ProcessTree;

/// The largest part of the rig that a fault restarts. A restart hides whatever had leaked in that
/// part.
#[derive(Clone, Copy, PartialEq)]
pub enum Restarts {
    Nothing,
    Daemon,
    Vm,
}

pub struct Fault {
    pub name: &'static str,
    pub needs_driver_vm: bool,
    pub restarts: Restarts,
    pub inflict: fn(&mut Fixture) -> Result<()>,
}

impl Fault {
    pub fn applies_to(&self, mode: Mode) -> bool {
        mode == Mode::DriverVm || !self.needs_driver_vm
    }
}

macro_rules! faults {
    ($($constant:ident = $inflict:ident, $needs_driver_vm:literal, $restarts:ident;)*) => {
        $(pub const $constant: Fault = Fault {
            name: stringify!($inflict),
            needs_driver_vm: $needs_driver_vm,
            restarts: Restarts::$restarts,
            inflict: $inflict,
        };)*
        pub const ALL: &[Fault] = &[$($constant),*];
    };
}

faults! {
    // The columns are the function, whether the fault needs a driver VM, and what it restarts.
    DAEMON_KILLED = daemon_killed, false, Daemon;
    DAEMON_TERMINATED = daemon_terminated, false, Daemon;
    DAEMON_STOPPED = daemon_stopped, false, Nothing;
    STOPPED_AND_PAUSED = stopped_and_paused, false, Daemon;
    STOPPED_AND_RESET = stopped_and_reset, false, Vm;
    WORKER_KILLED = worker_killed, false, Daemon;
    ENGINE_KILLED = engine_killed, true, Nothing;
    ENGINE_STOPPED = engine_stopped, true, Nothing;
    DRIVER_VM_PANICKED = driver_vm_panicked, true, Vm;
    DRIVER_VM_HUNG = driver_vm_hung, true, Nothing;
    DRIVER_VM_PAUSED = driver_vm_paused, true, Nothing;
    GUEST_RESET = guest_reset, false, Vm;
    MODULE_UNLOADED = module_unloaded, false, Nothing;
    GUEST_PAUSED = guest_paused, false, Nothing;
    GUEST_SUSPENDED = guest_suspended, false, Nothing;
}

/// This fault is not in `ALL`, because the back-off delays that it checks are too long for a soak.
pub const WORKER_KEEPS_FAILING: Fault = Fault {
    name: "worker_keeps_failing",
    inflict: worker_keeps_failing,
    ..WORKER_KILLED
};

/// The longest that QEMU may spend on a command that needs a stopped daemon.
const QEMU_GIVES_UP: Duration = Duration::from_secs(5);

fn qmp(fixture: &Fixture, command: &str) -> Result<Value> {
    fixture.rig.guest().qmp(command, json!({}))
}

fn daemon_killed(fixture: &mut Fixture) -> Result<()> {
    daemon_ends(fixture, SIGKILL, 128 + SIGKILL as u8)
}

fn daemon_terminated(fixture: &mut Fixture) -> Result<()> {
    daemon_ends(fixture, SIGTERM, 0)
}

fn daemon_ends(fixture: &mut Fixture, signal: Signal, status: u8) -> Result<()> {
    let daemon = fixture.rig.take_daemon()?;
    daemon.signal(signal)?;
    fixture.calls_fail(Instant::now(), CALLS_FAIL)?;
    let output = daemon.wait()?;
    ensure!(output.status == status, output.describe("the daemon"));
    fixture.released(Instant::now(), TIMEOUT)?;
    fixture.restart_daemon()
}

fn kill_workers(tree: &ProcessTree) -> Result<Vec<u32>> {
    let workers = tree.workers()?;
    tree.signal(&workers, SIGKILL)?;
    Ok(workers)
}

fn worker_killed(fixture: &mut Fixture) -> Result<()> {
    kill_workers(&fixture.daemon()?)?;
    fixture.calls_fail(Instant::now(), CALLS_FAIL)
}

fn engine_killed(fixture: &mut Fixture) -> Result<()> {
    kill_workers(&fixture.engine()?)?;
    fixture.calls_fail(Instant::now(), CALLS_FAIL)
}

/// Checks the back-off: the supervisor waits 100 ms before restarting a worker, and twice as long
/// after each further failure, but only 400 ms while QEMU is waiting.
fn worker_keeps_failing(fixture: &mut Fixture) -> Result<()> {
    let daemon = fixture.daemon()?;
    for failures in 0..5 {
        let before = Instant::now();
        let killed = kill_workers(&daemon)?;
        fixture.deadline.until("another worker", TIMEOUT, || {
            // Meanwhile QEMU reconnects to a socket on which nobody accepts, which must not block
            // it.
            fixture.monitor_answers()?;
            let workers = daemon.workers()?;
            Ok(workers.iter().any(|pid| !killed.contains(pid)))
        })?;
        let (waited, least) = (
            before.elapsed(),
            Duration::from_millis(100 << failures.min(2)),
        );
        ensure!(waited >= least, "waited {waited:?}, not {least:?}");
    }
    fixture.calls_fail(Instant::now(), CALLS_FAIL)
}

fn stop_daemon(fixture: &Fixture) -> Result<Vec<u32>> {
    let daemon = fixture.daemon()?;
    let all = daemon.all()?;
    daemon.signal(&all, SIGSTOP)?;
    Ok(all)
}

/// While the daemon is stopped, callers are killed in a read, an mmap and a munmap. The replies
/// then arrive for callers that no longer exist.
fn daemon_stopped(fixture: &mut Fixture) -> Result<()> {
    let stopped = stop_daemon(fixture)?;
    fixture.monitor_answers()?;
    fixture.expect_victim("trap", "trapped")?;
    let killed = Instant::now();
    fixture.expect_victim("kill", "gone")?;
    check_time(
        "killing the callers",
        killed,
        fixture.deadline.stretch(CALLS_FAIL),
    )?;
    fixture.expect_victim("touch", "ok")?;
    fixture.daemon()?.signal(&stopped, SIGCONT)?;
    fixture.carries_on()
}

/// Runs a monitor command that needs the stopped daemon, and checks that QEMU gives up waiting in
/// time.
fn run_without_daemon(fixture: &Fixture, command: &str) -> Result<()> {
    let asked = Instant::now();
    qmp(fixture, command)?;
    // The reply to some commands comes before they are carried out.
    qmp(fixture, "query-status")?;
    check_time(command, asked, QEMU_GIVES_UP)?;
    // The stopped worker must have been killed. Otherwise it could later write to guest memory that
    // has been reused.
    fixture.released(Instant::now(), RELEASE)
}

fn stopped_and_paused(fixture: &mut Fixture) -> Result<()> {
    stop_daemon(fixture)?;
    run_without_daemon(fixture, "stop")?;
    qmp(fixture, "cont")?;
    let resumed = Instant::now();
    fixture.calls_fail(resumed, CALLS_FAIL)?;
    // Within this time QEMU connects again, and gets no answer.
    while resumed.elapsed() < Duration::from_secs(1) {
        fixture.monitor_answers()?;
    }
    fixture.rig.daemon()?.signal(SIGCONT)
}

fn allow_reboot(vm: &Vm) -> Result<()> {
    vm.qmp("set-action", json!({ "reboot": "reset" })).map(drop)
}

fn stopped_and_reset(fixture: &mut Fixture) -> Result<()> {
    allow_reboot(fixture.rig.guest())?;
    stop_daemon(fixture)?;
    run_without_daemon(fixture, "system_reset")?;
    fixture.forget_victim();
    fixture.rig.guest_mut().reset()?;
    fixture.rig.daemon()?.signal(SIGCONT)?;
    fixture.rig.wait_for_nodes()
}

fn guest_reset(fixture: &mut Fixture) -> Result<()> {
    allow_reboot(fixture.rig.guest())?;
    qmp(fixture, "system_reset")?;
    fixture.released(Instant::now(), RELEASE)?;
    fixture.monitor_answers()?;
    fixture.forget_victim();
    // Reset once more, because `Vm::reset` is what reconnects the guest's agent.
    fixture.rig.guest_mut().reset()?;
    fixture.rig.wait_for_nodes()
}

fn heartbeat_runs_out(fixture: &Fixture) -> Result<()> {
    let limit = fixture.heartbeat + (CALLS_FAIL - DEFAULT_HEARTBEAT);
    fixture.calls_fail(Instant::now(), limit)
}

fn engine_stopped(fixture: &mut Fixture) -> Result<()> {
    let engine = fixture.engine()?;
    let stopped = engine.all()?;
    engine.signal(&stopped, SIGSTOP)?;
    heartbeat_runs_out(fixture)?;
    engine.signal(&stopped, SIGCONT)
}

/// Stops the driver VM's QEMU with a signal. Unlike a pause through QMP, that does not notify the
/// relay.
fn driver_vm_hung(fixture: &mut Fixture) -> Result<()> {
    let qemu = fixture.rig.driver().qemu();
    qemu.signal(SIGSTOP)?;
    heartbeat_runs_out(fixture)?;
    qemu.signal(SIGCONT)
}

fn driver_vm_paused(fixture: &mut Fixture) -> Result<()> {
    let driver = fixture.rig.driver();
    driver.pause()?;
    fixture.monitor_answers()?;
    fixture.expect_victim("kill", "gone")?;
    fixture.expect_victim("touch", "ok")?;
    driver.resume()?;
    fixture.carries_on()
}

fn driver_vm_panicked(fixture: &mut Fixture) -> Result<()> {
    fixture.rig.check_kernels()?;
    fixture.check_writes()?;
    fixture.rig.take_engine()?;
    fixture.rig.driver().panic(TIMEOUT)?;
    fixture.calls_fail(Instant::now(), CALLS_FAIL)?;
    fixture.rig.driver_mut().excuse_console();
    fixture.restart_driver_vm()
}

const UNBIND: &str = "cd /sys/bus/virtio/drivers/virtio_devfile; echo virtio* >unbind";
const UNLOAD: &str = "rmmod $(ls /sys/module/virtio_devfile/holders) virtio_devfile";

/// An open file prevents unloading the module, but does not prevent unbinding the driver.
fn module_unloaded(fixture: &mut Fixture) -> Result<()> {
    let guest = fixture.rig.guest();
    let refusal = guest.run(Job::shell(UNLOAD))?;
    let in_use = String::from_utf8_lossy(&refusal.stderr).contains("virtio_devfile is in use");
    ensure!(in_use, refusal.describe("rmmod"));
    fixture.expect_victim("write", "runs")?;

    guest.sh(UNBIND)?;
    let unbound = Instant::now();
    fixture.released(unbound, RELEASE)?;
    fixture.calls_fail(unbound, CALLS_FAIL)?;
    fixture.dismiss_victim()?;
    let reload = format!("udevadm settle && {UNLOAD} && modprobe virtio_devfile");
    fixture.rig.guest().sh(&reload).map(drop)
}

fn guest_paused(fixture: &mut Fixture) -> Result<()> {
    qmp(fixture, "stop")?;
    fixture.monitor_answers()?;
    fixture.answer_read()?;
    qmp(fixture, "cont")?;
    fixture.has_carried_on()
}

/// Whether the guest has put our PCI device in D3, in which its BARs have no addresses.
fn is_powered_down(fixture: &Fixture) -> Result<bool> {
    let buses = qmp(fixture, "query-pci")?;
    let mut devices = buses[0]["devices"].as_array().into_iter().flatten();
    let ours = devices.find(|device| device["qdev_id"] == "devfile");
    Ok(ours.context("QEMU does not list the device")?["regions"][0]["address"] == -1)
}

fn guest_suspended(fixture: &mut Fixture) -> Result<()> {
    let suspend = Job::shell("modprobe button; echo freeze >/sys/power/state");
    let sleeper = fixture.rig.guest().spawn(suspend)?;
    fixture
        .deadline
        .until("the guest to suspend", TIMEOUT, || {
            sleeper.check_running("the suspend")?;
            is_powered_down(fixture)
        })?;
    fixture.monitor_answers()?;
    fixture.answer_read()?;
    // If other devices are still suspending, the power button aborts the suspend with EBUSY, so any
    // status is accepted.
    fixture.deadline.retry("the guest to wake", TIMEOUT, || {
        qmp(fixture, "system_powerdown")?;
        sleeper.wait_for(Duration::from_secs(2))
    })?;
    fixture.has_carried_on()
}

/// This fault and `stopped_and_quit` end the guest for good, so they must come last.
pub fn guest_killed(fixture: &mut Fixture) -> Result<()> {
    fixture.start_victim()?;
    fixture.rig.guest_mut().kill()?;
    fixture.released(Instant::now(), RELEASE)?;
    fixture.check_writes()
}

pub fn stopped_and_quit(fixture: &mut Fixture) -> Result<()> {
    fixture.start_victim()?;
    stop_daemon(fixture)?;
    let qemu = fixture.rig.guest_mut().take_qemu();
    qemu.signal(SIGTERM)?;
    let output = qemu.wait_for(QEMU_GIVES_UP)?;
    output.context("QEMU does not quit")?.success()?;
    fixture.released(Instant::now(), RELEASE)
}
