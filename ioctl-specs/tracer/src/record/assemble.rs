// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Joins the BPF program's events into records.

use std::collections::HashMap;
use std::fs;

use devfile_table::format::ioc_size;
use zerocopy::TryFromBytes;

use super::abi::{Event, EventKind};
use crate::ranges::{Ranges, span};
use crate::trace::{Access, Call, Chunk, FileId, Kind, Node, Operation, Record};

const MINOR_BITS: u32 = 20;
/// The ioctls that `do_vfs_ioctl()` handles without the driver, in a guest too, so they need no
/// rule: FIGETBSZ, FIONBIO, FIONCLEX, FIOCLEX, FIOASYNC and FIOQSIZE.
const ANSWERED_BY_THE_VFS: [u32; 6] = [2, 0x5421, 0x5450, 0x5451, 0x5452, 0x5460];

#[derive(Default)]
pub struct Assembler {
    /// The device numbers of the nodes to trace. If empty, all nodes are traced.
    wanted: Vec<(u32, u32)>,
    /// Maps the address of a `struct file` to its id. The kernel reuses those addresses, and they
    /// must not leak into the trace.
    files: HashMap<u64, FileId>,
    last_id: FileId,
    by_thread: HashMap<u32, PendingCall>,
}

#[derive(Default)]
struct PendingCall {
    call: Call,
    /// The indices in `call.accesses` of string reads, whose real length ends at a NUL.
    strings: Vec<usize>,
    faults: Vec<Access>,
}

#[allow(clippy::cast_possible_truncation, reason = "truncation is intended")]
fn low_half(word: u64) -> u32 {
    word as u32
}

impl Assembler {
    pub fn new(wanted: Vec<(u32, u32)>) -> Self {
        Self {
            wanted,
            ..Self::default()
        }
    }

    pub fn take(&mut self, bytes: &[u8]) -> Option<Record> {
        let (event, payload) = Event::try_read_from_prefix(bytes).ok()?;
        let Event { thread, a, b, .. } = event;
        match event.kind {
            EventKind::Node => {
                let (major, minor) = (low_half(b) >> MINOR_BITS, low_half(b) % (1 << MINOR_BITS));
                let named = self.wanted.contains(&(major, minor));
                if named || self.wanted.is_empty() {
                    return Some(Record::Open(self.id(a), describe(major, minor, named)));
                }
            }
            EventKind::Close => _ = self.files.remove(&a),
            EventKind::Use => {
                let operations = [Operation::Read, Operation::Write, Operation::Mmap];
                let operation = operations.get(low_half(b) as usize)?;
                return Some(Record::Use(*self.files.get(&a)?, *operation));
            }
            EventKind::Enter if !ANSWERED_BY_THE_VFS.contains(&low_half(b)) => {
                let mut pending = PendingCall::default();
                let call = &mut pending.call;
                (call.file, call.arg) = (*self.files.get(&a)?, event.c);
                (call.cmd, call.compat) = (low_half(b), b >> 32 != 0);
                self.by_thread.insert(thread, pending);
            }
            EventKind::Make if self.by_thread.contains_key(&thread) => {
                let made = (low_half(a).cast_signed(), self.id(b));
                self.by_thread.get_mut(&thread)?.call.made.push(made);
            }
            EventKind::Exit => {
                let call = self.by_thread.remove(&thread)?.finish(a.cast_signed());
                return Some(Record::Ioctl(call));
            }
            _ => self.by_thread.get_mut(&thread)?.add(event, payload),
        }
        None
    }

    fn id(&mut self, file: u64) -> FileId {
        *self.files.entry(file).or_insert_with(|| {
            self.last_id += 1;
            self.last_id
        })
    }
}

impl PendingCall {
    fn add(&mut self, Event { kind, a, b, c, .. }: Event, payload: &[u8]) {
        let access = |kind, len| Access::new(kind, a, len);
        let bytes = &payload[..payload.len().min(low_half(b) as usize)];
        let call = &mut self.call;
        match kind {
            EventKind::Read if b != 0 => call.accesses.push(access(Kind::Read, b)),
            EventKind::Write if b != 0 => call.accesses.push(access(Kind::Write, b)),
            EventKind::String => {
                self.strings.push(call.accesses.len());
                call.accesses.push(access(Kind::Read, b));
            }
            EventKind::Pin if c != 0 => call.accesses.push(access(Kind::PinToWrite, b)),
            EventKind::Pin => call.accesses.push(access(Kind::PinToRead, b)),
            EventKind::Fault if b != 0 => self.faults.push(access(Kind::Write, 1)),
            EventKind::Fault => self.faults.push(access(Kind::Read, 1)),
            EventKind::Take => call.taken.push(low_half(a).cast_signed()),
            EventKind::BytesBefore => append(&mut call.before, a, bytes),
            EventKind::BytesAfter => append(&mut call.after, a, bytes),
            _ => {}
        }
    }

