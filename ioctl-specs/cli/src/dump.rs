// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `devfile-spec dump`: prints a table's entries and disassembles its code.

use std::io::{self, Write};

use devfile_spec::Spec;
use devfile_table::format::*;
use devfile_table::{
    ANONYMOUS, ASYNC_OWNER, COMMANDS, COMPAT_DATA, Compat, MMAP, READ, SAME_THREAD, STREAM, WRITE,
};

const FLAGS: [(u32, &str); 9] = [
    (READ, "read"),
    (WRITE, "write"),
    (MMAP, "mmap"),
    (STREAM, "stream"),
    (COMPAT_DATA, "compat_data"),
    (ASYNC_OWNER, "async_owner"),
    (SAME_THREAD, "same_thread"),
    (COMMANDS, "commands"),
    (ANONYMOUS, "anonymous"),
];

pub fn dump(spec: &Spec, out: &mut impl Write) -> io::Result<()> {
    let table = spec.table();
    writeln!(
        out,
        "spec {} ({} bytes)",
        table.name(),
        table.as_bytes().len()
    )?;
    if !table.shim().is_empty() {
        writeln!(out, "shim {}", table.shim())?;
    }
    let flags = FLAGS.map(|(flag, name)| (table.flags() & flag != 0, name));
    writeln!(out, "flags{}", words(&flags))?;
    if let Some(reason) = spec.host_only() {
        writeln!(out, "host_only {reason:?}")?;
    }
    for path in spec.attributes() {
        writeln!(out, "attribute {path}")?;
    }
    for path in spec.settings() {
        writeln!(out, "setting {path}")?;
    }
    for pattern in spec.related() {
        writeln!(out, "related {pattern}")?;
    }
    for (index, name) in table.kinds().enumerate() {
        writeln!(out, "kind {index} {name}")?;
    }
    if let Some(start) = table.cache_start() {
        writeln!(out, "cache type at {start}")?;
    }
    if table.record_size() != 0 {
        writeln!(
            out,
            "record of {} bytes at {}",
            table.record_size(),
            table.record_start()
        )?;
    }
    writeln!(out)?;

    for (entry, name) in table.entries().iter().zip(spec.ioctl_names()) {
        let numbers = match entry.first == entry.last {
            true => format!("{:#010x}", entry.first),
            false => format!("{:#010x}..{:#010x}", entry.first, entry.last),
        };
        let traits = words(&[
            (entry.is_command(), "command"),
            (entry.mask != u32::MAX && !entry.is_command(), "any_size"),
            (entry.flags & ENTRY_VALUE != 0, "value"),
            (entry.flags & ENTRY_COMPAT != 0, "compat"),
            (table.is_sync_point(entry.first.get()), "sync_point"),
        ]);
        writeln!(out, "{name:28} {numbers:22} at {}{traits}", entry.start)?;
    }
    writeln!(out)?;
    for (index, insn) in table.code().iter().enumerate() {
        writeln!(out, "{index:5}  {}", describe(insn))?;
    }
    dump_compat(spec, out)
}

fn dump_compat(spec: &Spec, out: &mut impl Write) -> io::Result<()> {
    let (table, compat) = (spec.table(), spec.table().compat());
    writeln!(out)?;
    for why in spec.not_for_i386() {
        writeln!(out, "not for i386: {why}")?;
    }
    for entry in compat.entries.iter().filter(|it| it.i386.flags != 0) {
        let mut named = table.entries().iter().zip(spec.ioctl_names());
        let found = named.find(|(native, _)| native.first == entry.number);
        let name = found.map_or("", |(_, name)| name);
        let Entry { first, start, .. } = entry.i386;
        let size = format!("size at {start}");
        let size = words(&[(start != 0, &size)]);
        writeln!(out, "i386 {name:28} {first:#010x}{size}")?;
        for layout in compat.layouts_of(entry) {
            let site = layout.site;
            writeln!(out, "    +{site}: {}", describe_layout(compat, layout))?;
        }
    }
    if let Some(layout) = compat.record_layout() {
        writeln!(out, "i386 record: {}", describe_layout(compat, layout))?;
    }
    for (index, insn) in compat.code.iter().enumerate().skip(1) {
        writeln!(out, "{index:5}  {}", describe(insn))?;
    }
    Ok(())
}

