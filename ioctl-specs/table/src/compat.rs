// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The last part of a table, with which the guest converts the calls of i386 programs.

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::format::*;
use crate::verify::{entry_is_valid, insn_is_valid};

/// [`CompatCounts`] describes the fields. All are empty for a table without this part.
#[derive(Clone, Default)]
pub struct Compat {
    pub entries: Vec<CompatEntry>,
    pub layouts: Vec<Layout>,
    pub moves: Vec<Move>,
    pub code: Vec<Insn>,
    pub record: Option<u16>,
}

fn take_last<T: FromBytes + Immutable + Clone + 'static>(
    bytes: &mut &[u8],
    count: U16,
) -> Option<Vec<T>> {
    let (rest, items) = <[T]>::ref_from_suffix_with_elems(bytes, count.into()).ok()?;
    *bytes = rest;
    Some(items.to_vec())
}

fn part<T>(items: &[T], first: U16, count: U16) -> Option<&[T]> {
    items.get(usize::from(first)..)?.get(..usize::from(count))
}

impl Compat {
    /// Reads and verifies the part at the end of `bytes`.
    pub(crate) fn parse(bytes: &[u8]) -> Option<Compat> {
        let (mut rest, counts) = CompatCounts::read_from_suffix(bytes).ok()?;
        let compat = Compat {
            code: take_last(&mut rest, counts.nr_insns)?,
            moves: take_last(&mut rest, counts.nr_moves)?,
            layouts: take_last(&mut rest, counts.nr_layouts)?,
            entries: take_last(&mut rest, counts.nr_entries)?,
            record: counts.record.get().checked_sub(1),
        };
        compat.is_valid().then_some(compat)
    }

    /// `None` if a part has too many items for its count.
    pub fn to_bytes(&self) -> Option<Vec<u8>> {
        let count = |len: usize| u16::try_from(len).ok().map(U16::new);
        let counts = CompatCounts {
            nr_entries: count(self.entries.len())?,
            nr_layouts: count(self.layouts.len())?,
            nr_moves: count(self.moves.len())?,
            nr_insns: count(self.code.len())?,
            record: count(self.record.map_or(0, |index| usize::from(index) + 1))?,
        };
        let parts = [
            self.entries.as_bytes(),
            self.layouts.as_bytes(),
            self.moves.as_bytes(),
            self.code.as_bytes(),
            counts.as_bytes(),
        ];
        Some(parts.concat())
    }

    /// How many bytes of its table this part takes.
    pub fn size(&self) -> usize {
        let bytes = self.to_bytes().filter(|_| !self.code.is_empty());
        bytes.map_or(0, |bytes| bytes.len())
    }

    fn is_valid(&self) -> bool {
        let nr_insns = self.code.len();
        let has_its_layouts = |entry: &CompatEntry| {
            entry_is_valid(&entry.i386, nr_insns)
                && part(&self.layouts, entry.first_layout, entry.nr_layouts).is_some()
        };
        let is_plain = |index: u16| {
            let layout = self.layouts.get(usize::from(index));
            layout.is_some_and(|it| (it.flags | it.before | it.after) == 0)
        };
        self.code.last().and_then(Insn::op) == Some(Op::End)
            && self.code.iter().all(|it| insn_is_valid(it, nr_insns, 0))
            && self.entries.iter().all(has_its_layouts)
            && self.layouts.iter().all(|it| self.layout_is_valid(it))
            && self.record.is_none_or(is_plain)
    }

    fn layout_is_valid(&self, layout: &Layout) -> bool {
        let fits = |it: &Move| {
            let end = |start: U16, width: U16| {
                usize::from(start) + usize::from(it.count) * usize::from(width)
            };
            (1..=it.wide_width.get()).contains(&it.narrow_width.get())
                && end(it.narrow, it.narrow_width) <= usize::from(layout.narrow_size)
                && end(it.wide, it.wide_width) <= usize::from(layout.wide_size)
        };
        let moves = part(&self.moves, layout.first_move, layout.nr_moves);
        (1..=layout.wide_size.get()).contains(&layout.narrow_size.get())
            && usize::from(layout.before.max(layout.after)) < self.code.len()
            && moves.is_some_and(|moves| moves.iter().all(fits))
    }

    /// The first entry that covers this i386 ioctl number.
    pub fn entry(&self, cmd: u32) -> Option<&CompatEntry> {
        self.entries.iter().find(|entry| entry.i386.covers(cmd))
    }

    pub fn layouts_of(&self, entry: &CompatEntry) -> &[Layout] {
        part(&self.layouts, entry.first_layout, entry.nr_layouts).unwrap_or_default()
    }

    pub fn moves_of(&self, layout: &Layout) -> &[Move] {
        part(&self.moves, layout.first_move, layout.nr_moves).unwrap_or_default()
    }

    /// The layout for the records of `read` and `write`.
    pub fn record_layout(&self) -> Option<&Layout> {
        self.layouts.get(usize::from(self.record?))
    }
}
