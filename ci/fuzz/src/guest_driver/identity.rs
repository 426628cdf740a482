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
