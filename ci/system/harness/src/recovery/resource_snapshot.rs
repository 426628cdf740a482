// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Measures the descriptors, mappings and memory that the daemon, QEMU and the guest's kernel hold
//! while no node is open. Comparing two snapshots finds leaks.

use anyhow::{Context, Result};
use xtask::agent::Agent;
use xtask::rig::{Mode, Rig};

use crate::process_tree::{ProcessTree, words};

/// Allows for what allocators keep for reuse, and for the stacks of idle threads.
const DAEMON_SLACK_KIB: u64 = 2048;
/// An emulator's index of the code that it has translated keeps growing.
const QEMU_SLACK_KIB: u64 = 16384;
/// Allows for partly filled slabs.
const KERNEL_SLACK_KIB: u64 = 2048;

pub struct Measurement {
    pub name: String,
    pub value: u64,
    /// How far memory may grow. Without it, the value must come back exactly.
    pub slack: Option<u64>,
}

impl Measurement {
    pub fn is_back_at(&self, start: &Self) -> bool {
        match self.slack {
            Some(slack) => self.value <= start.value + slack,
            None => self.value == start.value,
        }
    }
}

pub fn take(rig: &Rig, mode: Mode) -> Result<Vec<Measurement>> {
    let host = rig.host();
    let daemon = ProcessTree::of(host, rig.daemon()?)?.all()?;
    let mut measurements = processes("daemon", host, &daemon, DAEMON_SLACK_KIB)?;
    let qemu = [rig.guest().qemu().pid()?];
    measurements.extend(processes("guest's QEMU", host, &qemu, QEMU_SLACK_KIB)?);
    if mode == Mode::DriverVm {
        let driver = rig.driver();
        let engine = ProcessTree::of(driver, rig.engine()?)?.all()?;
        measurements.extend(processes("engine", driver, &engine, DAEMON_SLACK_KIB)?);
        let qemu = [driver.qemu().pid()?];
        measurements.extend(processes("driver VM's QEMU", host, &qemu, QEMU_SLACK_KIB)?);
    }
    measurements.extend(kernel(rig.guest())?);
    Ok(measurements)
}

fn measurements<const N: usize>(
    owner: &str,
    rows: [(&str, u64, Option<u64>); N],
) -> Vec<Measurement> {
    let measurement = |(what, value, slack)| Measurement {
        name: format!("{owner}: {what}"),
        value,
        slack,
    };
    rows.map(measurement).into()
}

fn processes(owner: &str, machine: &Agent, pids: &[u32], slack: u64) -> Result<Vec<Measurement>> {
    // A worker may end during the listing. The snapshot is then wrong, and the caller takes
    // another.
    let listing = machine.sh(&format!(
        "for pid in {}; do ls /proc/$pid/fd; cat /proc/$pid/smaps; done 2>/dev/null || :",
        words(pids)
    ))?;
    let usage = Usage::parse(&listing);
    Ok(measurements(
        owner,
        [
            ("descriptors", usage.descriptors, None),
            ("shared mappings, KiB", usage.shared, None),
            ("private memory, KiB", usage.private, Some(slack)),
        ],
    ))
}

#[derive(Debug, Default, PartialEq)]
struct Usage {
    descriptors: u64,
    /// KiB of shared mappings: VMs' memory, arenas, and whatever is in a window.
    shared: u64,
    /// KiB of private memory, not counting the emulator's buffer of translated code.
    private: u64,
}

impl Usage {
    fn parse(listing: &str) -> Self {
        let mut usage = Self::default();
        let mut permissions = "";
        for line in listing.lines() {
            let mut fields = line.split_whitespace();
            let (first, second) = (fields.next().unwrap_or(""), fields.next().unwrap_or(""));
            let kib: u64 = second.parse().unwrap_or(0);
            match first {
                "Size:" if permissions.ends_with('s') => usage.shared += kib,
                "Anonymous:" | "Swap:" if permissions.ends_with("-p") => usage.private += kib,
                _ if second.is_empty() => usage.descriptors += 1,
                _ if !first.ends_with(':') => permissions = second,
                _ => {}
            }
        }
        usage
    }
}

const KERNEL_MEASUREMENTS: &str = "read -r references </sys/module/virtio_devfile/refcnt
echo references $references
set -- /sys/class/devfile/*
echo nodes $#
cat /proc/vmstat /proc/meminfo";

fn kernel(guest: &Agent) -> Result<Vec<Measurement>> {
    let text = guest.sh(KERNEL_MEASUREMENTS)?;
    let get = |name: &str| -> Result<u64> {
        let value = text.lines().find_map(|line| line.strip_prefix(name));
        let value = value.and_then(|rest| rest.split_whitespace().next()?.parse().ok());
        value.with_context(|| format!("the guest's kernel has no figure {name}"))
    };
    let pinned = get("nr_foll_pin_acquired")?.abs_diff(get("nr_foll_pin_released")?);
    let memory = get("SUnreclaim:")? + get("VmallocUsed:")?;
    Ok(measurements(
        "guest",
        [
            // Each open file holds a reference to the module.
            ("module references", get("references")?, None),
            ("nodes", get("nodes")?, None),
            ("pinned pages", pinned, None),
            ("kernel memory, KiB", memory, Some(KERNEL_SLACK_KIB)),
        ],
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mappings_count_by_their_kind() {
        let mapping = |permissions| {
            format!("1000-9000 {permissions} 0 0:0 0\nSize: 32 kB\nAnonymous: 8 kB\n")
        };
        let listing = "0\n1\n17\n".to_owned() + &["rw-s", "rw-p", "rwxp"].map(mapping).concat();
        let expected = Usage {
            descriptors: 3,
            shared: 32,
            private: 8,
        };
        assert_eq!(Usage::parse(&listing), expected);
    }
}
