// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Generates the code for expressions.

use devfile_table::format::*;

use super::Lowering;
use super::scope::{Position, Scope, Usage};
use crate::ast::{Expr, Field};
use crate::c::types::Kind;
use crate::{Result, bail};

/// What the top bit of a value means, which decides between signed and unsigned comparison.
#[derive(Clone, Copy, PartialEq)]
pub enum TopBit {
    Clear,
    Sign,
    Magnitude,
}

/// A value that a `let` has named.
pub struct Local {
    name: String,
    register: u8,
    top_bit: TopBit,
    is_tainted: bool,
}

impl Lowering<'_> {
    /// Lowers a `let`. Its register stays allocated until the end of the block.
    pub(super) fn bind(&mut self, name: &str, value: &Expr) -> Result<()> {
        let register = self.asm.register()?;
        let (top_bit, is_tainted) = self.track_taint(|this| this.expr(value, register))?;
        self.locals.push(Local {
            name: name.to_owned(),
            register,
            top_bit,
            is_tainted,
        });
        Ok(())
    }

    pub(super) fn known_value(&self, expr: &Expr) -> Option<i128> {
        match expr {
            Expr::Literal(value) => Some(*value),
            Expr::Constant(constant) => Some(self.headers.constant(constant)),
            _ => None,
        }
    }

    /// Evaluates `expr` into register `to`.
    pub(super) fn expr(&mut self, expr: &Expr, to: u8) -> Result<TopBit> {
        match expr {
            Expr::Literal(value) => return self.literal(*value, to),
            Expr::Constant(constant) => return self.literal(self.headers.constant(constant), to),
            Expr::Field(field) => return self.named(field, to),
            Expr::Sum(pointer, term) => return self.sum(pointer, term.as_deref(), to),
            Expr::Binary(op, left, right) => return self.binary(*op, left, right, to),
            Expr::Ask(ioctl, given, wanted) => return self.ask(ioctl, given, wanted, to),
            Expr::Remainder(left, right) => {
                self.expr(left, to)?;
                let (divisor, whole) = (self.value(right)?, self.asm.register()?);
                self.asm.calculate(Op::Div, whole, to, divisor);
                self.asm.calculate(Op::Mul, whole, whole, divisor);
                self.asm.calculate(Op::Sub, to, to, whole);
                self.asm.release(divisor);
                return Ok(TopBit::Magnitude);
            }
            Expr::Null(field) => {
                let pointer = self.find_pointer(field, Self::find)?;
                self.check_unambiguous(&pointer, field)?;
                self.access(&pointer, Usage::Nullness, field)?;
                self.load(&pointer, false, to);
                self.not(to);
            }
            Expr::Negative(field) => {
                let descriptor = self.find_descriptor(field, Self::find)?;
                self.check_unambiguous(&descriptor, field)?;
                self.access(&descriptor, Usage::Sign, field)?;
                self.load(&descriptor, true, to);
                self.asm.calculate(Op::LessSigned, to, to, REG_ZERO);
            }
            Expr::Position(line) => match self.positions.last() {
                Some(&Position::Fixed(index)) => self.asm.set(to, index),
                Some(&Position::Cursor { register, stride }) => {
                    self.asm.set(to, stride);
                    self.asm.calculate(Op::Div, to, register, to);
                }
                None => bail!(
                    *line,
                    "there is no array here: use `position()` in the block of one"
                ),
            },
            Expr::Not(inner) => {
                self.expr(inner, to)?;
                self.not(to);
            }
            Expr::And(left, right) => {
                self.expr(left, to)?;
                let decided = self.asm.jump_if_zero(to);
                self.expr(right, to)?;
                self.asm.calculate(Op::Less, to, REG_ZERO, to);
                self.asm.patch_jump(decided);
            }
            Expr::Or(left, right) => {
                self.expr(left, to)?;
                self.not(to);
                let decided = self.asm.jump_if_zero(to);
                self.expr(right, to)?;
                self.not(to);
                self.asm.patch_jump(decided);
                self.not(to);
            }
        }
        Ok(TopBit::Clear)
    }

    fn not(&mut self, register: u8) {
        self.asm.calculate(Op::Equal, register, register, REG_ZERO);
    }

    fn literal(&mut self, value: i128, to: u8) -> Result<TopBit> {
        let half = |shift: u32| u32::try_from((value >> shift) & 0xffff_ffff).expect("masked");
        if half(32) == 0 {
            self.asm.set(to, half(0));
        } else {
            self.asm.set(to, half(32));
            self.asm.apply(Op::ShiftLeft, to, 32)?;
            self.asm.apply(Op::Or, to, half(0))?;
        }
        Ok(match i64::try_from(value) {
            Ok(0..) => TopBit::Clear,
            Ok(_) => TopBit::Sign,
            Err(_) => TopBit::Magnitude,
        })
    }

    fn named(&mut self, field: &Field, to: u8) -> Result<TopBit> {
        let name = field.to_string();
        if let Some(local) = self.locals.iter().rfind(|local| local.name == name) {
            self.asm.calculate(Op::Or, to, local.register, REG_ZERO);
            self.taint.reads += u32::from(local.is_tainted);
            return Ok(local.top_bit);
        }
        if !self.is_field(field) {
            if let Some(index) = self.file.variable(&name) {
                self.get_variable(index, to)?;
                return Ok(TopBit::Magnitude);
            }
            if self.size_name == Some(&name) {
                self.asm.calculate(Op::Or, to, REG_SIZE, REG_ZERO);
                return Ok(TopBit::Clear);
            }
            if self.value_name == Some(&name) {
                self.asm.calculate(Op::Or, to, REG_VALUE, REG_ZERO);
                return Ok(TopBit::Magnitude);
            }
        }
        self.number(&self.find(field)?, field, to)
    }

    pub(super) fn number(&mut self, place: &Scope, field: &Field, to: u8) -> Result<TopBit> {
        let signed = match place.ty.kind {
            Kind::Integer { signed } => signed,
            Kind::Pointer => bail!(
                field.line,
                "`{field}` is a pointer, whose value stays in the guest: test `null({field})`"
            ),
            _ => bail!(
                field.line,
                "`{field}` is not a plain integer: name a field that is"
            ),
        };
        self.check_unambiguous(place, field)?;
        self.access(place, Usage::Number, field)?;
        self.load(place, signed, to);
        Ok(match place.ty.size {
            _ if signed => TopBit::Sign,
            8 => TopBit::Magnitude,
            _ => TopBit::Clear,
        })
    }

    fn load(&mut self, place: &Scope, signed: bool, to: u8) {
        let width = u8::try_from(place.ty.size);
        let operands = Insn {
            a: to,
            d: width.expect("an integer has at most 8 bytes"),
            mode: if signed { MODE_SIGNED } else { 0 },
            ..self.field_operands(place)
        };
        self.asm.emit(Op::Load, operands);
    }

    fn binary(&mut self, op: Op, left: &Expr, right: &Expr, to: u8) -> Result<TopBit> {
        let left = self.expr(left, to)?;
        let other = self.asm.register()?;
        let operands = [left, self.expr(right, other)?];
        let any = |top_bit| operands.contains(&top_bit);

        let signed = op == Op::Less && any(TopBit::Sign);
        if signed && any(TopBit::Magnitude) {
            let line = self.name.line;
            bail!(
                line,
                "a signed value is compared with an unsigned 64-bit one: compare each with a constant"
            );
        }
        self.asm
            .calculate(if signed { Op::LessSigned } else { op }, to, to, other);
        self.asm.release(other);
        Ok(match op {
            Op::Equal | Op::Less => TopBit::Clear,
            Op::And | Op::Min if any(TopBit::Clear) => TopBit::Clear,
            _ => TopBit::Magnitude,
        })
    }

    fn sum(&mut self, field: &Field, term: Option<&Expr>, to: u8) -> Result<TopBit> {
        let pointer = self.find(field)?;
        let mut summable = self.buffers[pointer.buffer].summable.iter();
        let Some(&(_, buffer)) = summable.find(|(offset, _)| *offset == pointer.offset) else {
            bail!(
                field.line,
                "`sum` does not know what `{field}` points to: put its rule earlier in this block or one around it"
            );
        };
        let view = self.buffers[buffer].view;
        let ty = self.buffers[buffer].element.clone();

        self.taint.reads += u32::from(self.taint.length);
        self.asm.set(to, 0);
        let each = self.asm.begin_loop(view, 0)?;
        let value = self.asm.register()?;
        let element = Scope {
            buffer,
            cursor: each.cursor,
            offset: 0,
            ty: ty.clone(),
        };
        match term {
            Some(term) => {
                self.scopes.push(element);
                self.expr(term, value)?;
                self.scopes.pop();
            }
            None if ty.is_integer() => {
                self.number(&element, field, value)?;
            }
            None => bail!(
                field.line,
                "`{field}` does not point to integers: write `sum({field}, FIELD)`"
            ),
        }
        self.asm.calculate(Op::Add, to, to, value);
        self.asm.end_loop(each, ty.size);
        Ok(TopBit::Magnitude)
    }
}
