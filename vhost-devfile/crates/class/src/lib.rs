// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What some classes of device need beyond their spec. Most classes need nothing here.
//!
//! Each such class has one module, which implements [`Class`] and is listed in `ALL`. The engine,
//! the relay and the other core crates cannot import this crate, so they never ask which class
//! they serve.

#![warn(unreachable_pub)]

mod alsa_timer;
pub mod disk;
mod drm;
pub mod evdev;
mod hidraw;
mod mem;
mod rdma;
pub mod tap;
mod v4l2;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use devfile_engine::hooks::{Hooks, Target};
use devfile_node::{Description, Error, Node};
use nix::fcntl::OFlag;

const ALL: [&dyn Class; 9] = [
    &alsa_timer::AlsaTimer,
    &disk::Disk,
    &drm::Drm,
    &evdev::Evdev,
    &hidraw::Hidraw,
    &mem::Mem,
    &rdma::Rdma,
    &tap::Tap,
    &v4l2::V4l2,
];

/// One class of device. Each method's default is right for a node that needs nothing special.
pub trait Class: Sync {
    fn properties(&self) -> Properties {
        Properties::default()
    }

    /// Whether [`of`] chooses this class for the node.
    fn has(&self, node: &Description) -> bool {
        self.properties().subsystems.contains(&&*node.subsystem)
    }

    /// Fills in the fields that depend on the class, for a node that has just been found.
    fn complete(&self, _node: &mut Node) {}

    /// Fails unless a worker could open all that it needs to serve the node.
    fn check_access(&self, node: &Node) -> Result<(), Error> {
        node.check_permissions()
    }

    /// The directories in sysfs of the nodes that come along with `node`, given that a `related`
    /// line of its spec has led to `found`.
    fn relatives(&self, _node: &Node, found: &Node) -> Result<Vec<PathBuf>, Error> {
        Ok(Vec::from_iter(found.sysfs().map(PathBuf::from)))
    }

    /// Opens the node for a guest. An error is a negated errno.
    fn open(&self, node: &Node, flags: OFlag) -> Result<OwnedFd, i64> {
        node.open_plainly(flags)
    }

    /// The name of the lock that keeps other daemons off the device, or `None` if it needs none.
    fn lock_name(&self, node: &Node) -> Option<String> {
        Some(device_lock_name(node))
    }

    /// Words that identify the device after a reboot, and whether they fit no other device. With
    /// `None`, the inventory describes the device from its usual attributes.
    fn record_words(&self, _node: &Node) -> Option<(Vec<String>, bool)> {
        None
    }

    /// For a device whose settings outlast the file that made them, and would affect the host.
    fn settings_undo(&self) -> Option<Box<dyn SettingsUndo>> {
        None
    }

    /// The engine's hooks for the calls on `target`. Every class is asked, since a spec can name a
    /// class's check for any node.
    fn hooks(&self, _target: &Target) -> Option<Box<dyn Hooks>> {
        None
    }
}

/// Plain facts about a class.
#[derive(Default)]
pub struct Properties {
    /// The kernel's subsystems whose nodes are of this class.
    pub subsystems: &'static [&'static str],
    /// The nodes are forwarded only if the user names their paths, and never as part of a USB
    /// device or as related nodes.
    pub needs_own_path: bool,
    /// A path means the same device after every reboot, so `--record-file` stores no record.
    pub has_fixed_paths: bool,
    /// A worker must not be able to open the nodes itself, so the supervisor opens them for it.
    pub is_opened_by_supervisor: bool,
    /// The subsystem whose uevents report changes that are not visible in `/dev`.
    pub uevent_subsystem: Option<&'static str>,
    pub selector: Option<Selector>,
}

/// A form of `--device` that is not a path, such as `tap:NAME`.
#[derive(Clone, Copy)]
pub struct Selector {
    pub prefix: &'static str,
    /// Validates the text after the prefix. An error says what is wrong.
    pub check: fn(&str) -> Result<(), &'static str>,
    /// Finds the node that the text after the prefix names.
    pub find: fn(&str) -> Result<Node, Error>,
}

/// One guest's use of a device: its worker's serial number, and that worker's id for the device.
pub type Member = (u64, u32);

/// Takes a guest's settings off a device when the guest loses the device, and puts them back when
/// the guest returns. The supervisor does this, because a worker is often killed when its guest
/// ends.
pub trait SettingsUndo: Send {
    /// Called before the member first changes a setting.
    fn expect_changes(&mut self, member: Member);

    /// Discards the saved settings of each member that `has_left`.
    fn forget(&mut self, has_left: &dyn Fn(Member) -> bool);

    /// Gives the device the settings of `holder`, or with `None` those of the host.
    fn apply(&mut self, node: &Node, holder: Option<Member>, has_open_files: bool);

    /// For a device that all use at once: the changes stay until the first member that has made one
    /// has left.
    fn apply_shared(&mut self, node: &Node);
}

/// The class of every node that needs nothing special.
struct Plain;

impl Class for Plain {}

/// The node's class.
pub fn of(node: &Description) -> &'static dyn Class {
    ALL.into_iter().find(|it| it.has(node)).unwrap_or(&Plain)
}

/// The properties of every class.
pub fn properties() -> impl Iterator<Item = Properties> {
    ALL.into_iter().map(Class::properties)
}

/// Looks a node up without opening it, and fills in the fields that depend on its class.
pub fn find(path: &Path) -> Result<Node, Error> {
    let mut node = Node::look_up(path)?;
    of(&node.description).complete(&mut node);
    Ok(node)
}

/// Fails unless a worker could open all that it needs to serve the node.
pub fn check_access(node: &Node) -> Result<(), Error> {
    of(&node.description).check_access(node)
}

/// The selector whose prefix `text` has, and the rest of the text.
pub fn selector(text: &str) -> Option<(Selector, &str)> {
    let mut selectors = properties().filter_map(|it| it.selector);
    selectors.find_map(|it| Some((it, text.strip_prefix(it.prefix)?)))
}

/// The hooks of all classes for `target`. An engine is started with this function.
pub fn hooks(target: &Target) -> Vec<Box<dyn Hooks>> {
    ALL.iter().filter_map(|it| it.hooks(target)).collect()
}

fn device_lock_name(node: &Node) -> String {
    format!("vhost-devfile/device/{}:{}", node.id().0, node.id().1)
}
