// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `devfile-spec dump`: prints a table's entries and disassembles its code.

use std::io::{self, Write};

use devfile_spec::Spec;
use devfile_table::format::*;
use devfile_table::{
    ANONYMOUS, ASYNC_OWNER, COMMANDS, COMPAT_DATA, MMAP, READ, SAME_THREAD, STREAM, WRITE,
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
    Ok(())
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
        Some(op) => format!("r{a} = {op:?}(r{b}, r{c})"),
    }
}
