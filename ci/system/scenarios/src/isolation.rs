// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Searches all the memory that a driver VM can reach for bytes of the guest's.

use std::fs;

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use serde_json::json;
use xtask::agent::Process;
use xtask::rig::{Config, Rig, Vm};

pub const ALL: &[Scenario] = &[
    Scenario::new("isolation/only-grants-reach-the-driver-vm", 400, secret),
    Scenario::new("isolation/frames-are-shared-not-copied", 400, frame),
];

/// How `info mtree` labels guest RAM, and memory that a device maps in, such as a window.
const RAM: &str = "ram";
const DEVICE_MEMORY: &str = "ramd";

/// A range of physical addresses that holds data rather than registers.
struct Range {
    start: u64,
    len: u64,
    kind: String,
}

/// Parses `0000000000000000-000000000009ffff (prio 0, ram): mem`.
fn parse_range(line: &str) -> Option<Range> {
    let (addresses, rest) = line.trim().split_once(" (prio ")?;
    let (first, last) = addresses.split_once('-')?;
    let start = u64::from_str_radix(first, 16).ok()?;
    Some(Range {
        start,
        len: u64::from_str_radix(last, 16)
            .ok()?
            .checked_sub(start)?
            .checked_add(1)?,
        kind: rest.split_once(", ")?.1.split_once(')')?.0.to_owned(),
    })
}

/// Asks QEMU rather than assuming, so that the search covers whatever the VM has been given.
fn memory_ranges(vm: &Vm) -> Result<Vec<Range>> {
    let tree = vm.qmp(
        "human-monitor-command",
        json!({ "command-line": "info mtree -f" }),
    )?;
    let mut views = tree.as_str().unwrap_or_default().split("FlatView #");
    let view = views
        .find(|view| view.contains("AS \"memory\""))
        .context("no view of memory")?;
    Ok(view
        .lines()
        .filter_map(parse_range)
        .filter(|range| range.kind != "i/o")
        .collect())
}

/// Dumps the `wanted` kinds of a VM's memory, and returns for each needle the kinds that contain
/// it.
fn search(
    harness: &Harness,
    vm: &Vm,
    needles: &[Vec<u8>],
    wanted: fn(&str) -> bool,
) -> Result<Vec<Vec<String>>> {
    let dump = harness.work.join("dump");
    let mut found = vec![Vec::new(); needles.len()];
    vm.pause()?;
    for range in memory_ranges(vm)?
        .into_iter()
        .filter(|range| wanted(&range.kind))
    {
        vm.qmp(
            "pmemsave",
            json!({ "val": range.start, "size": range.len, "filename": dump }),
        )?;
        let bytes = fs::read(&dump)?;
        fs::remove_file(&dump)?;
        ensure!(bytes.len() as u64 == range.len, "the dump is incomplete");
        for (needle, kinds) in needles.iter().zip(&mut found) {
            if !kinds.contains(&range.kind) && memchr::memmem::find(&bytes, needle).is_some() {
                kinds.push(range.kind.clone());
            }
        }
    }
    vm.resume()?;
    Ok(found)
}

/// Starts a program that prints the byte strings to search for, and then waits for its input to
/// end.
fn start(rig: &Rig, program: &str) -> Result<(Process, Vec<Vec<u8>>)> {
    let process = rig
        .guest()
        .start(&format!("exec python3 $PROGRAMS/{program}"))?;
    let needles = process
        .line()?
        .split(' ')
        .map(hex::decode)
        .collect::<Result<_, _>>()?;
    Ok((process, needles))
}

fn config(setup: &str, device: &str) -> Config {
    Config {
        setup: Some(setup.into()),
        devices: vec![device.into()],
        memory_mib: 384,
        ..Config::default()
    }
}

fn secret(harness: &Harness) -> Result<()> {
    harness.with_rig(
        config("python3 $PROGRAMS/device_peer.py /tmp", "/tmp/data"),
        |rig| {
            let (program, needles) = start(rig, "secrets_beside_grants.py")?;
            let in_guest = search(harness, rig.guest(), &needles[..1], |kind| kind == RAM)?;
            ensure!(
                in_guest == [[RAM]],
                "the search misses the secret even in the guest"
            );

            let found = search(harness, rig.driver(), &needles, |_| true)?;
            let (secret, granted) = (&found[0], &found[1..]);
            ensure!(
                secret.is_empty(),
                "the driver VM can read the secret, in {secret:?}"
            );
            let all_found = granted.len() == 3 && granted.iter().all(|kinds| !kinds.is_empty());
            let in_arena = granted.iter().flatten().any(|kind| kind == DEVICE_MEMORY);
            ensure!(
                all_found && in_arena,
                "the search misses granted bytes: {granted:?}"
            );
            program.finish()
        },
    )
}

fn frame(harness: &Harness) -> Result<()> {
    let setup = "modprobe vivid node_types=0x1 num_inputs=1 input_types=0";
    harness.with_rig(config(setup, "/dev/video0"), |rig| {
        let (program, needles) = start(rig, "hold_frame.py")?;
        // Whatever the relay copies passes through the arena, and stays there until overwritten.
        let found = search(harness, rig.driver(), &needles, |_| true)?;
        ensure!(
            found == [&[RAM][..], &[RAM], &[]],
            "the frame, the guest's mark and its secret are in {found:?}"
        );
        program.finish()
    })
}
