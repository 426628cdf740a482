// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Puts pages into a VM's windows, and keeps the books of what is there.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use devfile_base::limits::{MAX_MAPPED, MAX_RUNS};
use devfile_base::sys;
use devfile_base::sys::Locked;
use devfile_protocol::WINDOW_RW;
use nix::Result;
use nix::errno::Errno;
use vhost::vhost_user::message::{VhostUserMMap, VhostUserMMapFlags};
use vhost::vhost_user::{Backend, VhostUserFrontendReqHandler};

/// The way to QEMU for requests of the back end's. Each waits for QEMU's main loop.
#[derive(Clone, Default)]
pub struct Channel {
    backend: Arc<Mutex<Option<Backend>>>,
    forbidden: Arc<AtomicBool>,
}

impl Channel {
    pub fn connect(&self, backend: Backend) {
        *self.backend.locked() = Some(backend);
    }

    /// For a QEMU without windows. The socket stays open, or QEMU would report its end.
    pub(super) fn forbid(&self) {
        self.forbidden.store(true, Ordering::SeqCst);
    }

    fn send(&self, place: Place, len: u64, run: Option<&Run>) -> Result<()> {
        if self.forbidden.load(Ordering::SeqCst) {
            log::warn!("refusing a mapping: mmap needs a QEMU that has the device virtio-devfile");
            return Err(Errno::ENODEV);
        }
        let backend = self.backend.locked().clone().ok_or(Errno::ENODEV)?;
        let writable = run.is_some() && place.window == WINDOW_RW;
        let request = VhostUserMMap {
            shmid: place.window.try_into().map_err(|_| Errno::EINVAL)?,
            padding: [0; 7],
            fd_offset: run.map_or(0, |run| run.offset),
            shm_offset: place.offset,
            len,
            flags: if writable {
                VhostUserMMapFlags::WRITABLE.bits()
            } else {
                0
            },
        };
        let Some(run) = run else {
            return backend
                .shmem_unmap(&request)
                .map(drop)
                .or(Err(Errno::ENOMEM));
        };
        if backend.shmem_map(&request, &run.fd).is_ok() {
            return Ok(());
        }
        // The answer has no reason, but our QEMU accepts this request if that was permission.
        // Other front ends refuse it, since they have no such region.
        let question = VhostUserMMap {
            shmid: u8::MAX,
            ..request
        };
        match backend.shmem_unmap(&question) {
            Ok(_) => Err(Errno::EACCES),
            Err(_) => Err(Errno::ENOMEM),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub window: u32,
    pub offset: u64,
}

/// Pages that are contiguous in a file.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub fd: BorrowedFd<'a>,
    pub offset: u64,
    pub len: u64,
}

struct Entry<T> {
    len: u64,
    /// VMAs in QEMU: one for each run, and one for the gap that may follow.
    cost: usize,
    keep: T,
}

struct Books<T> {
    /// The `revoked` flag of the lease that made the entries.
    owner: Arc<AtomicBool>,
    entries: BTreeMap<Place, Entry<T>>,
    bytes: u64,
    cost: usize,
}

/// The windows of one connection. Each mapping keeps a `T` alive until it is gone.
pub struct Windows<T> {
    channel: Channel,
    /// Locked across requests to QEMU, so that none of an old lease overtakes a new one's.
    books: Mutex<Books<T>>,
}

impl<T: Send + 'static> Windows<T> {
    pub fn new(channel: Channel) -> Arc<Self> {
        let books = Books {
            owner: Arc::default(),
            entries: BTreeMap::new(),
            bytes: 0,
            cost: 0,
        };
        Arc::new(Self {
            channel,
            books: Mutex::new(books),
        })
    }

    pub fn lease(self: &Arc<Self>) -> Lease<T> {
        Lease {
            windows: self.clone(),
            revoked: Arc::default(),
        }
    }

    fn empty(&self, books: &mut Books<T>) {
        for (place, entry) in std::mem::take(&mut books.entries) {
            // A QEMU that does not answer has lost us, and empties the windows itself.
            let _ = self.channel.send(place, entry.len, None);
        }
        (books.bytes, books.cost) = (0, 0);
    }
}

