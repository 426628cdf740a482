// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One session with an engine in a driver VM: the relay's calls on the arena's control ring, the
//! heartbeat that detects a hung engine, and the teardown.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use devfile_base::sys;
use devfile_base::sys::{Locked, Waker, kvm};
use devfile_protocol::link::{OP_PING, OP_REPORT, OP_WATCH, QUEUE_DOORBELL, RINGS};
use devfile_protocol::{QUEUE_CONTROL, Reply, Request};
use devfile_virtio::{Memory, Ring};
use nix::Result;
use nix::errno::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::ProtocolViolation;
use crate::arena::Arena;
use crate::arena_ring::{ArenaRing, Returned};
use crate::mappings::Mappings;

const HEARTBEAT_TICK: Duration = Duration::from_millis(500);

/// The request id of a ping. Only one ping is in flight at a time.
const PING: u64 = u64::MAX;

struct State {
    /// The control ring. Each chain's tag is its request's id.
    ring: ArenaRing<u64>,
    last_id: u64,
    answers: BTreeMap<u64, Returned<u64>>,
    /// The ids of the `WATCH` and the `REPORT` in flight. These may wait for ever, so they do not
    /// keep the heartbeat running.
    long_polls: BTreeSet<u64>,
    /// For how many ticks the ping in flight has gone unanswered.
    ping_age: Option<u32>,
    /// The guest's mappings, and the waker of the thread that serves the guest.
    guest: Option<(Arc<Mappings>, Arc<Waker>)>,
    /// Set while KVM links the two VMs.
    kvm: Option<Arc<kvm::Link>>,
    /// The driver VM has taken the arena's pages back. Until then even a link that is over must see
    /// them, because a hung engine may yet begin a call.
    is_arena_released: bool,
}

pub struct Link {
    pub(crate) arena: Arc<Arena>,
    /// The features that both the relay and the engine have.
    features: AtomicU64,
    /// The rings of the link device.
    pub(crate) rings: Vec<Arc<Ring>>,
    state: Mutex<State>,
    changed: Condvar,
    /// Whether the session has ended. Set only with `state` locked.
    over: AtomicBool,
    /// Wakes the thread in [`Self::poll_control_ring`].
    waker: Arc<Waker>,
    /// The guest's calls in flight, as last counted.
    guest_calls: AtomicUsize,
    /// Set while no call needs the heartbeat. The link's thread then sleeps without a timeout, so
    /// an idle link uses no CPU.
    heartbeat_idle: AtomicBool,
}

impl Link {
    pub fn start(
        arena: Arc<Arena>,
        rings: &[Arc<Ring>],
        heartbeat_timeout: Duration,
    ) -> io::Result<Arc<Self>> {
        let doorbell = rings[QUEUE_DOORBELL + QUEUE_CONTROL].clone();
        let waker = Arc::new(Waker::new()?);
        doorbell.wake_on_kick(&waker)?;
        let link = Arc::new(Self {
            features: AtomicU64::new(0),
            state: Mutex::new(State {
                ring: ArenaRing::new(arena.clone(), RINGS[QUEUE_CONTROL], doorbell),
                last_id: 0,
                answers: BTreeMap::new(),
                long_polls: BTreeSet::new(),
                ping_age: None,
                guest: None,
                kvm: None,
                is_arena_released: false,
            }),
            arena,
            rings: rings.to_vec(),
            changed: Condvar::new(),
            over: AtomicBool::new(false),
            waker,
            guest_calls: AtomicUsize::new(0),
            heartbeat_idle: AtomicBool::new(false),
        });
        let own = link.clone();
        sys::spawn("link", move || {
            if let Err(violation) = own.poll_control_ring(heartbeat_timeout) {
                own.fail(&violation);
            }
        })?;
        Ok(link)
    }

    pub(crate) fn set_features(&self, features: u64) {
        self.features.store(features, Ordering::SeqCst);
    }

    pub fn has(&self, feature: u64) -> bool {
        self.features.load(Ordering::SeqCst) & feature != 0
    }

    /// The driver VM's RAM. Each of the link device's rings has the current memory table.
    pub fn ram(&self) -> Memory {
        self.rings[QUEUE_DOORBELL + QUEUE_CONTROL].memory()
    }

