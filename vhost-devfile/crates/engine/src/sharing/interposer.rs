// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The interface to a class that stands between a guest's reads and the driver.
//!
//! Such a class reads the device through a file of its own, and fills a queue for each of the
//! guest's files. A read from a queue needs no turn on the device. Files are identified by their
//! serial numbers. A method that takes a `&State` is called with the share locked.

use std::ops::ControlFlow;
use std::os::fd::BorrowedFd;

use devfile_ipc::arbiter::{Ownership, SavedIoctl};
use devfile_node::Node;
use devfile_table::model::Call;
use nix::Result;
use nix::fcntl::OFlag;

use super::calls::Data;
use super::{Ioctl, Share, State};

pub trait Interposer {
    fn notify(&self, share: &Share, state: &State, event: ShareEvent);

    /// Makes the queue for a new file. `fd` is the real file, if the file is on the device.
    fn add_file(&self, serial: u64, flags: OFlag, fd: Option<BorrowedFd>);

    fn queue_state(&self, serial: u64) -> Option<QueueState>;

    /// Whether the call takes its data from the file's queue.
    fn reads_queue(&self, transfer: &mut Transfer) -> bool;

    /// Can complete any call other than an ioctl. `Break(Some(_))` gives the result, `Break(None)`
    /// makes the call wait again, and `Continue` leaves the call to the engine. `run` passes the
    /// call to the driver.
    fn transfer(
        &self,
        share: &Share,
        transfer: &mut Transfer,
        has_turn: bool,
        run: &dyn Fn() -> Result<i64>,
    ) -> Result<ControlFlow<Option<i64>>>;

    /// Returns a result to answer the ioctl without the driver, or `None` to pass the ioctl on.
    fn before_ioctl(
        &self,
        share: &Share,
        serial: u64,
        fd: BorrowedFd,
        ioctl: &mut dyn Ioctl,
    ) -> Result<Option<i64>>;

    /// Called after an ioctl has succeeded. `fd` is the real file, if the guest has the turn.
    fn after_ioctl(
        &self,
        share: &Share,
        state: &State,
        serial: u64,
        fd: Option<BorrowedFd>,
        ioctl: &mut dyn Ioctl,
    );

    /// The guest has been given the device, and its files are about to be put back on it.
    fn begin_turn(&self, node: &Node);

    /// The file is about to be taken off the device. Returns whether its queue has data left.
    fn detach_file(&self, share: &Share, serial: u64) -> bool;

    /// A call of the file's context is about to be replayed. Returns whether to pass it to the
    /// driver.
    fn before_replay(&self, share: &Share, serial: u64, call: &SavedIoctl) -> bool;

    /// The file's context has been replayed on the real file `fd`.
    fn file_restored(&self, share: &Share, serial: u64, fd: BorrowedFd);
}

#[derive(Clone, Copy)]
pub enum ShareEvent {
    /// The share is getting its node, for the first time or after a replug.
    NodeAttached,
    /// The arbiter has sent a new `State::ownership`.
    OwnershipChanged {
        before: Ownership,
    },
    /// Anything in the state may have changed.
    StateChanged,
    /// A call is about to look at a queue, which must hold all that the device has sent so far.
    CallArrived,
    FileClosed(u64),
}

#[derive(Clone, Copy)]
pub struct QueueState {
    pub has_data: bool,
    /// No more data will come, so a read of an empty queue goes to the driver for its error.
    pub has_ended: bool,
}

/// A call other than an ioctl, with its buffer if it is a read or a write.
pub struct Transfer<'a> {
    pub serial: u64,
    pub call: Call,
    pub(super) data: Data<'a>,
}

impl Transfer<'_> {
    pub fn bytes(&mut self) -> &mut [u8] {
        match &mut self.data {
            Some((scratch, index, _)) => scratch.bytes_mut(*index),
            None => &mut [],
        }
    }

    /// How `readv` or `writev` divides the bytes. Empty for any other call.
    pub fn segments(&self) -> &[libc::iovec] {
        self.data.as_ref().map_or(&[], |data| data.2)
    }
}
