// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `escape input_events`: takes an input device's events for the guest that has it.
//!
//! Only a grab keeps keys from this machine's console and programs, and the kernel then gives
//! events only to the grabbing file. So the engine grabs the device with a file of its own, and
//! fills a [queue](super::queue) for each of the guest's files.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use devfile_base::sys::{self, Locked, Waker};
use devfile_engine::sharing::{Attachment, Phase, Share, State};
use devfile_ipc::arbiter::Request;
use devfile_node::Node;
use devfile_table::model::Sharing;
use nix::Result;
use nix::errno::Errno;

use super::chord_watcher::ChordWatcher;
use super::ioctls::{self, BTN_MISC, Codes, EV_KEY, Event};
use super::queue::{Keyboard, Queue};

/// One guest's state for one input device. Its mutex is taken after the share's, never before.
#[derive(Default)]
pub(super) struct Input {
    /// The queues, by the serial number of their file.
    pub queues: BTreeMap<u64, Queue>,
    pub capture: Option<Capture>,
    pub chord_watcher: Option<ChordWatcher>,
    /// Keys that were pressed for another machine, and may still be down.
    pub stale_keys: Codes,
    /// The arbiter knows that the guest changes this device's settings.
    pub has_announced_changes: bool,
}

/// An [`Input`] and its share, both locked.
pub(super) struct LockedInput<'a> {
    pub share: &'a Share,
    pub state: &'a State,
    pub input: MutexGuard<'a, Input>,
    mutex: &'a Arc<Mutex<Input>>,
}

/// How a thread reaches an [`Input`] and its share, without keeping either alive.
pub(super) struct WeakInput {
    pub share: Weak<Share>,
    pub input: Weak<Mutex<Input>>,
}

/// The engine's own file on the device, and the thread that reads it. Dropping a capture ends the
/// grab and the thread.
pub(super) struct Capture {
    fd: OwnedFd,
    waker: Arc<Waker>,
    keyboard: Keyboard,
    queue_size: usize,
    /// Whether the device has keys. One without, such as a lid switch or a sensor, is grabbed only
    /// if the guest asks, so the host keeps getting its events.
    has_keys: bool,
    is_grabbed: bool,
    /// The chord has been pressed, so further events are meant for another machine.
    is_muted: bool,
}

impl Drop for Capture {
    fn drop(&mut self) {
        if self.is_grabbed {
            let _ = ioctls::ungrab_keeping_lights(self.fd.as_fd());
        }
        self.waker.wake();
    }
}

impl Capture {
    fn start(node: &Node, input: WeakInput) -> Result<Self> {
        let fd = ioctls::open(node)?;
        ioctls::set_clock(fd.as_fd(), libc::CLOCK_MONOTONIC)?;
        let waker = Arc::new(Waker::new()?);
        waker.watch(&fd)?;
        let thread_waker = waker.clone();
        let follow = move || {
            while input.wake_readers(&thread_waker) == Some(true) {
                thread_waker.wait(None);
            }
        };
        sys::spawn("input", follow).map_err(|error| sys::errno_of(&error))?;
        Ok(Self {
            keyboard: Keyboard::of(fd.as_fd()),
            queue_size: ioctls::queue_size(fd.as_fd()),
            has_keys: !Codes::of(fd.as_fd(), EV_KEY).is_empty(),
            is_grabbed: false,
            is_muted: false,
            waker,
            fd,
        })
    }

    /// Grabs the device. The host would repeat for ever a key whose release it never sees, so
    /// releases are injected first for all keys that are down. If they cannot be injected, this
    /// fails with `EAGAIN` until the keys are up.
    fn grab(&mut self) -> Result<()> {
        let fd = self.fd.as_fd();
        ioctls::grab(fd, true)?;
        if !Codes::down_on(fd).is_empty() {
            ioctls::ungrab_keeping_lights(fd)?;
            // Ungrabbing takes a while, so read the keys again: one that was released meanwhile
            // must not be pressed again below.
            let down = Codes::down_on(fd);
            let all_to = |value| down.iter().map(move |code| Event::new(EV_KEY, code, value));
            let is_released = ioctls::inject(fd, all_to(0)).is_ok();
            if !is_released && down.iter().any(|code| code < BTN_MISC) {
                return Err(Errno::EAGAIN);
            }
            ioctls::grab(fd, true)?;
            if is_released {
                let _ = ioctls::inject(fd, all_to(1));
            }
        }
        // Discard the events from before the grab, which the host has received.
        let _ = ioctls::drain(fd);
        (self.keyboard, self.is_grabbed) = (Keyboard::of(fd), true);
        Ok(())
    }
}

