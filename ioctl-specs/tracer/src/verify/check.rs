// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Compares what a driver did in one call with what the spec declares.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use devfile_table::format::VARIABLES;
use devfile_table::{Buffer, DIR_IN, DIR_OUT, Reference, Refusal, Table, Target};

use super::walk::{Declared, range_of, walk};
use super::{Finding, Level, plural};
use crate::ranges::{Ranges, span};
use crate::trace::{Access, Call, FileId, Kind};

const PAGE_SIZE: u64 = 4096;
/// An access within this many bytes of a buffer or a pointer is reported relative to it.
const NEAR: u64 = 4096;

#[derive(Default)]
pub struct FileState {
    variables: [u64; VARIABLES],
    /// The descriptors and memory that earlier calls have left with the driver, by key.
    kept: BTreeMap<u64, Reference>,
}

#[derive(Default)]
pub struct CallReport {
    pub findings: Vec<Finding>,
    /// The files that the call created, and the names of their specs.
    pub made: Vec<(FileId, String)>,
}

impl CallReport {
    fn add(&mut self, level: Level, problem: &'static str, detail: impl FnOnce() -> String) {
        if self.findings.iter().all(|it| it.problem != problem) {
            self.findings.push(Finding {
                level,
                problem,
                detail: detail(),
            });
        }
    }
}

fn errno(number: impl TryInto<i32>) -> String {
    let text = io::Error::from_raw_os_error(number.try_into().unwrap_or(0)).to_string();
    text.split(" (os error")
        .next()
        .unwrap_or_default()
        .to_owned()
}

pub fn check_call(table: &Table, state: &mut FileState, call: &Call) -> CallReport {
    let mut outcome = CallReport::default();
    if call.compat && matches!(table.compat().number(call.cmd), Ok((_, true))) {
        let problem = "the guest would convert this 32-bit call: trace a 64-bit program";
        outcome.add(Level::Note, problem, String::new);
        return outcome;
    }
    match walk(table, call, &mut state.variables) {
        Ok(declared) => {
            let mut checker = CallChecker {
                call,
                declared: &declared,
                state,
                outcome: &mut outcome,
            };
            checker.reads();
            checker.writes();
            checker.pins();
            checker.descriptors(table);
            if call.succeeded() {
                remember(state, &declared);
            }
        }
        Err(Refusal::Unknown) if call.succeeded() => {
            outcome.add(Level::Error, "the spec lacks it", String::new);
        }
        Err(Refusal::Unknown) => {
            let level = if call.result == -i64::from(libc::ENOTTY) {
                Level::Note
            } else {
                Level::Warning
            };
            let problem = "the spec lacks it, and the driver failed it";
            outcome.add(level, problem, || errno(call.result.unsigned_abs()));
        }
        Err(Refusal::NoCompat) => {
            outcome.add(Level::Note, "a 32-bit caller would be refused", String::new);
        }
        Err(Refusal::Errno(number)) if call.succeeded() => {
            outcome.add(Level::Note, "the spec refuses what the driver did", || {
                errno(number)
            });
        }
        Err(Refusal::Errno(_)) => {}
    }
    outcome
}

fn remember(state: &mut FileState, declared: &Declared) {
    let keyed = declared
        .references
        .iter()
        .filter_map(|it| Some((it.key?, *it)));
    state.kept.extend(keyed);
    for (first, last) in &declared.forgotten {
        state.kept.retain(|key, _| !(first..=last).contains(&key));
    }
}

fn whole_pages(range: Range<u64>) -> Range<u64> {
    let end = range
        .end
        .checked_next_multiple_of(PAGE_SIZE)
        .unwrap_or(u64::MAX);
    range.start / PAGE_SIZE * PAGE_SIZE..end
}

struct CallChecker<'a> {
    call: &'a Call,
    declared: &'a Declared<'a>,
    state: &'a FileState,
    outcome: &'a mut CallReport,
}

