// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A running guest gains and loses a whole virtio-devfile device.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use serde_json::json;
use xtask::agent::Job;
use xtask::rig::{Config, Mode, Rig};

const TIMEOUT: Duration = Duration::from_secs(60);

pub const ALL: &[Scenario] = &[Scenario::new("hotplug/device-add", 300, run)];

/// A hotplug slot. The firmware must reserve room behind it for the two windows and the device's
/// other BARs.
const SLOT: &str = "pcie-root-port,id=spare,chassis=1,pref64-reserve=4G";

const NODE: &str = "/dev/devfile/zero";

/// Uses the node, and once its input has ended, tries its file and its mapping again.
const USER: &str = r#"
import mmap, os, sys
from common import DEVICES, outcome
fd = os.open(DEVICES[0], os.O_RDWR)
page = mmap.mmap(fd, mmap.PAGESIZE)
page[0] = 7
print(os.read(fd, 2), page[:2], flush=True)
sys.stdin.read()
print(outcome(os.read, fd, 1), page[:2])
"#;

fn run(harness: &Harness) -> Result<()> {
    let product = harness.artifacts.product()?;
    let socket = harness.work.join("added.sock");
    let job = Job::new([&product.daemon]).args(["--device", "/dev/zero", "--socket-path"]);
    let _daemon = harness.host.spawn(job.args([&socket]))?;
    let config = Config::new(Mode::Host)
        .devices(["/dev/null"])
        .guest_qemu_args(["-device", SLOT]);
    harness.with_rig(config, |rig| {
        let address = json!({ "type": "unix", "data": { "path": socket } });
        let backend = json!({ "type": "socket", "data": { "addr": address, "server": false } });
        for round in 0..3 {
            let chardev = json!({ "id": "added", "backend": backend });
            rig.guest().qmp("chardev-add", chardev)?;
            add_use_and_delete(rig).with_context(|| format!("round {round}"))?;
            // QEMU releases the chardev a moment after the guest has released the device.
            harness.deadline.retry("the chardev", TIMEOUT, || {
                Ok(rig
                    .guest()
                    .qmp("chardev-remove", json!({ "id": "added" }))
                    .ok())
            })?;
        }
        // The device that was there all along still works.
        rig.guest().sh("test -c $DEVICES && echo x >$DEVICES")?;
        rig.guest_mut().power_off()
    })
}

fn add_use_and_delete(rig: &Rig) -> Result<()> {
    let guest = rig.guest();
    let await_test = |test: &str| guest.await_true(test, TIMEOUT);
    let device = json!({
        "driver": "virtio-devfile", "id": "added", "chardev": "added", "bus": "spare",
    });
    guest.qmp("device_add", device)?;
    await_test(&format!("test -c {NODE}"))?;

    let job = Job::new(["python3", "-c", USER]).keep_stdin();
    let user = guest.spawn(job.env("DEVICES", NODE).env("PYTHONPATH", "/mnt"))?;
    let before = user.line()?;
    ensure!(before == r"b'\x00\x00' b'\x07\x00'", "at first: {before}");

    guest.qmp("device_del", json!({ "id": "added" }))?;
    await_test("test $(ls -d /sys/bus/virtio/drivers/virtio_devfile/virtio* | wc -l) = 1")?;
    await_test(&format!("test ! -e {NODE}"))?;
    user.close_stdin();
    let after = user.wait()?.success()?;
    ensure!(
        after == b"ENODEV b'\\x00\\x00'\n",
        "in the end: {}",
        after.escape_ascii()
    );
    Ok(())
}
