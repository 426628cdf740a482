// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Symbolic values, and arithmetic and comparisons on them. A value is a set of terms, each guarded
//! by the condition under which it applies.

use super::{Comparison, Executor};
use crate::ir::{Int, Op, Type};
use crate::logic::{ALWAYS, Cond, Conds, NEVER, Node, Range, Term, Terms, on};

/// When a value has more terms than this, those that cannot be an address or a descriptor are
/// merged into one unknown.
const MAX_TERMS: usize = 24;
const MAX_OPERANDS: usize = 4;
const MAX_TESTS: usize = 8;
/// Higher, because a lookup in a command table gives a term for each entry.
const MAX_TERMS_IN_DISCOVERY: usize = 512;

/// Guarded terms. On the current path, exactly one of the guards holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Value(pub Vec<(Cond, Term)>);

impl From<Term> for Value {
    fn from(term: Term) -> Value {
        Value(vec![(ALWAYS, term)])
    }
}

impl Value {
    pub fn add(&mut self, conds: &mut Conds, guard: Cond, term: Term) {
        match self.0.iter_mut().find(|(_, known)| *known == term) {
            _ if guard == NEVER => {}
            Some((known, _)) => *known = conds.or(*known, guard),
            None => self.0.push((guard, term)),
        }
    }

    /// The condition under which the value has any term.
    pub fn guard(&self, conds: &mut Conds) -> Cond {
        conds.any(self.0.iter().map(|(guard, _)| *guard))
    }

    pub fn terms(&self) -> impl Iterator<Item = Term> {
        self.0.iter().map(|(_, term)| *term)
    }
}

impl Executor<'_, '_> {
    pub(super) fn number(&mut self, value: i128) -> Value {
        self.logic.terms.constant(value).into()
    }

    pub(super) fn unknown_in(&mut self, range: Range) -> Term {
        let created_at = self.tick();
        self.logic.terms.intern(Node::Unknown { created_at, range })
    }

    pub(super) fn unknown(&mut self, ty: &Type) -> Value {
        let range = match ty {
            Type::Bool => (0, 1),
            _ => ty.int().range(),
        };
        self.unknown_in(range).into()
    }

    /// A nondeterministic choice among `terms`.
    pub(super) fn any_of(&mut self, terms: &[Term]) -> Value {
        let (mut value, mut rest) = (Value::default(), ALWAYS);
        for (index, term) in terms.iter().enumerate() {
            let is_last = index + 1 == terms.len();
            let guard = self.logic.conds.alternative(&mut rest, is_last);
            value.add(&mut self.logic.conds, guard, *term);
        }
        value
    }

    /// Adds the terms of `value` to `sum`, further guarded by `path`.
    pub(super) fn merge(&mut self, sum: &mut Value, value: &Value, path: Cond) {
        for (guard, term) in &value.0 {
            let guard = self.logic.conds.and(path, *guard);
            sum.add(&mut self.logic.conds, guard, *term);
        }
    }

    pub(super) fn simplify(&mut self, mut value: Value, int: Int) -> Value {
        let most = if self.is_discovering {
            MAX_TERMS_IN_DISCOVERY
        } else {
            MAX_TERMS
        };
        for keep_constants in [true, false] {
            if value.0.len() > most {
                let (unknown, mut rest) = (self.unknown_in(int.range()), Value::default());
                for (guard, term) in value.0 {
                    let is_constant = self.logic.terms.is_constant(term);
                    let keep = self.may_be_reference(term) || (keep_constants && is_constant);
                    let term = if keep { term } else { unknown };
                    rest.add(&mut self.logic.conds, guard, term);
                }
                value = rest;
            }
        }
        if let [(guard, _)] = &mut value.0[..] {
            *guard = ALWAYS;
        }
        value
    }

