// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Resolves the fields that rules name, and checks that no rule reads a pointer as a number.
//!
//! The guest walks real pointers, the engine walks 0 or 1 in their place, and the driver gets the
//! engine's addresses. All three agree only if no rule reads the bytes of a pointer that is
//! followed. The same goes for descriptors and the addresses of kept memory.

use std::ops::Range;
use std::rc::Rc;

use devfile_table::DIR_IN;
use devfile_table::format::Insn;

use super::Lowering;
use crate::ast::Field;
use crate::c::types::Type;
use crate::{Result, bail};

/// The buffer behind a pointer, as one rule describes it.
pub struct Buffer {
    pub view: u8,
    pub dir: u32,
    pub element: Rc<Type>,
    pub accesses: Vec<Access>,
    /// The child buffers that a `sum` can name at this point, each with its pointer's offset.
    pub summable: Vec<(u32, usize)>,
    /// All child buffers, each with its pointer's offset.
    pub children: Vec<(u32, usize)>,
    /// The buffer is an array, and not a single element.
    pub repeats: bool,
    /// The buffer is copied back after a failed call too.
    pub always: bool,
}

/// The index of the current element of an array.
#[derive(Clone, Copy)]
pub enum Position {
    Fixed(u32),
    Cursor { register: u8, stride: u32 },
}

/// A struct or field within a buffer's current element.
#[derive(Clone)]
pub struct Scope {
    pub buffer: usize,
    /// The register that holds the element's offset.
    pub cursor: u8,
    /// The offset within the element.
    pub offset: u32,
    pub ty: Rc<Type>,
}

/// How a rule uses a field.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Number,
    Nullness,
    Sign,
    /// A pointer that is followed or kept.
    Pointer,
    DescriptorIn,
    DescriptorOut,
    Recalled,
}

impl Usage {
    /// Whether the bytes differ between the guest and the engine.
    pub fn replaces(self) -> bool {
        !matches!(self, Usage::Number | Usage::Nullness | Usage::Sign)
    }
}

#[derive(Clone)]
pub struct Access {
    bytes: Range<u32>,
    pub usage: Usage,
    branches: Branches,
    field: Field,
}

/// For each enclosing `if`: the address of its jump, which identifies it, and whether this is its
/// true arm.
#[derive(Clone, Default)]
pub struct Branches(pub Vec<(u32, bool)>);

impl Branches {
    fn excludes(&self, other: &Branches) -> bool {
        self.0
            .iter()
            .any(|&(place, arm)| other.0.contains(&(place, !arm)))
    }
}

impl Scope {
    /// The part of this struct or array that lies at `offset` within it.
    pub fn part(&self, offset: u32, ty: Rc<Type>) -> Scope {
        let offset = self.offset + offset;
        Scope {
            offset,
            ty,
            ..*self
        }
    }

    fn has(&self, field: &Field) -> bool {
        self.ty.descend(&field.path[..1]).is_some()
    }

    fn descend(&self, field: &Field) -> Result<Scope> {
        match self.ty.descend(&field.path) {
            Some((offset, ty)) => Ok(self.part(offset, ty)),
            None => bail!(
                field.line,
                "there is no field `{field}` here: compare with the header"
            ),
        }
    }
}

impl Lowering<'_> {
    /// Whether any enclosing struct has a member with the first name in the field's path.
    pub(super) fn is_field(&self, field: &Field) -> bool {
        self.scopes.iter().any(|scope| scope.has(field))
    }

    /// Resolves a field in the innermost struct that has it.
    pub(super) fn find(&self, field: &Field) -> Result<Scope> {
        match self.scopes.iter().rev().find(|scope| scope.has(field)) {
            Some(scope) => scope.descend(field),
            None => self.find_in_current(field),
        }
    }

    /// Resolves a field only in the struct that the current block describes.
    pub(super) fn find_in_current(&self, field: &Field) -> Result<Scope> {
        match self.scopes.last() {
            Some(scope) => scope.descend(field),
            None => bail!(
                field.line,
                "there is no struct here to hold `{field}`: use a constant, `arg` in a `value` block, or the name in `NAME(len)`"
            ),
        }
    }

    /// The operands by which an instruction names a field.
    pub(super) fn field_operands(&self, place: &Scope) -> Insn {
        Insn {
            b: self.buffers[place.buffer].view,
            c: place.cursor,
            imm: place.offset.into(),
            ..Insn::default()
        }
    }

    pub(super) fn access(&mut self, place: &Scope, usage: Usage, field: &Field) -> Result<()> {
        let buffer = &mut self.buffers[place.buffer];
        if buffer.dir & DIR_IN == 0 && self.after.is_none() {
            bail!(
                field.line,
                "`{field}` is in an `out` buffer, which is never sent: make that `inout`"
            );
        }
        let access = Access {
            bytes: place.offset..place.offset + place.ty.size,
            usage,
            branches: self.branches.clone(),
            field: field.clone(),
        };
        for earlier in &buffer.accesses {
            if !earlier.branches.excludes(&access.branches) {
                check_pair(earlier, &access)?;
            }
        }
        buffer.accesses.push(access);
        Ok(())
    }
}

impl Access {
    /// Carries this access over to an `after` block, where a replaced field still cannot be read.
    /// Other accesses no longer matter there.
    pub fn in_results(&self) -> Option<Access> {
        self.usage.replaces().then(|| Access {
            usage: Usage::Recalled,
            branches: Branches::default(),
            ..self.clone()
        })
    }
}

fn check_pair(earlier: &Access, later: &Access) -> Result<()> {
    let overlap = earlier.bytes.start < later.bytes.end && later.bytes.start < earlier.bytes.end;
    let (Access { field, .. }, Access { field: other, .. }) = (later, earlier);
    let (slot, read) = match (earlier.usage.replaces(), later.usage.replaces()) {
        (true, true) if later.usage == Usage::Recalled => return Ok(()),
        (true, true) if overlap => bail!(
            field.line,
            "`{field}` overlaps `{other}`, which line {} follows: put the two in opposite arms of one `if`",
            other.line
        ),
        (true, true) if later.bytes.start < earlier.bytes.start => bail!(
            field.line,
            "`{field}` lies before `{other}`: give the rules in the order of the fields"
        ),
        (true, false) if overlap => (earlier, later),
        (false, true) if overlap => (later, earlier),
        _ => return Ok(()),
    };
    let (what, advice) = match (slot.usage, read.usage) {
        (Usage::Pointer, Usage::Nullness) | (Usage::DescriptorIn, Usage::Sign)
            if read.bytes == slot.bytes =>
        {
            return Ok(());
        }
        (Usage::Pointer, _) => ("pointer", format!("test `null({})`", slot.field)),
        (Usage::DescriptorIn, _) => ("descriptor", format!("test `negative({})`", slot.field)),
        _ => ("field", "test another field".to_owned()),
    };
    bail!(
        read.field.line,
        "`{}` reads the bytes of the {what} `{}`, whose value stays in the guest: {advice}",
        read.field,
        slot.field
    )
}
