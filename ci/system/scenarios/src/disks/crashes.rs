// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A guest writes to a file system on an NVMe disk, whose driver VM is killed again and again.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, ensure};
use devfile_harness::Harness;
use xtask::agent::Job;
use xtask::rig::{Config, Rig, option_value};

use super::TIMEOUT;

/// The quick and the slow scenario together kill the driver VM twenty times.
const FEW_KILLS: usize = 2;
const MANY_KILLS: usize = 18;
const DISK_BYTES: u64 = 96 << 20;
/// The file system's size. `crash` writes directly to the block after it, where the write cannot be
/// held up by the file system.
const FILE_SYSTEM_BLOCKS: usize = 24_000;

/// These four must match durable_writer.py.
const SLOTS: u64 = 1024;
const TAG: &[u8] = b"LEDGER";
const RECORD: usize = 16;
const BLOCK: usize = 4096;

/// Keeps many requests in flight, and reads back what it has written.
const LOAD: &str = "until [ -e /tmp/enough ]; do
    fio --name=load --filename=/tmp/fs/load --size=16M --rw=randwrite --bs=16k --ioengine=libaio \
        --iodepth=16 --direct=1 --verify=crc32c --verify_fatal=1 --verify_state_save=0 \
        --randrepeat=0 --thread >/dev/null
done";

fn nvme(image: &Path, serial: &str) -> Vec<String> {
    let drive = format!("if=none,id=nvme,format=raw,file={}", option_value(image));
    let device = format!("nvme,drive=nvme,serial={serial}");
    vec!["-drive".into(), drive, "-device".into(), device]
}

fn durable(rig: &Rig) -> Result<u64> {
    let script = "cat /tmp/durable 2>/dev/null || echo 0";
    Ok(rig.guest().sh(script)?.parse()?)
}

fn await_progress(harness: &Harness, rig: &Rig) -> Result<()> {
    let before = durable(rig)?;
    harness.deadline.until("the ledger to grow", TIMEOUT, || {
        Ok(durable(rig)? > before + 64)
    })
}

fn number_in(block: &[u8]) -> Option<u64> {
    let first = block.get(..RECORD)?;
    let number = str::from_utf8(first.strip_prefix(TAG)?).ok()?.parse().ok();
    number.filter(|_| block.chunks(RECORD).all(|record| record == first))
}

/// Checks that no flushed write was lost. Each slot must hold the last block that the guest was
/// told is durable, or a later one.
fn check_ledger(image: &Path, durable: u64) -> Result<()> {
    let found = Vec::from_iter(fs::read(image)?.chunks(BLOCK).filter_map(number_in));
    for number in durable.saturating_sub(SLOTS)..durable {
        let covers = |other: &u64| *other >= number && other % SLOTS == number % SLOTS;
        ensure!(
            found.iter().any(covers),
            "block {number} of {durable} was flushed, and is not on the disk"
        );
    }
    Ok(())
}

/// Kills the driver VM, and makes a write that must wait for the next one. The load alone might
/// have no write waiting, because the crash can catch fio in its reads and the ledger in a flush.
fn crash(harness: &Harness, rig: &mut Rig, image: &Path, round: usize) -> Result<()> {
    await_progress(harness, rig)?;
    rig.kill_driver_vm()?;
    let mark = format!("round {round}\n");
    let write = Job::shell(&format!(
        "dd of=$DEVICES bs={BLOCK} seek={FILE_SYSTEM_BLOCKS} conv=sync oflag=direct status=none"
    ));
    let writer = rig.guest().spawn(write.keep_stdin())?;
    writer.write(mark.as_bytes())?;
    writer.close_stdin();
    rig.guest()
        .await_true("awk '{ exit !$2 }' /sys/block/vdfwda/inflight", TIMEOUT)?;
    check_ledger(image, durable(rig)?)?;
    ensure!(writer.ended().is_none(), "a write has not waited");

    rig.relaunch_driver_vm(&nvme(image, "ours"))?;
    writer.wait()?.success()?;
    let is_written = fs::read(image)?[FILE_SYSTEM_BLOCKS * BLOCK..].starts_with(mark.as_bytes());
    ensure!(is_written, "the write that waited is not on the disk");
    Ok(())
}