/// Shows each move as `NARROW:WIDTH>WIDE:WIDTH`, with `s` if it extends the sign.
fn describe_layout(compat: &Compat, layout: &Layout) -> String {
    let describe_move = |it: &Move| {
        let sign = if it.flags & MOVE_SIGNED != 0 { "s" } else { "" };
        let count = format!("x{}", it.count);
        let condition = format!("if {:#x}={:#x}", it.mask, it.value);
        let more = words(&[(it.count != 1, &count), (it.mask != 0, &condition)]);
        let (from, to) = (it.narrow_width, it.wide_width);
        format!(", {}:{from}>{}:{to}{sign}{more}", it.narrow, it.wide)
    };
    let moves: String = compat.moves_of(layout).iter().map(describe_move).collect();
    let before = format!("before at {}", layout.before);
    let after = format!("after at {}", layout.after);
    let programs = words(&[(layout.before != 0, &before), (layout.after != 0, &after)]);
    let (from, to) = (layout.narrow_size, layout.wide_size);
    format!("{from} to {to} bytes{programs}{moves}")
}

/// Joins the words whose flag is true, each after a space.
fn words(words: &[(bool, &str)]) -> String {
    words
        .iter()
        .filter(|(applies, _)| *applies)
        .flat_map(|(_, word)| [" ", word])
        .collect()
}

fn describe(insn: &Insn) -> String {
    let Insn {
        op,
        a,
        b,
        c,
        d,
        mode,
        scale,
        imm,
    } = *insn;
    let target = || {
        let dir = direction_name((mode & MODE_DIR).into());
        let per_result = format!("{scale} per result");
        let rules = words(&[
            (mode & MODE_ALWAYS != 0, "always"),
            (scale != 0, &per_result),
        ]);
        format!("{dir} r{d} bytes{rules}")
    };
    let field = format!("v{b}[r{c} + {imm}]");
    match insn.op() {
        None => format!("unknown opcode {op}"),
        Some(Op::End) => "end".to_owned(),
        Some(Op::Refuse) => format!(
            "refuse: {}",
            io::Error::from_raw_os_error(imm.get().cast_signed())
        ),
        Some(Op::JumpIfZero) => format!("if r{b} == 0 goto {imm}"),
        Some(Op::Const) => format!("r{a} = {imm}"),
        Some(Op::Load) => {
            let sign = if mode & MODE_SIGNED != 0 { 's' } else { 'u' };
            format!("r{a} = {sign}{} {field}", 8 * d)
        }
        Some(Op::Length) => format!("r{a} = length v{b}"),
        Some(Op::Argument) => format!("v0 = argument, {}", target()),
        Some(Op::Extend) => format!("v0 = argument again, {}", target()),
        Some(Op::DescriptorValue) => "argument: fd in".to_owned(),
        Some(Op::Follow) => format!("v{a} = follow {field}, {}", target()),
        Some(Op::DescriptorIn) if mode & MODE_KEYED != 0 => format!("{field}: fd in as r{a}"),
        Some(Op::DescriptorIn) => format!("{field}: fd in"),
        Some(Op::DescriptorOut) => format!("{field}: fd out, kind {scale}"),
        Some(Op::Keep) => format!("{field}: {} kept as r{a}", target()),
        Some(Op::Pin) => format!("{field}: {} pinned", target()),
        Some(Op::Adopt) => format!("keep as r{a}"),
        Some(Op::After) => format!("results at {imm}"),
        Some(Op::Find) if a == 0 => "v0 = find argument".to_owned(),
        Some(Op::Find) => format!("v{a} = find {field}"),
        Some(Op::Recall) => format!("u{} {field}: recall r{a}", 8 * d),
        Some(Op::Timestamp) => format!("{field}: time on clock r{a}, format {mode}"),
        Some(Op::Renumber) if mode & MODE_DEVICE != 0 => format!("{field}: device"),
        Some(Op::Renumber) => format!("{field}: number"),
        Some(Op::Escape) => format!("escape {imm}"),
        Some(Op::Sync) => format!("sync r{d} bytes of r{a}"),
        Some(Op::Forget) => format!("forget r{a}..r{d}"),
        Some(Op::GetVariable) if mode & MODE_KEYED != 0 => {
            format!("r{a} = variable {imm}, look_up r{b} with r{c}")
        }
        Some(Op::SetVariable) if mode & MODE_KEYED != 0 => {
            format!("remember variable {imm} = r{a}")
        }
        Some(Op::GetVariable) => format!("r{a} = variable {imm}"),
        Some(Op::SetVariable) => format!("variable {imm} = r{a}"),
        Some(Op::Choose) => format!("active |= {scale:#x}"),
        Some(Op::Store) => format!("u{} {field} = r{a}", 8 * d),
        Some(Op::Ask) => format!("v1 = ask {imm:#x} with {scale} bytes"),
        Some(op) => format!("r{a} = {op:?}(r{b}, r{c})"),
    }
}
