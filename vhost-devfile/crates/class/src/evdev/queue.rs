// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest sees a key's release if it saw the press, and otherwise sees neither.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use zerocopy::IntoBytes;

use super::ioctls::*;

/// Bounds the queue of a file that is never read, which grows by the key releases at each switch.
const MAX_EVENTS: usize = 1 << 16;

/// The least room in the queue of a guest's input driver. The console and other handlers in a kernel
/// never lose events, so this queue must outlast a burst, such as a barcode scanner's.
const DRIVER_EVENTS: usize = 4096;

const MICROSECONDS: i64 = 1_000_000;

/// The keys that are down.
pub(super) struct Keyboard(pub Codes);

impl Keyboard {
    pub(super) fn of(fd: BorrowedFd) -> Self {
        Self(Codes::down_on(fd))
    }

    /// Updates the keys for an event that was read from `fd`. Returns whether the event completes
    /// the chord.
    pub(super) fn follow(&mut self, fd: BorrowedFd, event: &Event, chord: &[u16]) -> bool {
        let is_held = |keys: &Codes| chord.iter().all(|key| keys.has(*key));
        let was_held = is_held(&self.0);
        if event.kind == EV_KEY {
            // Ignore autorepeat (value 2), which may come from a key that was pressed for another
            // machine.
            if event.value != 2 {
                self.0.set(event.code, event.value != 0);
            }
        } else if event.is(EV_SYN, SYN_DROPPED) {
            *self = Self::of(fd);
        }
        is_held(&self.0) && !was_held
    }
}

fn now(clock: libc::clockid_t) -> i64 {
    let now = clock_gettime(ClockId::from_raw(clock)).map(Duration::from);
    now.unwrap_or_default().as_micros().try_into().unwrap_or(0)
}

/// The offset of `clock` from the monotonic clock, in microseconds. Returns `last` while that is
/// consistent with the reading, so that intervals between events stay exact.
fn offset_of(clock: libc::clockid_t, last: i64) -> i64 {
    // The coarse clocks stand still between two ticks, which makes their difference exact.
    let (monotonic, clock) = match clock {
        libc::CLOCK_REALTIME => (libc::CLOCK_MONOTONIC_COARSE, libc::CLOCK_REALTIME_COARSE),
        _ => (libc::CLOCK_MONOTONIC, clock),
    };
    let [before, reading, after] = [monotonic, clock, monotonic].map(now);
    match (reading - after - 1..=reading - before + 1).contains(&last) {
        true => last,
        false if before == after => reading - before,
        false if monotonic == libc::CLOCK_MONOTONIC => reading - before.midpoint(after),
        false => offset_of(libc::CLOCK_REALTIME, last),
    }
}

/// One file's unread events, and the state of the device as that file has seen it.
#[derive(Default)]
pub(super) struct Queue {
    /// The reader is the guest's input driver, which keeps a copy of the device's state.
    is_drivers: bool,
    events: VecDeque<Event>,
    /// How many of the events are in complete packets, and so can be read.
    readable: usize,
    /// There are new readable events, and the file's waiters have yet to be woken.
    pub needs_wakeup: bool,
    /// The file gets no more events.
    pub has_ended: bool,
    pub is_revoked: bool,
    pub grabs: bool,
    /// The `EVIOCSMASK` masks, by kind of event.
    masks: BTreeMap<u16, Codes>,
    clock: libc::clockid_t,
    /// The offset of `clock` from the monotonic clock, in microseconds.
    offset: i64,

    down: Codes,
    /// Keys that have been down since before the guest got the device. They are hidden from the
    /// guest.
    pub stale: Codes,
    /// The driver has dropped a stale key's release but not its scan code, which must still be
    /// hidden.
    hides_scans: bool,
    /// A bit for each multitouch slot in which a finger is down.
    touches: u64,
    slot: i32,
}

