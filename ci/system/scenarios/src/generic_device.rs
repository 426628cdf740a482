// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Input and hidraw through the generic vhost-user device of an unpatched QEMU. The host is a VM,
//! because this machine may have neither uinput nor uhid.

use anyhow::{Result, ensure};
use devfile_harness::{Harness, Scenario};
use xtask::rig::{Config, Mode};

pub const NESTED: &[Scenario] = &[Scenario::new(
    "generic-device/input-and-hidraw",
    300,
    input_and_hidraw,
)];

/// The `-device` option that docs/user/installing.md gives.
pub const DEVICE: &str =
    "vhost-user-test-device-pci,virtio-id=37,num_vqs=3,vq_size=512,config_size=16";

const SET_UP: &str = "modprobe -a evdev uinput uhid hid_generic
python3 $PROGRAMS/device_peer.py /tmp/far --input
python3 $PROGRAMS/hid_peer.py /tmp";

const DEVICES: &str = "/tmp/far/data /tmp/far/control /tmp/far/event /tmp/token /tmp/control";

const PROGRAMS: &str = r#"set -- $DEVICES
for case in by_read by_epoll; do python3 $PROGRAMS/input_device.py $case; done
for case in feature_reports one_report_for_each_read; do
    DEVICES="$4 $5 $4" python3 $PROGRAMS/hidapi_program.py $case
done"#;

fn input_and_hidraw(harness: &Harness) -> Result<()> {
    let config = Config {
        mode: Mode::NestedHost,
        guest_device: DEVICE,
        setup: Some(SET_UP.into()),
        devices: DEVICES.split(' ').map(String::from).collect(),
        ..Config::default()
    };
    harness.with_rig(config, |rig| {
        let (native, forwarded) = (rig.host().sh(PROGRAMS)?, rig.guest().sh(PROGRAMS)?);
        ensure!(
            !native.is_empty() && native == forwarded,
            "native:\n{native}\nforwarded:\n{forwarded}"
        );
        Ok(())
    })
}
