// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What `attach` and `detach` do to a domain's XML.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use roxmltree::Node;

use super::group::Group;
use super::metadata::Entry;
use super::runtime::Runtime;
use super::setting::Setting;
use super::xml::{Xml, plain};
use super::{command_line, disk, metadata, xml};
use crate::cmd::qemu::FrontEnd;

pub enum Emulator {
    /// Keep the one that the domain has now.
    Same,
    Other(String),
    /// Go back to the one that the domain had before an `attach` changed it.
    Original,
}

fn text_of(xml: &Xml, name: &'static str) -> Result<String> {
    xml.read(|top| {
        let text = xml::find(top, &[plain(name)]).and_then(|element| element.text());
        let text = text.with_context(|| format!("the domain has no <{name}>: define it first"))?;
        Ok(text.to_owned())
    })
}

pub fn name(xml: &Xml) -> Result<String> {
    text_of(xml, "name")
}

pub fn uuid(xml: &Xml) -> Result<String> {
    parse_uuid(&text_of(xml, "uuid")?)
}

/// Returns the UUID in the form that libvirt prints, however the user wrote it.
pub fn parse_uuid(text: &str) -> Result<String> {
    let mut uuid = text.trim().replace(['-', ' '], "").to_lowercase();
    let is_valid = uuid.len() == 32 && uuid.bytes().all(|byte| byte.is_ascii_hexdigit());
    ensure!(is_valid, "{text:?} is not a UUID");
    for at in [20, 16, 12, 8] {
        uuid.insert(at, '-');
    }
    Ok(uuid)
}

/// The sockets of all our QEMU devices, each with its group.
pub fn sockets(xml: &Xml) -> Result<Vec<(Option<String>, PathBuf)>> {
    Ok([command_line::sockets(xml)?, disk::sockets(xml)?].concat())
}

/// Adds `added` to the domain's entries, and makes the other changes that forwarding needs, except
/// for those of [`connect`].
pub fn attach(xml: &mut Xml, added: &[Entry], emulator: &Emulator) -> Result<()> {
    let mut entries = metadata::read(xml)?;
    for entry in added {
        add(&mut entries, entry)?;
    }
    let has_own_options = entries.iter().any(|entry| entry.is_for(None));
    let daemons = metadata::daemons(&entries);
    ensure!(
        daemons.contains(&None) || !(has_own_options || daemons.is_empty()),
        "the domain has no forwarded device of its own yet: name one with --device"
    );
    let uuid = uuid(xml)?;
    for entry in &mut entries {
        let Entry::Group(group) = entry else { continue };
        ensure!(
            group.has_devices(),
            "the group {} has no device yet: name one with --device",
            group.name
        );
        if !group.domains.contains(&uuid) {
            group.domains.push(uuid.clone());
        }
    }
    match emulator {
        Emulator::Same => {}
        Emulator::Other(path) => change(xml, &mut entries, Setting::Emulator, path)?,
        Emulator::Original => restore(xml, &mut entries, Setting::Emulator)?,
    }
    share_memory(xml, &mut entries)?;
    metadata::write(xml, &entries)
}

/// Gives the domain a QEMU device for each of its daemons, in place of any that it has.
pub fn connect(xml: &mut Xml, front_end: FrontEnd, runtime: &Runtime) -> Result<()> {
    let mut entries = metadata::read(xml)?;
    entries.retain(|entry| *entry != Entry::UnpatchedQemu);
    metadata::write(xml, &entries)?;
    disconnect_unused(xml, &entries)?;
    for group in metadata::daemons(&entries) {
        let group = group.as_deref();
        disk::remove(xml, group)?;
        command_line::set(xml, group, &runtime.socket(&uuid(xml)?, group), front_end)?;
    }
    Ok(())
}

fn disconnect_unused(xml: &mut Xml, entries: &[Entry]) -> Result<()> {
    let daemons = metadata::daemons(entries);
    for (group, _) in sockets(xml)?.iter().filter(|it| !daemons.contains(&it.0)) {
        command_line::remove(xml, group.as_deref())?;
        disk::remove(xml, group.as_deref())?;
    }
    Ok(())
}

/// Removes the entries `removed`, or all entries if that is empty. A group there stands for the
/// entries in it, or for the whole group if it has none. Removing the last device undoes everything
/// that `attach` did.
pub fn detach(xml: &mut Xml, removed: &[Entry]) -> Result<()> {
    let mut entries = metadata::read(xml)?;
    subtract(&mut entries, removed);
    if removed.is_empty() {
        entries.retain(|entry| setting_of(entry).is_some());
    } else if !entries.iter().any(Entry::is_device) {
        entries.retain(|entry| !entry.is_for(None));
    }
    disconnect_unused(xml, &entries)?;
    if metadata::daemons(&entries).is_empty() {
        restore(xml, &mut entries, Setting::Emulator)?;
        if !others_need_shared_memory(xml, &entries)? {
            restore(xml, &mut entries, Setting::MemoryAccess)?;
            restore(xml, &mut entries, Setting::MemorySource)?;
        }
        entries.clear();
    }
    metadata::write(xml, &entries)
}

/// Takes the domain out of a group, if it is in it.
pub fn leave(xml: &mut Xml, name: &str) -> Result<()> {
    if metadata::group(&metadata::read(xml)?, name).is_none() {
        return Ok(());
    }
    let whole = Group {
        name: name.into(),
        ..Group::default()
    };
    detach(xml, &[Entry::Group(whole)])
}

