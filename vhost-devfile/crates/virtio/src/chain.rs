// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A descriptor chain, copied out of shared memory and checked. Its readable and writable parts are
//! the request's grants.

use std::ops::Range;

use devfile_base::limits::MAX_TRANSFER;
use devfile_protocol::{MAX_SEGMENTS, PAGE_SIZE};
use nix::Result;
use nix::errno::Errno;
use virtio_queue::desc::split::Descriptor;
use vm_memory::bitmap::RefSlice;
use vm_memory::{Address, GuestAddress, GuestMemoryBackend, VolatileSlice};

use crate::{DirtyLog, Ram};

/// Contiguous bytes of a grant.
type Granted<'a> = VolatileSlice<'a, RefSlice<'a, DirtyLog>>;

const MAX_DESCRIPTORS: usize = (MAX_TRANSFER as u64 / PAGE_SIZE) as usize + 2 * MAX_SEGMENTS + 8;

/// The readable or the writable part of a chain, as one string of bytes.
#[derive(Default)]
pub struct Part {
    /// Each descriptor's address, and the range of offsets in the part that it covers.
    pieces: Vec<(GuestAddress, Range<usize>)>,
    len: usize,
}

impl Part {
    pub fn len(&self) -> usize {
        self.len
    }

    fn clear(&mut self) {
        self.pieces.clear();
        self.len = 0;
    }

    /// Calls `visit` for each contiguous slice of the `len` bytes at `offset`, with the slice's
    /// position within those bytes. Every access to a grant goes through this function.
    pub(super) fn visit(
        &self,
        memory: &Ram,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(Granted, usize),
    ) -> Result<()> {
        let end = offset
            .checked_add(len)
            .filter(|&end| end <= self.len)
            .ok_or(Errno::EPROTO)?;
        let first = self
            .pieces
            .partition_point(|(_, place)| place.end <= offset);
        let mut at = offset;
        for (address, place) in &self.pieces[first..] {
            if at == end {
                break;
            }
            let address = address
                .checked_add((at - place.start) as u64)
                .ok_or(Errno::EFAULT)?;
            for slice in memory.get_slices(address, place.end.min(end) - at) {
                let slice = slice.map_err(|_| Errno::EFAULT)?;
                visit(slice, at - offset);
                at += slice.len();
            }
        }
        Ok(())
    }
}

/// A private copy of a chain's descriptors. It is reused from one request to the next, so that the
/// data path allocates nothing.
#[derive(Default)]
pub struct Chain {
    pub(super) head: u16,
    pub readable: Part,
    pub writable: Part,
}

impl Chain {
    /// Copies and checks the descriptors. A malformed chain becomes an empty one, which grants
    /// nothing.
    pub(super) fn load(
        &mut self,
        head: u16,
        descriptors: impl Iterator<Item = Descriptor>,
        memory: &Ram,
    ) {
        self.head = head;
        self.clear();
        if !self.append(descriptors, memory) {
            self.clear();
        }
    }

    fn clear(&mut self) {
        self.readable.clear();
        self.writable.clear();
    }

    fn append(&mut self, descriptors: impl Iterator<Item = Descriptor>, memory: &Ram) -> bool {
        for descriptor in descriptors.take(MAX_DESCRIPTORS) {
            let part = if descriptor.is_write_only() {
                &mut self.writable
            } else if self.writable.pieces.is_empty() {
                &mut self.readable
            } else {
                return false;
            };
            let len = descriptor.len() as usize;
            if !memory.check_range(descriptor.addr(), len) {
                return false;
            }
            part.pieces
                .push((descriptor.addr(), part.len..part.len + len));
            part.len += len;
            if !descriptor.has_next() {
                return true;
            }
        }
        // The last descriptor still had a successor: the chain is too long, or virtio-queue has
        // silently stopped at a loop or a bad index.
        false
    }
}

#[cfg(test)]
mod tests {
    use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
    use vm_memory::Bytes;

    use super::*;

    const NEXT: u32 = VRING_DESC_F_NEXT;
    const WRITE: u32 = VRING_DESC_F_WRITE;

    fn load(descriptors: &[(u64, u32, u32)]) -> (Chain, Ram) {
        let memory = Ram::from_ranges(&[(GuestAddress(0), 4096)]).unwrap();
        let descriptors = descriptors.iter().map(|&(address, len, flags)| {
            Descriptor::new(address, len, flags.try_into().unwrap(), 0)
        });
        let mut chain = Chain::default();
        chain.load(0, descriptors, &memory);
        (chain, memory)
    }

    #[test]
    fn a_part_is_one_string_whatever_its_descriptors() {
        let (chain, memory) = load(&[(8, 2, NEXT), (0, 0, NEXT), (2, 3, NEXT), (99, 1, WRITE)]);
        memory.write_slice(b"0123456789", GuestAddress(0)).unwrap();
        let mut seen = [0u8; 3];
        let copy = |slice: Granted, at: usize| _ = slice.copy_to(&mut seen[at..]);
        chain.readable.visit(&memory, 1, 3, copy).unwrap();
        assert_eq!(&seen, b"923");
        assert_eq!(
            chain.readable.visit(&memory, 1, 5, |_, _| panic!()),
            Err(Errno::EPROTO)
        );
    }

    #[test]
    fn a_malformed_chain_grants_nothing() {
        let readable_last = [(0, 8, WRITE | NEXT), (8, 8, 0)];
        let unfinished = [(0, 8, NEXT), (8, 8, WRITE | NEXT)];
        let outside_memory = [(0, 8, NEXT), (4090, 8, WRITE)];
        for descriptors in [readable_last, unfinished, outside_memory] {
            let (chain, _) = load(&descriptors);
            assert_eq!((chain.readable.len(), chain.writable.len()), (0, 0));
        }
    }
}
