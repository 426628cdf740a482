// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! What becomes of a disk when others use it, and when it or its driver goes.

mod crashes;
mod readers;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use devfile_harness::{Harness, Scenario};
use xtask::agent::Job;
use xtask::cmd::Run;
use xtask::rig::{Config, Mode, Rig};
use xtask::setup::packages;

pub const ALL: &[Scenario] = &[Scenario::new("disks/crashes/few", 400, crashes::few)];

pub const SLOW: &[Scenario] = &[
    Scenario::new("disks/lifetimes", 400, lifetimes),
    Scenario::new("disks/open-file-stays-with-its-medium", 300, medium_change),
    Scenario::new("disks/readers-of-two-daemons", 300, readers::run),
    Scenario::new("disks/host", 300, on_host),
    Scenario::new("disks/crashes/many", 2400, crashes::many),
];

const TIMEOUT: Duration = Duration::from_secs(120);

/// A loop device on this machine, backed by a new file. Making one needs root.
pub struct Loop(pub String);

impl Loop {
    pub fn new(file: &Path, bytes: u64) -> Result<Self> {
        std::fs::File::create(file)?.set_len(bytes)?;
        let mut losetup = packages::as_root("losetup");
        let node = losetup.args(["--find", "--show"]).arg(file).read()?;
        let made = Self(node.trim().into());
        let user = Command::new("id").arg("-u").read()?;
        packages::as_root("chown")
            .args([user.trim(), &made.0])
            .run()?;
        Ok(made)
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        let _ = packages::as_root("chown").args(["0", &self.0]).run();
        let _ = packages::as_root("losetup").args(["-d", &self.0]).run();
    }
}

fn on_host(harness: &Harness) -> Result<()> {
    let image = harness.work.join("image");
    let disk = Loop::new(&image, 32 << 20)?;
    let config = Config::new(Mode::Host).devices([disk.0.clone()]);
    harness.with_rig(config, |rig| {
        rig.guest().sh("$PROGRAMS/ext4.sh $DEVICES")?;
        rig.guest().sh("mkdir /tmp/fs; mount $DEVICES /tmp/fs")?;
        std::fs::File::options()
            .write(true)
            .open(&image)?
            .set_len(64 << 20)?;
        packages::as_root("losetup").args(["-c", &disk.0]).run()?;
        rig.guest()
            .await_true("lsblk -no SIZE $DEVICES | grep -q 64M", TIMEOUT)?;
        rig.guest()
            .sh("resize2fs $DEVICES; umount /tmp/fs; e2fsck -f -n $DEVICES")?;
        rig.restart_daemon(&["--read-only".into()])?;
        let is_read_only = rig.guest().sh("blockdev --getro $DEVICES")?;
        ensure!(is_read_only == "1", "--read-only gives a writable disk");
        rig.guest()
            .sh("mount $DEVICES /tmp/fs; ls /tmp/fs/numbers")?;
        Ok(())
    })
}

const SETUP: &str = "$PROGRAMS/disks_setup.sh
udevadm settle
mkdir /tmp/fs
mkfs.ext4 -q /dev/sda
mkfs.ext4 -q /dev/loop0
printf '8192,16384\n' | sfdisk --quiet /dev/ram0";

/// Writes to the file system until a write fails.
const WRITER: &str =
    "echo; while dd if=/dev/zero of=/tmp/fs/file bs=1M count=4 conv=fsync; do :; done";

/// The error of a `command` that must fail.
fn refusal(rig: &Rig, command: &str) -> Result<String> {
    let script = format!("{{ ! {command}; }} 2>&1 | sed 's/.*: //'");
    rig.guest().sh(&script)
}

fn is_used_in_turn(rig: &Rig) -> Result<()> {
    let (guest, driver) = (rig.guest(), rig.driver());
    driver.sh("mount /dev/sda /tmp/fs; echo theirs >/tmp/fs/note")?;
    let refused = refusal(rig, "dd if=/dev/sdfwda of=/dev/null count=1 status=none")?;
    ensure!(refused == "Device or resource busy", "gave {refused:?}");
    driver.sh("umount /tmp/fs")?;
    let note = guest.sh("mount /dev/sdfwda /tmp/fs; cat /tmp/fs/note; echo ours >/tmp/fs/note")?;
    ensure!(note == "theirs", "the guest reads {note:?}");
    driver.sh("! mount /dev/sda /tmp/fs")?;
    guest.sh("umount /tmp/fs; udevadm settle")?;
    let note = driver.sh("mount /dev/sda /tmp/fs; cat /tmp/fs/note; umount /tmp/fs")?;
    ensure!(note == "ours", "the driver VM reads {note:?}");
    Ok(())
}

