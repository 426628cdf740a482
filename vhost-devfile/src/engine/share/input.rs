// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `escape input_events`: what a guest may know of an input device that others use too.
//!
//! A guest is told of each key's release if it was told of the press, and otherwise of neither.
//! This relies on `drivers/input/evdev.c`.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use devfile_spec::model::Field;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::time::{ClockId, clock_gettime};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Ioctl, Share};
use crate::engine::File;
use crate::message::negated;
use crate::sharing::Request;
use crate::sys::file::fd_arg;
use crate::sys::interrupt::syscall;
use crate::sys::{self, Locked};

const EV_SYN: u16 = 0;
const EV_KEY: u16 = 1;
const EV_ABS: u16 = 3;
const EV_MSC: u16 = 4;
const SYN_REPORT: u16 = 0;
const MSC_SCAN: u16 = 4;
const ABS_MT_SLOT: u16 = 0x2f;
const ABS_MT_TRACKING_ID: u16 = 0x39;

// The low bytes of the ioctls' numbers.
const NR_GET_SLOTS: u32 = 0x0a;
const NR_GET_KEYS: u32 = 0x18;
const NR_GET_SWITCHES: u32 = 0x1b;
const NR_GET_AXES: std::ops::Range<u32> = 0x40..0x80;
const NR_GRAB: u32 = 0x90;
const NR_REVOKE: u32 = 0x91;
const NR_SET_CLOCK: u32 = 0xa0;

const KEY_BYTES: usize = libc::KEY_CNT / 8;
const EVIOCGKEY: u64 = 0x8000_4500 | (KEY_BYTES as u64) << 16 | NR_GET_KEYS as u64;

/// More than a file's queue in the kernel holds.
const MAX_LEFTOVERS: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Event {
    seconds: u64,
    microseconds: u64,
    kind: u16,
    code: u16,
    value: i32,
}

const EVENT: usize = size_of::<Event>();

#[derive(Clone, Copy, PartialEq)]
pub struct Keys([u8; KEY_BYTES]);

impl Default for Keys {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Keys {
    /// The driver drops this file's unread key events, as the answer covers them.
    pub fn down_on(fd: BorrowedFd) -> Self {
        let mut keys = Self::default();
        let address = keys.0.as_mut_ptr() as u64;
        // SAFETY: the driver writes at most the length in the number.
        unsafe { syscall(libc::SYS_ioctl, [fd_arg(fd), EVIOCGKEY, address, 0, 0]) };
        keys
    }

    pub fn has(&self, key: u16) -> bool {
        let byte = self.0.get(usize::from(key / 8));
        byte.is_some_and(|byte| byte >> (key % 8) & 1 != 0)
    }

    fn set(&mut self, key: u16, is_down: bool) {
        if let Some(byte) = self.0.get_mut(usize::from(key / 8)) {
            *byte = *byte & !(1 << (key % 8)) | u8::from(is_down) << (key % 8);
        }
    }

    /// Returns whether the event completes the chord.
    pub fn follow(&mut self, event: &Event, chord: &[u16]) -> bool {
        if event.kind != EV_KEY {
            return false;
        }
        self.set(event.code, event.value != 0);
        event.value == 1 && chord.contains(&event.code) && chord.iter().all(|key| self.has(*key))
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn retain(&mut self, others: &Self) {
        let both = self.0.iter_mut().zip(others.0);
        both.for_each(|(own, other)| *own &= other);
    }
}

/// Reads all that a file has, without waiting. It must have `O_NONBLOCK`.
pub fn drain(fd: BorrowedFd) -> Vec<Event> {
    let (mut events, mut batch) = (Vec::new(), [Event::default(); 64]);
    while events.len() < MAX_LEFTOVERS
        && let Ok(len @ 1..) = nix::unistd::read(fd, batch.as_mut_bytes())
    {
        events.extend(&batch[..len / EVENT]);
    }
    events
}

/// What one file has been told.
#[derive(Default)]
pub struct Input {
    down: Keys,
    /// Down since before the file came to the front.
    pub stale: Keys,
    /// The chord has been pressed, so all that follows is for the next guest.
    pub is_muted: bool,
    pub grabs: bool,
    /// The driver has dropped a stale key's release from the queue, but not its scan code.
    hides_scans: bool,
    /// A bit for each slot of a touch device that has a finger.
    touches: u64,
    slot: i32,
    /// Whether the packet so far has had events that were passed, and that were not.
    packet: (bool, bool),
    clock: libc::clockid_t,
    /// Unread events from before the last switch, and then the releases.
    leftovers: VecDeque<Event>,
}

impl Input {
    pub fn has_leftovers(&self) -> bool {
        !self.leftovers.is_empty()
    }

