// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Two guests on one keyboard, camera, PCM and display, and a port that outlasts its device.

mod foreground;
mod input;
mod reattach;

mod turns;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub use self::foreground::await_status;
pub use self::turns::switch_and_stay;
use devfile_harness::{Harness, Scenario};
use xtask::agent::Process;
use xtask::rig::{Config, Mode, Rig};

pub const ALL: &[Scenario] = &[
    Scenario::new("sharing/driver-vm", 900, |harness| {
        share(harness, Mode::DriverVm)
    }),
    Scenario::new("sharing/reattach", 900, reattach::run),
];

pub const SLOW: &[Scenario] = &[Scenario::new("sharing/input-driver", 900, input::run)];

pub const NESTED: &[Scenario] = &[
    Scenario::new("sharing/nested-host", 900, |harness| {
        share(harness, Mode::NestedHost)
    }),
    Scenario::new("sharing/kvm", 900, share_through_kvm),
];

/// Evaluates each line of its input as Python, and prints the value.
pub const REPL: &str = "exec python3 $PROGRAMS/device_repl.py";

/// Indices into `$DEVICES`.
const KEYBOARD: usize = 0;
const CAMERA: usize = 1;
const PCM: usize = 2;
const DISPLAY: usize = 3;

const DEVICES: [&str; 4] = [
    "/tmp/keyboard",
    "/dev/video0",
    "/dev/snd/pcmC0D0p",
    "/dev/dri/by-path/platform-vkms-card",
];

const PCM_AND_DISPLAY: &str = "modprobe snd_aloop pcm_substreams=1
modprobe vgem
insmod $PROGRAMS/modules/vkms.ko";

const KEYBOARD_AND_CAMERA: &str = r#"modprobe vivid n_devs=1 node_types=0x1 num_inputs=1 input_types=0
modprobe uinput
python3 -c '
import evdev, os, signal
keyboard = evdev.UInput({evdev.ecodes.EV_KEY: range(1, 128)}, name="shared")
os.symlink(keyboard.device.path, "/tmp/keyboard")
signal.pause()' &
udevadm settle"#;

pub fn config(mode: Mode) -> Config {
    Config {
        mode,
        guests: 2,
        setup: Some(format!("{PCM_AND_DISPLAY}\n{KEYBOARD_AND_CAMERA}")),
        devices: DEVICES.map(String::from).into(),
        daemon_args: vec![
            "--sharing=handoff".into(),
            format!("--sharing={}=concurrent", DEVICES[DISPLAY]),
            "--handoff-timeout=600".into(),
        ],
        ..Config::default()
    }
}

fn repls(rig: &Rig) -> Result<(Process, [Process; 2])> {
    let guest = |index: usize| rig.guests()[index].start(REPL);
    Ok((rig.device_side().start(REPL)?, [guest(0)?, guest(1)?]))
}

fn share(harness: &Harness, mode: Mode) -> Result<()> {
    harness.with_rig(config(mode), |rig| {
        let (device_side, guests) = repls(rig)?;
        foreground::run(harness, rig, &device_side, &guests).context("the keyboard")?;
        global_names(&device_side, &guests).context("the display")?;
        turns::camera(rig).context("the camera")?;
        turns::pcm(rig).context("the PCM")?;
        outlives_a_guest(harness, rig)?;
        rig.stop_daemon()?;
        rig.guests_mut()[1].power_off()
    })
}

/// Three VMs share one emulated CPU here, so this tests only what KVM carries: calls, events and
/// pages.
fn share_through_kvm(harness: &Harness) -> Result<()> {
    let config = Config {
        setup: Some(KEYBOARD_AND_CAMERA.into()),
        devices: vec![DEVICES[KEYBOARD].into(), DEVICES[CAMERA].into()],
        daemon_args: vec!["--sharing=handoff".into(), "--handoff-timeout=600".into()],
        ..config(Mode::Kvm)
    };
    harness.with_rig(config, |rig| {
        let (device_side, guests) = repls(rig)?;
        foreground::run(harness, rig, &device_side, &guests).context("the keyboard")?;
        let status: Value = serde_json::from_slice(&rig.command(&["status", "--json"], 0)?)?;
        let has_kvm = |guest: usize| status[0]["guests"][guest]["kvm"].is_object();
        ensure!(has_kvm(0) && has_kvm(1), "not through KVM: {status}");
        outlives_a_guest(harness, rig).context("the camera")?;
        rig.stop_daemon()?;
        rig.guests_mut()[1].power_off()
    })
}

/// A guest reaches only those of a card's global names and ids that it has made itself. The first
/// guest opens the card first, and so is its master.
fn global_names(device_side: &Process, [first, second]: &[Process; 2]) -> Result<()> {
    const ALIEN: &str = "['ENOENT', 'ENOENT']";
    const OWN: &str = "['ok', 'ok']";
    for repl in [first, second, device_side] {
        repl.say(&format!("(card := node({DISPLAY}))"))?;
    }
    let (firsts, device_sides) = (
        first.say("publish(card)")?,
        device_side.say("publish(card)")?,
    );
    first.expect(&format!("reach(card, *{firsts})"), OWN)?;
    device_side.expect(&format!("reach(card, *{firsts})"), OWN)?;
    second.expect(&format!("reach(card, *{firsts})"), ALIEN)?;
    first.expect(&format!("reach(card, *{device_sides})"), ALIEN)?;
    let from_another_file = format!("drm(node({DISPLAY}), 'get_fb', {firsts}[1])[1]");
    first.expect(&from_another_file, "64")?;

    // The driver reuses a freed id for the next framebuffer, which the first guest must then not
    // reach.
    let id = first.say(&format!("drm(card, 'remove_fb', {firsts}[1])[0]"))?;
    device_side.expect("publish(card)[1]", &id)?;
    first.expect(&format!("drm(card, 'get_fb', {id})"), "ENOENT")
}

/// One guest is killed while it holds the camera, and the other must get it.
fn outlives_a_guest(harness: &Harness, rig: &mut Rig) -> Result<()> {
    let [first, second] = turns::start_both(rig, "camera", CAMERA)?;
    let expected = second.say("hold")?;
    second.say("free")?;
    first.say("hold")?;
    second.send("hold")?;
    rig.guest_mut().kill()?;
    let seen = second.line()?;
    ensure!(seen == expected, "{seen} after the kill, not {expected}");
    foreground::await_status(harness, rig, "/seats/1/holds/0", "video0")
}
