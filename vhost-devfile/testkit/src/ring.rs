// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The layout of a split ring.

use std::ops::Range;

use devfile_protocol::link::RingLayout;
use virtio_bindings::virtio_ring as bindings;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const fn flag(binding: u32) -> u16 {
    let [low, high, ..] = binding.to_le_bytes();
    u16::from_le_bytes([low, high])
}

pub const NEXT: u16 = flag(bindings::VRING_DESC_F_NEXT);
pub const WRITE: u16 = flag(bindings::VRING_DESC_F_WRITE);
pub const INDIRECT: u16 = flag(bindings::VRING_DESC_F_INDIRECT);
pub const NO_INTERRUPT: u16 = flag(bindings::VRING_AVAIL_F_NO_INTERRUPT);
pub const NO_NOTIFY: u16 = flag(bindings::VRING_USED_F_NO_NOTIFY);

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    pub address: u64,
    pub len: u32,
    pub flags: u16,
    pub next: u16,
}

impl Descriptor {
    pub fn new(address: u64, len: u32, flags: u16, next: u16) -> Self {
        Self {
            address,
            len,
            flags,
            next,
        }
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Used {
    pub id: u32,
    pub len: u32,
}

/// The address of entry `index` in a table of descriptors.
pub fn descriptor(table: u64, index: u16) -> u64 {
    table + size_of::<Descriptor>() as u64 * u64::from(index)
}

/// The addresses of a split ring's parts. The available and used rings start with their flags.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

impl From<RingLayout> for Layout {
    fn from(ring: RingLayout) -> Self {
        Self {
            size: ring.size,
            descriptors: ring.descriptors as u64,
            available: ring.available as u64,
            used: ring.used as u64,
        }
    }
}

impl Layout {
    pub fn available_index(&self) -> u64 {
        self.available + 2
    }

    pub fn available_entry(&self, index: u16) -> u64 {
        self.available + 4 + 2 * u64::from(index % self.size)
    }

    pub fn used_index(&self) -> u64 {
        self.used + 2
    }

    /// The addresses of the whole used ring, which the device may write.
    pub fn used_ring(&self) -> Range<u64> {
        self.used..self.used_entry(self.size - 1) + size_of::<Used>() as u64
    }

    pub fn used_entry(&self, index: u16) -> u64 {
        self.used + 4 + size_of::<Used>() as u64 * u64::from(index % self.size)
    }
}
