// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Executes a loop as a single iteration that represents all of them.
//!
//! Trial iterations run until they reach a fixed point in the set of cells that the loop changes.
//! For the final iteration, `induction` gives each of those cells a value in terms of the iteration
//! count.

use rustc_hash::FxHashMap;

use super::induction::{COUNT, Cell, CellUpdate};
use super::memory::{Data, Pointer, Source, Storage, UNBOUNDED, Write};
use super::{Executor, LoopConditions, Result, Value};
use crate::ir::{Int, Label, Statement};
use crate::logic::{Cond, NEVER, Range, Term};

const MAX_TRIALS: usize = 8;

/// What the loop changes in objects that existed before it.
#[derive(Default)]
struct LoopEffects {
    cells: Vec<Cell>,
    extents: Vec<(usize, Range)>,
}

/// Appends the `items` that `list` lacks, and returns whether there were any.
fn add_new<T: Copy + PartialEq>(list: &mut Vec<T>, items: &[T]) -> bool {
    let known = list.len();
    let new: Vec<_> = items.iter().filter(|item| !list.contains(item)).collect();
    list.extend(new);
    list.len() > known
}

impl LoopEffects {
    /// Returns whether anything was added.
    fn add(&mut self, more: &LoopEffects) -> bool {
        add_new(&mut self.cells, &more.cells) | add_new(&mut self.extents, &more.extents)
    }
}

/// The state before a loop.
struct LoopEntry {
    clock: usize,
    journal: usize,
    path: Cond,
    /// The condition under which the loop is entered, including by jumps into its body.
    entered: Cond,
    pending: FxHashMap<Label, Cond>,
    result: Value,
    findings: [usize; 3],
}

impl Executor<'_, '_> {
    pub(super) fn execute_loop(&mut self, head: Label, body: &[Statement]) -> Result<()> {
        self.reach_label(head);
        let entered = self.entries(body, self.path);
        if entered == NEVER {
            return Ok(());
        }
        let start = LoopEntry {
            clock: self.tick(),
            journal: self.memory.journal.len(),
            path: self.path,
            entered,
            pending: self.frame.pending.clone(),
            result: self.frame.result.clone(),
            findings: self.findings.counts(),
        };
        let (mut effects, outer) = (self.recall_effects(body), self.iteration.take());
        // Writes through a pointer that the loop changes show up only in the final iteration.
        let mut late = LoopEffects::default();
        for _ in 0..MAX_TRIALS {
            let trial = self.run_trial(head, body, &start, &mut effects, &late)?;
            self.undo(&start);
            let Some(changes) = trial else { continue };

            let iteration = self.unknown_in(COUNT);
            self.widen(&effects.cells, &changes, iteration, entered);
            self.iteration = Some(iteration);
            let (completed, writes) = self.run_iteration(head, body, &start, &effects)?;
            self.iteration = None;
            let seen = self.effects_of(&writes);
            late.add(&seen);
            if !effects.add(&seen) {
                self.summarize_loop(&writes, iteration, LoopConditions { entered, completed });
                self.remember_effects(body, &effects);
                self.iteration = outer;
                return Ok(());
            }
            self.undo(&start);
        }
        self.fail("a loop changes more with each round")
    }

    fn entries(&mut self, body: &[Statement], path: Cond) -> Cond {
        body.iter().fold(path, |path, statement| match statement {
            Statement::Label(label) => self.logic.conds.or(
                path,
                self.frame.pending.get(label).copied().unwrap_or(NEVER),
            ),
            Statement::Loop { body, .. } => self.entries(body, path),
            _ => path,
        })
    }

    /// Starts from the locals that this loop changed last time, which saves a nested loop one
    /// trial.
    fn recall_effects(&mut self, body: &[Statement]) -> LoopEffects {
        let offset = self.logic.terms.constant(0);
        let locals = self.loop_locals.get(&body.as_ptr()).into_iter().flatten();
        let cells = locals.filter_map(|&(local, size)| {
            Some(Cell {
                object: *self.frame.locals.get(&local)?,
                offset,
                size,
            })
        });
        LoopEffects {
            cells: cells.collect(),
            extents: Vec::new(),
        }
    }

    fn remember_effects(&mut self, body: &[Statement], effects: &LoopEffects) {
        let locals = effects.cells.iter().filter_map(|cell| {
            let mut locals = self.frame.locals.iter();
            let (local, _) = locals.find(|(_, object)| **object == cell.object)?;
            (self.logic.terms.as_constant(cell.offset) == Some(0)).then_some((*local, cell.size))
        });
        self.loop_locals.insert(body.as_ptr(), locals.collect());
    }

    fn undo(&mut self, start: &LoopEntry) {
        self.roll_back(start.journal, start.clock);
        (self.path, self.frame.pending, self.frame.result) =
            (start.path, start.pending.clone(), start.result.clone());
        let [accesses, transfers, descriptors] = start.findings;
        self.findings.accesses.truncate(accesses);
        self.findings.descriptor_transfers.truncate(transfers);
        self.findings.new_descriptors.truncate(descriptors);
    }

