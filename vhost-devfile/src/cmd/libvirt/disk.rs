// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `<disk>` that stands for our device in a domain that got it while running.
//!
//! libvirt cannot change a running domain's command line. It would not know of a device that was
//! added through QEMU's monitor, and so would write saved states that it cannot restore.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use roxmltree::Node;

use super::xml::{Edit, Xml, plain};
use super::{group, xml};
use crate::cmd::qemu::{DISK_QUEUE_SIZE, DISK_QUEUES};

/// Distinguishes our disks from the user's. Saved states have it, so it must not change.
const ALIAS: &str = "ua-virtio-devfile";

fn alias(group: Option<&str>) -> String {
    group.map_or(ALIAS.into(), |name| format!("{ALIAS}-{name}"))
}

fn disks<'a, 't>(top: Node<'a, 't>) -> impl Iterator<Item = Node<'a, 't>> {
    xml::children(top, plain("devices")).flat_map(|it| xml::children(it, plain("disk")))
}

fn attribute<'a>(disk: Node<'a, '_>, child: &'static str, name: &str) -> Option<&'a str> {
    xml::find(disk, &[plain(child)])?.attribute(name)
}

/// Returns the group and the socket, if the disk is ours.
fn parse(disk: Node) -> Option<(Option<String>, PathBuf)> {
    let group = match attribute(disk, "alias", "name")?.strip_prefix(ALIAS)? {
        "" => None,
        rest => Some(group::parse_name(rest.strip_prefix('-')?).ok()?),
    };
    Some((group, attribute(disk, "source", "path")?.into()))
}

/// The sockets of our disks, each with its group.
pub fn sockets(xml: &Xml) -> Result<Vec<(Option<String>, PathBuf)>> {
    xml.read(|top| Ok(disks(top).filter_map(parse).collect()))
}

fn disk_for<'a, 't>(top: Node<'a, 't>, group: Option<&str>) -> Option<Node<'a, 't>> {
    disks(top).find(|disk| parse(*disk).is_some_and(|it| it.0.as_deref() == group))
}

/// The element of one daemon's disk, as the domain has it.
pub fn find(xml: &Xml, group: Option<&str>) -> Result<Option<String>> {
    xml.read(|top| Ok(disk_for(top, group).map(|disk| xml.text()[disk.range()].to_owned())))
}

/// A definition has such a disk if the user has made it from a running domain's XML.
pub fn remove(xml: &mut Xml, group: Option<&str>) -> Result<()> {
    xml.edit(|top| Ok(Vec::from_iter(disk_for(top, group).map(Edit::remove))))
}

/// The element to plug into the domain `xml`. It takes the last free name, so that it is never the
/// first disk, from which the domain boots.
pub fn element(xml: &Xml, group: Option<&str>, socket: &Path) -> Result<String> {
    let target = xml.read(|top| {
        let is_taken =
            |name: &str| disks(top).any(|it| attribute(it, "target", "dev") == Some(name));
        let mut names = ('b'..='z').rev().map(|letter| format!("vd{letter}"));
        let free = names.find(|name| !is_taken(name));
        free.context("the domain has a disk for each name up to vdz")
    })?;
    let (path, alias) = (xml::escape(&socket.to_string_lossy()), alias(group));
    Ok(format!(
        "<disk type='vhostuser' device='disk' snapshot='no'>\
         <driver name='qemu' type='raw' queues='{DISK_QUEUES}' queue_size='{DISK_QUEUE_SIZE}'/>\
         <source type='unix' path='{path}'><reconnect enabled='yes' timeout='1'/></source>\
         <target dev='{target}' bus='virtio'/><alias name='{alias}'/></disk>"
    ))
}
