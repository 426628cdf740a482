// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Collects what an engine must report to the host: which nodes its guest holds, and that a new
//! checkpoint is due.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex};

use devfile_base::sys::Locked;

#[derive(Default)]
struct Report {
    /// Incremented at each change.
    sequence: u64,
    /// The last sequence number whose checkpoint the relay has stored. `None` if checkpoints are
    /// off.
    stored: Option<u64>,
    /// The ids of the nodes that the guest holds.
    held: BTreeSet<u32>,
    /// The number of live `TurnGuard`s. No checkpoint is possible while there are any.
    turn_guards: usize,
    is_closed: bool,
}

/// The engine records changes here, and the worker waits for them with [`Self::next`].
#[derive(Default)]
pub struct HostNotifier {
    report: Mutex<Report>,
    changed: Condvar,
}

impl HostNotifier {
    /// Applies `change`. If it returns true, wakes the caller of [`Self::next`].
    fn update(&self, change: impl FnOnce(&mut Report) -> bool) {
        let mut report = self.report.locked();
        if change(&mut report) {
            report.sequence += 1;
            self.changed.notify_all();
        }
    }

    pub(crate) fn set_held(&self, node: u32, is_held: bool) {
        self.update(|report| match is_held {
            true => report.held.insert(node),
            false => report.held.remove(&node),
        });
    }

    /// Notes that state which belongs in a checkpoint has changed.
    pub(crate) fn checkpoint_changed(&self) {
        self.update(|report| report.stored.is_some());
    }

    /// Makes [`Self::next`] return, although nothing here has changed.
    pub fn announce(&self) {
        self.update(|_| true);
    }

    pub(crate) fn count_turn_guards(&self, change: isize) {
        self.update(|report| {
            report.turn_guards = report.turn_guards.saturating_add_signed(change);
            report.stored.is_some()
        });
    }

    pub(crate) fn has_turn_guards(&self) -> bool {
        self.report.locked().turn_guards > 0
    }

    pub(crate) fn close(&self) {
        self.update(|report| !std::mem::replace(&mut report.is_closed, true));
    }

    pub(crate) fn enable_checkpoints(&self) {
        self.update(|report| report.stored.replace(0).is_none());
    }

    /// Acknowledges the sequence number `known`, and waits for a later one. Returns that number and
    /// the held nodes, or `None` once the engine is closed.
    pub fn next(&self, known: u64) -> Option<(u64, BTreeSet<u32>)> {
        if let Some(stored) = &mut self.report.locked().stored {
            *stored = known;
            self.changed.notify_all();
        }
        let is_new = |report: &Report| report.sequence != known;
        let report = self.report.locked_when(&self.changed, is_new);
        (!report.is_closed).then(|| (report.sequence, report.held.clone()))
    }

    /// Waits until the relay has stored a checkpoint with every change so far. A guest must not
    /// learn of a change that a crash of the driver VM could still undo.
    pub fn wait_until_stored(&self) {
        let sequence = self.report.locked().sequence;
        drop(self.report.locked_when(&self.changed, |report| {
            report.is_closed || report.stored.is_none_or(|stored| stored >= sequence)
        }));
    }
}
