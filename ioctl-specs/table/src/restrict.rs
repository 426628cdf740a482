// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Derives a table that allows less, for policies such as `--read-only`. The guest and the engine
//! then enforce the policy just by walking the table.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use crate::format::*;
use crate::{Error, Table};

impl Table {
    /// Returns a copy with `flags` added, in which each entry whose index `refused` accepts fails
    /// with `errno`.
    pub fn restrict(
        &self,
        flags: u32,
        errno: u32,
        mut refused: impl FnMut(usize) -> bool,
    ) -> Result<Table, Error> {
        let refusal = [(Op::Refuse, errno), (Op::End, 0)].map(|(op, imm)| Insn {
            op: op as u8,
            imm: imm.into(),
            ..Insn::default()
        });
        let added = u32::try_from(size_of_val(&refusal)).map_err(|_| Error::Size)?;
        let start = u16::try_from(self.code().len()).map_err(|_| Error::Size)?;
        let mut entries = self.entries().to_vec();
        for (index, entry) in entries.iter_mut().enumerate() {
            if refused(index) {
                entry.start = start.into();
            }
        }

        let mut bytes = self.as_bytes().to_vec();
        let (header, rest) = Header::mut_from_prefix(&mut bytes).map_err(|_| Error::Size)?;
        let code_end = header.code_offset.get() as usize + size_of_val(self.code());
        let make_room = |offset: &mut U32| {
            if offset.get() as usize >= code_end {
                *offset = offset.get().saturating_add(added).into();
            }
        };
        if header.flags.get() & HAS_EXTRAS != 0 {
            let (extras, _) = Extras::mut_from_prefix(rest).map_err(|_| Error::Size)?;
            make_room(&mut extras.kinds_offset);
        }
        make_room(&mut header.entries_offset);
        header.flags |= flags;
        header.nr_insns += 2;
        header.size += added;
        let entries_offset = header.entries_offset.get() as usize;
        bytes.splice(code_end..code_end, refusal.as_bytes().iter().copied());
        let written = entries.write_to_prefix(&mut bytes[entries_offset..]);
        written.map_err(|_| Error::Section)?;
        Table::parse(&bytes)
    }
}
