// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Builds identities from a fake sysfs tree, and checks that malformed ones are refused.

use std::fs;
use std::os::unix::fs::symlink;

use devfile_protocol::identity::*;
use devfile_protocol::text;
use tempfile::TempDir;
use zerocopy::FromBytes;

use super::check::records;
use super::*;

const TTY: &str = "pci/1-1/1-1:1.0/ttyUSB0/tty/ttyUSB0";
const HIDRAW: &str = "pci/1-1/1-1:1.1/hid/hidraw/hidraw0";

struct Sysfs(TempDir);

impl Sysfs {
    /// `files` is a list of NAME=TEXT.
    fn add(&self, path: &str, subsystem: &str, files: &str) {
        let directory = self.0.path().join(path);
        fs::create_dir_all(&directory).unwrap();
        symlink(format!("/bus/{subsystem}"), directory.join("subsystem")).unwrap();
        for (name, value) in files.split(' ').filter_map(|file| file.split_once('=')) {
            fs::write(directory.join(name), format!("{value}\n")).unwrap();
        }
    }

    /// A USB device with a serial port and a HID interface, behind a PCI controller.
    fn new() -> Self {
        let sysfs = Self(TempDir::new().unwrap());
        let pci = "vendor=0x1b36 device=0x000d subsystem_vendor=0x1af4 subsystem_device=0x1100 \
                   class=0x0c0330 revision=0x01";
        sysfs.add("pci", "pci", pci);
        let device = "idVendor=0403 idProduct=6001 bcdDevice=0400 version=2.00 speed=1.5 \
                      bDeviceClass=ef bDeviceSubClass=02 bDeviceProtocol=01 bNumInterfaces=2 \
                      bConfigurationValue=1 serial=A1";
        sysfs.add("pci/1-1", "usb", device);
        for number in 0..2 {
            let interface = format!(
                "bInterfaceNumber=0{number} bNumEndpoints=02 bInterfaceClass=ff \
                 bInterfaceSubClass=00 bInterfaceProtocol=00"
            );
            sysfs.add(&format!("pci/1-1/1-1:1.{number}"), "usb", &interface);
        }
        sysfs.add(TTY, "tty", "name=port");
        sysfs.add(HIDRAW, "hidraw", "");
        sysfs
    }

    fn write(&self, path: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(path), bytes).unwrap();
    }

    fn device(&self, path: &str) -> Device {
        Device::at(self.0.path().join(path)).unwrap()
    }

    fn describe(&self, path: &str, attributes: &[&str]) -> Vec<u8> {
        let attributes: Vec<_> = attributes.iter().map(ToString::to_string).collect();
        let identity = describe_device(&self.device(path), &attributes, &[]);
        assert!(check(&identity));
        identity
    }
}

fn kinds(identity: &[u8]) -> Vec<u32> {
    let records = records(identity).unwrap();
    records.iter().map(|record| record.0).collect()
}

fn body<T: FromBytes>(identity: &[u8], index: usize) -> T {
    T::read_from_bytes(records(identity).unwrap()[index].1).unwrap()
}

fn made_of(records: &[(u32, &[u8])]) -> Vec<u8> {
    let mut identity = Vec::new();
    for (kind, body) in records {
        append(&mut identity, *kind, body).unwrap();
    }
    identity
}

#[test]
fn a_usb_node_has_its_device_its_interface_and_the_attributes_that_exist() {
    let identity = Sysfs::new().describe(TTY, &["absent", "name"]);
    let expected = [USB_DEVICE, USB_INTERFACE, ATTRIBUTE, ATTRIBUTE, USB_SIBLING];
    assert_eq!(kinds(&identity), expected);
    assert!(records(&identity).unwrap()[2].1.starts_with(b"@place\0"));
    let device: UsbDevice = body(&identity, 0);
    assert_eq!((device.vendor_id, device.product_id), (0x0403, 0x6001));
    assert_eq!((device.usb_version, device.speed), (0x0200, 1500));
    assert_eq!(text(&device.serial), Some("A1"));
    assert_eq!(text(&device.product), Some(""));
    assert_eq!(&records(&identity).unwrap()[3].1[PATH_SIZE..], b"port\n");
}

#[test]
fn two_interfaces_share_only_their_device() {
    let sysfs = Sysfs::new();
    let [tty, hidraw] = [TTY, HIDRAW].map(|node| sysfs.describe(node, &[]));
    assert_eq!(body::<UsbDevice>(&tty, 0), body(&hidraw, 0));
    let key = |identity| body::<UsbInterface>(identity, 1).parent.key;
    assert_ne!(key(&tty), key(&hidraw));
}

#[test]
fn a_pci_node_has_its_ids() {
    let sysfs = Sysfs::new();
    sysfs.add("pci/drm/card0", "drm", "");
    let pci: Pci = body(&sysfs.describe("pci/drm/card0", &[]), 0);
    assert_eq!((pci.vendor_id, pci.class_code), (0x1b36, 0x0c_0330));
    assert_eq!(usb_ids_of(&sysfs.device("pci/drm/card0")), None);
}

#[test]
fn usb_ids_are_the_devices_and_never_a_bluetooth_adapters() {
    let sysfs = Sysfs::new();
    let ids = UsbIds {
        vendor: 0x0403,
        product: 0x6001,
        serial: Some("A1".into()),
    };
    assert_eq!(usb_ids_of(&sysfs.device(TTY)), Some(ids));
    sysfs.add("pci/1-1/1-1:1.0/hci0", "bluetooth", "");
    sysfs.add("pci/1-1/1-1:1.0/hci0/event0", "input", "");
    let pad = sysfs.device("pci/1-1/1-1:1.0/hci0/event0");
    assert_eq!(usb_ids_of(&pad), None);
}

