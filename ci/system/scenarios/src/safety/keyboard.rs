// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Keys go to one machine at a time, through evdev and hidraw alike.

use anyhow::{Result, ensure};
use devfile_harness::Harness;
use devfile_harness::compare::inhibit_input;
use xtask::agent::{Agent, Job, Process};
use xtask::rig::Rig;

use super::restart;
use crate::sharing::{REPL, await_status};

// Usages of a USB keyboard, and the bits of its Ctrl keys.
const A: u32 = 4;
const B: u32 = 5;
const LEFT_CTRL: u32 = 0xe0;
const BOTH_CTRLS: u32 = 0x11;

fn repl(machine: &Agent, devices: &str) -> Result<Process> {
    let job = Job::shell(REPL);
    machine.spawn(job.env("DEVICES", devices).keep_stdin())
}

/// The daemon must refuse a keyboard's hidraw node if it cannot open the event node. Without a grab
/// there, the keys would also reach the device's machine.
fn check_needs_event_node(machine: &Agent, event: &str, raw: &str) -> Result<()> {
    machine.sh(&format!("udevadm settle; chmod 0 {event}"))?;
    let daemon = Job::new([
        "vhost-devfile",
        "--socket-path=/tmp/unused",
        "--device",
        raw,
    ]);
    let output = machine.run(daemon)?;
    let text = output.describe("the daemon");
    ensure!(
        output.status == 1 && text.contains(&format!("access to {event}")),
        text
    );
    machine.sh(&format!("chmod 660 {event}")).map(drop)
}

pub fn run(harness: &Harness, rig: &mut Rig) -> Result<()> {
    rig.device_side().sh("modprobe -a evdev uhid hid_generic")?;
    let keyboard = rig
        .device_side()
        .start("exec python3 $PROGRAMS/hid_keyboard.py")?;
    let nodes = keyboard.line()?;
    let [event, raw] = [0, 1].map(|index| nodes.split(' ').nth(index).unwrap_or_default());
    let name = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
    let report = |modifiers: u32, key: u32| keyboard.expect(&format!("{modifiers} {key}"), "sent");
    let tap = |key| report(0, key).and_then(|()| report(0, 0));

    let names = format!("{} {}", name(event), name(raw));
    check_needs_event_node(rig.device_side(), event, raw)?;
    let device_side = repl(rig.device_side(), &nodes)?;
    device_side.say("(board := node(0))")?;
    let reaches_device_side = || {
        tap(B)?;
        device_side.expect("keys(board, 2)", "[48, -48]")
    };
    reaches_device_side()?;

    // A key that was down when the guest's console took the keyboard, such as the Enter that
    // started the guest, must neither stay down on the device's machine nor reach the guest.
    report(0, A)?;
    device_side.expect("keys(board, 1)", "[30]")?;
    restart(rig, &format!("--device {raw}"), &names)?;
    let in_guest = format!("/dev/devfile/{} /dev/devfile/{}", name(event), name(raw));
    let guest = repl(rig.guest(), &in_guest)?;
    guest.say("(board := node(0))")?;
    guest.expect("down(board)", "[]")?;
    report(0, 0)?;
    device_side.expect("keys(board, 1)", "[-30]")?;
    tap(B)?;
    guest.expect("keys(board, 2)", "[48, -48]")?;
    device_side.expect("keys(board, 0)", "[]")?;

    // The guest's key map and LEDs are set on the device only while the guest gets the keys.
    guest.expect(
        &format!("remap(board, {B}, 116), light(board, 1)"),
        "(None, None)",
    )?;
    guest.expect(&format!("remap(board, {LEFT_CTRL}, 0)"), "EPERM")?;
    let settings = format!("keycode(board, {B}), lights(board)");
    device_side.expect(&settings, "(116, 2)")?;

    // After EVIOCREVOKE, the device's machine must not get keys through the guest's key map.
    guest.expect("fcntl.ioctl(board, EVIOCREVOKE, 0)", "0")?;
    tap(B)?;
    device_side.expect("keys(board, 0)", "[]")?;
    guest.expect("os.close(board)", "None")?;
    inhibit_input(rig.guest(), true)?;
    reaches_device_side()?;

    // A guest that opens only the hidraw node also takes the keyboard.
    guest.say("(raw := node(1, os.O_NONBLOCK))")?;
    tap(A)?;
    guest.expect("reports(raw)", &format!("[{A}, 0]"))?;
    device_side.expect("keys(board, 0)", "[]")?;
    inhibit_input(rig.guest(), false)?;
    guest.say("(board := node(0))")?;
    guest.expect(&format!("grab(board), {settings}"), "(0, 116, 2)")?;

    // A guest's grab cannot block the switching chord. In the background, the guest gets nothing
    // from either node.
    if rig.is_relayed() {
        rig.command(&["guest", "background"], 0)?;
    } else {
        report(BOTH_CTRLS, 0)?;
        await_status(harness, rig, "/seats/0/foreground", false)?;
        rig.command(&["guest", "background"], 0)?;
        report(0, 0)?;
        guest.expect("keys(board, 2)", "[29, -29]")?;
        device_side.say("keys(board, 0)")?;
    }
    device_side.expect(&settings, "(48, 0)")?;
    reaches_device_side()?;
    guest.expect("keys(board, 0), reports(raw)", "([], [])")?;

    if !rig.is_relayed() {
        report(BOTH_CTRLS, 0)?;
        await_status(harness, rig, "/seats/0/foreground", true)?;
    }
    rig.command(&["guest", "foreground"], 0)?;
    report(0, 0)?;
    tap(B)?;
    guest.expect("keys(board, 2)", "[116, -116]")?;
    let seen = device_side.say("keys(board, 0)")?;
    ensure!(
        !seen.contains("116"),
        "the device's machine has seen {seen}"
    );

    // Stopping the daemon kills the worker while the guest's files are open. The settings must
    // still be restored.
    rig.stop_daemon()?;
    device_side.expect(&settings, "(48, 0)")?;
    reaches_device_side()?;
    guest.finish()?;

    // Once the chord has given an exclusive keyboard to the host, the guest can neither take it
    // back, nor remap or inject keys.
    if !rig.is_relayed() {
        let arguments = format!("--device {event} --sharing exclusive");
        restart(rig, &arguments, &name(event))?;
        let guest = repl(rig.guest(), &in_guest)?;
        guest.say("(board := node(0))")?;
        guest.expect(&format!("remap(board, {B}, 116)"), "None")?;
        report(BOTH_CTRLS, 0)?;
        guest.expect("keys(board, 2)", "[29, -29]")?;
        report(0, 0)?;
        guest.expect(&format!("remap(board, {B}, 117)"), "None")?;
        guest.say("os.close(board), (board := node(0)), press(board, 32, -32)")?;
        let seen = device_side.say("keys(board, 0)")?;
        ensure!(!seen.contains("32"), "the host has seen {seen}");
        reaches_device_side()?;
        guest.finish()?;
    }
    device_side.finish()?;
    keyboard.finish()
}

