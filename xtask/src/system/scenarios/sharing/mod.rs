// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Two guests on one keyboard, camera, PCM and display, and a port that outlasts its device.

mod foreground;
mod puppet;
mod reattach;
mod turns;

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::puppet::Puppet;
pub use self::turns::switch_and_stay;
use crate::rig::{Config, Mode, Rig};
use crate::system::{Harness, Scenario};

const LIMIT: Duration = Duration::from_secs(900);

pub const ALL: &[Scenario] = &[Scenario {
    name: "sharing/driver-vm",
    limit: LIMIT,
    run: |harness| share(harness, Mode::DriverVm),
}];

pub const SLOW: &[Scenario] = &[Scenario {
    name: "sharing/reattach",
    limit: LIMIT,
    run: reattach::run,
}];

pub const NESTED: &[Scenario] = &[
    Scenario {
        name: "sharing/nested-host",
        limit: LIMIT,
        run: |harness| share(harness, Mode::NestedHost),
    },
    Scenario {
        name: "sharing/kvm",
        limit: LIMIT,
        run: |harness| share(harness, Mode::Kvm),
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

const SETUP: &str = r#"modprobe vivid n_devs=1 node_types=0x1 num_inputs=1 input_types=0
modprobe snd_aloop pcm_substreams=1
modprobe -a uinput vgem
insmod $PROGRAMS/modules/vkms.ko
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
        setup: Some(SETUP.into()),
        devices: DEVICES.map(String::from).into(),
        daemon_args: vec![
            "--sharing=handoff".into(),
            format!("--sharing={}=concurrent", DEVICES[DISPLAY]),
            "--handoff-timeout=600".into(),
        ],
        ..Config::default()
    }
}

fn share(harness: &Harness, mode: Mode) -> Result<()> {
    harness.with_rig(config(mode), |rig| {
        let far = Puppet::start(rig.device_side())?;
        let guests = [
            Puppet::start(&rig.guests()[0])?,
            Puppet::start(&rig.guests()[1])?,
        ];
        foreground::run(harness, rig, &far, &guests).context("the keyboard")?;
        global_names(&far, &guests).context("the display")?;
        turns::camera(rig).context("the camera")?;
        turns::pcm(rig).context("the PCM")?;
        outlives_a_guest(harness, rig)?;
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