impl CallChecker<'_> {
    fn references(&self) -> impl Iterator<Item = &Reference> {
        self.declared
            .references
            .iter()
            .chain(self.state.kept.values())
    }

    fn buffers(&self, dir: u32) -> impl Iterator<Item = Range<u64>> {
        self.declared
            .buffers
            .iter()
            .filter(move |it| it.dir & dir != 0)
            .map(range_of)
    }

    fn kept(&self, wanted: u32) -> impl Iterator<Item = Range<u64>> {
        self.references().filter_map(move |it| match it.target {
            Target::Kept { len, dir } if dir & wanted != 0 => Some(span(it.value, len.into())),
            _ => None,
        })
    }

    fn granted(&self, dir: u32) -> Ranges {
        self.buffers(dir).chain(self.kept(dir)).collect()
    }

    fn report(&mut self, level: Level, problem: &'static str, range: &Range<u64>) {
        self.outcome.add(level, problem, || {
            locate(self.call, &self.declared.buffers, range)
        });
    }

    fn reads(&mut self) {
        let (readable, any) = (self.granted(DIR_IN), self.granted(DIR_IN | DIR_OUT));
        let accesses = self.call.accesses.iter().enumerate();
        for (index, read) in accesses.filter(|(_, access)| access.kind == Kind::Read) {
            for gap in readable.gaps(read.range()) {
                let earlier = self.call.accesses[..index].iter();
                let written = earlier.filter(|it| it.kind == Kind::Write);
                if let Some(outside) = any.gaps(gap.clone()).first() {
                    self.report(Level::Error, "the driver read undeclared memory", outside);
                } else if !Ranges::from_iter(written.map(Access::range)).covers(gap.clone()) {
                    self.report(Level::Error, "the driver read what is only `out`", &gap);
                }
            }
        }
    }

    fn writes(&mut self) {
        let (call, buffers) = (self.call, &self.declared.buffers);
        let (writable, any) = (self.granted(DIR_OUT), self.granted(DIR_IN | DIR_OUT));
        let returned = buffers
            .iter()
            .map(|it| span(it.address, it.written(call.result).into()));
        let returned: Ranges = returned.chain(self.kept(DIR_OUT)).collect();
        for gap in call
            .ranges(Kind::Write)
            .flat_map(|write| returned.gaps(write))
        {
            if let Some(outside) = any.gaps(gap.clone()).first() {
                self.report(Level::Error, "the driver wrote undeclared memory", outside);
            } else if !is_changed(call, &gap) {
                // The bytes are unchanged. Some drivers copy every argument back, which is
                // harmless.
            } else if !writable.covers(gap.clone()) {
                self.report(Level::Error, "the driver changed what is only `in`", &gap);
            } else if call.succeeded() {
                self.report(Level::Error, "the driver wrote past its result", &gap);
            } else {
                let problem = "a failed call wrote what is not `always`";
                self.report(Level::Warning, problem, &gap);
            }
        }

        let filled: Ranges = call
            .ranges(Kind::Write)
            .chain(call.ranges(Kind::PinToWrite))
            .collect();
        for buffer in buffers
            .iter()
            .filter(|it| it.dir == DIR_OUT && it.address != 0)
        {
            let returned = span(buffer.address, buffer.written(call.result).into());
            if let Some(gap) = filled.gaps(returned).first() {
                let problem = "a guest gets zeroes where the driver left `out` unfilled";
                self.report(Level::Warning, problem, gap);
            }
        }
    }

    fn pins(&mut self) {
        for pin in self.call.accesses.iter().filter(|access| access.is_pin()) {
            // Accept either direction: videobuf2 pins for writing whichever way the data goes.
            let dir = DIR_IN | DIR_OUT;
            let pages = whole_pages(span(pin.address / PAGE_SIZE * PAGE_SIZE, pin.len));
            let kept: Ranges = self.kept(dir).map(whole_pages).collect();
            let buffers: Ranges = self.buffers(dir).map(whole_pages).collect();
            for gap in kept.gaps(pages) {
                match buffers.gaps(gap.clone()).first() {
                    Some(outside) => {
                        self.report(Level::Error, "the driver pinned undeclared memory", outside)
                    }
                    None => {
                        self.report(Level::Warning, "the driver pinned what is not `kept`", &gap)
                    }
                }
            }
        }
    }

    fn descriptors(&mut self, table: &Table) {
        let call = self.call;
        let word = |fd: i32| i64::from(fd).cast_unsigned();
        for &fd in call.taken.iter().filter(|fd| **fd >= 0) {
            let declares =
                |it: &Reference| it.target == Target::DescriptorIn && it.value == word(fd);
            if !self.references().any(declares) && call.made.iter().all(|made| made.0 != fd) {
                let problem = "the driver took a descriptor that has no `fd in`";
                self.outcome.add(Level::Error, problem, || {
                    locate_descriptor(call, &self.declared.buffers, fd)
                });
            }
        }
        for &(fd, file) in &call.made {
            let kind = self.declared.references.iter().find_map(|it| {
                let Target::DescriptorOut { kind } = it.target else {
                    return None;
                };
                let parent = self.declared.buffers.get(it.parent as usize)?;
                let field = call.bytes_after(parent.address.saturating_add(it.slot.into()), 4);
                table
                    .kinds()
                    .nth(kind)
                    .filter(|_| field == fd.to_le_bytes())
            });
            match kind {
                Some(kind) => self.outcome.made.push((file, kind.to_owned())),
                None => {
                    let problem = "the driver made a descriptor that has no `fd out`";
                    self.outcome.add(Level::Error, problem, || {
                        locate_descriptor(call, &self.declared.buffers, fd)
                    });
                }
            }
        }
    }
}

