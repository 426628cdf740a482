// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Computes the value of each cell that a loop changes, after an arbitrary number of iterations.
//! Induction variables get a closed form, and other cells are widened.

use itertools::Itertools;

use super::memory::{Data, Pointer};
use super::{Executor, Value};
use crate::ir::Int;
use crate::logic::{Cond, Range, Term};

pub const COUNT: Range = (0, i32::MAX as i128);

/// A scalar at a fixed offset in an object.
#[derive(Clone, Copy, PartialEq)]
pub struct Cell {
    pub object: usize,
    pub offset: Term,
    pub size: u8,
}

impl Cell {
    pub fn pointer(self) -> Pointer {
        Pointer::unbounded(self.object, self.offset)
    }
}

/// How one iteration changes a cell.
pub struct CellUpdate {
    /// The new value minus the old value.
    steps: Value,
    /// The other values that the cell may get, or `None` if each iteration only adds to it.
    values: Option<Vec<Term>>,
}

impl CellUpdate {
    /// An update about which nothing is known. `any` is an unconstrained term.
    pub fn unknown(any: Term) -> CellUpdate {
        CellUpdate {
            steps: Value::default(),
            values: Some(vec![any]),
        }
    }
}

impl Executor<'_, '_> {
    pub(super) fn cell_update(&mut self, cell: Cell, old: Term, completed: Cond) -> CellUpdate {
        let new = self.value_at(cell.pointer(), cell.size, completed);
        let new = self.map(&new, |terms, term| terms.strip_wraps(term));
        let only_adds = new
            .terms()
            .all(|term| self.logic.terms.factor(term, old) == 1);
        CellUpdate {
            steps: self.map(&new, |terms, term| terms.sub(term, old)),
            values: (!only_adds).then(|| new.terms().filter(|term| *term != old).collect()),
        }
    }

    /// Gives each cell its value after `iteration` iterations.
    pub(super) fn widen(
        &mut self,
        cells: &[Cell],
        changes: &[CellUpdate],
        iteration: Term,
        entered: Cond,
    ) {
        // Cells with equal or opposite steps, such as a pointer and the remaining length, share one
        // total. That keeps the relation between them.
        let mut totals = Vec::new();
        let counters = changes.iter().filter(|change| change.values.is_none());
        let may_fall = |step| self.logic.terms.range(step).0 < 0;
        let counters = counters.sorted_by_key(|change| change.steps.terms().any(may_fall));
        for CellUpdate { steps, .. } in counters {
            if self.shared_total(steps, &totals).is_none() {
                totals.push((steps, self.total(steps, iteration)));
            }
        }
        for (cell, CellUpdate { steps, values }) in cells.iter().zip(changes) {
            let int = Int::unsigned(cell.size);
            let first = self.value_at(cell.pointer(), cell.size, entered);
            let value = match self.shared_total(steps, &totals) {
                Some(total) => self.map(&first, |terms, term| terms.add(term, total)),
                None => self.first_or_any(&first, values.as_deref().unwrap_or_default(), int),
            };
            let value = self.simplify(value, int);
            self.write(cell.pointer(), entered, Data::Scalar(cell.size, value));
        }
    }

    fn first_or_any(&mut self, first: &Value, later: &[Term], int: Int) -> Value {
        let (mut terms, other) = (later.to_vec(), self.unknown_in(int.range()));
        for term in &mut terms {
            if !self.may_be_reference(*term) && self.logic.terms.as_constant(*term).is_none() {
                *term = other;
            }
        }
        let (mut value, later) = (Value::default(), self.any_of(&terms));
        let is_first = self.logic.conds.fresh();
        let is_later = self.logic.conds.not(is_first);
        self.merge(&mut value, first, is_first);
        self.merge(&mut value, &later, is_later);
        value
    }

    fn shared_total(&mut self, steps: &Value, totals: &[(&Value, Term)]) -> Option<Term> {
        for (other, total) in totals {
            for sign in [1, -1] {
                let other = self.map(other, |terms, term| terms.times(term, sign));
                if other.0.len() == steps.0.len()
                    && other.0.iter().all(|step| steps.0.contains(step))
                {
                    return Some(self.logic.terms.times(*total, sign));
                }
            }
        }
        None
    }

    /// The sum of `steps` over `iteration` iterations.
    fn total(&mut self, steps: &Value, iteration: Term) -> Term {
        let ranges = steps.terms().map(|step| self.logic.terms.range(step));
        let (least, most) = ranges
            .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
            .unwrap_or((0, 0));
        if least == most {
            return self.logic.terms.times(iteration, least);
        }
        let low = if least < 0 { -COUNT.1 } else { 0 };
        let total = self.unknown_in((low, if most > 0 { COUNT.1 } else { 0 }));
        if steps.terms().all(|step| self.logic.terms.is_constant(step)) {
            let limit = self.logic.terms.times(iteration, most);
            let slack = self.logic.terms.sub(limit, total);
            self.logic.invariants.insert(total, vec![slack]);
        }
        total
    }
}
