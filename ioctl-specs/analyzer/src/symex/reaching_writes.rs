// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Reads a value from an object. Searches the object's log backwards until a reaching write has
//! been found for every path.

use super::memory::{Data, Pointer, Source, Storage, Write};
use super::{Executor, Value};
use crate::ir::Int;
use crate::logic::{ALWAYS, Cond, NEVER, Node, Term};

impl Executor<'_, '_> {
    /// The value of the `size` bytes at `at`, under the condition `path`.
    pub(super) fn value_at(&mut self, at: Pointer, size: u8, path: Cond) -> Value {
        let mut value = Value::default();
        self.read(at, size, usize::MAX, path, &mut value);
        value
    }

    /// Adds to `found` the value at `at`, under the condition `path`. Only the first `writes`
    /// entries of the log count.
    pub(super) fn read(
        &mut self,
        at: Pointer,
        size: u8,
        writes: usize,
        path: Cond,
        found: &mut Value,
    ) {
        let mut havocked = Value::default();
        self.search(at, size, writes, path, found, Some(&mut havocked));
        let mut changed = havocked.guard(&mut self.logic.conds);
        if changed != NEVER && size == 8 && self.storage(at.object) != Storage::Kernel {
            let mut before = Value::default();
            self.search(at, size, writes, changed, &mut before, None);
            for (guard, term) in before.0 {
                if self.may_be_reference(term) {
                    found.add(&mut self.logic.conds, guard, term);
                    changed = self.logic.conds.without(changed, guard);
                }
            }
        }
        self.merge(found, &havocked, changed);
    }

    /// Values that unanalysed code may have changed go to `havocked`. If that is `None`, such
    /// changes are ignored.
    fn search(
        &mut self,
        at: Pointer,
        size: u8,
        writes: usize,
        mut path: Cond,
        found: &mut Value,
        mut havocked: Option<&mut Value>,
    ) {
        for index in (0..writes.min(self.memory.objects[at.object].log.len())).rev() {
            let unknown_since = match self.memory.objects[at.object].log[index].data {
                Data::Bytes(_, Source::Unknown(_)) if havocked.is_none() => continue,
                Data::Bytes(_, Source::Unknown(created_at)) => Some(created_at),
                _ => None,
            };
            let Some((covers, within)) = self.overlap(at, size, index) else {
                continue;
            };
            let write = self.memory.objects[at.object].log[index].clone();
            let covers = self.logic.conds.and(covers, write.path);
            let hit = self.logic.conds.and(path, covers);
            match (unknown_since, &mut havocked) {
                _ if hit == NEVER => continue,
                (Some(created_at), Some(havocked)) => {
                    let content = self.content(at, size, created_at);
                    havocked.add(&mut self.logic.conds, hit, content);
                    // The value is unknown whether this write or an earlier one reaches the read,
                    // so stop searching.
                    if self.storage(at.object) == Storage::Kernel && !self.is_wide_in(at.object) {
                        return havocked.add(&mut self.logic.conds, path, content);
                    }
                }
                _ => self.read_from(&write, within, size, hit, found),
            }
            path = self.logic.conds.without(path, covers);
            if path == NEVER {
                return;
            }
        }
        let first = self.content(at, size, 0);
        found.add(&mut self.logic.conds, path, first);
    }

    fn is_wide_in(&self, object: usize) -> bool {
        let is_wide = |term| self.logic.terms.is_wide(term);
        self.memory.objects[object].log.iter().any(
            |write| matches!(&write.data, Data::Scalar(_, value) if value.terms().any(is_wide)),
        )
    }

    fn content(&mut self, at: Pointer, size: u8, created_at: usize) -> Term {
        let Pointer { object, offset, .. } = at;
        let created_at = created_at.max(self.memory.objects[object].created_at);
        self.logic.terms.intern(Node::Content {
            object,
            offset,
            size,
            created_at,
        })
    }

