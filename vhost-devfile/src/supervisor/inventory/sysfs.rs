// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads sysfs, and finds nodes through it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use devfile_node::{Description, Error, Node, Origin, identity};
use itertools::Itertools;

use super::selector::UsbSelector;

/// The trimmed text of an attribute, which may be empty.
pub fn attribute(directory: &Path, name: &str) -> Option<String> {
    let text = fs::read_to_string(directory.join(name)).ok()?;
    Some(text.trim().to_owned())
}

pub fn uevent_value(directory: &Path, key: &str) -> Option<String> {
    let uevent = fs::read_to_string(directory.join("uevent")).ok()?;
    let mut lines = uevent.lines();
    lines.find_map(|line| Some(line.strip_prefix(key)?.strip_prefix('=')?.to_owned()))
}

/// The nearest directory at or above `sysfs` that has the attribute `name`.
pub fn ancestor_with<'a>(sysfs: &'a Path, name: &str) -> Option<&'a Path> {
    sysfs.ancestors().find(|it| it.join(name).exists())
}

/// Whether the user must name the node by its own path.
pub fn needs_own_path(node: &Description) -> bool {
    devfile_class::of(node).properties().needs_own_path
}

/// Returns the node that the kernel has made for a directory of sysfs, if any.
fn node_of(device: &Path) -> Option<Result<Node, Error>> {
    let name = uevent_value(device, "DEVNAME")?;
    match devfile_class::find(&Path::new("/dev").join(name)) {
        Ok(node) if node.sysfs() != Some(device) => None,
        // A raw usbfs node would give access to the whole device, bypassing all specs.
        Ok(node) if node.description.subsystem == "usb" => None,
        found => Some(found),
    }
}

/// Like [`node_of`], but leaves out nodes that the user must name by their own path.
fn unnamed_node_of(device: &Path) -> Option<Result<Node, Error>> {
    node_of(device).filter(|found| !matches!(found, Ok(it) if needs_own_path(&it.description)))
}

/// The nodes of one class or bus.
pub fn nodes_of_subsystem(subsystem: &str) -> Vec<Node> {
    let places = [
        format!("/sys/class/{subsystem}"),
        format!("/sys/bus/{subsystem}/devices"),
    ];
    let entries = places.iter().flat_map(fs::read_dir).flatten().flatten();
    let devices = entries.flat_map(|entry| fs::canonicalize(entry.path()));
    // Skip virtual ttys, such as the 64 consoles: they are never plugged in.
    let is_virtual_tty = |device: &PathBuf| device.starts_with("/sys/devices/virtual/tty");
    let devices = devices.filter(|device| !is_virtual_tty(device));
    devices.filter_map(|it| node_of(&it)?.ok()).collect()
}

/// Returns the nodes in the order of their sysfs paths, which is that of the device's interfaces.
pub fn nodes_of_usb_device(selector: &UsbSelector) -> Vec<Result<Arc<Node>, Error>> {
    let selected =
        |sysfs: &Path| identity::usb_ids(sysfs).is_some_and(|ids| selector.matches(&ids));
    let device_of = |entry: fs::DirEntry| {
        // A cheap filter, which saves looking up the ids of hundreds of other devices.
        let target = fs::read_link(entry.path()).ok()?;
        target.to_str().filter(|path| path.contains("/usb"))?;
        Some(entry.path()).filter(|link| selected(link))
    };
    let entries = fs::read_dir("/sys/dev/char").into_iter().flatten();
    let mut devices: Vec<PathBuf> = entries
        .flatten()
        .filter_map(device_of)
        .flat_map(fs::canonicalize)
        .collect();
    devices.sort();
    // Check again once the node's inode is held, because another device may have taken its place.
    let still_selected = |node: &Node| selected(node.sysfs_link()) && node.is_present();
    devices
        .iter()
        .filter_map(|device| unnamed_node_of(device))
        .filter(|found| found.as_ref().map_or(true, still_selected))
        .map(|found| found.map(|node| node.chosen_by(Origin::Usb, &selector.text)))
        .collect()
}

/// The pattern of a spec's `related` line, and how far it may lead.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Relation {
    Anywhere(String),
    /// Matches only nodes of the same device.
    SameDevice(String),
}

impl Relation {
    fn directories(&self, node: &Path) -> Vec<PathBuf> {
        let device = || fs::canonicalize(node.join("device")).unwrap_or_else(|_| node.into());
        let (pattern, bound) = match self {
            Self::Anywhere(pattern) => (pattern, "/".into()),
            Self::SameDevice(pattern) => (pattern, device()),
        };
        let start = glob::Pattern::escape(&node.to_string_lossy());
        let found = glob::glob(&format!("{start}/{pattern}")).into_iter();
        let found = found.flatten().flatten().flat_map(fs::canonicalize);
        found.filter(|path| path.starts_with(&bound)).collect()
    }
}

pub fn related_nodes(node: &Node, relations: &[Relation]) -> Vec<Result<Arc<Node>, Error>> {
    let Some(start) = node.sysfs() else {
        return Vec::new();
    };
    let as_related = |node: Node| {
        let path = node.description.path.clone();
        node.chosen_by(Origin::Related, &path)
    };
    let class = devfile_class::of(&node.description);
    let found = relations
        .iter()
        .flat_map(|relation| relation.directories(start))
        .filter_map(|device| unnamed_node_of(&device))
        .map(|found| class.relatives(node, &found?))
        .flatten_ok()
        .filter_map(|device| {
            device.map_or_else(|error| Some(Err(error)), |it| unnamed_node_of(&it))
        })
        .map(|found| found.map(as_related))
        .collect();
    // If the node has gone, the search may have started from the next device at its sysfs path.
    if node.is_present() { found } else { Vec::new() }
}
