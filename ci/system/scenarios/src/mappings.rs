// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests of mappings that cannot be comparisons, because they have no native run or need a device
//! without windows.

use anyhow::{Result, ensure};
use devfile_harness::VM_PROGRAMS;
use devfile_harness::{Harness, Scenario};
use xtask::rig::{Config, Mode};

pub const SLOW: &[Scenario] = &[Scenario::new("mappings/shadows", 400, shadows)];

pub const NESTED: &[Scenario] = &[
    Scenario::new("mappings/what-kvm-refuses", 400, what_kvm_refuses),
    Scenario::new("mappings/moved-during-a-pause", 400, moved_during_a_pause),
];

fn with_test_buffers(mode: Mode) -> Config {
    Config::new(mode)
        .setup("insmod $PROGRAMS/modules/test_buffers.ko")
        .devices(["/dev/test_buffers"])
        .daemon_args([format!("--spec={VM_PROGRAMS}/test_buffers.spec")])
}

fn what_kvm_refuses(harness: &Harness) -> Result<()> {
    harness.with_rig(with_test_buffers(Mode::NestedHost), |rig| {
        rig.guest()
            .sh("python3 $PROGRAMS/mappings.py what_kvm_refuses")?;
        rig.guest_mut().power_off()
    })
}

/// Moves one file's buffer, which makes test_buffers revoke the mappings of all its files.
const MOVE: &str =
    r#"python3 -c 'import fcntl; fcntl.ioctl(open("/dev/test_buffers"), 0x7400, 0)'"#;

fn moved_during_a_pause(harness: &Harness) -> Result<()> {
    harness.with_rig(with_test_buffers(Mode::Kvm), |rig| {
        let script = "exec python3 $PROGRAMS/mappings.py written_across_a_pause";
        let writer = rig.guest().start(script)?;
        writer.line()?;
        rig.guest().pause()?;
        rig.driver().sh(MOVE)?;
        rig.guest().resume()?;
        rig.driver().sh(MOVE)?;
        writer.finish()
    })
}

const SHADOWED_DEVICES: &str = "modprobe snd_dummy
modprobe snd_aloop pcm_substreams=4
modprobe snd_virmidi midi_devs=2
modprobe vivid n_devs=2 node_types=0x1,0x1 multiplanar=1,2 num_inputs=1,1 input_types=0,0
udevadm settle";

const SHADOWED_PROGRAMS: &str = r#"for case in frames frames_multi_planar mappings; do
    python3 $PROGRAMS/camera.py $case
done
for case in loopback default_device; do python3 $PROGRAMS/sound.py $case; done"#;

/// A borrowed disk has no windows, so the guest makes a shadow of every mapping.
fn shadows(harness: &Harness) -> Result<()> {
    let cameras = (0..2).map(|number| format!("/dev/video{number}"));
    let cards = (0..3).map(|number| format!("/dev/snd/controlC{number}"));
    let config = Config {
        guest_device: xtask::setup::stock_qemu::DEVICE,
        setup: Some(SHADOWED_DEVICES.into()),
        devices: cameras.chain(cards).collect(),
        ..Config::default()
    };
    harness.with_rig(config, |rig| {
        let native = rig.driver().sh(SHADOWED_PROGRAMS)?;
        let forwarded = rig.guest().sh(SHADOWED_PROGRAMS)?;
        ensure!(
            !native.is_empty() && native == forwarded,
            "native:\n{native}\nforwarded:\n{forwarded}"
        );
        rig.guest_mut().power_off()
    })
}
