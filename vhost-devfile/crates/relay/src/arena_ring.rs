// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The driver side of a split ring in the arena. The device side is the engine in the driver VM,
//! which is not trusted.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use devfile_protocol::link::RingLayout;
use devfile_virtio::{Chain, Ring};
use virtio_bindings::virtio_ring::{
    VRING_AVAIL_F_NO_INTERRUPT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE, VRING_USED_F_NO_NOTIFY,
};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{AtomicAccess, ByteValued, Bytes};

use crate::ProtocolViolation;
use crate::arena::{Arena, Space};

// Offsets in the available and the used ring.
const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;

/// A chain that the engine has returned. Its space in the arena stays allocated until this is
/// dropped.
pub(crate) struct Returned<T> {
    pub space: Space,
    /// The length of the reply, which has been checked against the writable part's length.
    pub written: usize,
    pub tag: T,
}

/// A ring whose chains each carry a tag `T`, kept in the relay's own memory. Each chain has two
/// descriptors: slot `n` owns descriptors `2n` and `2n + 1`.
pub(crate) struct ArenaRing<T> {
    arena: Arc<Arena>,
    layout: RingLayout,
    slots: Vec<Option<(Space, T)>>,
    free: Vec<u16>,
    next_available: u16,
    next_used: u16,
    doorbell: Arc<Ring>,
    doorbell_buffer: Chain,
    /// A chain has been posted since the engine was last notified.
    needs_doorbell: bool,
}

impl<T> ArenaRing<T> {
    pub(crate) fn new(arena: Arc<Arena>, layout: RingLayout, doorbell: Arc<Ring>) -> Self {
        let slots = 0..layout.size / 2;
        Self {
            arena,
            layout,
            slots: slots.clone().map(|_| None).collect(),
            free: slots.rev().collect(),
            next_available: 0,
            next_used: 0,
            doorbell,
            doorbell_buffer: Chain::default(),
            needs_doorbell: false,
        }
    }

    fn load<V: AtomicAccess>(&self, at: usize, order: Ordering) -> V {
        self.arena
            .slice(at..at + size_of::<V>())
            .load(0, order)
            .expect("the field is aligned")
    }

    fn store(&self, at: usize, value: u16, order: Ordering) {
        self.arena
            .slice(at..at + 2)
            .store(value, 0, order)
            .expect("the field is aligned");
    }

    // The flags are 16-bit, and a part is far below 4 GiB.
    #[allow(clippy::cast_possible_truncation)]
    fn describe(&self, index: u16, part: &Range<usize>, flags: u32) {
        let descriptor = Descriptor::new(
            part.start as u64,
            part.len() as u32,
            flags as u16,
            index + 1,
        );
        let at = self.layout.descriptors + usize::from(index) * size_of::<Descriptor>();
        self.arena
            .slice(at..at + size_of::<Descriptor>())
            .copy_from(descriptor.as_slice());
    }

    pub(crate) fn capacity(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.free.is_empty()
    }

    /// Makes a chain available. The ring must not be full. Follow with [`Self::notify`].
    pub(crate) fn post(&mut self, space: Space, tag: T) {
        let slot = self.free.pop().expect("the ring has room");
        let head = 2 * slot;
        self.describe(head, &space.readable, VRING_DESC_F_NEXT);
        self.describe(head + 1, &space.writable, VRING_DESC_F_WRITE);
        self.slots[usize::from(slot)] = Some((space, tag));

        let entry = usize::from(self.next_available % self.layout.size);
        self.store(
            self.layout.available + ENTRIES + 2 * entry,
            head,
            Ordering::Relaxed,
        );
        self.next_available = self.next_available.wrapping_add(1);
        self.store(
            self.layout.available + INDEX,
            self.next_available,
            Ordering::Release,
        );
        self.needs_doorbell = true;
    }

    /// Takes back all chains in flight. Nothing may be posted afterwards.
    pub(crate) fn abandon(&mut self) -> impl Iterator<Item = (Space, T)> {
        self.slots.iter_mut().filter_map(Option::take)
    }

    /// Rings the engine's doorbell for newly posted chains, unless the engine has suppressed kicks.
    /// This does nothing while the driver VM is paused, so call it again when that resumes.
    pub(crate) fn notify(&mut self) {
        if !self.needs_doorbell {
            return;
        }
        // Pairs with the engine's barrier between allowing kicks and checking the ring.
        fence(Ordering::SeqCst);
        let flags: u16 = self.load(self.layout.used + FLAGS, Ordering::Relaxed);
        if u32::from(flags) & VRING_USED_F_NO_NOTIFY == 0 {
            let Some(mut doorbell) = self.doorbell.lock_live() else {
                return;
            };
            if doorbell.take(&mut self.doorbell_buffer) {
                doorbell.complete(&self.doorbell_buffer, 0);
            }
        }
        self.needs_doorbell = false;
    }

    /// Whether the driver VM is running, as opposed to paused.
    pub(crate) fn peer_is_running(&self) -> bool {
        !self.doorbell.is_stopped()
    }

    pub(crate) fn suppress_interrupts(&self) {
        const NO_INTERRUPT: u16 = 1;
        const _: () = assert!(NO_INTERRUPT as u32 == VRING_AVAIL_F_NO_INTERRUPT);
        self.store(
            self.layout.available + FLAGS,
            NO_INTERRUPT,
            Ordering::Relaxed,
        );
    }

    /// Enables interrupts. Returns whether a chain has already been returned, since no interrupt
    /// may come for that.
    pub(crate) fn allow_interrupts(&self) -> bool {
        self.store(self.layout.available + FLAGS, 0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.has_returned()
    }

    fn has_returned(&self) -> bool {
        self.load::<u16>(self.layout.used + INDEX, Ordering::Acquire) != self.next_used
    }

    /// Takes the next chain from the used ring, after checking its index and its length.
    pub(crate) fn reap(&mut self) -> Result<Option<Returned<T>>, ProtocolViolation> {
        if !self.has_returned() {
            return Ok(None);
        }
        let entry = self.layout.used + ENTRIES + 8 * usize::from(self.next_used % self.layout.size);
        let head: u32 = self.load(entry, Ordering::Relaxed);
        let written = self.load::<u32>(entry + 4, Ordering::Relaxed) as usize;
        self.next_used = self.next_used.wrapping_add(1);

        let unsolicited = || ProtocolViolation("answered a request that is not in flight");
        let slot = u16::try_from(head / 2)
            .ok()
            .filter(|_| head.is_multiple_of(2));
        let slot = slot.ok_or_else(unsolicited)?;
        let taken = self.slots.get_mut(usize::from(slot)).and_then(Option::take);
        let (space, tag) = taken.ok_or_else(unsolicited)?;
        self.free.push(slot);
        if written > space.writable.len() {
            return Err(ProtocolViolation("sent a reply longer than its grant"));
        }
        Ok(Some(Returned {
            space,
            written,
            tag,
        }))
    }
}
