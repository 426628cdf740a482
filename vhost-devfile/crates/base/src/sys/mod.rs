// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Safe wrappers for what the standard library and `nix` lack.

mod condvar;
pub(crate) mod fd_paths;
pub mod file;
pub mod interrupt;
pub mod kvm;
pub mod machine;
mod mapping;
pub mod memory;
mod quota;
pub mod reserve;
pub mod revocable;
mod waker;

use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

pub use condvar::InterruptibleCondvar;
pub use mapping::{Mapping, remap};
use nix::errno::Errno;
pub use quota::{Claim, Quota};
pub use reserve::Reserved;
pub use waker::Waker;

use crate::limits::MAX_THREADS;

/// Locking without a poison check, since a panic aborts the process.
pub trait Locked<T> {
    fn locked(&self) -> MutexGuard<'_, T>;

    /// Waits on `changed` until `ready` holds.
    fn locked_when(&self, changed: &Condvar, ready: impl FnMut(&T) -> bool) -> MutexGuard<'_, T>;

    /// Like [`Self::locked_when`], but also returns at `deadline`.
    fn locked_until(
        &self,
        changed: &Condvar,
        deadline: Option<Instant>,
        ready: impl FnMut(&T) -> bool,
    ) -> MutexGuard<'_, T>;
}

impl<T> Locked<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn locked_when(
        &self,
        changed: &Condvar,
        mut ready: impl FnMut(&T) -> bool,
    ) -> MutexGuard<'_, T> {
        changed
            .wait_while(self.locked(), |state| !ready(state))
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn locked_until(
        &self,
        changed: &Condvar,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&T) -> bool,
    ) -> MutexGuard<'_, T> {
        let Some(deadline) = deadline else {
            return self.locked_when(changed, ready);
        };
        let left = deadline.saturating_duration_since(Instant::now());
        let wait = changed.wait_timeout_while(self.locked(), left, |state| !ready(state));
        wait.unwrap_or_else(PoisonError::into_inner).0
    }
}

/// Starts a thread that nobody joins. Fails with `EAGAIN` past `MAX_THREADS`.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    static THREADS: Quota = Quota::new(MAX_THREADS);
    let claim = THREADS.claim(1).ok_or(Errno::EAGAIN)?;
    let counted = move || {
        run();
        drop(claim);
    };
    let thread = std::thread::Builder::new().name(name.into());
    thread.spawn(counted).map(drop)
}

pub fn errno_of(error: &io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}

/// An errno as the kernel returns it from a system call.
pub fn negated(errno: Errno) -> i64 {
    -i64::from(errno as i32)
}

/// Converts a failed system call's result back to an errno. `-ERESTART` becomes `EINTR`.
pub fn errno_in(result: i64) -> Errno {
    match i32::try_from(-result) {
        Ok(devfile_protocol::ERESTART) => Errno::EINTR,
        Ok(number) => Errno::from_raw(number),
        Err(_) => Errno::EIO,
    }
}
