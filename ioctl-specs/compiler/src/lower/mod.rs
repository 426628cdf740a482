// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Checks one ioctl's rules against its C types, and generates its program.

mod after;
mod assembler;
pub mod compat;
mod expr;
mod references;
mod rules;
mod scope;
mod taint;
mod variables;

use devfile_table::format::*;
use devfile_table::{DIR_IN, DIR_OUT};

use crate::ast::{Argument, CText, Data, Field, File, Form, Ioctl, Refusals, Target};
use crate::c::headers::Headers;
use crate::{Result, bail};
use after::After;
use assembler::Assembler;
use expr::Local;
use scope::{Branches, Buffer, Position, Scope};
use taint::Taint;

const EINVAL: u32 = 22;

pub struct Program {
    /// Jump targets are relative to the start of this program.
    pub code: Vec<Insn>,
    pub flags: u16,
    pub fetches: Vec<Fetch>,
}

/// An instruction that fetches a buffer. The argument's comes first.
pub struct Fetch {
    pub site: u32,
    pub target: Target,
    /// The instruction fetches the argument again, and `target` describes this flexible array.
    pub flexible: Option<Field>,
}

struct Lowering<'a> {
    file: &'a File,
    headers: &'a Headers,
    /// The name of the ioctl or of the record's type, for error messages.
    name: &'a CText,
    /// The name for the size in the ioctl's number, such as `len` in `EVIOCGNAME(len)`.
    size_name: Option<&'a str>,
    /// The name by which rules read `REG_VALUE`: `arg`, `offset` or `on_host`.
    value_name: Option<&'a str>,
    /// The caller chooses the size of the argument.
    any_size: bool,
    is_command: bool,
    /// A `pinned` rule has been seen.
    pins: bool,
    /// Set within an `after` block.
    after: Option<After>,
    /// A `set` rule has been seen. Variables are saved only by a walk over the results, so the
    /// program then needs an `after` part, even an empty one.
    sets_variable: bool,
    /// Set within a program that converts an i386 program's buffer.
    compat: Option<compat::State<'a>>,
    fetches: Vec<Fetch>,
    taint: Taint,
    asm: Assembler,
    /// Every buffer that a rule has described so far.
    buffers: Vec<Buffer>,
    /// The structs whose fields the current rule can name, innermost last.
    scopes: Vec<Scope>,
    /// The arms of the `if`s around the current rule.
    branches: Branches,
    /// The arrays around the current rule, innermost last.
    positions: Vec<Position>,
    locals: Vec<Local>,
    free_view: u8,
}

/// `cmd` is the ioctl's first number.
pub fn lower(file: &File, headers: &Headers, ioctl: &Ioctl, cmd: u32) -> Result<Program> {
    let mut lowering = Lowering {
        size_name: ioctl.number.size_name.as_deref(),
        value_name: matches!(ioctl.argument, Argument::Value(_)).then_some("arg"),
        is_command: ioctl.form == Form::Command,
        ..Lowering::new(file, headers, &ioctl.number.name)
    };
    let mut flags = match &ioctl.argument {
        Argument::None => {
            lowering.check_no_argument(cmd)?;
            ENTRY_COMPAT
        }
        Argument::Refused(refusal) => {
            lowering.refuse(refusal)?;
            ENTRY_COMPAT
        }
        Argument::Value(block) => {
            lowering.block(block)?;
            ENTRY_COMPAT | ENTRY_VALUE
        }
        Argument::Pointer(target) => {
            lowering.argument(target, cmd)?;
            let same = !target.modifiers.no_compat
                && ioctl.compat.is_none()
                && lowering.buffers.len() == 1
                && headers.ctype(&target.element).is_same_on_i386();
            if same { ENTRY_COMPAT } else { 0 }
        }
    };
    lowering.check_tainted_refusals()?;
    if !ioctl.after.is_empty() || lowering.sets_variable {
        lowering.asm.begin_after();
        lowering.results(&ioctl.after)?;
    }
    if lowering.is_command {
        flags |= ENTRY_COMMAND;
    }
    Ok(Program {
        code: lowering.asm.finish(),
        flags,
        fetches: lowering.fetches,
    })
}

/// The program for each record that is read.
pub fn lower_record(file: &File, headers: &Headers, data: &Data) -> Result<Vec<Insn>> {
    let mut lowering = Lowering::new(file, headers, &data.element);
    lowering.new_buffer(&Target::single(DIR_OUT, data.element.clone(), Vec::new()))?;
    lowering.results(&data.after)?;
    Ok(lowering.asm.finish())
}

pub fn lower_mmap(file: &File, headers: &Headers, mmap: &Refusals) -> Result<Vec<Insn>> {
    let mut lowering = Lowering {
        value_name: Some("offset"),
        ..Lowering::new(file, headers, &mmap.name)
    };
    lowering.block(&mmap.block)?;
    Ok(lowering.asm.finish())
}

