// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Two guests' input drivers on one keyboard and one gamepad, under each policy.

use anyhow::{Context, Result};
use devfile_harness::Harness;
use devfile_harness::compare::inhibit_input;
use serde_json::json;
use xtask::agent::Process;
use xtask::cmd::words;
use xtask::rig::{Config, Rig};

use super::{REPL, await_status};

const SETUP: &str = "modprobe -a uinput uhid hid_generic
python3 $PROGRAMS/hid_peer.py /tmp";
const KEYBOARD: &str = "/dev/input/by-id/usb-QEMU_QEMU_USB_Keyboard_K1-event-kbd";

/// Presses A and Enter.
const TYPE_A: &str = "press(board, 30, -30, 28, -28)";

/// The device's side and each guest, with the keyboard open on the first and the guests' consoles.
struct Machines {
    device_side: Process,
    guests: [Process; 2],
}

impl Machines {
    fn start(rig: &Rig) -> Result<Self> {
        let device_side = rig.driver().start(REPL)?;
        let guests = [rig.guests()[0].start(REPL)?, rig.guests()[1].start(REPL)?];
        device_side.say("(board := node(2)), (pad := node(0))")?;
        for guest in &guests {
            guest.say("(tty := console())")?;
        }
        Ok(Self {
            device_side,
            guests,
        })
    }

    fn ask_peer(&self, command: &str, answer: &str) -> Result<()> {
        let line = format!("sys.modules['common'].ask_peer('{command}')");
        self.device_side.expect(&line, answer)
    }
}

pub fn run(harness: &Harness) -> Result<()> {
    let config = Config {
        guests: 2,
        ..Config::default()
    };
    let config = config
        .qemu_args(words(
            "-device qemu-xhci -device usb-kbd,id=keyboard,serial=K1",
        ))
        .setup(SETUP)
        .devices(["/tmp/pad", "/tmp/control", KEYBOARD]);
    harness.with_rig(config, |rig| {
        foreground(harness, rig).context("foreground")?;
        exclusive(rig).context("exclusive")?;
        concurrent(rig).context("concurrent")?;
        read_only(rig).context("--read-only")?;
        reattach(rig).context("--reattach")?;
        rig.stop_daemon()
    })
}

fn foreground(harness: &Harness, rig: &Rig) -> Result<()> {
    let machines = Machines::start(rig)?;
    let (device_side, [first, second]) = (&machines.device_side, &machines.guests);
    device_side.say(TYPE_A)?;
    first.expect("typed(tty)", "a")?;

    // What a guest sets in the background reaches the device when the guest comes to the front.
    second.say("(board := node(2)), (pad := node(0))")?;
    let settings = "remap(board, 5, 44), light(board, 3), keycode(board, 5), upload(pad, 7)";
    second.expect(settings, "(None, None, 44, 0)")?;
    device_side.expect(
        "keycode(board, 5), lights(board), move(pad, 77)",
        "(48, 0, None)",
    )?;
    rig.command(&["guest", "foreground"], 1)?;
    await_status(harness, rig, "/seats/1/foreground", true)?;
    device_side.say("until('keycode(board, 5), lights(board)', (44, 8))")?;
    second.say("until('axis(pad)', (77, 9999))")?;
    machines.ask_peer("next_heard", "upload 7 0")?;
    second.say("play(pad, 0)")?;
    machines.ask_peer("next_heard", "play 1")?;
    device_side.say("press(board, 31, -31, 28, -28)")?;
    second.expect("typed(tty)", "s")?;
    first.expect("typed(tty, 0)", "None")?;

    // Events that are lost on the way are reported, and the state is right afterwards.
    rig.guests()[1].pause()?;
    device_side.say("move(pad, 1), time.sleep(0.1), press(pad, 304)")?;
    machines.ask_peer("sweep 2100", "None")?;
    rig.guests()[1].resume()?;
    second.say("await_loss(pad), until('down(pad), axis(pad)[0]', ([304], 2100))")?;
    device_side.say("press(pad, -304)").map(drop)
}

