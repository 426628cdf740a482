// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The device side of a split ring, from one reset to the next.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};

use devfile_base::sys::{Locked, Waker};
use nix::Result;
use nix::errno::Errno;
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, VolatileSlice};

use crate::{Chain, Memory};

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Not started yet, or its VM is paused. Completions wait until the ring is live.
    Stopped,
    Live,
    /// Reset or broken. The peer's memory is never touched again.
    Dead,
}

/// Serves a ring in place of this process, as KVM does. It is called whenever the ring starts or
/// stops. It must itself report the pages that it writes to QEMU.
pub trait Delegate: Send {
    fn start(&self, queue: &Queue, kick: BorrowedFd, call: BorrowedFd);

    /// Returns the index in the available ring to resume at, if the delegate has been taking
    /// chains.
    fn stop(&self) -> Option<u16>;
}

struct State {
    phase: Phase,
    queue: Queue,
    memory: Memory,
    kick: Option<OwnedFd>,
    waker: Option<Arc<Waker>>,
    call_fd: Option<OwnedFd>,
    error_fd: Option<Arc<File>>,
    delegate: Option<Box<dyn Delegate>>,
}

impl State {
    fn start_delegate(&self) {
        if let (Some(delegate), Some(kick), Some(call)) =
            (&self.delegate, &self.kick, &self.call_fd)
        {
            delegate.start(&self.queue, kick.as_fd(), call.as_fd());
        }
    }

    fn stop_delegate(&mut self) {
        let Some(delegate) = &self.delegate else {
            return;
        };
        let next = delegate.stop();
        if self.phase != Phase::Live {
            return;
        }
        // A delegate that has failed no longer knows its place. QEMU refuses to load a ring whose
        // place is before the used index.
        let used = || self.queue.used_idx(&*self.memory, Ordering::Relaxed).ok();
        if let Some(next) = next.or_else(|| Some(used()?.0)) {
            self.queue.set_next_avail(next);
        }
    }

    fn watch_kick(&self) -> Result<()> {
        if let (Some(kick), Some(waker)) = (&self.kick, &self.waker) {
            waker.watch(kick)?;
            waker.wake();
        }
        Ok(())
    }

    fn unwatch_kick(&self) {
        if let (Some(kick), Some(waker)) = (&self.kick, &self.waker) {
            waker.unwatch(kick);
        }
    }
}

