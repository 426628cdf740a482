// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Distinguishes a device that has been plugged in again from a different device.

use std::path::{Path, PathBuf};
use std::{fs, io};

use devfile_node::{Node, identity, last_component};

use super::path_resolve::InodeStamp;
use super::sysfs::{ancestor_with, attribute};

/// The lines of a `uevent` file that identify a device. A device that has them gets a new sysfs
/// path each time that it is plugged in, so its path cannot identify it.
const LABELS: &[&str] = &["NAME=", "UNIQ=", "HID_ID=", "HID_NAME=", "HID_UNIQ="];

/// The properties that a device keeps across a replug, and that other devices do not share.
#[derive(Clone, Debug, PartialEq)]
pub enum Fingerprint {
    Usb {
        ids: (u16, u16),
        unit: Unit,
        /// Distinguishes the nodes of one USB device, and the devices behind one receiver.
        label: Vec<String>,
    },
    Labelled(Vec<String>),
    Sysfs(PathBuf),
    /// For a node that sysfs does not know, such as a pty. No later node has the same fingerprint.
    Inode(InodeStamp),
}

/// Distinguishes USB devices that have the same vendor and product ids.
#[derive(Clone, Debug, PartialEq)]
pub enum Unit {
    Serial(String),
    Port(PathBuf),
}

/// The sysfs directory of the node's USB device, which is named after the device's port.
pub fn usb_port(node: &Node) -> Option<PathBuf> {
    Some(ancestor_with(node.sysfs()?, "idVendor")?.into())
}

/// Replaces the first number in a kernel name with `*`. That number only counts devices in the
/// order of arrival, as in `ttyUSB0` and `pcmC1D0p`.
pub fn without_index(name: &str) -> String {
    let is_digit = |c: char| c.is_ascii_digit();
    let (kind, rest) = name.split_at(name.find(is_digit).unwrap_or(name.len()));
    format!("{kind}*{}", rest.trim_start_matches(is_digit))
}

/// Words that distinguish this node from the other nodes of the same device.
pub fn node_labels(sysfs: &Path, name: &str) -> Vec<String> {
    let value = |directory: &Path, file| Some(format!("{file}={}", attribute(directory, file)?));
    let values = [
        Some(without_index(name)),
        (sysfs.ancestors()).find_map(|it| value(it, "bInterfaceNumber")),
        value(&sysfs.join("device"), "port_number"),
        value(sysfs, "index"),
    ];
    values.into_iter().flatten().collect()
}

/// The slot of a card reader or dock, from the SCSI device's name: `HOST:BUS:TARGET:LUN`.
fn logical_unit(sysfs: &Path) -> Option<String> {
    let device = last_component(ancestor_with(sysfs, "scsi_level")?);
    Some(format!("lun={}", device.rsplit(':').next()?))
}

impl Fingerprint {
    pub fn of(node: &Node) -> io::Result<Self> {
        let Some(sysfs) = node.sysfs() else {
            return Ok(Self::Inode(InodeStamp::of(&node.metadata()?)));
        };
        let uevent = fs::read_to_string(sysfs.join("device/uevent")).unwrap_or_default();
        let mut label: Vec<_> = uevent
            .lines()
            .filter(|line| LABELS.iter().any(|key| line.starts_with(key)))
            .map(str::to_owned)
            .collect();
        let usb = identity::usb_ids(sysfs);
        if let Some(medium) = &node.medium {
            label = medium.label();
            if usb.is_none() && !medium.has_serial() {
                label.insert(0, format!("medium {}", medium.sequence));
            }
        }
        Ok(match usb {
            Some(usb) => {
                let port = Unit::Port(usb_port(node).unwrap_or(sysfs.into()));
                if node.medium.is_none() {
                    label.extend(node_labels(sysfs, &node.description.name));
                }
                label.extend(logical_unit(sysfs));
                Self::Usb {
                    ids: (usb.vendor, usb.product),
                    unit: usb.serial.map_or(port, Unit::Serial),
                    label,
                }
            }
            None if label.is_empty() => Self::Sysfs(sysfs.into()),
            None => {
                // An input device's `event`, `js` and `mouse` nodes have the same labels.
                if node.medium.is_none() {
                    label.push(without_index(&node.description.name));
                }
                Self::Labelled(label)
            }
        })
    }

    /// Whether the fingerprint is specific enough to recognise the device under another name.
    pub fn is_distinctive(&self) -> bool {
        let is_id = |line: &String| {
            let value = line.split_once("UNIQ=").map(|(_, value)| value);
            value.is_some_and(|value| !value.trim_matches('"').is_empty())
        };
        match self {
            Self::Usb { .. } => true,
            Self::Labelled(label) => label.iter().any(is_id),
            Self::Sysfs(_) | Self::Inode(_) => false,
        }
    }

    pub fn describe(&self) -> String {
        match self {
            Self::Usb { ids, unit, label } => {
                let unit = match unit {
                    Unit::Serial(serial) => format!(":{}", serial.escape_debug()),
                    Unit::Port(port) => format!(" at {}", port.display()),
                };
                let ids = format!("usb:{:04x}:{:04x}{unit}", ids.0, ids.1);
                [&[ids], &label[..]].concat().join(" ")
            }
            Self::Labelled(label) => label.join(" "),
            Self::Sysfs(path) => path.display().to_string(),
            Self::Inode(_) => "a node that sysfs does not know".into(),
        }
    }
}
