// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Large calls through a queue of 16 entries. The guest's kernel warns of a chain that is longer.

use anyhow::Result;
use devfile_harness::{Harness, Scenario};
use xtask::rig::Config;

pub const SLOW: &[Scenario] = &[Scenario::new("short-queue/large-calls", 300, large_calls)];

const SETUP: &str = "modprobe vivid node_types=0x1 num_inputs=1 input_types=0
modprobe brd rd_nr=1 rd_size=4096
modprobe sg
modprobe scsi_debug dev_size_mb=16 delay=0
python3 $PROGRAMS/device_peer.py /run/far";

const DEVICES: [&str; 5] = [
    "/dev/video0",
    "/dev/ram0",
    "/dev/sg0",
    "/run/far/data",
    "/run/far/control",
];

/// Exercises a spool, a disk's requests, an ioctl's data in each direction, and more callers than
/// the queue has slots.
const CALLS: &str = r#"set -- $DEVICES
python3 $PROGRAMS/large_frames.py read_4k
head -c 2M /dev/urandom >/tmp/data
dd if=/tmp/data of=$2 bs=2M oflag=direct status=none
dd if=$2 bs=2M count=1 iflag=direct status=none | cmp - /tmp/data
sg_dd if=/tmp/data of=$3 bs=512 bpt=1024
sg_dd if=$3 of=/tmp/back bs=512 bpt=1024 count=4096
cmp /tmp/data /tmp/back
DEVICES="$4 $5" python3 $PROGRAMS/file_operations.py blocked_calls_delay_no_other"#;

fn large_calls(harness: &Harness) -> Result<()> {
    let config = Config::default()
        .setup(SETUP)
        .devices(DEVICES)
        .guest_qemu_args(["-global", "virtio-devfile-device.queue-size=16"]);
    harness.with_rig(config, |rig| rig.guest().sh(CALLS).map(drop))
}