impl WeakInput {
    /// One iteration of a capture's thread: reads events, and wakes the guest's readers. Returns
    /// whether the capture with this waker is still the current one.
    fn wake_readers(&self, waker: &Arc<Waker>) -> Option<bool> {
        let (share, input) = (self.share.upgrade()?, self.input.upgrade()?);
        let state = share.lock();
        let mut locked = LockedInput::new(&share, &state, &input);
        locked.pump();
        let mut files = Vec::new();
        for (serial, queue) in &mut locked.input.queues {
            if std::mem::take(&mut queue.needs_wakeup) {
                files.extend(state.files.get(serial).and_then(|it| it.file.upgrade()));
            }
        }
        let capture = locked.input.capture.as_ref();
        let is_current = capture.is_some_and(|it| Arc::ptr_eq(&it.waker, waker));
        drop(locked);
        drop(state);
        for file in files {
            file.signal();
            if file.is_armed() {
                file.notify();
            }
        }
        Some(is_current)
    }
}

impl<'a> LockedInput<'a> {
    pub(super) fn new(share: &'a Share, state: &'a State, mutex: &'a Arc<Mutex<Input>>) -> Self {
        Self {
            share,
            state,
            input: mutex.locked(),
            mutex,
        }
    }

    pub(super) fn downgrade(&self) -> WeakInput {
        WeakInput {
            share: self.share.downgrade(),
            input: Arc::downgrade(self.mutex),
        }
    }

    /// The queues of the files that are on the device.
    fn attached_queues(&mut self) -> impl Iterator<Item = &mut Queue> {
        let files = &self.state.files;
        let is_on = move |serial| {
            files
                .get(serial)
                .is_some_and(|it| it.attachment == Attachment::Attached)
        };
        let queues = self.input.queues.iter_mut();
        queues.filter_map(move |(serial, queue)| is_on(serial).then_some(queue))
    }

    /// The queues that get the device's events.
    fn live_queues(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.attached_queues().filter(|it| !it.has_ended)
    }

    fn wants_grab(&mut self) -> bool {
        let has_keys = self.input.capture.as_ref().is_some_and(|it| it.has_keys);
        let keeps_keys = has_keys && self.share.policy().sharing != Sharing::Concurrent;
        !self.is_yielded() && (keeps_keys || self.live_queues().any(|it| it.grabs))
    }

    pub(super) fn is_muted(&self) -> bool {
        self.input.capture.as_ref().is_some_and(|it| it.is_muted)
    }

    /// Whether the chord has given an exclusive device to the host. Any other device stays grabbed
    /// until the switch, so that the keys after the chord reach nobody.
    pub(super) fn is_yielded(&self) -> bool {
        !self.share.changes_hands() && self.is_muted()
    }

    /// Starts or ends the capture and its grab, as the share's state requires.
    pub(super) fn adjust_capture(&mut self) {
        let state = self.state;
        // A revoked file counts as open: it keeps the guest's key map on the device, so the host
        // must get no keys.
        let is_open = state.ownership.is_read_raw
            || (self.attached_queues()).any(|it| !it.has_ended || it.is_revoked);
        // Keep a yielded capture, or else the guest could undo the chord by reopening the device.
        let is_needed = is_open || self.is_yielded();
        let is_wanted =
            is_needed && !state.is_lost && !state.has_ended && state.phase != Phase::Out;
        match state.node.as_ref().filter(|_| is_wanted) {
            None => self.input.capture = None,
            Some(node) if self.input.capture.is_none() && state.phase == Phase::In => {
                self.input.capture = match Capture::start(node, self.downgrade()) {
                    Ok(capture) => Some(capture),
                    Err(Errno::ENODEV) => {
                        return self.live_queues().for_each(|it| it.has_ended = true);
                    }
                    Err(errno) => {
                        let label = self.share.label();
                        return log::warn!("{label}: cannot take its events: {errno}");
                    }
                };
            }
            Some(_) => {}
        }
        // The grab fails while another program has one. No event arrives until that grab ends, and
        // the first event brings another attempt.
        let _ = self.adjust_grab();
    }

