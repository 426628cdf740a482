// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests of mappings that cannot be comparisons, because they have no native run or need a device
//! without windows.

use std::time::Duration;

use anyhow::{Result, ensure};
use devfile_harness::VM_PROGRAMS;
use devfile_harness::{Harness, Scenario};
use serde_json::json;
use xtask::agent::Job;
use xtask::rig::{Config, Mode};

use super::generic_device;

const LIMIT: Duration = Duration::from_secs(400);

pub const SLOW: &[Scenario] = &[Scenario {
    name: "mappings/shadows",
    limit: LIMIT,
    run: shadows,
}];

pub const NESTED: &[Scenario] = &[
    Scenario {
        name: "mappings/what-kvm-refuses",
        limit: LIMIT,
        run: what_kvm_refuses,
    },
    Scenario {
        name: "mappings/moved-during-a-pause",
        limit: LIMIT,
        run: moved_during_a_pause,
    },
];

fn with_test_buffers(mode: Mode) -> Config {
    Config {
        mode,
        setup: Some("insmod $PROGRAMS/modules/test_buffers.ko".into()),
        devices: vec!["/dev/test_buffers".into()],
        daemon_args: vec![format!("--spec={VM_PROGRAMS}/test_buffers.spec")],
        ..Config::default()
    }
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
        let job = Job::shell("exec python3 $PROGRAMS/mappings.py written_across_a_pause");
        let writer = rig.guest().spawn(job.keep_stdin())?;
        writer.line()?;
        rig.guest().qmp("stop", json!({}))?;
        rig.driver().sh(MOVE)?;
        rig.guest().qmp("cont", json!({}))?;
        rig.driver().sh(MOVE)?;
        writer.close_stdin();
        writer.wait()?.success().map(drop)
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

/// QEMU's generic device has no windows, so the guest makes a shadow of every mapping.
fn shadows(harness: &Harness) -> Result<()> {
    let cameras = (0..2).map(|number| format!("/dev/video{number}"));
    let cards = (0..3).map(|number| format!("/dev/snd/controlC{number}"));
    let config = Config {
        guest_device: generic_device::DEVICE,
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
