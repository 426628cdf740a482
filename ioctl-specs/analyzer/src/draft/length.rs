// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Works out a buffer's length and direction from the copies that use it.

use devfile_table::{DIR_IN, DIR_OUT};
use itertools::Itertools;

use super::Drafter;
use super::buffer_tree::Use;
use super::scope::{Scope, from_fields, to_fields};
use crate::ir::Op;
use crate::logic::{Cond, NEVER, Term};
use crate::symex::{Result, fail};

/// How the driver fills a buffer that it writes.
#[derive(Clone, Copy, PartialEq)]
pub enum Filling {
    Whole,
    UpToResult,
    Part,
}

impl Drafter<'_, '_, '_> {
    /// The provable upper bounds on the end of a copy, in terms of the fields in `scope`. The best
    /// comes first.
    pub(super) fn bounds(&mut self, copy: &Use, scope: &Scope) -> Result<Vec<Term>> {
        let logic = &mut self.executor.logic;
        let zero = logic.terms.constant(0);
        let end = logic.terms.add(copy.offset, copy.len);
        if !logic.is_at_most(zero, copy.offset, copy.assumptions) {
            return fail(
                &copy.location,
                "the copy may start before the caller's address",
            );
        }
        let found = logic.upper_bounds(end, copy.assumptions, &|terms, part| {
            let part = to_fields(terms, part, &copy.elements);
            scope.render(terms, part).is_some()
        });
        let mut bounds = Vec::new();
        for bound in found {
            let bound = logic.terms.plus(bound, -logic.terms.parts(bound).0.min(0));
            bounds.push(to_fields(&mut logic.terms, bound, &copy.elements));
        }
        // Prefer a field: a constant is more often the driver's limit than the size of the caller's
        // buffer.
        bounds.sort_by_key(|bound| logic.terms.as_constant(*bound));
        bounds.retain(|bound| logic.terms.range(*bound).0 <= i32::MAX.into());
        if bounds.is_empty() {
            return fail(
                &copy.location,
                "no limit to the length of the copy can be proved: try `learn`",
            );
        }
        Ok(bounds)
    }

    fn holds(&mut self, len: Term, copy: &Use) -> bool {
        let logic = &mut self.executor.logic;
        let len = from_fields(&mut logic.terms, len, &copy.elements);
        let end = logic.terms.add(copy.offset, copy.len);
        logic.is_at_most(end, len, copy.assumptions)
    }

    /// Returns lengths whose maximum covers all the copies: a single length, if there is one that
    /// does.
    pub(super) fn lengths(&mut self, copies: &[&Use], scope: &Scope) -> Result<Vec<Term>> {
        let mut candidates = Vec::new();
        for copy in copies {
            candidates.push(self.bounds(copy, scope)?);
        }
        let terms = &self.executor.logic.terms;
        let mut all: Vec<_> = candidates.concat();
        all.sort_by_key(|bound| terms.as_constant(*bound));
        let has_variable = all.first().is_some_and(|bound| !terms.is_constant(*bound));
        all.retain(|bound| terms.is_constant(*bound) != has_variable);
        for len in all.into_iter().dedup() {
            if copies.iter().all(|copy| self.holds(len, copy)) {
                return Ok(vec![len]);
            }
        }
        let terms = &self.executor.logic.terms;
        let best = copies.iter().zip(candidates.iter().map(|bounds| bounds[0]));
        let best = best.sorted_by_key(|(_, bound)| terms.as_constant(*bound).map(|known| -known));
        let mut lengths = Vec::new();
        for (copy, bound) in best {
            if !lengths.contains(&bound) && !lengths.iter().any(|len| self.holds(*len, copy)) {
                lengths.push(bound);
            }
        }
        Ok(lengths)
    }

    /// The number of elements of `size` bytes that cover `len` bytes.
    pub(super) fn count(&mut self, len: Term, size: i128, copies: &[&Use]) -> Term {
        let logic = &mut self.executor.logic;
        if let Some(count) = logic.terms.divide_exactly(len, size) {
            return count;
        }
        let divisor = logic.terms.constant(size);
        let is_checked = copies.iter().all(|copy| {
            let len = from_fields(&mut logic.terms, len, &copy.elements);
            let rest = logic.terms.op(Op::Rem, len, divisor);
            let divides = logic.zero(rest);
            logic.conds.implies(copy.assumptions.path, divides)
        });
        let len = logic.terms.plus(len, if is_checked { 0 } else { size - 1 });
        logic.terms.op(Op::Div, len, divisor)
    }

    /// The condition under which the driver finishes with the element that `copy` belongs to,
    /// whether or not it makes the copy. In a loop that means another iteration, and otherwise that
    /// the call succeeds.
    pub(super) fn continues(&mut self, copy: &Use) -> Cond {
        let elements = copy.elements.iter().rev();
        let parts = elements.flat_map(|element| self.executor.logic.terms.parts(element.start).1);
        let mut loops = parts.filter_map(|(part, _)| self.executor.findings.loops.get(&part));
        match loops.next() {
            Some(conditions) => conditions.completed,
            None => self.success,
        }
    }

    /// Whether the driver always makes one of `copies` in this case, unless the call fails first.
    fn is_certain(&mut self, copies: &[&Use], case: Cond, scope: &Scope) -> bool {
        let Some(first) = copies.first() else {
            return false;
        };
        let continues = self.continues(first);
        // Within a loop over an array, every successful call that reads the array must also reach
        // the loop.
        let element = first.elements.last();
        let array = element.and_then(|element| self.executor.caller_base(element.start));
        let logic = &mut self.executor.logic;
        let reads = self.executor.findings.accesses.iter().filter(|access| {
            array.is_some_and(|array| logic.terms.factor(access.address, array) == 1)
        });
        let was_read = logic.conds.any(reads.map(|access| access.path));
        let due = logic.conds.and(was_read, self.success);
        let loops = self.executor.findings.loops.values();
        let mut loops = loops.filter(|conditions| conditions.completed == continues);
        if loops.any(|conditions| !logic.conds.implies(due, conditions.entered)) {
            return false;
        }
        let needless = [logic.zero(first.base), logic.zero(first.len)];
        let paths = copies.iter().map(|copy| copy.assumptions.path);
        let made = logic.conds.any(paths.chain(needless));
        let missed = logic.conds.without(continues, made);
        let missed = self.project_to_tags(missed, first, scope);
        self.executor.logic.conds.and(missed, case) == NEVER
    }

    pub(super) fn filling(
        &mut self,
        copies: &[&Use],
        len: Option<Term>,
        case: Cond,
        scope: &Scope,
    ) -> Filling {
        let mut writes = copies.to_vec();
        writes.retain(|copy| copy.dir == DIR_OUT);
        let mut filled = self.executor.logic.terms.constant(0);
        for _ in 0..writes.len() {
            let mut same = writes.clone();
            same.retain(|write| write.offset == filled);
            let Some(&first) = same.first() else { break };
            same.retain(|write| write.len == first.len);
            if !self.is_certain(&same, case, scope) {
                break;
            }
            let logic = &mut self.executor.logic;
            filled = logic.terms.add(filled, first.len);
            let len = len.map(|len| from_fields(&mut logic.terms, len, &first.elements));
            if len.is_some_and(|len| {
                same.iter()
                    .all(|write| logic.is_at_most(len, filled, write.assumptions))
            }) {
                return Filling::Whole;
            }
        }
        if writes.iter().all(|write| self.is_result(write)) && self.is_certain(&writes, case, scope)
        {
            return Filling::UpToResult;
        }
        Filling::Part
    }

    fn is_result(&mut self, write: &Use) -> bool {
        let logic = &mut self.executor.logic;
        let when = logic.conds.and(write.assumptions.path, self.success);
        let mut results = self.executor.findings.result.0.iter();
        logic.terms.as_constant(write.offset) == Some(0)
            && results.all(|&(guard, result)| {
                logic.conds.and(guard, when) == NEVER
                    || logic.terms.strip_wraps(result) == write.len
            })
    }

    /// Returns the buffer's direction, and the modifier that follows its type. `out` overwrites the
    /// whole buffer, so it is chosen only if the driver provably fills the buffer.
    pub(super) fn direction(
        &mut self,
        copies: &[&Use],
        filling: Filling,
        is_read: bool,
    ) -> (u32, &'static str) {
        let dir = copies
            .iter()
            .fold(if is_read { DIR_IN } else { 0 }, |all, copy| all | copy.dir);
        let conds = &mut self.executor.logic.conds;
        let mut writes = copies.iter().filter(|copy| copy.dir == DIR_OUT);
        let on_failure =
            writes.any(|write| conds.and(write.assumptions.path, self.failure) != NEVER);
        match filling {
            _ if dir == DIR_IN => (dir, ""),
            Filling::UpToResult => (dir, " up_to_result"),
            Filling::Whole if dir == DIR_OUT => (dir, ""),
            // `always` is only for the argument, which some drivers copy back even on failure. For
            // a nested buffer, a write followed by a failure just means that a later step failed.
            _ if on_failure && copies[0].elements.is_empty() => (DIR_IN | DIR_OUT, " always"),
            _ => (DIR_IN | DIR_OUT, ""),
        }
    }
}