pub fn lower_write(file: &File, headers: &Headers, write: &Refusals) -> Result<Vec<Insn>> {
    let Some(data) = &file.data else {
        bail!(
            write.name.line,
            "`write` rules judge records: add a `data` line with their type"
        );
    };
    let record = Target::single(DIR_IN, data.element.clone(), write.block.clone());
    let mut lowering = Lowering {
        value_name: Some("on_host"),
        ..Lowering::new(file, headers, &write.name)
    };
    lowering.argument(&record, 0)?;
    Ok(lowering.asm.finish())
}

impl<'a> Lowering<'a> {
    fn new(file: &'a File, headers: &'a Headers, name: &'a CText) -> Self {
        Lowering {
            file,
            headers,
            name,
            size_name: None,
            value_name: None,
            any_size: false,
            is_command: false,
            pins: false,
            after: None,
            sets_variable: false,
            compat: None,
            fetches: Vec::new(),
            taint: Taint::default(),
            asm: Assembler::new(name.line),
            buffers: Vec::new(),
            scopes: Vec::new(),
            branches: Branches::default(),
            positions: Vec::new(),
            locals: Vec::new(),
            free_view: 0,
        }
    }

    fn check_no_argument(&self, cmd: u32) -> Result<()> {
        let CText { text: name, line } = self.name;
        if cmd >> IOC_DIR_SHIFT != 0 {
            bail!(
                *line,
                "the number of {name} says that it has an argument: describe it, or write `value`"
            );
        }
        Ok(())
    }

    fn argument(&mut self, target: &Target, cmd: u32) -> Result<()> {
        let line = target.element.line;
        let any_size = target.modifiers.any_size;
        self.any_size = any_size;
        if any_size && target.count.is_some() {
            bail!(
                line,
                "`any_size` is for one struct: for an array, name the size as in `NAME(len)`"
            );
        }
        if !target.modifiers.misdeclared {
            self.compare_with_number(target, cmd)?;
        }

        let len = self.asm.register()?;
        if any_size {
            self.asm.calculate(Op::Or, len, REG_SIZE, REG_ZERO);
        } else {
            self.length(target, len)?;
            if self.is_command {
                self.refuse_other_size(len)?;
            }
        }
        let fetch = self.fetch(target, len)?;
        self.note_fetch(target, None);
        self.asm.emit(Op::Argument, fetch);
        self.asm.release(len);

        let buffer = self.new_buffer(target)?;
        let is_read = self.is_command || (cmd >> IOC_DIR_SHIFT) & target.dir & DIR_IN != 0;
        if any_size && is_read {
            self.refuse_unknown_tail(self.buffers[buffer].element.size)?;
        }
        self.elements(buffer, target)
    }

    /// Records that the next instruction fetches a buffer.
    fn note_fetch(&mut self, target: &Target, flexible: Option<&Field>) {
        self.fetches.push(Fetch {
            site: self.asm.here(),
            target: target.clone(),
            flexible: flexible.cloned(),
        });
    }

    /// Refuses a command whose length differs from its type's. A driver may read past the end of a
    /// short command, and may take the tail of a long one for driver-specific data.
    fn refuse_other_size(&mut self, len: u8) -> Result<()> {
        let differs = self.asm.register()?;
        self.asm.calculate(Op::Equal, differs, len, REG_SIZE);
        self.asm.calculate(Op::Equal, differs, differs, REG_ZERO);
        self.asm.refuse_if(differs, EINVAL);
        self.asm.release(differs);
        Ok(())
    }

    /// Checks the argument against the size and direction in the ioctl's number. Headers can be
    /// wrong, hence `misdeclared`, but a disagreement is usually a mistake in the spec.
    fn compare_with_number(&self, target: &Target, cmd: u32) -> Result<()> {
        let (name, line) = (&self.name.text, target.element.line);
        let dir = cmd >> IOC_DIR_SHIFT;
        if dir & !target.dir != 0 {
            let said = direction_name(dir);
            bail!(
                line,
                "the number of {name} says `{said}`: correct the direction, or add `misdeclared`"
            );
        }

        let element = self.headers.ctype(&target.element).size;
        let count = target
            .count
            .as_ref()
            .map_or(Some(1), |count| self.known_value(count));
        let said = ioc_size(cmd);
        if let Some(size) = count.map(|count| count * i128::from(element))
            && dir != 0
            && size != said.into()
        {
            bail!(
                line,
                "the number of {name} says {said} bytes, not {size}: correct the type, or add `misdeclared`"
            );
        }
        Ok(())
    }

    /// Refuses a call that has non-zero bytes past the `known` size of its struct. A newer driver
    /// might take those bytes for pointers.
    fn refuse_unknown_tail(&mut self, known: u32) -> Result<()> {
        const E2BIG: u32 = 7;
        let each_byte = self.asm.begin_loop(0, known)?;
        let byte = self.asm.register()?;
        let operands = Insn {
            a: byte,
            c: each_byte.cursor,
            d: 1,
            ..Insn::default()
        };
        self.asm.emit(Op::Load, operands);
        self.asm.refuse_if(byte, E2BIG);
        self.asm.end_loop(each_byte, 1);
        Ok(())
    }
}
