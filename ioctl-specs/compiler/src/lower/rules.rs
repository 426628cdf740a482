// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Lowers statements, and checks that every pointer has a rule on every path.

use std::ops::RangeInclusive;

use devfile_table::format::*;
use devfile_table::{DIR_IN, DIR_OUT};

use super::Lowering;
use super::scope::{Buffer, Position, Scope, Usage};
use crate::ast::{CText, Expr, Field, Modifiers, Reference, Refusal, Statement, Target};
use crate::c::types::Kind;
use crate::{Result, bail};

/// Which offsets of an element have a rule.
pub struct Covered(Vec<RangeInclusive<u32>>);

impl Covered {
    fn nothing() -> Covered {
        Covered(Vec::new())
    }

    fn only(offsets: RangeInclusive<u32>) -> Covered {
        Covered(vec![offsets])
    }

    fn contains(&self, offset: u32) -> bool {
        self.0.iter().any(|range| range.contains(&offset))
    }

    fn intersection(&self, other: &Covered) -> Covered {
        let pairs = self
            .0
            .iter()
            .flat_map(|a| other.0.iter().map(move |b| (a, b)));
        let common = pairs.map(|(a, b)| *a.start().max(b.start())..=*a.end().min(b.end()));
        Covered(common.filter(|range| !range.is_empty()).collect())
    }
}

