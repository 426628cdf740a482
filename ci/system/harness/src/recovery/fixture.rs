// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A rig that is set up for faults, with a check for each documented guarantee.
//!
//! Two programs show what a fault does. The victim (fault_victim.c) uses the nodes in the guest.
//! The peer (fault_peer.c) is the other end of the forwarded ptys. Both answer one-line
//! commands.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use xtask::agent::{Deadline, Job, Process};
use xtask::rig::{Config, Mode, Rig};

use super::faults::Fault;
use super::resource_snapshot::{self, Measurement};
use crate::Harness;
use crate::VM_WORK;
use crate::process_tree::ProcessTree;

/// How soon a guest's calls must fail once their back end has gone.
pub const CALLS_FAIL: Duration = Duration::from_secs(5);
/// How soon a device must be closed once its guest has gone.
pub const RELEASE: Duration = Duration::from_secs(2);
/// The timeout for whatever has no guaranteed time.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// The daemon's default `--heartbeat-timeout`.
pub const DEFAULT_HEARTBEAT: Duration = Duration::from_secs(3);
/// A heartbeat timeout for tests in which no driver VM hangs, so that a busy machine is not taken
/// for a hang.
pub const LONG_HEARTBEAT: Duration = Duration::from_secs(60);

/// The smallest window that the device allows, so that mapping all of it is quick.
const WINDOW_SIZE: usize = 2 << 20;

/// Turns transparent huge pages off. With them, a process's memory grows by 2 MiB for each thread
/// that happens to have run, which would look like a leak.
const NO_HUGE_PAGES: &str = "switch=/sys/kernel/mm/transparent_hugepage/enabled
if [ -e $switch ]; then echo never >$switch; fi";

pub struct Fixture<'a, 'b> {
    pub rig: &'a mut Rig<'b>,
    pub mode: Mode,
    pub heartbeat: Duration,
    pub deadline: Deadline,
    /// The resources in use before the first fault.
    pub start: Vec<Measurement>,
    /// How many writes have reached the device, each exactly once.
    pub records: u64,
    peer_dir: String,
    peer: Process,
    victim: Option<Process>,
    runs: u32,
}

fn daemon_args(mode: Mode, heartbeat: Duration) -> Vec<String> {
    let own = mode == Mode::DriverVm;
    let heartbeat = format!("--heartbeat-timeout={}", heartbeat.as_secs());
    own.then_some(heartbeat).into_iter().collect()
}

fn reach_peer(rig: &Rig, dir: &str) -> Result<Process> {
    let bridge = Job::shell("cat $0/answers & exec cat >$0/commands").args([dir]);
    rig.device_side().spawn(bridge.keep_stdin())
}

pub fn check_time(what: &str, since: Instant, limit: Duration) -> Result<()> {
    let took = since.elapsed();
    ensure!(took <= limit, "{what} took {took:.1?}, not {limit:?}");
    Ok(())
}

impl Fixture<'_, '_> {
    pub fn with(
        harness: &Harness,
        mode: Mode,
        heartbeat: Duration,
        body: impl FnOnce(&mut Fixture) -> Result<()>,
    ) -> Result<()> {
        let peer_dir = match mode {
            Mode::Host => format!("{}/far", harness.work.display()),
            _ => format!("{VM_WORK}/far"),
        };
        let window = format!("virtio-devfile-device.window-size={WINDOW_SIZE}");
        let mut setup = format!("$PROGRAMS/fault_peer {peer_dir}");
        if mode == Mode::DriverVm {
            setup = format!("{NO_HUGE_PAGES}\n{setup}");
        }
        let config = Config::new(mode)
            .setup(setup)
            .devices([
                &format!("{peer_dir}/quiet"),
                &format!("{peer_dir}/stream"),
                "/dev/zero",
            ])
            .guest_qemu_args(["-global", &window])
            .daemon_args(daemon_args(mode, heartbeat));
        harness.with_rig(config, |rig| {
            let mut fixture = Fixture {
                peer: reach_peer(rig, &peer_dir)?,
                deadline: harness.deadline.clone(),
                start: Vec::new(),
                records: 0,
                victim: None,
                runs: 0,
                rig,
                mode,
                heartbeat,
                peer_dir,
            };
            // Use the nodes once before the first snapshot, so that what is allocated at first use
            // does not count as a leak.
            fixture.start_victim()?;
            fixture.carries_on()?;
            fixture.end_victim()?;
            fixture.start = fixture.steady_snapshot()?;
            body(&mut fixture)
        })
    }

