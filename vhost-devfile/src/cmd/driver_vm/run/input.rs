// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Finds out whether a driver VM's devices are keyboards, pointers or gamepads. The host looks at
//! each device before the VM gets it, and never again: by then the VM may have reprogrammed it.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use devfile_control::input_kinds::InputKind::{self, Gamepad, Keyboard, Pointer};
use devfile_control::input_kinds::{self, InputKinds};

use super::{Args, usb};
use crate::supervisor::inventory::sysfs::attribute;

/// The input devices that QEMU emulates, by the starts of their names.
const EMULATED: [(&str, InputKind); 8] = [
    ("usb-kbd", Keyboard),
    ("virtio-keyboard", Keyboard),
    ("usb-mouse", Pointer),
    ("usb-tablet", Pointer),
    ("usb-wacom-tablet", Pointer),
    ("virtio-mouse", Pointer),
    ("virtio-multitouch", Pointer),
    ("virtio-tablet", Pointer),
];

/// A value of `--usb-input`: what the host has seen a device to be at an earlier time.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    device: usb::Choice,
    kinds: InputKinds,
}

impl FromStr for Record {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (device, kinds) = text.split_once('=').ok_or("expected DEVICE=KIND,...")?;
        Ok(Self {
            device: device.parse()?,
            kinds: kinds.split(',').map(str::parse).collect::<Result<_, _>>()?,
        })
    }
}

/// How the option starts that records the device of `--usb=DEVICE`.
pub fn record_prefix(device: &str) -> String {
    format!("--usb-input={device}=")
}

/// The option that records what a device is now, or `None` if `device` is no value of `--usb`.
///
/// A device that is absent or of no kind needs a record too, or it would be looked at again after a
/// driver VM has had it. It counts as a gamepad, which every driver VM may be.
pub fn record(root: &Path, device: &str) -> Option<String> {
    let directory = device.parse::<usb::Choice>().ok()?.directory(root);
    let mut kinds = directory.map_or_else(InputKinds::new, |it| of_usb(&it));
    if kinds.is_empty() {
        kinds.insert(Gamepad);
    }
    Some(record_prefix(device) + &input_kinds::list(&kinds))
}

/// The subdirectories, without those that links lead to.
fn children(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let directories = entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
    directories.map(|it| it.path()).collect()
}

/// What an interface's descriptor says, which is there even if no driver of the host's is bound.
fn of_boot_protocol(interface: &Path) -> Option<InputKind> {
    let read = |name| attribute(interface, name).unwrap_or_default();
    let class = [
        "bInterfaceClass",
        "bInterfaceSubClass",
        "bInterfaceProtocol",
    ]
    .map(read);
    match class.join(":").as_str() {
        "03:01:01" => Some(Keyboard),
        "03:01:02" => Some(Pointer),
        _ => None,
    }
}

/// The kinds of the input devices that the host's drivers have made at or below `directory`.
fn of_drivers(directory: &Path) -> InputKinds {
    match attribute(directory, "capabilities/key") {
        Some(keys) => InputKind::of_keys(&keys),
        None => children(directory)
            .iter()
            .flat_map(|it| of_drivers(it))
            .collect(),
    }
}

/// Whether an interface could be a gamepad's without the host knowing: it is a HID or vendor's
/// interface, and no driver has looked at it. `usbfs` stands for a program, such as QEMU.
fn may_hide_gamepad(interface: &Path) -> bool {
    let class = attribute(interface, "bInterfaceClass").unwrap_or_default();
    let driver = fs::read_link(interface.join("driver"));
    let has_driver = driver.is_ok_and(|it| !it.ends_with("usbfs"));
    matches!(class.as_str(), "03" | "ff") && !has_driver && of_boot_protocol(interface).is_none()
}

fn of_usb(device: &Path) -> InputKinds {
    let mut kinds = InputKinds::new();
    let mut may_be_gamepad = false;
    // The children of a hub include the devices that are plugged into it.
    let is_interface = |it: &PathBuf| it.join("bInterfaceClass").exists();
    for interface in children(device).into_iter().filter(is_interface) {
        kinds.extend(of_drivers(&interface));
        kinds.extend(of_boot_protocol(&interface));
        may_be_gamepad |= may_hide_gamepad(&interface);
    }
    // Some gamepads can also pose as a keyboard. Whether one may type is for the user to say.
    if may_be_gamepad || kinds.contains(&Gamepad) {
        kinds.remove(&Keyboard);
    }
    kinds
}

fn of_qemu_args(args: &[String]) -> impl Iterator<Item = InputKind> {
    let devices = args.windows(2).filter(|pair| pair[0] == "-device");
    devices.filter_map(|pair| {
        let name = pair[1].trim_start_matches("driver=");
        let found = EMULATED.iter().find(|it| name.starts_with(it.0));
        found.map(|it| it.1)
    })
}

