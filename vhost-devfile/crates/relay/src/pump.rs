// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The relay's data path: copies grants between the guest's rings and the arena's.

use std::collections::VecDeque;
use std::sync::Arc;

use devfile_base::limits::MAX_PART;
use devfile_base::sys::{Waker, negated};
use devfile_control::monitor::{Call, Monitor};
use devfile_protocol::link::{FEATURE_REATTACH, NOT_BEGUN};
use devfile_protocol::{QUEUE_EVENT, QUEUE_REQUEST, Reply};
use devfile_virtio::{Chain, LiveRing, Notify, Ring, Spinner};
use nix::errno::Errno;
use zerocopy::IntoBytes;

use crate::arena::{Arena, Space};
use crate::arena_ring::{ArenaRing, Returned};
use crate::link::Link;
use crate::pending_calls::{PendingCall, PendingCalls, Progress};
use crate::{ProtocolViolation, monitor_hooks};

/// While the engine has this many event buffers, the guest need not kick for each new one.
const ENOUGH_EVENT_BUFFERS: usize = 16;

/// Where a request in the arena was copied from, so that its reply can be copied back there.
pub(crate) struct Origin {
    pub ring: usize,
    pub chain: Chain,
    pub call: Option<Call>,
    /// The order in which chains were sent, so that they can be resent in that order.
    pub sequence: u64,
}

/// Forwards chains from some of the guest's rings to one ring in the arena, and their answers back.
struct Forwarder<'a> {
    guest: &'a [Arc<Ring>],
    engine: ArenaRing<Origin>,
    /// Answers that have yet to be copied to the guest. They stay here while the guest is paused.
    answers: VecDeque<Returned<Origin>>,
    /// Calls that an earlier engine has left unfinished. They are sent before any new call.
    backlog: VecDeque<PendingCall>,
    /// Whether each reply starts out as [`NOT_BEGUN`], which the engine overwrites when it begins
    /// the call.
    marks_not_begun: bool,
    last_sequence: u64,
    spare_chains: Vec<Chain>,
    /// The guest's kicks are suppressed while this many chains are outstanding.
    kick_threshold: usize,
    /// Set for the request queues, and not for the event queue.
    monitor: Option<&'a Monitor>,
}

impl<'a> Forwarder<'a> {
    fn new(guest: &'a [Arc<Ring>], engine: ArenaRing<Origin>, kick_threshold: usize) -> Self {
        Self {
            guest,
            kick_threshold: kick_threshold.min(engine.capacity()),
            engine,
            answers: VecDeque::new(),
            backlog: VecDeque::new(),
            marks_not_begun: false,
            last_sequence: 0,
            spare_chains: Vec::new(),
            monitor: None,
        }
    }

    fn outstanding(&self) -> usize {
        self.engine.in_flight() + self.answers.len()
    }

    fn has_room(&self) -> bool {
        self.outstanding() < self.engine.capacity()
    }

    /// Sends the engine at most one chain from each ring. Returns whether there was any.
    fn forward(&mut self, arena: &Arc<Arena>) -> bool {
        if !self.backlog.is_empty() {
            return self.forward_backlog(arena);
        }
        let mut moved = false;
        for (index, ring) in self.guest.iter().enumerate() {
            if !self.has_room() {
                break;
            }
            let Some(mut live) = ring.lock_live() else {
                continue;
            };
            let mut chain = self.spare_chains.pop().unwrap_or_default();
            if !live.take(&mut chain) {
                self.spare_chains.push(chain);
                continue;
            }
            moved = true;
            let origin = Origin {
                ring: index,
                call: monitor_hooks::begin(self.monitor, &live, &chain),
                chain,
                sequence: 0,
            };
            self.send(live, origin, arena);
        }
        self.engine.notify();
        moved
    }

    fn forward_backlog(&mut self, arena: &Arc<Arena>) -> bool {
        let next = self.backlog.front().filter(|_| self.has_room());
        let live = next.and_then(|call| self.guest[call.origin.ring].lock_live());
        let Some((live, call)) = live.and_then(|live| Some((live, self.backlog.pop_front()?)))
        else {
            return false;
        };
        match call.may_be_sent(&live, self.monitor) {
            true => self.send(live, call.origin, arena),
            false => call.answer(live, self.monitor, negated(Errno::EIO)),
        }
        self.engine.notify();
        true
    }

    fn send(&mut self, live: LiveRing, mut origin: Origin, arena: &Arc<Arena>) {
        match copy_in(&live, &origin.chain, arena) {
            Ok(space) => {
                if self.marks_not_begun {
                    space
                        .reply(size_of::<Reply>())
                        .copy_from(NOT_BEGUN.as_bytes());
                }
                self.last_sequence += 1;
                origin.sequence = self.last_sequence;
                self.engine.post(space, origin);
            }
            Err(errno) => {
                let Origin { chain, call, .. } = origin;
                let line = monitor_hooks::end(self.monitor.zip(call), &live, &chain, Err(errno));
                let result = negated(errno);
                let reply = live.write(&chain, 0, Reply { result }.as_bytes());
                live.complete(&chain, reply.map_or(0, |()| size_of::<Reply>()));
                line.print();
                self.spare_chains.push(chain);
            }
        }
    }

    fn take_pending(&mut self) -> PendingCalls {
        let mut sent = Vec::from_iter(self.engine.abandon());
        sent.sort_by_key(|(_, origin)| origin.sequence);
        let sent = sent.into_iter().map(|(space, origin)| PendingCall {
            origin,
            progress: Progress::Sent(space),
        });
        PendingCalls {
            calls: sent.chain(self.backlog.drain(..)).collect(),
            answers: std::mem::take(&mut self.answers),
        }
    }