/// Whether the call may have changed `range`. Bytes that were not captured count as changed.
fn is_changed(call: &Call, range: &Range<u64>) -> bool {
    let known: Ranges = call.before.iter().map(|chunk| chunk.range()).collect();
    let Ok(len) = u32::try_from(range.end - range.start) else {
        return true;
    };
    !known.covers(range.clone())
        || call.bytes_before(range.start, len) != call.bytes_after(range.start, len)
}

/// A buffer's name in messages: `arg`, `arg[8]` for the target of the pointer at byte 8 of the
/// argument, and so on.
fn name(buffers: &[Buffer], buffer: &Buffer) -> String {
    match buffer.parent {
        Some(parent) => format!(
            "{}[{}]",
            name(buffers, &buffers[parent as usize]),
            buffer.slot
        ),
        None => "arg".to_owned(),
    }
}

/// Describes a range relative to the nearest pointer below it, whether or not the spec follows that
/// pointer.
fn locate(call: &Call, buffers: &[Buffer], range: &Range<u64>) -> String {
    let mut bases = vec![(call.arg, 0, "arg".to_owned())];
    for buffer in buffers {
        let own_name = name(buffers, buffer);
        let bytes = call.bytes_before(buffer.address, buffer.len);
        for (word, slot) in bytes.windows(8).zip(0..).step_by(4) {
            let word = u64::from_le_bytes(word.try_into().unwrap_or_default());
            if word != 0 && word.abs_diff(range.start) < NEAR {
                bases.push((word, 0, format!("{own_name}[{slot}]")));
            }
        }
        bases.push((buffer.address, buffer.len, own_name));
    }
    let is_near = |base: &&(u64, u32, String)| {
        let offset = range.start.checked_sub(base.0);
        offset.is_some_and(|offset| offset < u64::from(base.1) + NEAR)
    };
    let len = plural(range.end - range.start, "byte", "bytes");
    match bases.iter().filter(is_near).max_by_key(|base| base.0) {
        Some((base, _, name)) => format!("{len} at {name} + {}", range.start - base),
        None => format!("{len} at {:#x}", range.start),
    }
}

fn locate_descriptor(call: &Call, buffers: &[Buffer], fd: i32) -> String {
    let in_buffer = buffers.iter().find_map(|buffer| {
        let bytes = call.bytes_after(buffer.address, buffer.len);
        let index = bytes.chunks(4).position(|word| word == fd.to_le_bytes())?;
        let name = name(buffers, buffer);
        Some(format!("it may be the one at {name} + {}", 4 * index))
    });
    in_buffer.unwrap_or_else(|| match i64::from(fd) {
        fd if fd.cast_unsigned() == call.arg => "it is the argument".to_owned(),
        fd if fd == call.result => "it is the result".to_owned(),
        fd => format!("number {fd}"),
    })
}
