// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps QEMU from migrating or saving a VM while a driver can write to the VM's pages. Such writes
//! do not pass through this process, so they are not in the dirty log.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use devfile_base::sys::{self, Locked};
use nix::Result;

/// QEMU's migration blocker, which is set while there is a [`Blocked`]. It belongs to a connection
/// and not to a session, because a driver that is stuck keeps its pages past a reset.
pub struct MigrationBlocker {
    tell_qemu: Box<dyn Fn(bool) -> Result<()> + Send + Sync>,
    holders: AtomicUsize,
    /// Stays locked across a request to QEMU, so that requests cannot be reordered.
    is_set: Mutex<bool>,
}

impl MigrationBlocker {
    /// `tell_qemu` sets or clears the blocker, and waits until that is done.
    pub fn new(tell_qemu: impl Fn(bool) -> Result<()> + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            tell_qemu: Box::new(tell_qemu),
            holders: AtomicUsize::new(0),
            is_set: Mutex::new(false),
        })
    }

    /// Fails if a migration is under way, or if QEMU was told to stay migratable.
    pub fn block(self: &Arc<Self>) -> Result<Blocked> {
        self.holders.fetch_add(1, Ordering::SeqCst);
        let blocked = Blocked(self.clone());
        self.update().map(|()| blocked)
    }

    fn update(&self) -> Result<()> {
        let mut is_set = self.is_set.locked();
        let is_needed = self.holders.load(Ordering::SeqCst) > 0;
        if *is_set != is_needed {
            (self.tell_qemu)(is_needed)?;
            *is_set = is_needed;
        }
        Ok(())
    }
}

/// While this exists, the VM can be neither migrated nor saved.
pub struct Blocked(Arc<MigrationBlocker>);

impl Drop for Blocked {
    fn drop(&mut self) {
        if self.0.holders.fetch_sub(1, Ordering::SeqCst) == 1 {
            // During a reset QEMU waits for this drop, and takes no request. So another thread
            // tells it. If that fails, the blocker stays until the next drop, which is safe.
            let blocker = self.0.clone();
            let _ = sys::spawn("unblock", move || _ = blocker.update());
        }
    }
}