pub struct Ring {
    state: Mutex<State>,
    phase_changed: Condvar,
    /// Lets a scan of all rings skip the unused ones without locking them.
    started: AtomicBool,
    call: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Ring {
    pub fn new(memory: Memory) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State {
                phase: Phase::Stopped,
                queue: Queue::default(),
                memory,
                kick: None,
                waker: None,
                call_fd: None,
                error_fd: None,
                delegate: None,
            }),
            phase_changed: Condvar::new(),
            started: AtomicBool::new(false),
            call: OnceLock::new(),
        })
    }

    /// Starts or resumes the ring. `call` interrupts the peer.
    pub fn start(
        &self,
        mut queue: Queue,
        kick: OwnedFd,
        call: impl Fn() + Send + Sync + 'static,
    ) -> io::Result<()> {
        let mut state = self.state.locked();
        if state.phase != Phase::Stopped {
            // The library may have consumed the kick that caused this call, so wake the waiter.
            state.waker.iter().for_each(|waker| waker.wake());
            return Ok(());
        }
        queue
            .enable_notification(&*state.memory)
            .map_err(io::Error::other)?;
        if self.call.set(Box::new(call)).is_err() {
            // An interrupt may have been lost while the ring was being stopped.
            self.interrupt();
        }
        state.queue = queue;
        state.kick = Some(kick);
        state.phase = Phase::Live;
        state.start_delegate();
        self.started.store(true, Ordering::Release);
        self.phase_changed.notify_all();
        Ok(state.watch_kick()?)
    }

    /// Pauses the ring. If it was live, returns the index in the available ring to resume at.
    pub fn stop(&self) -> Option<u16> {
        let mut live = self.lock_live()?;
        live.enter(Phase::Stopped);
        Some(live.state.queue.next_avail())
    }

    pub fn kill(&self) {
        LiveRing {
            ring: self,
            state: self.state.locked(),
        }
        .enter(Phase::Dead);
    }

    pub fn is_stopped(&self) -> bool {
        self.state.locked().phase == Phase::Stopped
    }

    pub fn memory(&self) -> Memory {
        self.state.locked().memory.clone()
    }

    pub(crate) fn set_memory(&self, memory: Memory) {
        self.state.locked().memory = memory;
    }

    /// Sets the eventfd that the next start's `call` signals. Only a delegate needs the descriptor.
    pub(super) fn set_call_fd(&self, fd: Option<OwnedFd>) {
        self.state.locked().call_fd = fd;
    }

    pub(super) fn set_error_fd(&self, file: Option<Arc<File>>) {
        self.state.locked().error_fd = file;
    }

    /// The descriptor that QEMU has passed with `SET_VRING_ERR`: the fence on ring 0, and KVM's
    /// port on ring 1.
    pub fn error_fd(&self) -> Option<Arc<File>> {
        self.state.locked().error_fd.clone()
    }

    pub fn delegate(&self, delegate: impl Delegate + 'static) {
        let mut state = self.state.locked();
        state.delegate = Some(Box::new(delegate));
        state.start_delegate();
    }

    /// From now on, wakes `waker` at each of the ring's kicks, and whenever the ring starts.
    pub fn wake_on_kick(&self, waker: &Arc<Waker>) -> Result<()> {
        let mut state = self.state.locked();
        state.unwatch_kick();
        state.waker = Some(waker.clone());
        state.watch_kick()
    }

    /// Locks the ring, or returns `None` if it is stopped or dead.
    pub fn lock_live(&self) -> Option<LiveRing<'_>> {
        if !self.started.load(Ordering::Acquire) {
            return None;
        }
        let state = self.state.locked();
        (state.phase == Phase::Live).then(|| LiveRing { ring: self, state })
    }

    /// Waits while the ring is stopped. Fails if it is dead.
    pub fn wait_live(&self) -> Result<LiveRing<'_>> {
        let state = self
            .state
            .locked_when(&self.phase_changed, |state| state.phase != Phase::Stopped);
        (state.phase == Phase::Live)
            .then(|| LiveRing { ring: self, state })
            .ok_or(Errno::ENODEV)
    }

    fn interrupt(&self) {
        if let Some(call) = self.call.get() {
            call();
        }
    }
}

/// A locked ring. It can be neither stopped nor reset while this guard exists.
pub struct LiveRing<'a> {
    ring: &'a Ring,
    state: MutexGuard<'a, State>,
}

