// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Only one machine uses a disk at a time, whether through its block node or its SCSI generic node.

use anyhow::Result;
use xtask::agent::{Agent, Job, Process};
use xtask::rig::Rig;

use super::restart;

/// A USB stick, which appears as `sda` and `sg0`.
pub const USB_STICK: &str = "-device qemu-xhci -device usb-storage,drive=stick \
    -drive if=none,id=stick,driver=null-co,size=16M,read-zeroes=on,snapshot=on";

const SETUP: &str = "modprobe -a sg sd_mod usb_storage
until [ -e /dev/sda ]; do sleep 0.1; done
udevadm settle; mkfs.ext4 -q /dev/sda; udevadm settle; mkdir /tmp/fs";

const MOUNT: &str = "mount /dev/sda /tmp/fs";
const BUSY: &str = "Device or resource busy";
const LISTED: &str =
    "vhost-devfile list | grep -E '^/dev/(sda|sg0) ' | { grep -c 'in use' || true; }";

/// How many of the daemon's files have the disk open for writing.
const WRITERS: &str = r#"for pid in $(pidof vhost-devfile); do
    find /proc/$pid/fd -lname /dev/sda -perm -u+w
done | wc -l"#;

fn is_refused(machine: &Agent, command: &str) -> Result<()> {
    machine.expect(&format!("{{ ! {command}; }} 2>&1 | grep -o '{BUSY}'"), BUSY)
}

/// Keeps a node open for reading until it is ended.
fn hold(machine: &Agent, node: &str) -> Result<Process> {
    let holder = machine.start(&format!("exec 3<{node}; echo; cat"))?;
    holder.line().map(|_| holder)
}

/// Whichever of the guest and the device's machine opens the disk second is refused.
fn is_used_in_turn(rig: &Rig, node: &str) -> Result<()> {
    let (guest, device_side) = (rig.guest(), rig.device_side());
    device_side.expect(LISTED, "0")?;
    device_side.sh(MOUNT)?;
    device_side.expect(LISTED, "2")?;
    is_refused(guest, &format!("cat {node}"))?;
    device_side.sh("umount /tmp/fs")?;
    let holder = hold(guest, node)?;
    device_side.sh(&format!("! {MOUNT}"))?;
    holder.finish()
}

pub fn run(rig: &mut Rig) -> Result<()> {
    rig.device_side().sh(SETUP)?;
    restart(rig, "--device usb:46f4:0001 --device /dev/null", "null")?;

    restart(rig, "--device /dev/sg0", "sg0")?;
    is_used_in_turn(rig, "/dev/devfile/sg0")?;
    restart(rig, "--device /dev/sda --read-only", "sda")?;
    is_used_in_turn(rig, "/dev/devfile/sda")?;

    restart(rig, "--device /dev/sda --device /dev/sg0", "sda sg0")?;
    let (guest, device_side) = (rig.guest(), rig.device_side());
    guest.sh("mkdir /tmp/fs; mount -o ro /dev/devfile/sda /tmp/fs; ls /tmp/fs")?;
    guest.sh("sg_turs /dev/devfile/sg0")?;
    device_side.expect(WRITERS, "0")?;
    guest.sh("mount -o remount,rw /tmp/fs; echo ours >/tmp/fs/note; sync")?;
    device_side.expect(WRITERS, "1")?;
    guest.sh("umount /tmp/fs; udevadm settle")?;
    let read_back = format!("if {MOUNT}; then cat /tmp/fs/note; umount /tmp/fs; fi");
    device_side.await_output(&read_back, "ours")?;

    // flock() on a character node, as programs use on serial ports, is seen by both machines.
    let script = "exec 3</dev/devfile/sg0; flock 3; echo; cat";
    let locker = guest.start(script)?;
    locker.line()?;
    let try_lock = |node| format!("flock -n {node} echo granted || echo refused");
    device_side.expect(&try_lock("/dev/sg0"), "refused")?;
    locker.finish()?;
    let locker = device_side.start("exec 3</dev/sg0; flock 3; echo; cat")?;
    locker.line()?;
    guest.expect(&try_lock("/dev/devfile/sg0"), "refused")?;
    let waiter = guest.spawn(Job::shell("flock /dev/devfile/sg0 echo granted"))?;
    locker.finish()?;
    waiter.wait()?.success().map(drop)
}
