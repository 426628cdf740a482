// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What an engine has to tell the host: which nodes its guest holds, and that a checkpoint is due.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex};

use devfile_base::sys::Locked;

#[derive(Default)]
struct Posted {
    /// Counts the changes.
    sequence: u64,
    /// The last that the relay has, once it keeps checkpoints.
    kept: Option<u64>,
    held: BTreeSet<u32>,
    pins: usize,
    is_closed: bool,
}

#[derive(Default)]
pub struct HostNotifier {
    posted: Mutex<Posted>,
    changed: Condvar,
}

impl HostNotifier {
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

    /// Something that is in a checkpoint has changed.
    pub fn touch(&self) {
        self.post(|posted| posted.kept.is_some());
    }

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

    /// Says that the reader has `known`, and waits for a later sequence and its held nodes.
    pub fn next(&self, known: u64) -> Option<(u64, BTreeSet<u32>)> {
        if let Some(kept) = &mut self.posted.locked().kept {
            *kept = known;
            self.changed.notify_all();
        }
        let is_new = |posted: &Posted| posted.sequence != known;
        let posted = self.posted.locked_when(&self.changed, is_new);
        (!posted.is_closed).then(|| (posted.sequence, posted.held.clone()))
    }

    /// A guest may learn of a change only once that would outlast a crash.
    pub fn wait_until_kept(&self) {
        let sequence = self.posted.locked().sequence;
        drop(self.posted.locked_when(&self.changed, |posted| {
            posted.is_closed || posted.kept.is_none_or(|kept| kept >= sequence)
        }));
    }
}
