// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Knows which thread runs which call, so as to count calls and to interrupt them.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use devfile_base::limits::MAX_CALLS;
use devfile_base::sys::Locked;
use devfile_base::sys::interrupt::Interrupter;
use nix::Result;

struct Slot {
    call: Option<u64>,
    cancelled: bool,
    /// The engine wants the call out of the driver, and will make it again.
    nudged: bool,
    interrupter: Interrupter,
}

#[derive(Default)]
pub struct Callers {
    slots: Mutex<Vec<Arc<Mutex<Slot>>>>,
    calls: AtomicU32,
}

impl Callers {
    /// Interrupts the calls whose id is `chosen`, again and again until they return.
    pub fn cancel(&self, chosen: impl Fn(u64) -> bool) {
        for slot in self.slots.locked().iter() {
            let mut slot = slot.locked();
            if slot.call.is_some_and(&chosen) && !slot.cancelled {
                slot.cancelled = true;
                slot.interrupter.start();
            }
        }
    }
}

/// Interrupts a thread's call without the guest's having cancelled it.
pub struct Nudger(Arc<Mutex<Slot>>);

impl Nudger {
    pub fn nudge(&self) {
        let mut slot = self.0.locked();
        slot.nudged = true;
        slot.interrupter.start();
    }
}

/// One thread's membership of [`Callers`].
pub struct Caller {
    callers: Arc<Callers>,
    slot: Arc<Mutex<Slot>>,
    in_call: bool,
}

impl Caller {
    pub fn for_this_thread(callers: &Arc<Callers>) -> Result<Self> {
        let interrupter = Interrupter::for_this_thread()?;
        let slot = Arc::new(Mutex::new(Slot {
            call: None,
            cancelled: false,
            nudged: false,
            interrupter,
        }));
        callers.slots.locked().push(slot.clone());
        Ok(Self {
            callers: callers.clone(),
            slot,
            in_call: false,
        })
    }

    /// Does nothing if the guest is at its limit.
    pub fn begin(&mut self, id: u64) {
        let below_limit = |calls| (calls < MAX_CALLS).then_some(calls + 1);
        self.in_call = self
            .callers
            .calls
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, below_limit)
            .is_ok();
        if self.in_call {
            self.slot.locked().call = Some(id);
        }
    }

    pub fn in_call(&self) -> bool {
        self.in_call
    }

    pub fn is_cancelled(&self) -> bool {
        self.slot.locked().cancelled
    }

    pub fn nudger(&self) -> Nudger {
        Nudger(self.slot.clone())
    }

    pub fn is_only_nudged(&self) -> bool {
        let slot = self.slot.locked();
        slot.nudged && !slot.cancelled
    }

    /// Call it once nobody will use this thread's [`Nudger`] any more.
    pub fn end_nudge(&self) {
        let mut slot = self.slot.locked();
        if std::mem::take(&mut slot.nudged) && !slot.cancelled {
            slot.interrupter.stop();
        }
    }

    /// Runs `wait`, during which a cancel goes to the thread of `other` instead of to this one.
    pub fn on_behalf<T>(&self, other: &mut Interrupter, wait: impl FnOnce() -> T) -> T {
        self.swap_interrupter(other);
        let result = wait();
        self.swap_interrupter(other);
        result
    }

    fn swap_interrupter(&self, other: &mut Interrupter) {
        let mut slot = self.slot.locked();
        std::mem::swap(&mut slot.interrupter, other);
        if slot.cancelled || slot.nudged {
            other.stop();
            slot.interrupter.start();
        }
    }

    /// No signal meant for this call can reach the next.
    pub fn end(&mut self) {
        let mut slot = self.slot.locked();
        slot.call = None;
        if std::mem::take(&mut slot.cancelled) {
            slot.interrupter.stop();
        }
        self.in_call = false;
        self.callers.calls.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.callers
            .slots
            .locked()
            .retain(|slot| !Arc::ptr_eq(slot, &self.slot));
    }
}
