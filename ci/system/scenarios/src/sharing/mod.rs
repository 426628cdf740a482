// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Two guests on one keyboard, camera, PCM and display, and a port that outlasts its device.

mod foreground;
mod puppet;
mod reattach;
mod turns;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub use self::foreground::await_status;
pub use self::puppet::Puppet;
pub use self::turns::switch_and_stay;
use devfile_harness::{Harness, Scenario};
use xtask::rig::{Config, Mode, Rig};

const LIMIT: Duration = Duration::from_secs(900);

pub const ALL: &[Scenario] = &[
    Scenario {
        name: "sharing/driver-vm",
        limit: LIMIT,
        run: |harness| share(harness, Mode::DriverVm),
    },
    Scenario {
        name: "sharing/reattach",
        limit: LIMIT,
        run: reattach::run,
    },
];

pub const NESTED: &[Scenario] = &[
    Scenario {
        name: "sharing/nested-host",
        limit: LIMIT,
        run: |harness| share(harness, Mode::NestedHost),
    },
    Scenario {
        name: "sharing/kvm",
        limit: LIMIT,
        run: share_through_kvm,
    },
];

/// The nodes' places in `$DEVICES`.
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

fn puppets(rig: &Rig) -> Result<(Puppet, [Puppet; 2])> {
    let guest = |index: usize| Puppet::start(&rig.guests()[index]);
    Ok((Puppet::start(rig.device_side())?, [guest(0)?, guest(1)?]))
}

fn share(harness: &Harness, mode: Mode) -> Result<()> {
    harness.with_rig(config(mode), |rig| {
        let (far, guests) = puppets(rig)?;
        foreground::run(harness, rig, &far, &guests).context("the keyboard")?;
        global_names(&far, &guests).context("the display")?;
        turns::camera(rig).context("the camera")?;
        turns::pcm(rig).context("the PCM")?;
        outlives_a_guest(harness, rig)?;
        rig.stop_daemon()?;
        rig.guests_mut()[1].power_off()
    })
}

/// Three VMs share one emulated CPU, so this has only what KVM carries: calls, events and pages.
fn share_through_kvm(harness: &Harness) -> Result<()> {
    let config = Config {
        setup: Some(KEYBOARD_AND_CAMERA.into()),
        devices: vec![DEVICES[KEYBOARD].into(), DEVICES[CAMERA].into()],
        daemon_args: vec!["--sharing=handoff".into(), "--handoff-timeout=600".into()],
        ..config(Mode::Kvm)
    };
    harness.with_rig(config, |rig| {
        let (far, guests) = puppets(rig)?;
        foreground::run(harness, rig, &far, &guests).context("the keyboard")?;
        let status: Value = serde_json::from_slice(&rig.command(&["status", "--json"], 0)?)?;
        let has_kvm = |guest: usize| status[0]["guests"][guest]["kvm"].is_object();
        ensure!(has_kvm(0) && has_kvm(1), "not through KVM: {status}");
        outlives_a_guest(harness, rig).context("the camera")?;
        rig.stop_daemon()?;
        rig.guests_mut()[1].power_off()
    })
}

/// The first guest opens the card first, and so is its master.
fn global_names(far: &Puppet, [first, second]: &[Puppet; 2]) -> Result<()> {
    const ALIEN: &str = "['ENOENT', 'ENOENT']";
    const OWN: &str = "['ok', 'ok']";
    for puppet in [first, second, far] {
        puppet.say(&format!("(card := node({DISPLAY}))"))?;
    }
    let (firsts, fars) = (first.say("publish(card)")?, far.say("publish(card)")?);
    first.expect(&format!("reach(card, *{firsts})"), OWN)?;
    far.expect(&format!("reach(card, *{firsts})"), OWN)?;
    second.expect(&format!("reach(card, *{firsts})"), ALIEN)?;
    first.expect(&format!("reach(card, *{fars})"), ALIEN)?;
    let from_another_file = format!("drm(node({DISPLAY}), 'get_fb', {firsts}[1])[1]");
    first.expect(&from_another_file, "64")?;

    // The driver gives a name that has been freed to the next who asks.
    let id = first.say(&format!("drm(card, 'remove_fb', {firsts}[1])[0]"))?;
    far.expect("publish(card)[1]", &id)?;
    first.expect(&format!("drm(card, 'get_fb', {id})"), "ENOENT")
}

/// One guest is killed with the camera in its hands.
fn outlives_a_guest(harness: &Harness, rig: &mut Rig) -> Result<()> {
    let [first, second] = turns::start_both(rig, "camera", CAMERA)?;
    let expected = second.say("hold")?;
    second.say("free")?;
    first.say("hold")?;
    second.send("hold")?;
    rig.guest_mut().kill()?;
    let seen = second.answer()?;
    ensure!(seen == expected, "{seen} after the kill, not {expected}");
    foreground::await_status(harness, rig, "/seats/1/holds/0", "video0")
}
