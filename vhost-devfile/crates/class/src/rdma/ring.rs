// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One of rxe's rings of work requests, and the copy of it that the guest gets in its place.
//!
//! rxe keeps its own state in a ring's entries, and trusts the lengths, the indices and, for one
//! opcode, a kernel address that it finds there. So the guest must never map the real ring. The
//! layout is that of `<rdma/rdma_user_rxe.h>`.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;

use devfile_base::sys::{self, Mapping};
use nix::Result;
use nix::errno::Errno;
use nix::sys::mman::ProtFlags;
use vm_memory::{Bytes, VolatileSlice};

use super::word;

// Offsets in `struct rxe_queue_buf`.
const LOG2_ENTRY_SIZE: usize = 0;
const INDEX_MASK: usize = 4;
const PRODUCER: usize = 128;
const CONSUMER: usize = 256;
const ENTRIES: usize = 384;

// Offsets in `struct rxe_send_wqe`.
const OPCODE: usize = 12;
const SEND_FLAGS: usize = 16;
const ADDRESS_HANDLE: usize = 36;
/// The fields that only the driver may set: the request's status and state, its progress, and
/// whether it counts as a read.
const DRIVER_FIELDS: [std::ops::Range<usize>; 3] = [144..152, 160..176, 180..184];
const SEND_DMA: usize = 184;

/// An offset in `struct rxe_recv_wqe`.
const RECEIVE_DMA: usize = 16;

// Offsets in `struct rxe_dma_info`, which starts with the length.
const NUM_SGE: usize = 12;
const DATA: usize = 24;
const SGE_SIZE: usize = 16;

const SEND_INLINE: u32 = 8;
const WR_SEND_WITH_INV: u32 = 9;
/// rxe completes this opcode with an error on every type of queue.
const WR_TSO: u32 = 10;
const WR_FLUSH: u32 = 14;
const WR_ATOMIC_WRITE: u32 = 15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Direction {
    Send,
    /// A send queue in which each request names its destination.
    SendDatagrams,
    Receive,
}

/// Rewrites an entry into one that the kernel's own `ib_post_send()` or `ib_post_recv()` could have
/// made. An invalid entry keeps its id, and completes with an error.
fn sanitize(entry: &mut [u8], direction: Direction) -> Option<()> {
    let dma = match direction {
        Direction::Send | Direction::SendDatagrams => SEND_DMA,
        Direction::Receive => RECEIVE_DMA,
    };
    let room = entry.len().checked_sub(dma + DATA)?;
    let (mut length, mut count) = (word(entry, dma)?, word(entry, dma + NUM_SGE)?);
    let mut is_valid = length.cast_signed() >= 0 && count as usize <= room / SGE_SIZE;
    if direction != Direction::Receive {
        // Without an address handle, rxe takes even the source address from the entry.
        is_valid &= direction == Direction::Send || word(entry, ADDRESS_HANDLE)? != 0;
        is_valid &= word(entry, SEND_FLAGS)? & SEND_INLINE == 0 || length as usize <= room;
        is_valid &= match word(entry, OPCODE)? {
            ..=WR_SEND_WITH_INV | WR_FLUSH => true,
            WR_ATOMIC_WRITE => length == 8,
            _ => false,
        };
        DRIVER_FIELDS
            .into_iter()
            .for_each(|range| entry[range].fill(0));
        if !is_valid {
            entry[OPCODE..][..4].copy_from_slice(&WR_TSO.to_ne_bytes());
        }
    }
    if !is_valid {
        (length, count) = (0, 0);
    }
    // Reset the progress: the whole length remains, from the first byte of the first scatter-gather
    // element.
    let fresh = [length, length, 0, count, 0, 0].map(u32::to_ne_bytes);
    entry[dma..dma + DATA].copy_from_slice(fresh.as_flattened());
    Some(())
}

struct Memory(Mapping, usize);

impl Memory {
    fn map(fd: BorrowedFd, offset: u64, len: u32) -> Result<Self> {
        let both = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        Mapping::of_file(fd, offset, len.into(), both, true).map(|it| Self(it, len as usize))
    }

    fn bytes(&self) -> VolatileSlice<'_> {
        // SAFETY: the mapping has this length and outlives the slice, and its file cannot shrink.
        unsafe { VolatileSlice::new(self.0.as_ptr(), self.1) }
    }

    fn load(&self, offset: usize) -> Option<u32> {
        self.bytes().load(offset, Ordering::Acquire).ok()
    }

    fn store(&self, offset: usize, value: u32) -> Option<()> {
        self.bytes().store(value, offset, Ordering::Release).ok()
    }
}

pub(super) struct Ring {
    pub direction: Direction,
    real: Memory,
    copy: Memory,
    /// The index of the copy's next entry. It is kept here because the guest can overwrite the
    /// copy's consumer index.
    next: u32,
}

