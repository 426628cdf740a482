// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Where an engine's session waits for a guest, and a guest for an engine.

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

    /// Waits for a link, unless [`Self::cancel`] is called with the same flag.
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
