// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The [`Source`] from which a pool takes its chains, and its implementation for rings in mapped
//! memory. The other implementation uses KVM's hypercalls.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use devfile_base::sys::Waker;
use nix::Result;
use nix::errno::Errno;

use crate::ring::AvailIndex;
use crate::{Chain, LiveRing, Ring, Spinner};

/// The lengths of a chain's two parts.
#[derive(Clone, Copy, Default)]
pub struct Sizes {
    pub readable: usize,
    pub writable: usize,
}

/// One or more queues of chains. Reads, writes and completions block while the peer is paused;
/// `take` does not.
pub trait Source: Send + Sync + 'static {
    /// Each thread's record of the chain that it is handling.
    type Current: Default;

    fn wake_on_kick(&self, waker: &Arc<Waker>) -> Result<()>;

    /// Shuts the source down. The peer's memory is never touched again.
    fn kill(&self);

    /// Takes a chain if there is one, copies its first bytes to `front`, and passes them to `admit`
    /// before another chain can be taken. Kicks are enabled afterwards. Returns whether another
    /// chain is waiting.
    fn take(
        &self,
        current: &mut Self::Current,
        front: &mut [u8],
        spinner: Option<&mut Spinner>,
        admit: impl FnMut(&[u8], Sizes),
    ) -> bool;

    fn read(&self, current: &Self::Current, offset: usize, into: &mut [u8]) -> Result<()>;

    fn write(&self, current: &Self::Current, offset: usize, data: &[u8]) -> Result<()>;

    fn read_back(&self, _current: &Self::Current, _offset: usize, _into: &mut [u8]) -> Result<()> {
        Err(Errno::ENOSYS)
    }

    /// Writes `front` to the start of the writable part, and returns the chain to the peer. With
    /// `will_spin`, the caller promises to call `take` with a spinner next, so the peer need not
    /// kick for its next chain.
    fn complete(
        &self,
        current: &Self::Current,
        front: &[u8],
        written: usize,
        will_spin: bool,
    ) -> Result<()>;
}

pub(crate) struct Rings(pub Vec<Arc<Ring>>);

#[derive(Default)]
pub(crate) struct CurrentChain {
    chain: Chain,
    /// The request's id, which is its first bytes, and is not 0.
    id: Option<[u8; 8]>,
    /// The index of the chain's ring. The next search starts after that ring, so that a busy ring
    /// cannot starve the others.
    ring: usize,
    avail_indexes: Vec<AvailIndex>,
}

impl CurrentChain {
    /// Fails if the chain's memory has been replaced. When a relay goes, a driver VM's QEMU puts
    /// blank pages in place of the arena. An access just before this check may then have read zeros
    /// for a request's data, or have left the relay unaware that the request has begun.
    fn check_present(&self, live: &LiveRing) -> Result<()> {
        let Some(id) = self.id else { return Ok(()) };
        fence(Ordering::SeqCst);
        let mut found = [0; 8];
        live.read(&self.chain, 0, (&mut found[..]).into())?;
        (found == id).then_some(()).ok_or(Errno::ENODEV)
    }
}

impl Rings {
    fn spin(&self, current: &mut CurrentChain, spinner: &mut Spinner) {
        for (index, ring) in self.0.iter().enumerate() {
            if let Some(mut live) = ring.lock_live() {
                if index != current.ring {
                    live.suppress_kicks();
                }
                current.avail_indexes.push(live.avail_index());
            }
        }
        spinner.spin(|| current.avail_indexes.iter().any(AvailIndex::has_chain));
        current.avail_indexes.clear();
    }
}

impl Source for Rings {
    type Current = CurrentChain;

    fn wake_on_kick(&self, waker: &Arc<Waker>) -> Result<()> {
        self.0.iter().try_for_each(|ring| ring.wake_on_kick(waker))
    }

    fn kill(&self) {
        self.0.iter().for_each(|ring| ring.kill());
    }