impl Queue {
    pub(super) fn new(is_drivers: bool) -> Self {
        Self {
            is_drivers,
            ..Self::default()
        }
    }

    pub(super) fn has_events(&self) -> bool {
        self.readable > 0
    }

    /// Resumes the queue when the guest gets the device. `before` holds the keys that were down at
    /// that moment, and `now` those that are down once the file is open.
    pub(super) fn enter_foreground(&mut self, before: &Codes, now: Codes) {
        let mut still = *before;
        still.retain(&now);
        (self.stale, self.hides_scans) = (now, still != *before);
        self.has_ended = self.is_revoked;
        // `SYN_CONFIG` tells the driver to fetch the device's state, and to send its own settings.
        if self.is_drivers && !self.has_ended {
            self.announce([SYN_CONFIG, SYN_REPORT].map(|code| Event::new(EV_SYN, code, 0)));
        }
    }

    pub(super) fn read_masks(&mut self, fd: BorrowedFd) {
        let kinds = [
            EV_SYN, EV_KEY, EV_REL, EV_ABS, EV_MSC, EV_SW, EV_LED, EV_SND, EV_FF,
        ];
        let mask = |kind| Some((kind, Codes::unmasked(fd, kind).ok()?));
        self.masks = kinds.into_iter().filter_map(mask).collect();
    }

    /// Returns whether the guest may see the event.
    fn admit(&mut self, event: &Event) -> bool {
        let passes = |kind, code| self.masks.get(&kind).is_none_or(|mask| mask.has(code));
        match (event.kind, event.code) {
            (EV_SYN, SYN_REPORT) => self.events.len() > self.readable,
            (EV_SYN, _) => true,
            (kind, code) if !passes(EV_SYN, kind) || !passes(kind, code) => false,
            (EV_KEY, key) if event.value != 1 && self.stale.has(key) => {
                self.stale.set(key, event.value != 0);
                false
            }
            (EV_KEY, key) => {
                self.hides_scans = false;
                self.stale.set(key, false);
                self.down.set(key, event.value != 0);
                true
            }
            // A scan code comes before its key event, and would reveal a stale key.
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
        }
    }

    /// Sets the event's time to `monotonic`, converted to the file's clock.
    fn stamp(&mut self, event: Event, monotonic: i64) -> Event {
        // Update the offset only between packets, as all events of a packet have the same time.
        if self.events.len() == self.readable {
            self.offset = offset_of(self.clock, self.offset);
        }
        let time = monotonic + self.offset;
        Event {
            seconds: time.div_euclid(MICROSECONDS),
            microseconds: time.rem_euclid(MICROSECONDS),
            ..event
        }
    }

    fn append(&mut self, event: Event, size: usize) {
        if self.events.len() + 1 >= size {
            self.drop_all(event);
        }
        self.events.push_back(event);
        if event.is(EV_SYN, SYN_REPORT) {
            (self.readable, self.needs_wakeup) = (self.events.len(), true);
        }
    }

    /// Replaces all events with one `SYN_DROPPED`, which has the time of `like`.
    fn drop_all(&mut self, like: Event) {
        let dropped = Event {
            kind: EV_SYN,
            code: SYN_DROPPED,
            value: 0,
            ..like
        };
        (self.events, self.readable) = ([dropped].into(), 0);
    }

    /// Adds an event that has a monotonic timestamp. `size` is the capacity of the kernel's queue.
    pub(super) fn push(&mut self, event: &Event, size: usize) {
        if !self.admit(event) {
            return;
        }
        let event = self.stamp(*event, event.seconds * MICROSECONDS + event.microseconds);
        let least = if self.is_drivers { DRIVER_EVENTS } else { 0 };
        self.append(event, size.max(least));
    }

    /// Adds events that do not come from the device.
    fn announce(&mut self, events: impl IntoIterator<Item = Event>) {
        let time = now(libc::CLOCK_MONOTONIC);
        for event in events {
            let event = self.stamp(event, time);
            self.append(event, MAX_EVENTS);
        }
    }

