// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs a program over a call's results, or over a record that was read.

use crate::format::*;
use crate::machine::{ENOTTY, Machine, View};
use crate::walk::POINTER_SIZE;
use crate::{Call, Table, Walked};

/// Something to do about results. A field is always within [`Results::bytes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The field holds an address or descriptor of the engine's, and is to get
    /// what the file remembers under `key`, or 0.
    Recall {
        buffer: u32,
        offset: u32,
        width: u32,
        key: u64,
    },
    /// The field is a time on the far side's clock, whose id is unchecked.
    Timestamp {
        buffer: u32,
        offset: u32,
        format: TimeFormat,
        clock: u64,
    },
    /// The driver has filled the memory under `key`. `len` may exceed its length.
    Sync { key: u64, len: u64 },
    /// The driver is done with `key..=last_key`.
    Forget { key: u64, last_key: u64 },
    /// The next memory that the call has pinned is kept under `key`.
    Adopt { key: u64 },
    /// The field, of 4 bytes, is a number of the far side's that the guest's shim translates.
    Renumber { buffer: u32, offset: u32 },
}

pub trait Results {
    /// The index of the buffer that the first walk fetched for this parent and
    /// slot; `None` and 0 stand for the argument, or for a record.
    fn find(&self, parent: Option<u32>, slot: u32) -> Option<u32>;
    /// The bytes written, or for a buffer that the driver only reads, the valid ones.
    fn bytes(&self, index: u32) -> &[u8];
    /// May change the field. An error is a positive errno, and ends the walk.
    fn act(&mut self, action: &Action) -> Result<(), i32>;
}

impl Table {
    /// For a call that has succeeded. After an error, some `Recall` may not have been reported.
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

    /// For one whole record.
    pub fn walk_read(
        &self,
        variables: &mut [u64; VARIABLES],
        results: &mut impl Results,
    ) -> Result<(), i32> {
        if self.record_size() == 0 {
            return Ok(());
        }
        run(
            Machine::new(self.code(), self.record_start(), 0, 0),
            variables,
            results,
        )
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
            Op::SetVariable => variables[insn.imm.get() as usize] = machine.get(insn.a),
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
        View {
            index,
            len,
            valid: len,
            ..View::default()
        }
    }))
}

/// `None` if its field is not among the results.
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
