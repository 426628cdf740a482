// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The mutable state of a share: whether the guest has the device, where its files are, and whether
//! the device could change hands now.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use devfile_ipc::arbiter::client::Member;
use devfile_ipc::arbiter::{Ownership, Request, SavedIoctl, client};
use devfile_node::{Medium, Node};
use devfile_table::model::Model;
use nix::fcntl::OFlag;

use super::context::Context;
use super::fair_queue::FairQueue;
use crate::File;
use crate::cancel::Preempter;
use crate::hooks::NodeLock;

/// The shortest turn. Without it, each of a program's calls to set a device up could cost a
/// handoff.
const MIN_TURN: Duration = Duration::from_millis(50);

/// Where the guest is in the cycle of getting the device and giving it up.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Out,
    Arriving,
    In,
    Leaving,
}

/// Whether a file is on the device.
#[derive(Clone, Copy, PartialEq)]
pub enum Attachment {
    Attached,
    /// The real file is open, but neither used nor watched.
    Detached,
    /// The real file is closed, and is reopened when the guest next has the device.
    Closed,
    /// The file could not be restored, so its calls fail.
    Dead,
}

/// What a share knows of one of the guest's files.
pub struct FileState {
    pub file: Weak<File>,
    pub(super) flags: OFlag,
    pub attachment: Attachment,
    /// The index of the file's state in the state model.
    pub(super) model_state: u32,
    /// When the file entered that state.
    pub(super) entered: Instant,
}

impl FileState {
    pub(super) fn new(file: &Arc<File>, flags: OFlag, attachment: Attachment) -> Self {
        Self {
            file: Arc::downgrade(file),
            flags,
            attachment,
            model_state: 0,
            entered: Instant::now(),
        }
    }

    pub(super) fn is_closing(&self) -> bool {
        self.file.strong_count() == 0
    }

    pub(super) fn awaits_attach(&self) -> bool {
        matches!(self.attachment, Attachment::Detached | Attachment::Closed) && !self.is_closing()
    }

    /// When the device can be taken from this file, or `None` if the file's state is not reusable.
    pub(super) fn reusable_at(&self, model: &Model) -> Option<Instant> {
        let delay = model
            .states
            .get(self.model_state as usize)?
            .reusable_after_ms?;
        Some(self.entered + Duration::from_millis(delay.into()))
    }
}

/// A call that has been admitted, and has not ended.
pub(super) struct Running {
    pub serial: u64,
    pub preempter: Option<Preempter>,
    /// The call may block for ever, and can be interrupted and repeated.
    pub waits: bool,
}

pub struct State {
    /// `None` while the node is away.
    pub node: Option<Arc<Node>>,
    /// The medium that the node had when it was last attached, if any.
    pub medium: Option<Medium>,
    /// The class's lock on the device, while the guest has files.
    pub node_lock: Option<Arc<dyn NodeLock>>,
    /// The node has gone, and the handoff thread has yet to close its files.
    pub is_lost: bool,
    /// The node has gone for good, or the guest has.
    pub has_ended: bool,
    /// The share's registration with the arbiter.
    pub member: Option<Arc<Member>>,
    pub(super) fair_queue: Option<Arc<FairQueue>>,

    /// The arbiter's latest decision.
    pub ownership: Ownership,
    /// The number of the last turn that the guest has given back.
    pub(super) released: u64,
    pub(super) has_asked: bool,
    /// When to ask for another turn, on behalf of calls and polls that the last handoff
    /// interrupted.
    pub(super) ask_at: Option<Instant>,
    /// A poll was refused admission while the turn was ending, when it was too early to ask for the
    /// next.
    pub(super) is_polled: bool,
    pub(super) last_progress: Instant,

    pub phase: Phase,
    pub(super) arrived: Instant,
    /// A call has been admitted in this turn.
    pub(super) has_served: bool,
    /// A call has ended since the waiting guests were last told of progress.
    pub(super) has_progressed: bool,
    /// The guest's settings have yet to be applied to the device.
    pub(super) needs_restore: bool,
    /// The device may still hold another guest's data, so the `on arrival` calls are due.
    pub(super) needs_wipe: bool,
    pub(super) has_handoff_thread: bool,

    /// The guest's files, by serial number.
    pub files: BTreeMap<u64, FileState>,
    pub(super) running: Vec<Running>,
    pub(super) waiters: usize,
    pub(super) turn_guards: usize,
    pub(super) last_serial: u64,

    pub(super) context: Context,
    /// The values that settings had before any guest changed them, as the arbiter has sent them.
    pub(super) originals: Vec<SavedIoctl>,
}

impl State {
    pub(super) fn new() -> Self {
        Self {
            node: None,
            medium: None,
            node_lock: None,
            is_lost: false,
            has_ended: false,
            member: None,
            fair_queue: None,
            ownership: Ownership::default(),
            released: 0,
            has_asked: false,
            ask_at: None,
            is_polled: false,
            last_progress: Instant::now(),
            phase: Phase::Out,
            arrived: Instant::now(),
            has_served: false,
            has_progressed: false,
            needs_restore: false,
            needs_wipe: false,
            has_handoff_thread: false,
            files: BTreeMap::new(),
            running: Vec::new(),
            waiters: 0,
            turn_guards: 0,
            last_serial: 0,
            context: Context::default(),
            originals: Vec::new(),
        }
    }

    pub fn tell_arbiter(&self, request: impl FnOnce(u32) -> Request) {
        if let Some(member) = &self.member {
            client::send(&request(member.id()));
        }
    }

    pub(super) fn is_given_turn(&self) -> bool {
        self.ownership.turn > Some(self.released)
    }

    pub(super) fn ask_for_turn(&mut self) {
        self.ask_at = None;
        if !self.is_given_turn() && self.member.is_some() && !self.has_asked {
            self.has_asked = true;
            self.tell_arbiter(Request::Want);
        }
    }

    /// The open files that are `chosen`, with their serial numbers. The caller must unlock the
    /// state before it drops them.
    pub(super) fn files_where(&self, chosen: impl Fn(&FileState) -> bool) -> Vec<(u64, Arc<File>)> {
        let files = self
            .files
            .iter()
            .filter(|(_, file_state)| chosen(file_state));
        let files =
            files.filter_map(|(serial, file_state)| Some((*serial, file_state.file.upgrade()?)));
        files.collect()
    }

    /// Whether the file `serial`, which is being closed, is the guest's last on the device.
    pub(super) fn is_last(&self, serial: u64) -> bool {
        let mut attached = self
            .files
            .values()
            .filter(|it| it.attachment == Attachment::Attached);
        let file = self.files.get(&serial);
        file.is_some_and(|file| file.attachment == Attachment::Attached)
            && attached.all(FileState::is_closing)
    }

    pub(super) fn is_unused(&self) -> bool {
        self.files.is_empty() && self.running.is_empty() && self.turn_guards + self.waiters == 0
    }

    /// The earliest time at which the device could be handed over if nothing changes, or `None` if
    /// it is in use.
    pub(super) fn reusable_at(&self, model: &Model) -> Option<Instant> {
        let awaits_first_call = self.waiters > 0 && !self.has_served;
        if self.turn_guards > 0 || awaits_first_call || self.running.iter().any(|call| !call.waits)
        {
            return None;
        }
        let mut alive = self
            .files
            .values()
            .filter(|it| it.attachment != Attachment::Dead);
        alive.try_fold(self.arrived + MIN_TURN, |latest, file_state| {
            Some(latest.max(file_state.reusable_at(model)?))
        })
    }
}