    /// Sets up the arena's event or request ring, and has its doorbell wake `waker`.
    pub(crate) fn data_ring<T>(&self, index: usize, waker: &Arc<Waker>) -> Result<ArenaRing<T>> {
        // Hold the lock, so that a link that has ended cannot take the doorbell from the next link.
        let _state = self.state.locked();
        if self.is_over() {
            return Err(Errno::ENODEV);
        }
        let doorbell = &self.rings[QUEUE_DOORBELL + index];
        doorbell.wake_on_kick(waker)?;
        Ok(ArenaRing::new(
            self.arena.clone(),
            RINGS[index],
            doorbell.clone(),
        ))
    }

    /// Ties the guest's mappings to this link, and has `waker` woken when the link ends.
    pub(crate) fn attach(&self, mappings: Arc<Mappings>, waker: Arc<Waker>) -> Result<()> {
        let mut state = self.state.locked();
        if self.is_over() {
            return Err(Errno::ENODEV);
        }
        state.guest = Some((mappings, waker));
        Ok(())
    }

    /// Calls `connect` to have KVM link the VMs until the session ends. Returns whether they are
    /// linked.
    pub(crate) fn link_in_kvm(&self, connect: impl FnOnce() -> Option<kvm::Link>) -> bool {
        // Hold the lock, so that a link that has ended cannot take a port from the next link.
        let mut state = self.state.locked();
        if !self.is_over() {
            state.kvm = connect().map(Arc::new);
        }
        state.kvm.is_some()
    }

    pub(crate) fn unlink_in_kvm(&self) {
        self.state.locked().kvm = None;
    }

    pub(crate) fn kvm(&self) -> Option<Arc<kvm::Link>> {
        self.state.locked().kvm.clone()
    }

    pub(crate) fn is_over(&self) -> bool {
        self.over.load(Ordering::SeqCst)
    }

    /// Ends the session, without waiting for either VM.
    pub fn end(&self) {
        let state = self.state.locked();
        self.over.store(true, Ordering::SeqCst);
        state.kvm.iter().for_each(|kvm| kvm.revoke());
        self.wake_all(&state);
    }

    /// Ends the session, and returns once the driver VM may reuse all of its pages.
    pub(crate) fn end_and_release(&self) {
        self.end_and_unmap();
        self.state.locked().is_arena_released = true;
        self.detach_arena();
    }

    /// Called when the driver VM's QEMU has disconnected. Its engine may not have noticed.
    pub(crate) fn abandon_arena(&self) {
        let ram = self.ram();
        if !self.state.locked().is_arena_released {
            self.arena.abandon(ram);
        }
    }

    /// Called when the link's rings stop.
    pub(crate) fn detach_arena(&self) {
        // With the lock, no call is posted to the control ring in the meantime.
        let _state = self.state.locked();
        self.arena.detach();
    }

    /// Called when the link's rings run again after a pause.
    pub(crate) fn attach_arena(&self) {
        let state = self.state.locked();
        if state.is_arena_released {
            return;
        }
        if self.arena.attach(&self.ram()).is_err() {
            drop(state);
            return self.fail(&ProtocolViolation("lost the memory of its arena"));
        }
        self.wake_all(&state);
    }

    fn wake_all(&self, state: &State) {
        self.changed.notify_all();
        self.waker.wake();
        state.guest.iter().for_each(|(_, waker)| waker.wake());
    }

    /// Ends the session, and returns once the driver VM's pages have left the guest's windows.
    pub(crate) fn end_and_unmap(&self) {
        self.end();
        let guest = self.state.locked().guest.clone();
        guest
            .iter()
            .for_each(|(mappings, _)| mappings.windows.end());
    }

    /// Returns once the pages that have this token are out of the guest's window. If they cannot be
    /// revoked on their own, this ends the session and removes all its mappings.
    pub(crate) fn revoke(&self, token: u32) {
        let guest = self.state.locked().guest.clone();
        if guest.is_some_and(|(mappings, _)| mappings.revoke(token).is_err()) {
            self.end_and_unmap();
        }
    }

    pub(crate) fn fail(&self, violation: &ProtocolViolation) {
        log::warn!("{violation}: its nodes are withdrawn");
        self.end();
    }

    pub(crate) fn wait_until_over(&self) {
        drop(self.state.locked_when(&self.changed, |_| self.is_over()));
    }

    /// Records how many of the guest's calls are in flight. The heartbeat runs while there are any.
    pub(crate) fn set_guest_calls(&self, calls: usize) {
        self.guest_calls.store(calls, Ordering::SeqCst);
        if calls > 0 {
            self.start_heartbeat();
        }
    }