    /// Moves readable events to `data`, and returns the number of bytes.
    pub(super) fn take(&mut self, data: &mut [u8]) -> usize {
        let count = self.readable.min(data.len() / Event::SIZE);
        for (place, event) in data.chunks_mut(Event::SIZE).zip(self.events.drain(..count)) {
            place.copy_from_slice(event.as_bytes());
        }
        self.readable -= count;
        count * Event::SIZE
    }

    /// Queues a release for each key and each touch that the guest has seen go down.
    pub(super) fn release_all(&mut self) {
        let mut events = Vec::new();
        for slot in (0..64).filter(|slot| self.touches >> slot & 1 != 0) {
            events.push(Event::new(EV_ABS, ABS_MT_SLOT, slot));
            events.push(Event::new(EV_ABS, ABS_MT_TRACKING_ID, -1));
        }
        events.extend(self.down.iter().map(|key| Event::new(EV_KEY, key, 0)));
        if !events.is_empty() || self.events.len() > self.readable {
            events.push(Event::new(EV_SYN, SYN_REPORT, 0));
        }
        self.announce(events);
        (self.down, self.touches) = Default::default();
    }

    /// Updates the queue after an ioctl that has changed a setting of the file. `is_on` says
    /// whether the argument, taken as an integer, is non-zero.
    pub(super) fn follow_setting(&mut self, number: u32, is_on: bool, argument: &[u8]) {
        match number {
            NR_GRAB => self.grabs = is_on,
            NR_REVOKE => {
                *self = Self {
                    has_ended: true,
                    is_revoked: true,
                    ..Self::default()
                };
            }
            NR_SET_CLOCK if self.clock != word(argument, 0) => {
                self.clock = word(argument, 0);
                if !self.events.is_empty() {
                    let like = self.stamp(Event::default(), now(libc::CLOCK_MONOTONIC));
                    self.drop_all(like);
                }
            }
            _ => {}
        }
    }

    /// Updates the queue after an ioctl that has read the device's state. Drops the unread events
    /// whose effect the answer includes.
    pub(super) fn follow_query(&mut self, number: u32, answer: &mut [u8]) {
        let covered = match number {
            NR_GET_KEYS => EV_KEY,
            NR_GET_LIGHTS => EV_LED,
            NR_GET_SOUNDS => EV_SND,
            NR_GET_SWITCHES => EV_SW,
            _ => return,
        };
        if covered == EV_KEY {
            self.filter_keys(answer);
        }
        // Drop packets that become empty. The first packet may have been read in part, so it keeps
        // its `SYN_REPORT`.
        let mut is_empty_packet = false;
        self.events.retain(|event| {
            let is_end = event.is(EV_SYN, SYN_REPORT);
            let stays = event.kind != covered && !(is_end && is_empty_packet);
            if stays {
                is_empty_packet = is_end;
            }
            stays
        });
        let last_end = self.events.iter().rposition(|it| it.is(EV_SYN, SYN_REPORT));
        self.readable = last_end.map_or(0, |index| index + 1);
    }

    /// Takes the stale keys out of an answer to `EVIOCGKEY`.
    fn filter_keys(&mut self, bytes: &mut [u8]) {
        let known = self.stale.0.iter_mut().zip(&mut self.down.0);
        for (byte, (stale, down)) in bytes.iter_mut().zip(known) {
            self.hides_scans |= *stale & !*byte != 0;
            *stale &= *byte;
            *byte &= !*stale;
            *down |= *byte;
        }
    }
}

fn word(bytes: &[u8], index: usize) -> i32 {
    let word = bytes.as_chunks().0.get(index);
    word.map_or(0, |word| i32::from_ne_bytes(*word))
}