/// With `--reattach`, no write may be only in a cache that could go with the driver VM.
fn writes_are_flushed_unasked(rig: &Rig) -> Result<()> {
    let flushes = || -> Result<u32> {
        let script = "awk '{ print $16 }' /sys/block/loop0/stat";
        Ok(rig.driver().sh(script)?.parse()?)
    };
    // With `dsync`, the guest sends each write with FUA, and then a flush. The back end may add
    // flushes of its own.
    for (flags, least) in [("direct", 5), ("direct,dsync", 15)] {
        let before = flushes()?;
        let script =
            format!("dd if=/dev/zero of=/dev/vdfwdb bs=4K seek=8000 count=5 oflag={flags}");
        rig.guest().sh(&script)?;
        let made = flushes()? - before;
        ensure!(
            made >= least,
            "five {flags} writes have made {made} flushes"
        );
    }
    Ok(())
}

fn a_failure_is_passed_on(rig: &Rig) -> Result<()> {
    // The next WRITE(10) ends with DID_NO_CONNECT.
    let script = "echo 2 -1 0x2a 1 0 0 0 0 0 | tee /sys/kernel/debug/scsi_debug/*:*/error";
    rig.driver().sh(script)?;
    let write = "dd if=/dev/zero of=/dev/sdfwda count=1 oflag=direct status=none";
    let refused = refusal(rig, write)?;
    ensure!(refused == "Input/output error", "gave {refused:?}");
    rig.guest().sh(write).map(drop)
}

/// `LOOP_CHANGE_FD`
const CHANGE_MEDIUM: &str = r#"cp $WORK/fixed $WORK/other
python3 -c 'import fcntl, sys; fcntl.ioctl(0, 0x4C06, 3)' </dev/loop1 3<$WORK/other"#;

const READ_FOR_EACH_LINE: &str = "exec 3<$DEVICES
while read -r _; do
    if error=$(dd of=/dev/null count=1 status=none <&3 2>&1); then echo read; else echo ${error##*: }; fi
done";

/// An open file must not reach a new medium. Without the block shim the guest gets a plain node,
/// whose open files outlast the node, as a hostile guest's would.
fn medium_change(harness: &Harness) -> Result<()> {
    let config = Config::default()
        .setup("$PROGRAMS/disks_setup.sh")
        .devices(["/dev/loop1"]);
    harness.with_rig(config, |rig| {
        rig.stop_daemon()?;
        rig.guest()
            .await_true("rmmod devfile_block 2>/dev/null", TIMEOUT)?;
        let ban = "echo install devfile_block false >/etc/modprobe.d/plain.conf";
        rig.guest().sh(ban)?;
        rig.start_daemon(&[])?;
        let reader = rig.guest().start(READ_FOR_EACH_LINE)?;
        let read = || reader.say("");
        let before = read()?;
        rig.driver().sh(CHANGE_MEDIUM)?;
        let outcomes = [before, read()?];
        ensure!(outcomes == ["read", "No such device"], "gave {outcomes:?}");
        Ok(())
    })
}

fn lifetimes(harness: &Harness) -> Result<()> {
    let config = Config::default()
        .setup(SETUP)
        .devices(["/dev/sda", "/dev/loop0", "/dev/ram0p1"])
        .daemon_args(["--reattach"]);
    harness.with_rig(config, |rig| {
        rig.guest().sh("mkdir /tmp/fs; ls /dev/disk/by-uuid/*")?;
        let size = rig.guest().sh("blockdev --getsz /dev/vdfwdc")?;
        ensure!(size == "16384", "the partition has {size} sectors");
        is_used_in_turn(rig)?;
        writes_are_flushed_unasked(rig)?;
        a_failure_is_passed_on(rig)?;
        rig.guest().sh("udevadm settle")?;
        rig.guest()
            .await_true("rmmod devfile_block 2>/dev/null", TIMEOUT)?;
        rig.guest().sh("modprobe devfile_block; udevadm settle")?;

        // The guest must not see another file that is put behind the same loop device.
        let swap = "losetup -d /dev/loop0; udevadm settle; losetup /dev/loop0 $WORK/fixed";
        rig.driver().sh(swap)?;
        rig.guest().await_true("[ ! -e /dev/vdfwdb ]", TIMEOUT)?;

        // A disk that is deleted goes despite --reattach, because it may have lost what was in its
        // cache.
        rig.guest().sh("mount /dev/sdfwda /tmp/fs")?;
        let writer = rig.guest().spawn(Job::shell(WRITER))?;
        writer.line()?;
        rig.driver().sh("echo 1 >/sys/block/sda/device/delete")?;
        writer.wait()?;
        rig.guest().await_true("[ ! -e /dev/sdfwda ]", TIMEOUT)?;
        rig.guest().sh("umount /tmp/fs")?;
        let left = rig.guest().sh("ls /sys/block | grep fwd")?;
        ensure!(left == "vdfwdc", "the guest has {left}");

        rig.guest()
            .sh("mkfs.ext4 -q /dev/vdfwdc; mount /dev/vdfwdc /tmp/fs")?;
        let writer = rig.guest().spawn(Job::shell(WRITER))?;
        writer.line()?;
        rig.stop_daemon()?;
        writer.wait()?;
        rig.guest().sh("umount /tmp/fs")?;
        rig.guest()
            .await_true("rmmod devfile_block 2>/dev/null", TIMEOUT)
    })
}
