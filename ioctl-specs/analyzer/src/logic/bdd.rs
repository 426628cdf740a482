// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Boolean conditions, as binary decision diagrams (BDDs). The newest variable is at the root, so
//! adding a branch to a path condition adds one node.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cond(u32);

pub const NEVER: Cond = Cond(0);
pub const ALWAYS: Cond = Cond(1);

/// Variables are numbered from 1. The two leaves have the number 0.
pub type Variable = u32;

/// A variable, and the conditions that remain if it is true and if it is false.
type Decision = (Variable, Cond, Cond);

pub struct Conds {
    decisions: Vec<Decision>,
    numbers: FxHashMap<Decision, Cond>,
    /// A direct-mapped cache of `choose`: its three operands, and the result.
    recent: Vec<[Cond; 4]>,
    variables: Variable,
    work: usize,
}

impl Default for Conds {
    fn default() -> Conds {
        Conds {
            decisions: vec![(0, NEVER, NEVER), (0, ALWAYS, ALWAYS)],
            numbers: FxHashMap::default(),
            recent: vec![[NEVER; 4]; 1 << 18],
            variables: 0,
            work: 0,
        }
    }
}

impl Conds {
    /// Whether the limits on nodes or work have been passed. From then on, all results are
    /// meaningless.
    pub fn is_exhausted(&self) -> bool {
        self.decisions.len() > 5_000_000 || self.work > 20_000_000
    }

    fn decide(&mut self, variable: Variable, then: Cond, otherwise: Cond) -> Cond {
        if then == otherwise {
            return then;
        }
        let decision = (variable, then, otherwise);
        *self.numbers.entry(decision).or_insert_with(|| {
            self.decisions.push(decision);
            Cond(u32::try_from(self.decisions.len() - 1).unwrap_or(0))
        })
    }

    /// A new variable, which is independent of all other conditions.
    pub fn fresh(&mut self) -> Cond {
        self.variables += 1;
        self.decide(self.variables, ALWAYS, NEVER)
    }

    pub fn variable_count(&self) -> Variable {
        self.variables
    }

    pub fn work(&self) -> usize {
        self.work
    }

    pub fn top(&self, cond: Cond) -> Variable {
        let (variable, ..) = self.decisions[cond.0 as usize];
        variable
    }

    fn branches(&self, cond: Cond, variable: Variable) -> (Cond, Cond) {
        match self.decisions[cond.0 as usize] {
            (top, then, otherwise) if top == variable => (then, otherwise),
            _ => (cond, cond),
        }
    }

    /// If-then-else, the operation from which all the others are built.
    pub fn choose(&mut self, test: Cond, then: Cond, otherwise: Cond) -> Cond {
        let then = if then == test { ALWAYS } else { then };
        let otherwise = if otherwise == test { NEVER } else { otherwise };
        if test == ALWAYS || then == otherwise {
            return then;
        } else if test == NEVER {
            return otherwise;
        } else if (then, otherwise) == (ALWAYS, NEVER) {
            return test;
        }
        let mix = |hash: u32, cond: Cond| (hash.rotate_left(13) ^ cond.0).wrapping_mul(0x9e37_79b1);
        let slot = (mix(mix(mix(0, test), then), otherwise) >> 14) as usize;
        let [a, b, c, result] = self.recent[slot];
        if (a, b, c) == (test, then, otherwise) {
            return result;
        }
        self.work += 1;
        if self.is_exhausted() {
            return NEVER;
        }
        let top = self.top(test).max(self.top(then)).max(self.top(otherwise));
        let [a, b, c] = [test, then, otherwise].map(|cond| self.branches(cond, top));
        let (high, low) = (self.choose(a.0, b.0, c.0), self.choose(a.1, b.1, c.1));
        let result = self.decide(top, high, low);
        self.recent[slot] = [test, then, otherwise, result];
        result
    }

    pub fn and(&mut self, a: Cond, b: Cond) -> Cond {
        self.choose(a, b, NEVER)
    }

    pub fn or(&mut self, a: Cond, b: Cond) -> Cond {
        self.choose(a, ALWAYS, b)
    }

    pub fn not(&mut self, cond: Cond) -> Cond {
        self.choose(cond, NEVER, ALWAYS)
    }

    /// `a` and not `b`.
    pub fn without(&mut self, a: Cond, b: Cond) -> Cond {
        self.choose(b, NEVER, a)
    }

    /// The parts of `cond` in which `test` holds, and in which it does not.
    pub fn split(&mut self, cond: Cond, test: Cond) -> [Cond; 2] {
        [self.and(cond, test), self.without(cond, test)]
    }

    /// Splits the condition for one more alternative off `rest`. The last one takes all of `rest`.
    pub fn alternative(&mut self, rest: &mut Cond, is_last: bool) -> Cond {
        let chosen = if is_last { ALWAYS } else { self.fresh() };
        let taken;
        [taken, *rest] = self.split(*rest, chosen);
        taken
    }

    pub fn implies(&mut self, a: Cond, b: Cond) -> bool {
        self.without(a, b) == NEVER
    }

    pub fn any(&mut self, conds: impl IntoIterator<Item = Cond>) -> Cond {
        conds
            .into_iter()
            .fold(NEVER, |all, cond| self.or(all, cond))
    }

    pub fn variable(&mut self, variable: Variable) -> Cond {
        self.decide(variable, ALWAYS, NEVER)
    }

    /// The variables on which `cond` depends, in ascending order.
    pub fn variables(&self, cond: Cond) -> Vec<Variable> {
        let (mut seen, mut queue, mut variables) = (FxHashSet::default(), vec![cond], Vec::new());
        while let Some(cond) = queue.pop() {
            let (variable, then, otherwise) = self.decisions[cond.0 as usize];
            if variable != 0 && seen.insert(cond) {
                variables.push(variable);
                queue.extend([then, otherwise]);
            }
        }
        variables.into_iter().sorted_unstable().dedup().collect()
    }

    /// Substitutes conditions for variables. Variables that are not in `with` are existentially
    /// quantified.
    pub fn project(&mut self, cond: Cond, with: &FxHashMap<Variable, Cond>) -> Cond {
        self.project_once(cond, with, &mut FxHashMap::default())
    }

    fn project_once(
        &mut self,
        cond: Cond,
        with: &FxHashMap<Variable, Cond>,
        done: &mut FxHashMap<Cond, Cond>,
    ) -> Cond {
        let (variable, then, otherwise) = self.decisions[cond.0 as usize];
        if variable == 0 {
            return cond;
        } else if let Some(result) = done.get(&cond) {
            return *result;
        }
        let then = self.project_once(then, with, done);
        let otherwise = self.project_once(otherwise, with, done);
        let result = match with.get(&variable) {
            Some(test) => self.choose(*test, then, otherwise),
            None => self.or(then, otherwise),
        };
        done.insert(cond, result);
        result
    }

    /// Substitutes `value` for one variable, or with `None` quantifies that variable existentially.
    pub fn assume(&mut self, cond: Cond, variable: Variable, value: Option<Cond>) -> Cond {
        let others = self.variables(cond).into_iter();
        let others = others.filter(|other| *other != variable);
        let mut with: FxHashMap<_, _> = others.map(|other| (other, self.variable(other))).collect();
        with.extend(value.map(|value| (variable, value)));
        self.project(cond, &with)
    }
}
