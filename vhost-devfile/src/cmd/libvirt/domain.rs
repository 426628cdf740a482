// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What `attach` and `detach` do to a domain's XML.

use anyhow::{Context, Result, bail, ensure};
use roxmltree::Node;

use super::metadata::Entry;
use super::runtime::Runtime;
use super::setting::Setting;
use super::xml::{Xml, plain};
use super::{command_line, metadata, xml};

/// Where the package `virtio-devfile-qemu` installs QEMU.
pub const PACKAGED_QEMU: &str = "/usr/bin/qemu-system-devfile";

pub enum Qemu {
    /// Keep the earlier choice. At the first `attach`, use the packaged QEMU.
    Same,
    Patched(String),
    Unpatched,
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

/// Returns the UUID in the form that libvirt prints, however the user wrote it.
pub fn uuid(xml: &Xml) -> Result<String> {
    let text = text_of(xml, "uuid")?;
    let mut uuid = text.trim().replace(['-', ' '], "").to_lowercase();
    let is_valid = uuid.len() == 32 && uuid.bytes().all(|byte| byte.is_ascii_hexdigit());
    ensure!(is_valid, "<uuid>{text}</uuid> is not a UUID");
    for at in [20, 16, 12, 8] {
        uuid.insert(at, '-');
    }
    Ok(uuid)
}

/// Adds `added` to the domain's entries, and makes the other changes that forwarding needs.
pub fn attach(xml: &mut Xml, added: &[Entry], qemu: Qemu, runtime: &Runtime) -> Result<()> {
    let mut entries = metadata::read(xml)?;
    for entry in added {
        add(&mut entries, entry);
    }
    if !entries.iter().any(Entry::is_device) {
        bail!("the domain has no forwarded device yet: name one with --device");
    }
    let is_first = command_line::socket(xml)?.is_none();
    let qemu = match qemu {
        Qemu::Same if entries.contains(&Entry::UnpatchedQemu) => Qemu::Unpatched,
        Qemu::Same if is_first => Qemu::Patched(PACKAGED_QEMU.into()),
        qemu => qemu,
    };
    match &qemu {
        Qemu::Same => {}
        Qemu::Patched(path) => {
            entries.retain(|entry| *entry != Entry::UnpatchedQemu);
            change(xml, &mut entries, Setting::Emulator, path)?;
        }
        Qemu::Unpatched => {
            add(&mut entries, &Entry::UnpatchedQemu);
            restore(xml, &mut entries, Setting::Emulator)?;
        }
    }
    share_memory(xml, &mut entries)?;
    metadata::write(xml, &entries)?;
    let socket = runtime.socket(&uuid(xml)?);
    let words = command_line::words(xml, &socket, matches!(qemu, Qemu::Unpatched))?;
    command_line::write(xml, &words)
}

/// Removes the entries `removed`, or all entries if that is empty. Removing the last device undoes
/// everything that `attach` did.
pub fn detach(xml: &mut Xml, removed: &[Entry]) -> Result<()> {
    let mut entries = metadata::read(xml)?;
    entries.retain(|entry| !removed.iter().any(|removed| is_same(entry, removed)));
    if removed.is_empty() || !entries.iter().any(Entry::is_device) {
        command_line::write(xml, &[])?;
        restore(xml, &mut entries, Setting::Emulator)?;
        if !others_need_shared_memory(xml, &entries)? {
            restore(xml, &mut entries, Setting::MemoryAccess)?;
            restore(xml, &mut entries, Setting::MemorySource)?;
        }
        entries.clear();
    }
    metadata::write(xml, &entries)
}

pub fn is_same(one: &Entry, other: &Entry) -> bool {
    match (one, other) {
        (Entry::Device { path, .. }, Entry::Device { path: other, .. }) => path == other,
        _ => one == other,
    }
}

fn add(entries: &mut Vec<Entry>, entry: &Entry) {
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
        (Some(_), _) => {}
        (None, _) => entries.push(entry.clone()),
    }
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
