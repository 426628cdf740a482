// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Undoes a guest's settings on an input device when the guest loses the device, and applies them
//! again when the guest returns. This runs in the supervisor, because a worker is often killed when
//! its guest ends.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};

use devfile_node::Node;

use super::ioctls::{self, Settings};
use crate::{Member, SettingsUndo};

pub(super) struct InputSettings {
    /// The key map, the repeat rate and the axes' ranges.
    behaviour: Overlay,
    /// Lights and sounds.
    outputs: Overlay,
}

impl InputSettings {
    pub(super) fn new() -> Self {
        Self {
            behaviour: Overlay::new(ioctls::read_behaviour),
            outputs: Overlay::new(ioctls::read_outputs),
        }
    }
}

impl SettingsUndo for InputSettings {
    fn expect_changes(&mut self, member: Member) {
        self.behaviour.expect_changes(member);
        self.outputs.expect_changes(member);
    }

    fn forget(&mut self, has_left: &dyn Fn(Member) -> bool) {
        self.behaviour.forget(has_left);
        self.outputs.forget(has_left);
    }

    /// While the holder has no file open, the host gets the keys, and so needs its own key map.
    fn apply(&mut self, node: &Node, holder: Option<Member>, has_open_files: bool) {
        self.behaviour
            .apply(node, holder.filter(|_| has_open_files));
        self.outputs.apply(node, holder);
    }

    /// The host's console sets the lights too, so they are left alone.
    fn apply_shared(&mut self, node: &Node) {
        let applied = self.behaviour.applied.as_ref().map(|applied| applied.0);
        let staying = applied.filter(|member| self.behaviour.changes.contains_key(member));
        let first = self.behaviour.changes.keys().next().copied();
        self.behaviour.apply(node, staying.or(first));
    }
}

/// One group of settings, and each member's changes to it.
struct Overlay {
    read: fn(BorrowedFd) -> Settings,
    /// The member whose settings are on the device, and the settings from before they were applied.
    applied: Option<(Member, Settings)>,
    /// What each member has changed.
    changes: BTreeMap<Member, Settings>,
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
    fn new(read: fn(BorrowedFd) -> Settings) -> Self {
        Self {
            read,
            applied: None,
            changes: BTreeMap::new(),
        }
    }

    /// Starts to track a member. The device is left alone for members that never change it.
    fn expect_changes(&mut self, member: Member) {
        self.changes.entry(member).or_default();
    }

    fn forget(&mut self, has_left: impl Fn(Member) -> bool) {
        self.changes.retain(|member, _| !has_left(*member));
    }

    /// Gives the device the settings of `user` or, with `None`, its original settings.
    fn apply(&mut self, node: &Node, user: Option<Member>) {
        let user = user.filter(|member| self.changes.contains_key(member));
        if user == self.applied.as_ref().map(|applied| applied.0) {
            return;
        }
        let last = self.applied.take();
        // If the device has gone, there is nothing to restore.
        let Ok(fd) = ioctls::open(node) else { return };
        if let Some((member, before)) = last {
            let now = (self.read)(fd.as_fd());
            write(fd.as_fd(), &difference(&now, &before));
            (self.changes.entry(member)).and_modify(|it| *it = difference(&before, &now));
        }
        if let Some(member) = user {
            self.applied = Some((member, (self.read)(fd.as_fd())));
            write(fd.as_fd(), &self.changes[&member]);
        }
    }
}
