// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hooks: the points at which a class of device adds its own code to the engine's handling of a
//! call. `devfile-class` implements these traits, and its `Class::hooks` attaches them to a node.
//!
//! Most nodes have no hooks, because their spec is all that the engine needs.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use devfile_ipc::SharePolicy;
use devfile_node::{Description, Node};
use devfile_table::format::{Escape, Op};
use devfile_table::model::Call;
use devfile_table::{Buffer, Table};
use nix::Result;

use crate::scratch::Scratch;
use crate::sharing::{Interposer, OwnedNames, ShareHandle};
use crate::{Engine, File};

/// A node, or a kind of descriptor that drivers make, for which the engine asks for hooks.
pub struct Target<'a> {
    pub spec: &'a Table,
    /// `None` for a kind of descriptor.
    pub node: Option<&'a Description>,
    /// `None` for a kind of descriptor.
    pub policy: Option<&'a SharePolicy>,
}

impl Target<'_> {
    /// Whether any rule of the spec names the check `escape`.
    pub fn has_escape(&self, escape: Escape) -> bool {
        let mut code = self.spec.code().iter();
        code.any(|it| it.op() == Some(Op::Escape) && it.escape() == Some(escape))
    }
}

/// Returns the hooks of every class for a target.
pub type FindHooks = fn(&Target) -> Vec<Box<dyn Hooks>>;

/// One class's part in the calls on one [`Target`].
pub trait Hooks: Send + Sync {
    /// Can refuse an ioctl by its outermost argument, in which each pointer is 0 or 1. This runs for
    /// every ioctl, whatever the spec says, and before the call waits for the device.
    fn check_ioctl(&self, _: &Engine, _: BorrowedFd, _cmd: u32, _argument: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Runs a check that the spec names with `escape`, just before the driver gets the ioctl. The
    /// check sees all of the ioctl's buffers, and may make calls of its own on the real file.
    /// Returns `None` for another class's check. An ioctl whose check no class runs is refused.
    fn run_escape(&self, _: Escape, _: &IoctlCopies) -> Option<Result<()>> {
        None
    }

    /// Keeps other users of the device's machine off the device, from the guest's first open to its
    /// last close.
    fn lock_node(&self, _: &Arc<Node>, _only_reads: bool) -> Result<Option<Arc<dyn NodeLock>>> {
        Ok(None)
    }

    /// Wraps each read, write, ioctl, seek and sync. `run` gives the call to the driver.
    fn around_call(
        &self,
        _: &ShareHandle,
        _: &File,
        _: Call,
        run: &mut dyn FnMut() -> Result<i64>,
    ) -> Result<i64> {
        run()
    }

    /// For a class that keeps state about each open file.
    fn for_file(&self, _: BorrowedFd) -> Result<Option<Box<dyn FileHooks>>> {
        Ok(None)
    }

    /// For a class that serves reads from queues of its own.
    fn interposer(&self) -> Option<&dyn Interposer> {
        None
    }
}

/// The engine's copies of an ioctl's buffers, as the driver is about to get them.
pub struct IoctlCopies<'a> {
    pub fd: BorrowedFd<'a>,
    pub cmd: u32,
    /// In the order in which the spec's walk found them.
    pub buffers: &'a [Buffer],
    /// The global names that this guest owns, if other guests use the device at the same time.
    pub names: Option<&'a OwnedNames>,
    pub(crate) scratch: &'a Scratch,
}

impl<'a> IoctlCopies<'a> {
    /// The contents of `buffers[index]`.
    pub fn bytes(&self, index: usize) -> &'a [u8] {
        self.scratch.bytes(index)
    }
}

/// A lock from [`Hooks::lock_node`]. Dropping it unlocks the device.
pub trait NodeLock: Send + Sync {
    /// Fails if the device is no longer locked. Returns `true` if this guest holds the lock itself,
    /// and `false` while it shares a lock that another guest holds.
    fn renew(&self) -> Result<bool>;
}

/// A class's state for one open file. It is dropped before the real file is closed.
pub trait FileHooks: Send + Sync {
    /// Wraps each command that the guest writes.
    fn run_command(&self, command: &mut dyn Command) -> Result<i64>;

    /// The file that the guest is to map at `offset` instead of the real file, if any.
    fn substitute(&self, offset: u64) -> Result<Option<std::fs::File>>;
}

/// A command that the guest sends with `write`. It has been walked, and is ready for the driver.
pub trait Command {
    /// The bytes that are written, with their header.
    fn request(&self) -> &[u8];

    /// The first buffer that the request points to.
    fn response(&self) -> &[u8];

    /// Gives the command to the driver, and returns the kernel's result.
    fn run(&mut self) -> Result<i64>;
}