    /// Runs one round: starts a new victim, inflicts the fault, and checks that everything has
    /// recovered and that no count has grown.
    pub fn inflict(&mut self, fault: &Fault) -> Result<()> {
        let mut round = || {
            self.start_victim()?;
            (fault.inflict)(self)?;
            self.end_victim()?;
            self.await_snapshot(|measurement| measurement.slack.is_none())?;
            self.rig.check_running()?;
            self.rig.check_kernels()
        };
        round().context(fault.name)
    }

    pub fn start_victim(&mut self) -> Result<()> {
        self.runs += 1;
        let script = format!("exec $PROGRAMS/fault_victim run {}", self.runs);
        let victim = self.rig.guest().start(&script)?;
        victim.expect_line("ready")?;
        self.victim = Some(victim);
        self.peer.expect("state", "open")
    }

    /// Has the victim kill its processes and close its files.
    pub fn dismiss_victim(&mut self) -> Result<()> {
        self.victim.take().map_or(Ok(()), |victim| victim.finish())
    }

    /// Drops the handle of a victim that has died with its guest.
    pub fn forget_victim(&mut self) {
        self.victim = None;
    }

    /// Checks that no write ran twice, and that the nodes and the whole window work.
    fn end_victim(&mut self) -> Result<()> {
        self.dismiss_victim()?;
        self.released(Instant::now(), TIMEOUT)?;
        self.check_writes()?;
        // A stale or repeated read from before the fault would consume this byte, and the probe
        // would hang.
        self.send()?;
        let probe = Job::shell(&format!("exec $PROGRAMS/fault_victim probe {WINDOW_SIZE}"));
        let output = self.rig.guest().spawn(probe)?.wait_for(TIMEOUT)?;
        let output = output.context("the nodes, the window or a byte did not come back")?;
        output.success().map(drop)
    }

    pub fn check_writes(&mut self) -> Result<()> {
        let counts = self.peer.say("tally")?;
        let records = counts.strip_suffix(" records, 0 repeated, 0 missing");
        let records = records.with_context(|| format!("the device got {counts}"))?;
        self.records += records.parse::<u64>()?;
        Ok(())
    }

    pub fn expect_victim(&self, command: &str, expected: &str) -> Result<()> {
        let victim = self.victim.as_ref().context("there is no victim")?;
        victim.expect(command, expected)
    }

    fn await_peer(&self, command: &str, expected: &str) -> Result<()> {
        let what = format!("the device's {command} to be {expected}");
        self.deadline
            .until(&what, TIMEOUT, || Ok(self.peer.say(command)? == expected))
    }

    fn send(&self) -> Result<()> {
        self.peer.expect("send", "sent")
    }

    /// Sends the byte that the victim's read waits for, and waits until it is consumed. That shows
    /// that the read was still in flight.
    pub fn answer_read(&self) -> Result<()> {
        self.send()?;
        self.await_peer("byte", "taken")
    }

    /// Checks that the victim's read, writes and mapping have all survived the fault.
    pub fn carries_on(&self) -> Result<()> {
        self.answer_read()?;
        self.has_carried_on()
    }

