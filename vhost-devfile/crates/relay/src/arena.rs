// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The memory that the relay shares with a driver VM. Only granted bytes are ever put there,
//! and the relay keeps none of its own state there.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};

use devfile_base::sys::{self, Locked};
use devfile_protocol::link::{ARENA_DATA, NOT_BEGUN, RAM_ARENA_SIZE};
use devfile_virtio::{Memory, Ram};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use range_alloc::RangeAllocator;
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory, VolatileSlice, WriteVolatile};

use crate::arena_in_ram::{ArenaPages, Attached};

/// The default size of the link's window. Pages cost memory only once they have been used.
const ARENA_SIZE: usize = 256 << 20;

/// Chains up to this size have their own heap, which has room for one in every slot of every ring
/// however fragmented it is. So large transfers cannot leave a cancel without room.
const SMALL: usize = 8 << 10;
const SMALL_HEAP_END: usize = 24 << 20;
/// In the driver VM's RAM every page costs memory, so there the heap has room only for the calls
/// and cancels that a guest is allowed.
const RAM_SMALL_HEAP_END: usize = 10 << 20;

/// Pages below this offset stay in memory once they have been used. Those above are needed only
/// under load, and are returned to the kernel when their chain is freed.
const WARM_END: usize = SMALL_HEAP_END + (8 << 20);

const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;

pub struct Arena {
    /// The arena itself, or for one in the driver VM's RAM, its copy while it is detached.
    file: Arc<File>,
    region: MmapRegion,
    pages: Option<ArenaPages>,
    small: Mutex<RangeAllocator<usize>>,
    large: Mutex<RangeAllocator<usize>>,
}

impl Arena {
    /// Makes an arena for the link's window.
    pub fn new() -> io::Result<Arc<Self>> {
        Self::with_layout(SMALL_HEAP_END, ARENA_SIZE, None)
    }

    /// Makes an arena of the driver VM's own pages, attached and with empty rings.
    pub(crate) fn in_ram(pages: ArenaPages, ram: &Ram) -> io::Result<Arc<Self>> {
        let arena = Self::with_layout(RAM_SMALL_HEAP_END, RAM_ARENA_SIZE, Some(pages))?;
        arena.attach(ram)?;
        arena.slice(0..ARENA_DATA).copy_from(&vec![0u8; ARENA_DATA]);
        Ok(arena)
    }

    fn with_layout(small: usize, size: usize, pages: Option<ArenaPages>) -> io::Result<Arc<Self>> {
        let file = memfd_create("devfile-arena", MFdFlags::MFD_CLOEXEC)?;
        let file = Arc::new(File::from(file));
        file.set_len(size as u64)?;
        let region = MmapRegion::from_file(FileOffset::from_arc(file.clone(), 0), size)
            .map_err(io::Error::other)?;
        Ok(Arc::new(Self {
            file,
            region,
            pages,
            small: Mutex::new(RangeAllocator::new(ARENA_DATA..small)),
            large: Mutex::new(RangeAllocator::new(small..size)),
        }))
    }

    pub(crate) fn size(&self) -> usize {
        self.region.size()
    }

    pub(crate) fn is_in_ram(&self) -> bool {
        self.pages.is_some()
    }

    /// Returns `None` while the arena is detached, when nothing may be posted to it.
    pub(crate) fn lock_attached(&self) -> Option<Attached<'_>> {
        let lock = self.pages.as_ref().map(|pages| pages.is_attached.read());
        let lock = lock.map(|lock| lock.unwrap_or_else(PoisonError::into_inner));
        (lock.as_deref() != Some(&false)).then_some(Attached { _lock: lock })
    }

    /// Maps an arena in RAM to the driver VM's pages.
    pub(crate) fn attach(&self, ram: &Ram) -> Result<()> {
        let Some(pages) = &self.pages else {
            return Ok(());
        };
        let is_attached = pages.is_attached.write();
        let mut is_attached = is_attached.unwrap_or_else(PoisonError::into_inner);
        if *is_attached {
            return Ok(());
        }
        let mut at = 0;
        for run in pages.locate(ram)? {
            if let Err(errno) = sys::remap(&self.region, at, run.len, run.fd, run.offset) {
                return self.map_own_file().and(Err(errno));
            }
            at += usize::try_from(run.len).map_err(|_| Errno::EINVAL)?;
        }
        *is_attached = true;
        Ok(())
    }

    /// Replaces the driver VM's pages with a copy of the rings and of the chains in flight.
    pub(crate) fn detach(&self) {
        let Some(pages) = &self.pages else { return };
        let is_attached = pages.is_attached.write();
        let mut is_attached = is_attached.unwrap_or_else(PoisonError::into_inner);
        if !std::mem::take(&mut *is_attached) {
            return;
        }
        let mut in_use = Vec::from_iter(std::iter::once(0..ARENA_DATA));
        for heap in [&self.small, &self.large] {
            in_use.extend(heap.locked().allocated_ranges());
        }
        let copy = |range: Range<usize>| {
            let mut file = &*self.file;
            file.seek(SeekFrom::Start(range.start as u64))?;
            let written = file.as_fd().write_all_volatile(&self.slice(range));
            written.map_err(io::Error::other)
        };
        if let Err(error) = in_use.into_iter().try_for_each(copy) {
            log::warn!("cannot copy the arena: {error}");
        }
        if let Err(error) = self.map_own_file() {
            // Only a lack of memory causes this. Carrying on could corrupt the VM's next kernel.
            log::error!("cannot let go of the driver VM's RAM: {error}");
            std::process::exit(1);
        }
    }

    /// Notes that an engine may go on using the pages in `ram` after the arena has been detached.
    pub(crate) fn abandon(&self, ram: Memory) {
        if let Some(pages) = &self.pages {
            pages.abandoned_in.get_or_init(|| ram);
        }
    }

    fn map_own_file(&self) -> Result<()> {
        sys::remap(&self.region, 0, self.size() as u64, self.fd(), 0)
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

    /// Whether the reply is still [`NOT_BEGUN`], wherever the engine could have overwritten it.
    pub(crate) fn is_not_begun(&self) -> bool {
        let mark = self.reply(size_of_val(&NOT_BEGUN)).read_obj::<i64>(0);
        let is_unchanged = |pages: &ArenaPages| pages.is_unchanged(self.writable.start, NOT_BEGUN);
        mark.is_ok_and(|it| it == NOT_BEGUN) && self.arena.pages.as_ref().is_none_or(is_unchanged)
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
