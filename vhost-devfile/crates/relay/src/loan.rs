// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The *loan*: a file lock that keeps a driver VM from reusing its pages while a guest maps them,
//! even if the relay has died.
//!
//! The guest's QEMU maps the pages through an open file that holds a lock, and a mapping keeps its
//! file open. So the kernel releases the lock when the last mapping goes. The driver VM's QEMU
//! waits for the lock to be released before it tells its VM that the relay has gone.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;

use devfile_base::sys;
use devfile_protocol::WINDOW_RW;
use devfile_virtio::window::{Place, Run};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::link::Link;

/// Opens one of the driver VM's memory files again. QEMU passes the same open file to all relays,
/// and locks taken on that would be shared between them.
pub(crate) fn reopen(memory: BorrowedFd, flags: OFlag) -> Result<OwnedFd> {
    sys::file::reopen(memory, flags).map_err(|_| {
        log::warn!(
            "cannot open the driver VM's memory file: use memory-backend-memfd, or a file in \
             /dev/shm or /dev/hugepages that this user can read and write"
        );
        Errno::EACCES
    })
}

/// The reopened and locked memory files, by the number of the original descriptor.
pub(crate) struct Loan(BTreeMap<RawFd, OwnedFd>);

impl Loan {
    pub(crate) fn new(link: &Link, runs: &[Run], place: Place) -> Result<Self> {
        // Each link locks its own byte, whose offset is the inode number of the link's fence.
        let fence = link.rings[0].error_fd().map(|fence| fence.metadata());
        let fence = fence.transpose().map_err(|error| sys::errno_of(&error))?;
        let lock = libc::flock {
            l_type: libc::F_RDLCK.try_into().or(Err(Errno::EINVAL))?,
            l_whence: 0,
            l_start: fence.map_or(0, |fence| fence.ino().cast_signed()),
            l_len: 1,
            l_pid: 0,
        };
        let flags = match place.window {
            WINDOW_RW => OFlag::O_RDWR,
            _ => OFlag::O_RDONLY,
        };
        let mut files = BTreeMap::new();
        for run in runs {
            if let Entry::Vacant(entry) = files.entry(run.fd.as_raw_fd()) {
                let file = entry.insert(reopen(run.fd, flags)?);
                fcntl(file, FcntlArg::F_OFD_SETLK(&lock))?;
            }
        }
        Ok(Self(files))
    }

    /// Translates the runs that were given to [`Self::new`] into runs of the locked files.
    pub(crate) fn of(&self, runs: &[Run]) -> Vec<Run<'_>> {
        let lent = |run: &Run| Run {
            fd: self.0[&run.fd.as_raw_fd()].as_fd(),
            offset: run.offset,
            len: run.len,
        };
        runs.iter().map(lent).collect()
    }
}
