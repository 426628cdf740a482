// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The memory that the relay shares with a driver VM. Only granted bytes are ever put there,
//! and the relay keeps none of its own state there.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use devfile_base::sys::Locked;
use devfile_protocol::link::ARENA_DATA;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use range_alloc::RangeAllocator;
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

/// The default size of the link's window. Pages cost memory only once they have been used.
pub(crate) const ARENA_SIZE: usize = 256 << 20;

/// Chains up to this size have their own heap, which has room for one in every slot of every ring
/// however fragmented it is. So large transfers cannot leave a cancel without room.
const SMALL: usize = 8 << 10;
const SMALL_HEAP_END: usize = 24 << 20;

/// Pages below this offset stay in memory once they have been used. Those above are needed only
/// under load, and are returned to the kernel when their chain is freed.
const WARM_END: usize = SMALL_HEAP_END + (8 << 20);

const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;

pub struct Arena {
    file: Arc<File>,
    region: MmapRegion,
    small: Mutex<RangeAllocator<usize>>,
    large: Mutex<RangeAllocator<usize>>,
}

impl Arena {
    pub fn new() -> io::Result<Arc<Self>> {
        let file = Arc::new(File::from(memfd_create(
            "devfile-arena",
            MFdFlags::MFD_CLOEXEC,
        )?));
        file.set_len(ARENA_SIZE as u64)?;
        let region = MmapRegion::from_file(FileOffset::from_arc(file.clone(), 0), ARENA_SIZE)
            .map_err(io::Error::other)?;
        Ok(Arc::new(Self {
            file,
            region,
            small: Mutex::new(RangeAllocator::new(ARENA_DATA..SMALL_HEAP_END)),
            large: Mutex::new(RangeAllocator::new(SMALL_HEAP_END..ARENA_SIZE)),
        }))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Panics if `range` is outside the arena, so it must never come from a VM.
    pub fn slice(&self, range: Range<usize>) -> VolatileSlice<'_> {
        self.region
            .get_slice(range.start, range.len())
            .expect("the range is within the arena")
    }

    fn heap(&self, len: usize) -> &Mutex<RangeAllocator<usize>> {
        if len <= SMALL {
            &self.small
        } else {
            &self.large
        }
    }

    /// Returns the pages of `range` above [`WARM_END`] to the kernel. If that fails, they merely
    /// stay in memory.
    fn free_pages(&self, range: &Range<usize>) {
        let start = range.start.max(WARM_END);
        let len = range.end.saturating_sub(start);
        if let (Ok(start), Ok(len @ 1..)) = (start.try_into(), len.try_into()) {
            let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ = fallocate(self.fd(), mode, start, len);
        }
    }

    /// Allocates room for the readable and the writable part of a chain.
    pub(crate) fn allocate(self: &Arc<Self>, readable: usize, writable: usize) -> Result<Space> {
        let writable_at = readable.next_multiple_of(CACHE_LINE);
        let len = (writable_at + writable).max(1).next_multiple_of(CACHE_LINE);
        let len = len.next_multiple_of(if len <= SMALL { 1 } else { PAGE });
        let whole = self
            .heap(len)
            .locked()
            .allocate_range(len)
            .map_err(|_| Errno::ENOMEM)?;
        Ok(Space {
            arena: self.clone(),
            readable: whole.start..whole.start + readable,
            writable: whole.start + writable_at..whole.start + writable_at + writable,
            whole,
        })
    }
}

/// One chain's allocation in the arena. The engine may read `readable` and write `writable`.
pub(crate) struct Space {
    arena: Arc<Arena>,
    whole: Range<usize>,
    pub readable: Range<usize>,
    pub writable: Range<usize>,
}

impl Space {
    pub fn request(&self) -> VolatileSlice<'_> {
        self.arena.slice(self.readable.clone())
    }

    /// At most the first `len` bytes of the writable part.
    pub fn reply(&self, len: usize) -> VolatileSlice<'_> {
        self.arena
            .slice(self.writable.start..self.writable.start + len.min(self.writable.len()))
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        self.arena.free_pages(&self.whole);
        self.arena
            .heap(self.whole.len())
            .locked()
            .free_range(self.whole.clone());
    }
}
