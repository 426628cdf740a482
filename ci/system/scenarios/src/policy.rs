// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! What the host withholds from a guest, and the sandbox of the engine in a driver VM.

use std::time::Duration;

use anyhow::{Result, ensure};
use devfile_harness::{Harness, Scenario};
use xtask::rig::{Config, Rig};

pub const ALL: &[Scenario] = &[Scenario::new(
    "policy/classes-read-only-and-sandbox-of-a-driver-vm",
    300,
    run,
)];

const KEYBOARD: &str = "--device=/tmp/keyboard";

const SETUP: &str = "modprobe vivid node_types=0x1
link=/dev/input/by-id/usb-QEMU_QEMU_USB_Keyboard_K1-event-kbd
until [ -e $link ]; do sleep 0.1; done
ln -s $link /tmp/keyboard";

/// Prints the outcome of opening for writing, of VIDIOC_G_INPUT and of VIDIOC_S_INPUT.
const ATTEMPTS: &str = r#"python3 - $DEVICES <<'END'
import errno, fcntl, os, sys
fd = os.open(sys.argv[1], os.O_RDONLY)
for attempt in (
    lambda: os.open(sys.argv[1], os.O_RDWR),
    lambda: fcntl.ioctl(fd, 0x80045626, bytes(4)),
    lambda: fcntl.ioctl(fd, 0xC0045627, bytes(4)),
):
    try:
        attempt()
        print("ok")
    except OSError as error:
        print(errno.errorcode[error.errno])
END"#;

const WORKER_STATUS: &str = r"grep -h -E '^(CapEff|CapBnd|Seccomp):' \
    /proc/$(pgrep -x -f 'vhost-devfile --worker')/task/*/status | sort -u | cut -f 2";

fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn has_keyboard(rig: &Rig) -> Result<bool> {
    Ok(rig.guest().sh("ls /dev/devfile")?.contains("event"))
}

fn run(harness: &Harness) -> Result<()> {
    let config = Config::default()
        .setup(SETUP)
        .qemu_args(["-device", "qemu-xhci", "-device", "usb-kbd,serial=K1"])
        .devices(["/dev/video0"])
        .daemon_args([KEYBOARD, "--allow-class=v4l2", "--read-only"]);
    harness.with_rig(config, |rig| {
        let status = words(&rig.driver().sh(WORKER_STATUS)?);
        let confined = format!("{0:016x} {0:016x} 2", 0);
        ensure!(status == confined, "the engine's threads have: {status}");
        ensure!(!has_keyboard(rig)?, "a camera's VM has offered a keyboard");
        let read_only = words(&rig.guest().sh(ATTEMPTS)?);
        ensure!(read_only == "EACCES ok EPERM", "--read-only: {read_only}");

        let deny = "--deny-ioctl=VIDIOC_G_*";
        rig.restart_daemon(&[KEYBOARD, deny, "--notify=adaptive"].map(String::from))?;
        harness.deadline.until(
            "the keyboard, once allowed",
            Duration::from_secs(60),
            || has_keyboard(rig),
        )?;
        let denied = words(&rig.guest().sh(ATTEMPTS)?);
        ensure!(denied == "ok EPERM ok", "{deny}: {denied}");
        Ok(())
    })
}