    /// `before` were down when the guest got the device, and `now` are since the file is open.
    pub fn come_to_front(&mut self, before: &Keys, now: Keys) {
        let mut still = *before;
        still.retain(&now);
        (self.stale, self.hides_scans, self.is_muted) = (now, still != *before, false);
    }

    /// Takes the stale keys out of an answer to `EVIOCGKEY`.
    fn filter_keys(&mut self, bytes: &mut [u8]) {
        let known = self.stale.0.iter_mut().zip(&mut self.down.0);
        for (byte, (stale, down)) in bytes.iter_mut().zip(known) {
            self.hides_scans |= *stale & !*byte != 0;
            *stale &= *byte;
            *byte &= !*stale;
            // The releases that the driver has just dropped stay owed, and harm nobody.
            *down |= *byte;
        }
    }

    /// Returns whether the guest may see the event. `chord` is empty unless it would switch.
    fn admit(&mut self, event: &Event, chord: &[u16]) -> bool {
        let is_chord =
            |it: &Self, key: &u16| *key == event.code || it.down.has(*key) || it.stale.has(*key);
        let passes = match (event.kind, event.code) {
            _ if self.is_muted => false,
            (EV_SYN, SYN_REPORT) => return std::mem::take(&mut self.packet) != (false, true),
            (EV_KEY, key) if event.value != 1 && self.stale.has(key) => {
                self.stale.set(key, event.value != 0);
                false
            }
            (EV_KEY, key)
                if event.value == 1
                    && chord.contains(&key)
                    && chord.iter().all(|key| is_chord(self, key)) =>
            {
                self.is_muted = true;
                false
            }
            (EV_KEY, key) => {
                self.hides_scans = false;
                self.stale.set(key, false);
                self.down.set(key, event.value != 0);
                true
            }
            // It comes before its key, and would name it.
            (EV_MSC, MSC_SCAN) => self.stale.is_empty() && !self.hides_scans,
            (EV_ABS, ABS_MT_SLOT) => {
                self.slot = event.value;
                true
            }
            (EV_ABS, ABS_MT_TRACKING_ID) => {
                let bit = 1u64.checked_shl(self.slot.cast_unsigned()).unwrap_or(0);
                self.touches = self.touches & !bit | if event.value < 0 { 0 } else { bit };
                true
            }
            _ => true,
        };
        self.packet = (self.packet.0 || passes, self.packet.1 || !passes);
        passes
    }

