// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs an ioctl's program to find the buffers of a call, and its references: the fields that hold
//! descriptors or the addresses of kept memory.

use crate::format::*;
use crate::machine::*;
use crate::{DIR_IN, DIR_OUT, Table};

pub const POINTER_SIZE: u8 = 8;
const DESCRIPTOR_SIZE: u8 = 4;

/// The `parent` of a [`Reference`] that is the argument itself.
pub const BY_VALUE: u32 = u32::MAX;

/// A range of the caller's memory that an ioctl reads or writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Buffer {
    /// May be NULL or otherwise bad.
    pub address: u64,
    /// May be 0.
    pub len: u32,
    /// [`DIR_IN`], [`DIR_OUT`] or both.
    pub dir: u32,
    /// The index of the buffer that holds the address, or `None` for the argument. An argument that
    /// ends in a flexible array is fetched twice, and the driver gets the second buffer.
    pub parent: Option<u32>,
    /// The offset of the address in the parent. It lies within the parent's valid bytes, and past
    /// every earlier slot of that parent.
    pub slot: u32,
    /// The driver writes the buffer even when it fails.
    pub written_on_failure: bool,
    /// If not 0, the driver writes this many bytes for each unit of its result.
    pub written_per_result: u16,
}

impl Buffer {
    /// How many leading bytes the driver wrote, given its result or `-errno`.
    pub fn written(&self, result: i64) -> u32 {
        match u64::try_from(result) {
            _ if self.dir & DIR_OUT == 0 => 0,
            Err(_) if !self.written_on_failure => 0,
            Ok(units) if self.written_per_result != 0 => {
                let bytes = units.saturating_mul(self.written_per_result.into());
                u32::try_from(bytes).map_or(self.len, |bytes| bytes.min(self.len))
            }
            _ => self.len,
        }
    }
}

/// A field that refers to a descriptor or to kept memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reference {
    /// The index of the buffer that has the field. The driver reads that buffer,
    /// and for [`Target::DescriptorOut`] writes it too. May be [`BY_VALUE`].
    pub parent: u32,
    /// The field's offset in the parent, with the same guarantees as [`Buffer::slot`]. A descriptor
    /// has 4 bytes, and an address 8.
    pub slot: u32,
    /// The descriptor, sign-extended, or the address.
    pub value: u64,
    /// If the call succeeds, the file remembers `value` under this key.
    pub key: Option<u64>,
    pub target: Target,
}

impl Reference {
    /// Whether this is `pinned` memory, which must be the caller's own pages. It is the only kept
    /// memory that has no key before the call.
    pub fn is_pinned(&self) -> bool {
        matches!(self.target, Target::Kept { .. }) && self.key.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    DescriptorIn,
    /// `kind` indexes [`Table::kinds`].
    DescriptorOut {
        kind: usize,
    },
    /// `len` may be 0.
    Kept {
        len: u32,
        dir: u32,
    },
}

/// Gives a walk access to the caller's memory, and receives what the walk finds.
pub trait Source {
    /// Called for each buffer in turn. An error is a positive errno, and ends the walk.
    fn fetch(&mut self, buffer: &Buffer) -> Result<(), i32>;
    /// Called for each reference, at most [`MAX_REFERENCES`] times. Errors are as for `fetch`.
    fn refer(&mut self, reference: &Reference) -> Result<(), i32>;
    /// The valid bytes of a fetched buffer that has [`DIR_IN`].
    fn bytes(&self, index: u32) -> &[u8];

    /// Reads one of the file's variables.
    fn variable(&mut self, _index: usize) -> u64 {
        0
    }

    /// Reports a new value for a variable. It takes effect only if the call succeeds, before the
    /// walk over the results.
    fn propose(&mut self, _index: usize, _value: u64) {}

    /// Asks the engine to run a check once the walk is over. `None` is a check from a later
    /// release.
    fn escape(&mut self, _escape: Option<Escape>) -> Result<(), i32> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub cmd: u32,
    pub arg: u64,
    /// The caller has the 32-bit ABI.
    pub compat: bool,
    /// The limit on the sum of the buffers' lengths, each rounded up to a multiple of 8.
    pub max_bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The spec lacks this ioctl.
    Unknown,
    /// The caller is 32-bit, and the argument's layout differs for such callers.
    NoCompat,
    /// A positive errno for the caller.
    Errno(i32),
}

/// The outcome of walking a call that the spec accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Walked {
    /// The argument as it goes on the wire.
    pub wire_arg: u64,
    /// If not 0, a call that succeeds needs [`Table::walk_after`].
    pub after: u32,
}

