// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The solver: symbolic integers (terms), Boolean conditions on them, and proofs of upper bounds.

mod bdd;
mod bounds;
mod term;

use rustc_hash::FxHashMap;

pub use bdd::{ALWAYS, Cond, Conds, NEVER, Variable};
pub use bounds::Assumptions;
pub use term::{MAX_SIZE, Node, Range, Term, Terms, on};

/// The predicate that a BDD variable of a [`Cond`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Test {
    Zero(Term),
    Negative(Term),
}

impl Test {
    pub fn term(self) -> Term {
        let (Test::Zero(term) | Test::Negative(term)) = self;
        term
    }

    /// Evaluates a test that depends only on the command or only on the size, which has the value
    /// `given`.
    pub fn evaluate(self, terms: &Terms, given: i128) -> Option<bool> {
        Some(match self {
            Test::Zero(term) => terms.evaluate(term, given)? == 0,
            Test::Negative(term) => terms.evaluate(term, given)? < 0,
        })
    }
}

#[derive(Default)]
pub struct Logic {
    pub terms: Terms,
    pub conds: Conds,
    pub tests: FxHashMap<Variable, Test>,
    numbers: FxHashMap<Test, Cond>,
    /// For each term, the tests whose sums contain it.
    mentions: FxHashMap<Term, Vec<Cond>>,
    /// For each term, sums that contain it and are never negative.
    pub invariants: FxHashMap<Term, Vec<Term>>,
    /// For each loop exit test, a sum that is non-negative for as long as the test is false.
    until: FxHashMap<Cond, Term>,
}

impl Logic {
    fn test(&mut self, test: Test) -> Cond {
        if let Some(cond) = self.numbers.get(&test) {
            return *cond;
        }
        let always = |value| {
            self.terms.depends(test.term()) == on::SIZE
                && (0..=MAX_SIZE).all(|size| test.evaluate(&self.terms, size) == Some(value))
        };
        let cond = if always(true) {
            ALWAYS
        } else if always(false) {
            NEVER
        } else {
            let (cond, plain) = (self.conds.fresh(), self.terms.strip_wraps(test.term()));
            self.tests.insert(self.conds.top(cond), test);
            for (part, _) in self.terms.parts(plain).1 {
                self.mentions.entry(part).or_default().push(cond);
            }
            cond
        };
        self.numbers.insert(test, cond);
        cond
    }

    pub fn tests_of(&self, term: Term) -> Vec<Cond> {
        self.mentions.get(&term).cloned().unwrap_or_default()
    }

    fn leading_sign(&self, term: Term) -> i128 {
        let (_, parts) = self.terms.parts(term);
        parts.first().map_or(1, |(_, factor)| factor.signum())
    }

    pub fn zero(&mut self, term: Term) -> Cond {
        match self.terms.range(term) {
            (0, 0) => ALWAYS,
            (1.., _) | (_, ..0) => NEVER,
            _ => {
                let divisor = self.terms.stride(term) * self.leading_sign(term);
                let reduced = self.terms.divide_exactly(term, divisor);
                reduced.map_or(NEVER, |reduced| self.test(Test::Zero(reduced)))
            }
        }
    }

    pub fn negative(&mut self, term: Term) -> Cond {
        match self.terms.range(term) {
            (0.., _) => NEVER,
            (_, ..0) => ALWAYS,
            (-1, _) => {
                let next = self.terms.plus(term, 1);
                self.zero(next)
            }
            _ if self.leading_sign(term) > 0 => self.test(Test::Negative(term)),
            _ => {
                let opposite = self.terms.times(term, -1);
                let opposite = self.terms.plus(opposite, -1);
                let cond = self.negative(opposite);
                self.conds.not(cond)
            }
        }
    }

    pub fn less(&mut self, a: Term, b: Term) -> Cond {
        let difference = self.terms.sub(a, b);
        self.negative(difference)
    }
}
