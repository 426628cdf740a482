// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The rendezvous between an engine's new session and a guest: whichever comes first waits here for
//! the other.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

use devfile_base::sys::Locked;

use crate::link::Link;

#[derive(Default)]
pub(crate) struct PendingLink {
    waiting: Mutex<Option<Arc<Link>>>,
    changed: Condvar,
}

impl PendingLink {
    pub(crate) fn put(&self, link: Arc<Link>) {
        *self.waiting.locked() = Some(link);
        self.changed.notify_all();
    }

    /// Waits for a link and takes it. Returns `None` at `deadline`, or once [`Self::cancel`] has
    /// been called with the same flag.
    pub(crate) fn take(
        &self,
        cancelled: &AtomicBool,
        deadline: Option<Instant>,
    ) -> Option<Arc<Link>> {
        let cancelled = || cancelled.load(Ordering::SeqCst);
        let mut waiting = self.waiting.locked_until(&self.changed, deadline, |link| {
            link.is_some() || cancelled()
        });
        waiting.take_if(|_| !cancelled())
    }

    pub(crate) fn cancel(&self, cancelled: &AtomicBool) {
        let _waiting = self.waiting.locked();
        cancelled.store(true, Ordering::SeqCst);
        self.changed.notify_all();
    }
}
