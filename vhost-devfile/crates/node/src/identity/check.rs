// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Validates an identity that comes from a driver VM. The guest checks the same rules again, in its
//! `identity.c`.

use devfile_protocol::identity::{
    ATTRIBUTE, Attribute, MAX_USB_CLASSES, MAX_VALUE_SIZE, PCI, PLATFORM, Parent, Pci, Record,
    SETTING, Setting, USB_DESCRIPTORS, USB_DETAILS, USB_DEVICE, USB_INTERFACE, USB_SIBLING,
    UsbDetails, UsbDevice, UsbInterface,
};
use devfile_protocol::{MAX_IDENTITY_SIZE, padded, text};
use devfile_table::is_setting_path;
use zerocopy::FromBytes;

use super::descriptors;
use crate::is_valid_name;

/// Splits `identity` into the kind and body of each record. `None` unless they fill it exactly.
pub(super) fn records(mut identity: &[u8]) -> Option<Vec<(u32, &[u8])>> {
    let mut records = Vec::new();
    while !identity.is_empty() {
        let (record, rest) = Record::read_from_prefix(identity).ok()?;
        let body = rest.get(..record.len as usize)?;
        records.push((record.kind, body));
        identity = rest.get(padded(body.len())..)?;
    }
    Some(records)
}

/// A driver's name must be a safe file name, because the guest makes a directory of that name.
pub(super) fn is_driver_name(name: &str) -> bool {
    name.is_empty() || is_valid_name(name)
}

fn parent_is_valid(parent: &Parent) -> bool {
    text(&parent.driver).is_some_and(is_driver_name)
}

/// Whether `body` starts with a `T` that satisfies `rule`. `rule` also gets the bytes after the
/// `T`.
fn starts_with_valid<T: FromBytes>(body: &[u8], rule: impl Fn(T, &[u8]) -> bool) -> bool {
    T::read_from_prefix(body).is_ok_and(|(fields, rest)| rule(fields, rest))
}

fn record_is_valid(kind: u32, body: &[u8]) -> bool {
    match kind {
        USB_DEVICE => starts_with_valid(body, |device: UsbDevice, _| {
            let strings = [device.manufacturer, device.product, device.serial];
            parent_is_valid(&device.parent)
                && usize::from(device.nr_classes) <= MAX_USB_CLASSES
                && strings.iter().all(|string| string.contains(&0))
        }),
        USB_INTERFACE | USB_SIBLING => starts_with_valid(body, |interface: UsbInterface, _| {
            parent_is_valid(&interface.parent) && interface.name.contains(&0)
        }),
        USB_DETAILS => starts_with_valid(body, |details: UsbDetails, _| {
            details.configuration.contains(&0)
        }),
        USB_DESCRIPTORS => descriptors::are_valid(body),
        PCI => starts_with_valid(body, |pci: Pci, _| parent_is_valid(&pci.parent)),
        PLATFORM => starts_with_valid(body, |parent: Parent, _| parent_is_valid(&parent)),
        ATTRIBUTE => starts_with_valid(body, |attribute: Attribute, value| {
            attribute.path.contains(&0) && value.len() <= MAX_VALUE_SIZE
        }),
        SETTING => starts_with_valid(body, |setting: Setting, _| {
            text(&setting.path).is_some_and(is_setting_path)
        }),
        _ => true,
    }
}

/// Whether a guest may be given `identity`, which comes from a driver VM.
pub fn check(identity: &[u8]) -> bool {
    if identity.len() > MAX_IDENTITY_SIZE {
        return false;
    }
    let Some(records) = records(identity) else {
        return false;
    };
    let kinds = records.iter().map(|&(kind, _)| kind);
    let parents: Vec<_> = kinds
        .filter(|kind| (USB_DEVICE..=PLATFORM).contains(kind))
        .collect();
    matches!(
        parents[..],
        [] | [USB_DEVICE | PCI | PLATFORM] | [USB_DEVICE, USB_INTERFACE]
    ) && records
        .iter()
        .all(|&(kind, body)| record_is_valid(kind, body))
}

/// Whether `identity` has no setting but those in `allowed`. A setting's name becomes that of a file
/// in the guest, so a driver VM must not choose it.
pub fn has_only_settings(identity: &[u8], allowed: &[String]) -> bool {
    let is_allowed =
        |setting: Setting, _: &[u8]| (allowed.iter()).any(|path| text(&setting.path) == Some(path));
    records(identity).is_some_and(|records| {
        let mut settings = records.iter().filter(|(kind, _)| *kind == SETTING);
        settings.all(|(_, body)| starts_with_valid(body, is_allowed))
    })
}
