// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Makes each `--device` path keep meaning the device that was first seen there. The kernel gives a
//! name such as `ttyUSB0` or `pts/3` to whichever device comes next, and a guest must not get that
//! other device.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use devfile_node::{Error, Node, Origin};

use super::directory_watcher::WatchSet;
use super::fingerprint::{Fingerprint, usb_port};
use super::path_resolve::InodeStamp;
use super::record::{Record, Records};
use super::{path_resolve, sysfs};

/// What a path led to at one moment.
#[derive(Clone, Debug, PartialEq)]
struct Observation {
    device: Fingerprint,
    /// The symbolic links that were followed to reach the device.
    links: Vec<InodeStamp>,
}

impl Observation {
    fn accepts(&self, other: &Self) -> bool {
        let is_usb = |it: &Self| matches!(it.device, Fingerprint::Usb { .. });
        // If udev or the user has created one of the path's symbolic links after the first
        // observation, the path is meant to lead to the new device. A link that existed before the
        // replug does not identify the new device.
        let has_new_link = other.links.iter().any(|link| !self.links.contains(link));
        self.device == other.device || (has_new_link && !is_usb(self))
    }

    fn describe_mismatch(&self, other: &Self) -> String {
        match (&self.device, &other.device) {
            (Fingerprint::Inode(_), Fingerprint::Inode(_)) => {
                "it may be another device than the one seen first".into()
            }
            (first, now) => format!("it was {}, and is now {}", first.describe(), now.describe()),
        }
    }
}

/// The device that one path stands for.
struct TrackedDevice {
    expected: Observation,
    /// The device's most recent node.
    last_node: Arc<Node>,
    /// The USB port of that node.
    port: Option<PathBuf>,
    /// The ports of other devices that were present at the same time with the same fingerprint.
    /// Many cheap serial adapters share one serial number.
    twins: BTreeSet<Option<PathBuf>>,
    /// The device was found by its record, under another name than the path's.
    is_renamed: bool,
}

impl TrackedDevice {
    fn new(expected: Observation, last_node: Arc<Node>) -> Self {
        Self {
            expected,
            port: usb_port(&last_node),
            last_node,
            twins: BTreeSet::new(),
            is_renamed: false,
        }
    }

    /// Once a fingerprint is known not to be unique, the USB port must match too.
    fn accepts_port_of(&self, node: &Node) -> bool {
        self.twins.is_empty() || usb_port(node) == self.port
    }

    /// Whether the device may be looked for under other names. Storage may not: it is forwarded
    /// only by its own path.
    fn can_follow(&self) -> bool {
        self.expected.device.is_distinctive() && !sysfs::needs_own_path(&self.last_node.description)
    }

    /// The nodes that have the expected fingerprint now.
    fn matching_nodes(&self) -> Vec<Node> {
        let mut nodes = sysfs::nodes_of_subsystem(&self.last_node.description.subsystem);
        let fits = |node: &Node| Fingerprint::of(node).is_ok_and(|it| it == self.expected.device);
        nodes.retain(|node| fits(node) && node.is_present());
        nodes
    }

    fn note_twins(&mut self) {
        let others = self.matching_nodes();
        // If the device's node has gone, a matching node may be the device itself after a replug.
        if self.last_node.is_present() {
            let twins = others.iter().filter(|it| !it.is_alias(&self.last_node));
            self.twins.extend(twins.map(usb_port));
        }
    }

    /// Finds the device under whatever name it has now. A replugged device often gets a new name,
    /// because the kernel cannot reuse the old one while a file of the old node is open.
    fn follow(&mut self, path: &Path) -> Option<Arc<Node>> {
        if !self.last_node.is_present() {
            let mut nodes = self.matching_nodes();
            nodes.retain(|it| self.accepts_port_of(it) && !self.twins.contains(&usb_port(it)));
            if nodes.len() > 1 {
                nodes.retain(|node| usb_port(node) == self.port);
            }
            let [node] = <[Node; 1]>::try_from(nodes).ok()?;
            self.port = usb_port(&node);
            self.last_node = node.chosen_by(Origin::Path, path);
        }
        Some(self.last_node.clone())
    }
}

pub struct PathTracker {
    /// By the index of the path among the selectors.
    devices: BTreeMap<usize, TrackedDevice>,
    records: Records,
}

impl PathTracker {
    pub fn new(records: Records) -> Self {
        Self {
            devices: BTreeMap::new(),
            records,
        }
    }

    /// Returns the node of the device that `path` stands for. That is the node at `path`, unless
    /// the device has moved to another name. Fails if only another device is there.
    pub fn find(
        &mut self,
        index: usize,
        path: &Path,
        watch_set: &mut WatchSet,
    ) -> Result<Arc<Node>, Error> {
        let node = match (self.devices.get(&index), self.records.get(path)) {
            (None, Some(record)) => self.find_recorded(index, path, &record, watch_set),
            (Some(tracked), Some(record)) if tracked.is_renamed => {
                self.find_recorded(index, path, &record, watch_set)
            }
            _ => self.find_or_follow(index, path, watch_set),
        }?;
        self.records.note(path, &node);
        Ok(node)
    }

