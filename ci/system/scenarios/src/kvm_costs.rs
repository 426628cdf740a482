// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Counts what each operation costs through KVM and through the relay. It times nothing.

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use xtask::rig::Rig;

use super::kvm::{counters, start_caller, with_pty_and_zero};

pub const NESTED: &[Scenario] = &[Scenario::new("kvm/costs", 400, costs)];

/// Commands for ci/system/programs/kvm_calls.c, and how often each is repeated.
const OPERATIONS: [(&str, u32); 3] = [("byte", 500), ("ioctl", 500), ("megabyte", 20)];

const COLUMNS: &str = "guest exits | driver VM exits | hypercalls | relay wake-ups | bytes by KVM";

fn number(rig: &Rig, script: &str) -> Result<f64> {
    rig.host().sh(script)?.parse().context(script.to_owned())
}

/// The running totals of `COLUMNS`.
fn totals(rig: &Rig) -> Result<[f64; 5]> {
    // Sum over all of a QEMU's VMs, because a QEMU that has tested a mapping also has a scratch VM.
    let stat = |pid, name| {
        let files = format!("/sys/kernel/debug/kvm/{pid}-*/{name}");
        number(
            rig,
            &format!("awk '{{ n += $1 }} END {{ print n }}' {files}"),
        )
    };
    let (guest, driver_vm) = (rig.guest().qemu().pid()?, rig.driver().qemu().pid()?);
    let wake_ups = format!(
        "cat /proc/$(pgrep -P {})/task/*/status | awk '/^voluntary/ {{ n += $2 }} END {{ print n }}'",
        rig.daemon()?.pid()?
    );
    let now = [
        stat(guest, "exits")?,
        stat(driver_vm, "exits")?,
        stat(driver_vm, "hypercalls")?,
        number(rig, &wake_ups)?,
    ];
    // The relay fetches KVM's counters twice a second.
    rig.host().sh("sleep 1")?;
    let kvm = counters(rig)?;
    let bytes = ["bytes_read", "bytes_written"].map(|name| kvm[name].as_f64().unwrap_or(0.0));
    Ok([now[0], now[1], now[2], now[3], bytes[0] + bytes[1]])
}

fn measure(rig: &Rig, path: &str) -> Result<Vec<[f64; 5]>> {
    let caller = start_caller(rig)?;
    let mut rows = Vec::new();
    for (name, count) in OPERATIONS {
        caller.expect(&format!("{name} 2"), "done")?;
        let before = totals(rig)?;
        caller.expect(&format!("{name} {count}"), "done")?;
        let after = totals(rig)?;
        let row = std::array::from_fn(|i| (after[i] - before[i]) / f64::from(count));
        let cells = row.map(|value: f64| format!("{value:.1}")).join(" | ");
        println!("        | {name} | {path} | {cells} |");
        rows.push(row);
    }
    Ok(rows)
}

fn costs(harness: &Harness) -> Result<()> {
    let interrupt = "--notify=interrupt".to_owned();
    let mut config = with_pty_and_zero();
    config.daemon_args = vec![interrupt.clone()];
    harness.with_rig(config, |rig| {
        println!("        | operation | path | {COLUMNS} |");
        let [_, _, hypercalls, wake_ups, _] = measure(rig, "KVM")?[0];
        ensure!(hypercalls >= 2.0, "a call needs a take and a completion");
        ensure!(wake_ups < 0.5, "the relay is woken for calls through KVM");

        rig.restart_daemon(&[interrupt, "--no-kvm-extension".into()])?;
        let [_, _, hypercalls, _, bytes] = measure(rig, "relay")?[0];
        ensure!(
            hypercalls == 0.0 && bytes == 0.0,
            "--no-kvm-extension is ignored"
        );
        Ok(())
    })
}
