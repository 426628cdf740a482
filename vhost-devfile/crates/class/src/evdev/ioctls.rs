// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The calls that the daemon itself makes on an input device. See `drivers/input/evdev.c`.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use devfile_base::sys::errno_in;
use devfile_node::Node;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub(super) const EV_SYN: u16 = 0;
pub(super) const EV_KEY: u16 = 1;
pub(super) const EV_REL: u16 = 2;
pub(super) const EV_ABS: u16 = 3;
pub(super) const EV_MSC: u16 = 4;
pub(super) const EV_SW: u16 = 5;
pub(super) const EV_LED: u16 = 0x11;
pub(super) const EV_SND: u16 = 0x12;
pub(super) const EV_FF: u16 = 0x15;
pub(super) const SYN_REPORT: u16 = 0;
pub(super) const SYN_CONFIG: u16 = 1;
pub(super) const SYN_DROPPED: u16 = 3;
pub(super) const MSC_SCAN: u16 = 4;
pub(super) const ABS_MT_SLOT: u16 = 0x2f;
pub(super) const ABS_MT_POSITION_X: u16 = 0x35;
pub(super) const ABS_MT_TRACKING_ID: u16 = 0x39;
/// Codes below this are keys, and the rest are buttons.
pub(super) const BTN_MISC: u16 = 0x100;

// The low bytes of the ioctls' numbers.
pub(super) const NR_REPEAT: u32 = 0x03;
pub(super) const NR_KEYCODE: u32 = 0x04;
pub(super) const NR_GET_SLOTS: u32 = 0x0a;
pub(super) const NR_GET_KEYS: u32 = 0x18;
pub(super) const NR_GET_LIGHTS: u32 = 0x19;
pub(super) const NR_GET_SOUNDS: u32 = 0x1a;
pub(super) const NR_GET_SWITCHES: u32 = 0x1b;
const NR_GET_CODES: u32 = 0x20;
pub(super) const NR_GET_AXES: std::ops::Range<u32> = 0x40..0x80;
pub(super) const NR_GRAB: u32 = 0x90;
pub(super) const NR_REVOKE: u32 = 0x91;
const NR_GET_MASK: u32 = 0x92;
pub(super) const NR_SET_MASK: u32 = 0x93;
pub(super) const NR_SET_CLOCK: u32 = 0xa0;
const NR_SET_AXES: std::ops::Range<u32> = 0xc0..0x100;

const IOC_WRITE: u32 = 1 << 30;
const IOC_READ: u32 = 2 << 30;
const KEYMAP_BY_INDEX: u8 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Event {
    pub seconds: i64,
    pub microseconds: i64,
    pub kind: u16,
    pub code: u16,
    pub value: i32,
}

impl Event {
    pub(super) const SIZE: usize = size_of::<Self>();

    pub(super) fn new(kind: u16, code: u16, value: i32) -> Self {
        Self {
            kind,
            code,
            value,
            ..Self::default()
        }
    }

    pub(super) fn is(&self, kind: u16, code: u16) -> bool {
        (self.kind, self.code) == (kind, code)
    }
}

/// A set of codes of one kind of event.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
pub(super) struct Codes(pub [u8; libc::KEY_CNT / 8]);

impl Default for Codes {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

impl Codes {
    /// The codes of this kind of event that the device can send.
    pub(super) fn of(fd: BorrowedFd, kind: u16) -> Self {
        get(fd, NR_GET_CODES + u32::from(kind), Self::default()).unwrap_or_default()
    }

    /// The keys that are down. The driver drops the file's unread key events, as the answer
    /// includes their effect.
    pub(super) fn down_on(fd: BorrowedFd) -> Self {
        get(fd, NR_GET_KEYS, Self::default()).unwrap_or_default()
    }

    /// The codes that `EVIOCSMASK` lets through on this file. For `EV_SYN`, the set holds kinds of
    /// event.
    pub(super) fn unmasked(fd: BorrowedFd, kind: u16) -> Result<Self> {
        let mut codes = Self::default();
        let sizes = u64::from(kind) | (size_of::<Self>() as u64) << 32;
        // The argument is a `struct input_mask`. The driver writes at most the given size through
        // its pointer.
        get(
            fd,
            NR_GET_MASK,
            [sizes, (&raw mut codes).expose_provenance() as u64],
        )
        .map(|_| codes)
    }

    pub(super) fn has(&self, code: u16) -> bool {
        let byte = self.0.get(usize::from(code / 8));
        byte.is_some_and(|byte| byte >> (code % 8) & 1 != 0)
    }

    pub(super) fn set(&mut self, code: u16, is_in: bool) {
        if let Some(byte) = self.0.get_mut(usize::from(code / 8)) {
            *byte = *byte & !(1 << (code % 8)) | u8::from(is_in) << (code % 8);
        }
    }

