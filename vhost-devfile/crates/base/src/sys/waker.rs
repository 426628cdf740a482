// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Lets threads sleep until a descriptor becomes readable or another thread wakes them.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

/// An edge-triggered epoll set. Each edge on a watched descriptor wakes one sleeping thread, or the
/// next thread to wait if none sleeps. Because only edges count, an eventfd need never be read,
/// which saves a system call.
pub struct Waker {
    epoll: Epoll,
    eventfd: EventFd,
}

impl Waker {
    pub fn new() -> Result<Self> {
        let waker = Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            eventfd: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
        };
        waker.watch(&waker.eventfd)?;
        Ok(waker)
    }

    pub fn watch(&self, fd: impl AsFd) -> Result<()> {
        self.epoll.add(
            fd,
            EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0),
        )
    }

    pub fn unwatch(&self, fd: impl AsFd) {
        // This fails only if the descriptor was not watched.
        let _ = self.epoll.delete(fd);
    }

    pub fn wake(&self) {
        // This fails only after 2^64 calls.
        let _ = self.eventfd.write(1);
    }

    /// Sleeps until the next edge, [`Self::wake`] or the timeout. May also return spuriously.
    pub fn wait(&self, timeout: Option<Duration>) {
        let timeout = timeout.map_or(EpollTimeout::NONE, |timeout| {
            let rounded_up = timeout + Duration::from_millis(1);
            rounded_up.try_into().unwrap_or(EpollTimeout::MAX)
        });
        // The only possible error is EINTR.
        let _ = self.epoll.wait(&mut [EpollEvent::empty()], timeout);
    }
}