    fn release_all(&mut self) {
        let now = clock_gettime(ClockId::from_raw(self.clock)).map(Duration::from);
        let now = now.unwrap_or_default();
        let mut events = Vec::new();
        for slot in (0..64).filter(|slot| self.touches >> slot & 1 != 0) {
            events.extend([
                (EV_ABS, ABS_MT_SLOT, slot),
                (EV_ABS, ABS_MT_TRACKING_ID, -1),
            ]);
        }
        let keys = (0..=libc::KEY_MAX).filter(|key| self.down.has(*key));
        events.extend(keys.map(|key| (EV_KEY, key, 0)));
        if !events.is_empty() || self.packet.0 {
            events.push((EV_SYN, SYN_REPORT, 0));
        }
        let event = |(kind, code, value)| Event {
            seconds: now.as_secs(),
            microseconds: now.subsec_micros().into(),
            kind,
            code,
            value,
        };
        self.leftovers.extend(events.into_iter().map(event));
        // A reader that has stopped loses the oldest, as it would in the kernel.
        let excess = self.leftovers.len().saturating_sub(MAX_LEFTOVERS);
        self.leftovers.drain(..excess);
        (self.down, self.touches, self.packet) = Default::default();
    }
}

fn word(bytes: &[u8], index: usize) -> i32 {
    let word = bytes.as_chunks().0.get(index);
    word.map_or(0, |word| i32::from_ne_bytes(*word))
}

/// Makes an answer say that nothing is pressed, lit or touched.
fn hide_state(number: u32, bytes: &mut [u8]) {
    let (value, skipped, len) = match number {
        NR_GET_KEYS..=NR_GET_SWITCHES => return bytes.fill(0),
        NR_GET_SLOTS if word(bytes, 0) == i32::from(ABS_MT_TRACKING_ID) => (-1, 1, usize::MAX),
        NR_GET_SLOTS => (0, 1, usize::MAX),
        // The value, then its least and its greatest.
        _ if NR_GET_AXES.contains(&number) => (word(bytes, 1).max(0).min(word(bytes, 2)), 0, 1),
        _ => return,
    };
    for word in bytes.chunks_mut(4).skip(skipped).take(len) {
        let value = i32::to_ne_bytes(value);
        word.copy_from_slice(&value[..word.len()]);
    }
}

impl Share {
    fn chord(&self, round: Option<u64>) -> &[u16] {
        round.map_or(&[], |_| &self.terms.chord)
    }

    /// Takes from the `len` bytes that were read what is not for this guest. Returns what is left.
    pub(super) fn filter_read(&self, serial: u64, data: &mut [u8], len: i64) -> i64 {
        let mut guard = self.state.locked();
        let state = &mut *guard;
        let Some(tenant) = state.tenants.get_mut(&serial) else {
            return 0;
        };
        let (input, round) = (&mut tenant.input, state.standing.chord);
        let was_muted = input.is_muted;
        let len = usize::try_from(len).unwrap_or(0).min(data.len());
        let (events, mut kept) = (data[..len].as_chunks_mut::<EVENT>().0, 0);
        for index in 0..events.len() {
            let event: Event = zerocopy::transmute!(events[index]);
            if event.kind == EV_KEY && event.value != 2 {
                state.stale_keys.set(event.code, false);
            }
            if input.admit(&event, self.chord(round)) {
                events[kept] = events[index];
                kept += 1;
            }
        }
        if let Some(round) = round.filter(|_| input.is_muted && !was_muted)
            && !state.standing.wanted
        {
            state.tell(|member| Request::Chord(member, round));
        }
        (kept * EVENT).try_into().unwrap_or(0)
    }

    pub(super) fn filter_ioctl(&self, serial: u64, has_turn: bool, ioctl: &mut dyn Ioctl) {
        let (number, value) = (ioctl.cmd() & 0xff, ioctl.field(Field::Value).0);
        let mut guard = self.state.locked();
        let state = &mut *guard;
        let Some(input) = state.tenants.get_mut(&serial).map(|it| &mut it.input) else {
            return;
        };
        let bytes = ioctl.argument();
        match number {
            NR_SET_CLOCK => input.clock = word(bytes, 0),
            NR_REVOKE => input.leftovers.clear(),
            NR_GRAB => {
                input.grabs = value != [0];
                state.watcher.iter().for_each(|watcher| watcher.wake());
            }
            _ if !has_turn || input.is_muted => hide_state(number, bytes),
            NR_GET_KEYS => input.filter_keys(bytes),
            _ => {}
        }
    }

    /// Returns a read's result, if there is anything left over.
    pub(super) fn take_leftovers(&self, serial: u64, data: &mut [u8]) -> Option<i64> {
        let mut state = self.state.locked();
        let leftovers = &mut state.tenants.get_mut(&serial)?.input.leftovers;
        let count = leftovers.len().min(data.len() / EVENT);
        if count == 0 {
            return (!leftovers.is_empty()).then_some(negated(Errno::EINVAL));
        }
        for (place, event) in data.chunks_mut(EVENT).zip(leftovers.drain(..count)) {
            place.copy_from_slice(event.as_bytes());
        }
        (count * EVENT).try_into().ok()
    }

