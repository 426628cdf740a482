// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Splits a field's rule into `if` cases, by the tag and flag fields that decide how the driver
//! uses the field.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::Drafter;
use super::buffer_tree::Use;
use super::scope::{Scope, number, to_fields};
use crate::ir::Op;
use crate::logic::{ALWAYS, Cond, NEVER, Node, Term, Test, Variable};
use crate::symex::{Result, fail};

const MAX_CASES: usize = 400;

/// The lines of a rule.
pub type Lines = Vec<String>;

#[derive(PartialEq)]
pub enum Cases {
    Always(Lines),
    /// The first case applies if the term is 0, and the second otherwise.
    If(Term, Box<[Cases; 2]>),
}

/// Writes the rule for one case, given the indices of the uses that occur in it, and its condition.
pub type Describe<'d, 'm, 'p, 'a> =
    dyn FnMut(&mut Drafter<'m, 'p, 'a>, &[usize], Cond) -> Result<Lines> + 'd;

pub fn indented(lines: Lines) -> impl Iterator<Item = String> {
    lines.into_iter().map(|line| format!("    {line}"))
}

impl<'m, 'p, 'a> Drafter<'m, 'p, 'a> {
    /// Whether `term == 0` can be written as a test in a spec. The term must be a field, or some
    /// bits of a field, minus a constant that fits the field whether that is signed or unsigned.
    fn is_tag(&self, term: Term, scope: &Scope) -> bool {
        let terms = &self.executor.logic.terms;
        let (constant, parts) = terms.parts(term);
        let [(tested, 1)] = parts[..] else {
            return false;
        };
        let (field, limit) = match *terms.node(tested) {
            Node::Op(Op::And, field, mask) if terms.is_constant(mask) => {
                (field, terms.range(mask).1)
            }
            _ => (tested, terms.range(tested).1 / 2),
        };
        matches!(terms.node(field), Node::Field { .. })
            && (0..=limit).contains(&-constant)
            && scope.render(terms, tested).is_some()
    }

    /// Projects `cond` onto its tests of tag fields, which are named relative to the use `seen_by`.
    /// The result holds for the tag values with which `cond` can hold.
    pub(super) fn project_to_tags(&mut self, cond: Cond, seen_by: &Use, scope: &Scope) -> Cond {
        let mut tags = FxHashMap::default();
        for variable in self.executor.logic.conds.variables(cond) {
            let logic = &mut self.executor.logic;
            let Some(Test::Zero(term)) = logic.tests.get(&variable).copied() else {
                continue;
            };
            let term = to_fields(&mut logic.terms, term, &seen_by.elements);
            let term = logic
                .terms
                .replace(term, &|terms, part| match *terms.node(part) {
                    Node::Wrap(int, inner) if terms.range(inner) == (0, int.mask()) => Some(inner),
                    _ => None,
                });
            if self.is_tag(term, scope) {
                tags.insert(variable, self.executor.logic.zero(term));
            }
        }
        self.executor.logic.conds.project(cond, &tags)
    }

    fn tested(&self, variable: Variable) -> (Term, i128) {
        let logic = &self.executor.logic;
        let (constant, parts) = logic.terms.parts(logic.tests[&variable].term());
        (parts[0].0, -constant)
    }

    /// The condition that no field equals two different constants at once.
    fn possible(&mut self, variables: &[Variable]) -> Cond {
        let (mut possible, mut taken) = (ALWAYS, FxHashMap::default());
        for variable in variables {
            let earlier = taken.entry(self.tested(*variable).0).or_insert(NEVER);
            let conds = &mut self.executor.logic.conds;
            let this = conds.variable(*variable);
            let both = conds.and(this, *earlier);
            (possible, *earlier) = (conds.without(possible, both), conds.or(*earlier, this));
        }
        possible
    }

    /// Writes a field's rule, with as few cases as possible. Tag values for which the call fails
    /// without using the field are don't-cares. `counts` are the length fields, which need no
    /// separate case for 0.
    pub(super) fn cases(
        &mut self,
        uses: &[Use],
        scope: &Scope,
        counts: &[Term],
        describe: &mut Describe<'_, 'm, 'p, 'a>,
    ) -> Result<Lines> {
        let (mut whens, mut care) = (Vec::new(), NEVER);
        for each in uses {
            let when = self.project_to_tags(each.assumptions.path, each, scope);
            let continues = self.continues(each);
            let continues = self.project_to_tags(continues, each, scope);
            care = self.executor.logic.conds.any([care, when, continues]);
            whens.push(when);
        }
        let all = whens.iter().chain([&care]);
        let all = all.flat_map(|cond| self.executor.logic.conds.variables(*cond));
        let variables = all.sorted_unstable().dedup().collect_vec();
        let possible = self.possible(&variables);
        care = self.executor.logic.conds.and(care, possible);

        let mut needed = Vec::new();
        for variable in variables {
            let (field, value) = self.tested(variable);
            let conds = &mut self.executor.logic.conds;
            let (mut loose, mut is_needed) = (Vec::new(), false);
            for when in &whens {
                let cared = conds.and(*when, care);
                let either = conds.assume(cared, variable, None);
                let widened = conds.and(either, care);
                is_needed |= widened != cared;
                loose.push(either);
            }
            if is_needed && !(value == 0 && counts.contains(&field)) {
                needed.push(variable);
            } else {
                (whens, care) = (loose, conds.assume(care, variable, None));
            }
        }
        let mut budget = MAX_CASES;
        match self.split(&needed, &whens, care, &mut budget, describe)? {
            Some(cases) => Ok(self.lines(cases, scope)),
            None => fail(&uses[0].location, "a field's use has too many cases"),
        }
    }

    /// Builds the decision tree. `case` is the conjunction of the tests so far, without the
    /// don't-cares. Returns `None` if there are too many cases.
    fn split(
        &mut self,
        variables: &[Variable],
        whens: &[Cond],
        case: Cond,
        budget: &mut usize,
        describe: &mut Describe<'_, 'm, 'p, 'a>,
    ) -> Result<Option<Cases>> {
        let conds = &mut self.executor.logic.conds;
        let active: Vec<_> = (0..whens.len())
            .filter(|at| conds.and(whens[*at], case) != NEVER)
            .collect();
        let is_decided = active.iter().all(|at| conds.implies(case, whens[*at]));
        let Some((&variable, rest)) = variables.split_first().filter(|_| !is_decided) else {
            *budget = budget.saturating_sub(1);
            return Ok(Some(Cases::Always(describe(self, &active, case)?)).filter(|_| *budget > 0));
        };
        let test = conds.variable(variable);
        let arms = conds.split(case, test);
        if arms.contains(&NEVER) {
            return self.split(rest, whens, case, budget, describe);
        }
        let Some(then) = self.split(rest, whens, arms[0], budget, describe)? else {
            return Ok(None);
        };
        let otherwise = self.split(rest, whens, arms[1], budget, describe)?;
        let term = self.executor.logic.tests[&variable].term();
        Ok(otherwise.map(|otherwise| match then == otherwise {
            true => then,
            false => Cases::If(term, [then, otherwise].into()),
        }))
    }

    fn lines(&self, mut cases: Cases, scope: &Scope) -> Lines {
        let terms = &self.executor.logic.terms;
        // In consecutive tests of one field, values with the same rule share an arm.
        let mut arms: Vec<(Term, Vec<i128>, Cases)> = Vec::new();
        let last = loop {
            let (test, [then, otherwise]) = match cases {
                Cases::Always(lines) => break lines,
                Cases::If(test, arms) => (test, *arms),
            };
            let (constant, parts) = terms.parts(test);
            let mut run = arms.iter_mut().rev().take_while(|arm| arm.0 == parts[0].0);
            match run.find(|arm| arm.2 == then) {
                Some(arm) => arm.1.push(-constant),
                None => arms.push((parts[0].0, vec![-constant], then)),
            }
            cases = otherwise;
        };
        if arms.is_empty() {
            return last;
        }
        let mut lines = Lines::new();
        for (field, values, then) in arms {
            let field = scope.render(terms, field).unwrap_or_default();
            let values: Vec<_> = values.into_iter().map(number).collect();
            let test = match &values[..] {
                [value] => format!("{field} == {value}"),
                _ => format!("{field} in ({})", values.join(", ")),
            };
            let start = if lines.is_empty() { "if" } else { "} else if" };
            lines.push(format!("{start} {test} {{"));
            lines.extend(indented(self.lines(then, scope)));
        }
        lines.push("} else {".to_owned());
        lines.extend(indented(last));
        lines.push("}".to_owned());
        lines
    }
}
