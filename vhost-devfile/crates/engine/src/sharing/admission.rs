// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Admission: makes a call wait until its guest has the device.

use std::os::fd::BorrowedFd;
use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use devfile_base::sys;
use devfile_base::sys::{Locked, negated};
use devfile_protocol::ERESTART;
use devfile_table::model::{Call, Effect, Sharing};
use nix::errno::Errno;

use super::Share;
use super::state::{Attachment, Phase, Running, State};
use crate::cancel::Caller;

/// How long a non-blocking call waits for the device, which gives the holder time to go idle.
///
/// Many programs set `O_NONBLOCK`, yet expect no `EAGAIN` from an open or from most ioctls. So this
/// timeout applies only to a call that would keep the device or wait on it. A non-blocking read or
/// write does not wait at all.
const NONBLOCKING_TIMEOUT: Duration = Duration::from_secs(1);

/// A driver hangs up its files before its node disappears. This is the longest expected gap.
const UNPLUG_TIMEOUT: Duration = Duration::from_secs(1);
const UNPLUG_TICK: Duration = Duration::from_millis(10);

/// The result of an interrupted call that the guest may restart.
pub(super) const RESTART: i64 = -(ERESTART as i64);

pub(super) fn is_hung_up(fd: BorrowedFd) -> bool {
    sys::file::poll(fd, 0).is_ok_and(|events| events & libc::POLLHUP.cast_unsigned() != 0)
}

/// A call that is asking for admission.
pub(super) struct Waiter<'a> {
    caller: Option<&'a Caller>,
    /// The serial number of the call's file, or `None` for an open.
    file_state: Option<u64>,
    /// How long the call waits for another guest. With `None`, it waits as long as that guest makes
    /// progress.
    timeout: Option<Duration>,
    /// The call may block for ever, and can be interrupted and repeated.
    waits: bool,
    /// The call can run while another guest has the turn.
    is_free: bool,
    /// The call takes its data from an interposer's queue, which needs no turn.
    pub reads_queue: bool,
    /// The call has asked for admission before.
    is_repeated: bool,
}

impl<'a> Waiter<'a> {
    pub(super) fn to_map(file_state: u64) -> Self {
        Self {
            caller: None,
            file_state: Some(file_state),
            timeout: None,
            waits: false,
            is_free: false,
            reads_queue: false,
            is_repeated: false,
        }
    }

    pub(super) fn to_poll(file_state: u64) -> Self {
        Self {
            waits: true,
            ..Self::to_map(file_state)
        }
    }

    pub(super) fn to_lock(caller: &'a Caller, file_state: u64, waits: bool) -> Self {
        Self {
            caller: Some(caller),
            timeout: (!waits).then_some(NONBLOCKING_TIMEOUT),
            ..Self::to_map(file_state)
        }
    }

    pub(super) fn to_write_setting(caller: &'a Caller) -> Self {
        Self {
            caller: Some(caller),
            file_state: None,
            timeout: Some(NONBLOCKING_TIMEOUT),
            ..Self::to_map(0)
        }
    }

    pub(super) fn to_open(share: &Share, caller: &'a Caller) -> Self {
        Self {
            caller: Some(caller),
            file_state: None,
            is_free: share.policy.sharing == Sharing::Foreground
                || share
                    .policy
                    .model
                    .rules_for(Call::Open)
                    .any(|it| it.effect == Effect::Free),
            ..Self::to_map(0)
        }
    }

    pub(super) fn to_call(
        share: &Share,
        caller: &'a Caller,
        file_state: u64,
        call: Call,
        nonblocking: bool,
    ) -> Self {
        let (mut waits, mut is_free) = (false, share.interposer().is_some() && call != Call::Read);
        let (model, mut keeps) = (&share.policy.model, false);
        for rule in model.rules_for(call) {
            if let Effect::Enter(state) = rule.effect {
                let state = model.states.get(state as usize);
                keeps |= state.is_none_or(|state| state.reusable_after_ms.is_none());
            }
            waits |= rule.effect == Effect::Waits;
            is_free |= matches!(rule.effect, Effect::Free | Effect::Defer);
        }
        let timeout = match call {
            Call::Read | Call::Write => Some(Duration::ZERO),
            _ => (keeps || waits).then_some(NONBLOCKING_TIMEOUT),
        };
        Self {
            caller: Some(caller),
            timeout: timeout.filter(|_| nonblocking),
            waits,
            is_free,
            ..Self::to_map(file_state)
        }
    }
}

