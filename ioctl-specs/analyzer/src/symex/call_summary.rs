// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Summarises a call that has many branches and neither accesses the caller's memory nor passes a
//! descriptor. The summary keeps the call's possible effects, and drops their conditions.
//!
//! Without summaries, the path conditions through a large subsystem would not fit in memory.

use std::rc::Rc;

use super::memory::{Data, Source, Storage, Write};
use super::{Executor, Result, Value};
use crate::ir::{Function, Name, Type};
use crate::logic::{Cond, NEVER, Variable, on};

/// A call that makes at most this many tests may be a length check, so it is not summarised.
const FEW_TESTS: Variable = 16;

/// The BDD work allowed for a call that is passed no address in the caller's memory.
const CALL_BUDGET: usize = 100_000;

/// The state before a call.
struct CallEntry {
    clock: usize,
    journal: usize,
    path: Cond,
    tests: Variable,
    findings: [usize; 3],
}

impl Executor<'_, '_> {
    /// Inlines a call. If it `may_abandon` the call, and that exceeds its budget without any
    /// finding, undoes the call's effects and returns `None`.
    pub(super) fn inline_call(
        &mut self,
        name: &Name,
        function: &Rc<Function>,
        values: &[Value],
        may_abandon: bool,
        ty: &Type,
    ) -> Result<Option<Value>> {
        let entry = CallEntry {
            clock: self.tick(),
            journal: self.memory.journal.len(),
            path: self.path,
            tests: self.logic.conds.variable_count(),
            findings: self.findings.counts(),
        };
        let outer = (self.iteration, self.narrow_depth, self.in_model);
        let work = self.logic.conds.work();
        let own_budget = may_abandon.then_some((work + CALL_BUDGET, entry.findings));
        let call_budget = std::mem::replace(&mut self.call_budget, own_budget);
        let result = self.enter(name, function, values);
        let was_abandoned = result.is_err() && self.is_over_call_budget();
        let spent = self.logic.conds.work() - work;
        self.call_budget = call_budget.map(|(limit, findings)| (limit + spent / 2, findings));
        if was_abandoned {
            self.roll_back(entry.journal, entry.clock);
            self.path = entry.path;
            (self.iteration, self.narrow_depth, self.in_model) = outer;
            return Ok(None);
        }
        Ok(Some(self.summarize_call(&entry, result?, ty)))
    }

    pub(super) fn is_over_call_budget(&self) -> bool {
        self.call_budget.is_some_and(|(limit, findings)| {
            self.logic.conds.work() > limit && self.findings.counts() == findings
        })
    }

    /// Replaces the call's writes and result by nondeterministic choices among the same values.
    fn summarize_call(&mut self, entry: &CallEntry, result: Value, ty: &Type) -> Value {
        let is_short = self.logic.conds.variable_count() - entry.tests <= FEW_TESTS;
        if is_short
            || self.is_discovering
            || self.path == NEVER
            || self.findings.counts() != entry.findings
        {
            return result;
        }
        let (returned, mut havocked) = (self.path, Vec::new());
        for (object, mut write) in self.roll_back(entry.journal, entry.clock) {
            if self.may_affect_copy(object, &write) {
                let is_certain = self.logic.conds.implies(returned, write.path);
                let maybe = if is_certain {
                    entry.path
                } else {
                    self.logic.conds.fresh()
                };
                write.path = self.logic.conds.and(entry.path, maybe);
                if let Data::Scalar(_, value) = &mut write.data {
                    *value = self.any_of(&Vec::from_iter(value.terms()));
                }
                self.memory.record(object, write);
                havocked.retain(|(other, _)| *other != object);
                continue;
            }
            let (low, high) = self.logic.terms.range(write.offset);
            let end = high.saturating_add(write.data.max_len(&self.logic.terms));
            let part = (object, (low.max(0), write.end.min(end)));
            if !havocked.contains(&part) {
                self.havoc(object, part.1, entry.path);
                havocked.push(part);
            }
        }
        self.path = entry.path;
        let any = self.unknown(ty);
        let mut terms: Vec<_> = result.terms().collect();
        terms.retain(|term| self.may_be_reference(*term));
        if terms.len() < result.0.len() {
            terms.extend(any.terms());
        }
        self.any_of(&terms)
    }

    /// Whether a write may affect a later copy, and so must be kept in the summary.
    fn may_affect_copy(&mut self, object: usize, write: &Write) -> bool {
        let is_kernels = self.storage(object) == Storage::Kernel;
        match &write.data {
            Data::Scalar(_, value) if is_kernels => {
                value.terms().any(|term| self.caller_base(term).is_some())
            }
            Data::Scalar(_, value) => value.terms().any(|term| {
                self.may_be_reference(term) || self.logic.terms.depends(term) == on::CALLER
            }),
            Data::Bytes(_, Source::Unknown(_)) => false,
            // `free` is modelled as zeroing, so this case includes it.
            Data::Bytes(_, Source::Zero) => !is_kernels,
            _ => true,
        }
    }
}