    fn finish(self, result: i64) -> Call {
        let Self {
            mut call,
            strings,
            faults,
        } = self;
        call.result = result;
        for index in strings {
            let Access { address, len, .. } = call.accesses[index];
            let text = call.bytes_before(address, low_half(len.min(u16::MAX.into())));
            let end = text.iter().position(|&byte| byte == 0);
            call.accesses[index].len = end.map_or(len, |end| end as u64 + 1);
        }
        add_unprobed_writes(&mut call);
        let seen: Ranges = call.accesses.iter().map(Access::range).collect();
        let is_new = |fault: &Access| !seen.covers(fault.range());
        call.accesses.extend(faults.into_iter().filter(is_new));
        call
    }
}

fn append(chunks: &mut Vec<Chunk>, address: u64, bytes: &[u8]) {
    match chunks.last_mut() {
        Some(last) if last.range().end == address => last.bytes.extend_from_slice(bytes),
        _ => chunks.push(Chunk {
            address,
            bytes: bytes.to_vec(),
        }),
    }
}

/// Adds the writes of inlined copies, which have no probe, by comparing the argument before and
/// after the call. Only the size in the ioctl number is compared, as other threads may be changing
/// the memory beyond it.
fn add_unprobed_writes(call: &mut Call) {
    let size = ioc_size(call.cmd);
    let [before, after] = call.before_and_after(call.arg, size);
    let written: Ranges = call.ranges(Kind::Write).collect();
    for gap in written.gaps(span(call.arg, size.into())) {
        let differs = |address: &u64| {
            let index = low_half(address - call.arg) as usize;
            before[index] != after[index] && call.has_byte_before(*address)
        };
        if let Some((first, last)) = gap.clone().find(differs).zip(gap.clone().rfind(differs)) {
            let len = last + 1 - first;
            call.accesses.push(Access::new(Kind::Write, first, len));
        }
    }
}

fn describe(major: u32, minor: u32, named: bool) -> Node {
    let target = |suffix: &str| {
        let path = fs::read_link(format!("/sys/dev/char/{major}:{minor}{suffix}")).ok()?;
        Some(path.file_name()?.to_string_lossy().into_owned())
    };
    Node {
        name: target("").unwrap_or_else(|| format!("{major}:{minor}")),
        subsystem: target("/subsystem").unwrap_or_default(),
        major,
        minor,
        named,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: u64 = 0xffff_8880_0000_1000;
    const READ_WRITE_8_BYTES: u64 = 0xc008_4101;

    fn call(events: &[(EventKind, u64, u64, &[u8])]) -> Call {
        let mut assembler = Assembler::default();
        let mut take = |kind, words: [u64; 3], payload: &[u8]| {
            let words = words.map(u64::to_le_bytes).concat();
            assembler.take(&[&(kind as u64).to_le_bytes(), &words[..], payload].concat())
        };
        take(EventKind::Node, [FILE, 0, 0], &[]);
        take(EventKind::Enter, [FILE, READ_WRITE_8_BYTES, 0x5000], &[]);
        for &(kind, a, b, payload) in events {
            take(kind, [a, b, 0], payload);
        }
        match take(EventKind::Exit, [0; 3], &[]) {
            Some(Record::Ioctl(call)) => call,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_changed_argument_betrays_an_inlined_write() {
        let call = call(&[
            (EventKind::BytesBefore, 0x5000, 8, b"abcdefgh"),
            (EventKind::BytesAfter, 0x5000, 8, b"abXdYfgh"),
        ]);
        assert!(call.ranges(Kind::Write).eq(Some(0x5002..0x5005)));
    }

    #[test]
    fn a_fault_counts_only_outside_the_known_accesses() {
        let call = call(&[
            (EventKind::Read, 0x5000, 8, &[]),
            (EventKind::Fault, 0x5004, 0, &[]),
            (EventKind::Fault, 0x9000, 0, &[]),
        ]);
        assert!(call.ranges(Kind::Read).eq([0x5000..0x5008, 0x9000..0x9001]));
    }

    #[test]
    fn a_string_ends_at_its_nul() {
        let call = call(&[
            (EventKind::String, 0x7000, 6, &[]),
            (EventKind::BytesBefore, 0x7000, 6, b"ab\0def"),
        ]);
        assert!(call.ranges(Kind::Read).eq(Some(0x7000..0x7003)));
    }
}
