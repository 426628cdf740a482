// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Where an engine's session waits for a guest, and a guest for an engine.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

use devfile_base::sys::Locked;

use crate::link::Link;

#[derive(Default)]
pub struct PendingLink {
    waiting: Mutex<Option<Arc<Link>>>,
    changed: Condvar,
}

impl PendingLink {
    pub fn enter(&self, link: Arc<Link>) {
        *self.waiting.locked() = Some(link);
        self.changed.notify_all();
    }

    /// Waits for a link, unless [`Self::give_up`] is called with the same flag.
    pub fn claim(&self, given_up: &AtomicBool, deadline: Option<Instant>) -> Option<Arc<Link>> {
        let given_up = || given_up.load(Ordering::SeqCst);
        let mut waiting = self
            .waiting
            .locked_until(&self.changed, deadline, |link| link.is_some() || given_up());
        waiting.take_if(|_| !given_up())
    }

    pub fn give_up(&self, given_up: &AtomicBool) {
        let _waiting = self.waiting.locked();
        given_up.store(true, Ordering::SeqCst);
        self.changed.notify_all();
    }
}
