// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Lowers an `after` block, which runs over the results of a call that has succeeded.

use std::rc::Rc;

use devfile_table::DIR_OUT;
use devfile_table::format::*;

use super::Lowering;
use super::references::Missing;
use super::scope::{Access, Buffer, Scope, Usage};
use crate::ast::{Action, Expr, Field, Key, Statement};
use crate::c::types::{Kind, Type};
use crate::{Result, bail};

/// No key from a spec has this bit, so nothing is ever remembered under it.
const EMPTY_KEY: i128 = 1 << 63;

/// What the current `after` block does. The engine runs the block without the file's variables and
/// must still reach every `recall`, so a block cannot both recall and read a variable.
#[derive(Default)]
pub struct After {
    recalls: bool,
    pub reads_variable: bool,
}

impl Lowering<'_> {
    pub(super) fn results(&mut self, block: &[Statement]) -> Result<()> {
        self.after = Some(After::default());
        self.free_view = 0;
        if self.buffers.is_empty() {
            self.block(block)?;
        } else {
            self.visit(&[0], Insn::default(), block)?;
        }
        let after = self.after.take();
        if after.is_some_and(|after| after.recalls && after.reads_variable) {
            bail!(
                self.name.line,
                "only the guest has variables, but the engine runs `recall` and `clear` too: read none in this `after` block"
            );
        }
        Ok(())
    }

    pub(super) fn check_placement(&self, statement: &Statement) -> Result<()> {
        let too_late = "the call has run by now: move this out of the `after` block";
        let (line, problem) = match (statement, self.after.is_some()) {
            (Statement::Active(field) | Statement::Assign(field, _), _) => (
                field.line,
                "this converts a 32-bit caller's struct: move it to a `compat` line",
            ),
            (Statement::Action(_, Action::Set(..)), false) => return Ok(()),
            (Statement::Action(line, _), false) => {
                (*line, "this acts on results: move it to an `after` block")
            }
            (
                Statement::Follow(field, _)
                | Statement::Opaque(field)
                | Statement::Reference(field, _),
                true,
            ) => (
                field.line,
                "this describes the argument: move it out of the `after` block",
            ),
            (Statement::Action(line, Action::Adopt(_)), true) if !self.pins => (
                *line,
                "there is nothing to keep: add a `pinned` rule for the argument",
            ),
            (Statement::Escape(line, _), true) => (*line, too_late),
            (Statement::LookUp(look_up), true) => (look_up.ioctl.line, too_late),
            (Statement::Refuse(refusal), true) => (refusal.errno.line, too_late),
            _ => return Ok(()),
        };
        bail!(line, "{problem}")
    }

    /// Applies a block to the elements behind a pointer that the argument's rules follow.
    pub(super) fn each_result(&mut self, field: &Field, block: &[Statement]) -> Result<()> {
        let pointer = self.find_pointer(field, Self::find_in_current)?;
        let children = self.buffers[pointer.buffer].children.iter();
        let children = children.filter(|(offset, _)| *offset == pointer.offset);
        let children: Vec<usize> = children.map(|(_, child)| *child).collect();
        let element = |child: usize| &self.buffers[child].element;
        if children.is_empty() {
            bail!(
                field.line,
                "no rule follows `{field}`: add one before the `after` block"
            );
        }
        if children
            .iter()
            .any(|&child| !Rc::ptr_eq(element(child), element(children[0])))
        {
            bail!(
                field.line,
                "the rules give `{field}` several types, and `each` needs one: use the same in all"
            );
        }
        self.visit(&children, self.field_operands(&pointer), block)
    }

    /// Applies a block to a buffer of the results. Rules in different arms of an `if` may each have
    /// fetched that buffer, and `described` lists them all.
    fn visit(&mut self, described: &[usize], pointer: Insn, block: &[Statement]) -> Result<()> {
        let view = self.new_view(self.name.line)?;
        let all = || described.iter().map(|&buffer| &self.buffers[buffer]);
        let accesses = all().flat_map(|buffer| &buffer.accesses);
        let merged = Buffer {
            view,
            dir: all().fold(u32::MAX, |dir, buffer| dir & buffer.dir),
            element: self.buffers[described[0]].element.clone(),
            accesses: accesses.filter_map(Access::in_results).collect(),
            summable: Vec::new(),
            children: all().flat_map(|buffer| buffer.children.clone()).collect(),
            repeats: all().any(|buffer| buffer.repeats),
            always: all().any(|buffer| buffer.always),
        };
        self.buffers.push(merged);
        self.asm.emit(Op::Find, Insn { a: view, ..pointer });
        self.for_each_element(self.buffers.len() - 1, block)?;
        self.free_view = view;
        Ok(())
    }

    /// Lowers a `number` rule. In an `after` block the number is translated from the device's
    /// machine to the guest, and elsewhere the other way.
    pub(super) fn renumber(&mut self, field: &Field) -> Result<()> {
        let place = match self.after {
            Some(_) => self.find_result(field)?,
            None => self.find_in_current(field)?,
        };
        if place.ty.size != 4 || !place.ty.is_integer() {
            bail!(
                field.line,
                "`{field}` cannot hold a number: name a 32-bit integer"
            );
        }
        self.access(&place, Usage::Number, field)?;
        self.asm.emit(Op::Renumber, self.field_operands(&place));
        Ok(())
    }

    pub(super) fn action(&mut self, action: &Action) -> Result<()> {
        let mark = self.asm.mark();
        let pair = |a, d| Insn {
            a,
            d,
            ..Insn::default()
        };
        let (op, insn) = match action {
            Action::Recall(field, key) => (Op::Recall, self.recall(field, key.as_ref())?),
            Action::Timestamp(field, clock) => {
                (Op::Timestamp, self.timestamp(field, clock, time_format)?)
            }
            Action::Seconds(field, clock) => {
                (Op::Timestamp, self.timestamp(field, clock, seconds_format)?)
            }
            Action::Sync(len, key) => (
                Op::Sync,
                pair(self.key(key, Missing::Lowest)?, self.value(len)?),
            ),
            Action::Adopt(key) => (Op::Adopt, pair(self.key(key, Missing::Lowest)?, 0)),
            Action::Forget(first, last) => {
                let first = self.key(first, Missing::Lowest)?;
                (Op::Forget, pair(first, self.key(last, Missing::Highest)?))
            }
            Action::Set(index, value) => (Op::SetVariable, self.set_variable(*index, value, 0)?),
            Action::Remember(index, key) => {
                (Op::SetVariable, self.set_variable(*index, key, MODE_KEYED)?)
            }
            Action::Device(field) => (Op::Renumber, self.device(field)?),
        };
        self.asm.emit(op, insn);
        self.asm.release(mark);
        Ok(())
    }

    /// Evaluates `expr` into a new register.
    pub(super) fn value(&mut self, expr: &Expr) -> Result<u8> {
        let register = self.asm.register()?;
        self.expr(expr, register)?;
        Ok(register)
    }

    fn find_result(&self, field: &Field) -> Result<Scope> {
        let place = self.find_in_current(field)?;
        self.check_returned(&place, field)?;
        Ok(place)
    }

    pub(super) fn check_returned(&self, place: &Scope, field: &Field) -> Result<()> {
        if self.buffers[place.buffer].dir & DIR_OUT == 0 {
            bail!(
                field.line,
                "`{field}` is in an `in` buffer, which never comes back: make that `inout`"
            );
        }
        Ok(())
    }

    fn recall(&mut self, field: &Field, key: Option<&Key>) -> Result<Insn> {
        let place = self.find_result(field)?;
        let (Kind::Pointer | Kind::Integer { .. }, Ok(width @ (4 | 8))) =
            (&place.ty.kind, u8::try_from(place.ty.size))
        else {
            bail!(
                field.line,
                "`{field}` holds no address or descriptor: name a field of 32 or 64 bits"
            );
        };
        if self.buffers[place.buffer].always {
            bail!(
                field.line,
                "`{field}` comes back from a failed call too, when no `after` block runs: remove `always`"
            );
        }
        self.access(&place, Usage::Recalled, field)?;
        self.after.get_or_insert_default().recalls = true;
        let a = match key {
            Some(key) => self.key(key, Missing::Lowest)?,
            None => self.value(&Expr::Literal(EMPTY_KEY))?,
        };
        Ok(Insn {
            a,
            d: width,
            ..self.field_operands(&place)
        })
    }

    fn device(&mut self, field: &Field) -> Result<Insn> {
        let place = self.find_result(field)?;
        let has = |name, at| {
            let member = place.ty.member(name);
            member.is_some_and(|(offset, ty)| offset == at && ty.size == 4 && ty.is_integer())
        };
        if !has("major", 0) || !has("minor", 4) {
            bail!(
                field.line,
                "`{field}` is not a device number: name a struct of a 32-bit `major` and `minor`"
            );
        }
        self.access(&place, Usage::Number, field)?;
        Ok(Insn {
            mode: MODE_DEVICE,
            ..self.field_operands(&place)
        })
    }

    fn timestamp(
        &mut self,
        field: &Field,
        clock: &Expr,
        format: fn(&Type) -> Option<TimeFormat>,
    ) -> Result<Insn> {
        let place = self.find_result(field)?;
        let Some(format) = format(&place.ty) else {
            bail!(
                field.line,
                "`{field}` is not a time: name a timeval, a timespec or 64 bits of nanoseconds"
            );
        };
        Ok(Insn {
            a: self.value(clock)?,
            mode: format as u8,
            ..self.field_operands(&place)
        })
    }
}

fn seconds_format(ty: &Type) -> Option<TimeFormat> {
    match (&ty.kind, ty.size) {
        (Kind::Integer { .. }, 4) => Some(TimeFormat::Timeval32),
        (Kind::Integer { .. }, 8) => Some(TimeFormat::Timeval),
        _ => None,
    }
}

fn time_format(ty: &Type) -> Option<TimeFormat> {
    let has = |name, at| {
        ty.member(name)
            .is_some_and(|(offset, ty)| offset == at && ty.size == 8)
    };
    match ty.kind {
        Kind::Integer { .. } if ty.size == 8 => Some(TimeFormat::Nanoseconds),
        _ if has("tv_sec", 0) && has("tv_usec", 8) => Some(TimeFormat::Timeval),
        _ if has("tv_sec", 0) && has("tv_nsec", 8) => Some(TimeFormat::Timespec),
        _ => None,
    }
}
