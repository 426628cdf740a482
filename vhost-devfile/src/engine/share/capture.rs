// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `escape input_events`: takes an input device's events for the guest that has it.
//!
//! Only a grab keeps keys from this machine's console and programs, and the kernel then gives them
//! to one file alone. So the engine grabs the device with a file of its own, and fills a
//! [queue](super::input) for each of the guest's.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use devfile_spec::model::{Field, Sharing};
use nix::Result;
use nix::errno::Errno;

use super::input::{self, Input, Keyboard};
use super::state::{Phase, Place, State, Tenant};
use super::{Ioctl, Share};
use crate::engine::File;
use crate::message::negated;
use crate::node::Node;
use crate::node::evdev::{self, BTN_MISC, Codes, EV_KEY, Event, NR_GRAB, NR_KEYCODE, NR_SET_MASK};
use crate::sharing::{Request, Saved, client};
use crate::sys::{self, Locked, Waker};

/// Dropping it ends the grab, and its thread.
pub struct Capture {
    fd: OwnedFd,
    waker: Arc<Waker>,
    keyboard: Keyboard,
    queue_size: usize,
    /// A lid switch or a sensor has none, and stays the host's too.
    has_keys: bool,
    is_grabbed: bool,
    /// The chord has been pressed, so what follows is for another machine.
    is_muted: bool,
}

impl Drop for Capture {
    fn drop(&mut self) {
        if self.is_grabbed {
            let _ = evdev::ungrab_keeping_lights(self.fd.as_fd());
        }
        self.waker.wake();
    }
}

impl Capture {
    fn start(node: &Node, share: Weak<Share>) -> Result<Self> {
        let fd = evdev::open(node)?;
        evdev::set_clock(fd.as_fd(), libc::CLOCK_MONOTONIC)?;
        let waker = Arc::new(Waker::new()?);
        waker.watch(&fd)?;
        let own = waker.clone();
        let follow = move || {
            while share
                .upgrade()
                .is_some_and(|share| share.announce_events(&own))
            {
                own.wait(None);
            }
        };
        sys::spawn("input", follow).map_err(|error| sys::errno_of(&error))?;
        Ok(Self {
            keyboard: Keyboard::of(fd.as_fd()),
            queue_size: evdev::queue_size(fd.as_fd()),
            has_keys: !Codes::of(fd.as_fd(), EV_KEY).is_empty(),
            is_grabbed: false,
            is_muted: false,
            waker,
            fd,
        })
    }

    /// The host would repeat for ever a key whose release it never sees. So it is told that all
    /// keys have come up, or if it cannot be, the grab waits until they have.
    fn grab(&mut self) -> Result<()> {
        let fd = self.fd.as_fd();
        evdev::grab(fd, true)?;
        if !Codes::down_on(fd).is_empty() {
            evdev::ungrab_keeping_lights(fd)?;
            // That takes a while, and a key that has come up meanwhile must not be pressed again.
            let down = Codes::down_on(fd);
            let all_to = |value| down.iter().map(move |code| Event::new(EV_KEY, code, value));
            let is_released = evdev::inject(fd, all_to(0)).is_ok();
            if !is_released && down.iter().any(|code| code < BTN_MISC) {
                return Err(Errno::EAGAIN);
            }
            evdev::grab(fd, true)?;
            if is_released {
                let _ = evdev::inject(fd, all_to(1));
            }
        }
        // What came before the grab has reached the host.
        let _ = evdev::drain(fd);
        (self.keyboard, self.is_grabbed) = (Keyboard::of(fd), true);
        Ok(())
    }
}

fn inputs(state: &mut State) -> impl Iterator<Item = &mut Input> {
    let on = state
        .tenants
        .values_mut()
        .filter(|it| it.place == Place::On);
    on.map(|tenant| &mut tenant.input)
        .filter(|it| !it.has_ended)
}

impl Share {
    /// Whether keys that the guest gets are kept from everyone else.
    pub(super) fn keeps_keys(&self) -> bool {
        self.terms.model.input_events && self.terms.sharing != Sharing::Concurrent
    }

    fn wants_grab(&self, state: &mut State) -> bool {
        let has_keys = state.capture.as_ref().is_some_and(|it| it.has_keys);
        !self.is_yielded(state)
            && ((has_keys && self.keeps_keys()) || inputs(state).any(|it| it.grabs))
    }

    /// Whether the chord has given an exclusive device to the host. Any other stays grabbed until the
    /// switch, so that what follows the chord reaches nobody.
    pub(super) fn is_yielded(&self, state: &State) -> bool {
        !self.changes_hands() && state.capture.as_ref().is_some_and(|it| it.is_muted)
    }