impl Table {
    /// Fetches the call's buffers, and reports its references.
    pub fn walk(&self, call: &Call, source: &mut impl Source) -> Result<Walked, Refusal> {
        let entry = self.entry(call.cmd).filter(|entry| !entry.is_command());
        self.walk_entry(entry.ok_or(Refusal::Unknown)?, call, source)
    }

    /// Like [`Table::walk`], for a command sent by `write`. [`ENTRY_COMMAND`] says how to form its
    /// number.
    pub fn walk_command(&self, call: &Call, source: &mut impl Source) -> Result<Walked, Refusal> {
        let entry = self.entry(call.cmd).filter(|entry| entry.is_command());
        self.walk_entry(entry.ok_or(Refusal::Unknown)?, call, source)
    }

    fn walk_entry(
        &self,
        entry: &Entry,
        call: &Call,
        source: &mut impl Source,
    ) -> Result<Walked, Refusal> {
        let flags = entry.flags.get();
        if flags & !(ENTRY_COMPAT | ENTRY_VALUE | ENTRY_COMMAND) != 0 {
            return Err(Refusal::Errno(ENOTTY));
        }
        if call.compat && flags & ENTRY_COMPAT == 0 {
            return Err(Refusal::NoCompat);
        }

        let by_value = flags & ENTRY_VALUE != 0;
        let wire_arg = if by_value { call.arg } else { 0 };
        let mut walker = Walker {
            machine: Machine::new(self.code(), entry.start.get().into(), call.cmd, wire_arg),
            call,
            source,
            by_value,
            walked: Walked { wire_arg, after: 0 },
            nr_buffers: 0,
            nr_references: 0,
            bytes_left: call.max_bytes,
        };
        walker.run().map_err(Refusal::Errno)
    }
}

struct Walker<'a, S> {
    machine: Machine<'a>,
    call: &'a Call,
    source: &'a mut S,
    by_value: bool,
    walked: Walked,
    nr_buffers: u32,
    nr_references: u32,
    bytes_left: u32,
}

/// A field whose bytes are replaced on the way to the driver.
struct Slot {
    parent: View,
    offset: u32,
    value: u64,
}

