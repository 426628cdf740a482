// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Describes a node and its parents from sysfs, without opening it; see
//! `docs/internals/identity.md`.

mod check;
mod descriptors;
mod parents;
mod sysfs;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use check::{check, has_only_settings};
use devfile_protocol::identity::{
    ATTRIBUTE, Attribute, LINK_NAME, PLACE, Record, SETTING, SETTING_READABLE, SETTING_WRITABLE,
    Setting,
};
use devfile_protocol::{MAX_IDENTITY_SIZE, field, padded, text};
use parents::Hardware;
use sha2::{Digest, Sha256};
use sysfs::Device;
use zerocopy::{FromBytes, IntoBytes};

/// The optional records leave this much room, for those that are added to a finished identity.
const RESERVE: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UsbIds {
    pub vendor: u16,
    pub product: u16,
    pub serial: Option<String>,
}

/// Appends a record, unless that would make the identity too large.
fn append(identity: &mut Vec<u8>, kind: u32, body: &[u8]) -> Option<()> {
    let end = identity.len() + size_of::<Record>() + padded(body.len());
    let len = u32::try_from(body.len()).ok()?;
    (end <= MAX_IDENTITY_SIZE).then(|| {
        identity.extend(Record { kind, len }.as_bytes());
        identity.extend(body);
        identity.resize(end, 0);
    })
}

fn add_attribute(identity: &mut Vec<u8>, path: &str, value: &[u8]) -> Option<()> {
    let header = Attribute { path: field(path)? };
    append(identity, ATTRIBUTE, &[header.as_bytes(), value].concat())
}

/// Sets the node's name in the guest's `/dev/devfile`, in place of the kernel's name.
pub fn add_link_name(identity: &mut Vec<u8>, name: &str) {
    add_attribute(identity, LINK_NAME, name.as_bytes());
}

/// The value of the first attribute at `path`, as the guest would find it.
pub fn attribute<'a>(identity: &'a [u8], path: &str) -> Option<&'a [u8]> {
    let records = check::records(identity)?.into_iter();
    records
        .filter(|it| it.0 == ATTRIBUTE)
        .find_map(|(_, body)| {
            let (header, value) = Attribute::read_from_prefix(body).ok()?;
            (text(&header.path)? == path).then_some(value)
        })
}

/// Puts an attribute before all records, where it overrides any other with its path. `None` if
/// there is no room.
pub fn prepend_attribute(identity: &[u8], path: &str, value: &[u8]) -> Option<Vec<u8>> {
    let mut longer = Vec::new();
    add_attribute(&mut longer, path, value)?;
    longer.extend(identity);
    (longer.len() <= MAX_IDENTITY_SIZE).then_some(longer)
}

/// A 32-bit hash of `text`. Names in the guest are derived from it, so the algorithm must never
/// change.
pub fn digest(text: &str) -> u32 {
    let [a, b, c, d, ..] = <[u8; 32]>::from(Sha256::digest(text));
    u32::from_be_bytes([a, b, c, d])
}

/// Where a node's hardware is attached, as a string that stays the same across replugs and reboots.
pub fn place(sysfs: &Path) -> Option<String> {
    Some(Hardware::of(&Device::at(sysfs)?)?.place())
}

fn setting(node: &Device, path: &str) -> Option<Setting> {
    let mode = node.mode(path)?;
    let flag_if = |bits: u32, flag: u32| if mode & bits == 0 { 0 } else { flag };
    Some(Setting {
        path: field(path)?,
        // The guest lets everyone read a readable setting, and only root write a writable one.
        flags: flag_if(0o004, SETTING_READABLE) | flag_if(0o222, SETTING_WRITABLE),
        reserved: 0,
    })
}

fn describe_device(node: &Device, attributes: &[String], settings: &[String]) -> Vec<u8> {
    let (mut identity, hardware) = (Vec::new(), Hardware::of(node));
    for (kind, body) in hardware.iter().flat_map(Hardware::records) {
        append(&mut identity, kind, &body);
    }
    if let Some(place) = hardware.as_ref().map(Hardware::place) {
        add_attribute(&mut identity, PLACE, digest(&place).to_string().as_bytes());
    }
    for setting in settings.iter().filter_map(|path| setting(node, path)) {
        append(&mut identity, SETTING, setting.as_bytes());
    }
    for path in attributes {
        let Some(value) = node.attribute(path).or_else(|| node.whole().bytes(path)) else {
            continue;
        };
        if add_attribute(&mut identity, path, &value).is_none() {
            log::warn!("{node}: no room for the attribute {path}: name fewer or shorter ones");
        }
    }
    for (kind, body) in hardware.iter().flat_map(Hardware::optional_records) {
        if identity.len() + body.len() + RESERVE <= MAX_IDENTITY_SIZE {
            append(&mut identity, kind, &body);
        }
    }
    identity
}

/// Builds a node's identity from its parent devices, and those of `attributes` and `settings` that
/// it has. A node that sysfs does not know, such as a pty, has an empty identity.
pub fn describe(sysfs: &Path, attributes: &[String], settings: &[String]) -> Vec<u8> {
    let describe = |node| describe_device(&node, attributes, settings);
    Device::at(sysfs).map_or_else(Vec::new, describe)
}

fn usb_ids_of(node: &Device) -> Option<UsbIds> {
    let Hardware::Usb { device, .. } = Hardware::of(node)? else {
        return None;
    };
    Some(UsbIds {
        vendor: device.hex("idVendor")?,
        product: device.hex("idProduct")?,
        serial: device.text("serial"),
    })
}

/// The ids of the USB device that a node belongs to.
pub fn usb_ids(sysfs: &Path) -> Option<UsbIds> {
    usb_ids_of(&Device::at(sysfs)?)
}
