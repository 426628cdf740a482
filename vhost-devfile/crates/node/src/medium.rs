// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tells one medium from the next in the same node.

use serde::{Deserialize, Serialize};

/// The medium in a drive, which can be changed while the node stays.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Medium {
    /// The kernel's count, which goes up with each new disk, card or loop file. 0 if it has none.
    pub sequence: u64,
    pub boot: String,
    /// For removable media, that of the drive.
    pub serial: Option<String>,
    pub is_removable: bool,
    /// A partition's first sector.
    pub start: Option<String>,
}

impl Medium {
    /// What a disk keeps when it is replugged.
    pub fn label(&self) -> Vec<String> {
        let start = self.start.iter().map(|it| format!("from sector {it}"));
        self.serial.iter().cloned().chain(start).collect()
    }

    pub fn has_serial(&self) -> bool {
        self.serial.is_some()
    }

    /// Whether requests that were meant for `earlier` may go to this one.
    pub fn may_succeed(&self, earlier: &Self) -> bool {
        self.label() == earlier.label()
            && match self.boot == earlier.boot {
                true => self.sequence == earlier.sequence,
                false => self.has_serial() && !self.is_removable,
            }
    }
}
