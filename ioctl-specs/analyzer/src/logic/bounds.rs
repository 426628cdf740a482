// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Proves upper bounds on linear sums. Unwanted terms are eliminated one at a time, by adding
//! multiples of sums that are known to be non-negative.
//!
//! This assumes that a driver's arithmetic does not overflow, and that its lengths are not
//! negative.

use itertools::Itertools;

use super::{Cond, Logic, NEVER, Node, Term, Terms, Test};
use crate::ir::Op;

const MAX_STEPS: usize = 7;
const MAX_ATTEMPTS: usize = 20_000;

/// What is known at the point where a bound is needed.
#[derive(Clone, Copy)]
pub struct Assumptions {
    pub path: Cond,
    /// A further sum that is known to be non-negative there.
    pub non_negative: Option<Term>,
}

struct Search<'a> {
    assumptions: Assumptions,
    may_stay: &'a dyn Fn(&mut Terms, Term) -> bool,
    used: Vec<Term>,
    attempts: usize,
    /// The bounds found so far, each with the number of steps that its proof took.
    found: Vec<(usize, Term)>,
}

impl Logic {
    /// Returns upper bounds on `term`. Each is a constant plus positive multiples of terms for
    /// which `may_stay` is true. The bounds with the shortest proofs come first.
    pub fn upper_bounds(
        &mut self,
        term: Term,
        assumptions: Assumptions,
        may_stay: &dyn Fn(&mut Terms, Term) -> bool,
    ) -> Vec<Term> {
        let mut search = Search {
            assumptions,
            may_stay,
            used: Vec::new(),
            attempts: 0,
            found: Vec::new(),
        };
        let term = self.terms.strip_wraps(term);
        self.eliminate(term, &mut search);
        let found = search.found.into_iter().sorted_unstable();
        found.map(|(_, bound)| bound).unique().collect()
    }

    pub fn is_at_most(&mut self, a: Term, b: Term, assumptions: Assumptions) -> bool {
        let excess = self.terms.sub(a, b);
        let bounds = self.upper_bounds(excess, assumptions, &|_, _| false);
        bounds.iter().any(|bound| self.terms.range(*bound).1 <= 0)
    }

    /// Records an invariant: if a loop exits when `iteration` equals a loop-invariant limit, then
    /// `iteration` is below that limit for as long as the loop continues.
    pub fn note_loop(&mut self, iteration: Term, continues: Cond) {
        for cond in self.tests_of(iteration) {
            let Test::Zero(term) = self.tests[&self.conds.top(cond)] else {
                continue;
            };
            let term = self.terms.strip_wraps(term);
            let factor = self.terms.factor(term, iteration);
            let limit = self.terms.add_scaled(iteration, term, -factor);
            let is_fixed = self.terms.created_at(limit) < self.terms.created_at(iteration)
                && self.terms.range(limit).0 >= 0;
            if factor.abs() == 1 && is_fixed && self.conds.and(continues, cond) == NEVER {
                let left = self.terms.sub(limit, iteration);
                self.until.insert(cond, self.terms.plus(left, -1));
            }
        }
    }

    fn eliminate(&mut self, sum: Term, search: &mut Search) {
        let mut parts = self.terms.parts(sum).1.into_iter().rev();
        let Some((part, factor)) =
            parts.find(|&(part, factor)| factor < 0 || !(search.may_stay)(&mut self.terms, part))
        else {
            return search.found.push((search.used.len(), sum));
        };
        search.attempts += 1;
        if search.used.len() == MAX_STEPS || search.attempts > MAX_ATTEMPTS {
            return;
        }
        for fact in self.facts(part, search.assumptions) {
            let own = self.terms.factor(fact, part);
            if own.signum() == -factor.signum() && factor % own == 0 && !search.used.contains(&fact)
            {
                let greater = self.terms.add_scaled(sum, fact, -factor / own);
                search.used.push(fact);
                self.eliminate(greater, search);
                search.used.pop();
            }
        }
    }

    /// Returns non-negative sums that involve `part`. The maximum of its type is deliberately not
    /// among them, as that would be a useless bound on a length.
    fn facts(&mut self, part: Term, assumptions: Assumptions) -> Vec<Term> {
        let mut facts = self.invariants.get(&part).cloned().unwrap_or_default();
        facts.extend(assumptions.non_negative);
        let (low, high) = self.terms.range(part);
        if low >= 0 || matches!(self.terms.node(part), Node::Op(..)) {
            facts.push(part);
        } else if high <= 0 {
            facts.push(self.terms.times(part, -1));
        }
        if let Node::Op(op, a, b) = *self.terms.node(part) {
            match (op, self.terms.as_constant(b)) {
                (Op::And, _) => facts.extend([self.terms.sub(a, part), self.terms.sub(b, part)]),
                (Op::Div, Some(divisor @ 1..)) => {
                    facts.push(self.terms.add_scaled(a, part, -divisor))
                }
                (Op::Rem, _) => {
                    let rest = self.terms.sub(b, part);
                    facts.push(self.terms.plus(rest, -1));
                }
                _ => {}
            }
            if matches!(op, Op::Div | Op::Shr) {
                facts.push(self.terms.sub(a, part));
            }
            // Likewise drop bounds that only come from truncation to a narrower type.
            facts.retain(|fact| {
                self.terms.parts(*fact).1.len() > 1 || self.terms.parts(*fact).0 < i32::MAX.into()
            });
        }
        for cond in self.tests_of(part) {
            let holds = self.conds.implies(assumptions.path, cond);
            if !holds && self.conds.and(assumptions.path, cond) != NEVER {
                continue;
            }
            let test = self.tests[&self.conds.top(cond)];
            let (term, opposite) = (test.term(), self.terms.times(test.term(), -1));
            match (test, holds) {
                (Test::Zero(_), true) => facts.extend([term, opposite]),
                (Test::Zero(_), false) if self.terms.range(term).0 == 0 => {
                    facts.push(self.terms.plus(term, -1))
                }
                (Test::Zero(_), false) => facts.extend(self.until.get(&cond)),
                (Test::Negative(_), true) => facts.push(self.terms.plus(opposite, -1)),
                (Test::Negative(_), false) => facts.push(term),
            }
        }
        facts
            .into_iter()
            .map(|fact| self.terms.strip_wraps(fact))
            .collect()
    }
}
