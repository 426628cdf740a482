// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What an input device may be: a keyboard, a pointer or a gamepad.
//!
//! A guest's console and desktop act on every key, so a driver VM must not decide which keys its
//! device has. The host turns the kinds that it allows into bitmaps of event codes, and puts those
//! in the node's identity. The guest's driver declares no other code, and so reports no other.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use devfile_node::identity;
use devfile_protocol::identity::ALLOWED;
use serde::{Deserialize, Serialize};

/// The shim that hands events to the guest's input core.
pub(crate) const SHIM: &str = "input";

/// In the order of the harm that each can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum InputKind {
    Gamepad,
    Pointer,
    Keyboard,
}

pub type InputKinds = BTreeSet<InputKind>;

type Codes = &'static [RangeInclusive<usize>];

/// A bitmap of event codes in sysfs. The numbers are those of `linux/input-event-codes.h`.
struct Bitmap {
    path: &'static str,
    /// The codes of each kind, in the order of [`InputKind::ALL`].
    codes: [Codes; 3],
}

/// `KEY_CNT`, the length of the longest bitmap.
const MAX_CODES: usize = 0x300;

/// From Esc to the numeric keypad.
const TYPING_KEYS: RangeInclusive<usize> = 1..=83;
/// The key on some gamepads that takes a screenshot. It types nothing.
const KEY_RECORD: RangeInclusive<usize> = 167..=167;
const BTN_MISC: RangeInclusive<usize> = 0x100..=0x10f;
const BTN_MOUSE: RangeInclusive<usize> = 0x110..=0x11f;
const BTN_JOYSTICK: RangeInclusive<usize> = 0x120..=0x13f;
const BTN_DIGI: RangeInclusive<usize> = 0x140..=0x14f;
const BTN_WHEEL: RangeInclusive<usize> = 0x150..=0x15f;
const BTN_DPAD: RangeInclusive<usize> = 0x220..=0x227;
const BTN_TRIGGER_HAPPY: RangeInclusive<usize> = 0x2c0..=0x2ff;

/// A drawing tablet's pad has a gamepad's buttons, so a pointer may have them all. Only a keyboard
/// has the keys for SysRq, power and radios.
const KEYS: Bitmap = Bitmap {
    path: "device/capabilities/key",
    codes: [
        &[
            KEY_RECORD,
            BTN_MISC,
            BTN_JOYSTICK,
            BTN_WHEEL,
            BTN_DPAD,
            BTN_TRIGGER_HAPPY,
        ],
        &[
            KEY_RECORD,
            BTN_MISC,
            BTN_MOUSE,
            BTN_JOYSTICK,
            BTN_DIGI,
            BTN_WHEEL,
            BTN_DPAD,
            BTN_TRIGGER_HAPPY,
        ],
        &[0..=0xff, 0x160..=0x21f, 0x228..=0x2bf],
    ],
};

/// All but `MSC_RAW`, which the console would take for a scan code.
const MISC_WITHOUT_RAW: Codes = &[0..=2, 4..=7];

const BITMAPS: [Bitmap; 6] = [
    KEYS,
    // A keyboard may have a dial, and keys that scroll sideways.
    Bitmap {
        path: "device/capabilities/rel",
        codes: [&[], &[0..=0xf], &[6..=7, 0xc..=0xc]],
    },
    // The multitouch axes start at 0x2f. A keyboard may have `ABS_VOLUME` and `ABS_MISC`.
    Bitmap {
        path: "device/capabilities/abs",
        codes: [&[0..=0x2e], &[0..=0x3f], &[0x20..=0x20, 0x28..=0x28]],
    },
    Bitmap {
        path: "device/capabilities/msc",
        codes: [MISC_WITHOUT_RAW, MISC_WITHOUT_RAW, &[0..=7]],
    },
    // Any device may have audio jacks, and a pointer the switches of a pen. The others, such as the
    // lid and the radio switch, suspend the guest or cut it off.
    Bitmap {
        path: "device/capabilities/sw",
        codes: [
            &[2..=2, 4..=4, 6..=8, 0xd..=0xd],
            &[2..=2, 4..=4, 6..=8, 0xd..=0xf],
            &[0..=0x3f],
        ],
    },
    // A gamepad may be an accelerometer.
    Bitmap {
        path: "device/properties",
        codes: [&[6..=6], &[0..=0x1f], &[]],
    },
];

impl InputKind {
    pub const ALL: [Self; 3] = [Self::Gamepad, Self::Pointer, Self::Keyboard];

    fn name(self) -> &'static str {
        match self {
            Self::Gamepad => "gamepad",
            Self::Pointer => "pointer",
            Self::Keyboard => "keyboard",
        }
    }

    fn has(self, bitmap: &Bitmap, code: usize) -> bool {
        (bitmap.codes[self as usize].iter()).any(|range| range.contains(&code))
    }

    /// What a device is whose `capabilities/key` in sysfs is `keys`. A gamepad or a mouse that also
    /// has keys is no keyboard, and nor is a camera with a button or a headset with volume keys.
    pub fn of_keys(keys: &str) -> InputKinds {
        let codes = parse(keys);
        let has = |range: RangeInclusive<usize>| codes.iter().any(|code| range.contains(code));
        let mut kinds = InputKinds::new();
        if has(BTN_MOUSE) || has(BTN_DIGI) {
            kinds.insert(Self::Pointer);
        }
        if has(BTN_JOYSTICK) || has(BTN_WHEEL) {
            kinds.insert(Self::Gamepad);
        }
        if kinds.is_empty() && has(TYPING_KEYS) {
            kinds.insert(Self::Keyboard);
        }
        kinds
    }
}

