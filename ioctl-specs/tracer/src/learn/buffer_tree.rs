// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Arranges one call's accesses into a tree of buffers. Each buffer is reached through a pointer
//! that the driver read from its parent.

use devfile_table::format::ioc_size;

use crate::ranges::{Ranges, span};
use crate::trace::{Access, Call, Kind};

/// An access still belongs to a buffer if it starts within this many bytes of the part accessed so
/// far.
const SLACK: u64 = 512;

pub struct Buffer {
    pub address: u64,
    /// The index of the buffer that holds the pointer to this one, and the pointer's offset. `None`
    /// for the argument.
    pub parent: Option<(usize, u64)>,
    pub accesses: Vec<Access>,
}

impl Buffer {
    fn new(address: u64, parent: Option<(usize, u64)>) -> Self {
        Self {
            address,
            parent,
            accesses: Vec::new(),
        }
    }

    /// The buffer's length, up to the last byte that was accessed.
    pub fn extent(&self) -> u64 {
        let ends = self.accesses.iter().map(|access| access.range().end);
        ends.max().map_or(0, |end| end - self.address)
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.accesses.iter().any(|access| access.kind == kind)
    }

    pub fn is_filled(&self, len: u64) -> bool {
        let writes = self.accesses.iter().filter(|it| it.kind == Kind::Write);
        Ranges::from_iter(writes.map(Access::range)).covers(span(self.address, len))
    }
}

/// Returns the call's buffers, starting with the argument, or `None` if no pointer leads to some
/// access.
pub fn buffers(call: &Call) -> Option<Vec<Buffer>> {
    let mut buffers = vec![Buffer::new(call.arg, None)];
    // Candidate buffers: words that the driver has read and not yet followed.
    let mut words: Vec<Buffer> = Vec::new();
    let stated = span(call.arg, ioc_size(call.cmd).into());
    for access in &call.accesses {
        let reaches = |it: &&Buffer, slack: u64| {
            let offset = access.address.checked_sub(it.address);
            offset.is_some_and(|offset| offset < it.extent().saturating_add(slack))
        };
        let nearest = |slack| {
            let all = buffers.iter().chain(&words);
            all.filter(|it| reaches(it, slack))
                .map(|it| it.address)
                .max()
        };
        // Callers often put buffers side by side, so prefer an exact match to the end of a
        // neighbouring buffer.
        let base = match stated.contains(&access.address) {
            true => call.arg,
            false => nearest(1).or_else(|| nearest(SLACK))?,
        };
        if base != call.arg {
            buffers.extend(words.extract_if(.., |word| word.address == base));
        }
        for (index, buffer) in buffers
            .iter_mut()
            .enumerate()
            .filter(|it| it.1.address == base)
        {
            let is_new = !buffer.accesses.contains(access);
            buffer.accesses.push(*access);
            if access.kind == Kind::Read && is_new {
                words.extend(words_in(call, access, index, base));
            }
        }
    }
    Some(buffers)
}

fn words_in(call: &Call, read: &Access, parent: usize, base: u64) -> Vec<Buffer> {
    let len = u16::try_from(read.len).unwrap_or(u16::MAX);
    let bytes = call.bytes_before(read.address, len.into());
    let words = bytes.windows(8).zip(read.address - base..).step_by(4);
    let pointer = |(word, slot): (&[u8], u64)| {
        let address = u64::from_le_bytes(word.try_into().ok()?);
        let parent = Some((parent, slot));
        (4096..1 << 56)
            .contains(&address)
            .then(|| Buffer::new(address, parent))
    };
    words.filter_map(pointer).collect()
}
