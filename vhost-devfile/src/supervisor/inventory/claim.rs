// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Ties each path to the device that was first seen there, since the kernel hands a name such as
//! `ttyUSB0` or `pts/3` to whatever comes next.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use devfile_node::{Error, Node, Origin};

use super::fingerprint::{Fingerprint, usb_port};
use super::path_resolve::Stamp;
use super::record::{Record, Records};
use super::watch::Interests;
use super::{path_resolve, sysfs};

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

/// A claim, and what has been seen of its device.
struct Tie {
    claim: Claim,
    /// The node that the claim was last granted to.
    holder: Arc<Node>,
    /// That node's USB port.
    port: Option<PathBuf>,
    /// The ports of other nodes with the same fingerprint that were there at the same time. Many
    /// cheap serial adapters have one serial number.
    twins: BTreeSet<Option<PathBuf>>,
    /// The holder was found by its record, under another name than the path's.
    is_displaced: bool,
}

impl Tie {
    fn new(claim: Claim, holder: Arc<Node>) -> Self {
        Self {
            claim,
            port: usb_port(&holder),
            holder,
            twins: BTreeSet::new(),
            is_displaced: false,
        }
    }

    /// Once a fingerprint is known not to be unique, the port must tell.
    fn admits_port_of(&self, node: &Node) -> bool {
        self.twins.is_empty() || usb_port(node) == self.port
    }

    /// Storage is forwarded only by its own path.
    fn can_follow(&self) -> bool {
        self.claim.device.is_distinctive()
            && !devfile_class::of(&self.holder.description)
                .properties()
                .needs_own_path
    }

    /// The nodes that have the claim's fingerprint now.
    fn lookalikes(&self) -> Vec<Node> {
        let mut nodes = sysfs::nodes_of_subsystem(&self.holder.description.subsystem);
        let fits = |node: &Node| Fingerprint::of(node).is_ok_and(|it| it == self.claim.device);
        nodes.retain(|node| fits(node) && node.is_present());
        nodes
    }

    fn note_twins(&mut self) {
        let others = self.lookalikes();
        // Otherwise one of them may be the device itself, come back.
        if self.holder.is_present() {
            let twins = others.iter().filter(|it| !it.is_alias(&self.holder));
            self.twins.extend(twins.map(usb_port));
        }
    }

    /// Finds the device under whatever name it has now. While a file of its old node is open, the
    /// kernel cannot give it that name again.
    fn follow(&mut self, path: &Path) -> Option<Arc<Node>> {
        if !self.holder.is_present() {
            let mut nodes = self.lookalikes();
            nodes.retain(|it| self.admits_port_of(it) && !self.twins.contains(&usb_port(it)));
            if nodes.len() > 1 {
                nodes.retain(|node| usb_port(node) == self.port);
            }
            let [node] = <[Node; 1]>::try_from(nodes).ok()?;
            self.port = usb_port(&node);
            self.holder = node.chosen_by(Origin::Path, path);
        }
        Some(self.holder.clone())
    }
}

pub struct Claims {
    /// By the path's place among the selectors.
    ties: BTreeMap<usize, Tie>,
    records: Records,
}

impl Claims {
    pub fn new(records: Records) -> Self {
        Self {
            ties: BTreeMap::new(),
            records,
        }
    }

    /// Returns the node at `path` unless it is a stranger, or else that of the device which was
    /// there.
    pub fn find(
        &mut self,
        index: usize,
        path: &Path,
        interests: &mut Interests,
    ) -> Result<Arc<Node>, Error> {
        let node = match (self.ties.get(&index), self.records.get(path)) {
            (None, Some(record)) => self.find_recorded(index, path, &record, interests),
            (Some(tie), Some(record)) if tie.is_displaced => {
                self.find_recorded(index, path, &record, interests)
            }
            _ => self.find_or_follow(index, path, interests),
        }?;
        self.records.note(path, &node);
        Ok(node)
    }

