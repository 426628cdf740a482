// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A condition variable whose waits end at an [interrupt](super::interrupt), as waits in a driver
//! do. The standard one would go back to sleep.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use nix::sys::time::TimeSpec;

use super::Locked;
use super::interrupt::syscall;

#[derive(Default)]
pub struct InterruptibleCondvar {
    /// The futex word, which changes with each notification.
    sequence: AtomicU32,
    sleepers: AtomicU32,
}

impl InterruptibleCondvar {
    fn futex(&self, operation: i32, value: u32, timeout: Option<&libc::timespec>) {
        let operation = (operation | libc::FUTEX_PRIVATE_FLAG).cast_unsigned();
        let timeout = timeout.map_or(0, |timeout| std::ptr::from_ref(timeout) as u64);
        let word = self.sequence.as_ptr() as u64;
        // SAFETY: the word and the timeout outlive the call, which writes to neither.
        unsafe {
            syscall(
                libc::SYS_futex,
                [word, operation.into(), value.into(), timeout, 0],
            )
        };
    }

    /// Wakes all waiters. Call it after changing the state under the waiters' mutex. It makes no
    /// system call if no thread waits.
    pub fn notify_all(&self) {
        self.wake(i32::MAX.cast_unsigned());
    }

    pub fn notify_one(&self) {
        self.wake(1);
    }

    fn wake(&self, count: u32) {
        if self.sleepers.load(Ordering::SeqCst) > 0 {
            self.sequence.fetch_add(1, Ordering::SeqCst);
            self.futex(libc::FUTEX_WAKE, count, None);
        }
    }

    /// Releases `guard`, which must be of `mutex`, and sleeps until a notification, an interrupt or
    /// `deadline`. May also return spuriously.
    pub fn wait<'a, T>(
        &self,
        mutex: &'a Mutex<T>,
        guard: MutexGuard<'a, T>,
        deadline: Option<Instant>,
    ) -> MutexGuard<'a, T> {
        self.sleepers.fetch_add(1, Ordering::SeqCst);
        let sequence = self.sequence.load(Ordering::SeqCst);
        drop(guard);
        let left = deadline.map(|at| TimeSpec::from(at.saturating_duration_since(Instant::now())));
        self.futex(libc::FUTEX_WAIT, sequence, left.as_ref().map(AsRef::as_ref));
        self.sleepers.fetch_sub(1, Ordering::SeqCst);
        mutex.locked()
    }
}
