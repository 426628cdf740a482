// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Ties each path to the device that was first seen there, since the kernel hands a name such as
//! `ttyUSB0` or `pts/3` to whatever comes next.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::trail::{self, Stamp};
use super::watch::Interests;
use crate::identity;
use crate::node::{Error, Node};

/// The lines of a `uevent` file by which a device says what it is. Devices that have them get a
/// new place in sysfs each time that they come.
const LABELS: &[&str] = &["NAME=", "UNIQ=", "HID_ID=", "HID_NAME=", "HID_UNIQ="];

/// What a device keeps when it is replugged, and another does not have.
#[derive(Clone, Debug, PartialEq)]
enum Fingerprint {
    Usb {
        ids: (u16, u16),
        unit: Unit,
        /// Tells apart the devices behind one receiver.
        label: Vec<String>,
    },
    Labelled(Vec<String>),
    Sysfs(PathBuf),
    /// Nothing is known of the device, as of a pty: no later node is the same.
    Inode(Stamp),
}

/// Which of several USB devices of one make.
#[derive(Clone, Debug, PartialEq)]
enum Unit {
    Serial(String),
    Port(PathBuf),
}

impl Fingerprint {
    fn of(node: &Node) -> io::Result<Self> {
        let Some(sysfs) = node.sysfs() else {
            return Ok(Self::Inode(Stamp::of(&node.metadata()?)));
        };
        let uevent = fs::read_to_string(sysfs.join("device/uevent")).unwrap_or_default();
        let mut label: Vec<_> = uevent
            .lines()
            .filter(|line| LABELS.iter().any(|key| line.starts_with(key)))
            .map(str::to_owned)
            .collect();
        let usb = identity::usb_ids(sysfs);
        if let Some(medium) = node.medium() {
            label = medium.label();
            if usb.is_none() && !medium.has_serial() {
                label.insert(0, format!("medium {}", medium.sequence));
            }
        }
        Ok(match usb {
            Some(usb) => {
                let port = sysfs.ancestors().find(|dir| dir.join("idVendor").exists());
                let port = Unit::Port(port.unwrap_or(sysfs).into());
                Self::Usb {
                    ids: (usb.vendor, usb.product),
                    unit: usb.serial.map_or(port, Unit::Serial),
                    label,
                }
            }
            None if label.is_empty() => Self::Sysfs(sysfs.into()),
            None => Self::Labelled(label),
        })
    }

    fn describe(&self) -> String {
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

#[derive(Clone, Debug, PartialEq)]
struct Claim {
    device: Fingerprint,
    /// The symbolic links that led to it.
    links: Vec<Stamp>,
}

impl Claim {
    fn admits(&self, other: &Self) -> bool {
        let is_usb = |claim: &Self| matches!(claim.device, Fingerprint::Usb { .. });
        // Whoever makes a link anew says that this is the device; a stale link says nothing.
        let vouched_for = other.links.iter().any(|link| !self.links.contains(link));
        self.device == other.device || (vouched_for && !is_usb(self))
    }

    fn objection_to(&self, other: &Self) -> String {
        match (&self.device, &other.device) {
            (Fingerprint::Inode(_), Fingerprint::Inode(_)) => {
                "it may be another device than the one seen first".into()
            }
            (first, now) => format!("it was {}, and is now {}", first.describe(), now.describe()),
        }
    }
}

/// By the path's place among the selectors.
#[derive(Default)]
pub struct Claims {
    claims: BTreeMap<usize, Claim>,
    /// The node that each claim was last granted to.
    holders: BTreeMap<usize, Arc<Node>>,
}

impl Claims {
    /// Returns the node at `path`, unless it is a stranger.
    pub fn find(
        &mut self,
        index: usize,
        path: &Path,
        interests: &mut Interests,
    ) -> Result<Arc<Node>, Error> {
        let links = trail::follow(path, interests);
        let node = Arc::new(Node::find(path)?);
        let failed = |error| Error::Other(path.into(), error);
        let device = Fingerprint::of(&node).map_err(failed)?;
        // If a link or the device has changed meanwhile, these may not belong together. That
        // change brings another look.
        if links != trail::follow(path, interests) || !node.is_present() {
            return Err(Error::Missing(path.into()));
        }
        let mut seen = Claim { device, links };
        let holder = self.holders.get(&index).filter(|it| it.is_same(&node));
        let holds = holder.is_some();
        // The inventory keeps the first look's descriptor, so a later one would be a second.
        let unchanged = holder.filter(|it| it.description == node.description);
        let kept = unchanged.unwrap_or(&node).clone();
        // While a node is there, its device may move in sysfs, as an rfcomm port does when open.
        if let Some(claim) = self.claims.get(&index)
            && holds
            && node.sysfs().is_some()
        {
            seen.device = claim.device.clone();
        }
        match self.claims.get(&index) {
            Some(claim) if !holds && !claim.admits(&seen) => {
                return Err(Error::Stranger(path.into(), claim.objection_to(&seen)));
            }
            _ => self.claims.insert(index, seen),
        };
        self.holders.insert(index, kept.clone());
        Ok(kept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usb(serial: &str) -> Fingerprint {
        Fingerprint::Usb {
            ids: (0x0403, 0x6001),
            unit: Unit::Serial(serial.into()),
            label: Vec::new(),
        }
    }

    fn at_new_link(device: Fingerprint, directory: &Path, name: &str) -> Claim {
        let link = directory.join(name);
        std::os::unix::fs::symlink("target", &link).unwrap();
        let links = vec![Stamp::of(&link.symlink_metadata().unwrap())];
        Claim { device, links }
    }

    #[test]
    fn a_second_look_at_a_node_keeps_no_second_descriptor() {
        let mut claims = Claims::default();
        let mut find = || claims.find(0, Path::new("/dev/zero"), &mut Interests::default());
        assert!(Arc::ptr_eq(&find().unwrap(), &find().unwrap()));
    }

    #[test]
    fn a_new_link_does_not_vouch_for_another_usb_device() {
        let directory = tempfile::tempdir().unwrap();
        let first = at_new_link(usb("A"), directory.path(), "1");
        assert!(first.admits(&at_new_link(usb("A"), directory.path(), "2")));
        assert!(!first.admits(&at_new_link(usb("B"), directory.path(), "3")));
    }
}