    fn find_recorded(
        &mut self,
        index: usize,
        path: &Path,
        record: &Record,
        watch_set: &mut WatchSet,
    ) -> Result<Arc<Node>, Error> {
        watch_set.all_of_dev();
        let links = path_resolve::follow(path, watch_set);
        let named = devfile_class::find(path);
        let Some(node) = record.find(named.as_ref().ok()) else {
            let not_as_recorded = Error::NotAsRecorded(path.into(), record.to_string());
            return Err(named.err().unwrap_or(not_as_recorded));
        };
        if named.is_ok_and(|named| named.is_alias(&node)) {
            self.devices.remove(&index);
            return self.find_or_follow(index, path, watch_set);
        }
        if let Some(tracked) = self.devices.get(&index)
            && tracked.last_node.is_same(&node)
        {
            return Ok(tracked.last_node.clone());
        }
        let device = Fingerprint::of(&node).map_err(|error| Error::Other(path.into(), error))?;
        let name = &node.description.name;
        log::info!("{}: its device is now {name}", path.display());
        let last_node = node.chosen_by(Origin::Path, path);
        let tracked = TrackedDevice {
            is_renamed: true,
            ..TrackedDevice::new(Observation { device, links }, last_node.clone())
        };
        self.devices.insert(index, tracked);
        Ok(last_node)
    }

    fn find_or_follow(
        &mut self,
        index: usize,
        path: &Path,
        watch_set: &mut WatchSet,
    ) -> Result<Arc<Node>, Error> {
        let mut found = self.find_in_place(index, path, watch_set);
        let Some(tracked) = self.devices.get_mut(&index).filter(|it| it.can_follow()) else {
            return found;
        };
        watch_set.all_of_dev();
        // Follow the device only while the path's links are unchanged. A link that has been removed
        // or changed, as udev does to its links, no longer stands for the device.
        if matches!(found, Err(Error::Missing(_) | Error::OtherDevice(..)))
            && path_resolve::follow(path, watch_set) == tracked.expected.links
            && let Some(node) = tracked.follow(path)
        {
            found = Ok(node);
        }
        tracked.note_twins();
        found
    }

    fn find_in_place(
        &mut self,
        index: usize,
        path: &Path,
        watch_set: &mut WatchSet,
    ) -> Result<Arc<Node>, Error> {
        let links = path_resolve::follow(path, watch_set);
        let node = Arc::new(devfile_class::find(path)?);
        let failed = |error| Error::Other(path.into(), error);
        let device = Fingerprint::of(&node).map_err(failed)?;
        let port = usb_port(&node);
        // If a link or the device changed during these steps, their results may not belong
        // together. The change triggers another scan.
        if links != path_resolve::follow(path, watch_set) || !node.is_present() {
            return Err(Error::Missing(path.into()));
        }
        let seen = Observation { device, links };
        let tracked = match self.devices.entry(index) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(TrackedDevice::new(seen, node.clone()));
                return Ok(node);
            }
        };
        let other_device = |why| Err(Error::OtherDevice(path.into(), why));
        if tracked.last_node.is_same(&node) {
            // Keep the fingerprint: a device can move in sysfs while its node stays, as an rfcomm
            // port does when it is opened.
            match node.sysfs() {
                Some(_) => tracked.expected.links = seen.links,
                None => tracked.expected = seen,
            }
            // Keep the old `Node` if possible. The inventory holds that one, so keeping the new one
            // too would cost a second descriptor.
            if tracked.last_node.description != node.description {
                tracked.last_node = node;
            }
        } else if !tracked.expected.accepts(&seen) {
            return other_device(tracked.expected.describe_mismatch(&seen));
        } else if tracked.expected.device == seen.device
            && tracked.can_follow()
            && !node.is_alias(&tracked.last_node)
            && (!tracked.accepts_port_of(&node)
                || (tracked.last_node.is_present() && tracked.expected == seen))
        {
            return other_device("it may be another device with the same serial number".into());
        } else {
            if tracked.expected.device != seen.device {
                tracked.twins.clear();
            }
            (tracked.expected, tracked.last_node, tracked.port) = (seen, node, port);
        }
        Ok(tracked.last_node.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::super::fingerprint::Unit;
    use super::*;

    fn usb(serial: &str) -> Fingerprint {
        Fingerprint::Usb {
            ids: (0x0403, 0x6001),
            unit: Unit::Serial(serial.into()),
            label: Vec::new(),
        }
    }

    fn at_new_link(device: Fingerprint, directory: &Path, name: &str) -> Observation {
        let link = directory.join(name);
        std::os::unix::fs::symlink("target", &link).unwrap();
        let links = vec![InodeStamp::of(&link.symlink_metadata().unwrap())];
        Observation { device, links }
    }

    #[test]
    fn a_second_look_at_a_node_keeps_no_second_descriptor() {
        let mut tracker = PathTracker::new(Records::default());
        let mut find = || tracker.find(0, Path::new("/dev/zero"), &mut WatchSet::default());
        assert!(Arc::ptr_eq(&find().unwrap(), &find().unwrap()));
    }

    #[test]
    fn a_new_link_does_not_vouch_for_another_usb_device() {
        let directory = tempfile::tempdir().unwrap();
        let first = at_new_link(usb("A"), directory.path(), "1");
        assert!(first.accepts(&at_new_link(usb("A"), directory.path(), "2")));
        assert!(!first.accepts(&at_new_link(usb("B"), directory.path(), "3")));
    }
}
