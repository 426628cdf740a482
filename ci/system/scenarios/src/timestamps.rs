// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Events and frames carry timestamps on the guest's clocks, with the same intervals as on the
//! device's machine, even across pauses and clock steps.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use xtask::agent::Process;
use xtask::rig::{Config, Rig, Vm};

pub const ALL: &[Scenario] = &[Scenario::new(
    "timestamps/pauses-and-steps",
    400,
    pauses_and_steps,
)];

const SETUP: &str = "
modprobe -a evdev uinput
modprobe vivid node_types=0x1 num_inputs=1 input_types=0
python3 $PROGRAMS/device_peer.py /tmp/far --input";

type Disturbance = fn(&Rig) -> Result<()>;

const DISTURBANCES: &[(&str, Disturbance)] = &[
    ("nothing", |_| Ok(())),
    ("a pause of the guest", |rig| pause(rig.guest())),
    ("a pause of the driver VM", |rig| pause(rig.driver())),
    ("a step of the guest's wall clock", |rig| {
        rig.guest().sh("date -s '+3 days'").map(drop)
    }),
    ("a step of the driver VM's", |rig| {
        rig.driver().sh("date -s '+1 hour'").map(drop)
    }),
];

fn pauses_and_steps(harness: &Harness) -> Result<()> {
    let config = |daemon_args: Vec<String>| {
        Config::default()
            .setup(SETUP)
            .devices(["/dev/video0", "/tmp/far/event"])
            .daemon_args(daemon_args)
    };
    // Under any other policy, the driver VM's own reader would not get the events that the guest
    // gets.
    let for_both = vec!["--sharing=/tmp/far/event=concurrent".into()];
    harness.with_rig(config(for_both), |rig| {
        DISTURBANCES.iter().try_for_each(|(name, disturbance)| {
            intervals_match(rig, *disturbance).with_context(|| format!("across {name}"))
        })
    })?;
    harness.with_rig(config(Vec::new()), |rig| {
        for (name, disturbance) in DISTURBANCES {
            disturbance(rig)
                .and_then(|()| on_time(rig))
                .with_context(|| format!("after {name}"))?;
        }
        frame_intervals_match(rig)?;
        events_after_quiet(rig)?;

        let reader = start(rig.guest(), "never_ahead")?;
        reader.expect_line("ready")?;
        pause(rig.guest())?;
        sleep(Duration::from_millis(500));
        finish(&reader).context("reading across a pause").map(drop)
    })
}

/// A paused VM's clocks stand still, while the other VM's go on.
fn pause_for(vm: &Vm, time: Duration) -> Result<()> {
    vm.pause()?;
    sleep(time);
    vm.resume()
}

fn pause(vm: &Vm) -> Result<()> {
    pause_for(vm, Duration::from_secs(2))
}

fn start(vm: &Vm, case: &str) -> Result<Process> {
    vm.start(&format!("exec $PROGRAMS/timestamps {case}"))
}

fn finish(process: &Process) -> Result<String> {
    process.close_stdin();
    Ok(String::from_utf8(process.wait()?.success()?)?)
}

fn on_time(rig: &Rig) -> Result<()> {
    let script = "$PROGRAMS/timestamps input; $PROGRAMS/timestamps camera";
    rig.guest().sh(script).map(drop)
}

/// The guest and the driver VM read the same four events on each clock, with `disturbance` in the
/// middle.
fn intervals_match(rig: &Rig, disturbance: Disturbance) -> Result<()> {
    let watcher = start(rig.driver(), "watch_moves")?;
    watcher.expect_line("ready")?;
    let mover = start(rig.guest(), "make_moves")?;
    mover.expect_line("ready")?;
    disturbance(rig)?;
    same_intervals(&finish(&mover)?, &finish(&watcher)?)
}

fn frame_intervals_match(rig: &Rig) -> Result<()> {
    let camera = start(rig.guest(), "make_frames")?;
    let intervals = camera.line()?;
    camera.expect_line("ready")?;
    same_intervals(&intervals, &finish(&start(rig.driver(), "watch_frames")?)?)?;
    finish(&camera).map(drop)
}

fn events_after_quiet(rig: &Rig) -> Result<()> {
    let script = |case| format!("exec python3 $PROGRAMS/event_after_idle.py {case}");
    rig.guest().sh(&script("one-trip"))?;
    let reader = rig.guest().start(&script("one-time"))?;
    reader.expect_line("ready")?;
    // The pause is so short that the event's converted time still falls within the read.
    pause_for(rig.driver(), Duration::from_millis(30))?;
    finish(&reader).context("after a short pause").map(drop)
}

fn same_intervals(guest: &str, device_side: &str) -> Result<()> {
    ensure!(
        !device_side.trim().is_empty() && guest.trim() == device_side.trim(),
        "the guest's intervals are {guest:?}, and the device side's {device_side:?}"
    );
    Ok(())
}