    /// Whether `term` may be an address or a descriptor, and so must not be approximated.
    pub(super) fn may_be_reference(&mut self, term: Term) -> bool {
        let plain = self.logic.terms.strip_wraps(term);
        let is_reference = |part: &(Term, i128)| {
            matches!(
                self.logic.terms.node(part.0),
                Node::Address { .. } | Node::Function(_) | Node::Descriptor { .. }
            )
        };
        self.logic.terms.parts(plain).1.iter().any(is_reference)
            || self.caller_base(term).is_some()
            || self.descriptor_input(term).is_some()
    }

    pub(super) fn map(
        &mut self,
        value: &Value,
        mut change: impl FnMut(&mut Terms, Term) -> Term,
    ) -> Value {
        let mut changed = Value::default();
        for (guard, term) in &value.0 {
            let term = change(&mut self.logic.terms, *term);
            changed.add(&mut self.logic.conds, *guard, term);
        }
        changed
    }

    /// Each pair of terms that the two values can have at the same time, with its guard.
    pub(super) fn pairs(&mut self, a: &Value, b: &Value) -> Vec<(Cond, Term, Term)> {
        let mut pairs = Vec::new();
        for (one_guard, one) in &a.0 {
            for (other_guard, other) in &b.0 {
                let guard = self.logic.conds.and(*one_guard, *other_guard);
                pairs.extend((guard != NEVER).then_some((guard, *one, *other)));
            }
        }
        pairs
    }

    /// Widens a value of many constants to one unknown in their range. Otherwise each constant
    /// would give a different term, and so its own BDD variable in every later test.
    fn widen_constants(&mut self, value: &Value, other: &Value) -> Value {
        let terms = &self.logic.terms;
        let is_folded = other.terms().all(|term| terms.is_constant(term));
        let known: Option<Vec<_>> = value.terms().map(|term| terms.as_constant(term)).collect();
        let Some(mut known) = known.filter(|known| known.len() > MAX_OPERANDS && !is_folded) else {
            return value.clone();
        };
        known.sort_unstable();
        let range = (known[0], known[known.len() - 1]);
        let (any, most) = (self.unknown_in(range), self.logic.terms.constant(range.1));
        let slack = self.logic.terms.sub(most, any);
        self.logic.invariants.insert(any, vec![slack]);
        any.into()
    }

    pub(super) fn calculate(&mut self, op: Op, a: &Value, b: &Value, int: Int) -> Value {
        self.note_use(a);
        self.note_use(b);
        let (a, b) = (self.widen_constants(a, b), self.widen_constants(b, a));
        let mut result = Value::default();
        for (guard, a, b) in self.pairs(&a, &b) {
            let term = self.logic.terms.op(op, a, b);
            let term = self.logic.terms.wrap(term, int);
            result.add(&mut self.logic.conds, guard, term);
        }
        self.simplify(result, int)
    }

    pub(super) fn offset_by(&mut self, address: &Value, offset: i128) -> Value {
        self.map(address, |terms, term| terms.plus(term, offset))
    }

    pub(super) fn note_use(&mut self, value: &Value) {
        for term in value.terms() {
            let plain = self.logic.terms.strip_wraps(term);
            self.findings.uses_argument |= *self.logic.terms.node(plain) == Node::Argument;
        }
    }

    pub(super) fn boolean(&mut self, cond: Cond) -> Value {
        let (zero, one) = (self.logic.terms.constant(0), self.logic.terms.constant(1));
        match cond {
            ALWAYS => one.into(),
            NEVER => zero.into(),
            _ => Value(vec![(cond, one), (self.logic.conds.not(cond), zero)]),
        }
    }

    pub(super) fn compare(
        &mut self,
        a: &Value,
        b: &Value,
        mut test: impl FnMut(&mut Self, Term, Term) -> Cond,
    ) -> Cond {
        self.note_use(a);
        self.note_use(b);
        let pairs = self.pairs(a, b).into_iter();
        let tests: Vec<_> = pairs
            .map(|(guard, a, b)| (guard, test(self, a, b)))
            .collect();
        // A variable for each of many tests would blow up the BDD, so approximate them all by one
        // fresh variable.
        let is_open = |test: &Cond| ![ALWAYS, NEVER].contains(test);
        let open = tests.iter().filter(|(_, test)| is_open(test)).count();
        let approximation = (open > MAX_TESTS).then(|| self.logic.conds.fresh());
        let mut holds = NEVER;
        for (guard, test) in tests {
            let test = approximation.filter(|_| is_open(&test)).unwrap_or(test);
            let test = self.logic.conds.and(guard, test);
            holds = self.logic.conds.or(holds, test);
        }
        holds
    }

