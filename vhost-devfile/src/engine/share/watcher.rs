// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Looks out for the chord while no guest is getting the keys.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use super::Share;
use super::input::Keyboard;
use super::state::State;
use crate::node::Node;
use crate::node::evdev::{self, Codes, EV_KEY};
use crate::sharing::Request;
use crate::sys::{self, Locked, Waker};

/// Dropping it ends its thread.
pub struct Watcher {
    round: u64,
    waker: Option<Arc<Waker>>,
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.waker.iter().for_each(|waker| waker.wake());
    }
}

impl Share {
    fn round_to_watch(&self, state: &State) -> Option<u64> {
        let can = self.terms.model.input_events && !self.terms.chord.is_empty();
        let is_due = state.standing.watches && state.node.is_some() && !state.has_ended;
        state.standing.chord.filter(|_| can && is_due)
    }

    pub(super) fn adjust_watcher(&self, state: &mut State) {
        let round = self.round_to_watch(state);
        // One that goes on misses no chord between two rounds.
        if let (Some(watcher), Some(round)) = (&mut state.watcher, round) {
            watcher.round = round;
            return;
        }
        state.watcher = None;
        let Some((round, node)) = round.zip(state.node.clone()) else {
            return;
        };
        let waker = open(&node, &self.terms.chord).and_then(|(fd, keys, waker)| {
            let (share, own) = (self.own.clone(), waker.clone());
            let started = sys::spawn("chord", move || _ = watch(&share, &fd, keys, &own));
            started.ok().map(|()| waker)
        });
        state.watcher = Some(Watcher { round, waker });
    }
}

/// `None` for a device that lacks the chord's keys.
fn open(node: &Node, chord: &[u16]) -> Option<(OwnedFd, Keyboard, Arc<Waker>)> {
    let fd = evdev::open(node).ok()?;
    let keys = Codes::of(fd.as_fd(), EV_KEY);
    let waker = Waker::new()
        .ok()
        .filter(|_| chord.iter().all(|key| keys.has(*key)))?;
    waker.watch(&fd).ok()?;
    let keyboard = Keyboard::of(fd.as_fd());
    Some((fd, keyboard, Arc::new(waker)))
}

fn watch(
    share: &Weak<Share>,
    fd: &OwnedFd,
    mut keyboard: Keyboard,
    waker: &Arc<Waker>,
) -> Option<()> {
    let chord = share.upgrade()?.terms.chord.clone();
    loop {
        let mut is_pressed = false;
        for event in evdev::drain(fd.as_fd()).ok()? {
            is_pressed |= keyboard.follow(fd.as_fd(), &event, &chord);
        }
        {
            let share = share.upgrade()?;
            let state = share.state.locked();
            let is_own = |it: &&Watcher| it.waker.as_ref().is_some_and(|it| Arc::ptr_eq(it, waker));
            let round = state.watcher.as_ref().filter(is_own)?.round;
            if is_pressed {
                state.tell(|member| Request::Chord(member, round));
            }
        }
        waker.wait(None);
    }
}
