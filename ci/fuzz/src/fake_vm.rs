// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A fake VM in this process: its RAM, and the driver side of its rings.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use devfile_testkit::ring::{self, Descriptor, Layout, Used};
use devfile_virtio::{Memory, Ring};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::memfd::{MFdFlags, memfd_create};
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, FileOffset, GuestAddress};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::InputReader;

/// The RAM is small because it is copied twice for each request.
pub const RAM_SIZE: u64 = 0x1_0000;

/// Where the two halves of RAM lie in their file. They are swapped, and surrounded by pages that
/// are not the VM's, so that a wrong translation of addresses is detected.
pub const IN_FILE: [Range<u64>; 2] = [0xa000..0x1_2000, 0x1000..0x9000];

/// The byte that fills all RAM that holds neither a ring nor a request.
pub const SECRET: u8 = 0xa5;

pub const RING_SIZE: u16 = 8;
const RING_SPACE: u64 = 0x200;
const RINGS_END: u64 = 0x1000;

/// Chains are allocated from just below the middle of RAM, so that many span both halves.
const FIRST_CHAIN: u64 = 0x7c00;

fn index(address: u64) -> usize {
    address.try_into().unwrap()
}

/// The bytes that a chain lets the device read, and the ranges that it lets the device write.
#[derive(Default)]
pub struct Grant {
    pub readable: Vec<u8>,
    pub writable: Vec<Range<u64>>,
}

impl Grant {
    pub fn room(&self) -> usize {
        index(self.writable.iter().map(|r| r.end - r.start).sum())
    }

    /// The ranges that hold the first `len` bytes of the writable part.
    pub fn prefix(&self, len: u32) -> Vec<Range<u64>> {
        let mut left = u64::from(len);
        let cut = |range: &Range<u64>| {
            let len = left.min(range.end - range.start);
            left -= len;
            range.start..range.start + len
        };
        self.writable.iter().map(cut).collect()
    }
}

#[derive(Clone)]
pub struct Ram(pub Memory);

impl Ram {
    pub fn new() -> Self {
        thread_local! {
            static MEMORY: Memory = {
                let file = File::from(memfd_create("ram", MFdFlags::MFD_CLOEXEC).unwrap());
                file.set_len(2 * RAM_SIZE).unwrap();
                let file = Arc::new(file);
                let halves = [0, RAM_SIZE / 2].into_iter().zip(IN_FILE).map(|(at, place)| {
                    let file = FileOffset::from_arc(file.clone(), place.start);
                    (GuestAddress(at), index(RAM_SIZE / 2), Some(file))
                });
                Arc::new(devfile_virtio::Ram::from_ranges_with_files(Vec::from_iter(halves)).unwrap())
            };
        }
        let ram = Self(MEMORY.with(Memory::clone));
        ram.write(0, &vec![SECRET; index(RAM_SIZE)][..]);
        ram.write(0, &[0u8; 0x1000]);
        ram
    }

    pub fn write<T: IntoBytes + Immutable + ?Sized>(&self, address: u64, value: &T) {
        if !value.as_bytes().is_empty() {
            self.0
                .write_slice(value.as_bytes(), GuestAddress(address))
                .unwrap();
        }
    }

    fn read<T: FromBytes>(&self, address: u64) -> Option<T> {
        let end = address.checked_add(size_of::<T>() as u64)?;
        T::read_from_bytes(&self.bytes(address..end)?).ok()
    }

    fn bytes(&self, range: Range<u64>) -> Option<Vec<u8>> {
        if range.is_empty() {
            return Some(Vec::new());
        }
        let len = (range.end <= RAM_SIZE).then(|| range.end - range.start)?;
        let mut bytes = vec![0; index(len)];
        self.0
            .read_slice(&mut bytes, GuestAddress(range.start))
            .ok()?;
        Some(bytes)
    }

    pub fn gather(&self, ranges: &[Range<u64>]) -> Vec<u8> {
        Vec::from_iter(ranges.iter().flat_map(|range| self.bytes(range.clone()))).concat()
    }

    pub fn snapshot(&self) -> Vec<u8> {
        self.bytes(0..RAM_SIZE).unwrap()
    }

    #[track_caller]
    pub fn assert_changed_only(&self, mut before: Vec<u8>, allowed: &[Range<u64>]) {
        let now = self.snapshot();
        for range in allowed.iter().filter(|range| !range.is_empty()) {
            let range = index(range.start)..index(range.end);
            before[range.clone()].copy_from_slice(&now[range]);
        }
        let changed = || before.iter().zip(&now).position(|(old, new)| old != new);
        assert!(before == now, "{:x?} is in no grant", changed());
    }
}

/// Allocates RAM for chains. It leaves [`SECRET`] bytes between their buffers.
pub struct ChainAllocator(u64);

impl ChainAllocator {
    pub fn new() -> Self {
        Self(FIRST_CHAIN)
    }

    fn take(&mut self, len: usize, align: u64) -> Option<u64> {
        let start = (self.0 + 1).next_multiple_of(align);
        self.0 = start + len as u64;
        (self.0 <= RAM_SIZE).then_some(start)
    }

