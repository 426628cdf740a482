// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A memory mapping of a file, which is unmapped when dropped.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use nix::Result;
use nix::errno::Errno;
use nix::sys::mman::{self, MapFlags, ProtFlags};
use vm_memory::MmapRegion;

pub struct Mapping {
    start: NonNull<c_void>,
    pub(super) len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn of_file(
        fd: BorrowedFd,
        offset: u64,
        len: u64,
        prot: ProtFlags,
        shared: bool,
    ) -> Result<Self> {
        let len = usize::try_from(len)
            .ok()
            .and_then(NonZeroUsize::new)
            .ok_or(Errno::EINVAL)?;
        let flags = if shared {
            MapFlags::MAP_SHARED
        } else {
            MapFlags::MAP_PRIVATE
        };
        // SAFETY: without MAP_FIXED, no existing memory is affected.
        let start = unsafe { mman::mmap(None, len, prot, flags, fd, offset.cast_signed()) }?;
        Ok(Self {
            start,
            len: len.get(),
        })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr().cast()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and users of `as_ptr` keep the mapping alive.
        let _ = unsafe { mman::munmap(self.start, self.len) };
    }
}

/// Replaces `len` bytes of a writable `region`, from `at` on, with a shared mapping of a file.
/// Other threads see either the old pages or the new ones. The file must not have huge pages.
pub fn remap(region: &MmapRegion, at: usize, len: u64, fd: BorrowedFd, offset: u64) -> Result<()> {
    let len = usize::try_from(len).ok().and_then(NonZeroUsize::new);
    let len = len.filter(|len| len.get() <= region.size().saturating_sub(at));
    let len = len.ok_or(Errno::EINVAL)?;
    let address = NonZeroUsize::new(region.as_ptr().addr() + at);
    let prot = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    let flags = MapFlags::MAP_FIXED | MapFlags::MAP_SHARED;
    // SAFETY: the range lies within `region`, and stays readable and writable. A region is accessed
    // only as volatile memory, whose contents may change at any time.
    unsafe { mman::mmap(address, len, prot, flags, fd, offset.cast_signed()) }.map(drop)
}
