// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Lowers the programs that help to convert an i386 program's call. They run in the guest alone,
//! over one element in its 64-bit form.

use devfile_table::format::*;
use devfile_table::{DIR_IN, DIR_OUT};

use super::Lowering;
use super::after::After;
use super::expr::TopBit;
use super::scope::Scope;
use crate::ast::{Action, Argument, CText, Expr, Field, File, Ioctl, Statement, Target};
use crate::c::headers::Headers;
use crate::compat::Unions;
use crate::{Result, bail};

/// What a conversion's program is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// It lowers the size in the ioctl's number.
    Size,
    /// It finds the active union members, by the conditions of the ioctl's own rules.
    Derived,
    Before,
    After,
}

pub struct State<'a> {
    purpose: Purpose,
    unions: &'a mut Unions,
    /// A field has been assigned, which widening the element anew would undo.
    has_stored: bool,
}

/// Lowers `blocks` one after the other, as one program for an element of `target`.
pub fn lower_conversion<'a>(
    file: &'a File,
    headers: &'a Headers,
    ioctl: &'a Ioctl,
    target: &Target,
    unions: &'a mut Unions,
    blocks: &[(Purpose, &[Statement])],
) -> Result<Vec<Insn>> {
    let mut lowering = Lowering::new(file, headers, &ioctl.number.name);
    lowering.compat = Some(State {
        purpose: Purpose::Derived,
        unions,
        has_stored: false,
    });
    let element = Scope {
        buffer: lowering.new_buffer(target)?,
        cursor: REG_ZERO,
        offset: 0,
        ty: headers.ctype(&target.element),
    };
    for &(purpose, block) in blocks {
        if let Some(state) = &mut lowering.compat {
            state.purpose = purpose;
        }
        lowering.after = (purpose == Purpose::After).then(After::default);
        if purpose == Purpose::Size {
            lowering.size_name = ioctl.number.size_name.as_deref();
            lowering.value_name = Some("cmd");
            lowering.block(block)?;
        } else {
            lowering.within(element.clone(), block)?;
        }
    }
    Ok(lowering.asm.finish())
}

impl Lowering<'_> {
    fn purpose(&self) -> Option<Purpose> {
        self.compat.as_ref().map(|state| state.purpose)
    }

    pub(super) fn check_compat_placement(&self, statement: &Statement) -> Result<()> {
        let is_after = self.purpose() == Some(Purpose::After);
        match statement {
            Statement::If(..)
            | Statement::Let(..)
            | Statement::Each(..)
            | Statement::Active(_)
            | Statement::Assign(..) => Ok(()),
            Statement::Refuse(_) if !is_after => Ok(()),
            Statement::Action(_, Action::Set(..)) if is_after => Ok(()),
            _ => bail!(
                self.name.line,
                "the `compat` line of {} has a rule that it cannot take: use `if`, `let`, `each`, \
                 `active` and `=`, with `refuse` before the call and `set` after it",
                self.name.text
            ),
        }
    }

    /// Rejects a derived condition on a field whose place is known only once its union's member has
    /// been chosen.
    pub(super) fn check_unambiguous(&self, place: &Scope, field: &Field) -> Result<()> {
        if let Some(state) = &self.compat
            && state.purpose == Purpose::Derived
            && state.unions.is_ambiguous(place.offset, &place.ty)
        {
            bail!(
                field.line,
                "a condition reads `{field}`, which lies in the union that it decides about"
            );
        }
        Ok(())
    }

    pub(super) fn activate(&mut self, field: &Field) -> Result<()> {
        let place = self.find_in_current(field)?;
        let Some(state) = self.compat.as_mut().filter(|state| !state.has_stored) else {
            bail!(
                field.line,
                "`{field}: active` would undo an assignment: put it first"
            );
        };
        let Some(bits) = state.unions.choose(place.offset, &place.ty) else {
            bail!(field.line, "over 16 union members can be active");
        };
        let insn = Insn {
            scale: bits.into(),
            ..Insn::default()
        };
        self.asm.emit(Op::Choose, insn);
        Ok(())
    }

    pub(super) fn assign(&mut self, field: &Field, value: &Expr) -> Result<()> {
        let value = self.value(value)?;
        if self.size_name == Some(&field.to_string()) {
            self.asm.calculate(Op::Or, REG_SIZE, value, REG_ZERO);
        } else {
            let place = self.find_in_current(field)?;
            let (true, Ok(width)) = (place.ty.is_integer(), u8::try_from(place.ty.size)) else {
                bail!(
                    field.line,
                    "`{field}` is not a plain integer: name a field that is"
                );
            };
            let insn = Insn {
                a: value,
                d: width,
                ..self.field_operands(&place)
            };
            self.asm.emit(Op::Store, insn);
            if let Some(state) = &mut self.compat {
                state.has_stored |= state.purpose == Purpose::Before;
            }
        }
        self.asm.release(value);
        Ok(())
    }

    /// Finds the number and the target of an ioctl that `ask` can make: one plain struct that goes
    /// both ways, as its number says.
    fn plain_ioctl(&self, CText { text, line }: &CText) -> Result<(u32, Target)> {
        let plain = |ioctl: &Ioctl| {
            let Argument::Pointer(target) = &ioctl.argument else {
                return None;
            };
            let cmd = u32::try_from(self.headers.constant(&ioctl.number.first)).ok()?;
            let is_plain = cmd >> IOC_DIR_SHIFT == DIR_IN | DIR_OUT
                && ioc_size(cmd) == self.headers.ctype(&target.element).size
                && target.count.is_none()
                && target.block.is_empty();
            is_plain.then(|| (cmd, target.clone()))
        };
        let mut ioctls = self.file.ioctls.iter();
        match ioctls
            .find(|it| it.number.name.text == *text)
            .and_then(plain)
        {
            Some(found) => Ok(found),
            None => bail!(
                *line,
                "`ask` cannot make {text}: name an `inout` ioctl of this spec that has no rules"
            ),
        }
    }

    pub(super) fn ask(
        &mut self,
        ioctl: &CText,
        given: &Field,
        wanted: &Field,
        to: u8,
    ) -> Result<TopBit> {
        if self.purpose() != Some(Purpose::Before) {
            bail!(
                ioctl.line,
                "`ask` prepares a 32-bit caller's struct: use it in the first block of a `compat` line"
            );
        }
        let (cmd, target) = self.plain_ioctl(ioctl)?;
        let own = self.find_in_current(given)?;
        let buffer = self.new_buffer(&target)?;
        self.scopes.push(Scope {
            buffer,
            cursor: REG_ZERO,
            offset: 0,
            ty: self.headers.ctype(&target.element),
        });
        let (other, answer) = (self.find_in_current(given)?, self.find_in_current(wanted)?);
        self.scopes.pop();
        self.free_view -= 1;
        let (0, 0, true, Ok(len)) = (
            own.offset,
            other.offset,
            own.ty.size == other.ty.size,
            u16::try_from(own.ty.size),
        ) else {
            bail!(
                given.line,
                "`{given}` is not the first field of both structs: name one that is"
            );
        };
        let insn = Insn {
            scale: len.into(),
            imm: cmd.into(),
            ..Insn::default()
        };
        self.asm.emit(Op::Ask, insn);
        self.number(&answer, wanted, to)
    }
}
