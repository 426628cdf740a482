// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The messages between a worker and the arbiter, which decides which guest has each device.

pub mod client;
pub mod fair_counters;

use devfile_node::NodeKey;
use devfile_table::model::Sharing;
use serde::{Deserialize, Serialize};

/// The greatest weight that a guest can have on a concurrent device.
pub const MAX_WEIGHT: u32 = 1000;

/// A guest's id, which is unique among the daemons that may share a driver VM. One daemon's guests
/// get ascending ids as they are added.
pub type GuestId = u64;

/// A worker's number for a [`client::Member`]: its guest's registration for one device.
pub type MemberId = u32;

/// A guest's weight on concurrent devices, and whether it is in the foreground.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GuestPriority {
    pub guest: GuestId,
    pub weight: u32,
    pub foreground: bool,
}

/// An ioctl that has been saved, so that it can be replayed to restore a setting.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedIoctl {
    pub cmd: u32,
    pub arg: u64,
    /// The argument's buffers, in the order of the walk. A pointer in them is 0 for NULL, else 1.
    pub buffers: Vec<Vec<u8>>,
    /// Distinguishes settings that share an ioctl number.
    pub key: Vec<u64>,
    /// The position of the ioctl's rule in the state model.
    pub order: u32,
}

impl SavedIoctl {
    pub fn replaces(&self, other: &Self) -> bool {
        self.cmd == other.cmd && self.key == other.key
    }

    /// Roughly the bytes of memory that the saved call takes up.
    pub fn cost(&self) -> usize {
        let buffers = self.buffers.iter().map(|bytes| 32 + bytes.len());
        128 + 8 * self.key.len() + buffers.sum::<usize>()
    }
}

/// A message from a worker to the arbiter.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Registers a member for a node. Answered with a slot number, and for a concurrent device with
    /// the file of its [`fair_counters`].
    Join(MemberId, NodeKey, Sharing),
    Leave(MemberId),
    /// The member is about to open its first file. This locks out other daemons' guests, and on an
    /// exclusive device all other guests. Has an answer.
    Claim(MemberId),
    /// The member's last file has been closed. Has an answer.
    Unclaim(MemberId),
    /// The member is about to change an input device's settings. Has an answer.
    WillChange(MemberId),
    /// The chord has given an exclusive input device to the host, or with `false` back to the
    /// guest.
    Yield(MemberId, bool),
    /// Queues the member for the device.
    Want(MemberId),
    /// The member's turn has come, and its files have been switched to the device.
    Arrived(MemberId),
    /// The member gives the device up.
    Release(MemberId),
    /// The member that has the device cannot give it up yet, but is not idle.
    Progress(MemberId),
    /// The value that a setting had before any guest changed it.
    Original(MemberId, SavedIoctl),
    /// The chord was pressed. The number is the round from [`Ownership::chord`], so that a stale
    /// press is ignored.
    Chord(MemberId, u64),
    /// From an engine in a driver VM: the priority that its relay has sent. The arbiter replies
    /// with [`Notice::Switched`].
    SetPriority(GuestPriority),
    /// From a relay: its driver VM has brought this guest to the foreground.
    Foreground,
    /// The worker has acted on the user's command with this number.
    CommandDone(u64),
    /// Claims pages of a driver VM for this guest's windows, as offsets and lengths in the file
    /// that is sent with the request. Answered with a number for `Unmap`.
    Map(Vec<(u64, u64)>),
    /// Releases the pages of a `Map`. Has an answer.
    Unmap(u64),
}

/// The arbiter's current decision for one member. A slow worker gets only the latest value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ownership {
    /// The number of the current turn, while the member has the device.
    pub turn: Option<u64>,
    /// The device may still have another guest's settings or data.
    pub after_another: bool,
    /// The member must give the device up.
    pub wanted: bool,
    /// While the member waits for the device, this changes whenever a turn begins or the holder
    /// reports progress.
    pub progress: u64,
    /// Set if a chord would switch the foreground: the round to quote in [`Request::Chord`].
    pub chord: Option<u64>,
    /// The member must watch for the chord, even with no file open.
    pub watches: bool,
    /// The member's guest reads this input device through a hidraw node.
    pub is_read_raw: bool,
}

/// A message from the arbiter to a worker.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// The answer to a request: a number, or an errno.
    Answer(Result<u64, i32>),
    /// A `SetPriority` has taken effect, or with `false` has timed out.
    Switched(bool),
    /// A member's ownership has changed. A new turn comes with the device's original settings.
    Ownership(MemberId, Ownership, Vec<SavedIoctl>),
    /// The guest's priority, and the number of the user's last command.
    GuestPriority(GuestPriority, u64),
}
