// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Parses the chord, the key combination that switches the foreground.

use std::str::FromStr;

/// The keys that can be given by name, with their codes from `input-event-codes.h`. Programs are
/// unlikely to need these keys together.
const NAMES: &[(&str, u16)] = &[
    ("leftctrl", 29),
    ("leftshift", 42),
    ("rightshift", 54),
    ("leftalt", 56),
    ("capslock", 58),
    ("scrolllock", 70),
    ("f11", 87),
    ("f12", 88),
    ("rightctrl", 97),
    ("rightalt", 100),
    ("pause", 119),
    ("leftmeta", 125),
    ("rightmeta", 126),
];

/// The chord's key codes. Empty if there is no chord.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chord(pub Vec<u16>);

impl FromStr for Chord {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let code = |key: &str| {
            let name = key.trim().to_lowercase();
            let name = name.strip_prefix("key_").unwrap_or(&name);
            let named = NAMES.iter().find(|(known, _)| *known == name);
            let numbered = || {
                name.parse()
                    .ok()
                    .filter(|n| (1..=libc::KEY_MAX).contains(n))
            };
            named.map(|key| key.1).or_else(numbered).ok_or_else(|| {
                let names = Vec::from_iter(NAMES.iter().map(|key| key.0)).join(", ");
                format!(
                    "no key is called `{key}`: give its code, as evtest does, or one of {names}"
                )
            })
        };
        match text {
            "none" => Ok(Self::default()),
            _ => text
                .split('+')
                .map(code)
                .collect::<Result<_, _>>()
                .map(Self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_go_by_name_or_by_code() {
        assert_eq!("KEY_LEFTCTRL + 316".parse(), Ok(Chord(vec![29, 316])));
        assert_eq!("none".parse(), Ok(Chord(vec![])));
        for bad in ["", "leftctrl+", "768", "ctrl"] {
            assert!(bad.parse::<Chord>().is_err(), "{bad}");
        }
    }
}
