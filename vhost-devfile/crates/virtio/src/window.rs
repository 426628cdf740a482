// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Has QEMU map pages into a VM's windows, and keeps a table of what is mapped where.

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

/// Not a window. vhost-user has no request for a migration blocker, so this project's QEMU takes an
/// unmap in this region for one: at offset 1 it sets the blocker, and at offset 0 it clears it.
const SHMID_BLOCKER: u8 = 254;

/// vhost-user's channel for requests from the back end to QEMU. Each request blocks until QEMU's
/// main loop has handled it.
#[derive(Clone, Default)]
pub struct Channel {
    backend: Arc<Mutex<Option<Backend>>>,
    forbidden: Arc<AtomicBool>,
}

impl Channel {
    pub fn connect(&self, backend: Backend) {
        *self.backend.locked() = Some(backend);
    }

    /// Fails all later requests, for a QEMU that has no windows. The socket stays open, since QEMU
    /// would report its closing.
    pub(super) fn forbid(&self) {
        self.forbidden.store(true, Ordering::SeqCst);
    }

    /// Sets or clears QEMU's migration blocker. An unpatched QEMU cannot be asked for one.
    pub fn set_migration_blocker(&self, is_set: bool) -> Result<()> {
        let backend = self.backend.locked().clone();
        let backend = backend.filter(|_| !self.forbidden.load(Ordering::SeqCst));
        let request = VhostUserMMap {
            shmid: SHMID_BLOCKER,
            shm_offset: is_set.into(),
            len: 1,
            ..VhostUserMMap::default()
        };
        let answer = backend.ok_or(Errno::ENODEV)?.shmem_unmap(&request);
        answer.map(drop).or(Err(Errno::EBUSY))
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
        // QEMU's refusal carries no errno, so ask for the reason with an unmap request for an
        // invalid region. This project's QEMU accepts that request if the mapping failed for lack
        // of permission. Other front ends refuse it, since they have no such region.
        let probe = VhostUserMMap {
            shmid: u8::MAX,
            ..request
        };
        match backend.shmem_unmap(&probe) {
            Ok(_) => Err(Errno::EACCES),
            Err(_) => Err(Errno::ENOMEM),
        }
    }
}

/// A position in one of the windows. It also identifies the mapping that starts there.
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
    /// The VMAs that the mapping costs QEMU: one for each run, and one for the gap that may follow.
    cost: usize,
    keep: T,
}

struct MappingTable<T> {
    /// Identifies the session that made the entries, by the address of its `ended` flag.
    owner: Arc<AtomicBool>,
    entries: BTreeMap<Place, Entry<T>>,
    bytes: u64,
    cost: usize,
}

/// The windows of one connection to QEMU. Each mapping owns a `T`, which is dropped only once the
/// pages are out of the window.
pub struct Windows<T> {
    channel: Channel,
    /// Stays locked across requests to QEMU, so that an old session's requests cannot be reordered
    /// with a new session's.
    table: Mutex<MappingTable<T>>,
}

impl<T: Send + 'static> Windows<T> {
    pub fn new(channel: Channel) -> Arc<Self> {
        let table = MappingTable {
            owner: Arc::default(),
            entries: BTreeMap::new(),
            bytes: 0,
            cost: 0,
        };
        Arc::new(Self {
            channel,
            table: Mutex::new(table),
        })
    }

    pub fn for_session(self: &Arc<Self>) -> SessionWindows<T> {
        SessionWindows {
            windows: self.clone(),
            ended: Arc::default(),
        }
    }

    fn empty(&self, table: &mut MappingTable<T>) {
        for (place, entry) in std::mem::take(&mut table.entries) {
            // If QEMU does not answer, it has lost the connection, and empties the windows itself.
            let _ = self.channel.send(place, entry.len, None);
        }
        (table.bytes, table.cost) = (0, 0);
    }
}

/// Logs that a mapping exceeds the guest's limits, and returns an error that the guest does not
/// retry.
pub fn limit_exceeded() -> Errno {
    log::warn!("refusing a mapping: a guest may map {MAX_MAPPED} bytes in {MAX_RUNS} runs");
    Errno::ENOMEM
}

/// One session's handle to the windows. Its first use removes an earlier session's mappings, and
/// every operation fails with `ENODEV` once the session has ended.
pub struct SessionWindows<T> {
    windows: Arc<Windows<T>>,
    ended: Arc<AtomicBool>,
}

impl<T> Clone for SessionWindows<T> {
    fn clone(&self) -> Self {
        Self {
            windows: self.windows.clone(),
            ended: self.ended.clone(),
        }
    }
}

impl<T: Send + 'static> SessionWindows<T> {
    fn table(&self) -> Result<MutexGuard<'_, MappingTable<T>>> {
        let mut table = self.windows.table.locked();
        if self.ended.load(Ordering::SeqCst) {
            return Err(Errno::ENODEV);
        }
        if !Arc::ptr_eq(&table.owner, &self.ended) {
            self.windows.empty(&mut table);
            table.owner = self.ended.clone();
        }
        Ok(table)
    }

    /// Maps `runs` one after the other from `place` on: all of them, or none. `ENOSPC` means that
    /// they would fit if other mappings were removed.
    pub fn map(&self, place: Place, runs: &[Run], keep: T) -> Result<()> {
        let len = runs
            .iter()
            .try_fold(0u64, |sum, run| sum.checked_add(run.len));
        let len = len.ok_or(Errno::EINVAL)?;
        let end = place.offset.checked_add(len).ok_or(Errno::EINVAL)?;
        let cost = runs.len() + 1;

        let mut table = self.table()?;
        let last_before_end = table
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
            return Err(limit_exceeded());
        }
        if len > MAX_MAPPED - table.bytes || cost > MAX_RUNS - table.cost {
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
        table.entries.insert(place, Entry { len, cost, keep });
        table.bytes += len;
        table.cost += cost;
        Ok(())
    }

    pub fn unmap(&self, place: Place) -> Result<T> {
        let mut table = self.table()?;
        let len = table.entries.get(&place).ok_or(Errno::ENOENT)?.len;
        self.windows.channel.send(place, len, None)?;
        let entry = table.entries.remove(&place).ok_or(Errno::ENOENT)?;
        table.bytes -= entry.len;
        table.cost -= entry.cost;
        Ok(entry.keep)
    }

    /// Takes a mapping's pages out of the window, but keeps its range reserved. If `file` is given,
    /// it is mapped in their place.
    pub fn cover(&self, place: Place, file: Option<BorrowedFd>) -> Result<T>
    where
        T: Default,
    {
        let mut table = self.table()?;
        let entry = table.entries.get_mut(&place).ok_or(Errno::ENOENT)?;
        let len = entry.len;
        let run = file.map(|fd| Run { fd, offset: 0, len });
        self.windows.channel.send(place, len, run.as_ref())?;
        Ok(std::mem::take(&mut entry.keep))
    }

    /// Ends the session, and returns once none of its pages is in a window.
    pub fn end(&self) {
        self.ended.store(true, Ordering::SeqCst);
        let mut table = self.windows.table.locked();
        if Arc::ptr_eq(&table.owner, &self.ended) {
            self.windows.empty(&mut table);
        }
    }

    /// Ends the session, and unmaps its pages on another thread. Use this while QEMU is waiting for
    /// a reply, as it cannot handle requests then.
    pub fn end_later(&self) {
        self.ended.store(true, Ordering::SeqCst);
        let session = self.clone();
        // If no thread can be started, the next session removes the mappings.
        let _ = sys::spawn("unmap", move || session.end());
    }
}
