// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The driver's side of a split ring.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::ring::{self, Descriptor, Layout, Used};
use crate::{Memory, TIMEOUT};

/// Each head has a preallocated slot of three parts of this size: an indirect table, a readable
/// buffer and a writable buffer.
const PART_SIZE: u64 = 256;
const SLOT_SIZE: u64 = 3 * PART_SIZE;

/// As in the guest driver: even if spinning never succeeds, one call in this many still spins.
const MAX_BACKOFF: u32 = 256;

/// A run of guest memory in a chain.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub address: u64,
    pub len: u32,
    pub writable: bool,
}

impl Segment {
    pub fn readable(address: u64, len: u32) -> Self {
        Self {
            address,
            len,
            writable: false,
        }
    }

    pub fn writable(address: u64, len: u32) -> Self {
        Self {
            address,
            len,
            writable: true,
        }
    }
}

/// A chain in flight, and where its writable part starts.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    head: u16,
    pub reply: u64,
}

/// How to wait for a completion.
#[derive(Clone, Copy, Debug)]
pub enum WaitMode {
    Sleep,
    /// Spin for this long, then sleep.
    Spin(Duration),
    /// Like `Spin`, but spin ever more rarely while the completions come too late for it.
    Adaptive(Duration),
}

#[derive(Clone, Copy)]
enum Head {
    Free,
    InFlight { writable: u64 },
    Done { len: u32 },
}

/// What has passed through a queue.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub chains: u64,
    pub kicks: u64,
    pub interrupts: u64,
    /// The readable bytes that were sent, plus the written bytes that came back.
    pub bytes: u64,
}

pub struct Queue {
    pub wait_mode: WaitMode,
    /// Turned off for a doorbell queue, where a kick is a signal to the relay and must not be sent
    /// merely for a new buffer.
    pub kick_on_send: bool,
    pub layout: Layout,
    pub(crate) kick: EventFd,
    pub(crate) call: EventFd,
    /// The index in the available ring at which the back end resumes when the ring is started.
    pub base: u16,
    memory: Arc<Memory>,
    interrupts: Epoll,
    slots: u64,
    heads: Vec<Head>,
    free: Vec<u16>,
    next_available: u16,
    next_used: u16,
    interrupts_on: bool,
    /// How many waits skip spinning after the last spin failed. `skip` counts them down.
    backoff: u32,
    skip: u32,
    traffic: Traffic,
}

impl Queue {
    pub(crate) fn new(memory: Arc<Memory>, size: u16) -> Result<Self> {
        let entries = u64::from(size);
        let call = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        // The eventfd is watched edge-triggered and not read, so that a sleep is one system call.
        let interrupts = Epoll::new()?;
        let edges = EpollEvent::new(EventSet::IN | EventSet::EDGE_TRIGGERED, 0);
        interrupts.ctl(ControlOperation::Add, call.as_raw_fd(), edges)?;
        Ok(Self {
            wait_mode: WaitMode::Sleep,
            kick_on_send: true,
            layout: Layout {
                size,
                descriptors: memory.allocate(16 * entries),
                available: memory.allocate(6 + 2 * entries),
                used: memory.allocate(6 + 8 * entries),
            },
            kick: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?,
            call,
            base: 0,
            interrupts,
            slots: memory.allocate(SLOT_SIZE * entries),
            memory,
            heads: vec![Head::Free; size.into()],
            free: (0..size).rev().collect(),
            next_available: 0,
            next_used: 0,
            interrupts_on: true,
            backoff: 0,
            skip: 0,
            traffic: Traffic::default(),
        })
    }

    /// Returns an address for `len` bytes of the next chain: that `part` of its slot if they fit,
    /// or else new pages.
    fn room(&self, part: u64, len: usize) -> Result<u64> {
        let head = *self.free.last().context("the queue is full")?;
        Ok(match len as u64 {
            ..=PART_SIZE => self.slots + SLOT_SIZE * u64::from(head) + PART_SIZE * part,
            len => self.memory.allocate(len),
        })
    }

    /// Sends `readable`, joined into one descriptor, and another of `writable` bytes.
    /// A part with no bytes gets no descriptor.
    pub fn send(&mut self, readable: &[&[u8]], writable: usize) -> Result<Ticket> {
        let len = readable.iter().map(|bytes| bytes.len()).sum();
        let segments = [
            Segment::readable(self.room(1, len)?, len.try_into()?),
            Segment::writable(self.room(2, writable)?, writable.try_into()?),
        ];
        let mut address = segments[0].address;
        for bytes in readable {
            self.memory.write(address, *bytes);
            address += bytes.len() as u64;
        }
        self.send_chain(&segments[usize::from(len == 0)..=usize::from(writable != 0)])
    }

    /// Sends any chain, valid or not. As in Linux, several segments go in an indirect table.
    pub fn send_chain(&mut self, segments: &[Segment]) -> Result<Ticket> {
        let table = self.room(0, segments.len() * size_of::<Descriptor>())?;
        self.send_chain_through(table, segments)
    }