/// Rewrites the answer to a state query so that nothing is pressed, lit or touched.
pub(super) fn hide_state(number: u32, bytes: &mut [u8]) {
    let (value, skipped, len) = match number {
        NR_GET_KEYS..=NR_GET_SWITCHES => return bytes.fill(0),
        NR_GET_SLOTS if word(bytes, 0) == i32::from(ABS_MT_TRACKING_ID) => (-1, 1, usize::MAX),
        NR_GET_SLOTS => (0, 1, usize::MAX),
        // `struct input_absinfo` starts with the value, the minimum and the maximum. Report 0,
        // clamped to that range.
        _ if NR_GET_AXES.contains(&number) => (word(bytes, 1).max(0).min(word(bytes, 2)), 0, 1),
        _ => return,
    };
    for word in bytes.chunks_mut(4).skip(skipped).take(len) {
        let value = i32::to_ne_bytes(value);
        word.copy_from_slice(&value[..word.len()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SYN: (u16, u16, i32) = (EV_SYN, SYN_REPORT, 0);

    /// What the guest reads after a switch.
    fn seen(input: &mut Queue, typed: &[(u16, u16, i32)]) -> Vec<(u16, u16, i32)> {
        push(input, typed);
        input.release_all();
        read(input)
    }

    fn push(input: &mut Queue, typed: &[(u16, u16, i32)]) {
        for &(kind, code, value) in typed {
            input.push(&Event::new(kind, code, value), 16);
        }
    }

    fn read(input: &mut Queue) -> Vec<(u16, u16, i32)> {
        let mut events = [Event::default(); 64];
        let count = input.take(events.as_mut_bytes()) / Event::SIZE;
        Vec::from_iter(
            events[..count]
                .iter()
                .map(|it| (it.kind, it.code, it.value)),
        )
    }

    #[test]
    fn a_key_of_the_last_guests_is_not_seen_until_it_is_pressed_again() {
        let mut input = Queue::default();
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
        let mut input = Queue::default();
        input.stale.set(30, true);
        input.filter_keys(&mut Codes::default().0);
        assert_eq!(seen(&mut input, &[(EV_MSC, MSC_SCAN, 7), SYN]), []);
    }

    #[test]
    fn a_key_that_is_down_at_a_switch_is_released() {
        let expected = [(EV_KEY, 29, 1), SYN, (EV_KEY, 29, 0), SYN];
        assert_eq!(seen(&mut Queue::default(), &expected[..2]), expected);
    }

    #[test]
    fn only_whole_packets_are_read_and_an_overflow_is_reported() {
        let (mut input, motion) = (Queue::default(), (EV_REL, 0, 1));
        push(&mut input, &[motion; 16]);
        assert_eq!(read(&mut input), []);
        push(&mut input, &[SYN]);
        assert_eq!(read(&mut input), [(EV_SYN, SYN_DROPPED, 0), motion, SYN]);
    }

    #[test]
    fn a_drivers_queue_outlasts_a_burst() {
        let (mut input, burst) = (Queue::new(true), [(EV_REL, 0, 1), SYN].repeat(20));
        push(&mut input, &burst);
        assert_eq!(read(&mut input), burst);
    }

    #[test]
    fn only_a_driver_is_told_that_it_has_the_device_again() {
        for (is_drivers, told) in [(true, vec![(EV_SYN, SYN_CONFIG, 0), SYN]), (false, vec![])] {
            let mut input = Queue::new(is_drivers);
            input.enter_foreground(&Codes::default(), Codes::default());
            assert_eq!(read(&mut input), told);
        }
    }

    #[test]
    fn a_query_drops_the_events_that_it_covers() {
        let (mut input, motion) = (Queue::default(), (EV_REL, 0, 1));
        push(&mut input, &[motion, SYN, (EV_KEY, 30, 1), SYN]);
        input.follow_query(NR_GET_KEYS, &mut []);
        assert_eq!(read(&mut input), [motion, SYN]);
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
        assert_eq!(seen(&mut Queue::default(), &touch), [touch, lift].concat());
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
