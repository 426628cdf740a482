// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A *group* is a daemon that domains share, and that may have a driver VM.
//!
//! libvirt's hook sees only the domain that starts, so each domain of a group stores all of the
//! group's settings. This module keeps those copies alike.

use anyhow::{Result, ensure};

use super::domain;
use super::metadata::{self, Entry};
use super::xml::Xml;

/// The name is part of the path of a socket, which has at most 107 bytes.
const MAX_NAME: usize = 24;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    pub name: String,
    /// The UUIDs of its domains. The daemon has a socket for each from its start, since a driver VM
    /// cannot get further links later.
    pub domains: Vec<String>,
    pub driver_vm: Option<DriverVm>,
    /// Its devices and arguments.
    pub entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DriverVm {
    pub image: String,
    /// Who runs the VM and its relay.
    pub user: String,
}

/// The name goes into paths, QEMU's ids and libvirt's aliases, and must suit them all.
pub fn parse_name(text: &str) -> Result<String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    ensure!(
        (1..=MAX_NAME).contains(&text.len()) && text.chars().all(is_allowed),
        "{text:?} cannot name a group: give --group up to {MAX_NAME} letters, digits, - and _"
    );
    Ok(text.into())
}

impl Group {
    pub fn has_devices(&self) -> bool {
        let names_nodes =
            |option: &str| option.starts_with("--usb=") || option.starts_with("--nic=");
        self.entries.iter().any(|entry| match entry {
            Entry::Argument(option) => self.driver_vm.is_some() && names_nodes(option),
            _ => entry.is_device(),
        })
    }

    /// The daemon's arguments, except for its sockets.
    pub fn daemon_args(&self) -> Vec<String> {
        let Some(driver_vm) = &self.driver_vm else {
            return metadata::daemon_args(&self.entries);
        };
        let mut args = vec!["driver-vm".into(), "run".into(), driver_vm.image.clone()];
        for entry in &self.entries {
            match entry {
                Entry::Device { path, spec, .. } => {
                    args.push(format!("--device={path}"));
                    args.extend(
                        spec.iter()
                            .map(|it| format!("--relay-arg=--spec={path}={it}")),
                    );
                }
                Entry::Argument(option) => args.push(option.clone()),
                _ => {}
            }
        }
        args
    }
}

/// The copy of a group's settings in the first of `domains` that has it.
pub fn find<'a>(domains: impl IntoIterator<Item = &'a Xml>, name: &str) -> Result<Option<Group>> {
    for xml in domains {
        if let Some(group) = metadata::group(&metadata::read(xml)?, name) {
            return Ok(Some(group.clone()));
        }
    }
    Ok(None)
}

/// Changes the copy in each of `domains` that has the group.
fn update(domains: &mut [Xml], name: &str, change: impl Fn(&mut Group)) -> Result<()> {
    for xml in domains {
        let mut entries = metadata::read(xml)?;
        for entry in &mut entries {
            match entry {
                Entry::Group(group) if group.name == name => change(group),
                _ => {}
            }
        }
        metadata::write(xml, &entries)?;
    }
    Ok(())
}

/// Gives the group's other domains the settings that the first of `domains` has. If that has lost
/// the group along with its last device, so do they.
pub fn spread_settings(domains: &mut [Xml], name: &str) -> Result<()> {
    match find(domains.first(), name)? {
        Some(new) => update(domains, name, |group| group.clone_from(&new)),
        None => domains
            .iter_mut()
            .try_for_each(|xml| domain::leave(xml, name)),
    }
}

/// Lists in each copy exactly those of `domains` that have the group. This keeps their order, which
/// is the order in which a keyboard goes round.
pub fn recount(domains: &mut [Xml], name: &str) -> Result<()> {
    let mut members = Vec::new();
    for xml in domains.iter() {
        if find([xml], name)?.is_some() {
            members.push(domain::uuid(xml)?);
        }
    }
    let order = find(domains.iter(), name)?.unwrap_or_default().domains;
    let place = |uuid: &String| order.iter().position(|it| it == uuid);
    members.sort_by_key(|uuid| place(uuid).unwrap_or(usize::MAX));
    update(domains, name, |group| group.domains.clone_from(&members))
}