    pub(super) fn iter(self) -> impl Iterator<Item = u16> {
        (0..=libc::KEY_MAX).filter(move |code| self.has(*code))
    }

    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn retain(&mut self, others: &Self) {
        let both = self.0.iter_mut().zip(others.0);
        both.for_each(|(own, other)| *own &= other);
    }
}

fn ioctl<T: FromBytes + IntoBytes>(fd: BorrowedFd, number: u32, mut argument: T) -> Result<T> {
    let size = u64::try_from(size_of::<T>()).unwrap_or(0);
    let number = u64::from(number) | u64::from(b'E') << 8 | size << 16;
    // SAFETY: the driver accesses at most the size that is encoded in the ioctl number, and any
    // bytes are a valid `T`.
    let result = unsafe { libc::ioctl(fd.as_raw_fd(), number, &raw mut argument) };
    Errno::result(result).map(|_| argument)
}

fn get<T: FromBytes + IntoBytes>(fd: BorrowedFd, number: u32, argument: T) -> Result<T> {
    ioctl(fd, IOC_READ | number, argument)
}

fn set<T: FromBytes + IntoBytes>(fd: BorrowedFd, number: u32, argument: T) -> Result<()> {
    ioctl(fd, IOC_WRITE | number, argument).map(drop)
}

/// Opens the node without blocking: for reading and writing if that is allowed, or else for
/// reading.
pub(super) fn open(node: &Node) -> Result<OwnedFd> {
    let open = |mode| node.open(mode | OFlag::O_NONBLOCK);
    let opened = open(OFlag::O_RDWR).or_else(|_| open(OFlag::O_RDONLY));
    opened.map_err(errno_in)
}

/// Takes or releases the grab. While a file has the grab, neither other files nor the console get
/// events.
pub(super) fn grab(fd: BorrowedFd, grabs: bool) -> Result<()> {
    let number = u64::from(IOC_WRITE | NR_GRAB) | u64::from(b'E') << 8 | 4 << 16;
    // SAFETY: the argument is an integer, not a pointer.
    Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), number, usize::from(grabs)) }).map(drop)
}

/// Releases the grab and restores the lights, which the console overwrites when a grab ends.
pub(super) fn ungrab_keeping_lights(fd: BorrowedFd) -> Result<()> {
    let lit = get(fd, NR_GET_LIGHTS, Codes::default());
    grab(fd, false)?;
    let lit = lit?;
    let lights = Codes::of(fd, EV_LED).iter();
    // Injecting fails on a read-only file, but such a file cannot have set any light.
    let _ = inject(
        fd,
        lights.map(|code| Event::new(EV_LED, code, lit.has(code).into())),
    );
    Ok(())
}

pub(super) fn set_clock(fd: BorrowedFd, clock: libc::clockid_t) -> Result<()> {
    set(fd, NR_SET_CLOCK, clock)
}

/// Makes the kernel act as if the device had sent `events`, followed by `SYN_REPORT`.
pub(super) fn inject(fd: BorrowedFd, events: impl IntoIterator<Item = Event>) -> Result<()> {
    let end = Event::new(EV_SYN, SYN_REPORT, 0);
    let packet = Vec::from_iter(events.into_iter().chain([end]));
    nix::unistd::write(fd, packet.as_bytes()).map(drop)
}

/// Reads all pending events from a file that [`open`] has opened. The limit is larger than any
/// queue in the kernel.
pub(super) fn drain(fd: BorrowedFd) -> Result<Vec<Event>> {
    let (mut events, mut batch) = (Vec::new(), [Event::default(); 64]);
    while events.len() < 1 << 16 {
        match nix::unistd::read(fd, batch.as_mut_bytes()) {
            Ok(0) | Err(Errno::EAGAIN) => break,
            Ok(len) => events.extend(&batch[..len / Event::SIZE]),
            Err(errno) => return Err(errno),
        }
    }
    Ok(events)
}

/// An axis's `struct input_absinfo`: value, minimum, maximum, fuzz, flat and resolution.
fn axis(fd: BorrowedFd, code: u16) -> Result<[i32; 6]> {
    get(fd, NR_GET_AXES.start + u32::from(code), [0; 6])
}

/// How many events a file's queue has room for, as `input_estimate_events_per_packet()` and
/// `evdev_compute_buffer_size()` work it out.
pub(super) fn queue_size(fd: BorrowedFd) -> usize {
    let axes = Codes::of(fd, EV_ABS);
    let range = |code| {
        let [_, least, greatest, ..] = axis(fd, code).ok().filter(|_| axes.has(code))?;
        usize::try_from(i64::from(greatest) - i64::from(least) + 1).ok()
    };
    let slots = (range(ABS_MT_SLOT).map(|slots| slots.min(1024)))
        .or(range(ABS_MT_TRACKING_ID).map(|ids| ids.clamp(2, 32)))
        .unwrap_or(2 * usize::from(axes.has(ABS_MT_POSITION_X)));
    let weight = |code| if code >= ABS_MT_SLOT { slots } else { 1 };
    let absolute: usize = axes.iter().map(weight).sum();
    let packet = slots + 1 + absolute + Codes::of(fd, EV_REL).iter().count() + 7;
    (8 * packet).next_power_of_two()
}

