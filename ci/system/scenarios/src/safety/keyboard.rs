// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Keys go to one machine at a time, through evdev and hidraw alike.

use anyhow::{Result, ensure};
use devfile_harness::Harness;
use xtask::agent::{Agent, Job};
use xtask::rig::Rig;

use super::restart;
use crate::sharing::{Puppet, await_status};

// Usages of a USB keyboard, and the bits of its Ctrl keys.
const A: u32 = 4;
const B: u32 = 5;
const LEFT_CTRL: u32 = 0xe0;
const BOTH_CTRLS: u32 = 0x11;

fn puppet(place: &Agent, devices: &str) -> Result<Puppet> {
    let job = Job::shell("exec python3 $PROGRAMS/device_repl.py");
    Puppet::of(place, job.env("DEVICES", devices))
}

/// Without its event node, nothing could keep the keys from the far side.
fn check_needs_event_node(place: &Agent, event: &str, raw: &str) -> Result<()> {
    place.sh(&format!("udevadm settle; chmod 0 {event}"))?;
    let daemon = Job::new([
        "vhost-devfile",
        "--socket-path=/tmp/unused",
        "--device",
        raw,
    ]);
    let output = place.run(daemon)?;
    let text = output.describe("the daemon");
    ensure!(
        output.status == 1 && text.contains(&format!("access to {event}")),
        text
    );
    place.sh(&format!("chmod 660 {event}")).map(drop)
}

pub fn run(harness: &Harness, rig: &mut Rig) -> Result<()> {
    rig.device_side().sh("modprobe -a evdev uhid hid_generic")?;
    let job = Job::shell("exec python3 $PROGRAMS/hid_keyboard.py");
    let keyboard = Puppet::of(rig.device_side(), job)?;
    let nodes = keyboard.answer()?;
    let [event, raw] = [0, 1].map(|index| nodes.split(' ').nth(index).unwrap_or_default());
    let name = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
    let report = |modifiers: u32, key: u32| keyboard.expect(&format!("{modifiers} {key}"), "sent");
    let tap = |key| report(0, key).and_then(|()| report(0, 0));

    let names = format!("{} {}", name(event), name(raw));
    check_needs_event_node(rig.device_side(), event, raw)?;
    restart(harness, rig, &format!("--device {raw}"), &names)?;
    let far = puppet(rig.device_side(), &nodes)?;
    let in_guest = format!("/dev/devfile/{} /dev/devfile/{}", name(event), name(raw));
    let guest = puppet(rig.guest(), &in_guest)?;
    far.say("(board := node(0))")?;
    let goes_far = || {
        tap(B)?;
        far.expect("keys(board, 2)", "[48, -48]")
    };
    goes_far()?;

    // The key that has started the guest's program does not stay down on the far side.
    report(0, A)?;
    far.expect("keys(board, 1)", "[30]")?;
    guest.say("(board := node(0))")?;
    guest.expect("down(board)", "[30]")?;
    report(0, 0)?;
    guest.expect("keys(board, 1)", "[-30]")?;
    far.expect("keys(board, 1)", "[-30]")?;
    tap(B)?;
    guest.expect("keys(board, 2)", "[48, -48]")?;
    far.expect("keys(board, 0)", "[]")?;

    // Its settings are on the device only while it gets the keys.
    guest.expect(
        &format!("remap(board, {B}, 116), light(board, 1)"),
        "(None, None)",
    )?;
    guest.expect(&format!("remap(board, {LEFT_CTRL}, 0)"), "EPERM")?;
    let settings = format!("keycode(board, {B}), lights(board)");
    far.expect(&settings, "(116, 2)")?;

    // A revoked file does not leave the far side typing with the guest's key map.
    guest.expect("fcntl.ioctl(board, EVIOCREVOKE, 0)", "0")?;
    tap(B)?;
    far.expect("keys(board, 0)", "[]")?;
    guest.expect("os.close(board)", "None")?;
    goes_far()?;

    // A guest that reads only the reports has the keyboard too.
    guest.say("(raw := node(1, os.O_NONBLOCK))")?;
    tap(A)?;
    guest.expect("reports(raw)", &format!("[{A}, 0]"))?;
    far.expect("keys(board, 0)", "[]")?;
    guest.say("(board := node(0))")?;
    guest.expect(&format!("grab(board), {settings}"), "(0, 116, 2)")?;

    // No grab keeps the chord from working, and in the background neither node gives anything.
    if rig.is_relayed() {
        rig.command(&["guest", "background"], 0)?;
    } else {
        report(BOTH_CTRLS, 0)?;
        await_status(harness, rig, "/seats/0/foreground", false)?;
        rig.command(&["guest", "background"], 0)?;
        report(0, 0)?;
        guest.expect("keys(board, 2)", "[29, -29]")?;
        far.say("keys(board, 0)")?;
    }
    far.expect(&settings, "(48, 0)")?;
    goes_far()?;
    guest.expect("keys(board, 0), reports(raw)", "([], [])")?;

    if !rig.is_relayed() {
        report(BOTH_CTRLS, 0)?;
        await_status(harness, rig, "/seats/0/foreground", true)?;
    }
    rig.command(&["guest", "foreground"], 0)?;
    report(0, 0)?;
    tap(B)?;
    guest.expect("keys(board, 2)", "[116, -116]")?;
    let seen = far.say("keys(board, 0)")?;
    ensure!(!seen.contains("116"), "the far side has seen {seen}");

    // The daemon's end kills the worker, with the guest's files open.
    rig.stop_daemon()?;
    far.expect(&settings, "(48, 0)")?;
    goes_far()?;
    guest.end()?;

    // No guest takes an exclusive keyboard back from the host, or types there.
    if !rig.is_relayed() {
        let arguments = format!("--device {event} --sharing exclusive");
        restart(harness, rig, &arguments, &name(event))?;
        let guest = puppet(rig.guest(), &in_guest)?;
        guest.say("(board := node(0))")?;
        guest.expect(&format!("remap(board, {B}, 116)"), "None")?;
        report(BOTH_CTRLS, 0)?;
        guest.expect("keys(board, 2)", "[29, -29]")?;
        report(0, 0)?;
        guest.expect(&format!("remap(board, {B}, 116)"), "EBUSY")?;
        guest.say("os.close(board), (board := node(0)), press(board, 32, -32)")?;
        let seen = far.say("keys(board, 0)")?;
        ensure!(!seen.contains("32"), "the host has seen {seen}");
        goes_far()?;
        guest.end()?;
    }
    far.end()?;
    keyboard.end()
}
