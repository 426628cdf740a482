// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A shared file in which the workers of a concurrent device count their calls, so that each can
//! throttle its own guest when that is ahead of the others.
//!
//! Every worker can write the whole file, and may be compromised. So the file's size is sealed, and
//! no value in it can do harm.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use devfile_base::limits::MAX_GUESTS;
use devfile_base::sys;
use devfile_base::sys::Mapping;
use nix::Result;
use nix::sys::mman::ProtFlags;

/// Two for each guest, because a guest that has been reset briefly has an old slot and a new one.
pub const SLOTS: usize = 2 * MAX_GUESTS;

#[repr(C, align(64))]
pub struct Slot {
    /// The service that the guest has received: its calls, each divided by its weight.
    pub service: AtomicU64,
    /// When a call of the guest's last began or ended, in nanoseconds of `CLOCK_MONOTONIC`.
    pub last_seen: AtomicU64,
}

#[repr(C)]
struct Layout {
    /// How many slots may be in use. 0 while only one guest has the device.
    extent: AtomicU64,
    slots: [Slot; SLOTS],
}

pub fn create() -> Result<File> {
    let file = sys::file::sealed_memfd("devfile-tally", size_of::<Layout>());
    file.map_err(|error| sys::errno_of(&error))
}

pub fn set_extent(file: &File, slots: usize) {
    // The write can fail only for lack of memory, and the guests then go unthrottled.
    let _ = file.write_all_at(&(slots as u64).to_ne_bytes(), 0);
}

pub struct FairCounters(Mapping);

impl FairCounters {
    pub fn map(file: &File) -> Result<Self> {
        let prot = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        Mapping::of_file(file.as_fd(), 0, size_of::<Layout>() as u64, prot, true).map(Self)
    }

    /// The slots that may be in use. Empty while only one guest has the device.
    pub fn slots(&self) -> &[Slot] {
        // SAFETY: the mapping starts at a page, and its file cannot shrink. All fields are atomic
        // integers, so any bytes are valid and another process may change them.
        let layout: &Layout = unsafe { &*self.0.as_ptr().cast() };
        let extent = usize::try_from(layout.extent.load(Ordering::Relaxed));
        &layout.slots[..extent.unwrap_or(SLOTS).min(SLOTS)]
    }
}
