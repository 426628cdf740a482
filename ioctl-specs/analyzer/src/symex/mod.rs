// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Symbolic execution of an ioctl handler, along all of its paths at once.
//!
//! Paths are merged, never forked, so there is only one state. `path` is the path condition: it
//! holds when the current statement is reached. Each write to memory is guarded by the path
//! condition under which it was made. A jump therefore only moves part of the path condition to its
//! label.

mod call_summary;
mod calls;
mod escape;
mod exit_checks;
mod expr;
mod induction;
mod intrinsics;
mod loops;
mod memory;
mod reaching_writes;
mod value;

use std::collections::BTreeSet;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Function, Initializer, Label, Location, Name, Statement, Type};
use crate::logic::{ALWAYS, Cond, Logic, NEVER, Node, Term};
use crate::program::Program;
use memory::{Memory, Source, Storage};
pub use value::Value;

const MAX_STEPS: usize = 3_000_000;

/// Why no rule can be derived for a command.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{location}: {reason}")]
pub struct AnalysisError {
    pub location: Location,
    pub reason: String,
}

pub type Result<T> = std::result::Result<T, AnalysisError>;

pub fn fail<T>(location: &Location, reason: impl Into<String>) -> Result<T> {
    let (location, reason) = (location.clone(), reason.into());
    Err(AnalysisError { location, reason })
}

/// A copy from or to the caller's memory.
#[derive(Clone)]
pub struct Access {
    pub address: Term,
    pub len: Term,
    pub dir: u32,
    pub path: Cond,
    pub location: Location,
    /// The kernel buffer of the copy: an object, and an offset in it.
    pub object: Option<(usize, Term)>,
    /// The bytes of that object that remain after the copy, which are assumed to be at least 0.
    pub room: Option<Term>,
}

/// A descriptor that the driver takes from the caller, or returns to it.
#[derive(Clone)]
pub struct DescriptorTransfer {
    /// The descriptor's address in the caller's memory. `None` means that it is the argument
    /// itself.
    pub address: Option<Term>,
    pub is_new: bool,
    pub path: Cond,
    pub location: Location,
}

/// A test of the command for equality.
pub struct Comparison {
    pub test: Cond,
    pub path: Cond,
    pub location: Location,
}

#[derive(Clone, Copy)]
pub struct LoopConditions {
    /// `entered` holds when the loop is reached, and `completed` when an iteration leads to
    /// another.
    pub entered: Cond,
    pub completed: Cond,
}

#[derive(Default)]
pub struct Findings {
    pub accesses: Vec<Access>,
    pub descriptor_transfers: Vec<DescriptorTransfer>,
    pub new_descriptors: Vec<(Term, Location)>,
    pub returned_descriptors: FxHashSet<Term>,
    pub comparisons: Vec<Comparison>,
    /// Keyed by the term for the loop's iteration count.
    pub loops: FxHashMap<Term, LoopConditions>,
    /// The caller's values that the driver has used as pointers, with the types that they pointed
    /// to.
    pub pointers: FxHashMap<Term, Vec<Type>>,
    /// Functions that could not be analysed, and were passed values that could be descriptors.
    /// While commands are being discovered, the places that may hide further commands.
    pub opaque_calls: BTreeSet<String>,
    /// Where the driver stores 64-bit integers from the caller in memory that outlives the call.
    pub kept: BTreeSet<Location>,
    pub uses_argument: bool,
    pub result: Value,
}

impl Findings {
    /// The number of findings of each kind that a spec must describe.
    fn counts(&self) -> [usize; 3] {
        [
            self.accesses.len(),
            self.descriptor_transfers.len(),
            self.new_descriptors.len(),
        ]
    }
}

#[derive(Default)]
struct Frame {
    function: Option<Rc<Function>>,
    locals: FxHashMap<usize, usize>,
    /// For each label not yet reached, the condition under which earlier code jumps to it.
    pending: FxHashMap<Label, Cond>,
    /// The locals, as objects, whose targets are freed when the function returns.
    to_free: Vec<usize>,
    result: Value,
}

pub struct Executor<'p, 'a> {
    pub logic: Logic,
    pub findings: Findings,
    program: &'p mut Program<'a>,
    /// The command is symbolic, in order to discover the commands. Calls are then followed for the
    /// command's sake, and not for the caller's data.
    is_discovering: bool,
    memory: Memory,
    path: Cond,
    frame: Frame,
    stack: Vec<Name>,
    location: Location,
    /// Inside a model, `location` stays at the driver's call, so that messages point into the
    /// driver.
    in_model: bool,
    /// How many calls on the stack were followed only because of `Taint::Narrow` arguments.
    narrow_depth: usize,
    /// The iteration count of the innermost loop. `in_loop_test` is set while that loop's own
    /// condition is being evaluated.
    iteration: Option<Term>,
    in_loop_test: bool,
    /// For each loop, the locals and their sizes that earlier executions of it have changed.
    loop_locals: FxHashMap<*const Statement, Vec<(usize, u8)>>,
    /// The amount of BDD work at which the current call is abandoned, unless the counts of findings
    /// have changed from those given here.
    call_budget: Option<(usize, [usize; 3])>,
    clock: usize,
    steps: usize,
}

impl<'p, 'a> Executor<'p, 'a> {
    pub fn new(program: &'p mut Program<'a>) -> Self {
        Executor {
            logic: Logic::default(),
            findings: Findings::default(),
            program,
            is_discovering: false,
            memory: Memory::default(),
            path: ALWAYS,
            frame: Frame::default(),
            stack: Vec::new(),
            location: Location::default(),
            in_model: false,
            narrow_depth: 0,
            iteration: None,
            in_loop_test: false,
            loop_locals: FxHashMap::default(),
            call_budget: None,
            clock: 1,
            steps: 0,
        }
    }

