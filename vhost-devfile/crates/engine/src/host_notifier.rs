// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Collects what an engine must report to the host: which nodes its guest holds, and that a new
//! checkpoint is due.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex};

use devfile_base::sys::Locked;

#[derive(Default)]
struct Posted {
    /// Incremented at each change.
    sequence: u64,
    /// The last sequence number whose checkpoint the relay has stored. `None` if checkpoints are
    /// off.
    kept: Option<u64>,
    /// The ids of the nodes that the guest holds.
    held: BTreeSet<u32>,
    /// The number of live `TurnGuard`s. No checkpoint is possible while there are any.
    pins: usize,
    is_closed: bool,
}

/// The engine records changes here, and the worker waits for them with [`Self::next`].
#[derive(Default)]
pub struct HostNotifier {
    posted: Mutex<Posted>,
    changed: Condvar,
}

impl HostNotifier {
    /// Applies `change`. If it returns true, wakes the caller of [`Self::next`].
    fn post(&self, change: impl FnOnce(&mut Posted) -> bool) {
        let mut posted = self.posted.locked();
        if change(&mut posted) {
            posted.sequence += 1;
            self.changed.notify_all();
        }
    }

    pub fn set_held(&self, node: u32, is_held: bool) {
        self.post(|posted| match is_held {
            true => posted.held.insert(node),
            false => posted.held.remove(&node),
        });
    }

    /// Notes that state which belongs in a checkpoint has changed.
    pub fn touch(&self) {
        self.post(|posted| posted.kept.is_some());
    }

    /// Makes [`Self::next`] return, although nothing here has changed.
    pub fn announce(&self) {
        self.post(|_| true);
    }

    pub(super) fn count_pins(&self, change: isize) {
        self.post(|posted| {
            posted.pins = posted.pins.saturating_add_signed(change);
            posted.kept.is_some()
        });
    }

    pub(super) fn has_pins(&self) -> bool {
        self.posted.locked().pins > 0
    }

    pub fn close(&self) {
        self.post(|posted| !std::mem::replace(&mut posted.is_closed, true));
    }

    pub fn keep_checkpoints(&self) {
        self.post(|posted| posted.kept.replace(0).is_none());
    }

    /// Acknowledges the sequence number `known`, and waits for a later one. Returns that number and
    /// the held nodes, or `None` once the engine is closed.
    pub fn next(&self, known: u64) -> Option<(u64, BTreeSet<u32>)> {
        if let Some(kept) = &mut self.posted.locked().kept {
            *kept = known;
            self.changed.notify_all();
        }
        let is_new = |posted: &Posted| posted.sequence != known;
        let posted = self.posted.locked_when(&self.changed, is_new);
        (!posted.is_closed).then(|| (posted.sequence, posted.held.clone()))
    }

    /// Waits until the relay has stored a checkpoint with every change so far. A guest must not
    /// learn of a change that a crash of the driver VM could still undo.
    pub fn wait_until_kept(&self) {
        let sequence = self.posted.locked().sequence;
        drop(self.posted.locked_when(&self.changed, |posted| {
            posted.is_closed || posted.kept.is_none_or(|kept| kept >= sequence)
        }));
    }
}