    fn adjust_grab(&mut self) -> Result<()> {
        let wants = self.wants_grab();
        match &mut self.input.capture {
            Some(capture) if wants && !capture.is_grabbed => capture.grab(),
            Some(capture) if !wants && capture.is_grabbed => {
                capture.is_grabbed = false;
                ioctls::grab(capture.fd.as_fd(), false)
            }
            _ => Ok(()),
        }
    }

    /// Moves the device's events to the files' queues. Each of the guest's calls does this too, so
    /// that the call sees every event that came before it.
    pub(super) fn pump(&mut self) {
        let Some(capture) = &self.input.capture else {
            return;
        };
        let waker = capture.waker.clone();
        match ioctls::drain(capture.fd.as_fd()) {
            Ok(events) if events.is_empty() => return,
            Ok(events) => {
                events.iter().for_each(|event| self.pass_on(event));
                self.adjust_capture();
            }
            Err(_) => {
                self.live_queues().for_each(|queue| queue.has_ended = true);
                self.input.capture = None;
            }
        }
        waker.wake();
        self.share.wake_waiters();
    }

    fn pass_on(&mut self, event: &Event) {
        let wants_grab = self.wants_grab();
        let (state, policy) = (self.state, self.share.policy());
        let round = state.ownership.chord;
        // An exclusive device has one guest, and the chord switches between that and the host.
        let toggles = self.share.is_on_host() && policy.sharing == Sharing::Exclusive;
        let input = &mut *self.input;
        let Some(capture) = &mut input.capture else {
            return;
        };
        let is_chord = (capture.keyboard).follow(capture.fd.as_fd(), event, &policy.chord);
        if event.kind == EV_KEY && event.value != 2 {
            input.stale_keys.set(event.code, false);
        }
        if is_chord && toggles && capture.is_muted {
            self.unmute();
            state.tell_arbiter(|member| Request::Yield(member, false));
        } else if is_chord && toggles {
            capture.is_muted = true;
            state.tell_arbiter(|member| Request::Yield(member, true));
            self.live_queues().for_each(Queue::release_all);
        } else if let Some(round) = round.filter(|_| is_chord && !capture.is_muted) {
            capture.is_muted = true;
            state.tell_arbiter(|member| Request::Chord(member, round));
        // An event that came while a wanted grab was missing has reached the host, and is dropped.
        } else if !capture.is_muted && (capture.is_grabbed || !wants_grab) {
            let queue_size = capture.queue_size;
            let is_taken = self.live_queues().any(|queue| queue.grabs);
            let receivers = self.live_queues().filter(|queue| queue.grabs == is_taken);
            for queue in receivers.take(if is_taken { 1 } else { usize::MAX }) {
                queue.push(event, queue_size);
            }
        }
    }

    /// Lets events reach the guest again after a chord.
    pub(super) fn unmute(&mut self) {
        if let Some(capture) = self.input.capture.as_mut().filter(|it| it.is_muted) {
            capture.is_muted = false;
            let down = capture.keyboard.0;
            (self.live_queues()).for_each(|queue| queue.enter_foreground(&down, down));
        }
    }

    /// Answers a file's `EVIOCGRAB`, as `evdev_grab()` and `evdev_ungrab()` do.
    pub(super) fn grab_for(&mut self, serial: u64, grabs: bool) -> Result<()> {
        let is_taken = self.live_queues().any(|queue| queue.grabs);
        let queue = self.input.queues.get_mut(&serial).ok_or(Errno::ENODEV)?;
        match (grabs, queue.grabs) {
            _ if queue.has_ended => return Err(Errno::ENODEV),
            (true, _) if is_taken => return Err(Errno::EBUSY),
            (false, false) => return Err(Errno::EINVAL),
            _ => queue.grabs = grabs,
        }
        if self.adjust_grab() == Err(Errno::EBUSY) && grabs {
            self.live_queues().for_each(|queue| queue.grabs = false);
            return Err(Errno::EBUSY);
        }
        Ok(())
    }
}