impl Lowering<'_> {
    pub(super) fn block(&mut self, block: &[Statement]) -> Result<Covered> {
        let buffer = self.scopes.last().map(|scope| scope.buffer);
        let summable = buffer.map_or(0, |buffer| self.buffers[buffer].summable.len());
        let (free_view, free_register, locals) =
            (self.free_view, self.asm.mark(), self.locals.len());

        let mut covered = Covered::nothing();
        for statement in block {
            covered.0.extend(self.statement(statement)?.0);
        }

        self.free_view = free_view;
        self.asm.release(free_register);
        self.locals.truncate(locals);
        if let Some(buffer) = buffer {
            self.buffers[buffer].summable.truncate(summable);
        }
        Ok(covered)
    }

    fn statement(&mut self, statement: &Statement) -> Result<Covered> {
        match self.compat {
            Some(_) => self.check_compat_placement(statement)?,
            None => self.check_placement(statement)?,
        }
        match statement {
            Statement::Active(field) => self.activate(field).map(|()| Covered::nothing()),
            Statement::Assign(field, value) => {
                self.assign(field, value).map(|()| Covered::nothing())
            }
            Statement::Renumber(field) => self.renumber(field).map(|()| Covered::nothing()),
            Statement::Escape(_, escape) => {
                self.asm.immediate(Op::Escape, 0, 0, *escape as u32);
                Ok(Covered::nothing())
            }
            Statement::LookUp(look_up) => self.look_up(look_up).map(|()| Covered::nothing()),
            Statement::Let(name, value) => self.bind(name, value).map(|()| Covered::nothing()),
            Statement::Action(_, action) => self.action(action).map(|()| Covered::nothing()),
            Statement::Reference(field, Reference::DescriptorIn(None))
                if self.value_name == Some(&field.to_string()) =>
            {
                self.asm.emit(Op::DescriptorValue, Insn::default());
                Ok(Covered::nothing())
            }
            Statement::Reference(field, reference) => {
                let offset = self.reference(field, reference)?;
                Ok(Covered::only(offset..=offset))
            }
            Statement::Follow(field, target) => self.follow(field, target),
            Statement::Each(field, block) => self.each(field, block),
            Statement::If(condition, then, otherwise) => {
                self.conditional(condition, then, otherwise)
            }
            Statement::Opaque(field) => {
                let Scope { offset, ty, .. } = self.find_in_current(field)?;
                self.taint.opaque.get_or_insert_with(|| field.clone());
                Ok(Covered::only(offset..=offset + ty.size.saturating_sub(1)))
            }
            Statement::Refuse(refusal) => {
                self.refuse(refusal)?;
                Ok(Covered::only(0..=u32::MAX))
            }
        }
    }

    pub(super) fn refuse(&mut self, Refusal { errno }: &Refusal) -> Result<()> {
        match u32::try_from(self.headers.constant(errno)) {
            Ok(value @ 1..=MAX_ERRNO) => self.asm.refuse(value),
            _ => bail!(
                errno.line,
                "{} is not an errno: use one such as EINVAL",
                errno.text
            ),
        }
        Ok(())
    }

    fn conditional(
        &mut self,
        condition: &Expr,
        then: &[Statement],
        otherwise: &[Statement],
    ) -> Result<Covered> {
        let holds = self.asm.register()?;
        if self.track_taint(|this| this.expr(condition, holds))?.1 {
            self.check_tainted_arms([then, otherwise])?;
        }
        let place = self.asm.here();
        let mut pending = self.asm.jump_if_zero(holds);
        self.asm.release(holds);

        let if_true = self.arm(place, true, then)?;
        if !otherwise.is_empty() {
            let past_otherwise = self.asm.jump();
            self.asm.patch_jump(pending);
            pending = past_otherwise;
        }
        let if_false = self.arm(place, false, otherwise)?;
        self.asm.patch_jump(pending);
        Ok(if_true.intersection(&if_false))
    }

    fn arm(&mut self, place: u32, arm: bool, block: &[Statement]) -> Result<Covered> {
        self.branches.0.push((place, arm));
        let covered = self.block(block);
        self.branches.0.pop();
        covered
    }

    pub(super) fn within(&mut self, scope: Scope, block: &[Statement]) -> Result<Covered> {
        self.scopes.push(scope);
        let covered = self.block(block);
        self.scopes.pop();
        covered
    }

    /// Lowers `each`. The loop over a fixed array is unrolled, so that the checks see each element
    /// at its own offset.
    fn each(&mut self, field: &Field, block: &[Statement]) -> Result<Covered> {
        let array = self.find_in_current(field)?;
        if self.after.is_some() && !matches!(array.ty.kind, Kind::Array { .. }) {
            return self.each_result(field, block).map(|()| Covered::nothing());
        }
        let Kind::Array {
            element,
            count: count @ 1..,
        } = &array.ty.kind
        else {
            bail!(
                field.line,
                "`{field}` is not an array of fixed size: drop the `each`"
            );
        };
        let mut covered = Covered::nothing();
        for index in 0..*count {
            let scope = array.part(index * element.size, element.clone());
            self.positions.push(Position::Fixed(index));
            covered.0.extend(self.within(scope, block)?.0);
            self.positions.pop();
        }
        Ok(covered)
    }

    fn follow(&mut self, field: &Field, target: &Target) -> Result<Covered> {
        let modifiers = target.modifiers;
        if modifiers.any_size || modifiers.misdeclared || modifiers.no_compat {
            bail!(
                field.line,
                "`any_size`, `misdeclared` and `no_compat` describe an ioctl: move it there"
            );
        }
        let place = self.find_in_current(field)?;
        if matches!(place.ty.kind, Kind::Array { count: 0, .. }) {
            self.extend(field, &place, target)?;
            return Ok(Covered::only(place.offset..=place.offset));
        }
        let pointer = self.find_pointer(field, Self::find_in_current)?;
        self.access(&pointer, Usage::Pointer, field)?;
        // A driver may read past the end of a short command, so the pointer must lie within it.
        if self.is_command && self.any_size && pointer.buffer == 0 {
            self.refuse_if_cut_off(&pointer)?;
        }

        let len = self.asm.register()?;
        self.length(target, len)?;
        let fetch = self.fetch(target, len)?;
        let child = self.new_buffer(target)?;
        let (a, b) = (self.buffers[child].view, self.buffers[pointer.buffer].view);
        self.note_fetch(target, None);
        self.asm.emit(
            Op::Follow,
            Insn {
                a,
                b,
                c: pointer.cursor,
                imm: pointer.offset.into(),
                ..fetch
            },
        );
        self.asm.release(len);
        let link = (pointer.offset, child);
        self.buffers[pointer.buffer].children.push(link);
        self.elements(child, target)?;

        if self.file.summed.contains(&field.path) {
            self.buffers[pointer.buffer].summable.push(link);
        } else {
            self.free_view = a;
        }
        Ok(Covered::only(pointer.offset..=pointer.offset))
    }

    /// Fetches the argument a second time, with its flexible array. The driver gets only the second
    /// copy, in which nothing is replaced, so the argument must be plain data.
    fn extend(&mut self, field: &Field, array: &Scope, target: &Target) -> Result<()> {
        let argument = &self.buffers[0];
        let is_plain = argument.element.hazards().len() == 1
            && self.headers.ctype(&target.element).hazards().is_empty()
            && target.block.is_empty()
            && target.modifiers == Modifiers::default();
        if array.buffer != 0 || argument.repeats || self.is_command || !is_plain {
            bail!(
                field.line,
                "a flexible array can only be plain data at the end of the argument: refuse the calls that use `{field}`"
            );
        }
        if argument.dir & DIR_IN == 0 || argument.dir != target.dir {
            bail!(
                field.line,
                "`{field}` travels with its struct: make both `in`, or both `inout`"
            );
        }
        let len = self.asm.register()?;
        self.length(target, len)?;
        self.asm.apply(Op::Add, len, array.offset)?;
        let fetch = self.fetch(target, len)?;
        self.note_fetch(target, Some(field));
        self.asm.emit(Op::Extend, fetch);
        self.asm.release(len);
        Ok(())
    }

    pub(super) fn find_pointer(
        &self,
        field: &Field,
        find: fn(&Self, &Field) -> Result<Scope>,
    ) -> Result<Scope> {
        let place = find(self, field)?;
        if place.ty.size != 8 || !matches!(place.ty.kind, Kind::Pointer | Kind::Integer { .. }) {
            bail!(
                field.line,
                "`{field}` cannot hold an address: name a pointer or a 64-bit integer"
            );
        }
        Ok(place)
    }

    pub(super) fn length(&mut self, target: &Target, len: u8) -> Result<()> {
        let size = self.headers.ctype(&target.element).size;
        let Some(count) = &target.count else {
            self.asm.set(len, size);
            return Ok(());
        };
        self.taint.length |= self.track_taint(|this| this.expr(count, len))?.1;
        if size != 1 {
            self.asm.apply(Op::Mul, len, size)?;
        }
        Ok(())
    }

    /// The operands that `Argument` and `Follow` share.
    pub(super) fn fetch(&self, target: &Target, len: u8) -> Result<Insn> {
        let (line, always) = (target.element.line, target.modifiers.always);
        if always && target.dir != DIR_IN | DIR_OUT {
            bail!(
                line,
                "`always` must keep the bytes that a failed call left alone: write `inout`"
            );
        }
        let mut scale = 0;
        if target.modifiers.up_to_result {
            if target.dir & DIR_OUT == 0 || target.count.is_none() {
                bail!(
                    line,
                    "`up_to_result` counts the elements written: use it on an `out` or `inout` array"
                );
            }
            let Ok(size) = self.headers.ctype(&target.element).size.try_into() else {
                bail!(
                    line,
                    "the elements are too large for `up_to_result`: write `inout` instead"
                );
            };
            scale = size;
        }
        let dir = u8::try_from(target.dir).expect("a direction has two bits");
        let mode = if always { dir | MODE_ALWAYS } else { dir };
        Ok(Insn {
            d: len,
            mode,
            scale: scale.into(),
            ..Insn::default()
        })
    }

    pub(super) fn new_buffer(&mut self, target: &Target) -> Result<usize> {
        let view = self.new_view(target.element.line)?;
        self.buffers.push(Buffer {
            view,
            dir: target.dir,
            element: self.headers.ctype(&target.element),
            accesses: Vec::new(),
            summable: Vec::new(),
            children: Vec::new(),
            repeats: target.count.is_some(),
            always: target.modifiers.always,
        });
        Ok(self.buffers.len() - 1)
    }

    pub(super) fn new_view(&mut self, line: u32) -> Result<u8> {
        if self.free_view == VIEWS {
            bail!(
                line,
                "over {VIEWS} buffers are nested or summed here: refuse this case"
            );
        }
        self.free_view += 1;
        Ok(self.free_view - 1)
    }

    pub(super) fn for_each_element(
        &mut self,
        buffer: usize,
        block: &[Statement],
    ) -> Result<Covered> {
        let Buffer { view, repeats, .. } = self.buffers[buffer];
        let ty = self.buffers[buffer].element.clone();
        let mut scope = Scope {
            buffer,
            cursor: REG_ZERO,
            offset: 0,
            ty,
        };
        let is_opaque = |rule| matches!(rule, &Statement::Opaque(_));
        if !repeats || block.iter().all(is_opaque) {
            return self.within(scope, block);
        }
        let (each, stride) = (self.asm.begin_loop(view, 0)?, scope.ty.size);
        scope.cursor = each.cursor;
        self.positions.push(Position::Cursor {
            register: each.cursor,
            stride,
        });
        let covered = self.within(scope, block);
        self.positions.pop();
        self.asm.end_loop(each, stride);
        covered
    }

    /// Applies the target's block to its buffer, and checks that no pointer lacks a rule.
    pub(super) fn elements(&mut self, buffer: usize, target: &Target) -> Result<()> {
        self.check_tainted_elements(&target.block, target.element.line)?;
        let covered = self.for_each_element(buffer, &target.block)?;
        let hazards = self.buffers[buffer].element.hazards();
        let Some(hazard) = hazards.iter().find(|it| !covered.contains(it.offset)) else {
            return Ok(());
        };
        let CText { text: name, line } = &target.element;
        let path = hazard.path.trim_start_matches('.');
        if hazard.is_flexible_array {
            bail!(
                *line,
                "{name} ends in the flexible array `{path}`: add `{path}: in|inout TYPE[COUNT]`, or refuse the calls that use it and add `{path}: opaque`"
            );
        }
        bail!(
            *line,
            "the pointer `{path}` in {name} needs a rule in every case: add `{path}: in|out|inout TYPE[COUNT]`, \
             or `{path}: opaque` where the driver never follows it"
        )
    }
}
