// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A rig with the programs that show what a fault does, and the promises as checks.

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

pub const CALLS_FAIL: Duration = Duration::from_secs(5);
pub const RELEASE: Duration = Duration::from_secs(2);
/// For what has no promised time.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The daemon's own.
pub const DEFAULT_HEARTBEAT: Duration = Duration::from_secs(3);
/// For tests in which no driver VM hangs, so that a busy machine cannot look like that.
pub const PATIENT_HEARTBEAT: Duration = Duration::from_secs(60);

/// The smallest, so that mapping all of it is quick.
const WINDOW_SIZE: usize = 2 << 20;

/// With them, a process's memory grows by 2 MiB for each thread that happens to have run.
const NO_HUGE_PAGES: &str = "switch=/sys/kernel/mm/transparent_hugepage/enabled
if [ -e $switch ]; then echo never >$switch; fi";

pub struct Fixture<'a, 'b> {
    pub rig: &'a mut Rig<'b>,
    pub mode: Mode,
    pub heartbeat: Duration,
    pub deadline: Deadline,
    /// What was held before the first fault.
    pub start: Vec<Measurement>,
    /// The writes that have reached the device, each once.
    pub records: u64,
    far_dir: String,
    far_end: Process,
    victim: Option<Process>,
    runs: u32,
}

fn daemon_args(mode: Mode, heartbeat: Duration) -> Vec<String> {
    let own = mode == Mode::DriverVm;
    let heartbeat = format!("--heartbeat-timeout={}", heartbeat.as_secs());
    own.then_some(heartbeat).into_iter().collect()
}

fn reach_far_end(rig: &Rig, dir: &str) -> Result<Process> {
    let bridge = Job::shell("cat $0/answers & exec cat >$0/commands").args([dir]);
    rig.device_side().spawn(bridge.keep_stdin())
}