    /// The condition `a == b`. A test of the command is recorded, with the path condition `path`.
    pub(super) fn equal(&mut self, a: Term, b: Term, path: Cond) -> Cond {
        let difference = self.logic.terms.sub(a, b);
        let plain = self.logic.terms.strip_wraps(difference);
        // A loop that steps by 1 cannot skip its limit, so treat `i == n` as `i >= n`, which gives
        // a bound.
        if let Some(iteration) = self.iteration.filter(|_| self.in_loop_test)
            && let factor @ (1 | -1) = self.logic.terms.factor(plain, iteration)
        {
            let past_end = self.logic.terms.times(plain, factor);
            let before_end = self.logic.negative(past_end);
            return self.logic.conds.not(before_end);
        }
        let test = self.logic.zero(difference);
        if self.logic.terms.depends(difference) == on::COMMAND && test != NEVER {
            self.findings.comparisons.push(Comparison {
                test,
                path,
                location: self.location.clone(),
            });
        }
        test
    }

    pub(super) fn is_within(&mut self, value: &Value, (low, high): Range, path: Cond) -> Cond {
        if self.is_discovering && low < high {
            let each: Vec<_> = (low..=high.min(low + 255))
                .map(|one| self.is_within(value, (one, one), path))
                .collect();
            return self.logic.conds.any(each);
        }
        let (low_end, high_end) = (self.number(low), self.number(high));
        if low == high {
            return self.compare(value, &low_end, |executor, a, b| executor.equal(a, b, path));
        }
        let below = self.compare(value, &low_end, |executor, a, b| executor.logic.less(a, b));
        let above = self.compare(value, &high_end, |executor, a, b| executor.logic.less(b, a));
        let outside = self.logic.conds.or(below, above);
        self.logic.conds.not(outside)
    }

    pub(super) fn truth(&mut self, value: &Value) -> Cond {
        let is_zero = self.is_within(value, (0, 0), NEVER);
        self.logic.conds.not(is_zero)
    }

    /// If `term` may be an address in the caller's memory, returns its base: the 64-bit value from
    /// the caller to which offsets were added.
    pub fn caller_base(&mut self, term: Term) -> Option<Term> {
        if !self.logic.terms.is_wide(term) {
            return None;
        }
        let plain = self.logic.terms.strip_wraps(term);
        let terms = &self.logic.terms;
        if terms.has_address(plain) {
            return None;
        }
        let is_base = |part| {
            matches!(
                terms.node(part),
                Node::Argument | Node::Input { size: 8, .. }
            )
        };
        let parts = terms.parts(plain).1.into_iter();
        let bases = parts.filter(|&(part, factor)| factor == 1 && is_base(part));
        // Given a base and a 64-bit offset, the base is the value that was used as a pointer.
        bases
            .map(|(part, _)| part)
            .min_by_key(|part| !self.findings.pointers.contains_key(part))
    }

    /// If `term` may be a descriptor from the caller, returns the input whose low 32 bits it is.
    pub(super) fn descriptor_input(&mut self, term: Term) -> Option<Term> {
        let plain = self.logic.terms.strip_wraps(term);
        match *self.logic.terms.node(plain) {
            Node::Argument | Node::Input { size: 4.., .. } => Some(plain),
            Node::Op(Op::And, whole, mask)
                if self.logic.terms.as_constant(mask) == Some(u32::MAX.into()) =>
            {
                self.descriptor_input(whole)
            }
            _ => None,
        }
    }
}