impl LiveRing<'_> {
    fn enter(&mut self, phase: Phase) {
        self.state.stop_delegate();
        self.state.unwatch_kick();
        self.state.kick = None;
        self.state.phase = phase;
        self.ring.phase_changed.notify_all();
    }

    /// Runs a ring operation. A failure means that the peer has corrupted the ring, which then
    /// stays dead until the device is reset.
    fn run_or_kill<T>(
        &mut self,
        operation: impl FnOnce(&mut Queue, &Memory) -> std::result::Result<T, virtio_queue::Error>,
    ) -> Option<T> {
        let State {
            phase: Phase::Live,
            queue,
            memory,
            ..
        } = &mut *self.state
        else {
            return None;
        };
        operation(queue, memory)
            .inspect_err(|error| {
                log::warn!("a VM has broken a ring, which stays dead until it is reset: {error}");
                self.enter(Phase::Dead);
            })
            .ok()
    }

    /// Moves the next chain, if there is one, into `chain`.
    pub fn take(&mut self, chain: &mut Chain) -> bool {
        self.run_or_kill(|queue, memory| {
            let seen = queue.next_avail();
            let available = queue.avail_idx(&**memory, Ordering::Acquire)?.0;
            if available == seen {
                return Ok(false);
            }
            let size = queue.size();
            let descriptors = queue
                .iter(&**memory)?
                .next()
                .filter(|descriptors| descriptors.head_index() < size)
                .ok_or(virtio_queue::Error::InvalidDescriptorIndex)?;
            chain.load(descriptors.head_index(), descriptors, memory);
            Ok(true)
        }) == Some(true)
    }

    pub(crate) fn has_chain(&mut self) -> bool {
        self.run_or_kill(|queue, memory| {
            Ok(queue.avail_idx(&**memory, Ordering::Acquire)?.0 != queue.next_avail())
        }) == Some(true)
    }

    /// How many chains the peer is waiting for. Both indexes are in the peer's memory, so the count
    /// is not to be trusted.
    pub fn outstanding(&mut self) -> usize {
        let count = self.run_or_kill(|queue, memory| {
            let used = queue.used_idx(&**memory, Ordering::Relaxed)?;
            Ok((queue.avail_idx(&**memory, Ordering::Relaxed)? - used).0)
        });
        count.unwrap_or(0).into()
    }

    /// Enables kicks. Returns whether a chain is already waiting, since no kick may come for that.
    pub fn allow_kicks(&mut self) -> bool {
        self.run_or_kill(|queue, memory| queue.enable_notification(&**memory)) == Some(true)
    }

    pub fn suppress_kicks(&mut self) {
        self.run_or_kill(|queue, memory| queue.disable_notification(&**memory));
    }

    /// Copies from the chain's readable part.
    pub fn read(&self, chain: &Chain, offset: usize, into: VolatileSlice) -> Result<()> {
        chain
            .readable
            .visit(&self.state.memory, offset, into.len(), |granted, at| {
                if let Ok(rest) = into.offset(at) {
                    granted.copy_to_volatile_slice(rest);
                }
            })
    }

    /// Copies to the chain's writable part.
    pub fn write(&self, chain: &Chain, offset: usize, data: &[u8]) -> Result<()> {
        chain
            .writable
            .visit(&self.state.memory, offset, data.len(), |granted, at| {
                granted.copy_from(&data[at..]);
            })
    }

    /// Copies from the chain's writable part.
    pub fn read_back(&self, chain: &Chain, offset: usize, into: &mut [u8]) -> Result<()> {
        chain
            .writable
            .visit(&self.state.memory, offset, into.len(), |granted, at| {
                granted.copy_to(&mut into[at..]);
            })
    }

    /// Copies `data`, which is memory shared with another peer, to the start of the chain's
    /// writable part.
    pub fn write_shared(&self, chain: &Chain, data: VolatileSlice) -> Result<()> {
        chain
            .writable
            .visit(&self.state.memory, 0, data.len(), |granted, at| {
                if let Ok(rest) = data.offset(at) {
                    rest.copy_to_volatile_slice(granted);
                }
            })
    }

    /// Puts the chain in the used ring, which ends its grants. Interrupts the peer, unless it has
    /// suppressed interrupts because it is spinning.
    pub fn complete(mut self, chain: &Chain, written: usize) {
        let wanted = self.run_or_kill(|queue, memory| {
            queue.add_used(&**memory, chain.head, written.try_into().unwrap_or(0))?;
            // Pairs with the peer's barrier between clearing its flag and checking the ring.
            fence(Ordering::SeqCst);
            let flags: u16 = memory
                .load(GuestAddress(queue.avail_ring()), Ordering::Relaxed)
                .map_err(virtio_queue::Error::GuestMemory)?;
            Ok(u32::from(flags) & VRING_AVAIL_F_NO_INTERRUPT == 0)
        });
        drop(self.state);
        if wanted == Some(true) {
            self.ring.interrupt();
        }
    }

    pub(super) fn avail_index(&self) -> AvailIndex {
        AvailIndex {
            memory: self.state.memory.clone(),
            index: GuestAddress(self.state.queue.avail_ring().wrapping_add(2)),
            seen: self.state.queue.next_avail(),
        }
    }
}

/// A view of a ring's available index, so that a thread can spin on it without the ring's lock.
pub(super) struct AvailIndex {
    memory: Memory,
    index: GuestAddress,
    seen: u16,
}

impl AvailIndex {
    pub(crate) fn has_chain(&self) -> bool {
        !self
            .memory
            .load::<u16>(self.index, Ordering::Relaxed)
            .is_ok_and(|index| index == self.seen)
    }
}
