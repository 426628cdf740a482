// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The private buffers that a driver gets in place of the caller's.
//!
//! Most buffers are packed into one area for each thread. The area ends at a *guard*, a range of
//! inaccessible addresses. A buffer that must fault at its own end is *isolated*: it gets a mapping
//! and a guard of its own.

use std::sync::OnceLock;

use devfile_base::limits::MAX_TRANSFER;
use devfile_base::sys::{Claim, Quota, Reserved, reserve};
use devfile_protocol::padded;
use devfile_table::Buffer;
use nix::Result;
use nix::errno::Errno;

const CAPACITY: usize = MAX_TRANSFER as usize;
const PAGE: usize = 4096;

/// Each isolated buffer costs two VMAs, so a call may have only a few.
const MAX_ISOLATED: usize = 8;

/// Between calls, any thread may keep this much of its area resident.
const SMALL: usize = 32 << 10;

/// How much all threads together may keep resident in larger areas, until they go idle. This spares
/// a series of large calls the page faults, and is little enough for a small driver VM.
static WARM: Quota = Quota::new(8 << 20);

/// An address at which every access faults, for buffers that have no valid byte.
pub(crate) fn fault_address() -> Result<*mut u8> {
    static FAULTING: OnceLock<Reserved> = OnceLock::new();
    if let Some(reserved) = FAULTING.get() {
        return Ok(reserved.as_ptr());
    }
    let new = Reserved::new(&reserve::BUFFERS, 0)?;
    Ok(FAULTING.get_or_init(|| new).as_ptr())
}

/// Zeroed bytes that end at a guard.
pub(crate) struct Guarded {
    memory: Reserved,
    len: usize,
}

impl Guarded {
    pub(crate) fn new(len: usize) -> Result<Self> {
        let mut memory = Reserved::new(&reserve::BUFFERS, len.next_multiple_of(PAGE))?;
        memory.fill_with_zeros()?;
        Ok(Self { memory, len })
    }

    fn as_ptr(&self) -> *mut u8 {
        let unused = self.len.next_multiple_of(PAGE) - self.len;
        self.memory.as_ptr().wrapping_add(unused)
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: `new` made these bytes accessible, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }
}

/// The buffers of one call. They are kept off the heap, so that a driver's overrun meets a guard.
#[derive(Default)]
pub(crate) struct Scratch {
    /// Mapped when a call first needs it.
    area: Option<Guarded>,
    used: usize,
    /// How many bytes at the start of the area may hold data from earlier calls.
    stale: usize,
    /// How many bytes of the area may be resident.
    resident: usize,
    /// The claim on [`WARM`] for `resident`, if that exceeds [`SMALL`].
    warm: Option<Claim>,
    isolated: Vec<Guarded>,
    /// Each buffer's start, and its valid length.
    buffers: Vec<(*mut u8, usize)>,
}

impl Scratch {
    fn area(&mut self) -> Result<*mut u8> {
        if let Some(area) = &self.area {
            return Ok(area.as_ptr());
        }
        let area = Guarded::new(CAPACITY)?;
        area.memory.avoid_huge_pages();
        Ok(self.area.insert(area).as_ptr())
    }

    /// Adds a buffer of `len` bytes that faults after the first `valid`, and returns its index. The
    /// driver then faults at the same byte as it would in the caller's buffer.
    pub(crate) fn add(&mut self, len: u32, valid: u32) -> Result<usize> {
        let (len, valid) = (len as usize, valid as usize);
        if valid > len || len > CAPACITY - self.used {
            return Err(Errno::EPROTO);
        }
        let start = if valid == 0 {
            fault_address()?
        } else if valid == len {
            self.area()?.wrapping_add(self.used)
        } else {
            self.map_isolated(valid)?
        };
        self.used += padded(len);
        self.buffers.push((start, valid));
        Ok(self.buffers.len() - 1)
    }

