// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Walks a spec's table over a recorded call, as the guest driver would over the live call.

use std::ops::Range;

use devfile_table::format::VARIABLES;
use devfile_table::{Action, Buffer, DIR_IN, DIR_OUT, Reference, Refusal, Results, Source, Table};

use crate::ranges::span;
use crate::trace::Call;

/// The daemon's limit for one ioctl.
const MAX_BYTES: u32 = 4 << 20;

/// The buffers and references that the spec declares for a call.
pub struct Declared<'a> {
    call: &'a Call,
    variables: [u64; VARIABLES],
    /// The values that the argument's rules assign to `variables`, which take effect if the call
    /// succeeds.
    proposed: [u64; VARIABLES],
    pub buffers: Vec<Buffer>,
    /// The bytes of each buffer: as at entry during the first walk, and as at exit for the `after`
    /// block.
    contents: Vec<Vec<u8>>,
    pub references: Vec<Reference>,
    /// The ranges of keys that the `after` block forgets.
    pub forgotten: Vec<(u64, u64)>,
}

pub fn range_of(buffer: &Buffer) -> Range<u64> {
    span(buffer.address, buffer.len.into())
}

pub fn walk<'a>(
    table: &Table,
    call: &'a Call,
    variables: &mut [u64; VARIABLES],
) -> Result<Declared<'a>, Refusal> {
    let request = devfile_table::Call {
        cmd: call.cmd,
        arg: call.arg,
        compat: call.compat,
        max_bytes: MAX_BYTES,
    };
    let mut declared = Declared {
        call,
        variables: *variables,
        proposed: *variables,
        buffers: Vec::new(),
        contents: Vec::new(),
        references: Vec::new(),
        forgotten: Vec::new(),
    };
    let walked = table.walk(&request, &mut declared)?;
    if call.succeeded() && walked.after != 0 {
        *variables = declared.proposed;
        for (buffer, content) in declared.buffers.iter().zip(&mut declared.contents) {
            if buffer.dir & DIR_OUT != 0 {
                *content = call.bytes_after(buffer.address, buffer.written(call.result));
            }
        }
        table
            .walk_after(&request, &walked, variables, &mut declared)
            .map_err(Refusal::Errno)?;
    }
    Ok(declared)
}

impl Source for Declared<'_> {
    fn fetch(&mut self, buffer: &Buffer) -> Result<(), i32> {
        let is_read = buffer.dir & DIR_IN != 0;
        let len = if is_read { buffer.len } else { 0 };
        self.contents
            .push(self.call.bytes_before(buffer.address, len));
        self.buffers.push(*buffer);
        Ok(())
    }

    fn refer(&mut self, reference: &Reference) -> Result<(), i32> {
        self.references.push(*reference);
        Ok(())
    }

    fn bytes(&self, index: u32) -> &[u8] {
        &self.contents[index as usize]
    }

    fn variable(&mut self, index: usize) -> u64 {
        self.variables[index]
    }

    fn propose(&mut self, index: usize, value: u64) {
        self.proposed[index] = value;
    }
}

impl Results for Declared<'_> {
    fn find(&self, parent: Option<u32>, slot: u32) -> Option<u32> {
        let index = self
            .buffers
            .iter()
            .rposition(|it| (it.parent, it.slot) == (parent, slot))?;
        index.try_into().ok()
    }

    fn bytes(&self, index: u32) -> &[u8] {
        &self.contents[index as usize]
    }

    fn act(&mut self, action: &Action) -> Result<(), i32> {
        if let Action::Forget { key, last_key } = *action {
            self.forgotten.push((key, last_key));
        }
        Ok(())
    }
}