/// The kinds of input device that the user has given to the VM, as far as the host can tell.
pub(super) fn seen(args: &Args) -> InputKinds {
    let mut seen = InputKinds::from_iter(of_qemu_args(&args.qemu_args));
    for device in &args.usb {
        let kinds = match args.usb_input.iter().find(|it| it.device == *device) {
            Some(record) => record.kinds.clone(),
            None => {
                (device.directory(Path::new("/"))).map_or_else(InputKinds::new, |it| of_usb(&it))
            }
        };
        if kinds.iter().any(|kind| *kind != Gamepad) && args.allow_input.is_empty() {
            log::info!(
                "--usb {device}: taken for a {}",
                input_kinds::list(&kinds).replace(',', " and a ")
            );
        }
        seen.extend(kinds);
    }
    seen
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    const LETTERS: &str = "1000000000007 ff9f207ac14057ff febeffdfffefffff fffffffffffffffe";
    const VOLUME_KEYS: &str = "e000000000000 0";
    const MOUSE_BUTTONS: &str = "1f0000 0 0 0 0";
    const PAD_BUTTONS: &str = "7fdb000000000000 0 0 0 0";
    const PAD_AND_MOUSE_BUTTONS: &str = "7fdb0000001f0000 0 0 0 0";

    /// Records a device whose interfaces have these classes, and these keys if they have a driver.
    fn recorded(interfaces: &[(&str, Option<&str>)]) -> Option<String> {
        recorded_with("usbhid", interfaces)
    }

    fn recorded_with(driver: &str, interfaces: &[(&str, Option<&str>)]) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join("sys/bus/usb/devices/1-2").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        for name in ["busnum", "devnum", "idVendor", "idProduct"] {
            write(name, "1209");
        }
        for (number, (class, keys)) in interfaces.iter().enumerate() {
            for (name, value) in ["Class", "SubClass", "Protocol"]
                .iter()
                .zip(class.split(':'))
            {
                write(&format!("1-2:1.{number}/bInterface{name}"), value);
            }
            if let Some(keys) = keys {
                write(
                    &format!("1-2:1.{number}/0003:1209/input/input7/capabilities/key"),
                    keys,
                );
                let link = format!("sys/bus/usb/devices/1-2/1-2:1.{number}/driver");
                symlink(format!("../../drivers/{driver}"), root.path().join(link)).unwrap();
            }
        }
        let option = record(root.path(), "1209:1209")?;
        option
            .strip_prefix("--usb-input=")
            .unwrap()
            .parse::<Record>()
            .unwrap();
        Some(
            option
                .strip_prefix("--usb-input=1209:1209=")
                .unwrap()
                .into(),
        )
    }

    #[test]
    fn a_device_is_known_by_the_hosts_driver_or_by_its_boot_protocol() {
        assert_eq!(
            recorded(&[("03:00:00", Some(LETTERS))]).unwrap(),
            "keyboard"
        );
        assert_eq!(
            recorded(&[("03:00:00", Some(MOUSE_BUTTONS))]).unwrap(),
            "pointer"
        );
        assert_eq!(
            recorded(&[("ff:5d:01", Some(PAD_BUTTONS))]).unwrap(),
            "gamepad"
        );
        let receiver = [("03:01:01", None), ("03:01:02", None)];
        assert_eq!(recorded(&receiver).unwrap(), "pointer,keyboard");
    }

    #[test]
    fn a_device_that_is_absent_or_of_no_kind_is_recorded_as_a_gamepad() {
        assert_eq!(recorded(&[("03:00:00", None)]).unwrap(), "gamepad");
        let empty = tempfile::tempdir().unwrap();
        assert_eq!(
            record(empty.path(), "1-2").unwrap(),
            "--usb-input=1-2=gamepad"
        );
    }

    #[test]
    fn neither_a_gamepad_nor_a_camera_nor_a_headset_is_taken_for_a_keyboard() {
        let pad = [("03:01:01", Some(LETTERS)), ("03:00:00", Some(PAD_BUTTONS))];
        assert_eq!(recorded(&pad).unwrap(), "gamepad");
        let camera = [("0e:01:00", Some("100000 0 0 0"))];
        assert_eq!(recorded(&camera).unwrap(), "gamepad");
        let headset = [("01:01:00", None), ("03:00:00", Some(VOLUME_KEYS))];
        assert_eq!(recorded(&headset).unwrap(), "gamepad");
    }

    #[test]
    fn a_device_that_may_also_be_a_gamepad_does_not_type() {
        let keyboard = ("03:01:01", Some(LETTERS));
        for class in ["ff:5d:01", "03:00:00"] {
            assert_eq!(recorded(&[keyboard, (class, None)]).unwrap(), "gamepad");
            let claimed = [("03:01:01", Some("0")), (class, Some("0"))];
            assert_eq!(recorded_with("usbfs", &claimed).unwrap(), "gamepad");
        }
        let with_mouse = [keyboard, ("03:00:00", Some(PAD_AND_MOUSE_BUTTONS))];
        assert_eq!(recorded(&with_mouse).unwrap(), "gamepad,pointer");
    }

    #[test]
    fn a_keyboard_with_volume_keys_or_a_card_reader_types() {
        let keyboard = ("03:01:01", Some(LETTERS));
        for other in [("03:00:00", Some(VOLUME_KEYS)), ("0b:00:00", None)] {
            assert_eq!(recorded(&[keyboard, other]).unwrap(), "keyboard");
        }
    }

    #[test]
    fn a_device_that_qemu_emulates_is_known_by_its_name() {
        let args = ["-device", "usb-tablet,serial=1", "-name", "usb-kbd"].map(String::from);
        assert_eq!(Vec::from_iter(of_qemu_args(&args)), [Pointer]);
    }
}