    /// Adds `memory` as a buffer, all of which is valid, and returns its index.
    pub(crate) fn adopt(&mut self, memory: Guarded) -> usize {
        self.buffers.push((memory.as_ptr(), memory.len));
        self.isolated.push(memory);
        self.buffers.len() - 1
    }

    /// Returns memory that starts with the first `len` bytes of a buffer, and outlives the call.
    /// The buffer is empty afterwards.
    pub(crate) fn detach(&mut self, index: usize, len: usize) -> Result<Guarded> {
        let start = self.address(index);
        let memory = match self.isolated.iter().position(|it| it.as_ptr() == start) {
            Some(position) => self.isolated.swap_remove(position),
            None => {
                let bytes = self.bytes(index).get(..len).ok_or(Errno::EPROTO)?;
                let mut copy = Guarded::new(len)?;
                copy.bytes_mut().copy_from_slice(bytes);
                copy
            }
        };
        self.buffers[index].1 = 0;
        Ok(memory)
    }

    /// Maps `len` new bytes that end at a guard, and returns their address.
    fn map_isolated(&mut self, len: usize) -> Result<*mut u8> {
        if self.isolated.len() == MAX_ISOLATED {
            return Err(Errno::EFAULT);
        }
        let memory = Guarded::new(len)?;
        let start = memory.as_ptr();
        self.isolated.push(memory);
        Ok(start)
    }

    /// Moves a buffer out of the shared area, so that it ends at a guard of its own.
    pub(crate) fn isolate(&mut self, index: usize) -> Result<()> {
        let (start, valid) = self.buffers[index];
        let holds = |area: &Guarded| start.addr().wrapping_sub(area.as_ptr().addr()) < CAPACITY;
        if self.area.as_ref().is_some_and(holds) {
            let moved = self.map_isolated(valid)?;
            // SAFETY: the source and the destination each have `valid` accessible bytes, in
            // different mappings.
            unsafe { std::ptr::copy_nonoverlapping(start, moved, valid) };
            self.buffers[index].0 = moved;
        }
        Ok(())
    }

    /// Zeroes the unused part of the area, so that a driver that runs past a buffer added from now
    /// on cannot read the data of earlier calls.
    pub(crate) fn wipe_rest(&mut self) {
        let len = std::mem::take(&mut self.stale).saturating_sub(self.used);
        if let Some(area) = &mut self.area {
            area.bytes_mut()[self.used..][..len].fill(0);
        }
    }

    pub(crate) fn address(&self, index: usize) -> *mut u8 {
        self.buffers[index].0
    }

    /// The buffer's valid bytes.
    pub(crate) fn bytes(&self, index: usize) -> &[u8] {
        let (start, valid) = self.buffers[index];
        // SAFETY: `add` made these bytes accessible, and they stay mapped until `clear`.
        unsafe { std::slice::from_raw_parts(start, valid) }
    }

    pub(crate) fn bytes_mut(&mut self, index: usize) -> &mut [u8] {
        let (start, valid) = self.buffers[index];
        // SAFETY: as in `bytes`; and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(start, valid) }
    }

    /// Writes each nested buffer's address, as `pointer` gives it, into the field of its parent. A
    /// pointer that the caller left NULL stays 0.
    pub(crate) fn set_pointers(
        &mut self,
        buffers: &[Buffer],
        pointer: fn(&Self, usize) -> u64,
    ) -> Result<()> {
        for (index, buffer) in buffers.iter().enumerate() {
            if let Some(parent) = buffer.parent {
                let value = if buffer.address == 0 {
                    0
                } else {
                    pointer(self, index)
                };
                let rest = self
                    .bytes_mut(parent as usize)
                    .get_mut(buffer.slot as usize..);
                *rest
                    .and_then(<[u8]>::first_chunk_mut)
                    .ok_or(Errno::EPROTO)? = value.to_ne_bytes();
            }
        }
        Ok(())
    }