/// `struct input_keymap_entry`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct KeymapEntry {
    flags: u8,
    len: u8,
    index: u16,
    keycode: u32,
    scancode: [u8; 32],
}

/// Whether the ioctl changes something that outlasts the caller's file.
pub(super) fn is_setter(cmd: u32) -> bool {
    let number = cmd & 0xff;
    cmd & (IOC_READ | IOC_WRITE) == IOC_WRITE
        && (number == NR_REPEAT || number == NR_KEYCODE || NR_SET_AXES.contains(&number))
}

/// Takes the argument of either form of `EVIOCSKEYCODE`. Returns the key's present code and the
/// requested one.
pub(super) fn remapping(fd: BorrowedFd, argument: &[u8]) -> Option<(u32, u32)> {
    if let Ok(pair) = <[u32; 2]>::read_from_bytes(argument) {
        return Some((get(fd, NR_KEYCODE, pair).ok()?[1], pair[1]));
    }
    let entry = KeymapEntry::read_from_bytes(argument).ok()?;
    Some((get(fd, NR_KEYCODE, entry).ok()?.keycode, entry.keycode))
}

/// A setting of a device, which outlasts the file through which it was set.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Setting {
    /// An entry of the key map. Its `keycode` is 0 here, as the key code is the setting's value.
    Key(KeymapEntry),
    Repeat,
    Axis(u16),
    /// A light or a sound, as its kind of event and its code.
    Output(u16, u16),
}

/// Settings and their values. A missing setting counts as all zeroes, which for a key means
/// unmapped.
pub(super) type Settings = BTreeMap<Setting, [i32; 6]>;

/// Reads the settings that determine which events the device sends: key map, repeat rate and axes.
pub(super) fn read_behaviour(fd: BorrowedFd) -> Settings {
    let mut settings = Settings::new();
    for index in 0..=u16::MAX {
        let wanted = KeymapEntry {
            flags: KEYMAP_BY_INDEX,
            index,
            ..KeymapEntry::new_zeroed()
        };
        let Ok(found) = get(fd, NR_KEYCODE, wanted) else {
            break;
        };
        // Identify an entry by its scan code, because a remote control's entries change their
        // index. A HID device can have two entries for one scan code, and the second is identified
        // by its index.
        let mut entry = KeymapEntry {
            len: found.len,
            scancode: found.scancode,
            ..KeymapEntry::new_zeroed()
        };
        if settings.contains_key(&Setting::Key(entry)) {
            entry = wanted;
        }
        settings.insert(
            Setting::Key(entry),
            [found.keycode.cast_signed(), 0, 0, 0, 0, 0],
        );
    }
    if let Ok([delay, period]) = get(fd, NR_REPEAT, [0; 2]) {
        settings.insert(Setting::Repeat, [delay, period, 0, 0, 0, 0]);
    }
    for code in Codes::of(fd, EV_ABS).iter() {
        if let Ok(mut numbers) = axis(fd, code) {
            numbers[0] = 0;
            settings.insert(Setting::Axis(code), numbers);
        }
    }
    settings
}

/// The lights and sounds that are on.
pub(super) fn read_outputs(fd: BorrowedFd) -> Settings {
    let on = |(kind, number)| {
        let codes = get(fd, number, Codes::default()).unwrap_or_default();
        (codes.iter()).map(move |code| (Setting::Output(kind, code), [1, 0, 0, 0, 0, 0]))
    };
    let kinds = [(EV_LED, NR_GET_LIGHTS), (EV_SND, NR_GET_SOUNDS)];
    kinds.into_iter().flat_map(on).collect()
}

impl Setting {
    pub(super) fn write(&self, fd: BorrowedFd, mut numbers: [i32; 6]) -> Result<()> {
        match *self {
            Self::Key(entry) => {
                let keycode = numbers[0].cast_unsigned();
                set(fd, NR_KEYCODE, KeymapEntry { keycode, ..entry })
            }
            Self::Repeat => set(fd, NR_REPEAT, [numbers[0], numbers[1]]),
            Self::Axis(code) => {
                numbers[0] = axis(fd, code)?[0];
                set(fd, NR_SET_AXES.start + u32::from(code), numbers)
            }
            Self::Output(kind, code) => inject(fd, [Event::new(kind, code, numbers[0])]),
        }
    }
}
