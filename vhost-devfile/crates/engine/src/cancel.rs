// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tracks which thread runs which call, in order to limit the number of calls and to interrupt
//! them.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use devfile_base::limits::MAX_CALLS;
use devfile_base::sys::Locked;
use devfile_base::sys::interrupt::Interrupter;
use nix::Result;

/// One thread's current call.
struct Slot {
    call: Option<u64>,
    cancelled: bool,
    /// The engine is interrupting the call for its own reasons, and will repeat the call.
    preempted: bool,
    interrupter: Interrupter,
}

/// All threads that run one guest's calls.
#[derive(Default)]
pub(crate) struct Callers {
    slots: Mutex<Vec<Arc<Mutex<Slot>>>>,
    calls: AtomicU32,
}

impl Callers {
    /// Interrupts each call whose id is `chosen`. The signal repeats until the call returns.
    pub(crate) fn cancel(&self, chosen: impl Fn(u64) -> bool) {
        for slot in self.slots.locked().iter() {
            let mut slot = slot.locked();
            if slot.call.is_some_and(&chosen) && !slot.cancelled {
                slot.cancelled = true;
                slot.interrupter.start();
            }
        }
    }
}

/// Interrupts a thread's call although the guest has not cancelled it, so that the guest's files
/// can be taken off the device.
pub(crate) struct Preempter(Arc<Mutex<Slot>>);

impl Preempter {
    pub(crate) fn preempt(&self) {
        let mut slot = self.0.locked();
        slot.preempted = true;
        slot.interrupter.start();
    }
}

/// One thread's entry in [`Callers`].
pub(crate) struct Caller {
    callers: Arc<Callers>,
    slot: Arc<Mutex<Slot>>,
    in_call: bool,
}

impl Caller {
    pub(crate) fn for_this_thread(callers: &Arc<Callers>) -> Result<Self> {
        let interrupter = Interrupter::for_this_thread()?;
        let slot = Arc::new(Mutex::new(Slot {
            call: None,
            cancelled: false,
            preempted: false,
            interrupter,
        }));
        callers.slots.locked().push(slot.clone());
        Ok(Self {
            callers: callers.clone(),
            slot,
            in_call: false,
        })
    }

    /// Registers the call `id` on this thread. If the guest already has `MAX_CALLS` calls running,
    /// nothing is registered and [`Self::in_call`] returns false.
    pub(crate) fn begin(&mut self, id: u64) {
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

    pub(crate) fn in_call(&self) -> bool {
        self.in_call
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.slot.locked().cancelled
    }

    pub(crate) fn preempter(&self) -> Preempter {
        Preempter(self.slot.clone())
    }

    pub(crate) fn is_only_preempted(&self) -> bool {
        let slot = self.slot.locked();
        slot.preempted && !slot.cancelled
    }

    /// Stops the signals that a preemption has started. Call this only once no other thread can
    /// still use this thread's [`Preempter`].
    pub(crate) fn end_preemption(&self) {
        let mut slot = self.slot.locked();
        if std::mem::take(&mut slot.preempted) && !slot.cancelled {
            slot.interrupter.stop();
        }
    }

    /// Runs `wait`, which waits for another thread. Meanwhile a cancel interrupts that thread,
    /// through `other`, instead of the calling thread.
    pub(crate) fn wait_for_thread<T>(
        &self,
        other: &mut Interrupter,
        wait: impl FnOnce() -> T,
    ) -> T {
        self.swap_interrupter(other);
        let result = wait();
        self.swap_interrupter(other);
        result
    }

    fn swap_interrupter(&self, other: &mut Interrupter) {
        let mut slot = self.slot.locked();
        std::mem::swap(&mut slot.interrupter, other);
        if slot.cancelled || slot.preempted {
            other.stop();
            slot.interrupter.start();
        }
    }

    /// Unregisters the call and stops its cancel signal, which must not reach the thread's next
    /// call.
    pub(crate) fn end(&mut self) {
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
