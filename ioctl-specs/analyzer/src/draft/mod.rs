// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Turns the findings of symbolic execution into the rule for one command.

mod buffer_tree;
mod cases;
pub mod emit;
mod length;
mod rules;
mod scope;

use std::collections::BTreeSet;
use std::rc::Rc;

use devfile_table::format::{IOC_DIR_SHIFT, IOC_SIZE_MASK, IOC_SIZE_SHIFT};
use itertools::Itertools;

use crate::commands::IoctlNumber;
use crate::ir::Name;
use crate::logic::{ALWAYS, Cond, NEVER, Node, on};
use crate::program::Program;
use crate::symex::{Executor, Result, fail};
use crate::{Command, Outcome};

struct Drafter<'m, 'p, 'a> {
    executor: &'m mut Executor<'p, 'a>,
    number: &'m IoctlNumber,
    success: Cond,
    failure: Cond,
    /// The headers that define the types which the rule names.
    headers: BTreeSet<Rc<str>>,
    notes: Vec<String>,
}

pub fn command(program: &mut Program, handler: &Name, number: IoctlNumber) -> Command {
    let mut executor = Executor::new(program);
    let ran = run(&mut executor, handler, &number);
    let is_nested = executor.findings.accesses.clone().iter().any(|access| {
        let base = executor.caller_base(access.address);
        base.is_some_and(|base| *executor.logic.terms.node(base) != Node::Argument)
    });
    let mut drafter = Drafter {
        executor: &mut executor,
        number: &number,
        success: NEVER,
        failure: NEVER,
        headers: BTreeSet::new(),
        notes: Vec::new(),
    };
    let outcome = ran.and_then(|()| drafter.outcome());
    let outcome = outcome.unwrap_or_else(|error| Outcome::Unresolved(error.to_string()));
    let Drafter { headers, notes, .. } = drafter;
    Command {
        number,
        outcome,
        is_nested,
        notes,
        headers,
    }
}

/// Executes the handler for each command in the range. They share one rule, so they are executed as
/// alternative branches of one call.
fn run(executor: &mut Executor, handler: &Name, number: &IoctlNumber) -> Result<()> {
    let mut rest = ALWAYS;
    for value in number.first..=number.last {
        let logic = &mut executor.logic;
        let mut command = logic.terms.constant(value.into());
        if number.any_size {
            let fixed = logic.terms.constant((value & !IOC_SIZE_MASK).into());
            let size = logic.terms.intern(Node::Size);
            command = logic.terms.add_scaled(fixed, size, 1 << IOC_SIZE_SHIFT);
        }
        let path = logic.conds.alternative(&mut rest, value == number.last);
        executor.run(handler, command, path)?;
    }
    Ok(())
}

impl Drafter<'_, '_, '_> {
    fn classify_results(&mut self) {
        let logic = &mut self.executor.logic;
        for &(guard, result) in &self.executor.findings.result.0 {
            let (mut negative, zero) = (logic.negative(result), logic.zero(result));
            // A kernel value that is returned only when it is not 0, as in `if (error) return
            // error`, is an errno.
            if logic.terms.depends(result) == on::KERNEL
                && negative != NEVER
                && logic.conds.and(guard, zero) == NEVER
            {
                negative = ALWAYS;
            }
            let [fails, succeeds] = logic.conds.split(guard, negative);
            let fails = logic.conds.without(fails, zero);
            self.failure = logic.conds.or(self.failure, fails);
            self.success = logic.conds.or(self.success, succeeds);
        }
    }

    fn outcome(&mut self) -> Result<Outcome> {
        self.classify_results();
        let findings = &self.executor.findings;
        if self.success == NEVER {
            return Ok(Outcome::AlwaysFails);
        }
        let kept = findings.kept.iter().map(|location| {
            format!("{location} keeps 64 bits of the caller's, taken for a number")
        });
        self.notes.extend(kept);
        if !findings.opaque_calls.is_empty() {
            let names = findings.opaque_calls.iter().join(", ");
            self.notes.push(format!(
                "numbers go to code that was not seen, and are taken for no descriptors: {names}"
            ));
        }

        let (root, by_value) = buffer_tree::build(self.executor)?;
        let is_used =
            self.executor.findings.uses_argument || self.number.first >> IOC_DIR_SHIFT != 0;
        let rule = match (root.uses.first(), by_value.is_empty()) {
            (Some(_), true) => self.argument(&root)?.join("\n"),
            (Some(copy), false) => {
                let reason = "the argument is both a pointer and a descriptor";
                return fail(&copy.location, reason);
            }
            (None, false) => "value { arg: fd in }".to_owned(),
            (None, true) if is_used => "value".to_owned(),
            (None, true) => "none".to_owned(),
        };
        self.executor.check_budget()?;
        Ok(Outcome::Resolved(rule))
    }
}