    /// The condition under which the write at `index` overlaps the bytes at `at`, and their offset
    /// within that write.
    fn overlap(&mut self, at: Pointer, size: u8, index: usize) -> Option<(Cond, Term)> {
        let (size, end) = (i128::from(size), self.end_of(at));
        let write = &self.memory.objects[at.object].log[index];
        let terms = &mut self.logic.terms;
        let (own, its) = (terms.range(at.offset), terms.range(write.offset));
        let most = match write.data {
            Data::Scalar(size, _) => size.into(),
            Data::Bytes(len, _) => terms.range(len).1,
            Data::Strided { stride: ..0, .. } => {
                return Some((ALWAYS, terms.sub(at.offset, write.offset)))
                    .filter(|hit| Self::is_in_element(terms, write, hit.1));
            }
            Data::Strided { .. } => i128::MAX,
        };
        if own.0 >= write.end.min(its.1.saturating_add(most))
            || its.0 >= end.min(own.1.saturating_add(size))
        {
            return None;
        }
        let (start, within) = (write.offset, terms.sub(at.offset, write.offset));
        let covers = match write.data {
            Data::Strided { .. } if !Self::is_in_element(terms, write, within) => NEVER,
            Data::Strided { .. } => ALWAYS,
            Data::Scalar(written, _) => match terms.as_constant(within) {
                Some(within) if within <= -size || within >= written.into() => NEVER,
                Some(_) => ALWAYS,
                None => self.equal(at.offset, start, self.path),
            },
            Data::Bytes(len, source) => {
                // Assume that a driver reads only as much of a copy as it has made.
                let is_open =
                    matches!(source, Source::Caller(_)) && terms.as_constant(len).is_none();
                let is_enclosed = its.0.saturating_add(terms.range(len).0) >= end;
                let last = terms.plus(within, size - 1);
                let before = if its == (0, 0) {
                    NEVER
                } else {
                    self.logic.negative(last)
                };
                let short = if is_open || is_enclosed {
                    ALWAYS
                } else {
                    self.logic.less(within, len)
                };
                self.logic.conds.without(short, before)
            }
        };
        (covers != NEVER).then_some((covers, within))
    }

    fn is_in_element(terms: &crate::logic::Terms, write: &Write, within: Term) -> bool {
        matches!(write.data, Data::Strided { stride, size, .. }
            if terms.stride(within) % stride != 0 || terms.parts(within).0.rem_euclid(stride) < size)
    }

    fn read_from(&mut self, write: &Write, within: Term, size: u8, path: Cond, found: &mut Value) {
        let value = match &write.data {
            Data::Scalar(written, value) => {
                let within = self.logic.terms.as_constant(within).unwrap_or(0);
                self.part_of(value, (*written).into(), within, size)
            }
            Data::Bytes(_, Source::Zero) => self.number(0),
            Data::Bytes(_, Source::Caller(start)) => {
                let address = self.logic.terms.add(*start, within);
                let input = Node::Input { address, size };
                self.logic.terms.intern(input).into()
            }
            &Data::Bytes(_, Source::Object(from, writes)) => {
                let at = Pointer::unbounded(from.object, self.logic.terms.add(from.offset, within));
                return self.read(at, size, writes, path, found);
            }
            Data::Bytes(..) => self.unknown_in(Int::unsigned(size).range()).into(),
            Data::Strided {
                iteration,
                stride,
                size: written,
                terms,
                copied,
            } => {
                let inner = self.logic.terms.parts(within).0.rem_euclid(*stride);
                let element = self.logic.terms.plus(within, -inner);
                let index = self.logic.terms.divide_exactly(element, *stride);
                let index = index.unwrap_or_else(|| self.unknown_in((0, i32::MAX.into())));
                let terms: Vec<_> = terms
                    .iter()
                    .map(|term| self.logic.terms.substitute(*term, *iteration, index))
                    .collect();
                let value = self.any_of(&terms);
                match copied {
                    true => self.map(&value, |terms, start| {
                        let address = terms.plus(start, inner);
                        terms.intern(Node::Input { address, size })
                    }),
                    false => self.part_of(&value, *written, inner, size),
                }
            }
        };
        self.merge(found, &value, path);
    }

    /// Extracts `size` bytes at `offset` from a value of `whole` bytes.
    fn part_of(&mut self, value: &Value, whole: i128, offset: i128, size: u8) -> Value {
        if offset == 0 && whole == size.into() {
            return value.clone();
        }
        let int = Int::unsigned(size);
        let unknown = self.unknown_in(int.range());
        let is_inside = offset >= 0 && offset + i128::from(size) <= whole;
        self.map(value, |terms, term| match terms.as_constant(term) {
            Some(bits) if is_inside => terms.constant(int.wrap(bits >> (8 * offset))),
            _ if is_inside && offset == 0 => terms.convert(term, Int::ADDRESS, int),
            _ => unknown,
        })
    }
}
