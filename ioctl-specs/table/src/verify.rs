// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Parses and verifies a table once, so that the walker can index it without further checks.

use std::ffi::CStr;
use std::fmt;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable};

use crate::Compat;
use crate::format::*;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("not a compiled spec")]
    Magic,
    #[error("the table has format version {0}, but only {VERSION} is known")]
    Version(u32),
    #[error("the table is truncated, padded or over {MAX_SIZE} bytes")]
    Size,
    #[error("the table has a malformed name")]
    Name,
    #[error("a section lies outside the table")]
    Section,
    #[error("entry {0} of the table is malformed")]
    Entry(usize),
    #[error("instruction {0} of the table is malformed")]
    Insn(usize),
    #[error("the table's code has no end")]
    Unterminated,
    #[error("the table's record is malformed")]
    Record,
    #[error("the table's part for 32-bit callers is malformed")]
    Compat,
}

/// A verified table. Clones share their storage.
#[derive(Clone)]
pub struct Table(Arc<Parts>);

struct Parts {
    bytes: Vec<u8>,
    name: String,
    shim: String,
    flags: u32,
    entries: Vec<Entry>,
    code: Vec<Insn>,
    kinds: Vec<String>,
    extras: Extras,
    mapping: MappingRules,
    sync_points: Vec<Entry>,
    compat: Compat,
}

impl Table {
    pub fn parse(bytes: &[u8]) -> Result<Table, Error> {
        if !bytes.starts_with(&MAGIC) {
            return Err(Error::Magic);
        }
        let (header, rest) = Header::ref_from_prefix(bytes).map_err(|_| Error::Size)?;
        if header.version != VERSION {
            return Err(Error::Version(header.version.get()));
        }
        if header.size.get() as usize != bytes.len() || bytes.len() > MAX_SIZE {
            return Err(Error::Size);
        }
        let extras = match header.flags.get() & HAS_EXTRAS {
            0 => Extras::default(),
            _ => Extras::read_from_prefix(rest).map_err(|_| Error::Size)?.0,
        };
        let (mapping, sync_points) = mapping_rules(header, rest).ok_or(Error::Section)?;
        let kinds = kinds(bytes, &extras)?;
        let (name, shim) = (name(&header.name)?, name(&header.shim)?);
        if name.is_empty() || kinds.iter().any(String::is_empty) {
            return Err(Error::Name);
        }

        let entries: &[Entry] =
            section(bytes, header.entries_offset.get(), header.nr_entries.get())?;
        let code: &[Insn] = section(bytes, header.code_offset.get(), header.nr_insns.get())?;
        if code.last().and_then(Insn::op) != Some(Op::End) {
            return Err(Error::Unterminated);
        }
        if let Some(index) = entries.iter().position(|e| !entry_is_valid(e, code.len())) {
            return Err(Error::Entry(index));
        }
        let is_malformed = |insn| !insn_is_valid(insn, code.len(), kinds.len());
        if let Some(index) = code.iter().position(is_malformed) {
            return Err(Error::Insn(index));
        }
        if extras.record_size > MAX_RECORD_SIZE
            || extras.mmap_start.get().max(extras.write_start.get()) as usize > code.len()
            || mapping.cache_start.get() as usize > code.len()
            || extras.record_start.get() as usize >= code.len()
        {
            return Err(Error::Record);
        }
        let compat = match header.flags.get() & HAS_COMPAT {
            0 => Compat::default(),
            _ => Compat::parse(rest).ok_or(Error::Compat)?,
        };

        Ok(Table(Arc::new(Parts {
            bytes: bytes.to_vec(),
            name,
            shim,
            flags: header.flags.get() & KNOWN_FLAGS,
            entries: entries.to_vec(),
            code: code.to_vec(),
            kinds,
            extras,
            mapping,
            sync_points: sync_points.to_vec(),
            compat,
        })))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The name of the guest's shim, or an empty string if the node needs none.
    pub fn shim(&self) -> &str {
        &self.0.shim
    }

    /// The header's flags: [`READ`](crate::READ), [`WRITE`](crate::WRITE) and so on.
    pub fn flags(&self) -> u32 {
        self.0.flags
    }

    /// Whether the table has the numbers and layouts of this machine's architecture.
    pub fn fits_this_machine(&self) -> bool {
        let header = Header::ref_from_prefix(&self.0.bytes);
        let flags = header.map_or(0, |(header, _)| header.flags.get());
        match cfg!(target_arch = "aarch64") {
            true => flags & FOR_ARM64 != 0,
            false => flags & NOT_FOR_X86_64 == 0,
        }
    }

    pub fn entries(&self) -> &[Entry] {
        &self.0.entries
    }

    /// The first entry that covers this ioctl number.
    pub fn entry(&self, cmd: u32) -> Option<&Entry> {
        self.entries().iter().find(|entry| entry.covers(cmd))
    }

    pub fn code(&self) -> &[Insn] {
        &self.0.code
    }

    /// The names of the specs for the descriptors that ioctls create.
    pub fn kinds(&self) -> impl Iterator<Item = &str> {
        self.0.kinds.iter().map(String::as_str)
    }

    /// Whether any call has kept or pinned memory.
    pub fn keeps_memory(&self) -> bool {
        let keeps = |insn: &Insn| matches!(insn.op(), Some(Op::Keep | Op::Pin));
        self.0.code.iter().any(keeps)
    }

    /// The size of a record, if each record that is read needs [`Table::walk_read`]. Otherwise 0.
    pub fn record_size(&self) -> u32 {
        self.0.extras.record_size.get()
    }

    pub fn mmap_start(&self) -> Option<u32> {
        self.0.extras.mmap_start.get().checked_sub(1)
    }

    pub fn cache_start(&self) -> Option<u32> {
        self.0.mapping.cache_start.get().checked_sub(1)
    }

    /// The ioctls at which shadows are brought up to date. Without any, only an
    /// [`ANONYMOUS`](crate::ANONYMOUS) mapping may be a shadow.
    pub fn sync_points(&self) -> &[Entry] {
        &self.0.sync_points
    }

    pub fn is_sync_point(&self, cmd: u32) -> bool {
        self.sync_points().iter().any(|entry| entry.covers(cmd))
    }

    /// How the guest converts the calls of i386 programs.
    pub fn compat(&self) -> &Compat {
        &self.0.compat
    }

    pub fn write_start(&self) -> Option<u32> {
        self.0.extras.write_start.get().checked_sub(1)
    }

    pub fn record_start(&self) -> u32 {
        self.0.extras.record_start.get()
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Table").field(&self.name()).finish()
    }
}

fn name(field: &[u8]) -> Result<String, Error> {
    CStr::from_bytes_until_nul(field)
        .ok()
        .and_then(|name| name.to_str().ok())
        .filter(|name| is_name(name))
        .map(str::to_owned)
        .ok_or(Error::Name)
}

fn section<T: FromBytes + Immutable>(bytes: &[u8], offset: u32, count: u32) -> Result<&[T], Error> {
    bytes
        .get(offset as usize..)
        .filter(|_| offset as usize >= size_of::<Header>())
        .and_then(|rest| <[T]>::ref_from_prefix_with_elems(rest, count as usize).ok())
        .map(|(items, _)| items)
        .ok_or(Error::Section)
}

/// `rest` is what follows the header.
fn mapping_rules<'a>(header: &Header, rest: &'a [u8]) -> Option<(MappingRules, &'a [Entry])> {
    if header.flags.get() & HAS_MAPPING_RULES == 0 {
        return Some(Default::default());
    }
    let (rules, rest) = MappingRules::read_from_prefix(rest.get(size_of::<Extras>()..)?).ok()?;
    let count = rules.nr_sync_points.get() as usize;
    let (sync_points, _) = <[Entry]>::ref_from_prefix_with_elems(rest, count).ok()?;
    Some((rules, sync_points))
}

