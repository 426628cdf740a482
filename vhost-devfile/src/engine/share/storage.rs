// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a call needs if its node leads to a disk.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use devfile_spec::model::Call;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::{Share, Tenancy};
use crate::engine::File;
use crate::message::{errno_in, negated};
use crate::node::hold::Hold;
use crate::node::{Node, disk};
use crate::sys::{self, Locked};

impl Share {
    /// `None` for a node that has no disk, or is away.
    pub(super) fn take_hold(&self) -> Result<Option<Arc<Hold>>> {
        let node = self.state.locked().node.clone();
        let disk = node.and_then(|node| match node.description.is_disk() {
            true => Some(node),
            false => node.disk.clone(),
        });
        let only_reads = !self.class.allows(OFlag::O_RDWR);
        disk.map(|disk| Hold::take(&disk, only_reads)).transpose()
    }

    /// A disk can lose its power, and so its cache, between two driver VMs. The guest would never
    /// know, so no write that it has been told of may be only there.
    fn writes_through(&self) -> bool {
        self.terms.reattach.is_some() && !self.on_host
    }
}

impl Tenancy {
    /// Runs a call, if its disk is still the guest's.
    pub(super) fn on_storage(
        &self,
        file: &File,
        call: Call,
        run: impl FnOnce() -> Result<i64>,
    ) -> Result<i64> {
        let share = self.share();
        if !share.is_storage.load(Ordering::Relaxed) {
            return run();
        }
        let writes = match self.prepare(file, call) {
            Ok(writes) => writes,
            Err(errno) => return Ok(negated(errno)),
        };
        let result = run()?;
        // `O_DSYNC` does not cover ioctls.
        let must_flush = writes && result >= 0 && call != Call::Write && share.writes_through();
        match must_flush && sys::file::fsync(file.fd(), true) != 0 {
            true => Ok(negated(Errno::EIO)),
            false => Ok(result),
        }
    }

    /// Returns whether the call may write to a block node.
    fn prepare(&self, file: &File, call: Call) -> Result<bool> {
        let state = self.share().state.locked();
        let (node, hold) = (state.node.clone(), state.hold.clone());
        let sequence = state.medium.as_ref().map_or(0, |medium| medium.sequence);
        drop(state);
        let node = node.ok_or(Errno::ENODEV)?;
        // A SCSI generic node whose disk has come later is about to be replugged.
        let has_disk = || disk::list_of(&node.description).is_some_and(|it| it.exists());
        match hold {
            Some(hold) => _ = hold.renew()?,
            None if node.description.is_disk() || has_disk() => return Err(Errno::ENODEV),
            None => {}
        }
        if !disk::is_behind(sequence, file.fd()) {
            return Err(Errno::ENODEV);
        }
        let writes = node.description.is_disk()
            && disk::may_write(call)
            && self.flags & OFlag::O_ACCMODE != OFlag::O_RDONLY;
        if writes {
            file.with_status_flags_fixed(|| self.open_for_writing(&node, file))?;
        }
        Ok(writes)
    }

    /// A disk's real file is only for reading until its first write.
    fn open_for_writing(&self, node: &Node, file: &File) -> Result<()> {
        let status = OFlag::from_bits_retain(fcntl(file.fd(), FcntlArg::F_GETFL)?);
        if status & OFlag::O_ACCMODE != OFlag::O_RDONLY {
            return Ok(());
        }
        let mut flags = (self.flags - OFlag::O_ACCMODE) | OFlag::O_RDWR;
        if self.share().writes_through() {
            flags |= OFlag::O_DSYNC;
        }
        let writable = node.open_disk(flags).map_err(errno_in)?;
        sys::file::redirect(file.fd(), writable.as_fd())
    }
}
