// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The *borrowed* front end: an unpatched QEMU's `vhost-user-blk-pci`, which carries our queues.
//!
//! That device has no windows and no epoch, and QEMU does not say why it stops or starts the rings.
//! It does so alike for a pause, a reset, a restored snapshot and a new connection. So the daemon
//! keeps a *mark* in each ring, in a field that the guest zeroes and never reads, and changes it at
//! each stop. At a start, the marks show whose rings these are.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::mem::offset_of;
use std::sync::atomic::Ordering;

use devfile_protocol::{self as wire, Event};
use vhost_user_backend::VringT;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_MQ, virtio_blk_config};
use virtio_queue::QueueT;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use crate::fence::FencedVring;
use crate::{Chain, Ram};

/// The disk's features that the daemon offers.
pub(crate) const FEATURES: u64 = 1 << VIRTIO_BLK_F_BLK_SIZE | 1 << VIRTIO_BLK_F_MQ;

/// Whether our driver has chosen these features. A disk's driver that knows of several queues also
/// accepts the block size, and ours never does.
pub(crate) fn is_our_driver(features: u64) -> bool {
    features & FEATURES == 1 << VIRTIO_BLK_F_MQ
}

/// Whether a read of this many bytes from the start of config space reaches a disk's block size.
pub(crate) fn is_disk_config(len: usize) -> bool {
    len >= offset_of!(virtio_blk_config, blk_size) + size_of::<u32>()
}

/// The config space of a disk with no sectors. Its block size is a magic number, which our driver
/// looks for, and which a disk's driver refuses because it is no power of two.
pub(crate) fn config(magic: u32, len: usize) -> Vec<u8> {
    let mut config = vec![0; offset_of!(virtio_blk_config, blk_size)];
    config.extend(magic.to_le_bytes());
    config.resize(len, 0);
    config
}

#[derive(Debug, PartialEq)]
pub(crate) enum Rings {
    /// A driver has just made them.
    New,
    /// They are as this process has left them.
    Unchanged,
    /// Another process has served them, or a snapshot has rewound them. Their chains may have been
    /// run already, and their descriptors may no longer lead to buffers, so none may be served.
    Stale,
}

/// Where the mark is: `avail_event`, which means nothing without `VIRTIO_RING_F_EVENT_IDX`.
/// Returns `None` for a ring that the guest does not use.
fn mark_address(vring: &FencedVring) -> Option<GuestAddress> {
    let state = vring.get_ref();
    let (used, size) = (state.get_queue().used_ring(), state.get_queue().size());
    (used != 0).then(|| GuestAddress(used.wrapping_add(4 + 8 * u64::from(size))))
}

fn read_mark(vring: &FencedVring, ram: &Ram) -> Option<u16> {
    ram.load(mark_address(vring)?, Ordering::Relaxed).ok()
}

/// Writes a random mark other than 0 and the `old` one, and returns it.
fn write_mark(vring: &FencedVring, ram: &Ram, old: u16) -> Option<u16> {
    let random = RandomState::new();
    let mut candidates = (0u32..).filter_map(|it| u16::try_from(random.hash_one(it) >> 48).ok());
    let mark = candidates.find(|mark| *mark != 0 && *mark != old)?;
    ram.store(mark, mark_address(vring)?, Ordering::Relaxed)
        .ok()?;
    Some(mark)
}

/// The mark that this process last wrote to each ring. Empty while it serves none.
#[derive(Default)]
pub(crate) struct Marks(Vec<Option<u16>>);

impl Marks {
    pub(crate) fn examine(&self, vrings: &[FencedVring], ram: &Ram) -> Rings {
        let found = Vec::from_iter(vrings.iter().map(|vring| read_mark(vring, ram)));
        if found == self.0 {
            Rings::Unchanged
        } else if found.iter().flatten().all(|mark| *mark == 0) {
            Rings::New
        } else {
            Rings::Stale
        }
    }

    /// Marks new rings, before any of them is served.
    pub(crate) fn write(vrings: &[FencedVring], ram: &Ram) -> Self {
        Self(vrings.iter().map(|it| write_mark(it, ram, 0)).collect())
    }

    /// Changes the mark of a ring that has stopped. A snapshot that is taken now has the new mark,
    /// and one that is restored now has an older one.
    pub(crate) fn renew(&mut self, index: usize, vring: &FencedVring, ram: &Ram) {
        // A ring that was stopped again before it was examined may be stale, and must stay so.
        if let Some(mark) = self.0.get_mut(index)
            && let Some(old) = mark.filter(|old| read_mark(vring, ram) == Some(*old))
        {
            *mark = write_mark(vring, ram, old);
        }
    }
}

/// Tells the driver of stale rings to reset the device. Returns `false` if the queue has no buffer,
/// and the guest then kicks it when it adds one.
pub(crate) fn send_start_over(events: &FencedVring, ram: &Ram) -> io::Result<bool> {
    let mut state = events.get_mut();
    let queue = state.get_queue_mut();
    // Events complete in order, so the buffers from the used index on are all still available.
    queue.set_next_avail(queue.next_used());
    queue.enable_notification(ram).map_err(io::Error::other)?;
    let Some(descriptors) = queue.pop_descriptor_chain(ram) else {
        // An earlier worker may have died between using the last buffer and its interrupt.
        return state.signal_used_queue().map(|()| false);
    };
    let mut chain = Chain::default();
    chain.load(descriptors.head_index(), descriptors, ram);
    let event = Event {
        kind: wire::EVENT_START_OVER,
        ..Event::default()
    };
    // A link's buffer is too short for an event. There the buffer's return is the whole message.
    let bytes = &event.as_bytes()[..size_of::<Event>().min(chain.writable.len())];
    (chain.writable).visit(ram, 0, bytes.len(), |buffer, at| {
        buffer.copy_from(&bytes[at..])
    })?;
    let len = bytes.len().try_into().map_err(io::Error::other)?;
    queue
        .add_used(ram, chain.head, len)
        .map_err(io::Error::other)?;
    state.signal_used_queue().map(|()| true)
}
