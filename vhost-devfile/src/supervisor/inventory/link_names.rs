// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Chooses each node's name in the guest's `/dev/devfile`, so that it never passes to another device.
//!
//! The kernel hands its names out in the order of arrival. They serve only for a device that the
//! user has named so, or that no other could be taken for.

use devfile_node::{Node, Origin, identity, last_component, valid_name_like};
use devfile_protocol::NAME_SIZE;

use super::fingerprint::{Fingerprint, Unit, usb_port, without_count};
use super::{Selector, sysfs};

/// Devices that are remembered.
const MAX_KNOWN: usize = 1024;

pub struct LinkNames {
    /// The user has chosen several devices by what or where they are.
    has_several: bool,
    /// A `usb:` has no serial number, and so can match several.
    has_wildcard: bool,
    /// Serial numbers that two devices have had at once, as many cheap adapters do.
    doubles: Vec<Fingerprint>,
    /// The first name of each device that has the kernel's.
    known: Vec<(Fingerprint, String)>,
}

fn is_named_as_the_kernel_does(node: &Node) -> bool {
    node.description.origin == Origin::Path && !node.description.path.is_symlink()
}

/// A name that rests only on the user's choice and on the device, and so outlasts the daemon.
fn lasting_name(node: &Node, device: &Fingerprint, is_double: bool) -> Option<String> {
    let link = last_component(&node.description.path);
    if node.description.origin == Origin::Path && link.len() < NAME_SIZE {
        return Some(valid_name_like(&link));
    }
    let (unit, label) = match device {
        Fingerprint::Usb { unit, label, .. } => match unit {
            Unit::Serial(_) if !is_double => (device.describe(), label),
            _ => (identity::place(node.sysfs()?)?, label),
        },
        _ => (device.describe(), &Vec::new()),
    };
    let number = identity::digest(&format!("{unit} {}", label.join(" ")));
    let kind = without_count(&node.description.name).replace('*', "");
    Some(valid_name_like(&format!("{kind}-{number:08x}")))
}

/// The nodes of the same kind on other USB devices of the same make.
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
            doubles: Vec::new(),
            known: Vec::new(),
        }
    }

    /// `chosen` is the node itself, or the one that has brought it along. `None` stands for the
    /// kernel's name.
    pub fn choose(&mut self, node: &Node, chosen: &Node) -> Option<String> {
        let device = Fingerprint::of(node).ok()?;
        let mut name = node.description.name.clone();
        if is_named_as_the_kernel_does(node) {
            // They differ once the device has been followed to another name.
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
        let is_double = siblings.contains(&device) || self.doubles.contains(&device);
        if is_double && !self.doubles.contains(&device) && self.doubles.len() < MAX_KNOWN {
            self.doubles.push(device.clone());
        }
        let is_ambiguous = may_have_twin || is_double || self.has_several;
        if !is_named_as_the_kernel_does(chosen) && is_ambiguous {
            return lasting_name(node, &device, is_double);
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