    /// Writes `readable` to RAM, and returns a chain for it and for `room` writable bytes. The
    /// input chooses how each part is split into descriptors.
    pub fn scatter(
        &mut self,
        ram: &Ram,
        readable: &[u8],
        room: usize,
        reader: &mut InputReader,
    ) -> Option<Vec<Descriptor>> {
        let mut chain = Vec::new();
        for (total, flags) in [(readable.len(), 0), (room, ring::WRITE)] {
            let mut done = 0;
            for pieces_left in (0..=reader.below(4)).rev() {
                let most = if pieces_left == 0 {
                    total
                } else {
                    reader.below(256)
                };
                let len = most.min(total - done);
                let address = self.take(len, 1)?;
                if flags == 0 {
                    ram.write(address, &readable[done..][..len]);
                }
                done += len;
                let (len, next) = (len.try_into().ok()?, u16::try_from(chain.len() + 1).ok()?);
                chain.push(Descriptor::new(address, len, flags | ring::NEXT, next));
            }
        }
        chain.last_mut()?.flags &= !ring::NEXT;
        Some(chain)
    }

    /// Puts a chain in an indirect table.
    pub fn indirect(&mut self, ram: &Ram, chain: &[Descriptor]) -> Option<Descriptor> {
        let address = self.take(size_of_val(chain), 16)?;
        ram.write(address, chain);
        let len = size_of_val(chain).try_into().ok()?;
        Some(Descriptor::new(address, len, ring::INDIRECT, 0))
    }
}

pub struct RingDriver {
    pub ram: Ram,
    pub layout: Layout,
    kick: EventFd,
    next_available: u16,
    next_used: u16,
}

impl RingDriver {
    pub fn new(ram: &Ram, number: u64) -> Self {
        let start = RING_SPACE * (number + 1);
        assert!(start + RING_SPACE <= RINGS_END);
        Self {
            ram: ram.clone(),
            layout: Layout {
                size: RING_SIZE,
                descriptors: start,
                available: start + 0x80,
                used: start + 0x100,
            },
            kick: EventFd::from_flags(EfdFlags::EFD_CLOEXEC).unwrap(),
            next_available: 0,
            next_used: 0,
        }
    }

    pub fn queue(&self) -> (Queue, OwnedFd) {
        let mut queue = Queue::new(RING_SIZE).unwrap();
        let layout = self.layout;
        let [table, available, used] =
            [layout.descriptors, layout.available, layout.used].map(GuestAddress);
        queue.try_set_desc_table_address(table).unwrap();
        queue.try_set_avail_ring_address(available).unwrap();
        queue.try_set_used_ring_address(used).unwrap();
        queue.set_ready(true);
        (queue, self.kick.as_fd().try_clone_to_owned().unwrap())
    }

    /// Starts the daemon's side of the ring, with interrupts that do nothing.
    pub fn start(&self) -> Arc<Ring> {
        let (ring, (queue, kick)) = (Ring::new(self.ram.0.clone()), self.queue());
        ring.start(queue, kick, || {}).unwrap();
        ring
    }

    pub fn kick(&self) {
        self.kick.write(1).unwrap();
    }

    pub fn set_descriptors(&self, first: u16, descriptors: &[Descriptor]) {
        let address = ring::descriptor(self.layout.descriptors, first);
        self.ram.write(address, descriptors);
    }

    pub fn offer(&mut self, head: u16) {
        self.ram
            .write(self.layout.available_entry(self.next_available), &head);
        self.next_available += 1;
        self.ram
            .write(self.layout.available_index(), &self.next_available);
    }

    pub fn reap(&mut self) -> Option<Used> {
        if self.ram.read(self.layout.used_index()) == Some(self.next_used) {
            return None;
        }
        self.next_used += 1;
        self.ram.read(self.layout.used_entry(self.next_used - 1))
    }

    /// Follows a chain as the virtio specification says, independently of the daemon's code. A
    /// malformed chain grants nothing.
    pub fn grant(&self, head: u16) -> Option<Grant> {
        let (mut table, mut size, mut next) = (self.layout.descriptors, RING_SIZE.into(), head);
        let (mut grant, mut steps_left, mut is_indirect) = (Grant::default(), size, false);
        loop {
            steps_left = u32::checked_sub(steps_left, 1).filter(|_| u32::from(next) < size)?;
            let place = table.checked_add(ring::descriptor(0, next))?;
            let Descriptor {
                address,
                len,
                flags,
                next: after,
            } = self.ram.read(place)?;
            if flags & ring::INDIRECT != 0 {
                if std::mem::replace(&mut is_indirect, true) {
                    return None;
                }
                (table, size, steps_left, next) = (address, len / 16, len / 16, 0);
                continue;
            }
            let range = address..address.checked_add(len.into())?;
            let bytes = self.ram.bytes(range.clone())?;
            if flags & ring::WRITE != 0 {
                grant.writable.push(range);
            } else if grant.writable.is_empty() {
                grant.readable.extend(bytes);
            } else {
                return None;
            }
            if flags & ring::NEXT == 0 {
                return Some(grant);
            }
            next = after;
        }
    }
}
