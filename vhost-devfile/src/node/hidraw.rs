// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The input devices behind a hidraw node.

use std::fs;
use std::path::{Path, PathBuf};

/// The keys from Esc to S, by which udev knows a keyboard.
const KEYBOARD_KEYS: u64 = 0xffff_fffe;

/// Whether the node's reports are also input events. `link` is its place in sysfs.
pub fn is_raw_input(link: &Path) -> bool {
    link.join("device/input").exists()
}

fn entries(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

fn is_keyboard(input: &Path) -> bool {
    let keys = fs::read_to_string(input.join("capabilities/key")).unwrap_or_default();
    let lowest = keys.split_whitespace().next_back().unwrap_or_default();
    u64::from_str_radix(lowest, 16).is_ok_and(|bits| bits & KEYBOARD_KEYS == KEYBOARD_KEYS)
}

/// The event nodes through which the device types on this machine.
pub fn keyboards(link: &Path) -> Vec<PathBuf> {
    entries(&link.join("device/input"))
        .map(|input| input.path())
        .filter(|input| is_keyboard(input))
        .flat_map(|input| entries(&input))
        .map(|entry| entry.file_name())
        .filter(|name| name.as_encoded_bytes().starts_with(b"event"))
        .map(|name| Path::new("/dev/input").join(name))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn volume_keys_and_buttons_make_no_keyboard() {
        let link = tempfile::tempdir().unwrap();
        let keyboard = "1000000000007 ff9f207ac14057ff febeffdfffefffff fffffffffffffffe\n";
        let keys = [keyboard, "e000000000000 0\n", "7fdb000000000000 0 0 0 0\n"];
        for (number, keys) in keys.into_iter().enumerate() {
            let input = link.path().join(format!("device/input/input{number}"));
            fs::create_dir_all(input.join(format!("event{number}"))).unwrap();
            fs::create_dir(input.join("capabilities")).unwrap();
            fs::write(input.join("capabilities/key"), keys).unwrap();
        }
        assert_eq!(keyboards(link.path()), [Path::new("/dev/input/event0")]);
    }
}