/// A different disk under the same name must appear as a new disk, and get none of the waiting
/// writes.
fn swap_disks(harness: &Harness, rig: &mut Rig, image: &Path) -> Result<()> {
    let stranger = harness.work.join("stranger");
    File::create(&stranger)?.set_len(DISK_BYTES)?;
    await_progress(harness, rig)?;
    rig.kill_driver_vm()?;
    rig.relaunch_driver_vm(&nvme(&stranger, "stranger"))?;
    rig.guest().await_true("[ -e /dev/vdfwdb ]", TIMEOUT)?;
    rig.guest()
        .sh("dd if=/dev/vdfwdb of=/dev/null count=1; udevadm settle")?;
    let is_blank = fs::read(&stranger)?.iter().all(|byte| *byte == 0);
    ensure!(is_blank, "another disk has been written to");
    rig.kill_driver_vm()?;
    rig.relaunch_driver_vm(&nvme(image, "ours"))
}

pub fn few(harness: &Harness) -> Result<()> {
    under_load(harness, |rig, image| {
        (0..FEW_KILLS).try_for_each(|round| crash(harness, rig, image, round))
    })
}

pub fn many(harness: &Harness) -> Result<()> {
    under_load(harness, |rig, image| {
        (0..MANY_KILLS).try_for_each(|round| crash(harness, rig, image, round))?;
        swap_disks(harness, rig, image)
    })
}

/// Checks that the guest's programs and its file system outlast `faults` with no error.
fn under_load(harness: &Harness, faults: impl FnOnce(&mut Rig, &Path) -> Result<()>) -> Result<()> {
    let image = harness.work.join("image");
    File::create(&image)?.set_len(DISK_BYTES)?;
    let config = Config::default()
        .setup("modprobe nvme")
        .devices(["/dev/nvme0n1"])
        .qemu_args(nvme(&image, "ours"))
        .daemon_args(["--reattach", "--reattach-timeout=900"]);
    harness.with_rig(config, |rig| {
        // Under emulation, a driver VM can take longer to boot than the guest's hung-task timeout.
        rig.guest()
            .sh(&format!("echo 0 >/proc/sys/kernel/hung_task_timeout_secs
            mkfs.ext4 -q -b {BLOCK} $DEVICES {FILE_SYSTEM_BLOCKS}; mkdir /tmp/fs; mount $DEVICES /tmp/fs"))?;
        let script = "exec python3 $PROGRAMS/durable_writer.py /tmp/fs/ledger /tmp/durable";
let ledger = rig.guest().start(script)?;
        let load = rig.guest().spawn(Job::shell(LOAD))?;
        faults(rig, &image)?;
        await_progress(harness, rig)?;

        rig.guest().sh("touch /tmp/enough")?;
        ledger.finish()?;
        load.wait()?.success()?;
        check_ledger(&image, durable(rig)?)?;
        rig.guest().sh("umount /tmp/fs; e2fsck -f -n $DEVICES")?;
        let errors = rig.guest().sh("dmesg | sed -n '/error.*vdfwda/Ip'")?;
        ensure!(errors.is_empty(), "the guest has seen errors: {errors}");
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_stale_or_torn_block_is_noticed() {
        let block = |number: u64| format!("LEDGER{number:010}").repeat(BLOCK / RECORD);
        let holds = |blocks: &[String], durable| {
            let image = tempfile::NamedTempFile::new().unwrap();
            fs::write(&image, blocks.concat()).unwrap();
            check_ledger(image.path(), durable).is_ok()
        };
        assert!(holds(&[block(SLOTS), block(1)], 2));
        assert!(!holds(&[block(0)], 2));
        assert!(!holds(&Vec::from_iter((0..SLOTS).map(block)), SLOTS + 1));
        assert!(!holds(
            &[block(0)[..2048].into(), block(SLOTS)[2048..].into()],
            1
        ));
    }
}