    /// For a file that is about to be closed. Returns whether the guest has anything left to read.
    pub(super) fn release_keys(&self, serial: u64, file: &File) -> bool {
        let unread = file.with_status_flags_fixed(|| {
            let nonblocking = sys::file::set_status_flag(file.fd(), OFlag::O_NONBLOCK, true);
            nonblocking.map_or(Vec::new(), |()| drain(file.fd()))
        });
        let mut state = self.state.locked();
        let chord = self.chord(state.standing.chord);
        let Some(input) = state.tenants.get_mut(&serial).map(|it| &mut it.input) else {
            return false;
        };
        for event in unread {
            if input.admit(&event, chord) {
                input.leftovers.push_back(event);
            }
        }
        input.release_all();
        input.has_leftovers()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SYN: (u16, u16, i32) = (EV_SYN, SYN_REPORT, 0);

    fn seen(input: &mut Input, typed: &[(u16, u16, i32)]) -> Vec<(u16, u16, i32)> {
        let admits = |&(kind, code, value): &_| {
            let event = Event {
                kind,
                code,
                value,
                ..Event::default()
            };
            input.admit(&event, &[29, 97])
        };
        let mut seen = Vec::from_iter(typed.iter().copied().filter(admits));
        input.release_all();
        seen.extend(
            input
                .leftovers
                .drain(..)
                .map(|it| (it.kind, it.code, it.value)),
        );
        seen
    }

    #[test]
    fn a_key_of_the_last_guests_is_not_seen_until_it_is_pressed_again() {
        let mut input = Input::default();
        input.stale.set(30, true);
        let old = [
            (EV_KEY, 30, 2),
            SYN,
            (EV_MSC, MSC_SCAN, 7),
            (EV_KEY, 30, 0),
            SYN,
        ];
        let new = [
            (EV_MSC, MSC_SCAN, 7),
            (EV_KEY, 30, 1),
            SYN,
            (EV_KEY, 30, 0),
            SYN,
        ];
        assert_eq!(seen(&mut input, &[old, new].concat()), new);
    }

    #[test]
    fn nor_is_its_scan_code_when_the_driver_has_dropped_its_release() {
        let mut input = Input::default();
        input.stale.set(30, true);
        input.filter_keys(&mut [0; KEY_BYTES]);
        assert_eq!(seen(&mut input, &[(EV_MSC, MSC_SCAN, 7), SYN]), []);
    }

    #[test]
    fn nothing_after_the_chord_is_seen_and_its_first_key_is_released() {
        let typed = [
            (EV_KEY, 29, 1),
            SYN,
            (EV_KEY, 97, 1),
            SYN,
            (EV_KEY, 30, 1),
            SYN,
        ];
        let expected = [(EV_KEY, 29, 1), SYN, (EV_KEY, 29, 0), SYN];
        assert_eq!(seen(&mut Input::default(), &typed), expected);
    }

    #[test]
    fn a_finger_is_lifted() {
        let touch = [
            (EV_ABS, ABS_MT_SLOT, 2),
            (EV_ABS, ABS_MT_TRACKING_ID, 9),
            SYN,
        ];
        let lift = [
            (EV_ABS, ABS_MT_SLOT, 2),
            (EV_ABS, ABS_MT_TRACKING_ID, -1),
            SYN,
        ];
        assert_eq!(seen(&mut Input::default(), &touch), [touch, lift].concat());
    }

    #[test]
    fn a_hidden_axis_rests_within_its_range() {
        for (range, rest) in [([-9, 9], 0), ([3, 9], 3)] {
            let mut axis = [7, range[0], range[1]];
            hide_state(0x41, axis.as_mut_bytes());
            assert_eq!(axis, [rest, range[0], range[1]]);
        }
    }
}
