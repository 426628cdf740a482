// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Allocates address space for the buffers whose addresses are passed to drivers.
//!
//! The space comes from zones where the kernel places no mapping by itself. On x86-64, mappings grow
//! down from 127 TiB, or from 21 TiB if the stack has no limit, and up from 42 TiB in the legacy
//! layout. On arm64 they grow down from 255 TiB, or up from 64 TiB in both of the other cases. So
//! the guard after a buffer can be an unmapped hole, which unlike an inaccessible mapping does not
//! count against `RLIMIT_AS`.
//!
//! A guest can free a region of kept memory while the driver still has its address. So kept memory
//! has its own zone, where a stale address cannot reach a call's buffer. Ranges are allocated round
//! robin, because a driver that is given an address again assumes that it is the same memory.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::{LazyLock, Mutex};

use nix::Result;
use nix::errno::Errno;
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use vm_memory::VolatileSlice;

use super::Locked;

const PAGE: usize = 4096;
const TIB: usize = 1 << 40;
/// Every zone lies below this address.
pub(super) const ZONES_END: usize = 41 * TIB;

/// The zone for kept memory, which drivers go on using after a call.
pub static KEPT: LazyLock<Zone> = LazyLock::new(|| Zone::new(24 * TIB, TIB, PAGE));

/// The zone for the buffers of calls. Drivers copy front to back, so a guard of any size stops an
/// overrun. A guard of 4 GiB also stops a driver that skips ahead by a 32-bit offset.
pub static BUFFERS: LazyLock<Zone> = LazyLock::new(|| Zone::new(26 * TIB, 14 * TIB, 1 << 32));

pub struct Zone {
    base: usize,
    /// The size of the inaccessible gap after each range.
    guard: usize,
    ranges: Mutex<RangeTable>,
}

impl Zone {
    /// The zone starts at a random page in the TiB above `lowest`.
    fn new(lowest: usize, size: usize, guard: usize) -> Self {
        let random = usize::try_from(RandomState::new().hash_one(lowest)).unwrap_or(0);
        Self {
            base: lowest + random % (TIB / PAGE) * PAGE,
            guard,
            ranges: Mutex::new(RangeTable::new(size)),
        }
    }
}

struct RangeTable {
    size: usize,
    /// The start and end of each allocated range, as offsets in the zone.
    taken: BTreeMap<usize, usize>,
    cursor: usize,
}

impl RangeTable {
    fn new(size: usize) -> Self {
        Self {
            size,
            taken: BTreeMap::new(),
            cursor: 0,
        }
    }

    fn first_gap(&self, from: usize, len: usize) -> Option<usize> {
        let mut start = from;
        for (&taken, &end) in self.taken.range(from..) {
            if taken - start >= len {
                break;
            }
            start = end;
        }
        (self.size - start >= len).then_some(start)
    }

    /// Allocates the first gap of `len` bytes from the cursor on, wrapping around once. The cursor
    /// is always at the end of a range or in a gap, never inside a range.
    fn take(&mut self, len: usize) -> Option<usize> {
        let start = self
            .first_gap(self.cursor, len)
            .or_else(|| self.first_gap(0, len))?;
        self.cursor = start + len;
        self.taken.insert(start, self.cursor);
        Some(start)
    }
}

