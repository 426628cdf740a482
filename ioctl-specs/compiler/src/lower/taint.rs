// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Taint tracking, which keeps variables from deciding which fields the engine replaces.
//!
//! The engine gets a variable's value from the guest and cannot check it, while the driver acts on
//! its own state. If a false value could make the walk skip a pointer, the driver would follow an
//! address that the guest chose. A value is *tainted* if it depends on a variable.

use super::Lowering;
use crate::ast::{Action, Field, Statement};
use crate::{Result, bail};

/// What has depended on a variable so far, in the rules for an ioctl's argument.
#[derive(Default)]
pub struct Taint {
    /// The number of tainted values that have been read.
    pub reads: u32,
    /// A length is tainted, so the driver may run past its buffer and into later ones.
    pub length: bool,
    /// The condition of an `if` is tainted.
    pub condition: bool,
    /// The first `opaque` field.
    pub opaque: Option<Field>,
}

/// The line of the first rule that describes a field or asks for an `escape`.
fn first_description(block: &[Statement]) -> Option<u32> {
    block.iter().find_map(|statement| match statement {
        Statement::Refuse(_) | Statement::Let(..) | Statement::Action(_, Action::Set(..)) => None,
        Statement::If(_, then, otherwise) => {
            first_description(then).or_else(|| first_description(otherwise))
        }
        Statement::Each(_, block) => first_description(block),
        Statement::Follow(field, _)
        | Statement::Opaque(field)
        | Statement::Reference(field, _)
        | Statement::Active(field)
        | Statement::Assign(field, _)
        | Statement::Renumber(field) => Some(field.line),
        Statement::LookUp(look_up) => Some(look_up.ioctl.line),
        Statement::Escape(line, _) | Statement::Action(line, _) => Some(*line),
    })
}

fn has_condition(block: &[Statement]) -> bool {
    block.iter().any(|statement| match statement {
        Statement::If(..) => true,
        Statement::Each(_, block) => has_condition(block),
        _ => false,
    })
}

impl Lowering<'_> {
    /// Runs `lower`, and also returns whether the value that it computes is tainted.
    pub(super) fn track_taint<T>(
        &mut self,
        lower: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, bool)> {
        let before = self.taint.reads;
        let value = lower(self)?;
        Ok((value, self.after.is_none() && self.taint.reads != before))
    }

    /// Checks the arms of an `if` whose condition is tainted. They may only `refuse`, `let` and
    /// `set`.
    pub(super) fn check_tainted_arms(&mut self, arms: [&[Statement]; 2]) -> Result<()> {
        self.taint.condition = true;
        match arms.into_iter().find_map(first_description) {
            Some(line) => bail!(
                line,
                "a variable decides whether this rule applies, and a guest can lie about one: test a field instead"
            ),
            None => Ok(()),
        }
    }

    /// Rejects conditions in the rules for a buffer's elements once a length is tainted. With a
    /// false length, the driver would see elements that the walk never checked.
    pub(super) fn check_tainted_elements(&self, block: &[Statement], line: u32) -> Result<()> {
        if self.taint.length && has_condition(block) {
            bail!(
                line,
                "a variable gives this length or an earlier one, so a guest can hide elements from their conditions: take the length from a field"
            );
        }
        Ok(())
    }

    /// Rejects `opaque` in an ioctl with a tainted condition. A refusal may be all that keeps the
    /// driver from following the opaque field, and a false variable could skip that refusal.
    pub(super) fn check_tainted_refusals(&self) -> Result<()> {
        match &self.taint.opaque {
            Some(field) if self.taint.condition => bail!(
                field.line,
                "`{field}` is opaque in a call that a variable may refuse, and a guest can lie about one: write `{field}: in bytes[0]`"
            ),
            _ => Ok(()),
        }
    }
}
