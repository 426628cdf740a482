// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! QEMU's part in a migration: the dirty log, and the blocker that the back end can set.

use std::collections::BTreeSet;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::errno::Errno;
use vhost::VhostUserDirtyLogRegion;

use crate::Memory;

/// Each bit of the log stands for this many bytes of guest address space.
pub const LOG_PAGE_SIZE: u64 = 4096;

pub struct DirtyLog(Memory);

impl DirtyLog {
    /// Makes a log for the guest addresses below `end`.
    pub(crate) fn new(end: u64) -> Result<Self> {
        Memory::shared(end.div_ceil(8 * LOG_PAGE_SIZE)).map(Self)
    }

    pub(crate) fn region(&self) -> Result<VhostUserDirtyLogRegion> {
        Ok(VhostUserDirtyLogRegion {
            mmap_size: self.0.size(),
            mmap_offset: 0,
            mmap_handle: self.0.file().context("the log has no file")?.as_raw_fd(),
        })
    }

    /// Returns the addresses of the logged pages, and clears their bits.
    pub fn take(&self) -> BTreeSet<u64> {
        let mut pages = BTreeSet::new();
        for index in 0..self.0.size() {
            let byte: u8 = self.0.read(index);
            if byte != 0 {
                self.0.write(index, &0u8);
            }
            let bits = (0..8).filter(|bit| byte & 1 << bit != 0);
            pages.extend(bits.map(|bit| (8 * index + bit) * LOG_PAGE_SIZE));
        }
        pages
    }
}

#[derive(Default)]
pub(crate) struct Migration {
    pub is_running: bool,
    pub is_blocked: bool,
}

impl Migration {
    pub fn set_blocker(&mut self, is_set: bool) -> Result<(), Errno> {
        if is_set && self.is_running {
            return Err(Errno::EBUSY);
        }
        self.is_blocked = is_set;
        Ok(())
    }
}