/// Whole pages of a zone, followed by a guard. The pages fault until [`Self::fill_with_zeros`] or
/// [`Self::map`] makes them accessible.
pub struct Reserved {
    zone: &'static Zone,
    start: NonNull<u8>,
    len: usize,
    zeroed: bool,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Reserved {}
// SAFETY: a shared reference gives only raw pointers and volatile slices.
unsafe impl Sync for Reserved {}

impl Reserved {
    pub fn new(zone: &'static Zone, len: usize) -> Result<Self> {
        // The guard's first page is mapped too, so that an empty range also has a mapping.
        let mapped = NonZeroUsize::new(len + PAGE).ok_or(Errno::EINVAL)?;
        let offset = zone.ranges.locked().take(len + zone.guard);
        let offset = offset.ok_or(Errno::ENOMEM)?;
        let address = NonZeroUsize::new(zone.base + offset);
        let flags = MapFlags::MAP_FIXED_NOREPLACE | MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        // SAFETY: with MAP_FIXED_NOREPLACE, no existing memory is affected.
        let start = unsafe { mmap_anonymous(address, mapped, ProtFlags::PROT_NONE, flags) }
            .inspect_err(|_| _ = zone.ranges.locked().taken.remove(&offset))
            .map_err(|_| Errno::ENOMEM)?;
        Ok(Self {
            zone,
            start: start.cast(),
            len,
            zeroed: false,
        })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn address(&self) -> usize {
        self.as_ptr().expose_provenance()
    }

    /// Makes the whole range zeroed, writable memory. A page uses RAM only once it is touched.
    pub fn fill_with_zeros(&mut self) -> Result<()> {
        let flags = MapFlags::MAP_FIXED | MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        let prot = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        self.zeroed = false;
        if let Some(len) = NonZeroUsize::new(self.len) {
            // SAFETY: the range is ours alone, and no slice of it is alive.
            unsafe { mmap_anonymous(Some(self.start.addr()), len, prot, flags) }?;
        }
        self.zeroed = true;
        Ok(())
    }

    /// Turns off transparent huge pages, for a range of which usually only the start is touched.
    pub fn avoid_huge_pages(&self) {
        // SAFETY: this advice changes no contents. A kernel without huge pages refuses it.
        let _ = unsafe { madvise(self.start.cast(), self.len, MmapAdvise::MADV_NOHUGEPAGE) };
    }

    /// Maps `len` bytes of a file, from `offset` on, `at` bytes into the range.
    pub fn map(
        &mut self,
        at: usize,
        len: usize,
        fd: BorrowedFd,
        offset: u64,
        writable: bool,
    ) -> Result<()> {
        let len = NonZeroUsize::new(len).filter(|len| len.get() <= self.len.saturating_sub(at));
        let len = len.ok_or(Errno::EINVAL)?;
        let mut prot = ProtFlags::PROT_READ;
        prot.set(ProtFlags::PROT_WRITE, writable);
        let flags = MapFlags::MAP_FIXED | MapFlags::MAP_SHARED;
        let address = NonZeroUsize::new(self.address() + at);
        self.zeroed = false;
        // SAFETY: the part lies in our range, and no slice of that is alive.
        unsafe { mmap(address, len, prot, flags, fd, offset.cast_signed()) }.map(drop)
    }

    /// The whole range as a slice, if it holds only the memory from [`Self::fill_with_zeros`].
    pub fn own_memory(&self) -> Option<VolatileSlice<'_>> {
        // SAFETY: the range is readable and writable while `self` is borrowed, and is only
        // ever accessed through such slices or by the kernel.
        self.zeroed
            .then(|| unsafe { VolatileSlice::new(self.as_ptr(), self.len) })
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and users of `as_ptr` keep it alive.
        let emptied = unsafe { munmap(self.start.cast(), self.len + PAGE) };
        // If the range could not be unmapped, it stays allocated so that it is never reused.
        if emptied.is_ok() {
            let offset = self.address() - self.zone.base;
            self.zone.ranges.locked().taken.remove(&offset);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_reused_only_after_a_full_cycle() {
        let mut ranges = RangeTable::new(TIB);
        let quarter = TIB / 4;
        assert_eq!(
            [(); 2].map(|()| ranges.take(quarter)),
            [Some(0), Some(quarter)]
        );
        ranges.taken.remove(&0);
        assert_eq!(ranges.take(2 * quarter), Some(2 * quarter));
        assert_eq!(ranges.take(quarter + 1), None);
        assert_eq!(ranges.take(quarter), Some(0));
        assert_eq!(ranges.take(1), None);
    }
}
