// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Looks out for the chord on a file of its own, so that no guest can keep the foreground by not
//! reading.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, MutexGuard, Weak};
use std::time::Duration;

use nix::fcntl::OFlag;

use super::Share;
use super::input::{self, Keys};
use super::state::State;
use crate::node::Node;
use crate::sharing::Request;
use crate::sys::{self, Locked, Waker};

/// A guest's grab takes the events from all other files, and leaves only the state of the keys.
const GRABBED_TICK: Duration = Duration::from_millis(40);

/// Dropping it ends its thread.
pub struct Watcher {
    round: u64,
    waker: Option<Arc<Waker>>,
}

impl Watcher {
    pub fn wake(&self) {
        self.waker.iter().for_each(|waker| waker.wake());
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.wake();
    }
}

impl Share {
    fn round_to_watch(&self, state: &State) -> Option<u64> {
        let can = self.terms.model.input_events && !self.terms.chord.is_empty();
        let is_due = state.standing.watches && state.node.is_some() && !state.has_ended;
        state.standing.chord.filter(|_| can && is_due)
    }

    pub(super) fn watcher_is_stale(&self, state: &State) -> bool {
        self.round_to_watch(state) != state.watcher.as_ref().map(|watcher| watcher.round)
    }

    pub(super) fn replace_watcher<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
    ) -> MutexGuard<'a, State> {
        state.watcher = None;
        let Some((round, node)) = self.round_to_watch(&state).zip(state.node.clone()) else {
            return state;
        };
        drop(state);
        let opened = open(&node);
        let mut state = self.state.locked();
        let waker = opened.and_then(|(fd, keys, waker)| {
            let (share, own) = (self.own.clone(), waker.clone());
            let started = sys::spawn("chord", move || _ = watch(&share, &fd, keys, &own));
            started.ok().map(|()| waker)
        });
        state.watcher = Some(Watcher { round, waker });
        state
    }
}

fn open(node: &Node) -> Option<(OwnedFd, Keys, Arc<Waker>)> {
    let fd = node.open(OFlag::O_RDONLY | OFlag::O_NONBLOCK).ok()?;
    let waker = Waker::new().ok()?;
    waker.watch(&fd).ok()?;
    let keys = Keys::down_on(fd.as_fd());
    Some((fd, keys, Arc::new(waker)))
}

fn watch(share: &Weak<Share>, fd: &OwnedFd, mut keys: Keys, waker: &Arc<Waker>) -> Option<()> {
    let chord = share.upgrade()?.terms.chord.clone();
    let is_held = |keys: &Keys| chord.iter().all(|key| keys.has(*key));
    let (mut is_pressed, mut is_grabbed) = (false, false);
    loop {
        for event in input::drain(fd.as_fd()) {
            is_pressed |= keys.follow(&event, &chord);
        }
        if is_grabbed {
            let before = std::mem::replace(&mut keys, Keys::down_on(fd.as_fd()));
            is_pressed |= is_held(&keys) && !is_held(&before);
        }
        {
            let share = share.upgrade()?;
            let state = share.state.locked();
            let is_own = |it: &&Watcher| it.waker.as_ref().is_some_and(|it| Arc::ptr_eq(it, waker));
            let round = state.watcher.as_ref().filter(is_own)?.round;
            if std::mem::take(&mut is_pressed) {
                state.tell(|member| Request::Chord(member, round));
            }
            is_grabbed = state.tenants.values().any(|tenant| tenant.input.grabs);
        }
        waker.wait(is_grabbed.then_some(GRABBED_TICK));
    }
}
