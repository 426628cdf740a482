// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps a disk from being mounted on this machine while a guest can reach it, and the reverse.
//!
//! The kernel allows one exclusive (`O_EXCL`) holder of a disk, but read-only guests may share a
//! disk. So the first reader takes the exclusive open and sets a record lock, the *mark*. Other
//! readers rely on that open for as long as they see the mark.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use devfile_base::sys::{self, Locked, errno_in};
use devfile_engine::hooks::NodeLock;
use devfile_node::Node;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

/// The offset of the byte that the mark locks. It lies beyond the end of any disk.
const MARK: i64 = i64::from_be_bytes(*b"devfile!");

/// How often a reader retries `EBUSY`. Another reader's exclusive open and its mark do not appear
/// or disappear in one step.
const ATTEMPTS: usize = 5;
const ATTEMPT_PAUSE: Duration = Duration::from_millis(10);

/// How soon an idle reader takes over the exclusive open from a reader that has left.
const TAKEOVER_TICK: Duration = Duration::from_millis(200);

/// This worker's locks, by disk. A guest may reach one disk through several nodes, which share a
/// lock.
static LOCKS: Mutex<BTreeMap<(u64, u64), Weak<DiskLock>>> = Mutex::new(BTreeMap::new());

pub(super) struct DiskLock {
    disk: Arc<Node>,
    /// For a read-only guest, the file through which to look for the mark.
    mark_probe: Option<OwnedFd>,
    exclusive: Mutex<Option<OwnedFd>>,
}

fn mark(kind: libc::c_int) -> libc::flock {
    libc::flock {
        l_type: kind.try_into().unwrap_or(0),
        l_whence: 0,
        l_start: MARK,
        l_len: 1,
        l_pid: 0,
    }
}

fn is_marked(mark_probe: &OwnedFd) -> bool {
    let mut found = mark(libc::F_WRLCK);
    let asked = fcntl(mark_probe, FcntlArg::F_OFD_GETLK(&mut found));
    // Compare the whole lock, because another program's lock on the entire disk covers that byte
    // too.
    asked.is_ok()
        && found
            == libc::flock {
                l_pid: -1,
                ..mark(libc::F_RDLCK)
            }
}

/// Opens with `O_NONBLOCK`, so that a drive needs no medium and does not move its tray.
fn open(disk: &Node, flags: OFlag) -> Result<OwnedFd> {
    disk.open_plainly(flags | OFlag::O_NONBLOCK)
        .map_err(errno_in)
}

impl DiskLock {
    /// Fails with `EBUSY` if the disk is in use.
    pub(super) fn take(disk: &Arc<Node>, only_reads: bool) -> Result<Arc<Self>> {
        let mut locks = LOCKS.locked();
        locks.retain(|_, lock| lock.strong_count() > 0);
        if let Some(lock) = locks.get(&disk.id()).and_then(Weak::upgrade) {
            return Ok(lock);
        }
        let mark_probe = only_reads.then(|| open(disk, OFlag::O_RDONLY));
        let lock = Arc::new(Self {
            disk: disk.clone(),
            mark_probe: mark_probe.transpose()?,
            exclusive: Mutex::new(None),
        });
        if !lock.renew()? {
            let lock = Arc::downgrade(&lock);
            let take_over = move || {
                while lock.upgrade().is_some_and(|it| it.renew() != Ok(true)) {
                    std::thread::sleep(TAKEOVER_TICK);
                }
            };
            sys::spawn("disk-lock", take_over).map_err(|error| sys::errno_of(&error))?;
        }
        locks.insert(disk.id(), Arc::downgrade(&lock));
        Ok(lock)
    }
}

impl NodeLock for DiskLock {
    /// Takes the exclusive open, unless this guest has it or can rely on another reader's. Returns
    /// whether this guest has it.
    fn renew(&self) -> Result<bool> {
        let mut exclusive = self.exclusive.locked();
        let mut attempts = 0;
        while exclusive.is_none() && !self.mark_probe.as_ref().is_some_and(is_marked) {
            attempts += 1;
            match open(&self.disk, OFlag::O_EXCL) {
                Err(Errno::EBUSY) if self.mark_probe.is_some() && attempts < ATTEMPTS => {
                    std::thread::sleep(ATTEMPT_PAUSE);
                }
                opened => {
                    let file = exclusive.insert(opened?);
                    if self.mark_probe.is_some() {
                        // A failure is safe: without the mark, other readers get `EBUSY`.
                        let _ = fcntl(file, FcntlArg::F_OFD_SETLK(&mark(libc::F_RDLCK)));
                    }
                }
            }
        }
        Ok(exclusive.is_some())
    }
}