    fn find_recorded(
        &mut self,
        index: usize,
        path: &Path,
        record: &Record,
        interests: &mut Interests,
    ) -> Result<Arc<Node>, Error> {
        interests.all_of_dev();
        let links = path_resolve::follow(path, interests);
        let named = devfile_class::find(path);
        let Some(node) = record.find(named.as_ref().ok()) else {
            return Err(named
                .err()
                .unwrap_or(Error::NotAsRecorded(path.into(), record.to_string())));
        };
        if named.is_ok_and(|named| named.is_alias(&node)) {
            self.ties.remove(&index);
            return self.find_or_follow(index, path, interests);
        }
        if let Some(tie) = self.ties.get(&index).filter(|it| it.holder.is_same(&node)) {
            return Ok(tie.holder.clone());
        }
        let device = Fingerprint::of(&node).map_err(|error| Error::Other(path.into(), error))?;
        log::info!(
            "{}: its device is now {}",
            path.display(),
            node.description.name
        );
        let holder = node.chosen_by(Origin::Path, path);
        let tie = Tie {
            is_displaced: true,
            ..Tie::new(Claim { device, links }, holder.clone())
        };
        self.ties.insert(index, tie);
        Ok(holder)
    }

    fn find_or_follow(
        &mut self,
        index: usize,
        path: &Path,
        interests: &mut Interests,
    ) -> Result<Arc<Node>, Error> {
        let mut found = self.find_in_place(index, path, interests);
        let Some(tie) = self.ties.get_mut(&index).filter(|tie| tie.can_follow()) else {
            return found;
        };
        interests.all_of_dev();
        // A link that has gone or changed, as udev's do, no longer stands for the device.
        if matches!(found, Err(Error::Missing(_) | Error::Stranger(..)))
            && path_resolve::follow(path, interests) == tie.claim.links
            && let Some(node) = tie.follow(path)
        {
            found = Ok(node);
        }
        tie.note_twins();
        found
    }

    fn find_in_place(
        &mut self,
        index: usize,
        path: &Path,
        interests: &mut Interests,
    ) -> Result<Arc<Node>, Error> {
        let links = path_resolve::follow(path, interests);
        let node = Arc::new(devfile_class::find(path)?);
        let failed = |error| Error::Other(path.into(), error);
        let device = Fingerprint::of(&node).map_err(failed)?;
        let port = usb_port(&node);
        // If a link or the device has changed meanwhile, these may not belong together. That
        // change brings another look.
        if links != path_resolve::follow(path, interests) || !node.is_present() {
            return Err(Error::Missing(path.into()));
        }
        let seen = Claim { device, links };
        let tie = match self.ties.entry(index) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Tie::new(seen, node.clone()));
                return Ok(node);
            }
        };
        let stranger = |why| Err(Error::Stranger(path.into(), why));
        if tie.holder.is_same(&node) {
            // While a node is there, its device may move in sysfs, as an rfcomm port does when open.
            match node.sysfs() {
                Some(_) => tie.claim.links = seen.links,
                None => tie.claim = seen,
            }
            // The inventory keeps the first look's descriptor, so a later one would be a second.
            if tie.holder.description != node.description {
                tie.holder = node;
            }
        } else if !tie.claim.admits(&seen) {
            return stranger(tie.claim.objection_to(&seen));
        } else if tie.claim.device == seen.device
            && tie.can_follow()
            && !node.is_alias(&tie.holder)
            && (!tie.admits_port_of(&node) || (tie.holder.is_present() && tie.claim == seen))
        {
            return stranger("it may be another device with the same serial number".into());
        } else {
            if tie.claim.device != seen.device {
                tie.twins.clear();
            }
            (tie.claim, tie.holder, tie.port) = (seen, node, port);
        }
        Ok(tie.holder.clone())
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

    fn at_new_link(device: Fingerprint, directory: &Path, name: &str) -> Claim {
        let link = directory.join(name);
        std::os::unix::fs::symlink("target", &link).unwrap();
        let links = vec![Stamp::of(&link.symlink_metadata().unwrap())];
        Claim { device, links }
    }

    #[test]
    fn a_second_look_at_a_node_keeps_no_second_descriptor() {
        let mut claims = Claims::new(Records::default());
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
