// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Lowers the rules for descriptors and kept memory, and their keys.

use devfile_table::format::*;

use super::scope::{Scope, Usage};
use super::{EINVAL, Lowering};
use crate::ast::{Expr, Field, KEY_BITS, Key, Modifiers, Reference, Target};

use crate::{Result, bail};

/// The value for the trailing parts that a key leaves out.
#[derive(Clone, Copy)]
pub enum Missing {
    Lowest,
    Highest,
}

impl Lowering<'_> {
    /// Lowers a descriptor or kept-memory rule, and returns the field's offset.
    pub(super) fn reference(&mut self, field: &Field, reference: &Reference) -> Result<u32> {
        let mark = self.asm.mark();
        let place = match reference {
            Reference::Kept(..) => self.find_pointer(field, Self::find_in_current)?,
            _ => self.find_descriptor(field, Self::find_in_current)?,
        };
        if self.any_size && place.buffer == 0 {
            self.refuse_if_cut_off(&place)?;
        }
        let mut insn = self.field_operands(&place);
        let (op, usage) = match reference {
            Reference::DescriptorIn(key) => {
                if let Some(key) = key {
                    insn.a = self.key(key, Missing::Lowest)?;
                    insn.mode = MODE_KEYED;
                }
                (Op::DescriptorIn, Usage::DescriptorIn)
            }
            Reference::DescriptorOut(kind) => {
                self.check_returned(&place, field)?;
                insn.scale = (*kind).into();
                (Op::DescriptorOut, Usage::DescriptorOut)
            }
            Reference::Kept(target, key) => {
                self.check_kept(field, target)?;
                match key {
                    Some(key) => insn.a = self.key(key, Missing::Lowest)?,
                    None => self.pin(field)?,
                }
                insn.d = self.asm.register()?;
                self.length(target, insn.d)?;
                insn.mode = self.fetch(target, insn.d)?.mode;
                let op = if key.is_some() { Op::Keep } else { Op::Pin };
                (op, Usage::Pointer)
            }
        };
        self.access(&place, usage, field)?;
        self.asm.emit(op, insn);
        self.asm.release(mark);
        Ok(place.offset)
    }

    fn pin(&mut self, field: &Field) -> Result<()> {
        if self.file.host_only.is_none() {
            bail!(
                field.line,
                "a driver VM cannot be given the pages behind `{field}`: add a `host_only` line"
            );
        }
        self.pins = true;
        Ok(())
    }

    /// Refuses a call whose size cuts off this field. A driver pads a short struct with zeros, and
    /// would take those for the engine's descriptor 0.
    pub(super) fn refuse_if_cut_off(&mut self, place: &Scope) -> Result<()> {
        let short = self.asm.register()?;
        self.asm.set(short, place.offset + place.ty.size);
        self.asm.calculate(Op::Less, short, REG_SIZE, short);
        self.asm.refuse_if(short, EINVAL);
        self.asm.release(short);
        Ok(())
    }

    pub(super) fn find_descriptor(
        &self,
        field: &Field,
        find: fn(&Self, &Field) -> Result<Scope>,
    ) -> Result<Scope> {
        let place = find(self, field)?;
        if place.ty.size != 4 || !place.ty.is_integer() {
            bail!(
                field.line,
                "`{field}` cannot hold a descriptor: name a 32-bit integer"
            );
        }
        Ok(place)
    }

    /// Kept memory must be plain data, because no walk sees it and the caller can change it at any
    /// time.
    fn check_kept(&self, field: &Field, target: &Target) -> Result<()> {
        if !self.headers.ctype(&target.element).hazards().is_empty() {
            bail!(
                field.line,
                "the memory behind `{field}` holds pointers, and cannot be kept: refuse this case"
            );
        }
        if !target.block.is_empty() || target.modifiers != Modifiers::default() {
            bail!(
                field.line,
                "kept memory takes no rules or modifiers: remove them"
            );
        }
        Ok(())
    }

    /// Packs a key into a new register. A part that is too large is clamped to the largest value
    /// that fits.
    pub(super) fn key(&mut self, key: &Key, fill: Missing) -> Result<u8> {
        let (packed, part) = (self.asm.register()?, self.asm.register()?);
        self.asm.set(packed, 0);
        for (index, bits) in KEY_BITS.into_iter().enumerate() {
            let highest = u32::MAX >> (32 - bits);
            let missing = Expr::Literal(match fill {
                Missing::Lowest => 0,
                Missing::Highest => highest.into(),
            });
            self.expr(key.get(index).unwrap_or(&missing), part)?;
            self.asm.apply(Op::Min, part, highest)?;
            self.asm.apply(Op::ShiftLeft, packed, bits)?;
            self.asm.calculate(Op::Or, packed, packed, part);
        }
        self.asm.release(part);
        Ok(packed)
    }
}
