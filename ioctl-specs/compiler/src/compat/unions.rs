// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Keeps track of the unions whose members convert differently, so that the guest must know which
//! one is active.

use std::rc::Rc;

use crate::ast::{Field, Statement};
use crate::c::types::{Kind, Type};

/// A union's member, by its offset in the 64-bit element. Each member has a [`Type`] of its own, so
/// that type's address tells it from the others at the same offset.
#[derive(Clone)]
struct Place(u32, Rc<Type>);

impl Place {
    fn is(&self, offset: u32, ty: &Rc<Type>) -> bool {
        self.0 == offset && Rc::ptr_eq(&self.1, ty)
    }

    fn contains(&self, offset: u32, ty: &Rc<Type>) -> bool {
        let inside =
            |at: u32, part: &Rc<Type>| Place(self.0 + at, part.clone()).contains(offset, ty);
        match &self.1.kind {
            _ if self.is(offset, ty) => true,
            _ if !(self.0..self.0 + self.1.size).contains(&offset) => false,
            Kind::Record(members) => members.iter().any(|it| inside(it.offset, &it.ty)),
            Kind::Array { element, .. } => {
                inside((offset - self.0) / element.size * element.size, element)
            }
            _ => false,
        }
    }
}

/// The members of one element's ambiguous unions.
#[derive(Default)]
pub struct Unions {
    ambiguous: Vec<Place>,
    /// Those that a rule can make active. A member's index is the number of its bit.
    chosen: Vec<Place>,
}

impl Unions {
    pub(super) fn add(&mut self, offset: u32, member: &Rc<Type>) {
        self.ambiguous.push(Place(offset, member.clone()));
    }

    pub(super) fn count(&self) -> usize {
        self.ambiguous.len()
    }

    /// The member's bit, or 0 if no rule makes it active.
    pub(super) fn bit(&self, offset: u32, member: &Rc<Type>) -> u16 {
        let index = self.chosen.iter().position(|it| it.is(offset, member));
        index.map_or(0, |index| 1 << index)
    }

    /// Whether this field lies in an ambiguous union.
    pub fn is_ambiguous(&self, offset: u32, ty: &Rc<Type>) -> bool {
        self.ambiguous.iter().any(|it| it.contains(offset, ty))
    }

    /// Returns the bits of the members around this field, or `None` if there are too few bits.
    pub fn choose(&mut self, offset: u32, ty: &Rc<Type>) -> Option<u16> {
        let mut bits = 0;
        for member in self.ambiguous.iter().filter(|it| it.contains(offset, ty)) {
            if self.bit(member.0, &member.1) == 0 {
                if self.chosen.len() == u16::BITS as usize {
                    return None;
                }
                self.chosen.push(member.clone());
            }
            bits |= self.bit(member.0, &member.1);
        }
        Some(bits)
    }

    /// Derives `active` rules from the rules for the struct `ty` at `offset`: a member is active
    /// wherever a rule follows a pointer in it, or takes a descriptor from it.
    pub(super) fn derive(&self, block: &[Statement], offset: u32, ty: &Rc<Type>) -> Vec<Statement> {
        let find = |field: &Field| ty.descend(&field.path).map(|(at, ty)| (offset + at, ty));
        let derived = |statement: &Statement| match statement {
            Statement::Follow(field, _) | Statement::Reference(field, _) => {
                let (offset, ty) = find(field)?;
                let is_needed = self.is_ambiguous(offset, &ty);
                is_needed.then(|| Statement::Active(field.clone()))
            }
            Statement::If(condition, then, otherwise) => {
                let [then, otherwise] = [then, otherwise].map(|arm| self.derive(arm, offset, ty));
                let is_needed = !then.is_empty() || !otherwise.is_empty();
                is_needed.then(|| Statement::If(condition.clone(), then, otherwise))
            }
            Statement::Each(field, block) => {
                let (offset, array) = find(field)?;
                let Kind::Array { element, .. } = &array.kind else {
                    return None;
                };
                let block = self.derive(block, offset, element);
                (!block.is_empty()).then(|| Statement::Each(field.clone(), block))
            }
            Statement::Let(..) => Some(statement.clone()),
            _ => None,
        };
        let mut rules: Vec<_> = block.iter().filter_map(derived).collect();
        while let Some(Statement::Let(..)) = rules.last() {
            rules.pop();
        }
        rules
    }
}
