// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! With no options, the guest gets the device that was named, and nothing else.

mod keyboard;
mod names;
mod pages;
mod socket;
mod sound;
mod storage;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use xtask::agent::Agent;
use xtask::rig::{Config, Mode, Rig};

const LIMIT: Duration = Duration::from_secs(900);

pub const ALL: &[Scenario] = &[
    Scenario {
        name: "safety/driver-vm",
        limit: LIMIT,
        run: |harness| run(harness, Mode::DriverVm),
    },
    Scenario {
        name: "safety/enlightened-vmcs",
        limit: LIMIT,
        run: pages::enlightened_vmcs,
    },
];

pub const SLOW: &[Scenario] = &[Scenario {
    name: "safety/dead-relay",
    limit: LIMIT,
    run: pages::dead_relay,
}];

pub const NESTED: &[Scenario] = &[
    Scenario {
        name: "safety/nested-host",
        limit: LIMIT,
        run: |harness| run(harness, Mode::NestedHost),
    },
    Scenario {
        name: "safety/guests-own-vm",
        limit: LIMIT,
        run: pages::nested_vm,
    },
];

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(str::to_owned).collect()
}

#[track_caller]
fn expect(machine: &Agent, script: &str, expected: &str) -> Result<()> {
    let seen = machine.sh(script)?;
    ensure!(
        seen == expected,
        "`{script}` gives {seen:?}, not {expected:?}"
    );
    Ok(())
}

/// Waits until the guest's nodes are those that have these names on the device's machine.
fn await_nodes(harness: &Harness, rig: &Rig, names: &str) -> Result<()> {
    let script = r#"for node in /sys/class/devfile/*; do
        [ -z "$(cat "$node/devname")" ] || cat "$node/source" || true
    done 2>/dev/null | LC_ALL=C sort | xargs"#;
    harness.await_output(rig.guest(), script, names)?;
    rig.guest().sh("udevadm settle").map(drop)
}

fn restart(harness: &Harness, rig: &mut Rig, arguments: &str, nodes: &str) -> Result<()> {
    rig.stop_daemon()?;
    rig.start_daemon(&words(arguments))?;
    await_nodes(harness, rig, nodes)
}

fn run(harness: &Harness, mode: Mode) -> Result<()> {
    let config = Config {
        mode,
        qemu_args: words(storage::USB_STICK),
        ..Config::default()
    };
    harness.with_rig(config, |rig| {
        if mode == Mode::NestedHost {
            socket::run(rig).context("another user's socket")?;
        }
        keyboard::run(harness, rig).context("a keyboard")?;
        storage::run(harness, rig).context("storage")?;
        sound::run(harness, rig).context("a sound card")?;
        names::twins(harness, rig).context("twin boards")?;
        names::records(harness, rig).context("records")?;
        rig.stop_daemon()
    })
}
