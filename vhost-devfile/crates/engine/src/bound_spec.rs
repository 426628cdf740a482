// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A spec together with the node, or the kind of descriptor, that it applies to.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use devfile_table::Table;
use devfile_table::format::Escape;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use crate::hooks::{FindHooks, Hooks, IoctlCopies, Target};

/// A spec with the class hooks that go with it. All files of one node, or of one kind of
/// descriptor, share one `BoundSpec`.
pub struct BoundSpec {
    /// Names the node or the kind of descriptor in the log.
    pub(crate) label: String,
    pub(crate) spec: Table,
    pub(crate) hooks: Vec<Box<dyn Hooks>>,
    /// The ioctl numbers that have been logged as missing from the spec.
    pub(crate) unknown_ioctls: Mutex<BTreeSet<u32>>,
}

impl BoundSpec {
    pub fn new(label: String, target: &Target, find_hooks: FindHooks) -> Arc<Self> {
        Arc::new(Self {
            label,
            spec: target.spec.clone(),
            hooks: find_hooks(target),
            unknown_ioctls: Mutex::default(),
        })
    }

    /// Whether the spec lets a guest open the node with these flags.
    pub(crate) fn allows(&self, flags: OFlag) -> bool {
        let only_reads = flags & OFlag::O_ACCMODE == OFlag::O_RDONLY;
        only_reads || self.spec.flags() & devfile_table::READ_ONLY == 0
    }

    /// Runs a check that the spec names with `escape`. Refuses the ioctl if no class has the check.
    pub(crate) fn run_escape(&self, escape: Escape, ioctl: &IoctlCopies) -> Result<()> {
        let outcome = self
            .hooks
            .iter()
            .find_map(|it| it.run_escape(escape, ioctl));
        outcome.unwrap_or(Err(Errno::ENOTTY))
    }
}
