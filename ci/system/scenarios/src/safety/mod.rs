// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! With no options, the guest gets the device that was named, and nothing else.

mod keyboard;
mod names;
mod pages;
mod socket;
mod sound;
mod storage;

use anyhow::{Context, Result};
use devfile_harness::{Harness, Scenario};
use xtask::cmd::words;
use xtask::rig::{Config, Mode, Rig};

pub const ALL: &[Scenario] = &[
    Scenario::new("safety/driver-vm", 900, |harness| {
        run(harness, Mode::DriverVm)
    }),
    Scenario::new("safety/enlightened-vmcs", 900, pages::enlightened_vmcs),
];

pub const SLOW: &[Scenario] = &[Scenario::new("safety/dead-relay", 900, pages::dead_relay)];

pub const NESTED: &[Scenario] = &[
    Scenario::new("safety/nested-host", 900, |harness| {
        run(harness, Mode::NestedHost)
    }),
    Scenario::new("safety/guests-own-vm", 900, pages::nested_vm),
];

/// Waits until the guest's nodes are those that have these names on the device's machine.
fn await_nodes(rig: &Rig, names: &str) -> Result<()> {
    let script = r#"for node in /sys/class/devfile/*; do
        [ -z "$(cat "$node/devname")" ] || cat "$node/source" || true
    done 2>/dev/null | LC_ALL=C sort | xargs"#;
    rig.guest().await_output(script, names)?;
    rig.guest().sh("udevadm settle").map(drop)
}

fn restart(rig: &mut Rig, arguments: &str, nodes: &str) -> Result<()> {
    rig.restart_daemon(&words(arguments))?;
    await_nodes(rig, nodes)
}

fn run(harness: &Harness, mode: Mode) -> Result<()> {
    let config = Config::new(mode).qemu_args(words(storage::USB_STICK));
    harness.with_rig(config, |rig| {
        if mode == Mode::NestedHost {
            socket::run(rig).context("another user's socket")?;
        }
        keyboard::run(harness, rig).context("a keyboard")?;
        if rig.is_relayed() {
            keyboard::gamepad_cannot_type(rig).context("a gamepad")?;
        }
        storage::run(rig).context("storage")?;
        sound::run(rig).context("a sound card")?;
        names::twins(rig).context("twin boards")?;
        names::records(rig).context("records")?;
        rig.stop_daemon()
    })
}
