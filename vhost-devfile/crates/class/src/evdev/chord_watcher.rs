// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Watches an input device for the chord while no guest is getting its keys.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use devfile_base::sys::{self, Locked, Waker};
use devfile_ipc::arbiter::Request;
use devfile_node::Node;

use super::capture::{LockedInput, WeakInput};
use super::ioctls::{self, Codes, EV_KEY};
use super::queue::Keyboard;

/// The handle of a thread that watches for the chord. Dropping the handle ends the thread.
pub(super) struct ChordWatcher {
    round: u64,
    waker: Option<Arc<Waker>>,
}

impl Drop for ChordWatcher {
    fn drop(&mut self) {
        self.waker.iter().for_each(|waker| waker.wake());
    }
}

impl LockedInput<'_> {
    fn round_to_watch(&self) -> Option<u64> {
        let (state, has_chord) = (self.state, !self.share.policy().chord.is_empty());
        let is_due = state.ownership.watches && state.node.is_some() && !state.has_ended;
        state.ownership.chord.filter(|_| has_chord && is_due)
    }

    pub(super) fn adjust_chord_watcher(&mut self) {
        let round = self.round_to_watch();
        // The watcher is kept from one round to the next, so that it misses no chord in between.
        if let (Some(watcher), Some(round)) = (&mut self.input.chord_watcher, round) {
            watcher.round = round;
            return;
        }
        self.input.chord_watcher = None;
        let Some((round, node)) = round.zip(self.state.node.as_ref()) else {
            return;
        };
        let waker = open(node, &self.share.policy().chord).and_then(|(fd, keys, waker)| {
            let (input, thread_waker) = (self.downgrade(), waker.clone());
            let started = sys::spawn("chord", move || _ = watch(&input, &fd, keys, &thread_waker));
            started.ok().map(|()| waker)
        });
        self.input.chord_watcher = Some(ChordWatcher { round, waker });
    }
}

/// Opens the device for watching. Returns `None` if that fails, or the device lacks a key of the
/// chord.
fn open(node: &Node, chord: &[u16]) -> Option<(OwnedFd, Keyboard, Arc<Waker>)> {
    let fd = ioctls::open(node).ok()?;
    let keys = Codes::of(fd.as_fd(), EV_KEY);
    let waker = Waker::new()
        .ok()
        .filter(|_| chord.iter().all(|key| keys.has(*key)))?;
    waker.watch(&fd).ok()?;
    let keyboard = Keyboard::of(fd.as_fd());
    Some((fd, keyboard, Arc::new(waker)))
}

fn watch(weak: &WeakInput, fd: &OwnedFd, mut keyboard: Keyboard, waker: &Arc<Waker>) -> Option<()> {
    let chord = weak.share.upgrade()?.policy().chord.clone();
    loop {
        let mut is_pressed = false;
        for event in ioctls::drain(fd.as_fd()).ok()? {
            is_pressed |= keyboard.follow(fd.as_fd(), &event, &chord);
        }
        {
            let (share, input) = (weak.share.upgrade()?, weak.input.upgrade()?);
            let state = share.lock();
            let is_current =
                |it: &&ChordWatcher| it.waker.as_ref().is_some_and(|it| Arc::ptr_eq(it, waker));
            let round = input
                .locked()
                .chord_watcher
                .as_ref()
                .filter(is_current)?
                .round;
            if is_pressed {
                state.tell_arbiter(|member| Request::Chord(member, round));
            }
        }
        waker.wait(None);
    }
}