    /// Starts and ends the capture, and its grab.
    pub(super) fn adjust_capture(&self, state: &mut State) {
        if !self.terms.model.input_events {
            return;
        }
        // A revoked file keeps the guest's key map on the device, and so the host's keys off it.
        let counts =
            |it: &Tenant| it.place == Place::On && (!it.input.has_ended || it.input.is_revoked);
        let is_open = state.standing.is_read_raw || state.tenants.values().any(counts);
        // Or the guest could undo the chord by opening the device again.
        let is_needed = is_open || self.is_yielded(state);
        let is_wanted =
            is_needed && !state.is_lost && !state.has_ended && state.phase != Phase::Out;
        match state.node.as_ref().filter(|_| is_wanted) {
            None => state.capture = None,
            Some(node) if state.capture.is_none() && state.phase == Phase::In => {
                state.capture = match Capture::start(node, self.own.clone()) {
                    Ok(capture) => Some(capture),
                    Err(Errno::ENODEV) => return inputs(state).for_each(|it| it.has_ended = true),
                    Err(errno) => {
                        return log::warn!("{}: cannot take its events: {errno}", self.class.label);
                    }
                };
            }
            Some(_) => {}
        }
        // Another program's grab keeps all events from us. The first that comes is the cue to retry.
        let _ = self.adjust_grab(state);
    }

    fn adjust_grab(&self, state: &mut State) -> Result<()> {
        let wants = self.wants_grab(state);
        match &mut state.capture {
            Some(capture) if wants && !capture.is_grabbed => capture.grab(),
            Some(capture) if !wants && capture.is_grabbed => {
                capture.is_grabbed = false;
                evdev::grab(capture.fd.as_fd(), false)
            }
            _ => Ok(()),
        }
    }

    /// Moves the device's events to the files' queues. Calls do this too, so that none misses an
    /// event that came before it.
    pub(super) fn pump(&self, state: &mut State) {
        let Some(capture) = &state.capture else {
            return;
        };
        let waker = capture.waker.clone();
        match evdev::drain(capture.fd.as_fd()) {
            Ok(events) if events.is_empty() => return,
            Ok(events) => {
                events.iter().for_each(|event| self.pass_on(state, event));
                self.adjust_capture(state);
            }
            Err(_) => {
                inputs(state).for_each(|input| input.has_ended = true);
                state.capture = None;
            }
        }
        waker.wake();
        self.changed.ring();
    }

    fn pass_on(&self, state: &mut State, event: &Event) {
        let wants_grab = self.wants_grab(state);
        let round = state.standing.chord;
        // An exclusive device has one guest, and the chord goes between that and the host.
        let toggles = self.on_host && self.terms.sharing == Sharing::Exclusive;
        let Some(capture) = &mut state.capture else {
            return;
        };
        let is_chord = (capture.keyboard).follow(capture.fd.as_fd(), event, &self.terms.chord);
        if event.kind == EV_KEY && event.value != 2 {
            state.stale_keys.set(event.code, false);
        }
        if is_chord && toggles && capture.is_muted {
            self.unmute(state);
            state.tell(|member| Request::Yield(member, false));
        } else if is_chord && toggles {
            capture.is_muted = true;
            state.tell(|member| Request::Yield(member, true));
            inputs(state).for_each(Input::release_all);
        } else if let Some(round) = round.filter(|_| is_chord && !capture.is_muted) {
            capture.is_muted = true;
            state.tell(|member| Request::Chord(member, round));
        // What has come without the grab has reached the host.
        } else if !capture.is_muted && (capture.is_grabbed || !wants_grab) {
            let queue_size = capture.queue_size;
            let is_taken = inputs(state).any(|input| input.grabs);
            let receivers = inputs(state).filter(|input| input.grabs == is_taken);
            for input in receivers.take(if is_taken { 1 } else { usize::MAX }) {
                input.push(event, queue_size);
            }
        }
    }

    pub(super) fn unmute(&self, state: &mut State) {
        if let Some(capture) = state.capture.as_mut().filter(|it| it.is_muted) {
            capture.is_muted = false;
            let down = capture.keyboard.0;
            inputs(state).for_each(|input| input.come_to_front(&down, down));
        }
    }

    /// One step of a capture's thread. Returns whether that capture is still on.
    fn announce_events(&self, waker: &Arc<Waker>) -> bool {
        let mut state = self.state.locked();
        self.pump(&mut state);
        let files = state.files(|tenant| tenant.input.has_news);
        (state.tenants.values_mut()).for_each(|tenant| tenant.input.has_news = false);
        let is_on = (state.capture.as_ref()).is_some_and(|it| Arc::ptr_eq(&it.waker, waker));
        drop(state);
        for (_, file) in files {
            file.signal();
            if file.is_armed() {
                file.notify();
            }
        }
        is_on
    }

