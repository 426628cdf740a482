// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Where a call waits until its guest has the device.

use std::os::fd::BorrowedFd;
use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use devfile_protocol::ERESTART;
use devfile_spec::model::{Call, Effect, Sharing};
use nix::errno::Errno;

use super::Share;
use super::state::{Phase, Place, Running, State};
use crate::engine::cancel::Caller;
use crate::message::negated;
use crate::sys::{self, Locked};

/// Many programs have `O_NONBLOCK` set, and expect no `EAGAIN` from an open or from most ioctls. So
/// only an ioctl that would keep the device gives it, once a holder has had time to go quiet.
const NONBLOCKING_PATIENCE: Duration = Duration::from_secs(1);

/// A driver hangs its files up before its node goes, and this is how long that may take.
const UNPLUG_PATIENCE: Duration = Duration::from_secs(1);
const UNPLUG_TICK: Duration = Duration::from_millis(10);

pub const RESTART: i64 = -(ERESTART as i64);

pub fn is_hung_up(fd: BorrowedFd) -> bool {
    sys::file::poll(fd, 0).is_ok_and(|events| events & libc::POLLHUP.cast_unsigned() != 0)
}

/// A call on its way to the driver.
pub struct Errand<'a> {
    caller: Option<&'a Caller>,
    /// `None` for an open.
    tenant: Option<u64>,
    /// How long it waits for another guest, if not for as long as that makes progress.
    patience: Option<Duration>,
    waits: bool,
    /// It can do without the turn.
    is_free: bool,
    /// It takes input events from its file's queue, which needs no turn.
    reads_events: bool,
    is_repeated: bool,
}

impl<'a> Errand<'a> {
    pub fn to_map(tenant: u64) -> Self {
        Self {
            caller: None,
            tenant: Some(tenant),
            patience: None,
            waits: false,
            is_free: false,
            reads_events: false,
            is_repeated: false,
        }
    }

    pub fn to_poll(tenant: u64) -> Self {
        Self {
            waits: true,
            ..Self::to_map(tenant)
        }
    }

    pub fn to_lock(caller: &'a Caller, tenant: u64, waits: bool) -> Self {
        Self {
            caller: Some(caller),
            patience: (!waits).then_some(NONBLOCKING_PATIENCE),
            ..Self::to_map(tenant)
        }
    }

    pub fn to_open(share: &Share, caller: &'a Caller) -> Self {
        Self {
            caller: Some(caller),
            tenant: None,
            is_free: share.terms.sharing == Sharing::Foreground
                || share
                    .terms
                    .model
                    .rules_for(Call::Open)
                    .any(|it| it.effect == Effect::Free),
            ..Self::to_map(0)
        }
    }

    pub fn to_call(
        share: &Share,
        caller: &'a Caller,
        tenant: u64,
        call: Call,
        nonblocking: bool,
    ) -> Self {
        let (mut waits, mut is_free) =
            (false, share.terms.model.input_events && call != Call::Read);
        let (model, mut keeps) = (&share.terms.model, false);
        for rule in model.rules_for(call) {
            if let Effect::Enter(state) = rule.effect {
                let state = model.states.get(state as usize);
                keeps |= state.is_none_or(|state| state.reusable_after_ms.is_none());
            }
            waits |= rule.effect == Effect::Waits;
            is_free |= matches!(rule.effect, Effect::Free | Effect::Defer);
        }
        let patience = match call {
            Call::Read | Call::Write => Some(Duration::ZERO),
            _ => (keeps || waits).then_some(NONBLOCKING_PATIENCE),
        };
        Self {
            caller: Some(caller),
            patience: patience.filter(|_| nonblocking),
            waits,
            is_free,
            ..Self::to_map(tenant)
        }
    }

    pub fn for_events(self, reads_events: bool) -> Self {
        Self {
            reads_events,
            ..self
        }
    }
}

/// A call that is past the gate. The guest's files stay where they are until it is dropped.
pub struct Entry<'a> {
    share: &'a Share,
    caller: Option<&'a Caller>,
    serial: u64,
    has_turn: bool,
}

impl Share {
    /// Whether the guest has the device, or is about to.
    pub(super) fn is_ours(&self, state: &State) -> bool {
        state.node.is_some() && !state.is_lost && (state.is_granted() || !self.changes_hands())
    }

    pub(super) fn must_leave(&self, state: &State) -> bool {
        let is_reusable = || state.reusable_at(&self.terms.model);
        state.standing.wanted
            && self.changes_hands()
            && (self.terms.sharing == Sharing::Foreground
                || is_reusable().is_some_and(|at| at <= Instant::now()))
    }

    fn is_arriving(&self, state: &State, tenant: Option<u64>) -> bool {
        let tenant = tenant.and_then(|serial| state.tenants.get(&serial));
        self.is_ours(state)
            && state.has_steward
            && match state.phase {
                Phase::Out | Phase::Arriving => true,
                Phase::In => tenant.is_some_and(|tenant| tenant.is_waiting()),
                Phase::Leaving => false,
            }
    }

