// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! RDMA on rxe: what bypasses the daemon, and what a guest is refused.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use serde_json::Value;
use xtask::agent::Process;
use xtask::rig::{Config, Mode, Rig};

pub const NESTED: &[Scenario] = &[Scenario::new(
    "rdma/bypass-and-limits",
    400,
    bypass_and_limits,
)];

const CALLS: &str = "exec python3 $PROGRAMS/rdma_calls.py";

/// Must match `in_steps` in ci/system/programs/rdma_calls.py.
const MESSAGES: u64 = 256;

pub fn config() -> Config {
    let nodes = ["uverbs0", "rdma_cm"];
    Config::new(Mode::NestedHost)
        .setup("$PROGRAMS/rdma_setup.sh")
        .devices(nodes.map(|it| format!("/dev/infiniband/{it}")))
}

/// Returns the daemon's count of calls for each operation that has had any.
fn counters(rig: &Rig) -> Result<BTreeMap<String, u64>> {
    let socket = format!("{}.status", rig.socket("guest").display());
    let status = format!("vhost-devfile status --json --interval=0.01 {socket}");
    let status: Value = serde_json::from_str(&rig.host().sh(&status)?)?;
    let operations = status[0]["operations"].as_array().context("no counters")?;
    let count = |it: &Value| Some((it["name"].as_str()?.into(), it["calls"].as_u64()?));
    let counts = operations.iter().filter_map(count);
    Ok(counts.filter(|(_, calls)| *calls > 0).collect())
}

/// Checks that posting work makes no call to the daemon, and that no data is copied. Returns the
/// program, which still has its queues and memory.
fn check_bypass(rig: &Rig) -> Result<Process> {
    let program = rig.guest().start(&format!("{CALLS} in_steps"))?;
    let after = |done: &str| {
        program.expect_line(done)?;
        counters(rig)
    };
    let mut expected = after("ready")?;
    ensure!(expected.get("keep") == Some(&2), "{expected:?}");
    ensure!(expected.contains_key("mmap"), "{expected:?}");

    program.write(b"\n")?;
    let seen = after(&format!("posted {MESSAGES}"))?;
    ensure!(seen == expected, "from {expected:?} to {seen:?}");

    // rxe has no doorbell register, so each send is one command.
    program.write(b"\n")?;
    *expected.get_mut("command").context("no commands")? += MESSAGES;
    let seen = after(&format!("sent {MESSAGES}"))?;
    ensure!(seen == expected, "expected {expected:?}, but got {seen:?}");
    for copy in ["store", "fetch", "read", "write"] {
        ensure!(!seen.contains_key(copy), "data was copied: {seen:?}");
    }
    Ok(program)
}

/// Checks both limits on pinned memory: the worker's RLIMIT_MEMLOCK on the host, and the guest
/// driver's `max_kept_mib`.
fn check_limits(rig: &Rig) -> Result<()> {
    let fill = |halves: u32| {
        let expected = format!("{halves} ENOMEM\n{halves} ENOMEM");
        rig.guest()
            .expect(&format!("{CALLS} fill_limit"), &expected)
    };
    let limit = "echo 1 > /sys/module/virtio_devfile/parameters/max_kept_mib";
    let worker = rig
        .host()
        .sh(&format!("pgrep -P {}", rig.daemon()?.pid()?))?;
    let pinned = format!("awk '/^VmPin/ {{ print $2 }}' /proc/{worker}/status");
    rig.host()
        .sh(&format!("prlimit --pid {worker} --memlock={}", 3 << 20))?;
    fill(6)?;
    rig.guest().sh(limit)?;
    fill(2)?;
    let left = rig.host().sh(&pinned)?;
    ensure!(left == "0", "the host still has {left} KiB pinned");
    Ok(())
}

/// Only rxe's driver-private data has been checked for safety. Another driver's device must be
/// refused, even if its name looks like one of rxe's.
fn check_other_driver(rig: &mut Rig) -> Result<()> {
    let contexts = format!("{CALLS} contexts");
    rig.host()
        .sh("insmod $PROGRAMS/modules/test_rdma.ko; udevadm settle")?;
    let native = rig.host().sh(&contexts)?;
    ensure!(native == "16\n16", "{native}");

    rig.start_daemon(&["--device=/dev/infiniband/uverbs1".into()])?;
    let arrival = "until [ -e /sys/class/infiniband/rxe_in_name ]; do sleep 0.2; done";
    let seen = rig.guest().sh(&format!("{arrival}; {contexts}"))?;
    ensure!(seen == "16\nENOTSUP", "{seen}");
    let log = rig.end_daemon_for_log()?;
    ensure!(log.contains("whose driver is not rxe"), "{log}");
    Ok(())
}

fn bypass_and_limits(harness: &Harness) -> Result<()> {
    harness.with_rig(config(), |rig| {
        let program = check_bypass(rig)?;
        rig.stop_daemon()?;
        program.write(b"\n")?;
        program.expect_line("ENODEV")?;
        program.wait()?.success()?;
        let left = rig.host().sh("rdma resource show mr")?;
        ensure!(left.is_empty(), "the host still has {left}");

        rig.start_daemon(&[])?;
        rig.guest().sh(&format!("{CALLS} refusals"))?;
        check_limits(rig)?;
        rig.stop_daemon()?;
        check_other_driver(rig)
    })
}
