// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Chooses each node's name in the guest's `/dev/devfile`, such that a name never passes to another
//! device.
//!
//! The kernel assigns its names in the order of arrival. So the kernel's name is used only if the
//! user chose the device by that name, or if no other device could be mistaken for it.

use devfile_node::{Node, Origin, identity, last_component, valid_name_like};
use devfile_protocol::NAME_SIZE;

use super::fingerprint::{Fingerprint, Unit, usb_port, without_index};
use super::{Selector, sysfs};

/// The most devices that are remembered.
const MAX_KNOWN: usize = 1024;

pub struct LinkNames {
    /// The user has chosen more than one device by `usb:` or by a `by-*` link.
    has_several: bool,
    /// A `usb:` selector has no serial number, and so can match several devices.
    has_wildcard: bool,
    /// Fingerprints that two devices have had at once. Many cheap adapters share a serial number.
    duplicates: Vec<Fingerprint>,
    /// The name that each device got first, which it keeps after a replug.
    known: Vec<(Fingerprint, String)>,
}

fn is_named_as_the_kernel_does(node: &Node) -> bool {
    node.description.origin == Origin::Path && !node.description.path.is_symlink()
}

/// A name that depends only on the user's choice and on the device, and so is the same after the
/// daemon restarts.
fn lasting_name(node: &Node, device: &Fingerprint, is_duplicate: bool) -> Option<String> {
    let link = last_component(&node.description.path);
    if node.description.origin == Origin::Path && link.len() < NAME_SIZE {
        return Some(valid_name_like(&link));
    }
    let (unit, label) = match device {
        Fingerprint::Usb { unit, label, .. } => match unit {
            Unit::Serial(_) if !is_duplicate => (device.describe(), label),
            _ => (identity::place(node.sysfs()?)?, label),
        },
        _ => (device.describe(), &Vec::new()),
    };
    let number = identity::digest(&format!("{unit} {}", label.join(" ")));
    let kind = without_index(&node.description.name).replace('*', "");
    Some(valid_name_like(&format!("{kind}-{number:08x}")))
}

/// The fingerprints of the nodes in this node's subsystem that belong to other USB devices with the
/// same vendor and product ids.
fn siblings(node: &Node) -> Vec<Fingerprint> {
    let make = |node: &Node| identity::usb_ids(node.sysfs()?).map(|it| (it.vendor, it.product));
    let mut nodes = sysfs::nodes_of_subsystem(&node.description.subsystem);
    nodes.retain(|other| make(other) == make(node) && usb_port(other) != usb_port(node));
    nodes.iter().flat_map(Fingerprint::of).collect()
}

impl LinkNames {
    pub fn new(selectors: &[Selector]) -> Self {
        Self {
            has_several: selectors.iter().filter(|it| it.is_lasting()).count() > 1,
            has_wildcard: selectors.iter().any(Selector::is_wildcard),
            duplicates: Vec::new(),
            known: Vec::new(),
        }
    }

    /// Returns the node's name, or `None` to use the kernel's. `chosen` is the node that the user
    /// selected: `node` itself, or the node that `node` is related to.
    pub fn choose(&mut self, node: &Node, chosen: &Node) -> Option<String> {
        let device = Fingerprint::of(node).ok()?;
        let mut name = node.description.name.clone();
        if is_named_as_the_kernel_does(node) {
            // If the device has been followed to another kernel name, it keeps the name that the
            // user typed.
            let typed = valid_name_like(&last_component(&node.description.path));
            let named = devfile_class::find(&node.description.path);
            return (!named.is_ok_and(|it| it.is_alias(node))).then_some(typed);
        }
        let may_have_twin = match device {
            Fingerprint::Usb { ref unit, .. } => matches!(unit, Unit::Port(_)),
            _ if self.has_several && node.description.is_block() => true,
            _ if device.is_distinctive() => false,
            _ => return None,
        };
        let siblings = match chosen.description.origin {
            Origin::Usb => siblings(node),
            _ => Vec::new(),
        };
        let is_duplicate = siblings.contains(&device) || self.duplicates.contains(&device);
        if is_duplicate && !self.duplicates.contains(&device) && self.duplicates.len() < MAX_KNOWN {
            self.duplicates.push(device.clone());
        }
        let is_ambiguous = may_have_twin || is_duplicate || self.has_several;
        if !is_named_as_the_kernel_does(chosen) && is_ambiguous {
            return lasting_name(node, &device, is_duplicate);
        }
        if let Some((_, first)) = self.known.iter().find(|(known, _)| *known == device) {
            return Some(first.clone());
        }
        let is_taken = self.known.iter().any(|(_, taken)| *taken == name);
        if is_taken || (self.has_wildcard && !siblings.is_empty()) {
            name = lasting_name(node, &device, false)?;
        }
        if self.known.len() < MAX_KNOWN {
            self.known.push((device, name.clone()));
        }
        Some(name)
    }
}