    /// As `carries_on`, when `answer_read` has already been called.
    pub fn has_carried_on(&self) -> Result<()> {
        self.expect_victim("read", "ok")?;
        self.expect_victim("write", "runs")?;
        self.expect_victim("map", "runs")?;
        self.expect_victim("touch", "ok")
    }

    /// Checks that the victim's calls fail within `limit`, now that the back end has gone, and that
    /// its mapping is cut off from the device.
    pub fn calls_fail(&self, since: Instant, limit: Duration) -> Result<()> {
        self.expect_victim("read", "ENODEV")?;
        check_time(
            "the failure of the read",
            since,
            self.deadline.stretch(limit),
        )?;
        self.expect_victim("write", "ENODEV")?;
        self.expect_victim("map", "fails")?;
        // The mapping can still be accessed, as after a real unplug, but no longer shows the
        // device's pages.
        self.expect_victim("touch", "EBADMSG")?;
        self.monitor_answers()
    }

    pub fn released(&self, since: Instant, limit: Duration) -> Result<()> {
        self.await_peer("state", "released")?;
        check_time(
            "the release of the device",
            since,
            self.deadline.stretch(limit),
        )
    }

    /// Checks that QEMU's main loop is not blocked on the daemon. The limit is below the 3 s for
    /// which QEMU would wait for a reply.
    pub fn monitor_answers(&self) -> Result<()> {
        let asked = Instant::now();
        self.rig.guest().qmp("query-status", json!({}))?;
        check_time("the monitor's answer", asked, Duration::from_millis(2500))
    }

    pub fn daemon(&self) -> Result<ProcessTree<'_>> {
        ProcessTree::of(self.rig.host(), self.rig.daemon()?)
    }

    pub fn engine(&self) -> Result<ProcessTree<'_>> {
        ProcessTree::of(self.rig.driver(), self.rig.engine()?)
    }

    pub fn restart_daemon(&mut self) -> Result<()> {
        self.rig
            .start_daemon(&daemon_args(self.mode, self.heartbeat))
    }

    pub fn restart_driver_vm(&mut self) -> Result<()> {
        self.rig.driver_mut().reset()?;
        self.rig.set_up_driver_vm()?;
        self.peer = reach_peer(self.rig, &self.peer_dir)?;
        self.rig.start_engine()
    }

    /// Takes a new baseline for memory. A reboot renews the kernel's memory, and makes an emulator
    /// translate all the code again.
    pub fn count_memory_from_here(&mut self) -> Result<()> {
        let now = self.steady_snapshot()?;
        for (start, now) in self.start.iter_mut().zip(now) {
            if start.slack.is_some() {
                *start = now;
            }
        }
        Ok(())
    }

    /// Takes snapshots until two in a row agree.
    fn steady_snapshot(&self) -> Result<Vec<Measurement>> {
        let mut last = resource_snapshot::take(self.rig, self.mode)?;
        self.deadline.retry("a steady census", TIMEOUT, || {
            let next = resource_snapshot::take(self.rig, self.mode)?;
            let steady = next.iter().zip(&last).all(|(a, b)| a.is_back_at(b));
            let earlier = std::mem::replace(&mut last, next);
            Ok(steady.then_some(earlier))
        })
    }

    /// Waits until the `chosen` measurements are back at their values from before the first fault.
    pub fn await_snapshot(&self, chosen: fn(&Measurement) -> bool) -> Result<()> {
        let mut off = String::new();
        let restored = self.deadline.until("the census", TIMEOUT / 3, || {
            let now = resource_snapshot::take(self.rig, self.mode)?;
            let pairs = now.iter().zip(&self.start);
            let lines: Vec<_> = pairs
                .filter(|(now, start)| chosen(now) && !now.is_back_at(start))
                .map(|(now, start)| format!("{} {} to {}", now.name, start.value, now.value))
                .collect();
            off = lines.join("; ");
            Ok(off.is_empty())
        });
        restored.with_context(|| format!("not back at the start: {off}"))
    }
}
