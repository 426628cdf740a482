// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs a program with the BPF tracer attached, and turns the events into trace records.

mod abi;
mod assemble;
mod kcore;
mod kprobes;
mod probe_sites;
mod sys;

use std::os::fd::{AsFd, IntoRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use libbpf_rs::{Link, Map, MapCore, MapFlags, Object, ObjectBuilder, RingBufferBuilder};
use zerocopy::{FromBytes, IntoBytes};

use crate::trace::Record;
use assemble::Assembler;
use kprobes::Kprobes;

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tracer.bpf.o"));
const KPROBES_SWITCH: &str = "/sys/kernel/debug/kprobes/enabled";
/// Far less than the time that a program takes to fill the ring buffer.
const READ_INTERVAL: Duration = Duration::from_millis(10);

/// Runs `command` until it exits, and passes `each` a record of everything that it and its
/// descendants did with `nodes`. If `nodes` is empty, all nodes are traced. Once the command has
/// started, this process ignores Ctrl-C.
pub fn record(
    mut command: Command,
    nodes: &[PathBuf],
    each: &mut dyn FnMut(Record),
) -> Result<ExitStatus> {
    let wanted = nodes
        .iter()
        .map(|path| device_number(path))
        .collect::<Result<_>>()?;
    // Declared before the BPF links so that it is dropped after them: the kernel does not remove a
    // probe that is in use.
    let mut kprobes = Kprobes::new()?;
    let object = ObjectBuilder::default()
        .open_memory(PROGRAM)
        .and_then(|object| object.load())
        .context("cannot load the BPF program: run as root, on Linux 6.4 or later with BTF")?;
    let _links = attach(&object, &mut kprobes)?;

    let (tasks, events) = (map(&object, "tasks")?, map(&object, "events")?);
    let state = vec![0; tasks.value_size() as usize];
    sys::mark_on_start(&mut command, tasks.as_fd().try_clone_to_owned()?, state);

    let mut assembler = Assembler::new(wanted);
    let mut ring = RingBufferBuilder::new();
    ring.add(&events, |event| {
        assembler.take(event).map(&mut *each);
        0
    })?;
    let ring = ring.build()?;

    let program = command.get_program().to_owned();
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run {}", program.display()))?;
    sys::ignore_interrupts();
    let status = loop {
        let status = child.try_wait()?;
        ring.consume()?;
        match status {
            Some(status) => break status,
            None => thread::sleep(READ_INTERVAL),
        }
    };
    drop(ring);

    let lost = map(&object, "lost")?.lookup(0u32.as_bytes(), MapFlags::ANY)?;
    let lost = lost.and_then(|bytes| u64::read_from_bytes(&bytes).ok());
    each(Record::End {
        lost: lost.context("the count of lost events is missing")?,
        failed: !status.success(),
    });
    Ok(status)
}

fn device_number(path: &Path) -> Result<(u32, u32)> {
    let name = path.display();
    let node = fs::metadata(path).with_context(|| format!("cannot find the node {name}"))?;
    ensure!(
        node.file_type().is_char_device(),
        "{name} is not a character device: name one that is"
    );
    Ok((libc::major(node.rdev()), libc::minor(node.rdev())))
}

fn map<'a>(object: &'a Object, name: &str) -> Result<Map<'a>> {
    let found = object.maps().find(|map| map.name() == name);
    found.with_context(|| format!("the BPF program has no map {name}"))
}

fn attach(object: &Object, kprobes: &mut Kprobes) -> Result<Vec<Link>> {
    let (found, by_address) = (probe_sites::find()?, map(object, "sites")?);
    for (address, site) in &found.breakpoints {
        by_address.update(address.as_bytes(), site.as_bytes(), MapFlags::ANY)?;
    }
    for (address, site) in found.entries.iter().chain(&found.calls) {
        // A kprobe's handler sees the address after the one-byte `int3`.
        by_address.update((address + 1).as_bytes(), site.as_bytes(), MapFlags::ANY)?;
    }
    for (address, _) in &found.entries {
        kprobes.add(*address).context("cannot add a kprobe")?;
    }
    let mut probed_calls = 0;
    for (address, _) in &found.calls {
        match kprobes.add(*address) {
            // The address is not an instruction boundary, or is in code that may not be probed.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EILSEQ | libc::EINVAL)) => {}
            Err(error) => return Err(error).context("cannot add a kprobe"),
            Ok(()) => probed_calls += 1,
        }
    }
    let disarmed = fs::read(KPROBES_SWITCH).is_ok_and(|value| value.starts_with(b"0"));
    ensure!(!disarmed, "kprobes are off: write 1 to {KPROBES_SWITCH}");
    ensure!(
        probed_calls > 0,
        "this kernel takes no kprobe on a call of `get_user` or its kin: trace on another"
    );

    let mut links = Vec::new();
    for program in object.progs_mut() {
        if program.name() == "on_kprobe" {
            let event = kprobes.enable().context("cannot enable the kprobes")?;
            links.push(program.attach_perf_event(event.into_raw_fd())?);
        } else if program.name() == "on_breakpoint" {
            for (address, _) in &found.breakpoints {
                let event = sys::breakpoint(*address).context(
                    "cannot set all four hardware breakpoints: stop any debugger that has one",
                )?;
                links.push(program.attach_perf_event(event.into_raw_fd())?);
            }
        } else {
            links.push(program.attach()?);
        }
    }
    Ok(links)
}
