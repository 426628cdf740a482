// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The [`Source`] from which a pool takes its chains, and its implementation for rings in mapped
//! memory. The other implementation uses KVM's hypercalls.

use std::sync::Arc;

use devfile_base::sys::Waker;
use nix::Result;
use nix::errno::Errno;

use crate::ring::AvailIndex;
use crate::{Chain, Ring, Spinner};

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
    /// The index of the chain's ring. The next search starts after that ring, so that a busy ring
    /// cannot starve the others.
    ring: usize,
    avail_indexes: Vec<AvailIndex>,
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
                match live.read(&current.chain, 0, (&mut front[..len]).into()) {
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
        live.read(&current.chain, offset, into.into())
    }

    fn write(&self, current: &CurrentChain, offset: usize, data: &[u8]) -> Result<()> {
        let live = self.0[current.ring].wait_live()?;
        live.write(&current.chain, offset, data)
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
