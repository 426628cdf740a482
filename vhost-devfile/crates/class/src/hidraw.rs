// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! hidraw nodes whose device also sends input events, such as keystrokes, to the machine that it is
//! plugged into.

use std::fs;
use std::path::{Path, PathBuf};

use devfile_node::{Error, Node};

use crate::{Class, Properties, device_lock_name, evdev};

/// The bits of the keys from Esc to S, by which udev recognises a keyboard.
const KEYBOARD_KEYS: u64 = 0xffff_fffe;

pub(crate) struct Hidraw;

impl Class for Hidraw {
    fn properties(&self) -> Properties {
        Properties {
            subsystems: &["hidraw"],
            ..Properties::default()
        }
    }

    fn complete(&self, node: &mut Node) {
        let is_raw_input = node.sysfs_link().join("device/input").exists();
        node.description.is_raw_input = is_raw_input;
        if is_raw_input {
            // The node's directory is HID_DEVICE/hidraw/hidrawN.
            node.input_parent = node
                .sysfs()
                .and_then(|it| Some(it.ancestors().nth(2)?.into()));
        }
        // Only a grab of a keyboard's event node keeps its keys from this machine, so evdev is
        // needed too.
        if !keyboards(node.sysfs_link()).is_empty() {
            node.description.required_class = Some("evdev".into());
        }
    }

    fn check_access(&self, node: &Node) -> Result<(), Error> {
        node.check_permissions()?;
        if node.description.required_class.is_none() {
            return Ok(());
        }
        let can_grab = |path: &PathBuf| Node::look_up(path).is_ok_and(|it| it.is_readable());
        let Some(keyboard) = keyboards(node.sysfs_link())
            .into_iter()
            .find(|it| !can_grab(it))
        else {
            return Ok(());
        };
        let why = format!(
            "what is typed for the guest would reach this machine too: give this user access to \
             {} as well, for instance with a udev rule",
            keyboard.display()
        );
        Err(Error::NeedsOtherNode(node.description.path.clone(), why))
    }

    fn lock_name(&self, node: &Node) -> Option<String> {
        Some(match node.description.is_raw_input {
            true => evdev::lock_name(node),
            false => device_lock_name(node),
        })
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

fn is_keyboard(input: &Path) -> bool {
    let keys = fs::read_to_string(input.join("capabilities/key")).unwrap_or_default();
    let lowest = keys.split_whitespace().next_back().unwrap_or_default();
    u64::from_str_radix(lowest, 16).is_ok_and(|bits| bits & KEYBOARD_KEYS == KEYBOARD_KEYS)
}

/// The event nodes through which the device types on this machine. `link` is the hidraw node's path
/// in sysfs.
fn keyboards(link: &Path) -> Vec<PathBuf> {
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
