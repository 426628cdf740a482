// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the engine checks around each call on a node that leads to a disk.

use std::os::fd::AsFd;
use std::sync::Arc;

use devfile_base::sys::{self, errno_in, negated};
use devfile_engine::File;
use devfile_engine::hooks::{Hooks, NodeLock};
use devfile_engine::sharing::{Share, ShareHandle};
use devfile_node::Node;
use devfile_table::model::Call;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::lock::DiskLock;
use super::{disk_list_dir, has_medium, open_direct};

// Missing from the `libc` crate.
const BLKDISCARD: u32 = 0x1277;
const BLKZEROOUT: u32 = 0x127f;
const SG_IO: u32 = 0x2285;

pub(super) struct DiskHooks;

impl Hooks for DiskHooks {
    fn lock_node(&self, node: &Arc<Node>, only_reads: bool) -> Result<Option<Arc<dyn NodeLock>>> {
        let disk = match node.description.is_block() {
            true => Some(node),
            false => node.backing.as_ref(),
        };
        let lock = disk.map(|disk| DiskLock::take(disk, only_reads));
        Ok(lock.transpose()?.map(|lock| lock as _))
    }

    /// Runs the call only if the guest still has the disk, with the same medium in it.
    fn around_call(
        &self,
        handle: &ShareHandle,
        file: &File,
        call: Call,
        run: &mut dyn FnMut() -> Result<i64>,
    ) -> Result<i64> {
        let writes = match prepare(handle, file, call) {
            Ok(writes) => writes,
            Err(errno) => return Ok(negated(errno)),
        };
        let result = run()?;
        // Flush after an ioctl that writes, because `O_DSYNC` covers only `write`.
        let must_flush =
            writes && result >= 0 && call != Call::Write && writes_through(handle.share());
        match must_flush && sys::file::fsync(file.fd(), true) != 0 {
            true => Ok(negated(Errno::EIO)),
            false => Ok(result),
        }
    }
}

/// Whether every write must reach the medium before it is answered. With `--reattach`, a disk can
/// lose power, and with it its cache, between two driver VMs, and the guest would never know.
fn writes_through(share: &Share) -> bool {
    share.policy().reattach.is_some() && !share.is_on_host()
}

/// Whether the call needs a file that is open for writing.
fn may_write(call: Call) -> bool {
    matches!(
        call,
        Call::Write | Call::Ioctl(BLKDISCARD | BLKZEROOUT | SG_IO)
    )
}

/// Checks the lock and the medium. Returns whether the call may write to a block node.
fn prepare(handle: &ShareHandle, file: &File, call: Call) -> Result<bool> {
    let state = handle.share().lock();
    let (node, lock) = (state.node.clone(), state.node_lock.clone());
    let sequence = state.medium.as_ref().map_or(0, |medium| medium.sequence);
    drop(state);
    let node = node.ok_or(Errno::ENODEV)?;
    // If a SCSI generic node's disk has appeared since the open, nothing locks that disk. The
    // inventory is about to replug the node.
    let has_disk = || disk_list_dir(&node.description).is_some_and(|it| it.exists());
    match lock {
        Some(lock) => _ = lock.renew()?,
        None if node.description.is_block() || has_disk() => return Err(Errno::ENODEV),
        None => {}
    }
    if !has_medium(sequence, file.fd()) {
        return Err(Errno::ENODEV);
    }
    let writes = node.description.is_block()
        && may_write(call)
        && handle.open_flags() & OFlag::O_ACCMODE != OFlag::O_RDONLY;
    if writes {
        file.with_status_flags_fixed(|| open_for_writing(handle, &node, file))?;
    }
    Ok(writes)
}

/// Replaces the read-only real file with a writable one, at the guest's first write.
fn open_for_writing(handle: &ShareHandle, node: &Node, file: &File) -> Result<()> {
    let status = OFlag::from_bits_retain(fcntl(file.fd(), FcntlArg::F_GETFL)?);
    if status & OFlag::O_ACCMODE != OFlag::O_RDONLY {
        return Ok(());
    }
    let mut flags = (handle.open_flags() - OFlag::O_ACCMODE) | OFlag::O_RDWR;
    if writes_through(handle.share()) {
        flags |= OFlag::O_DSYNC;
    }
    let writable = open_direct(node, flags).map_err(errno_in)?;
    sys::file::redirect(file.fd(), writable.as_fd())
}