fn exclusive(rig: &mut Rig) -> Result<()> {
    rig.restart_daemon(&words("--sharing exclusive"))?;
    let Machines {
        device_side,
        guests,
    } = Machines::start(rig)?;
    // One guest's console has the keyboard. The other's gets it once that has let go.
    let holder = usize::from(guests[0].say("os.close(node(2))")? == "EBUSY");
    let (other, others_vm) = (&guests[1 - holder], &rig.guests()[1 - holder]);
    other.expect("node(2)", "EBUSY")?;
    inhibit_input(&rig.guests()[holder], true)?;
    other.expect("keycode(node(2), 5)", "48")?;
    device_side.say(TYPE_A)?;
    other.expect("typed(tty)", "a")?;
    inhibit_input(&rig.guests()[holder], false)?;
    other.finish()?;

    // A gamepad that is busy when it appears has its axes' ranges once it is free.
    guests[holder].say("(pad := node(0))")?;
    let name = device_side.say("os.path.basename(os.path.realpath(DEVICES[0]))")?;
    others_vm.sh("udevadm settle; rmmod devfile_input; modprobe devfile_input")?;
    let pad = format!("os.open('/dev/devfile/{name}', 0)");
    let other = others_vm.start(REPL)?;
    other.say(&format!("until({pad:?}, 'EBUSY')"))?;
    guests[holder].say("os.close(pad)")?;
    other
        .say(&format!("until({:?}, 9999)", format!("axis({pad})[1]")))
        .map(drop)
}

fn concurrent(rig: &mut Rig) -> Result<()> {
    rig.restart_daemon(&words("--sharing concurrent"))?;
    let Machines {
        device_side,
        guests,
    } = Machines::start(rig)?;
    let [first, second] = &guests;
    for guest in &guests {
        guest.say("(board := node(2))")?;
    }
    let lock = "fcntl.flock(board, fcntl.LOCK_EX | fcntl.LOCK_NB)";
    first.expect(&format!("grab(board), {lock}"), "(0, None)")?;
    for other in [second, &device_side] {
        other.expect("grab(board)", "EBUSY")?;
        other.expect(lock, "EAGAIN")?;
    }
    device_side.say("press(board, 31, -31)")?;
    first.expect("keys(board, 2), remap(board, 5, 44)", "([31, -31], None)")?;
    first.say("os.close(board)")?;
    second.expect(lock, "None")?;
    device_side.say(TYPE_A)?;
    for guest in &guests {
        guest.expect("typed(tty)", "a")?;
    }
    device_side.expect("keycode(board, 5)", "44")?;
    rig.stop_daemon()?;
    device_side.expect("keycode(board, 5)", "48")
}

fn read_only(rig: &mut Rig) -> Result<()> {
    rig.start_daemon(&words("--read-only"))?;
    rig.command(&["guest", "foreground"], 0)?;
    let Machines {
        device_side,
        guests,
    } = Machines::start(rig)?;
    guests[0].expect("node(2)", "EACCES")?;
    guests[0].expect("remap(os.open(DEVICES[2], 0), 5, 44)", "EPERM")?;
    device_side.say(TYPE_A)?;
    guests[0].expect("typed(tty)", "a")
}

/// A keyboard that comes back has the guest's key map and lights, and no key stays down.
fn reattach(rig: &mut Rig) -> Result<()> {
    rig.restart_daemon(&words("--reattach --reattach-timeout 600"))?;
    rig.command(&["guest", "foreground"], 0)?;
    let Machines {
        device_side,
        guests,
    } = Machines::start(rig)?;
    guests[0].say("(board := node(2)), remap(board, 5, 44), light(board, 3)")?;
    device_side.say("press(board, 42), os.close(board)")?;
    guests[0].expect("keys(board, 1)", "[42]")?;
    rig.driver()
        .qmp("device_del", json!({ "id": "keyboard" }))?;
    guests[0].expect("keys(board, 1)", "[-42]")?;
    let keyboard = json!({ "driver": "usb-kbd", "serial": "K1" });
    rig.driver().qmp("device_add", keyboard)?;
    device_side.say("until('keycode(board := node(2), 5), lights(board)', (44, 8))")?;
    device_side.say(TYPE_A)?;
    guests[0].expect("keys(board, 4), typed(tty)", "([30, -30, 28, -28], 'a')")
}