    /// Returns a read's result, unless another has taken the events.
    pub(super) fn take_events(&self, serial: u64, data: &mut [u8]) -> Option<i64> {
        let mut state = self.state.locked();
        let len = state.tenants.get_mut(&serial)?.input.take(data);
        len.try_into().ok().filter(|len| *len > 0)
    }

    /// For a file that is about to be closed. Returns whether the guest has anything left to read.
    pub(super) fn release_keys(&self, serial: u64) -> bool {
        let mut state = self.state.locked();
        self.pump(&mut state);
        state.tenants.get_mut(&serial).is_some_and(|tenant| {
            tenant.input.release_all();
            tenant.input.has_ended = true;
            tenant.input.has_events()
        })
    }

    /// Lets the supervisor note how the device is, so that it can undo what follows.
    pub(super) fn announce_changes(&self) -> Result<()> {
        let state = self.state.locked();
        let member = state
            .member
            .clone()
            .filter(|_| !state.has_announced_changes);
        drop(state);
        if let Some(member) = member {
            client::ask(&Request::WillChange(member.id()), None)?;
            self.state.locked().has_announced_changes = true;
        }
        Ok(())
    }

    /// Returns the result of an ioctl that is not for the real file.
    pub(super) fn intercept(
        &self,
        serial: u64,
        file: &File,
        ioctl: &mut dyn Ioctl,
    ) -> Result<Option<i64>> {
        if !self.terms.model.input_events {
            return Ok(None);
        }
        let cmd = ioctl.cmd();
        if evdev::is_setter(cmd) {
            if self.is_yielded(&self.state.locked()) {
                return Ok(Some(negated(Errno::EBUSY)));
            }
            let remapping =
                (cmd & 0xff == NR_KEYCODE).then(|| evdev::remapping(file.fd(), ioctl.argument()));
            let is_in_chord =
                |code: u32| self.terms.chord.iter().any(|key| u32::from(*key) == code);
            if remapping
                .flatten()
                .is_some_and(|(old, new)| old != new && is_in_chord(old))
            {
                return Ok(Some(negated(Errno::EPERM)));
            }
            self.announce_changes()?;
        }
        let mut state = self.state.locked();
        self.pump(&mut state);
        Ok((cmd & 0xff == NR_GRAB).then(|| {
            let grabs = ioctl.field(Field::Value).0 != [0];
            self.grab_for(&mut state, serial, grabs)
                .map_or_else(negated, |()| 0)
        }))
    }

    /// As `evdev_grab()` and `evdev_ungrab()`.
    fn grab_for(&self, state: &mut State, serial: u64, grabs: bool) -> Result<()> {
        let is_taken = inputs(state).any(|input| input.grabs);
        let input = &mut state.tenants.get_mut(&serial).ok_or(Errno::ENODEV)?.input;
        match (grabs, input.grabs) {
            _ if input.has_ended => return Err(Errno::ENODEV),
            (true, _) if is_taken => return Err(Errno::EBUSY),
            (false, false) => return Err(Errno::EINVAL),
            _ => input.grabs = grabs,
        }
        if self.adjust_grab(state) == Err(Errno::EBUSY) && grabs {
            inputs(state).for_each(|input| input.grabs = false);
            return Err(Errno::EBUSY);
        }
        Ok(())
    }

    /// After an ioctl that has succeeded. `fd` is the real file, if it is on the device.
    pub(super) fn follow_ioctl(&self, serial: u64, fd: Option<BorrowedFd>, ioctl: &mut dyn Ioctl) {
        let (number, value) = (ioctl.cmd() & 0xff, ioctl.field(Field::Value).0);
        let state = &mut *self.state.locked();
        let is_muted = state.capture.as_ref().is_some_and(|it| it.is_muted);
        let Some(input) = state.tenants.get_mut(&serial).map(|it| &mut it.input) else {
            return;
        };
        input.follow_setting(number, value != [0], ioctl.argument());
        match fd {
            Some(fd) if number == NR_SET_MASK => input.read_masks(fd),
            Some(_) if !is_muted => input.follow_query(number, ioctl.argument()),
            _ => input::hide_state(number, ioctl.argument()),
        }
        self.rouse(state);
    }

    /// Before a call of the file's context is made again. Returns whether the real file needs it.
    pub(super) fn follow_replay(&self, serial: u64, call: &Saved) -> bool {
        let number = call.cmd & 0xff;
        if let Some(tenant) = self.state.locked().tenants.get_mut(&serial) {
            let argument = call.buffers.first().map_or(&[][..], Vec::as_slice);
            tenant.input.follow_setting(number, call.arg != 0, argument);
        }
        number != NR_GRAB
    }
}
