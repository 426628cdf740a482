// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The private buffers that a driver is given in place of the caller's.

use std::sync::OnceLock;

use devfile_protocol::padded;
use devfile_table::Buffer;
use nix::Result;
use nix::errno::Errno;

use crate::limits::MAX_TRANSFER;
use crate::sys::Mapping;

const CAPACITY: usize = MAX_TRANSFER as usize;
const PAGE: usize = 4096;

/// Each buffer that has a guard of its own costs two VMAs, so a call may have only a few.
const MAX_APART: usize = 8;

/// Drivers copy front to back, so any guard stops an overrun. This one also stops a driver that
/// skips ahead by a 32-bit offset.
const GUARD: usize = 1 << 32;

/// The address of all memory without a valid byte.
pub fn nowhere() -> Result<*mut u8> {
    static NOWHERE: OnceLock<Result<Mapping>> = OnceLock::new();
    let mapping = NOWHERE.get_or_init(|| Mapping::guarded(0, GUARD));
    mapping
        .as_ref()
        .map(Mapping::as_ptr)
        .map_err(|errno| *errno)
}

/// The buffers of one call. They lie apart from the heap, in front of a guard.
pub struct Scratch {
    area: Mapping,
    used: usize,
    /// How far earlier calls have left their bytes in the area.
    stale: usize,
    apart: Vec<Mapping>,
    /// Each buffer's start, and its valid length.
    buffers: Vec<(*mut u8, usize)>,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        Ok(Self {
            area: Mapping::guarded(CAPACITY, GUARD)?,
            used: 0,
            stale: 0,
            apart: Vec::new(),
            buffers: Vec::new(),
        })
    }

    /// Adds a buffer of `len` bytes that faults after the first `valid`, and returns its index.
    /// The driver then meets a bad address just where it would have met the caller's.
    pub fn add(&mut self, len: u32, valid: u32) -> Result<usize> {
        let (len, valid) = (len as usize, valid as usize);
        if valid > len || len > CAPACITY - self.used {
            return Err(Errno::EPROTO);
        }
        let start = if valid == 0 {
            nowhere()?
        } else if valid == len {
            self.area.as_ptr().wrapping_add(self.used)
        } else {
            self.map_apart(valid)?
        };
        self.used += padded(len);
        self.buffers.push((start, valid));
        Ok(self.buffers.len() - 1)
    }

    /// Returns the start of `len` new bytes that end at a guard.
    fn map_apart(&mut self, len: usize) -> Result<*mut u8> {
        if self.apart.len() == MAX_APART {
            return Err(Errno::EFAULT);
        }
        let usable = len.next_multiple_of(PAGE);
        let mapping = Mapping::guarded(usable, GUARD)?;
        let start = mapping.as_ptr().wrapping_add(usable - len);
        self.apart.push(mapping);
        Ok(start)
    }

    /// Moves a buffer so that it ends at a guard, unless it does already.
    pub fn isolate(&mut self, index: usize) -> Result<()> {
        let (start, valid) = self.buffers[index];
        let offset = (start as usize).wrapping_sub(self.area.as_ptr() as usize);
        if offset < CAPACITY {
            let moved = self.map_apart(valid)?;
            // SAFETY: both have `valid` accessible bytes, in different mappings.
            unsafe { std::ptr::copy_nonoverlapping(start, moved, valid) };
            self.buffers[index].0 = moved;
        }
        Ok(())
    }

    /// Keeps other calls' data from a driver that runs past a buffer added from now on.
    pub fn wipe_rest(&mut self) {
        let len = std::mem::take(&mut self.stale).saturating_sub(self.used);
        // SAFETY: this lies within the area, past all buffers.
        unsafe { self.area.as_ptr().add(self.used).write_bytes(0, len) };
    }

    pub fn address(&self, index: usize) -> *mut u8 {
        self.buffers[index].0
    }

    /// The buffer's valid bytes.
    pub fn bytes(&self, index: usize) -> &[u8] {
        let (start, valid) = self.buffers[index];
        // SAFETY: `add` made these bytes accessible, and they stay mapped until `clear`.
        unsafe { std::slice::from_raw_parts(start, valid) }
    }

    pub fn bytes_mut(&mut self, index: usize) -> &mut [u8] {
        let (start, valid) = self.buffers[index];
        // SAFETY: as in `bytes`; and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(start, valid) }
    }

    /// Stores `pointer` of each nested buffer in its parent, or 0 if it is NULL.
    pub fn set_pointers(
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

    /// The buffers' valid bytes, in which each pointer is 0 or 1.
    pub fn copies(&self, buffers: &[Buffer]) -> Vec<Vec<u8>> {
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

    pub fn clear(&mut self) {
        self.buffers.clear();
        self.apart.clear();
        self.stale = self.stale.max(self.used);
        self.used = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_cannot_outgrow_the_area() {
        let mut scratch = Scratch::new().unwrap();
        assert_eq!(scratch.add(4, 5), Err(Errno::EPROTO));
        assert_eq!(scratch.add(MAX_TRANSFER - 9, MAX_TRANSFER - 9), Ok(0));
        assert_eq!(scratch.add(9, 9), Err(Errno::EPROTO));
        assert_eq!(scratch.add(8, 8), Ok(1));
        assert_eq!(scratch.add(1, 0), Err(Errno::EPROTO));
    }

    #[test]
    fn an_isolated_buffer_keeps_its_bytes_and_moves_once() {
        let mut scratch = Scratch::new().unwrap();
        let index = scratch.add(16, 16).unwrap();
        scratch.bytes_mut(index).fill(7);
        (0..=MAX_APART).for_each(|_| scratch.isolate(index).unwrap());
        assert_eq!(scratch.bytes(index), [7; 16]);
        assert_eq!((scratch.address(index) as usize + 16) % PAGE, 0);
    }

    #[test]
    fn an_earlier_calls_bytes_do_not_outlast_a_wipe() {
        let mut scratch = Scratch::new().unwrap();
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
        let mut scratch = Scratch::new().unwrap();
        scratch.add(8192, 4096).unwrap();
        let end = scratch.address(0) as usize + 4096;
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let guard = maps.lines().find_map(|line| {
            let (to, rest) = line.strip_prefix(&format!("{end:x}-"))?.split_once(' ')?;
            rest.starts_with("---")
                .then(|| usize::from_str_radix(to, 16))
        });
        assert!(guard.unwrap().unwrap() - end >= 2 * CAPACITY);
    }

    #[test]
    fn a_partly_valid_buffer_ends_at_a_page_boundary() {
        let mut scratch = Scratch::new().unwrap();
        let index = scratch.add(10_000, 5000).unwrap();
        scratch.bytes_mut(index).fill(1);
        assert_eq!((scratch.address(index) as usize + 5000) % PAGE, 0);
    }
}