fn kinds(bytes: &[u8], extras: &Extras) -> Result<Vec<String>, Error> {
    let names: &[[u8; NAME_SIZE]] = match extras.nr_kinds.get() {
        0 => &[],
        count => section(bytes, extras.kinds_offset.get(), count)?,
    };
    names.iter().map(|field| name(field)).collect()
}

pub(crate) fn entry_is_valid(entry: &Entry, nr_insns: usize) -> bool {
    entry.first.get() <= entry.last.get() && usize::from(entry.start.get()) < nr_insns
}

pub(crate) fn insn_is_valid(insn: &Insn, nr_insns: usize, nr_kinds: usize) -> bool {
    let Insn {
        a, b, c, d, mode, ..
    } = *insn;
    let imm = insn.imm.get();
    let fetch_is_valid =
        d < REGISTERS && mode & MODE_DIR != 0 && mode & !(MODE_DIR | MODE_ALWAYS) == 0;
    let field_is_valid = a < REGISTERS && b < VIEWS && c < REGISTERS;
    // An unknown opcode refuses the calls that reach it, and no others.
    let Some(op) = insn.op() else { return true };
    match op {
        Op::End => true,
        Op::Refuse => (1..=MAX_ERRNO).contains(&imm),
        Op::JumpIfZero => b < REGISTERS && (imm as usize) < nr_insns,
        Op::Const => a < REGISTERS,
        Op::Load => field_is_valid && matches!(d, 1 | 2 | 4 | 8) && mode & !MODE_SIGNED == 0,
        Op::Length => a < REGISTERS && b < VIEWS,
        Op::Argument | Op::Extend => fetch_is_valid,
        Op::DescriptorValue => true,
        Op::Follow => a < VIEWS && b < a && c < REGISTERS && fetch_is_valid,
        Op::DescriptorIn => field_is_valid && mode & !MODE_KEYED == 0,
        Op::DescriptorOut => field_is_valid && usize::from(insn.scale.get()) < nr_kinds,
        Op::Keep | Op::Pin => field_is_valid && fetch_is_valid && mode & MODE_ALWAYS == 0,
        Op::After => (1..nr_insns).contains(&(imm as usize)),
        Op::Find => field_is_valid && a < VIEWS,
        Op::Recall => field_is_valid && matches!(d, 4 | 8),
        Op::Timestamp => field_is_valid && insn.time_format().is_some(),
        Op::Renumber => field_is_valid,
        Op::Escape => true,
        Op::Adopt => a < REGISTERS,
        Op::Sync | Op::Forget => a < REGISTERS && d < REGISTERS,
        Op::GetVariable if mode & MODE_KEYED != 0 && b.max(c) >= REGISTERS => false,
        Op::GetVariable | Op::SetVariable => a < REGISTERS && (imm as usize) < VARIABLES,
        Op::Choose => true,
        Op::Store => field_is_valid && b == 0 && matches!(d, 1 | 2 | 4 | 8),
        Op::Ask => u32::from(insn.scale.get()) <= ioc_size(imm),
        _ => a < REGISTERS && b < REGISTERS && c < REGISTERS,
    }
}
