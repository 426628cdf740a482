// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The last stage: works out each ioctl's numbers, joins the programs into one table, and adds the
//! metadata.

mod model;

use std::collections::{BTreeSet, HashMap};

use devfile_table::format::*;
use devfile_table::{COMPAT_DATA, Metadata, Spec, Table};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use crate::ast::{Argument, CText, Data, File, Form, Ioctl};
use crate::c::headers::Headers;
use crate::compat::{self, Native};
use crate::lower::{lower, lower_mmap, lower_record, lower_write};
use crate::{Fault, Result, bail};

/// The width of `_IOC_NR`, the low bits that number the ioctls of one type.
const IOC_NR_BITS: u32 = 8;

const EXTRAS_END: usize = size_of::<Header>() + size_of::<Extras>();

pub fn emit(file: &File, headers: &Headers) -> Result<Spec> {
    let mut entries: Vec<Entry> = Vec::new();
    let mut code = Code::default();
    let mut extras = record(file, headers, &mut code)?;
    if let Some(mmap) = &file.mmap {
        extras.mmap_start = (code.add(lower_mmap(file, headers, mmap)?) + 1).into();
    }
    if let Some(write) = &file.write {
        extras.write_start = (code.add(lower_write(file, headers, write)?) + 1).into();
    }
    let mut mapping = MappingRules::default();
    if let Some(cache) = &file.cache {
        mapping.cache_start = (code.add(lower_mmap(file, headers, cache)?) + 1).into();
    }
    let sync_points = named(file, &file.sync_points)?;
    let mapping = mapping_rules(file, headers, mapping, &sync_points)?;
    let entries_offset = EXTRAS_END + mapping.len();
    let kinds: Vec<_> = file.kinds.iter().map(|kind| padded(kind)).collect();
    let mut natives = Vec::new();
    for ioctl in &file.ioctls {
        let CText { text: name, line } = &ioctl.number.name;
        let (cmd, mut entry) = numbers(ioctl, headers)?;
        if let Some(index) = entries.iter().position(|other| overlap(other, &entry)) {
            let CText {
                text: other,
                line: other_line,
            } = &file.ioctls[index].number.name;
            bail!(
                *line,
                "{name} has the number of {other} on line {other_line}: remove one"
            );
        }
        let program = lower(file, headers, ioctl, cmd)?;
        let start = code.add(program.code);
        let size =
            entries_offset + kinds.as_bytes().len() + (entries.len() + 1) * size_of::<Entry>();
        if size + code.insns.as_bytes().len() > MAX_SIZE {
            bail!(
                *line,
                "with {name} the table exceeds {MAX_SIZE} bytes: simplify the rules"
            );
        }
        entry.start = u16::try_from(start).expect("within MAX_SIZE").into();
        entry.flags = program.flags.into();
        entries.push(entry);
        natives.push(Native {
            ioctl,
            entry,
            fetches: program.fetches,
        });
    }
    if code.insns.is_empty() {
        code.insns.push(Insn {
            op: Op::End as u8,
            ..Insn::default()
        });
    }

    let kinds_offset = entries_offset + entries.as_bytes().len() + code.insns.as_bytes().len();
    extras.kinds_offset = word(kinds_offset);
    extras.nr_kinds = word(kinds.len());
    let mut header = header(file, entries_offset, &entries, &code.insns);
    header.flags |= data_flags(file, headers)? | headers.architectures;
    if !mapping.is_empty() {
        header.flags |= HAS_MAPPING_RULES;
    }
    let size = kinds_offset + kinds.as_bytes().len();
    // `Table::restrict` adds two instructions.
    let room = MAX_SIZE.saturating_sub(size + 2 * size_of::<Insn>());
    let compat = compat::derive(file, headers, &natives, header.flags.get(), room)?;
    if !compat.bytes.is_empty() {
        header.flags |= HAS_COMPAT;
    }
    header.size = word(size + compat.bytes.len());
    let bytes = [
        header.as_bytes(),
        extras.as_bytes(),
        &mapping,
        entries.as_bytes(),
        code.insns.as_bytes(),
        kinds.as_bytes(),
        &compat.bytes,
    ]
    .concat();
    let table = Table::parse(&bytes)
        .map_err(|error| Fault::general(format!("{error}: report this bug in the compiler")))?;
    let ioctl_names = file.ioctls.iter().map(|it| it.number.name.text.clone());
    let defaults = file.model.defaults.iter();
    let metadata = Metadata {
        matchers: file.matchers.clone(),
        ioctl_names: ioctl_names.collect(),
        host_only: file.host_only.clone(),
        attributes: file.attributes.clone(),
        settings: file.settings.clone(),
        related: file.related.clone(),
        queries: named(file, &file.queries)?,
        sharing: defaults.map(|line| (line.1, line.2.clone())).collect(),
        model: model::resolve(file, headers, &entries)?,
        not_for_i386: compat.left_out,
    };
    Ok(Spec::new(table, metadata))
}

/// Serializes `rules` and the sync points. Returns no bytes if the spec has neither cache rules nor
/// sync points.
fn mapping_rules(
    file: &File,
    headers: &Headers,
    mut rules: MappingRules,
    sync_points: &BTreeSet<String>,
) -> Result<Vec<u8>> {
    let mut entries = Vec::new();
    for ioctl in &file.ioctls {
        if sync_points.contains(&ioctl.number.name.text) {
            entries.push(numbers(ioctl, headers)?.1);
        }
    }
    rules.nr_sync_points = word(entries.len());
    Ok(match rules.cache_start == 0 && entries.is_empty() {
        true => Vec::new(),
        false => [rules.as_bytes(), entries.as_bytes()].concat(),
    })
}