    /// Executes the body once. Returns the condition under which the loop continues, and the writes
    /// on that path to objects that existed before the loop.
    fn run_iteration(
        &mut self,
        head: Label,
        body: &[Statement],
        start: &LoopEntry,
        effects: &LoopEffects,
    ) -> Result<(Cond, Vec<(usize, Write)>)> {
        for (object, extent) in &effects.extents {
            self.havoc(*object, *extent, start.entered);
        }
        let first = self.memory.journal.len();
        self.execute(body)?;
        let completed = self.frame.pending.remove(&head).unwrap_or(NEVER);
        let (mut writes, mut later) = (Vec::new(), FxHashMap::<usize, usize>::default());
        for &object in self.memory.journal[first..].iter().rev() {
            if self.is_older(object, start.clock) {
                let log = &self.memory.objects[object].log;
                let later = later.entry(object).or_default();
                *later += 1;
                let write = &log[log.len() - *later];
                if self.logic.conds.and(write.path, completed) != NEVER {
                    writes.push((object, write.clone()));
                }
            }
        }
        Ok((completed, writes))
    }

    fn effects_of(&self, writes: &[(usize, Write)]) -> LoopEffects {
        let mut effects = LoopEffects::default();
        for &(object, ref write) in writes {
            let Write { offset, end, .. } = *write;
            let start = self.logic.terms.as_constant(offset);
            let end = match (&write.data, start) {
                (&Data::Scalar(size, _), Some(_)) => {
                    let cell = Cell {
                        object,
                        offset,
                        size,
                    };
                    add_new(&mut effects.cells, &[cell]);
                    continue;
                }
                (Data::Scalar(..) | Data::Bytes(_, Source::Caller(_)), None) => continue,
                (Data::Bytes(len, _), Some(start)) => {
                    end.min(start.saturating_add(self.logic.terms.range(*len).1))
                }
                _ => end,
            };
            let extent = (object, (start.unwrap_or(0), end.min(UNBOUNDED)));
            add_new(&mut effects.extents, &[extent]);
        }
        effects
    }

    /// Executes the body with every changed cell unknown, and returns how each cell is updated.
    /// Returns `None` if that reveals new effects, so that another trial is needed.
    fn run_trial(
        &mut self,
        head: Label,
        body: &[Statement],
        start: &LoopEntry,
        effects: &mut LoopEffects,
        late: &LoopEffects,
    ) -> Result<Option<Vec<CellUpdate>>> {
        let mut olds = Vec::new();
        for cell in &effects.cells {
            let old = self.unknown_in(Int::unsigned(cell.size).range());
            self.write(
                cell.pointer(),
                start.entered,
                Data::Scalar(cell.size, old.into()),
            );
            olds.push(old);
        }
        let (completed, writes) = self.run_iteration(head, body, start, effects)?;
        // While a counter still has its initial value, a write to `a[i]` looks like a write to
        // `a[0]`. So add newly found locals first, and find the other effects in the next trial.
        let mut seen = self.effects_of(&writes);
        let is_local = |cell: &Cell| self.storage(cell.object) == Storage::Stack;
        let is_new_local = |cell| is_local(cell) && !effects.cells.contains(cell);
        if seen.cells.iter().any(is_new_local) {
            seen.cells.retain(is_local);
            seen.extents.clear();
        }
        if effects.add(&seen) {
            return Ok(None);
        }
        let changed = effects.cells.iter().zip(olds).filter_map(|(cell, old)| {
            match seen.cells.contains(cell) {
                true => Some((*cell, self.cell_update(*cell, old, completed))),
                false => late
                    .cells
                    .contains(cell)
                    .then(|| (*cell, CellUpdate::unknown(old))),
            }
        });
        let (cells, changes) = changed.unzip();
        seen.add(late);
        *effects = LoopEffects {
            cells,
            extents: seen.extents,
        };
        Ok(Some(changes))
    }

    /// Turns the final iteration's writes to one array element into writes to every element.
    fn summarize_loop(
        &mut self,
        writes: &[(usize, Write)],
        iteration: Term,
        conditions: LoopConditions,
    ) {
        self.findings.loops.insert(iteration, conditions);
        self.logic.note_loop(iteration, conditions.completed);
        let mut summaries: Vec<((usize, Term), Write)> = Vec::new();
        for &(object, ref write) in writes.iter().rev() {
            let at = Pointer::unbounded(object, write.offset);
            let place = (object, at.offset);
            let (size, terms, copied) = match write.data {
                _ if self.logic.terms.is_constant(at.offset) => continue,
                _ if summaries.iter().any(|(known, _)| *known == place) => continue,
                Data::Scalar(size, _) => {
                    let value = self.value_at(at, size, conditions.completed);
                    (size.into(), value.terms().collect(), false)
                }
                Data::Bytes(len, Source::Caller(address)) => {
                    (self.logic.terms.range(len).1, vec![address], true)
                }
                _ => continue,
            };
            // If the index is not linear in the iteration count, any element may or may not be
            // written.
            let mut stride = self.logic.terms.factor(at.offset, iteration);
            let mut path = conditions.entered;
            let mut offset = self.logic.terms.add_scaled(at.offset, iteration, -stride);
            if stride == 0 {
                let maybe = self.logic.conds.fresh();
                stride = self.logic.terms.stride(offset);
                path = self.logic.conds.and(path, maybe);
                offset = self.logic.terms.constant(self.logic.terms.parts(offset).0);
            }
            let data = Data::Strided {
                iteration,
                stride,
                size,
                terms,
                copied,
            };
            let summary = Write {
                path,
                offset,
                data,
                ..write.clone()
            };
            summaries.push((place, summary));
        }
        for ((object, _), write) in summaries {
            self.memory.record(object, write);
        }
    }
}