    fn take(
        &self,
        current: &mut CurrentChain,
        front: &mut [u8],
        spinner: Option<&mut Spinner>,
        mut admit: impl FnMut(&[u8], Sizes),
    ) -> bool {
        let kicks_suppressed = spinner.map(|spinner| self.spin(current, spinner)).is_some();
        let (mut taken, mut more) = (false, false);
        for index in (current.ring + 1..self.0.len()).chain(0..=current.ring) {
            let Some(mut live) = self.0[index].lock_live() else {
                continue;
            };
            if !taken && live.take(&mut current.chain) {
                (taken, current.ring) = (true, index);
                let sizes = Sizes {
                    readable: current.chain.readable.len(),
                    writable: current.chain.writable.len(),
                };
                let len = front.len().min(sizes.readable);
                let read = live.read(&current.chain, 0, (&mut front[..len]).into());
                current.id = front[..len].first_chunk().copied();
                match read {
                    Ok(()) => admit(&front[..len], sizes),
                    Err(_) => admit(&[], Sizes::default()),
                }
            }
            more |= if kicks_suppressed {
                live.allow_kicks()
            } else {
                live.has_chain()
            };
        }
        more
    }

    fn read(&self, current: &CurrentChain, offset: usize, into: &mut [u8]) -> Result<()> {
        let live = self.0[current.ring].wait_live()?;
        live.read(&current.chain, offset, into.into())?;
        current.check_present(&live)
    }

    fn write(&self, current: &CurrentChain, offset: usize, data: &[u8]) -> Result<()> {
        let live = self.0[current.ring].wait_live()?;
        live.write(&current.chain, offset, data)?;
        current.check_present(&live)
    }

    fn read_back(&self, current: &CurrentChain, offset: usize, into: &mut [u8]) -> Result<()> {
        let live = self.0[current.ring].wait_live()?;
        live.read_back(&current.chain, offset, into)
    }

    fn complete(
        &self,
        current: &CurrentChain,
        front: &[u8],
        written: usize,
        will_spin: bool,
    ) -> Result<()> {
        let mut live = self.0[current.ring].wait_live()?;
        if will_spin {
            live.suppress_kicks();
        }
        let flushed = live.write(&current.chain, 0, front);
        live.complete(&current.chain, flushed.map_or(0, |()| written));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
    use virtio_queue::desc::split::Descriptor;
    use virtio_queue::{Queue, QueueState};
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::{Memory, Ram};

    #[test]
    fn a_chain_whose_memory_has_gone_blank_can_be_neither_read_nor_written() {
        let (descriptors, available, used, request, reply) = (256, 512, 768, 1024, 2048);
        let memory = Memory::new(Ram::from_ranges(&[(GuestAddress(0), 4096)]).unwrap());
        let put = |bytes: &[u8], at| memory.write_slice(bytes, GuestAddress(at)).unwrap();
        for (at, address, flags) in [
            (0, request, VRING_DESC_F_NEXT),
            (16, reply, VRING_DESC_F_WRITE),
        ] {
            let descriptor = Descriptor::new(address, 16, flags.try_into().unwrap(), 1);
            memory
                .write_obj(descriptor, GuestAddress(descriptors + at))
                .unwrap();
        }
        put(b"its id, its data", request);
        put(&1u16.to_le_bytes(), available + 2);
        let queue = Queue::try_from(QueueState {
            max_size: 2,
            size: 2,
            ready: true,
            desc_table: descriptors,
            avail_ring: available,
            used_ring: used,
            ..QueueState::default()
        });
        let (ring, (kick, _)) = (Ring::new(memory.clone()), UnixStream::pair().unwrap());
        ring.start(queue.unwrap(), kick.into(), || ()).unwrap();

        let (rings, mut current) = (Rings(vec![ring]), CurrentChain::default());
        rings.take(&mut current, &mut [0; 8], None, |_, _| ());
        let mut data = [0; 8];
        rings.read(&current, 8, &mut data).unwrap();
        assert_eq!(&data, b"its data");
        rings.write(&current, 0, b"begun").unwrap();

        put(&[0; 4096], 0);
        assert_eq!(rings.read(&current, 8, &mut data), Err(Errno::ENODEV));
        assert_eq!(rings.write(&current, 0, b"begun"), Err(Errno::ENODEV));
    }
}
