// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `identity` target: the relay and the guest driver's C must accept the same identities. An
//! input is one node's identity.

use devfile_protocol::identity::*;
use devfile_protocol::{MAX_IDENTITY_SIZE, field, padded};
use zerocopy::{FromZeros, IntoBytes};

use crate::Target;
use crate::guest_driver::ffi;

pub const TARGET: Target = Target { seeds, run };

fn record(kind: u32, body: &[u8]) -> Vec<u8> {
    let len = body.len().try_into().unwrap();
    let mut record = [Record { kind, len }.as_bytes(), body].concat();
    record.resize(padded(record.len()), 0);
    record
}

fn attribute(path: &str, value: &[u8]) -> Vec<u8> {
    let path = field(path).unwrap();
    record(ATTRIBUTE, &[Attribute { path }.as_bytes(), value].concat())
}

fn setting(path: &str) -> Vec<u8> {
    let setting = Setting {
        path: field(path).unwrap(),
        flags: SETTING_READABLE | SETTING_WRITABLE,
        reserved: 0,
    };
    record(SETTING, setting.as_bytes())
}

/// A device with two configurations.
const DESCRIPTORS: [&[u8]; 6] = [
    &[18, 1, 0, 2, 0, 0, 0, 8, 3, 4, 1, 0x60, 0, 4, 1, 2, 3, 2],
    &[9, 2, 28, 0, 1, 1, 0, 0x80, 50],
    &[9, 4, 0, 0, 1, 255, 255, 255, 0],
    &[3, 36, 0],
    &[7, 5, 0x81, 2, 64, 0, 0],
    &[9, 2, 9, 0, 0, 2, 0, 0x80, 50],
];

fn usb_extras(sibling: &UsbInterface) -> Vec<u8> {
    let details = UsbDetails {
        ports: [255; MAX_USB_DEPTH],
        configuration: field("two\nlines").unwrap(),
        ..UsbDetails::new_zeroed()
    };
    let records = [
        record(USB_DETAILS, details.as_bytes()),
        record(USB_DESCRIPTORS, &DESCRIPTORS.concat()),
        record(USB_SIBLING, sibling.as_bytes()),
    ];
    records.concat()
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let parent = Parent {
        key: 1,
        driver: field("ftdi_sio").unwrap(),
    };
    let device = UsbDevice {
        parent,
        nr_classes: 32,
        product: field("two\nlines").unwrap(),
        serial: field(&"s".repeat(STRING_SIZE - 1)).unwrap(),
        ..UsbDevice::new_zeroed()
    };
    let interface = UsbInterface {
        parent,
        ..UsbInterface::new_zeroed()
    };
    let attributes = [
        attribute("uevent", b"A=b\nNAME=\tc\n"),
        attribute("id", b"1d6b\n"),
    ]
    .concat();
    let usb = [
        record(USB_DEVICE, device.as_bytes()),
        record(USB_INTERFACE, interface.as_bytes()),
    ];
    let pci = Pci {
        parent,
        ..Pci::new_zeroed()
    };
    let hardware = [
        usb.concat(),
        record(PCI, pci.as_bytes()),
        record(PLATFORM, parent.as_bytes()),
        record(99, b"from a later release"),
    ];
    let mut seeds = Vec::from(hardware.map(|records| [records, attributes.clone()].concat()));
    seeds.push(attribute("id", &[b'1'; MAX_VALUE_SIZE]));
    seeds.push([usb.concat(), usb_extras(&interface)].concat());
    seeds.push(record(USB_DESCRIPTORS, &DESCRIPTORS.concat()));
    seeds.extend(["device/latency_timer", &"s".repeat(PATH_SIZE - 1)].map(setting));
    seeds
}

fn run(identity: &[u8]) -> bool {
    let accepted = devfile_node::identity::check(identity);
    // The guest's reply buffer holds no more than this.
    let fits = identity.len() <= MAX_IDENTITY_SIZE;
    let guest_accepts = fits && ffi::accepts_identity(identity);
    assert_eq!(accepted, guest_accepts, "the relay is on the left");
    accepted
}

#[test]
fn relay_and_guest_accept_the_same_identities_and_only_safe_ones() {
    TARGET.check(10_000);
}