    /// Executes `handler(file, command, argument)` under the condition `path`, and adds to the
    /// findings.
    pub fn run(&mut self, handler: &Name, command: Term, path: Cond) -> Result<()> {
        self.is_discovering = *self.logic.terms.node(command) == Node::Command;
        self.path = path;
        let argument = self.logic.terms.intern(Node::Argument);
        let arguments = [
            self.unknown(&Type::Void),
            Value::from(command),
            Value::from(argument),
        ];
        let function = self.program.definitions.functions[handler].clone();
        let result = self.enter(handler, &function, &arguments)?;
        for (guard, term) in result.0 {
            let guard = self.logic.conds.and(guard, self.path);
            self.findings.result.add(&mut self.logic.conds, guard, term);
        }
        self.check_budget()?;
        if self.is_discovering {
            Ok(())
        } else {
            self.check_exit_state()
        }
    }

    /// The types through which the driver has accessed `object`, each with its offset.
    pub fn views(&self, object: usize) -> &[(Term, Type)] {
        &self.memory.objects[object].views
    }

    /// Advances the logical clock, which orders objects and makes each unknown term distinct.
    fn tick(&mut self) -> usize {
        self.clock += 1;
        self.clock
    }

    fn fail<T>(&self, reason: impl Into<String>) -> Result<T> {
        fail(&self.location, reason)
    }

    pub fn check_budget(&self) -> Result<()> {
        match self.steps > MAX_STEPS
            || self.logic.conds.is_exhausted()
            || self.is_over_call_budget()
        {
            true => self.fail("there are too many paths to follow"),
            false => Ok(()),
        }
    }

    /// The part of the current path on which `guard` holds.
    fn path_where(&mut self, guard: Cond) -> Cond {
        self.logic.conds.and(self.path, guard)
    }

    fn move_to(&mut self, location: &Location) {
        if !self.in_model {
            self.location = location.clone();
        }
    }

    fn jump(&mut self, label: Label, when: Cond) {
        let function = self.frame.function.as_ref();
        let label = function.map_or(label, |function| function.labels[label]);
        let taken;
        [taken, self.path] = self.logic.conds.split(self.path, when);
        if taken != NEVER {
            let pending = self.frame.pending.entry(label).or_insert(NEVER);
            *pending = self.logic.conds.or(*pending, taken);
        }
    }

    fn reach_label(&mut self, label: Label) {
        if let Some(pending) = self.frame.pending.remove(&label) {
            self.path = self.logic.conds.or(self.path, pending);
        }
    }

    fn execute(&mut self, code: &[Statement]) -> Result<()> {
        for statement in code {
            match statement {
                Statement::Label(label) => self.reach_label(*label),
                Statement::Loop { head, body } => self.execute_loop(*head, body)?,
                _ if self.path == NEVER => {}
                _ if self.is_discovering => {
                    // Ignore the error. It affects only some commands, and recurs when each of
                    // those is executed.
                    let path = self.path;
                    if self.execute_statement(statement).is_err() {
                        self.check_budget()?;
                        (self.path, self.in_model) = (path, false);
                    }
                }
                _ => self.execute_statement(statement)?,
            }
        }
        Ok(())
    }

    fn execute_statement(&mut self, statement: &Statement) -> Result<()> {
        self.steps += 1;
        self.check_budget()?;
        match statement {
            Statement::Evaluate(expr) => _ = self.evaluate(expr)?,
            Statement::Line(location) => self.move_to(location),
            Statement::Declare {
                local,
                ty,
                initializer,
            } => {
                let object = self.new_object(Storage::Stack);
                self.frame.locals.insert(*local, object);
                self.initialize(object, ty, initializer.as_ref())?;
            }
            Statement::FreeOnReturn(local) => {
                self.frame.to_free.extend(self.frame.locals.get(local))
            }
            Statement::Jump(label) => self.jump(*label, ALWAYS),
            Statement::JumpUnless {
                condition,
                label,
                ends_loop,
            } => {
                let outer = std::mem::replace(&mut self.in_loop_test, *ends_loop);
                let holds = self.condition(condition)?;
                self.in_loop_test = outer;
                let fails = self.logic.conds.not(holds);
                self.jump(*label, fails);
            }
            Statement::Switch {
                value,
                cases,
                default,
            } => {
                let (value, reached) = (self.evaluate(value)?, self.path);
                for case in cases {
                    self.move_to(&case.location);
                    let matches = self.is_within(&value, case.values, reached);
                    self.jump(case.label, matches);
                }
                self.jump(*default, ALWAYS);
            }
            Statement::Return(value) => {
                let value = match value {
                    Some(value) => self.evaluate(value)?,
                    None => self.number(0),
                };
                self.return_value(&value);
            }
            Statement::Label(_) | Statement::Loop { .. } => {}
        }
        Ok(())
    }

    fn return_value(&mut self, value: &Value) {
        for (guard, term) in &value.0 {
            let guard = self.path_where(*guard);
            self.frame.result.add(&mut self.logic.conds, guard, *term);
        }
        self.path = NEVER;
    }

    fn initialize(&mut self, object: usize, ty: &Type, values: Option<&Initializer>) -> Result<()> {
        let start = self.address_of(object);
        self.view(&start, ty);
        if values.is_some() && ty.is_aggregate() {
            let len = self.number(ty.size());
            self.fill(&start, &len, Source::Zero)?;
        }
        for (offset, expr) in values.into_iter().flatten() {
            let (value, address) = (self.evaluate(expr)?, self.offset_by(&start, *offset));
            self.store(&address, &value, &expr.ty)?;
        }
        Ok(())
    }
}
