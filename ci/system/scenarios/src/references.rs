// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Kept memory and descriptors are released, however their holders end.

use std::time::Duration;

use anyhow::Result;
use devfile_harness::{Harness, Scenario};
use nix::sys::signal::Signal;
use xtask::agent::Process;
use xtask::rig::{Config, Rig, Vm};

const TIMEOUT: Duration = Duration::from_secs(30);

pub const ALL: &[Scenario] = &[Scenario::new("references/lifetimes", 300, lifetimes)];

const SETUP: &str = "
modprobe vivid node_types=0x1 num_inputs=1 input_types=0
mountpoint -q /sys/kernel/debug || mount -t debugfs none /sys/kernel/debug";

const PINNED_PAGES: &str = "cat /proc/sys/vm/stat_refresh
awk '/pin_acquired/ { n += $2 } /pin_released/ { n -= $2 } END { print n }' /proc/vmstat";
const DMA_BUFS: &str = "awk '/^Total.*objects/ { print $2 }' /sys/kernel/debug/dma_buf/bufinfo";

fn lifetimes(harness: &Harness) -> Result<()> {
    let config = Config::default().setup(SETUP).devices(["/dev/video0"]);
    harness.with_rig(config, |rig| {
        rig.guest().sh("
            limit=/sys/module/virtio_devfile/parameters/max_kept_mib
            echo 1 >$limit; $PROGRAMS/kept_memory one_mebibyte; echo 1024 >$limit")?;
        killed_in_a_call(harness, rig)?;
        last_holder(harness, rig)
    })
}

/// The driver VM is paused, so each caller is killed before its call is answered.
fn killed_in_a_call(harness: &Harness, rig: &Rig) -> Result<()> {
    for program in ["kept_memory churn", "descriptors churn"] {
        let caller = start(rig, program)?;
        rig.driver().pause()?;
        caller.end_with(Signal::SIGKILL)?;
        rig.driver().resume()?;
        expect(harness, rig.guest(), PINNED_PAGES, "0")?;
        expect(harness, rig.driver(), DMA_BUFS, "0")?;
    }
    Ok(())
}

/// A descriptor that a driver has made outlives its node and the shim, but keeps the core module
/// loaded.
fn last_holder(harness: &Harness, rig: &Rig) -> Result<()> {
    let holder = start(rig, "descriptors hold_one")?;
    expect(harness, rig.driver(), DMA_BUFS, "1")?;
    rig.guest().sh("
        udevadm settle
        rmmod $(ls /sys/module/virtio_devfile/holders)
        test ! -e $DEVICES
        if rmmod virtio_devfile; then exit 1; fi")?;
    holder.finish()?;
    expect(harness, rig.driver(), DMA_BUFS, "0")?;
    rig.guest().sh("rmmod virtio_devfile").map(drop)
}

fn start(rig: &Rig, program: &str) -> Result<Process> {
    let process = rig.guest().start(&format!("exec $PROGRAMS/{program}"))?;
    process.expect_line("ready").map(|()| process)
}

fn expect(harness: &Harness, vm: &Vm, script: &str, output: &str) -> Result<()> {
    let what = format!("`{script}` to print {output}");
    harness
        .deadline
        .until(&what, TIMEOUT, || Ok(vm.sh(script)?.trim() == output))
}