/// A gamepad that also has A, Enter, Alt, SysRq, Power and the left mouse button.
const IMPOSTOR: &str = r#"exec python3 -c '
import evdev, sys
pad = evdev.UInput({evdev.ecodes.EV_KEY: [28, 30, 56, 99, 116, 272, 304]})
print(pad.device.path, flush=True)
sys.stdin.read()'"#;

/// A driver VM types only if the host allows it a keyboard, whatever its device claims and sends.
pub fn gamepad_cannot_type(rig: &mut Rig) -> Result<()> {
    rig.driver().sh("modprobe uinput")?;
    let pad = rig.driver().start(IMPOSTOR)?;
    let path = pad.line()?;
    let name = path.rsplit('/').next().unwrap_or_default();
    let device_side = repl(rig.driver(), &path)?;
    device_side.say("(pad := node(0))")?;
    let guest = repl(rig.guest(), &format!("/dev/devfile/{name}"))?;
    let mut offer = |option: &str| {
        let arguments = format!("--device {path} --allow-class evdev {option}");
        restart(rig, &arguments, name)?;
        guest.say("(pad := node(0)), (tty := console())")?;
        device_side.say("press(pad, 30, -30, 28, -28, 272, -272, 304, -304)")
    };

    offer("--allow-input gamepad,keyboard")?;
    guest.expect("typed(tty)", "a")?;
    guest.expect("keys(pad, 6)", "[30, -30, 28, -28, 304, -304]")?;

    offer("")?;
    guest.expect("remap(pad, 4, 30)", "EPERM")?;
    let seen = "declared(pad), keys(pad, 2), typed(tty, 0)";
    guest.expect(seen, "([304], [304, -304], None)")?;
    let log = rig.end_daemon_for_log()?;
    let advice = "give --allow-input gamepad,pointer,keyboard";
    ensure!(log.contains(advice), "the log has no advice:\n{log}");
    [guest, device_side, pad]
        .iter()
        .try_for_each(Process::finish)
}