    /// Copies the engine's answers to the guest. Returns whether any was collected or delivered.
    fn deliver(&mut self) -> Result<bool, ProtocolViolation> {
        let mut moved = false;
        while let Some(answer) = self.engine.reap()? {
            self.answers.push_back(answer);
            moved = true;
        }
        while let Some(answer) = self.answers.pop_front() {
            let Some(live) = self.guest[answer.tag.ring].lock_live() else {
                self.answers.push_front(answer);
                break;
            };
            let Origin { chain, call, .. } = answer.tag;
            let copied = live.write_shared(&chain, answer.space.reply(answer.written));
            let written = copied.map_or(0, |()| answer.written);
            let line = monitor_hooks::end(self.monitor.zip(call), &live, &chain, Ok(written));
            live.complete(&chain, written);
            line.print();
            self.spare_chains.push(chain);
            moved = true;
        }
        Ok(moved)
    }

    fn suppress_notifications(&self) {
        self.engine.suppress_interrupts();
        self.guest
            .iter()
            .filter_map(|ring| ring.lock_live())
            .for_each(|mut live| live.suppress_kicks());
    }

    /// Enables kicks and interrupts before a sleep. Returns whether there is work already, since no
    /// notification may come for that.
    fn allow_notifications(&self) -> bool {
        let mut work = self.engine.allow_interrupts();
        for mut live in self.guest.iter().filter_map(|ring| ring.lock_live()) {
            if self.outstanding() < self.kick_threshold {
                work |= live.allow_kicks();
            } else {
                live.suppress_kicks();
            }
        }
        work
    }
}

/// Allocates space for a guest's chain in the arena, and copies its readable part there.
fn copy_in(live: &LiveRing, chain: &Chain, arena: &Arc<Arena>) -> nix::Result<Space> {
    if chain.readable.len() > MAX_PART || chain.writable.len() == 0 {
        return Err(Errno::EPROTO);
    }
    let space = arena.allocate(chain.readable.len(), chain.writable.len().min(MAX_PART))?;
    live.read(chain, 0, space.request())?;
    Ok(space)
}

pub struct Pump<'a> {
    link: &'a Link,
    waker: &'a Waker,
    requests: Forwarder<'a>,
    events: Forwarder<'a>,
}

impl<'a> Pump<'a> {
    pub fn new(
        link: &'a Link,
        rings: &'a [Arc<Ring>],
        waker: &'a Arc<Waker>,
        monitor: &'a Monitor,
    ) -> nix::Result<Self> {
        for ring in &rings[QUEUE_EVENT..] {
            ring.wake_on_kick(waker)?;
        }
        let (events, requests) = (&rings[QUEUE_EVENT..QUEUE_REQUEST], &rings[QUEUE_REQUEST..]);
        Ok(Self {
            link,
            waker,
            requests: Forwarder {
                monitor: Some(monitor),
                marks_not_begun: link.has(FEATURE_REATTACH),
                ..Forwarder::new(requests, link.data_ring(QUEUE_REQUEST, waker)?, usize::MAX)
            },
            events: Forwarder::new(
                events,
                link.data_ring(QUEUE_EVENT, waker)?,
                ENOUGH_EVENT_BUFFERS,
            ),
        })
    }

    /// Makes one pass over all rings, in both directions. Returns whether any chain has moved.
    pub fn pass(&mut self) -> Result<bool, ProtocolViolation> {
        let arena = &self.link.arena;
        let attached = arena.lock_attached();
        let forward = |chains: &mut Forwarder| attached.is_some() && chains.forward(arena);
        let calls = forward(&mut self.requests) | self.requests.deliver()?;
        if calls {
            self.link.set_guest_calls(self.requests.engine.in_flight());
        }
        Ok(calls | self.events.deliver()? | forward(&mut self.events))
    }

    /// Takes over the requests and the events of an earlier pump.
    pub(crate) fn resume(&mut self, pending: [PendingCalls; 2]) {
        for (forwarder, pending) in [&mut self.requests, &mut self.events]
            .into_iter()
            .zip(pending)
        {
            (forwarder.backlog, forwarder.answers) = (pending.calls, pending.answers);
            forwarder.backlog.iter_mut().for_each(PendingCall::settle);
        }
    }

    pub(crate) fn take_pending(mut self) -> [PendingCalls; 2] {
        [self.requests.take_pending(), self.events.take_pending()]
    }

    /// Runs until the link is over.
    pub fn run(&mut self, notify: Notify) -> Result<(), ProtocolViolation> {
        let mut spinner = Spinner::new(notify);
        let mut suppressed = false;
        while !self.link.is_over() {
            if self.pass()? {
                continue;
            }
            if spinner.wants_to_spin() {
                if !std::mem::replace(&mut suppressed, true) {
                    self.requests.suppress_notifications();
                    self.events.suppress_notifications();
                }
                let mut outcome = Ok(false);
                spinner.spin(|| {
                    outcome = self.pass();
                    !matches!(outcome, Ok(false))
                });
                if outcome? {
                    continue;
                }
            }
            suppressed = false;
            let has_work = self.requests.allow_notifications() | self.events.allow_notifications();
            if !has_work || self.link.arena.lock_attached().is_none() {
                self.waker.wait(None);
            }
        }
        // The engine may have answered since the last pass, and then crashed.
        self.requests.deliver()?;
        self.events.deliver()?;
        Ok(())
    }
}
