// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps a disk from being mounted on this machine while a guest can reach it, and the reverse.
//!
//! The kernel has one exclusive holder for a disk. Guests that can only read may share one, so the
//! first of them marks its claim with a record lock, and the others rely on it while that is there.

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

/// The byte whose lock is the mark. It lies beyond the end of any disk.
const MARK: i64 = i64::from_be_bytes(*b"devfile!");

/// A reader's exclusive file and its mark do not come and go in one step.
const ATTEMPTS: usize = 5;
const ATTEMPT_PAUSE: Duration = Duration::from_millis(10);

/// How soon a reader that makes no calls takes over from one that has left.
const TAKEOVER_TICK: Duration = Duration::from_millis(200);

/// A guest may reach one disk through several nodes.
static LOCKS: Mutex<BTreeMap<(u64, u64), Weak<DiskLock>>> = Mutex::new(BTreeMap::new());

pub struct DiskLock {
    disk: Arc<Node>,
    /// For a guest that can only read: a file through which to look for the mark.
    lookout: Option<OwnedFd>,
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

fn is_marked(lookout: &OwnedFd) -> bool {
    let mut found = mark(libc::F_WRLCK);
    let asked = fcntl(lookout, FcntlArg::F_OFD_GETLK(&mut found));
    // Another program's lock on the whole disk covers that byte too.
    asked.is_ok()
        && found
            == libc::flock {
                l_pid: -1,
                ..mark(libc::F_RDLCK)
            }
}

/// With `O_NONBLOCK`, a drive needs no medium and keeps its tray as it is.
fn open(disk: &Node, flags: OFlag) -> Result<OwnedFd> {
    disk.open_plainly(flags | OFlag::O_NONBLOCK)
        .map_err(errno_in)
}

impl DiskLock {
    /// Fails with `EBUSY` if the disk is in use.
    pub fn take(disk: &Arc<Node>, only_reads: bool) -> Result<Arc<Self>> {
        let mut locks = LOCKS.locked();
        locks.retain(|_, lock| lock.strong_count() > 0);
        if let Some(lock) = locks.get(&disk.id()).and_then(Weak::upgrade) {
            return Ok(lock);
        }
        let lookout = only_reads.then(|| open(disk, OFlag::O_RDONLY));
        let lock = Arc::new(Self {
            disk: disk.clone(),
            lookout: lookout.transpose()?,
            exclusive: Mutex::new(None),
        });
        if !lock.renew()? {
            let lock = Arc::downgrade(&lock);
            let take_over = move || {
                while lock.upgrade().is_some_and(|it| it.renew() != Ok(true)) {
                    std::thread::sleep(TAKEOVER_TICK);
                }
            };
            sys::spawn("hold", take_over).map_err(|error| sys::errno_of(&error))?;
        }
        locks.insert(disk.id(), Arc::downgrade(&lock));
        Ok(lock)
    }
}

impl NodeLock for DiskLock {
    /// Fails unless this guest or another reader holds the disk. Returns whether it is this one.
    fn renew(&self) -> Result<bool> {
        let mut exclusive = self.exclusive.locked();
        let mut attempts = 0;
        while exclusive.is_none() && !self.lookout.as_ref().is_some_and(is_marked) {
            attempts += 1;
            match open(&self.disk, OFlag::O_EXCL) {
                Err(Errno::EBUSY) if self.lookout.is_some() && attempts < ATTEMPTS => {
                    std::thread::sleep(ATTEMPT_PAUSE);
                }
                opened => {
                    let file = exclusive.insert(opened?);
                    if self.lookout.is_some() {
                        // Without the mark, other readers get EBUSY.
                        let _ = fcntl(file, FcntlArg::F_OFD_SETLK(&mark(libc::F_RDLCK)));
                    }
                }
            }
        }
        Ok(exclusive.is_some())
    }
}