fn is_same(one: &Entry, other: &Entry) -> bool {
    match (one, other) {
        (Entry::Device { path, .. }, Entry::Device { path: other, .. }) => path == other,
        (Entry::Group(one), Entry::Group(other)) => one.name == other.name,
        _ => one == other,
    }
}

/// Those of `wanted` that are not among `entries`.
pub fn absent<'a>(entries: &[Entry], wanted: &'a [Entry]) -> Vec<&'a Entry> {
    let absent_of = |entry: &'a Entry| match (entries.iter().find(|it| is_same(it, entry)), entry) {
        (Some(Entry::Group(present)), Entry::Group(group)) => {
            absent(&present.entries, &group.entries)
        }
        (Some(_), _) => Vec::new(),
        (None, _) => vec![entry],
    };
    wanted.iter().flat_map(absent_of).collect()
}

fn subtract(entries: &mut Vec<Entry>, removed: &[Entry]) {
    entries.retain_mut(
        |entry| match (removed.iter().find(|it| is_same(entry, it)), entry) {
            (Some(Entry::Group(part)), Entry::Group(group)) if !part.entries.is_empty() => {
                subtract(&mut group.entries, &part.entries);
                group.has_devices()
            }
            (found, _) => found.is_none(),
        },
    );
}

fn add(entries: &mut Vec<Entry>, entry: &Entry) -> Result<()> {
    match (entries.iter_mut().find(|old| is_same(old, entry)), entry) {
        (
            Some(Entry::Device { spec, record, .. }),
            Entry::Device {
                spec: new,
                record: now,
                ..
            },
        ) => {
            *spec = new.clone().or(spec.take());
            *record = now.clone().or(record.take());
        }
        (Some(Entry::Group(group)), Entry::Group(new)) => {
            ensure!(
                group.driver_vm.is_some() || new.driver_vm.is_none(),
                "the group {} has devices of the host: give the driver VM another --group",
                group.name
            );
            group.driver_vm = new.driver_vm.clone().or(group.driver_vm.take());
            for entry in &new.entries {
                add(&mut group.entries, entry)?;
            }
        }
        (Some(_), _) => {}
        (None, _) => entries.push(entry.clone()),
    }
    Ok(())
}

/// libvirt's own condition for a vhost-user device.
pub fn has_shared_memory(xml: &Xml) -> Result<bool> {
    let default = Setting::MemoryAccess.get(xml)?;
    xml.read(|top| {
        let numa = xml::find(top, &[plain("cpu"), plain("numa")]);
        let cells = numa.iter().flat_map(|it| xml::children(*it, plain("cell")));
        let mut modes = Vec::from_iter(cells.map(|cell| cell.attribute("memAccess")));
        modes.resize(modes.len().max(1), None);
        let is_shared = |mode: &Option<&str>| mode.or(default.as_deref()) == Some("shared");
        Ok(modes.iter().all(is_shared))
    })
}

fn share_memory(xml: &mut Xml, entries: &mut Vec<Entry>) -> Result<()> {
    let has_huge_pages = xml.read(|top| {
        let is_private = |cell: Node| cell.attribute("memAccess") == Some("private");
        ensure!(
            !top.descendants().any(is_private),
            "a NUMA cell has memAccess='private', which hides its memory from the daemon: make \
             it 'shared'"
        );
        Ok(xml::find(top, &[plain("memoryBacking"), plain("hugepages")]).is_some())
    })?;
    let source = Setting::MemorySource.get(xml)?;
    if source.map_or(!has_huge_pages, |source| source == "anonymous") {
        change(xml, entries, Setting::MemorySource, "memfd")?;
    }
    change(xml, entries, Setting::MemoryAccess, "shared")
}

/// Whether another vhost-user device now relies on the shared memory that `attach` turned on.
fn others_need_shared_memory(xml: &Xml, entries: &[Entry]) -> Result<bool> {
    let is_access = |entry: &Entry| setting_of(entry) == Some(Setting::MemoryAccess);
    let is_vhost_user =
        |node: Node| matches!(node.attribute("type"), Some("virtiofs" | "vhostuser"));
    let has_vhost_user = || xml.read(|top| Ok(top.descendants().any(is_vhost_user)));
    Ok(entries.iter().any(is_access) && has_vhost_user()?)
}

fn setting_of(entry: &Entry) -> Option<Setting> {
    match entry {
        Entry::Changed { setting, .. } => Some(*setting),
        _ => None,
    }
}

/// Changes a setting, and records the user's value in `entries` so that it can be restored.
fn change(xml: &mut Xml, entries: &mut Vec<Entry>, setting: Setting, to: &str) -> Result<()> {
    if setting.get(xml)?.as_deref() == Some(to) {
        return Ok(());
    }
    restore(xml, entries, setting)?;
    entries.push(Entry::Changed {
        setting,
        from: setting.get(xml)?,
        to: to.into(),
    });
    setting.set(xml, to)
}

/// Restores the user's value, unless the user has changed the setting since `attach` did.
fn restore(xml: &mut Xml, entries: &mut Vec<Entry>, setting: Setting) -> Result<()> {
    for entry in entries.extract_if(.., |entry| setting_of(entry) == Some(setting)) {
        if let Entry::Changed { from, to, .. } = entry
            && setting.get(xml)? == Some(to)
        {
            match from {
                Some(value) => setting.set(xml, &value)?,
                None => setting.unset(xml)?,
            }
        }
    }
    Ok(())
}