/// Refuses a mapping for good.
pub fn past_the_limits() -> Errno {
    log::warn!("refusing a mapping: a guest may map {MAX_MAPPED} bytes in {MAX_RUNS} runs");
    Errno::ENOMEM
}

/// One session's use of the windows.
pub struct Lease<T> {
    windows: Arc<Windows<T>>,
    revoked: Arc<AtomicBool>,
}

impl<T> Clone for Lease<T> {
    fn clone(&self) -> Self {
        Self {
            windows: self.windows.clone(),
            revoked: self.revoked.clone(),
        }
    }
}

impl<T: Send + 'static> Lease<T> {
    fn books(&self) -> Result<MutexGuard<'_, Books<T>>> {
        let mut books = self.windows.books.locked();
        if self.revoked.load(Ordering::SeqCst) {
            return Err(Errno::ENODEV);
        }
        if !Arc::ptr_eq(&books.owner, &self.revoked) {
            self.windows.empty(&mut books);
            books.owner = self.revoked.clone();
        }
        Ok(books)
    }

    /// Maps `runs` one after the other from `place` on: all of them, or none. `ENOSPC` says that
    /// they would fit if other mappings left.
    pub fn map(&self, place: Place, runs: &[Run], keep: T) -> Result<()> {
        let len = runs
            .iter()
            .try_fold(0u64, |sum, run| sum.checked_add(run.len));
        let len = len.ok_or(Errno::EINVAL)?;
        let end = place.offset.checked_add(len).ok_or(Errno::EINVAL)?;
        let cost = runs.len() + 1;

        let mut books = self.books()?;
        let last_before_end = books
            .entries
            .range(
                ..Place {
                    offset: end,
                    ..place
                },
            )
            .next_back();
        if last_before_end.is_some_and(|(other, entry)| {
            other.window == place.window && other.offset + entry.len > place.offset
        }) {
            return Err(Errno::EEXIST);
        }
        if len > MAX_MAPPED || cost > MAX_RUNS {
            return Err(past_the_limits());
        }
        if len > MAX_MAPPED - books.bytes || cost > MAX_RUNS - books.cost {
            return Err(Errno::ENOSPC);
        }

        let channel = &self.windows.channel;
        let mut done = 0;
        for run in runs {
            let next = Place {
                offset: place.offset + done,
                ..place
            };
            if let Err(errno) = channel.send(next, run.len, Some(run)) {
                if done > 0 {
                    let _ = channel.send(place, done, None);
                }
                return Err(errno);
            }
            done += run.len;
        }
        books.entries.insert(place, Entry { len, cost, keep });
        books.bytes += len;
        books.cost += cost;
        Ok(())
    }

    pub fn unmap(&self, place: Place) -> Result<T> {
        let mut books = self.books()?;
        let len = books.entries.get(&place).ok_or(Errno::ENOENT)?.len;
        self.windows.channel.send(place, len, None)?;
        let entry = books.entries.remove(&place).ok_or(Errno::ENOENT)?;
        books.bytes -= entry.len;
        books.cost -= entry.cost;
        Ok(entry.keep)
    }

    /// Takes a mapping's pages out, but leaves its range taken. With a `file`, that is mapped in
    /// their place.
    pub fn cover(&self, place: Place, file: Option<BorrowedFd>) -> Result<T>
    where
        T: Default,
    {
        let mut books = self.books()?;
        let entry = books.entries.get_mut(&place).ok_or(Errno::ENOENT)?;
        let len = entry.len;
        let run = file.map(|fd| Run { fd, offset: 0, len });
        self.windows.channel.send(place, len, run.as_ref())?;
        Ok(std::mem::take(&mut entry.keep))
    }

    /// Ends the lease, and returns once none of its pages is in a window.
    pub fn end(&self) {
        self.revoked.store(true, Ordering::SeqCst);
        let mut books = self.windows.books.locked();
        if Arc::ptr_eq(&books.owner, &self.revoked) {
            self.windows.empty(&mut books);
        }
    }

    /// Ends the lease without waiting, for use while QEMU waits for us.
    pub fn end_later(&self) {
        self.revoked.store(true, Ordering::SeqCst);
        let lease = self.clone();
        // Without a thread, the next lease clears up.
        let _ = sys::spawn("unmap", move || lease.end());
    }
}
