// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Where a guest's files are, and whether the device could change hands now.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use devfile_ipc::arbiter::client::Member;
use devfile_ipc::arbiter::{Ownership, Request, SavedIoctl, client};
use devfile_node::{Medium, Node};
use devfile_table::model::Model;
use nix::fcntl::OFlag;

use super::context::Context;
use super::fair::Fair;
use crate::File;
use crate::cancel::Nudger;
use crate::hooks::NodeLock;

/// The shortest turn. A program's calls to set a device up should not each cost a switch.
const SLICE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Out,
    Arriving,
    In,
    Leaving,
}

/// Where a file is.
#[derive(Clone, Copy, PartialEq)]
pub enum Attachment {
    Attached,
    /// The real file is open, but neither used nor watched.
    Detached,
    Closed,
    /// It could not be restored.
    Dead,
}

pub struct FileState {
    pub file: Weak<File>,
    pub flags: OFlag,
    pub attachment: Attachment,
    /// In the model.
    pub state: u32,
    pub entered: Instant,
}

impl FileState {
    pub(super) fn new(file: &Arc<File>, flags: OFlag, attachment: Attachment) -> Self {
        Self {
            file: Arc::downgrade(file),
            flags,
            attachment,
            state: 0,
            entered: Instant::now(),
        }
    }

    pub(super) fn is_closing(&self) -> bool {
        self.file.strong_count() == 0
    }

    pub(super) fn is_waiting(&self) -> bool {
        matches!(self.attachment, Attachment::Detached | Attachment::Closed) && !self.is_closing()
    }

    pub(super) fn reusable_at(&self, model: &Model) -> Option<Instant> {
        let delay = model.states.get(self.state as usize)?.reusable_after_ms?;
        Some(self.entered + Duration::from_millis(delay.into()))
    }
}

/// A call that has passed the gate.
pub struct Running {
    pub serial: u64,
    pub nudger: Option<Nudger>,
    /// It can be interrupted, and made again.
    pub waits: bool,
}

pub struct State {
    /// `None` while it is away.
    pub node: Option<Arc<Node>>,
    /// The medium of the last node, if it had one.
    pub medium: Option<Medium>,
    /// The class's lock on the device, while the guest has files.
    pub node_lock: Option<Arc<dyn NodeLock>>,
    /// The steward has yet to close the files of a node that has gone.
    pub is_lost: bool,
    pub has_ended: bool,
    pub member: Option<Arc<Member>>,
    pub(super) fair: Option<Arc<Fair>>,

    pub ownership: Ownership,
    /// The last grant that has been given back.
    pub(super) released: u64,
    pub(super) has_asked: bool,
    /// When to ask again for calls that have been interrupted.
    pub(super) ask_at: Option<Instant>,
    /// A poll has been turned away as the turn was ending, too early to ask for the next.
    pub(super) is_polled: bool,
    pub(super) last_progress: Instant,

    pub phase: Phase,
    pub(super) arrived: Instant,
    /// A call has passed the gate in this turn.
    pub(super) has_served: bool,
    /// One has ended since the waiting guests were last told.
    pub(super) has_progressed: bool,
    /// The device lacks the guest's settings.
    pub(super) is_unrestored: bool,
    /// It may still have another guest's data.
    pub(super) is_unwiped: bool,
    pub(super) has_handoff_thread: bool,

    pub files: BTreeMap<u64, FileState>,
    pub(super) running: Vec<Running>,
    pub(super) waiters: usize,
    pub(super) pins: usize,
    pub(super) last_serial: u64,

    pub(super) context: Context,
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
            fair: None,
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
            is_unrestored: false,
            is_unwiped: false,
            has_handoff_thread: false,
            files: BTreeMap::new(),
            running: Vec::new(),
            waiters: 0,
            pins: 0,
            last_serial: 0,
            context: Context::default(),
            originals: Vec::new(),
        }
    }

    pub fn tell(&self, request: impl FnOnce(u32) -> Request) {
        if let Some(member) = &self.member {
            client::send(&request(member.id()));
        }
    }

    pub(super) fn is_given_turn(&self) -> bool {
        self.ownership.turn > Some(self.released)
    }

    pub(super) fn ask(&mut self) {
        self.ask_at = None;
        if !self.is_given_turn() && self.member.is_some() && !self.has_asked {
            self.has_asked = true;
            self.tell(Request::Want);
        }
    }

    /// The caller must unlock the state before it drops these.
    pub(super) fn files(&self, chosen: impl Fn(&FileState) -> bool) -> Vec<(u64, Arc<File>)> {
        let files = self
            .files
            .iter()
            .filter(|(_, file_state)| chosen(file_state));
        let files =
            files.filter_map(|(serial, file_state)| Some((*serial, file_state.file.upgrade()?)));
        files.collect()
    }

    /// Whether the guest has no other way left to reach the device.
    pub(super) fn is_last(&self, serial: u64) -> bool {
        let mut on = self
            .files
            .values()
            .filter(|it| it.attachment == Attachment::Attached);
        let own = self.files.get(&serial);
        own.is_some_and(|own| own.attachment == Attachment::Attached)
            && on.all(FileState::is_closing)
    }

    pub(super) fn is_unused(&self) -> bool {
        self.files.is_empty() && self.running.is_empty() && self.pins + self.waiters == 0
    }

    /// From when the device could be handed over, if nothing else happens.
    pub(super) fn reusable_at(&self, model: &Model) -> Option<Instant> {
        let is_owed_a_call = self.waiters > 0 && !self.has_served;
        if self.pins > 0 || is_owed_a_call || self.running.iter().any(|call| !call.waits) {
            return None;
        }
        let mut alive = self
            .files
            .values()
            .filter(|it| it.attachment != Attachment::Dead);
        alive.try_fold(self.arrived + SLICE, |latest, file_state| {
            Some(latest.max(file_state.reusable_at(model)?))
        })
    }
}
