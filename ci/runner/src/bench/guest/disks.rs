// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Disk throughput, measured as in the IDDR paper: requests of 16 KiB from 1 to 32 threads.

use anyhow::{Context, Result, ensure};
use devfile_harness::Harness;
use devfile_report::{Row, Sample, Target};
use devfile_scenarios::disks::Loop;
use serde_json::Value;
use xtask::rig::{Config, Mode, Rig};

use super::STEP_LIMIT;

const PATTERNS: [&str; 4] = ["randread", "randwrite", "read", "write"];
const THREADS: [u32; 6] = [1, 2, 4, 8, 16, 32];
const DISK_MIB: u32 = 128;

fn points() -> impl Iterator<Item = (&'static str, u32)> {
    let of = |pattern| THREADS.map(|threads| (pattern, threads));
    PATTERNS.into_iter().flat_map(of)
}

pub fn names(group: &str) -> Vec<String> {
    Vec::from_iter(points().map(|(pattern, threads)| format!("{group}-{pattern}-{threads}")))
}

/// Microseconds for each request, at each point. Each thread has a part of the disk to itself.
fn sweep(harness: &Harness, rig: &Rig, disk: &str) -> Result<Vec<f64>> {
    harness.deadline.set(STEP_LIMIT);
    let mut script = format!(
        "dd if=/dev/zero of={disk} bs=1M count={DISK_MIB} oflag=direct status=none
        fio --output-format=json --filename={disk} --direct=1 --bs=16k --ioengine=psync --thread \
            --time_based --ramp_time=200ms --runtime=1 --group_reporting --gtod_reduce=1"
    );
    for (pattern, threads) in points() {
        let part = DISK_MIB / threads;
        script += &format!(
            " --name=point --stonewall --rw={pattern} --numjobs={threads} --size={part}M \
             --offset_increment={part}M"
        );
    }
    let report: Value = serde_json::from_str(&rig.guest().sh(&script)?)?;
    let time = |job: &Value| {
        let rate = job["read"]["iops"].as_f64()? + job["write"]["iops"].as_f64()?;
        (rate > 0.0).then(|| 1e6 / rate)
    };
    let jobs = report["jobs"].as_array().into_iter().flatten();
    let times: Vec<_> = jobs.map(time).collect::<Option<_>>().context("no rate")?;
    ensure!(times.len() == points().count(), "fio has left points out");
    Ok(times)
}

/// Each element of `runs` has our sweep and the baseline's.
fn rows(group: &str, beside: &str, target: Target, runs: &[[Vec<f64>; 2]]) -> Vec<Row> {
    let row = |(index, name): (usize, &String)| {
        let pair = |[ours, other]: &[Vec<f64>; 2]| (Sample::of(ours[index]), other[index]);
        Row::compare(name, beside, target, &Vec::from_iter(runs.iter().map(pair)))
    };
    names(group).iter().enumerate().map(row).collect()
}

pub const ADAPTIVE: &str = "guest-disk-notify-adaptive";
pub const POLL: &str = "guest-disk-notify-poll";
pub const HOST: &str = "guest-disk-host";

/// Compares the values of `--notify`, on a ramdisk in a driver VM.
pub fn by_notification(harness: &Harness, runs: u16) -> Result<Vec<Row>> {
    let config = Config::default()
        .setup(format!("modprobe brd rd_nr=1 rd_size={}", DISK_MIB << 10))
        .devices(["/dev/ram0"]);
    let (mut adaptive, mut poll) = (Vec::new(), Vec::new());
    harness.with_rig(config, |rig| {
        for _ in 0..runs {
            let mut with = |notify| {
                rig.restart_daemon(&[format!("--notify={notify}")])?;
                sweep(harness, rig, "$DEVICES")
            };
            let (slept, chosen, spun) = (with("interrupt")?, with("adaptive")?, with("poll")?);
            let better = slept.iter().zip(&spun).map(|(a, b)| a.min(*b)).collect();
            adaptive.push([chosen, better]);
            poll.push([spun, slept]);
        }
        Ok(())
    })?;
    let better = "the better of interrupt and poll";
    let mut all = rows(ADAPTIVE, better, Target::AtMost(1.1), &adaptive);
    all.extend(rows(POLL, "interrupt", Target::None, &poll));
    Ok(all)
}

/// Compares with virtio-blk, on two loop devices of this machine. Like the engine, QEMU uses direct
/// I/O from a pool of threads.
pub fn beside_virtio_blk(harness: &Harness, runs: u16) -> Result<Vec<Row>> {
    let make = |name| Loop::new(&harness.work.join(name), u64::from(DISK_MIB) << 20);
    let (ours, theirs) = (make("ours")?, make("theirs")?);
    let drive = format!("if=none,id=peer,format=raw,cache=none,file={}", theirs.0);
    let arguments = [
        "-drive",
        &drive,
        "-device",
        "virtio-blk-pci,drive=peer,serial=peer",
    ];
    let config = Config::new(Mode::Host)
        .devices([ours.0.clone()])
        .guest_qemu_args(arguments);
    let mut pairs = Vec::new();
    harness.with_rig(config, |rig| {
        let find = "grep -lx peer /sys/block/*/serial | cut -d / -f 4 | grep .";
        let peer = format!("/dev/{}", rig.guest().sh(find)?);
        for _ in 0..runs {
            let other = sweep(harness, rig, &peer)?;
            pairs.push([sweep(harness, rig, "$DEVICES")?, other]);
        }
        Ok(())
    })?;
    Ok(rows(HOST, "virtio-blk", Target::AtMost(1.0), &pairs))
}