/// The names of the ioctls that fit any of `patterns`.
fn named(file: &File, patterns: &[CText]) -> Result<BTreeSet<String>> {
    let mut found = BTreeSet::new();
    for CText { text, line } in patterns {
        let covered = |name: &&String| glob::Pattern::new(text).is_ok_and(|it| it.matches(name));
        let names = file.ioctls.iter().map(|ioctl| &ioctl.number.name.text);
        let mut names = names.filter(covered).peekable();
        if names.peek().is_none() {
            bail!(
                *line,
                "{text:?} fits none of this spec's ioctls: name one, with `*` for any characters"
            );
        }
        found.extend(names.cloned());
    }
    Ok(found)
}

/// Returns the ioctl's first number as the header defines it, and an entry that covers all of its
/// numbers.
pub fn numbers(ioctl: &Ioctl, headers: &Headers) -> Result<(u32, Entry)> {
    let number = &ioctl.number;
    let value = |text: &CText| {
        let value = headers.constant(text);
        // Some headers make the numbers negative ints.
        let cmd = u32::try_from(value).or_else(|_| i32::try_from(value).map(i32::cast_unsigned));
        cmd.or_else(|_| bail!(text.line, "{} exceeds 32 bits: name an ioctl", text.text))
    };
    let (first, last) = (value(&number.first)?, value(&number.last)?);
    if first > last || first >> IOC_NR_BITS != last >> IOC_NR_BITS {
        let CText { text, line } = &number.name;
        bail!(
            *line,
            "the range does not count upwards through {text}'s commands: check its ends"
        );
    }

    let is_command = ioctl.form == Form::Command;
    if is_command && ioc_size(first) != 0 {
        let CText { text, line } = &number.name;
        bail!(
            *line,
            "{text} uses bits 16 to 29, in which a command's length travels: leave it out"
        );
    }

    let any_size =
        matches!(&ioctl.argument, Argument::Pointer(target) if target.modifiers.any_size);
    let mask = if any_size || is_command || number.size_name.is_some() {
        !IOC_SIZE_MASK
    } else {
        !0
    };
    let entry = Entry {
        first: (first & mask).into(),
        last: (last & mask).into(),
        mask: mask.into(),
        start: 0.into(),
        flags: 0.into(),
    };
    Ok((first, entry))
}

pub fn overlap(one: &Entry, other: &Entry) -> bool {
    let mask = one.mask & other.mask;
    one.first & mask <= other.last & mask && other.first & mask <= one.last & mask
}

/// Adds the program for records that are read, if the spec has one, and returns the extras that
/// locate it.
fn record(file: &File, headers: &Headers, code: &mut Code) -> Result<Extras> {
    let Some(data) = file.data.as_ref().filter(|data| !data.after.is_empty()) else {
        return Ok(Extras::default());
    };
    let size = headers.ctype(&data.element).size;
    let program = lower_record(file, headers, data)?;
    let CText { text, line } = &data.element;
    if size > MAX_RECORD_SIZE {
        bail!(
            *line,
            "{text} has over {MAX_RECORD_SIZE} bytes: remove the `after` block"
        );
    }
    if program.as_bytes().len() > MAX_SIZE / 2 {
        bail!(
            *line,
            "the rules for {text} fill half the table: simplify them"
        );
    }
    Ok(Extras {
        record_size: size.into(),
        record_start: code.add(program).into(),
        ..Extras::default()
    })
}

fn data_flags(file: &File, headers: &Headers) -> Result<u32> {
    let Some(Data { element: name, .. }) = &file.data else {
        return Ok(0);
    };
    let data = headers.ctype(name);
    if data.hazards().iter().any(|it| !it.is_flexible_array) {
        bail!(
            name.line,
            "{} holds a pointer, which `read` and `write` cannot carry: allow neither",
            name.text
        );
    }
    Ok(if data.is_same_on_i386() {
        COMPAT_DATA
    } else {
        0
    })
}

fn word(value: usize) -> U32 {
    u32::try_from(value).unwrap_or(u32::MAX).into()
}

fn padded(name: &str) -> [u8; NAME_SIZE] {
    std::array::from_fn(|i| name.as_bytes().get(i).copied().unwrap_or(0))
}

/// Builds the header, leaving `size` for the caller to fill in.
fn header(file: &File, entries_offset: usize, entries: &[Entry], code: &[Insn]) -> Header {
    Header {
        magic: MAGIC,
        version: VERSION.into(),
        size: 0.into(),
        flags: (file.flags | HAS_EXTRAS).into(),
        name: padded(&file.name),
        shim: padded(&file.shim),
        entries_offset: word(entries_offset),
        nr_entries: word(entries.len()),
        code_offset: word(entries_offset + size_of_val(entries)),
        nr_insns: word(code.len()),
    }
}

/// The table's code section. Identical programs are stored once.
#[derive(Default)]
pub struct Code {
    pub insns: Vec<Insn>,
    starts: HashMap<Vec<u8>, u32>,
}

impl Code {
    pub fn add(&mut self, program: Vec<Insn>) -> u32 {
        let known = self.starts.entry(program.as_bytes().to_vec());
        *known.or_insert_with(|| {
            let start = u32::try_from(self.insns.len()).expect("within MAX_SIZE");
            for mut insn in program {
                if matches!(insn.op(), Some(Op::JumpIfZero | Op::After)) {
                    insn.imm += start;
                }
                self.insns.push(insn);
            }
            start
        })
    }
}
