// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Undoes what a guest has set on an input device when it leaves, and sets that again when it is
//! back. This is the supervisor's work, since a guest's end often kills its worker.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};

use super::device::Name;
use crate::node::Node;
use crate::node::evdev::{self, Settings};

pub struct Overlay {
    read: fn(BorrowedFd) -> Settings,
    /// Whose settings are on the device, and how it was before.
    applied: Option<(Name, Settings)>,
    /// What each member has changed.
    changes: BTreeMap<Name, Settings>,
}

/// What must be set to get from `from` to `to`.
fn difference(from: &Settings, to: &Settings) -> Settings {
    let value = |settings: &Settings, key| settings.get(key).copied().unwrap_or_default();
    let keys = from.keys().chain(to.keys());
    let changed = keys.filter(|key| value(from, key) != value(to, key));
    changed.map(|key| (key.clone(), value(to, key))).collect()
}

fn write(fd: BorrowedFd, settings: &Settings) {
    for (setting, numbers) in settings {
        if let Err(errno) = setting.write(fd, *numbers) {
            log::debug!("cannot restore a setting of an input device: {errno}");
        }
    }
}

impl Overlay {
    pub fn new(read: fn(BorrowedFd) -> Settings) -> Self {
        Self {
            read,
            applied: None,
            changes: BTreeMap::new(),
        }
    }

    /// The device is left alone for members that never change it.
    pub fn expect_changes(&mut self, name: Name) {
        self.changes.entry(name).or_default();
    }

    pub fn forget(&mut self, has_left: impl Fn(Name) -> bool) {
        self.changes.retain(|name, _| !has_left(*name));
    }

    /// Has the device show the settings of `user`, or with none its own.
    pub fn show(&mut self, node: &Node, user: Option<Name>) {
        let user = user.filter(|name| self.changes.contains_key(name));
        if user == self.applied.as_ref().map(|applied| applied.0) {
            return;
        }
        let last = self.applied.take();
        // A device that has gone has no settings.
        let Ok(fd) = evdev::open(node) else { return };
        if let Some((name, before)) = last {
            let now = (self.read)(fd.as_fd());
            write(fd.as_fd(), &difference(&now, &before));
            (self.changes.entry(name)).and_modify(|it| *it = difference(&before, &now));
        }
        if let Some(name) = user {
            self.applied = Some((name, (self.read)(fd.as_fd())));
            write(fd.as_fd(), &self.changes[&name]);
        }
    }
}