fn ask(process: &Process, command: &str) -> Result<String> {
    process.write(format!("{command}\n").as_bytes())?;
    process.line()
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
        let far_dir = match mode {
            Mode::Host => format!("{}/far", harness.work.display()),
            _ => format!("{VM_WORK}/far"),
        };
        let window = format!("virtio-devfile-device.window-size={WINDOW_SIZE}");
        let mut setup = format!("$PROGRAMS/fault_peer {far_dir}");
        if mode == Mode::DriverVm {
            setup = format!("{NO_HUGE_PAGES}\n{setup}");
        }
        let config = Config {
            mode,
            setup: Some(setup),
            devices: vec![
                format!("{far_dir}/quiet"),
                format!("{far_dir}/stream"),
                "/dev/zero".into(),
            ],
            guest_qemu_args: vec!["-global".into(), window],
            daemon_args: daemon_args(mode, heartbeat),
            ..Config::default()
        };
        harness.with_rig(config, |rig| {
            let mut fixture = Fixture {
                far_end: reach_far_end(rig, &far_dir)?,
                deadline: harness.deadline.clone(),
                start: Vec::new(),
                records: 0,
                victim: None,
                runs: 0,
                rig,
                mode,
                heartbeat,
                far_dir,
            };
            // What is set up at first use belongs to the start.
            fixture.start_victim()?;
            fixture.carries_on()?;
            fixture.end_victim()?;
            fixture.start = fixture.steady_snapshot()?;
            body(&mut fixture)
        })
    }

    /// One round: the fault strikes a fresh victim, and afterwards all is as it was.
    pub fn inflict(&mut self, fault: &Fault) -> Result<()> {
        let mut round = || {
            self.start_victim()?;
            (fault.strike)(self)?;
            self.end_victim()?;
            self.await_snapshot(|measurement| measurement.slack.is_none())?;
            self.rig.check_running()?;
            self.rig.check_kernels()
        };
        round().context(fault.name)
    }

    pub fn start_victim(&mut self) -> Result<()> {
        self.runs += 1;
        let job = Job::shell(&format!("exec $PROGRAMS/fault_victim run {}", self.runs));
        let victim = self.rig.guest().spawn(job.keep_stdin())?;
        ensure!(victim.line()? == "ready");
        self.victim = Some(victim);
        self.far_end_says("state", "open")
    }

    /// Has the victim kill its processes and close its files.
    pub fn dismiss_victim(&mut self) -> Result<()> {
        if let Some(victim) = self.victim.take() {
            victim.close_stdin();
            victim.wait()?.success()?;
        }
        Ok(())
    }

    /// For a victim that has gone with its guest.
    pub fn forget_victim(&mut self) {
        self.victim = None;
    }

    /// Checks that no write ran twice, and that the nodes and the whole window work.
    fn end_victim(&mut self) -> Result<()> {
        self.dismiss_victim()?;
        self.released(Instant::now(), PATIENCE)?;
        self.tally()?;
        // A read that was left over, or was run again, would take this byte.
        self.send()?;
        let probe = Job::shell(&format!("exec $PROGRAMS/fault_victim probe {WINDOW_SIZE}"));
        let output = self.rig.guest().spawn(probe)?.wait_for(PATIENCE)?;
        let output = output.context("the nodes, the window or a byte did not come back")?;
        output.success().map(drop)
    }

    pub fn tally(&mut self) -> Result<()> {
        let tally = ask(&self.far_end, "tally")?;
        let records = tally.strip_suffix(" records, 0 repeated, 0 missing");
        let records = records.with_context(|| format!("the device got {tally}"))?;
        self.records += records.parse::<u64>()?;
        Ok(())
    }

    pub fn victim_says(&self, command: &str, expected: &str) -> Result<()> {
        let answer = ask(self.victim.as_ref().context("there is no victim")?, command)?;
        ensure!(answer == expected, "{command}: {answer}, not {expected}");
        Ok(())
    }

    pub fn far_end_says(&self, command: &str, expected: &str) -> Result<()> {
        let answer = ask(&self.far_end, command)?;
        ensure!(answer == expected, "{command}: {answer}, not {expected}");
        Ok(())
    }

    fn await_far_end(&self, command: &str, expected: &str) -> Result<()> {
        let what = format!("the device's {command} to be {expected}");
        self.deadline.retry(&what, PATIENCE, || {
            Ok((ask(&self.far_end, command)? == expected).then_some(()))
        })
    }

    fn send(&self) -> Result<()> {
        self.far_end_says("send", "sent")
    }

    /// Sends the awaited byte. That it is taken shows that the read is still in flight.
    pub fn answer_read(&self) -> Result<()> {
        self.send()?;
        self.await_far_end("byte", "taken")
    }

    /// The fault has harmed nothing.
    pub fn carries_on(&self) -> Result<()> {
        self.answer_read()?;
        self.has_carried_on()
    }

    /// The same, for a read that has been answered.
    pub fn has_carried_on(&self) -> Result<()> {
        self.victim_says("read", "ok")?;
        self.victim_says("write", "runs")?;
        self.victim_says("map", "runs")?;
        self.victim_says("touch", "ok")
    }

    /// The far side has gone: calls fail, and the buffer ends only the process that touches it.
    pub fn calls_fail(&self, since: Instant, limit: Duration) -> Result<()> {
        self.victim_says("read", "ENODEV")?;
        check_time(
            "the failure of the read",
            since,
            self.deadline.stretch(limit),
        )?;
        self.victim_says("write", "ENODEV")?;
        self.victim_says("map", "fails")?;
        // The mapping is still memory, as after a real unplug, but no longer the far side's.
        self.victim_says("touch", "EBADMSG")?;
        self.monitor_answers()
    }

    pub fn released(&self, since: Instant, limit: Duration) -> Result<()> {
        self.await_far_end("state", "released")?;
        check_time(
            "the release of the device",
            since,
            self.deadline.stretch(limit),
        )
    }

    /// The limit is below the 3 s for which QEMU would wait for the daemon.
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
        self.far_end = reach_far_end(self.rig, &self.far_dir)?;
        self.rig.start_engine()
    }

    /// After a reboot the kernel's memory is new, and an emulator has translated it all again.
    pub fn count_memory_from_here(&mut self) -> Result<()> {
        let now = self.steady_snapshot()?;
        for (start, now) in self.start.iter_mut().zip(now) {
            if start.slack.is_some() {
                *start = now;
            }
        }
        Ok(())
    }

    /// Takes a census whose counts equal those of the one before.
    fn steady_snapshot(&self) -> Result<Vec<Measurement>> {
        let mut last = resource_snapshot::take(self.rig, self.mode)?;
        self.deadline.retry("a steady census", PATIENCE, || {
            let next = resource_snapshot::take(self.rig, self.mode)?;
            let steady = next.iter().zip(&last).all(|(a, b)| a.is_back_at(b));
            let earlier = std::mem::replace(&mut last, next);
            Ok(steady.then_some(earlier))
        })
    }

    /// Waits until the `chosen` figures are back at their start.
    pub fn await_snapshot(&self, chosen: fn(&Measurement) -> bool) -> Result<()> {
        let mut off = String::new();
        let restored = self.deadline.retry("the census", PATIENCE / 3, || {
            let now = resource_snapshot::take(self.rig, self.mode)?;
            let pairs = now.iter().zip(&self.start);
            let lines: Vec<_> = pairs
                .filter(|(now, start)| chosen(now) && !now.is_back_at(start))
                .map(|(now, start)| format!("{} {} to {}", now.name, start.value, now.value))
                .collect();
            off = lines.join("; ");
            Ok(off.is_empty().then_some(()))
        });
        restored.with_context(|| format!("not back at the start: {off}"))
    }
}