impl<S: Source> Walker<'_, S> {
    fn run(&mut self) -> Result<Walked, i32> {
        while let Some((op, insn)) = self.machine.advance(|index| self.source.bytes(index))? {
            match op {
                Op::Argument => self.argument(insn)?,
                Op::Extend => self.extend(insn)?,
                Op::DescriptorValue => self.refer_by_value()?,
                Op::Follow => self.follow(insn)?,
                Op::DescriptorIn | Op::DescriptorOut | Op::Keep | Op::Pin => {
                    self.refer(op, insn)?
                }
                Op::After => self.walked.after = insn.imm.get(),
                Op::GetVariable => {
                    let value = self.source.variable(insn.imm.get() as usize);
                    self.machine.set(insn.a, value);
                }
                // Only the guest translates numbers. Just check the field's bounds, as the guest
                // does.
                Op::Renumber => _ = self.machine.field(insn, 4)?,
                Op::SetVariable => {
                    let value = self.machine.get(insn.a);
                    self.source.propose(insn.imm.get() as usize, value);
                }
                Op::Escape => self.source.escape(insn.escape())?,
                _ => return Err(ENOTTY),
            }
        }
        Ok(self.walked)
    }

    fn claim(&mut self, insn: &Insn, width: u8) -> Result<Option<Slot>, i32> {
        let Some(offset) = self.machine.field(insn, width.into())? else {
            return Ok(None);
        };
        let parent = self.machine.view_mut(insn.b);
        if offset < parent.next_slot {
            return Err(EINVAL);
        }
        parent.next_slot = offset + u32::from(width);
        Ok(Some(Slot {
            parent: *parent,
            offset,
            value: parent.read(|index| self.source.bytes(index), offset, width),
        }))
    }

    fn argument(&mut self, insn: &Insn) -> Result<(), i32> {
        if self.by_value || self.nr_buffers != 0 {
            return Err(EINVAL);
        }
        self.walked.wire_arg = (self.call.arg != 0).into();
        *self.machine.view_mut(0) = self.fetch(insn, self.call.arg, None, 0)?;
        Ok(())
    }

    fn extend(&mut self, insn: &Insn) -> Result<(), i32> {
        // A pointer or descriptor that was replaced in the first buffer would reach the driver
        // unreplaced in the second.
        if self.nr_buffers != 1 || self.nr_references != 0 {
            return Err(EINVAL);
        }
        *self.machine.view_mut(0) = self.fetch(insn, self.call.arg, None, 0)?;
        Ok(())
    }

    fn refer_by_value(&mut self) -> Result<(), i32> {
        if !self.by_value || self.nr_references != 0 {
            return Err(EINVAL);
        }
        self.nr_references += 1;
        let value = sign_extend(self.call.arg & u64::from(u32::MAX), DESCRIPTOR_SIZE);
        self.walked.wire_arg = (value.cast_signed() >> 63).cast_unsigned();
        self.source.refer(&Reference {
            parent: BY_VALUE,
            slot: 0,
            value,
            key: None,
            target: Target::DescriptorIn,
        })
    }

    fn follow(&mut self, insn: &Insn) -> Result<(), i32> {
        *self.machine.view_mut(insn.a) = match self.claim(insn, POINTER_SIZE)? {
            Some(slot) => self.fetch(insn, slot.value, Some(slot.parent.index), slot.offset)?,
            None => View::default(),
        };
        Ok(())
    }

    fn refer(&mut self, op: Op, insn: &Insn) -> Result<(), i32> {
        let width = if matches!(op, Op::Keep | Op::Pin) {
            POINTER_SIZE
        } else {
            DESCRIPTOR_SIZE
        };
        let Some(slot) = self.claim(insn, width)? else {
            // The driver would create the file before it faults on the field, and the descriptor
            // would leak.
            return if op == Op::DescriptorOut {
                Err(EFAULT)
            } else {
                Ok(())
            };
        };
        if self.nr_references == MAX_REFERENCES {
            return Err(E2BIG);
        }
        self.nr_references += 1;

        let (target, keyed) = match op {
            Op::DescriptorIn => (Target::DescriptorIn, insn.mode & MODE_KEYED != 0),
            Op::DescriptorOut if slot.parent.dir & DIR_OUT == 0 => return Err(EINVAL),
            Op::DescriptorOut => {
                let kind = insn.scale.get().into();
                (Target::DescriptorOut { kind }, false)
            }
            _ => {
                let (len, dir) = (self.length(insn)?, insn.mode.into());
                (Target::Kept { len, dir }, op == Op::Keep)
            }
        };
        self.source.refer(&Reference {
            parent: slot.parent.index,
            slot: slot.offset,
            value: sign_extend(slot.value, width),
            key: keyed.then(|| self.machine.get(insn.a)),
            target,
        })
    }

    fn length(&self, insn: &Insn) -> Result<u32, i32> {
        u32::try_from(self.machine.get(insn.d)).map_err(|_| ENOMEM)
    }

    fn fetch(
        &mut self,
        insn: &Insn,
        address: u64,
        parent: Option<u32>,
        slot: u32,
    ) -> Result<View, i32> {
        if self.nr_buffers == MAX_BUFFERS {
            return Err(E2BIG);
        }
        let len = self.length(insn)?;
        self.bytes_left = len
            .checked_next_multiple_of(8)
            .and_then(|padded| self.bytes_left.checked_sub(padded))
            .ok_or(ENOMEM)?;

        let buffer = Buffer {
            address,
            len,
            dir: (insn.mode & MODE_DIR).into(),
            parent,
            slot,
            written_on_failure: insn.mode & MODE_ALWAYS != 0,
            written_per_result: insn.scale.get(),
        };
        self.source.fetch(&buffer)?;
        let index = self.nr_buffers;
        self.nr_buffers += 1;

        let valid = match buffer.dir & DIR_IN {
            0 => 0,
            _ => u32::try_from(self.source.bytes(index).len()).map_or(len, |valid| valid.min(len)),
        };
        Ok(View {
            index,
            len,
            valid,
            dir: buffer.dir,
            next_slot: 0,
        })
    }
}
