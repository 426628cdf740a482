// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Identifies the medium in a block device, so that a changed medium is not mistaken for the old
//! one.

use serde::{Deserialize, Serialize};

/// The medium in a drive, which can be changed while the node stays.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Medium {
    /// The kernel's `diskseq`, which goes up with each new disk, card or loop file. 0 if there is
    /// none.
    pub sequence: u64,
    /// The boot id of the kernel that gave `sequence`.
    pub boot: String,
    /// The serial number. For removable media it is that of the drive.
    pub serial: Option<String>,
    pub is_removable: bool,
    /// A partition's first sector.
    pub start: Option<String>,
}

impl Medium {
    /// The properties of a disk that stay the same when it is replugged.
    pub fn label(&self) -> Vec<String> {
        let start = self.start.iter().map(|it| format!("from sector {it}"));
        self.serial.iter().cloned().chain(start).collect()
    }

    pub fn has_serial(&self) -> bool {
        self.serial.is_some()
    }

    /// Whether this medium is the same as `earlier`, so that requests meant for that may go to it.
    /// Sequence numbers are comparable only within one boot. Across boots, only a fixed disk with a
    /// serial number can be recognised.
    pub fn may_succeed(&self, earlier: &Self) -> bool {
        self.label() == earlier.label()
            && match self.boot == earlier.boot {
                true => self.sequence == earlier.sequence,
                false => self.has_serial() && !self.is_removable,
            }
    }
}