    fn start_heartbeat(&self) {
        if self.heartbeat_idle.load(Ordering::SeqCst)
            && self.heartbeat_idle.swap(false, Ordering::SeqCst)
        {
            self.waker.wake();
        }
    }

    fn post(&self, state: &mut State, header: Request, body: &[u8], room: usize) -> Result<()> {
        if state.ring.is_full() || self.arena.lock_attached().is_none() {
            return Err(Errno::EAGAIN);
        }
        let request = [header.as_bytes(), body].concat();
        let space = self
            .arena
            .allocate(request.len(), size_of::<Reply>() + room)?;
        space.request().copy_from(&request);
        state.ring.post(space, header.id);
        state.ring.notify();
        Ok(())
    }

    /// Makes a call on the control ring, and waits for the answer or the end of the session.
    /// Returns a private copy of the bytes after the reply's header, at most `room` of them.
    pub(crate) fn call(&self, op: u16, handle: u32, body: &[u8], room: usize) -> Result<Vec<u8>> {
        let id = {
            let can_post = |_: &State| self.is_over() || self.arena.lock_attached().is_some();
            let mut state = self.state.locked_when(&self.changed, can_post);
            if self.is_over() {
                return Err(Errno::ENODEV);
            }
            state.last_id += 1;
            let header = Request {
                id: state.last_id,
                op,
                handle,
                ..Request::default()
            };
            self.post(&mut state, header, body, room)?;
            if op == OP_WATCH || op == OP_REPORT {
                state.long_polls.insert(header.id);
            } else {
                self.start_heartbeat();
            }
            header.id
        };
        let done = |state: &State| self.is_over() || state.answers.contains_key(&id);
        let answer = self
            .state
            .locked_when(&self.changed, done)
            .answers
            .remove(&id);
        let answer = answer.ok_or(Errno::ENODEV)?;

        let mut bytes = vec![0u8; answer.written];
        answer.space.reply(answer.written).copy_to(&mut bytes);
        let (reply, rest) = Reply::read_from_prefix(&bytes).map_err(|_| Errno::EIO)?;
        match reply.result {
            0 => Ok(rest.to_vec()),
            result => Err(
                match i32::try_from(result.saturating_neg()).map(Errno::from_raw) {
                    Ok(errno) if errno != Errno::UnknownErrno => errno,
                    _ => Errno::EIO,
                },
            ),
        }
    }

    /// The link's thread: collects answers from the control ring, and pings the engine while any
    /// call waits for it.
    fn poll_control_ring(&self, timeout: Duration) -> std::result::Result<(), ProtocolViolation> {
        let mut next_tick = None;
        loop {
            let mut state = self.state.locked();
            if self.is_over() {
                return Ok(());
            }
            while let Some(answer) = state.ring.reap()? {
                if answer.tag == PING {
                    state.ping_age = None;
                } else {
                    state.long_polls.remove(&answer.tag);
                    state.answers.insert(answer.tag, answer);
                    self.changed.notify_all();
                }
            }
            state.ring.notify();

            let now = Instant::now();
            if next_tick.is_some_and(|tick| tick <= now) {
                next_tick = None;
                self.heartbeat_idle.store(true, Ordering::SeqCst);
                let own_calls = state.ring.in_flight() - state.long_polls.len();
                if own_calls > 0 || self.guest_calls.load(Ordering::SeqCst) > 0 {
                    self.heartbeat_idle.store(false, Ordering::SeqCst);
                    self.heartbeat_tick(&mut state, timeout)?;
                }
            }
            if !self.heartbeat_idle.load(Ordering::SeqCst) {
                next_tick.get_or_insert(now + HEARTBEAT_TICK);
            }
            drop(state);
            self.waker.wait(next_tick.map(|tick| tick - now));
        }
    }

    /// Sends a ping, or ages the one in flight. The age is counted in ticks and not by the clock,
    /// so that a paused driver VM or a stopped relay does not cause a timeout.
    fn heartbeat_tick(
        &self,
        state: &mut State,
        timeout: Duration,
    ) -> std::result::Result<(), ProtocolViolation> {
        match &mut state.ping_age {
            None => {
                let ping = Request {
                    id: PING,
                    op: OP_PING,
                    ..Request::default()
                };
                state.ping_age = self.post(state, ping, &[], 0).ok().map(|()| 0);
            }
            Some(age) => {
                *age += u32::from(state.ring.peer_is_running());
                if HEARTBEAT_TICK * *age >= timeout {
                    return Err(ProtocolViolation("stopped answering"));
                }
            }
        }
        Ok(())
    }
}
