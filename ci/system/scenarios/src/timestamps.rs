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
    // Under any other policy, the driver VM's own reader would not get the events that the guest
    // gets.
    let config = Config::default()
        .setup(SETUP)
        .devices(["/dev/video0", "/tmp/far/control", "/tmp/far/event"])
        .daemon_args(["--sharing=/tmp/far/event=concurrent"]);
    harness.with_rig(config, |rig| {
        intervals_match(rig)?;
        rig.restart_daemon(&[])?;
        for (name, disturbance) in DISTURBANCES {
            disturbance(rig)
                .and_then(|()| on_time(rig))
                .with_context(|| format!("after {name}"))?;
        }
        frame_intervals_match(rig)?;
        rig.guest().sh("python3 $PROGRAMS/event_after_idle.py")?;

        let reader = start(rig.guest(), "never_ahead")?;
        reader.expect_line("ready")?;
        pause(rig.guest())?;
        sleep(Duration::from_millis(500));
        finish(&reader).context("reading across a pause").map(drop)
    })
}

/// A paused VM's clocks stand still, while the other VM's go on.
fn pause(vm: &Vm) -> Result<()> {
    vm.pause()?;
    sleep(Duration::from_secs(2));
    vm.resume()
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

/// Events keep the device's intervals on each clock, although they reach the guest together.
fn intervals_match(rig: &Rig) -> Result<()> {
    let watcher = start(rig.guest(), "watch_moves")?;
    watcher.expect_line("ready")?;
    rig.guest().pause()?;
    let device_side = finish(&start(rig.driver(), "make_moves")?)?;
    rig.guest().resume()?;
    same_intervals(&finish(&watcher)?, &device_side)
}

fn frame_intervals_match(rig: &Rig) -> Result<()> {
    let camera = start(rig.guest(), "make_frames")?;
    let intervals = camera.line()?;
    camera.expect_line("ready")?;
    same_intervals(&intervals, &finish(&start(rig.driver(), "watch_frames")?)?)?;
    finish(&camera).map(drop)
}

fn same_intervals(guest: &str, device_side: &str) -> Result<()> {
    ensure!(
        !device_side.trim().is_empty() && guest.trim() == device_side.trim(),
        "the guest's intervals are {guest:?}, and the device side's {device_side:?}"
    );
    Ok(())
}
