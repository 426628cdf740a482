// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A read-only table of the paths `/proc/self/fd/N`.
//!
//! seccomp sees the address of a path, not its text. The filter lets a worker pass `openat` only an
//! address in this table, and keeps it from changing or unmapping the table. So a worker can open
//! only inodes for which it has been given a descriptor, and a replugged node needs no new rule.

use std::io::Write;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::OnceLock;

use nix::Result;
use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect};

use crate::limits::MAX_DESCRIPTORS;

const SLOT: usize = 32;
pub(crate) const SIZE: usize = MAX_DESCRIPTORS * SLOT;
/// Above the heap of a program that is not position-independent, and below AddressSanitizer's
/// shadow memory.
const START: usize = 0x7000_0000;
const _: () = assert!(SIZE.is_power_of_two() && START.is_multiple_of(SIZE));

/// The table lies below this address, where the kernel maps nothing else unless asked to. The
/// filter refuses to change mappings below it.
pub(crate) const CEILING: u64 = 1 << 32;

/// The address bits that select a path within the table.
pub(crate) const INDEX_BITS: u64 = (SIZE - SLOT) as u64;

fn build() -> Result<u64> {
    // The mapping is shared because a debugger's forced write can get into a read-only private
    // mapping, but not into a shared one.
    let len = NonZeroUsize::new(SIZE).ok_or(Errno::EINVAL)?;
    let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED_NOREPLACE;
    let writable = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: MAP_FIXED_NOREPLACE fails if there is any memory there.
    let room = unsafe { mmap_anonymous(NonZeroUsize::new(START), len, writable, flags) }?;
    // SAFETY: the mapping has this length, and nothing else refers to it.
    let table = unsafe { std::slice::from_raw_parts_mut(room.as_ptr().cast::<u8>(), SIZE) };
    for (fd, mut slot) in table.chunks_mut(SLOT).enumerate() {
        write!(slot, "/proc/self/fd/{fd}").map_err(|_| Errno::ENAMETOOLONG)?;
    }
    let start = table.as_ptr().expose_provenance() as u64;
    // SAFETY: the slice above is not used again.
    unsafe { mprotect(room, SIZE, ProtFlags::PROT_READ) }.map(|()| start)
}

/// The address of the first path.
pub(crate) fn start() -> Result<u64> {
    static TABLE: OnceLock<Result<u64>> = OnceLock::new();
    *TABLE.get_or_init(build)
}

/// The address of the C string `/proc/self/fd/N` for `fd`, which lasts as long as the process.
pub(crate) fn address_of(fd: BorrowedFd) -> Result<u64> {
    match usize::try_from(fd.as_raw_fd()) {
        Ok(index @ ..MAX_DESCRIPTORS) => Ok(start()? + (index * SLOT) as u64),
        _ => Err(Errno::EMFILE),
    }
}