    /// Copies the buffers' valid bytes, with each pointer replaced by 1, or by 0 if it is NULL.
    pub(crate) fn copies(&self, buffers: &[Buffer]) -> Vec<Vec<u8>> {
        let mut copies = Vec::from_iter((0..buffers.len()).map(|index| self.bytes(index).to_vec()));
        for buffer in buffers {
            let parent = buffer.parent.and_then(|it| copies.get_mut(it as usize));
            let rest = parent.and_then(|parent| parent.get_mut(buffer.slot as usize..));
            if let Some(field) = rest.and_then(<[u8]>::first_chunk_mut) {
                *field = u64::from(buffer.address != 0).to_ne_bytes();
            }
        }
        copies
    }

    pub(crate) fn clear(&mut self) {
        self.buffers.clear();
        self.isolated.clear();
        self.stale = self.stale.max(self.used);
        let used = std::mem::take(&mut self.used);
        if used > self.resident {
            self.keep_or_unmap(used);
        }
    }

    pub(crate) fn is_warm(&self) -> bool {
        self.warm.is_some()
    }

    fn keep_or_unmap(&mut self, resident: usize) {
        self.resident = resident;
        if resident > SMALL {
            // Release the old claim first, as it would count against the new one.
            self.warm = None;
            self.warm = WARM.claim(resident);
            if self.warm.is_none() {
                (self.area, self.stale, self.resident) = (None, 0, 0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_cannot_outgrow_the_area() {
        let mut scratch = Scratch::default();
        assert_eq!(scratch.add(4, 5), Err(Errno::EPROTO));
        assert_eq!(scratch.add(MAX_TRANSFER - 9, MAX_TRANSFER - 9), Ok(0));
        assert_eq!(scratch.add(9, 9), Err(Errno::EPROTO));
        assert_eq!(scratch.add(8, 8), Ok(1));
        assert_eq!(scratch.add(1, 0), Err(Errno::EPROTO));
    }

    #[test]
    fn an_isolated_buffer_keeps_its_bytes_and_moves_once() {
        let mut scratch = Scratch::default();
        let index = scratch.add(16, 16).unwrap();
        scratch.bytes_mut(index).fill(7);
        (0..=MAX_ISOLATED).for_each(|_| scratch.isolate(index).unwrap());
        assert_eq!(scratch.bytes(index), [7; 16]);
        assert_eq!((scratch.address(index) as usize + 16) % PAGE, 0);
    }

    #[test]
    fn an_earlier_calls_bytes_do_not_outlast_a_wipe() {
        let mut scratch = Scratch::default();
        scratch.add(64, 64).unwrap();
        scratch.bytes_mut(0).fill(7);
        scratch.clear();
        scratch.add(8, 8).unwrap();
        scratch.wipe_rest();
        scratch.add(56, 56).unwrap();
        assert_eq!(scratch.bytes(0), [7; 8]);
        assert_eq!(scratch.bytes(1), [0; 56]);
    }

    /// ALSA's `writev` reads the first segment's length from each segment.
    #[test]
    fn nothing_is_mapped_within_reach_of_a_partly_valid_buffer() {
        let mut scratch = Scratch::default();
        scratch.add(8192, 4096).unwrap();
        let end = scratch.address(0) as usize + 4096;
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let accessible = maps.lines().filter_map(|line| {
            let (range, rest) = line.split_once(' ')?;
            let start = usize::from_str_radix(range.split_once('-')?.0, 16).ok()?;
            (!rest.starts_with("---")).then_some(start)
        });
        let next = accessible.filter(|&start| start >= end).min().unwrap();
        assert!(next - end >= 1 << 32);
    }

    #[test]
    fn a_partly_valid_buffer_ends_at_a_page_boundary() {
        let mut scratch = Scratch::default();
        let index = scratch.add(10_000, 5000).unwrap();
        scratch.bytes_mut(index).fill(1);
        assert_eq!((scratch.address(index) as usize + 5000) % PAGE, 0);
    }
}
