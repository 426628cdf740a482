// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What is known of a node without opening it. A driver VM describes its nodes in the same way.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::sysfs;

/// The number under which a machine lists a node. A node that is plugged in again gets a new one.
pub type NodeKey = u32;

/// How a node came to be selected for forwarding.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    Path,
    /// As one of the nodes of a selected USB device.
    Usb,
    /// Through a `related` line of another node's spec.
    Related,
}

/// The facts about a node from which its spec is chosen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// The text of the `--device` option that selected the node, or a related node's path.
    pub path: PathBuf,
    pub origin: Origin,
    /// The kernel's name, such as `video0`.
    pub name: String,
    /// Empty for a node that sysfs does not know.
    pub subsystem: String,
    pub major: u32,
    pub minor: u32,
    /// Set for a hidraw node whose reports are also the events of an input device, such as
    /// keystrokes.
    #[serde(default)]
    pub is_raw_input: bool,
    /// The name of a second spec that the user must allow, because this node is safe to forward
    /// only together with a node of that class.
    #[serde(default)]
    pub required_class: Option<String>,
}

impl Description {
    /// Whether the file is a block special file, and not a character special file.
    pub fn is_block(&self) -> bool {
        self.subsystem == sysfs::BLOCK
    }

    /// The link in `/sys/dev` for the node's device number.
    pub fn numbered_link(&self) -> PathBuf {
        sysfs::numbered_link(self.is_block(), self.major, self.minor)
    }
}
