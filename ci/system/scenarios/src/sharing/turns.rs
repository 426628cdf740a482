// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Guests that each keep a camera or a PCM open, and take turns on it.

use std::time::Duration;

use anyhow::{Result, ensure};
use xtask::agent::{Agent, Job, Process};
use xtask::rig::Rig;

use super::{CAMERA, PCM};

/// How long to watch for something that must not happen.
const A_WHILE: Duration = Duration::from_millis(500);

const ROUNDS: usize = 5;

const RESET_CAMERA: &str = "v4l2-ctl -c brightness=128,horizontal_flip=0";
const PCM_RATE: &str = "awk '/^rate/ { print $2 }' /proc/asound/card0/pcm0p/sub0/hw_params";

fn start(machine: &Agent, guest: usize, kind: &str, node: usize) -> Result<Process> {
    let job = Job::shell(&format!("exec $PROGRAMS/handoff_client {kind} {node}"));
    let repl = machine.spawn(job.env("GUEST", guest.to_string()).keep_stdin())?;
    repl.expect_line("ready")?;
    Ok(repl)
}

pub fn start_both(rig: &Rig, kind: &str, node: usize) -> Result<[Process; 2]> {
    let start = |guest: usize| start(&rig.guests()[guest], guest, kind, node);
    Ok([start(0)?, start(1)?])
}

/// The guests take turns. Each must see what its program sees natively, alone on a freshly reset
/// device.
fn alternate(
    rig: &Rig,
    (kind, node): (&str, usize),
    reset: &str,
    while_held: impl Fn(usize) -> Result<()>,
) -> Result<()> {
    let mut native = Vec::new();
    for guest in 0..2 {
        let alone = start(rig.device_side(), guest, kind, node)?;
        native.push(alone.say("hold")?);
        alone.finish()?;
        rig.device_side().sh(reset)?;
    }
    ensure!(
        native[0] != native[1],
        "both guests would see {}",
        native[0]
    );
    let repls = start_both(rig, kind, node)?;
    let check = |guest: usize| {
        let (seen, expected) = (repls[guest].line()?, &native[guest]);
        ensure!(
            seen == *expected,
            "guest {guest} sees {seen}, not {expected}"
        );
        Ok(())
    };

    repls[0].send("hold")?;
    for (holder, next) in [(0, 1), (1, 0), (0, 1)] {
        check(holder)?;
        repls[next].send("hold")?;
        ensure!(
            repls[next].wait_for(A_WHILE)?.is_none(),
            "guest {next} has failed, not waited"
        );
        while_held(holder)?;
        repls[holder].expect("free", "free")?;
    }
    check(1)?;
    repls[1].expect("free", "free")?;

    for repl in &repls {
        repl.send(&"hold free ".repeat(ROUNDS))?;
    }
    for guest in [0, 1].repeat(ROUNDS) {
        check(guest)?;
        repls[guest].line()?;
    }
    repls.iter().try_for_each(Process::finish)
}

/// Runs an unmodified program in both guests at once, and returns the outputs.
fn at_once(rig: &Rig, script: &str) -> Result<Vec<String>> {
    let start = |guest: &xtask::rig::Vm| guest.spawn(Job::shell(script));
    let programs: Result<Vec<_>> = rig.guests().iter().map(start).collect();
    let outputs = programs?
        .into_iter()
        .map(|program| program.wait()?.success());
    outputs
        .map(|output| Ok(String::from_utf8(output?)?.trim().into()))
        .collect()
}

pub fn camera(rig: &Rig) -> Result<()> {
    alternate(rig, ("camera", CAMERA), RESET_CAMERA, |holder| {
        // udev's probe in the other guest must not wait for a turn.
        let identify = "set -- $DEVICES; /usr/lib/udev/v4l_id $2 | grep :capture:";
        rig.guests()[1 - holder].sh(identify).map(drop)
    })?;
    // Each guest's format is still set, although its file has been closed.
    let capture =
        "set -- $DEVICES; v4l2-ctl -d $2 --stream-mmap --stream-count=3 --stream-to=- | wc -c";
    let (sizes, expected) = (
        at_once(rig, capture)?,
        [3 * 320 * 180 * 2, 3 * 640 * 360 * 3],
    );
    ensure!(
        sizes == expected.map(|it| it.to_string()),
        "v4l2-ctl has captured {sizes:?}"
    );
    Ok(())
}

pub fn pcm(rig: &Rig) -> Result<()> {
    alternate(rig, ("pcm", PCM), "true", |holder| {
        let rate = rig.device_side().sh(PCM_RATE)?;
        ensure!(
            rate == ["22050", "48000"][holder],
            "guest {holder} plays at {rate}"
        );
        Ok(())
    })?;
    let play = "aplay -q -D hw:Loopback -f S16_LE -r $((8000 + 8000 * GUEST)) -d 1 /dev/zero";
    at_once(rig, play).map(drop)
}

/// For the benchmark: the microseconds of a call that needs a switch, and of one that does not.
pub fn switch_and_stay(rig: &Rig, kind: &str) -> Result<[f64; 2]> {
    let [first, second] = start_both(rig, kind, if kind == "pcm" { PCM } else { CAMERA })?;
    let times = [first.say("time")?.parse()?, first.say("time")?.parse()?];
    first.finish().and(second.finish()).map(|()| times)
}
