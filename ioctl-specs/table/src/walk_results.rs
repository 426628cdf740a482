// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs an `after` block: the program over a call's results, or over a record that was read.

use crate::format::*;
use crate::machine::{ENOTTY, Machine, View};
use crate::walk::POINTER_SIZE;
use crate::{Call, Table, Walked};

/// A step that the program asks its caller to take. Any field that it names lies within
/// [`Results::bytes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The field holds one of the engine's addresses or descriptors. Replace it with what the file
    /// remembers under `key`, or with 0.
    Recall {
        buffer: u32,
        offset: u32,
        width: u32,
        key: u64,
    },
    /// The field is a time on a clock of the device's machine. The id in `clock` is unchecked.
    Timestamp {
        buffer: u32,
        offset: u32,
        format: TimeFormat,
        clock: u64,
    },
    /// The driver has filled `len` bytes of the kept memory under `key`. `len` is unchecked, and
    /// may exceed the size of that memory.
    Sync { key: u64, len: u64 },
    /// The driver no longer uses what is remembered under `key..=last_key`.
    Forget { key: u64, last_key: u64 },
    /// Gives `key` to the next piece of memory that the call pinned.
    Adopt { key: u64 },
    /// The 4-byte field holds a number from the device's machine, such as a sound card's, which the
    /// guest's shim translates.
    Renumber { buffer: u32, offset: u32 },
    /// The 8-byte field holds the major and minor numbers of a node of the device's machine.
    Device { buffer: u32, offset: u32 },
    /// Stores the variables, as they are now, under `key`.
    Remember { key: u64 },
}

/// A finished call's buffers, and the receiver of the [`Action`]s for them.
pub trait Results {
    /// The index of the buffer that [`Table::walk`] fetched for this parent and slot. `None` and 0
    /// stand for the argument, or for a record.
    fn find(&self, parent: Option<u32>, slot: u32) -> Option<u32>;
    /// The bytes that the driver wrote, or the valid bytes of a buffer that it only reads.
    fn bytes(&self, index: u32) -> &[u8];
    /// Carries out the action, and may change its field. An error is a positive errno, and ends the
    /// walk.
    fn act(&mut self, action: &Action) -> Result<(), i32>;
}

impl Table {
    /// Walks the results of a call that has succeeded. After an error, some [`Action::Recall`] may
    /// not have been reported, so the results may still hold the engine's addresses.
    pub fn walk_after(
        &self,
        call: &Call,
        walked: &Walked,
        variables: &mut [u64; VARIABLES],
        results: &mut impl Results,
    ) -> Result<(), i32> {
        if walked.after == 0 {
            return Ok(());
        }
        let machine = Machine::new(self.code(), walked.after, call.cmd, walked.wire_arg);
        run(machine, variables, results)
    }

    /// Walks one whole record that `read` has returned.
    pub fn walk_read(
        &self,
        variables: &mut [u64; VARIABLES],
        results: &mut impl Results,
    ) -> Result<(), i32> {
        if self.record_size() == 0 {
            return Ok(());
        }
        let machine = Machine::new(self.code(), self.record_start(), 0, 0);
        run(machine, variables, results)
    }
}

fn run(
    mut machine: Machine,
    variables: &mut [u64; VARIABLES],
    results: &mut impl Results,
) -> Result<(), i32> {
    while let Some((op, insn)) = machine.advance(|index| results.bytes(index))? {
        match op {
            Op::Find => *machine.view_mut(insn.a) = find(&machine, insn, results)?,
            Op::GetVariable => machine.set(insn.a, variables[insn.imm.get() as usize]),
            Op::SetVariable => {
                let value = machine.get(insn.a);
                variables[insn.imm.get() as usize] = value;
                if insn.mode & MODE_KEYED != 0 {
                    results.act(&Action::Remember { key: value })?;
                }
            }
            _ => {
                if let Some(action) = action(&machine, op, insn)? {
                    results.act(&action)?;
                }
            }
        }
    }
    Ok(())
}

fn find(machine: &Machine, insn: &Insn, results: &impl Results) -> Result<View, i32> {
    let index = match insn.a {
        0 => results.find(None, 0),
        _ => machine
            .field(insn, POINTER_SIZE.into())?
            .and_then(|slot| results.find(Some(machine.view(insn.b).index), slot)),
    };
    Ok(index.map_or(View::default(), |index| {
        let len = results.bytes(index).len().try_into().unwrap_or(u32::MAX);
        View::whole(index, len)
    }))
}

/// Decodes an instruction into an action. Returns `None` if its field lies beyond the results.
fn action(machine: &Machine, op: Op, insn: &Insn) -> Result<Option<Action>, i32> {
    Ok(match op {
        Op::Recall => machine
            .field(insn, insn.d.into())?
            .map(|offset| Action::Recall {
                buffer: machine.view(insn.b).index,
                offset,
                width: insn.d.into(),
                key: machine.get(insn.a),
            }),
        Op::Timestamp => {
            let format = insn.time_format().ok_or(ENOTTY)?;
            machine
                .field(insn, format.width())?
                .map(|offset| Action::Timestamp {
                    buffer: machine.view(insn.b).index,
                    offset,
                    format,
                    clock: machine.get(insn.a),
                })
        }
        Op::Renumber if insn.mode & MODE_DEVICE != 0 => {
            machine.field(insn, 8)?.map(|offset| Action::Device {
                buffer: machine.view(insn.b).index,
                offset,
            })
        }
        Op::Renumber => machine.field(insn, 4)?.map(|offset| Action::Renumber {
            buffer: machine.view(insn.b).index,
            offset,
        }),
        Op::Sync => Some(Action::Sync {
            key: machine.get(insn.a),
            len: machine.get(insn.d),
        }),
        Op::Adopt => Some(Action::Adopt {
            key: machine.get(insn.a),
        }),
        Op::Forget => Some(Action::Forget {
            key: machine.get(insn.a),
            last_key: machine.get(insn.d),
        }),
        _ => return Err(ENOTTY),
    })
}