/// Proof that a call has been admitted. While it lives, the guest's files are neither taken off the
/// device nor put back on it for a new turn.
pub(super) struct Admission<'a> {
    share: &'a Share,
    caller: Option<&'a Caller>,
    serial: u64,
    has_turn: bool,
}

impl Share {
    /// Whether the node is present and assigned to this guest, whose files may not be attached yet.
    pub(super) fn guest_has_device(&self, state: &State) -> bool {
        state.node.is_some() && !state.is_lost && (state.is_given_turn() || !self.changes_hands())
    }

    /// Whether another guest wants the device, and this guest has to give it up now.
    pub(super) fn must_leave(&self, state: &State) -> bool {
        let is_reusable = || state.reusable_at(&self.policy.model);
        state.ownership.wanted
            && self.changes_hands()
            && (self.policy.sharing == Sharing::Foreground
                || is_reusable().is_some_and(|at| at <= Instant::now()))
    }

    fn is_arriving(&self, state: &State, file_state: Option<u64>) -> bool {
        let file_state = file_state.and_then(|serial| state.files.get(&serial));
        self.guest_has_device(state)
            && state.has_handoff_thread
            && match state.phase {
                Phase::Out | Phase::Arriving => true,
                Phase::In => file_state.is_some_and(|file_state| file_state.awaits_attach()),
                Phase::Leaving => false,
            }
    }

