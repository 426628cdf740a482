// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Input devices: keeps a guest's keys from the host, switches between guests at a key chord, and
//! undoes a guest's settings.

mod calls;
mod capture;
mod chord;
mod chord_watcher;
mod ioctls;
mod queue;
mod settings;

use std::path::Path;

use devfile_engine::hooks::{Hooks, Target};
use devfile_node::{Description, Node, last_component};

pub use self::chord::Chord;
use crate::{Class, SettingsUndo, device_lock_name};

pub(crate) struct Evdev;

impl Class for Evdev {
    fn has(&self, node: &Description) -> bool {
        node.subsystem == "input" && node.name.starts_with("event")
    }

    fn lock_name(&self, node: &Node) -> Option<String> {
        Some(lock_name(node))
    }

    fn settings_undo(&self) -> Option<Box<dyn SettingsUndo>> {
        Some(Box::new(settings::InputSettings::new()))
    }

    /// A spec asks for these hooks with `escape input_events`.
    fn hooks(&self, target: &Target) -> Option<Box<dyn Hooks>> {
        target.policy.filter(|policy| policy.model.input_events)?;
        Some(Box::new(calls::EvdevHooks::default()))
    }
}

/// The event and hidraw nodes of one HID device give the same keystrokes, so they share one lock.
pub(crate) fn lock_name(node: &Node) -> String {
    let mut above = node.sysfs().into_iter().flat_map(Path::ancestors);
    match above.find(|it| it.join("report_descriptor").exists()) {
        Some(hid) => format!("vhost-devfile/hid/{}", last_component(hid)),
        None => device_lock_name(node),
    }
}