impl Ring {
    /// Maps the ring at `offset` of `fd`. Also returns the file that holds the copy.
    pub(super) fn new(
        fd: BorrowedFd,
        offset: u64,
        len: u32,
        direction: Direction,
    ) -> Result<(Self, File)> {
        let real = Memory::map(fd, offset, len)?;
        let file = sys::file::sealed_memfd("ring", len as usize);
        let file = file.map_err(|error| sys::errno_of(&error))?;
        let copy = Memory::map(file.as_fd(), 0, len)?;
        for field in [LOG2_ENTRY_SIZE, INDEX_MASK] {
            let copied = real.load(field).and_then(|value| copy.store(field, value));
            copied.ok_or(Errno::EINVAL)?;
        }
        let ring = Self {
            direction,
            real,
            copy,
            next: 0,
        };
        Ok((ring, file))
    }

    /// Moves the guest's new entries to the real ring, as far as there is room. Returns whether any
    /// were moved.
    ///
    /// An entry is marked as consumed in the copy as soon as it is moved. A program sees a completion
    /// in shared memory and posts its next request at once, with no call at which we could free
    /// the slot.
    pub(super) fn forward(&mut self) -> bool {
        let before = self.next;
        // Read the producer index once, so that the loop ends however fast the guest adds entries.
        if let Some((last, mask)) = self.copy.load(PRODUCER).zip(self.real.load(INDEX_MASK)) {
            while self.next != last & mask && self.forward_one(mask).is_some() {}
        }
        self.next != before
    }

    /// Drops the entries for which the real ring has had no room.
    pub(super) fn discard(&mut self) -> Option<()> {
        self.next = self.copy.load(PRODUCER)? & self.real.load(INDEX_MASK)?;
        self.copy.store(CONSUMER, self.next)
    }

    fn forward_one(&mut self, mask: u32) -> Option<()> {
        let size = 1usize.checked_shl(self.real.load(LOG2_ENTRY_SIZE)?)?;
        let producer = self.real.load(PRODUCER)? & mask;
        let after = (producer + 1) & mask;
        if after == self.real.load(CONSUMER)? & mask || size > self.real.1 {
            return None;
        }
        let place = |index: u32| ENTRIES + index as usize * size;
        let mut entry = vec![0; size];
        self.copy
            .bytes()
            .read_slice(&mut entry, place(self.next))
            .ok()?;
        sanitize(&mut entry, self.direction)?;
        self.real
            .bytes()
            .write_slice(&entry, place(producer))
            .ok()?;
        // Advance the copy first, because the request can complete as soon as the driver sees it.
        self.next = (self.next + 1) & mask;
        self.copy.store(CONSUMER, self.next)?;
        self.real.store(PRODUCER, after)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the opcode, the length and the number of scatter-gather elements that the driver
    /// gets.
    fn checked(fields: &[(usize, u32)]) -> [u32; 3] {
        let mut entry = [0xff; 256];
        let plain = [
            (OPCODE, 2),
            (SEND_FLAGS, 0),
            (SEND_DMA, 8),
            (SEND_DMA + NUM_SGE, 1),
        ];
        for (offset, value) in plain.iter().chain(fields) {
            entry[*offset..][..4].copy_from_slice(&value.to_ne_bytes());
        }
        sanitize(&mut entry, Direction::SendDatagrams).unwrap();
        let at = |offset| word(&entry, offset).unwrap();
        // The state, the remaining length, the current element and the offset in it.
        let progress = [148, SEND_DMA + 4, SEND_DMA + 8, SEND_DMA + 16].map(at);
        assert_eq!(progress, [0, at(SEND_DMA), 0, 0]);
        [OPCODE, SEND_DMA, SEND_DMA + NUM_SGE].map(at)
    }

    #[test]
    fn an_honest_request_passes() {
        assert_eq!(checked(&[]), [2, 8, 1]);
        assert_eq!(
            checked(&[(SEND_FLAGS, SEND_INLINE), (SEND_DMA, 48)]),
            [2, 48, 1]
        );
    }

    #[test]
    fn no_request_leads_the_driver_out_of_its_entry() {
        const WR_REG_MR: u32 = 0x20;
        for bad in [
            &[(OPCODE, WR_REG_MR)][..],
            &[(OPCODE, 0x100 | WR_REG_MR)],
            &[(OPCODE, WR_ATOMIC_WRITE), (SEND_DMA, 4096)],
            &[(SEND_FLAGS, SEND_INLINE), (SEND_DMA, 49)],
            &[(SEND_DMA + NUM_SGE, 4)],
            &[(SEND_DMA, 1 << 31)],
            &[(ADDRESS_HANDLE, 0)],
        ] {
            assert_eq!(checked(bad), [WR_TSO, 0, 0], "{bad:?}");
        }
    }
}
