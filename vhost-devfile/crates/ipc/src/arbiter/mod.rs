// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a worker and the arbiter say to each other.

pub mod client;
pub mod fair_counters;

use devfile_node::NodeKey;
use devfile_table::model::Sharing;
use serde::{Deserialize, Serialize};

/// The greatest weight that a guest can have on a concurrent device.
pub const MAX_WEIGHT: u32 = 1000;

/// Unique among the daemons that may share a driver VM. A daemon's own ascend as they are added.
pub type GuestId = u64;

/// A worker's number for its part in one device.
pub type MemberId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GuestPriority {
    pub guest: GuestId,
    pub weight: u32,
    pub foreground: bool,
}

/// An ioctl that can be made again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedIoctl {
    pub cmd: u32,
    pub arg: u64,
    /// In the order of the walk. A pointer in them is 0 or 1.
    pub buffers: Vec<Vec<u8>>,
    /// Tells it from other calls with this number.
    pub key: Vec<u64>,
    /// Its rule's place in the model.
    pub order: u32,
}

impl SavedIoctl {
    pub fn replaces(&self, other: &Self) -> bool {
        self.cmd == other.cmd && self.key == other.key
    }

    /// Roughly the memory that it takes.
    pub fn cost(&self) -> usize {
        let buffers = self.buffers.iter().map(|bytes| 32 + bytes.len());
        128 + 8 * self.key.len() + buffers.sum::<usize>()
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Is answered with a slot, and for a concurrent device with its [`super::counters`].
    Join(MemberId, NodeKey, Sharing),
    Leave(MemberId),
    /// The member is about to open its first file. This keeps other daemons' guests out, and on an
    /// exclusive device all others. Is answered.
    Claim(MemberId),
    /// Its last file is closed. Is answered.
    Unclaim(MemberId),
    /// The member is about to change an input device's settings. Is answered.
    WillChange(MemberId),
    /// The chord has given an exclusive input device to the host, or with `false` back.
    Yield(MemberId, bool),
    /// Queues the member for the device.
    Want(MemberId),
    /// The guest's files are on the device that it has been granted.
    Arrived(MemberId),
    Release(MemberId),
    /// The holder cannot give the device up, but is not idle.
    Progress(MemberId),
    /// What a setting was before any guest changed it.
    Original(MemberId, SavedIoctl),
    /// The chord was pressed in this round.
    Chord(MemberId, u64),
    /// From an engine in a driver VM: what its relay has said. Is followed by [`Notice::Switched`].
    SetPriority(GuestPriority),
    /// From a relay: its driver VM has brought this guest to the foreground.
    Foreground,
    /// The worker has acted on the command with this number.
    CommandDone(u64),
    /// Offsets and lengths in the file that comes along. Is answered with a number for `Unmap`.
    Map(Vec<(u64, u64)>),
    /// Is answered.
    Unmap(u64),
}

/// How things stand for a member. A slow worker gets only the latest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ownership {
    /// Counts the grants. Set while the member has the device.
    pub turn: Option<u64>,
    /// The device may still have another guest's settings or data.
    pub after_another: bool,
    /// The member is to give it up.
    pub wanted: bool,
    /// Changes while the member waits, whenever that may be getting it somewhere.
    pub progress: u64,
    /// The number of the round, if a chord would switch.
    pub chord: Option<u64>,
    /// The member is to look out for the chord, even with no file open.
    pub watches: bool,
    /// Its guest reads this input device through a hidraw node.
    pub is_read_raw: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// A number, or an errno.
    Answer(Result<u64, i32>),
    /// A `SetPriority` has had its effect, or with `false` has not in time.
    Switched(bool),
    /// With a new grant come the original settings.
    Ownership(MemberId, Ownership, Vec<SavedIoctl>),
    /// With the number of the user's last command.
    GuestPriority(GuestPriority, u64),
}
