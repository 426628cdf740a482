// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The fuzz targets that play a driver VM, and its side of a ring in the arena.

pub mod link;
pub mod reply;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use devfile_protocol::link::RINGS;
use devfile_relay::arena::Arena;
use devfile_testkit::ring::{self, Descriptor, Layout, Used};
use vm_memory::Bytes;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The heartbeat must not be what ends a session.
const NO_TIMEOUT: Duration = Duration::from_secs(3600);

struct Taken {
    head: u16,
    readable: Vec<u8>,
    writable: Descriptor,
}

struct DeviceSide {
    arena: Arc<Arena>,
    layout: Layout,
    next_available: u16,
    next_used: u16,
}

fn span(address: u64, len: usize) -> Range<usize> {
    let start = address.try_into().unwrap();
    start..start + len
}

impl DeviceSide {
    fn new(arena: &Arc<Arena>, ring: usize) -> Self {
        Self {
            arena: arena.clone(),
            layout: RINGS[ring].into(),
            next_available: 0,
            next_used: 0,
        }
    }

    fn bytes(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.arena.slice(span(address, len)).copy_to(&mut bytes);
        bytes
    }

    fn read<T: FromBytes>(&self, address: u64) -> T {
        T::read_from_bytes(&self.bytes(address, size_of::<T>())).unwrap()
    }

    fn write<T: IntoBytes + Immutable + ?Sized>(&self, address: u64, value: &T) {
        let bytes = value.as_bytes();
        self.arena
            .slice(span(address, bytes.len()))
            .copy_from(bytes);
    }

    fn take(&mut self) -> Option<Taken> {
        if self.read::<u16>(self.layout.available_index()) == self.next_available {
            return None;
        }
        let head = self.read(self.layout.available_entry(self.next_available));
        self.next_available += 1;
        let descriptor = |index| self.read(ring::descriptor(self.layout.descriptors, index));
        let readable: Descriptor = descriptor(head);
        Some(Taken {
            head,
            readable: self.bytes(readable.address, readable.len as usize),
            writable: descriptor(readable.next),
        })
    }

    fn push(&mut self, used: Used) {
        self.write(self.layout.used_entry(self.next_used), &used);
        self.next_used += 1;
        let index = self.arena.slice(span(self.layout.used_index(), 2));
        index.store(self.next_used, 0, Ordering::Release).unwrap();
    }

    /// Writes as much of `reply` as fits, and returns the honest entry for that.
    fn fill(&self, chain: &Taken, reply: &[u8]) -> Used {
        let len = chain.writable.len.min(reply.len().try_into().unwrap());
        self.write(chain.writable.address, &reply[..len as usize]);
        Used {
            id: chain.head.into(),
            len,
        }
    }
}