    /// Like [`Self::send_chain`], with the indirect table at the address `table`.
    pub fn send_chain_through(&mut self, table: u64, segments: &[Segment]) -> Result<Ticket> {
        let table_len = segments.len() * size_of::<Descriptor>();
        let describe = |segment: &Segment, next: Option<u16>| Descriptor {
            address: segment.address,
            len: segment.len,
            flags: next.map_or(0, |_| ring::NEXT) | if segment.writable { ring::WRITE } else { 0 },
            next: next.unwrap_or(0),
        };
        let first = if let [only] = segments {
            describe(only, None)
        } else {
            let count = u16::try_from(segments.len())?;
            for (index, segment) in (0..count).zip(segments) {
                let next = Some(index + 1).filter(|&next| next < count);
                self.memory
                    .write(ring::descriptor(table, index), &describe(segment, next));
            }
            Descriptor::new(table, table_len.try_into()?, ring::INDIRECT, 0)
        };

        let writable = || segments.iter().filter(|segment| segment.writable);
        let room: u64 = writable().map(|segment| u64::from(segment.len)).sum();
        let total: u64 = segments.iter().map(|segment| u64::from(segment.len)).sum();
        self.traffic.bytes += total - room;
        let reply = writable().next().map_or(0, |segment| segment.address);
        Ok(Ticket {
            reply,
            ..self.send_descriptor(first, room)?
        })
    }

    /// Sends any descriptor as a chain's head. It is an error if more than `writable` bytes of
    /// the chain are used.
    pub fn send_descriptor(&mut self, first: Descriptor, writable: u64) -> Result<Ticket> {
        let head = self.free.pop().context("the queue is full")?;
        self.heads[usize::from(head)] = Head::InFlight { writable };
        self.set_interrupts(self.spin_time().is_none());
        self.memory
            .write(ring::descriptor(self.layout.descriptors, head), &first);
        self.memory
            .write(self.layout.available_entry(self.next_available), &head);
        self.next_available = self.next_available.wrapping_add(1);
        self.memory
            .store(self.layout.available_index(), self.next_available);
        fence(Ordering::SeqCst);
        self.traffic.chains += 1;
        if self.kick_on_send && self.memory.load(self.layout.used) & ring::NO_NOTIFY == 0 {
            self.traffic.kicks += 1;
            self.kick()?;
        }
        Ok(Ticket { head, reply: 0 })
    }

    pub fn kick(&self) -> Result<()> {
        Ok(self.kick.write(1)?)
    }

    pub fn traffic(&mut self) -> Traffic {
        self.traffic.interrupts += self.call.read().unwrap_or(0);
        self.traffic
    }

    fn spin_time(&self) -> Option<Duration> {
        match self.wait_mode {
            WaitMode::Sleep => None,
            WaitMode::Spin(time) => Some(time),
            WaitMode::Adaptive(time) => (self.skip == 0).then_some(time),
        }
    }

    fn set_interrupts(&mut self, on: bool) {
        if self.interrupts_on != on {
            self.interrupts_on = on;
            self.memory.store(
                self.layout.available,
                if on { 0 } else { ring::NO_INTERRUPT },
            );
            fence(Ordering::SeqCst);
        }
    }

    /// Checks all new completions. If `ticket`'s chain is complete, frees its head and returns its
    /// used length.
    fn take(&mut self, ticket: Ticket) -> Result<Option<u32>> {
        let end = self.memory.load(self.layout.used_index());
        while self.next_used != end {
            let Used { id, len } = self.memory.read(self.layout.used_entry(self.next_used));
            self.next_used = self.next_used.wrapping_add(1);
            let Some(head @ &mut Head::InFlight { writable }) = self.heads.get_mut(id as usize)
            else {
                anyhow::bail!("the back end returned chain {id}, which is not in flight");
            };
            ensure!(
                u64::from(len) <= writable,
                "the back end used {len} of {writable} bytes"
            );
            *head = Head::Done { len };
            self.traffic.bytes += u64::from(len);
        }
        let head = &mut self.heads[usize::from(ticket.head)];
        let Head::Done { len } = *head else {
            return Ok(None);
        };
        *head = Head::Free;
        self.free.push(ticket.head);
        Ok(Some(len))
    }

    /// Returns the chain's used length. Its writable part stays valid until the next send.
    pub fn wait(&mut self, ticket: Ticket) -> Result<u32> {
        self.wait_at_most(ticket, TIMEOUT)?
            .context("the back end did not answer")
    }

    pub fn wait_at_most(&mut self, ticket: Ticket, timeout: Duration) -> Result<Option<u32>> {
        let start = Instant::now();
        if let Some(time) = self.spin_time() {
            self.set_interrupts(false);
            while start.elapsed() < time.min(timeout) {
                if let Some(len) = self.take(ticket)? {
                    self.backoff = 0;
                    return Ok(Some(len));
                }
                std::hint::spin_loop();
            }
            self.backoff = (2 * self.backoff).clamp(1, MAX_BACKOFF);
            self.skip = self.backoff;
        } else {
            self.skip = self.skip.saturating_sub(1);
        }
        self.set_interrupts(true);
        loop {
            if let Some(len) = self.take(ticket)? {
                return Ok(Some(len));
            }
            let Some(left) = timeout.checked_sub(start.elapsed()) else {
                return Ok(None);
            };
            let millis = i32::try_from(left.as_millis() + 1)?;
            // Do not check the ring again after a timeout, as that would hide a lost interrupt.
            if self.interrupts.wait(millis, &mut [EpollEvent::default()])? == 0 {
                return Ok(None);
            }
        }
    }
}
