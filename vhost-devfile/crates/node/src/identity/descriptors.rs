// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads a USB device's descriptors, in the form that sysfs gives them: the device's, and then each
//! configuration's.

use devfile_protocol::identity::{MAX_USB_CLASSES, MAX_USB_CONFIGURATIONS, UsbClass};

const DEVICE: u8 = 1;
const CONFIGURATION: u8 = 2;
const INTERFACE: u8 = 4;
const ENDPOINT: u8 = 5;

/// Each descriptor, up to the first whose length is impossible. All have at least two bytes.
fn each(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = bytes.first().filter(|len| **len >= 2)?;
        let (descriptor, rest) = bytes.split_at_checked(usize::from(*len))?;
        bytes = rest;
        Some(descriptor)
    })
}

/// Whether `bytes` are a device descriptor, and then exactly its number of configurations, each
/// made of whole descriptors. Programs rely on their kernel to have checked that much.
pub(super) fn are_valid(bytes: &[u8]) -> bool {
    let all = Vec::from_iter(each(bytes));
    let [[18, DEVICE, .., announced], rest @ ..] = &all[..] else {
        return false;
    };
    let is_whole = |descriptor: &&[u8]| match descriptor[1] {
        CONFIGURATION | INTERFACE => descriptor.len() >= 9,
        ENDPOINT => descriptor.len() >= 7,
        _ => true,
    };
    let is_configuration = |descriptor: &&[u8]| descriptor[1] == CONFIGURATION;
    let configurations = rest.iter().copied().filter(is_configuration).count();
    all.iter().map(|it| it.len()).sum::<usize>() == bytes.len()
        && rest.iter().all(is_whole)
        && rest.first().is_none_or(is_configuration)
        && configurations == usize::from(*announced)
        && configurations <= MAX_USB_CONFIGURATIONS
}

/// The distinct classes of the interfaces, in their order.
pub(super) fn interface_classes(bytes: &[u8]) -> Vec<UsbClass> {
    let mut classes = Vec::new();
    for descriptor in each(bytes) {
        if let [_, INTERFACE, _, _, _, base, subclass, protocol, ..] = *descriptor {
            let class = UsbClass {
                base,
                subclass,
                protocol,
            };
            if !classes.contains(&class) && classes.len() < MAX_USB_CLASSES {
                classes.push(class);
            }
        }
    }
    classes
}