#[test]
fn interface_classes_are_listed_once_up_to_a_broken_descriptor() {
    let sysfs = Sysfs::new();
    let interface = |class| [9, 4, 0, 0, 0, class, 1, 2, 0];
    let descriptors = [
        interface(3),
        interface(3),
        interface(8),
        [0; 9],
        interface(9),
    ];
    sysfs.write("pci/1-1/descriptors", descriptors.as_flattened());
    let device: UsbDevice = body(&sysfs.describe(TTY, &[]), 0);
    assert_eq!(device.nr_classes, 2);
    assert_eq!([device.classes[0].base, device.classes[1].base], [3, 8]);
}

/// A device descriptor that announces `configurations`, followed by `rest`.
fn descriptors(configurations: u8, rest: &[&[u8]]) -> Vec<u8> {
    [&[18, 1][..], &[0; 15], &[configurations], &rest.concat()].concat()
}

const CONFIGURATION: &[u8] = &[9, 2, 9, 0, 0, 1, 0, 0x80, 50];

#[test]
fn descriptors_come_whole_or_not_at_all() {
    let sysfs = Sysfs::new();
    let sent = |count| {
        let file = descriptors(1, &[CONFIGURATION, &[255; 255].repeat(count)]);
        sysfs.write("pci/1-1/descriptors", &file);
        let identity = sysfs.describe(TTY, &[]);
        let records = records(&identity).unwrap();
        let found = records.iter().find(|it| it.0 == USB_DESCRIPTORS);
        found.map(|it| it.1 == file)
    };
    assert_eq!([40, 60, 100].map(sent), [Some(true), None, None]);
}

#[test]
fn malformed_descriptors_fail_the_check() {
    let passes = |body: &[u8]| check(&made_of(&[(USB_DESCRIPTORS, body)]));
    assert!(passes(&descriptors(2, &[CONFIGURATION; 2])));
    for (fault, body) in [
        ("no device", CONFIGURATION.to_vec()),
        ("too few", descriptors(2, &[CONFIGURATION])),
        ("too many", descriptors(9, &[CONFIGURATION; 9])),
        ("stray", descriptors(1, &[&[2, 36], CONFIGURATION])),
        ("endless", descriptors(1, &[CONFIGURATION, &[0, 36]])),
        ("overlong", descriptors(1, &[CONFIGURATION, &[3, 36]])),
        ("short interface", descriptors(1, &[CONFIGURATION, &[2, 4]])),
    ] {
        assert!(!passes(&body), "{fault}");
    }
}

#[test]
fn a_setting_is_a_named_file_that_exists() {
    let named = ["absent", "name", "subsystem"].map(String::from);
    let identity = describe_device(&Sysfs::new().device(TTY), &[], &named);
    assert_eq!(kinds(&identity)[3..], [SETTING, USB_SIBLING]);
    assert_eq!(text(&body::<Setting>(&identity, 3).path), Some("name"));
    assert!(has_only_settings(&identity, &named));
    assert!(!has_only_settings(&identity, &named[..1]));
}

#[test]
fn what_is_too_long_is_cut_or_left_out() {
    let sysfs = Sysfs::new();
    sysfs.write("pci/1-1/product", "é".repeat(200).as_bytes());
    sysfs.write(&format!("{TTY}/large"), &[1; 5000]);
    let identity = sysfs.describe(TTY, &["large"; 5]);
    assert_eq!(
        kinds(&identity)[3..],
        [ATTRIBUTE, ATTRIBUTE, ATTRIBUTE, USB_SIBLING]
    );
    let device: UsbDevice = body(&identity, 0);
    assert_eq!(text(&device.product), Some("é".repeat(127).as_str()));
}

#[test]
fn a_node_without_hardware_has_an_empty_identity() {
    assert!(describe("/sys/dev/char/1:3".as_ref(), &[], &[]).is_empty());
    assert_eq!(usb_ids("/sys/dev/char/1:3".as_ref()), None);
}

#[test]
fn later_kinds_and_fields_pass_the_check() {
    assert!(check(&made_of(&[(99, b"new"), (PLATFORM, &[0; 100])])));
}

#[test]
fn malformed_identities_fail_the_check() {
    let driver = |name| Parent {
        key: 1,
        driver: devfile_protocol::field(name).unwrap(),
    };
    let endless = UsbDevice {
        serial: [b'x'; STRING_SIZE],
        ..UsbDevice::default()
    };
    let crowded = UsbDevice {
        nr_classes: 33,
        ..UsbDevice::default()
    };
    let platform = made_of(&[(PLATFORM, driver("vivid").as_bytes())]);
    assert!(check(&platform));
    for (fault, identity) in [
        ("cut short", platform[..platform.len() - 1].to_vec()),
        ("two parents", platform.repeat(2)),
        ("too large", vec![0; MAX_IDENTITY_SIZE + 8]),
        ("short body", made_of(&[(PCI, &[0; 8])])),
        ("no device", made_of(&[(USB_INTERFACE, &[0; 400])])),
        ("path", made_of(&[(PLATFORM, driver("../x").as_bytes())])),
        ("line", made_of(&[(PLATFORM, driver("x\nA=B").as_bytes())])),
        ("no NUL", made_of(&[(USB_DEVICE, endless.as_bytes())])),
        ("classes", made_of(&[(USB_DEVICE, crowded.as_bytes())])),
        ("long value", made_of(&[(ATTRIBUTE, &[0; 5000])])),
    ] {
        assert!(!check(&identity), "{fault}");
    }
}