impl fmt::Display for InputKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for InputKind {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.into_iter().find(|kind| kind.name() == text);
        found.ok_or("expected keyboard, pointer or gamepad")
    }
}

/// The kinds as a value of `--allow-input`.
pub fn list(kinds: &InputKinds) -> String {
    Vec::from_iter(kinds.iter().map(|kind| kind.name())).join(",")
}

fn least_kind(bitmap: &Bitmap, code: usize) -> Option<InputKind> {
    InputKind::ALL.into_iter().find(|it| it.has(bitmap, code))
}

/// The codes in a bitmap's text, which is 64-bit words in hexadecimal, the highest first.
fn parse(text: &str) -> Vec<usize> {
    let words = text.split_whitespace().rev();
    let words = Vec::from_iter(words.map(|word| u64::from_str_radix(word, 16).unwrap_or(0)));
    let is_set = |code: &usize| (words.get(code / 64)).is_some_and(|it| it >> (code % 64) & 1 != 0);
    (0..MAX_CODES).filter(is_set).collect()
}

fn format(is_set: impl Fn(usize) -> bool) -> String {
    let word = |index: usize| {
        let bits = (0..64).filter(|bit| is_set(64 * index + bit));
        format!("{:x}", bits.map(|bit| 1u64 << bit).sum::<u64>())
    };
    Vec::from_iter((0..MAX_CODES / 64).rev().map(word)).join(" ")
}

/// Returns the identity with the codes that `allowed` stands for, or `None` if it has no room for
/// them. Logs what the node `name` loses by that.
pub(crate) fn limit(name: &str, identity: &[u8], allowed: &InputKinds) -> Option<Vec<u8>> {
    let (mut limited, mut withheld) = (identity.to_vec(), InputKinds::new());
    for bitmap in &BITMAPS {
        let is_allowed = |code| allowed.iter().any(|kind| kind.has(bitmap, code));
        let path = format!("{ALLOWED}{}", bitmap.path);
        limited = identity::prepend_attribute(&limited, &path, format(is_allowed).as_bytes())?;

        let claimed = identity::attribute(identity, bitmap.path).unwrap_or_default();
        let claimed = parse(&String::from_utf8_lossy(claimed)).into_iter();
        let refused = claimed.filter(|code| !is_allowed(*code));
        withheld.extend(refused.filter_map(|code| least_kind(bitmap, code)));
    }
    if !withheld.is_empty() {
        log::warn!(
            "{name}: the guest does not get its {} events: if the device is meant to send those, \
             give --allow-input {}",
            list(&withheld).replace(',', " and "),
            list(&(allowed | &withheld))
        );
    }
    Some(limited)
}

#[cfg(test)]
mod tests {
    use devfile_protocol::MAX_IDENTITY_SIZE;

    use super::InputKind::{Gamepad, Keyboard, Pointer};
    use super::*;

    const KEY_A: usize = 30;
    const BTN_LEFT: usize = 0x110;
    const BTN_SOUTH: usize = 0x130;
    const ALLOWED_KEYS: &str = "@allowed/device/capabilities/key";

    fn allowed_keys(identity: &[u8], kinds: &[InputKind]) -> Vec<usize> {
        let limited = limit("event0", identity, &kinds.iter().copied().collect()).unwrap();
        assert!(identity::check(&limited));
        parse(str::from_utf8(identity::attribute(&limited, ALLOWED_KEYS).unwrap()).unwrap())
    }

    #[test]
    fn only_a_keyboard_types_or_has_system_keys() {
        // A, Enter, SysRq, Power, Sleep, WLAN, RF kill, Restart, and a Braille dot.
        let keys = [KEY_A, 28, 99, 116, 142, 238, 247, 0x198, 0x1f1];
        let (others, keyboard) = (
            allowed_keys(&[], &[Gamepad, Pointer]),
            allowed_keys(&[], &[Keyboard]),
        );
        assert!(
            keys.iter()
                .all(|key| keyboard.contains(key) && !others.contains(key))
        );
    }

    #[test]
    fn a_gamepad_does_not_click() {
        let keys = allowed_keys(&[], &[Gamepad]);
        assert!(keys.contains(&BTN_SOUTH) && !keys.contains(&BTN_LEFT));
    }

    #[test]
    fn all_kinds_together_have_every_key() {
        assert_eq!(allowed_keys(&[], &InputKind::ALL).len(), MAX_CODES);
    }

    #[test]
    fn a_driver_vm_cannot_allow_itself_more() {
        let everything = format(|_| true);
        let forged = identity::prepend_attribute(&[], ALLOWED_KEYS, everything.as_bytes()).unwrap();
        assert!(!allowed_keys(&forged, &[Gamepad]).contains(&KEY_A));
        // Empty records of an unknown kind leave no room for the host's.
        assert_eq!(
            limit("event0", &[0; MAX_IDENTITY_SIZE], &[Gamepad].into()),
            None
        );
    }

    #[test]
    fn a_few_keys_make_no_keyboard_of_a_gamepad_or_a_mouse() {
        let kind = |keys: &[usize]| InputKind::of_keys(&format(|code| keys.contains(&code)));
        assert_eq!(kind(&[KEY_A]), InputKinds::from([Keyboard]));
        assert_eq!(kind(&[KEY_A, BTN_SOUTH]), InputKinds::from([Gamepad]));
        assert_eq!(kind(&[KEY_A, BTN_LEFT]), InputKinds::from([Pointer]));
        assert_eq!(
            kind(&[BTN_SOUTH, BTN_LEFT]),
            InputKinds::from([Gamepad, Pointer])
        );
        assert!(kind(&[]).is_empty());
    }
}