    /// Waits while the steward is putting this file on the device.
    pub(super) fn settled(&self, tenant: u64) -> MutexGuard<'_, State> {
        let mut state = self.state.locked();
        while self.is_arriving(&state, Some(tenant)) {
            state = self.changed.wait(&self.state, state, None);
        }
        state
    }

    /// Lets a call in if it need not wait.
    pub(super) fn try_enter<'a>(
        &'a self,
        state: &mut State,
        errand: &Errand<'a>,
    ) -> Result<Option<Entry<'a>>, i64> {
        let tenant = errand.tenant.and_then(|serial| state.tenants.get(&serial));
        let place = tenant.map_or(Place::On, |tenant| tenant.place);
        let input = tenant.map(|it| &it.input).filter(|_| errand.reads_events);
        let has_events = input.is_some_and(|input| input.has_events());
        // Such a read goes to the real file only to get its error.
        let awaits_events = input.is_some_and(|input| !input.has_ended);
        let has_turn = place == Place::On
            && state.phase == Phase::In
            && self.is_ours(state)
            && !self.must_leave(state)
            && !(has_events || awaits_events);
        let is_beside = state.phase == Phase::Out && state.node.is_some() && !self.is_ours(state);
        if !(has_turn || has_events) && (place == Place::Dead || state.has_ended) {
            return Err(negated(Errno::ENODEV));
        }
        if !(has_turn || has_events || (errand.is_free && is_beside)) {
            return Ok(None);
        }
        state.has_served |= has_turn;
        state.last_serial += 1;
        state.running.push(Running {
            serial: state.last_serial,
            nudger: errand.caller.map(Caller::nudger),
            waits: errand.waits,
        });
        Ok(Some(Entry {
            share: self,
            caller: errand.caller,
            serial: state.last_serial,
            has_turn,
        }))
    }

    /// An error is the call's result.
    pub(super) fn enter<'a>(&'a self, errand: &mut Errand<'a>) -> Result<Entry<'a>, i64> {
        let is_repeated = std::mem::replace(&mut errand.is_repeated, true);
        let mut state = self.state.locked();
        let mut began = None;
        loop {
            if let Some(entry) = self.try_enter(&mut state, errand)? {
                return Ok(entry);
            }
            if errand.caller.is_some_and(Caller::is_cancelled) {
                return Err(RESTART);
            }
            let is_handoff = self.terms.sharing == Sharing::Handoff;
            let is_passive = is_repeated && state.ask_at.is_some();
            if is_handoff && !errand.is_free && !is_passive {
                state.ask();
            }
            // Not `rouse`: the waiters would keep waking each other.
            self.start_steward(&mut state);
            if began.is_none() {
                self.changed.ring();
            }
            let deadline = self.deadline(&state, errand, *began.get_or_insert_with(Instant::now));
            if let Some((_, errno)) = deadline.filter(|(at, _)| *at <= Instant::now()) {
                return Err(negated(errno));
            }
            state.waiters += 1;
            state = self
                .changed
                .wait(&self.state, state, deadline.map(|it| it.0));
            state.waiters -= 1;
        }
    }

    /// The wait for a node that is away ends with [`Share::end`].
    fn deadline(&self, state: &State, errand: &Errand, began: Instant) -> Option<(Instant, Errno)> {
        if self.is_arriving(state, errand.tenant) {
            return None;
        }
        let is_here = state.node.is_some() && !state.is_lost;
        let patience = errand.patience.filter(|it| is_here || it.is_zero());
        let own = patience.map(|patience| (began + patience, Errno::EAGAIN));
        let idle = began.max(state.last_progress) + self.terms.handoff_timeout;
        let is_behind_another = is_here && self.terms.sharing == Sharing::Handoff;
        let behind = is_behind_another.then_some((idle, Errno::EBUSY));
        own.into_iter().chain(behind).min_by_key(|it| it.0)
    }

    /// Whether a failure comes from the node's going, which is then noted. That is waited for
    /// while `is_likely` holds.
    pub(super) fn has_been_unplugged(&self, is_likely: impl Fn() -> bool) -> bool {
        let node = self.state.locked().node.clone();
        let Some(node) = node else {
            return self.terms.reattach.is_some();
        };
        if self.terms.reattach.is_none() || self.state.locked().has_ended {
            return false;
        }
        let deadline = Instant::now() + UNPLUG_PATIENCE;
        while node.is_present() {
            let state = self.state.locked();
            let (is_lost, must_leave) = (state.is_lost, self.must_leave(&state));
            drop(state);
            if is_lost || must_leave || !is_likely() || Instant::now() > deadline {
                return is_lost;
            }
            std::thread::sleep(UNPLUG_TICK);
        }
        let mut state = self.state.locked();
        if (state.node.as_ref()).is_some_and(|now| std::sync::Arc::ptr_eq(now, &node)) {
            self.lose_in(&mut state);
        }
        true
    }
}

impl Entry<'_> {
    pub fn has_turn(&self) -> bool {
        self.has_turn
    }

    /// Whether a call that has failed has done so only because of us, or of an unplug. It has then
    /// had no effect.
    pub fn must_repeat(&self, result: i64, fd: Option<BorrowedFd>) -> bool {
        let is = |errnos: &[Errno]| errnos.iter().any(|errno| result == negated(*errno));
        if result == RESTART || is(&[Errno::EINTR]) {
            return self.caller.is_some_and(Caller::is_only_nudged);
        }
        is(&[
            Errno::EIO,
            Errno::ENODEV,
            Errno::ENXIO,
            Errno::ENOENT,
            Errno::EBADFD,
        ]) && self.share.has_been_unplugged(|| {
            // A USB driver says this before it has heard of the disconnection.
            fd.is_some_and(|fd| is(&[Errno::ENODEV]) || is_hung_up(fd))
        })
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        let mut state = self.share.state.locked();
        state.running.retain(|call| call.serial != self.serial);
        self.caller.inspect(|caller| caller.end_nudge());
        state.has_progressed |= self.has_turn;
        if state.has_steward || state.is_unused() {
            self.share.rouse(&mut state);
        }
    }
}