    /// Waits while the handoff thread is putting the file on the device. Returns the locked state.
    pub(super) fn wait_until_attached(&self, file_state: u64) -> MutexGuard<'_, State> {
        let mut state = self.state.locked();
        while self.is_arriving(&state, Some(file_state)) {
            state = self.changed.wait(&self.state, state, None);
        }
        state
    }

    /// Admits the call if that is possible at once. Returns `None` if the call has to wait.
    pub(super) fn try_enter<'a>(
        &'a self,
        state: &mut State,
        waiter: &Waiter<'a>,
    ) -> Result<Option<Admission<'a>>, i64> {
        let file_state = waiter
            .file_state
            .and_then(|serial| state.files.get(&serial));
        let attachment =
            file_state.map_or(Attachment::Attached, |file_state| file_state.attachment);
        let interposer = self.interposer().filter(|_| waiter.reads_queue);
        let queue = interposer.and_then(|it| it.queue_state(waiter.file_state?));
        let has_data = queue.is_some_and(|queue| queue.has_data);
        // A read that is served from a queue goes to the real file only after the queue has ended,
        // to get the driver's error.
        let awaits_data = queue.is_some_and(|queue| !queue.has_ended);
        let has_turn = attachment == Attachment::Attached
            && state.phase == Phase::In
            && self.guest_has_device(state)
            && !self.must_leave(state)
            && !(has_data || awaits_data);
        let is_off_device =
            state.phase == Phase::Out && state.node.is_some() && !self.guest_has_device(state);
        if !(has_turn || has_data) && (attachment == Attachment::Dead || state.has_ended) {
            return Err(negated(Errno::ENODEV));
        }
        if !(has_turn || has_data || (waiter.is_free && is_off_device)) {
            return Ok(None);
        }
        state.has_served |= has_turn;
        state.last_serial += 1;
        state.running.push(Running {
            serial: state.last_serial,
            preempter: waiter.caller.map(Caller::preempter),
            waits: waiter.waits,
        });
        Ok(Some(Admission {
            share: self,
            caller: waiter.caller,
            serial: state.last_serial,
            has_turn,
        }))
    }

    /// Waits until the call is admitted. An error is the result to give the guest.
    pub(super) fn enter<'a>(&'a self, waiter: &mut Waiter<'a>) -> Result<Admission<'a>, i64> {
        let is_repeated = std::mem::replace(&mut waiter.is_repeated, true);
        let mut state = self.state.locked();
        let mut began = None;
        loop {
            if let Some(admission) = self.try_enter(&mut state, waiter)? {
                return Ok(admission);
            }
            if waiter.caller.is_some_and(Caller::is_cancelled) {
                return Err(RESTART);
            }
            let is_handoff = self.policy.sharing == Sharing::Handoff;
            let is_passive = is_repeated && state.ask_at.is_some();
            if is_handoff && !waiter.is_free && !is_passive {
                state.ask_for_turn();
            }
            // Do not call `state_changed` here: the waiters would keep waking each other.
            self.start_handoff_thread(&mut state);
            if began.is_none() {
                self.changed.notify_all();
            }
            let deadline = self.deadline(&state, waiter, *began.get_or_insert_with(Instant::now));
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

    /// When the call stops waiting, and with which error. A wait for a node that is away has no
    /// deadline here, as [`Share::end`] ends it.
    fn deadline(&self, state: &State, waiter: &Waiter, began: Instant) -> Option<(Instant, Errno)> {
        if self.is_arriving(state, waiter.file_state) {
            return None;
        }
        let is_here = state.node.is_some() && !state.is_lost;
        let timeout = waiter.timeout.filter(|it| is_here || it.is_zero());
        let timed_out = timeout.map(|timeout| (began + timeout, Errno::EAGAIN));
        let idle = began.max(state.last_progress) + self.policy.handoff_timeout;
        let is_behind_another = is_here && self.policy.sharing == Sharing::Handoff;
        let holder_idle = is_behind_another.then_some((idle, Errno::EBUSY));
        timed_out
            .into_iter()
            .chain(holder_idle)
            .min_by_key(|it| it.0)
    }

    /// Whether a call has failed because a node that can be reattached was unplugged. If so, marks
    /// the node as lost. While `is_likely` holds, waits up to [`UNPLUG_TIMEOUT`] for the node to
    /// disappear.
    pub(super) fn has_been_unplugged(&self, is_likely: impl Fn() -> bool) -> bool {
        let node = self.state.locked().node.clone();
        let Some(node) = node else {
            return self.policy.reattach.is_some();
        };
        if self.policy.reattach.is_none() || self.state.locked().has_ended {
            return false;
        }
        let deadline = Instant::now() + UNPLUG_TIMEOUT;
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
            self.lose_locked(&mut state);
        }
        true
    }
}

impl Admission<'_> {
    pub(super) fn has_turn(&self) -> bool {
        self.has_turn
    }

    /// Whether the call has failed only because the engine preempted it, or because the node was
    /// unplugged. Such a call has had no effect, and is repeated.
    pub(super) fn must_repeat(&self, result: i64, fd: Option<BorrowedFd>) -> bool {
        let is = |errnos: &[Errno]| errnos.iter().any(|errno| result == negated(*errno));
        if result == RESTART || is(&[Errno::EINTR]) {
            return self.caller.is_some_and(Caller::is_only_preempted);
        }
        is(&[
            Errno::EIO,
            Errno::ENODEV,
            Errno::ENXIO,
            Errno::ENOENT,
            Errno::EBADFD,
        ]) && self.share.has_been_unplugged(|| {
            // A USB driver returns `ENODEV` before it has been told of the disconnection.
            fd.is_some_and(|fd| is(&[Errno::ENODEV]) || is_hung_up(fd))
        })
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        let mut state = self.share.state.locked();
        state.running.retain(|call| call.serial != self.serial);
        self.caller.inspect(|caller| caller.end_preemption());
        state.has_progressed |= self.has_turn;
        if state.has_handoff_thread || state.is_unused() {
            self.share.state_changed(&mut state);
        }
    }
}
