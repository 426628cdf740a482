// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Where a guest's files are, and whether the device could change hands now.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use devfile_spec::model::Model;
use nix::fcntl::OFlag;

use super::capture::Capture;
use super::context::Context;
use super::fair::Fair;
use super::input::Input;
use super::watcher::Watcher;
use crate::engine::File;
use crate::engine::cancel::Nudger;
use crate::node::Node;
use crate::node::disk::Medium;
use crate::node::evdev::Codes;
use crate::node::hold::Hold;
use crate::sharing::client::{self, Member};
use crate::sharing::{Request, Saved, Standing};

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
pub enum Place {
    On,
    /// The real file is open, but neither used nor watched.
    Aside,
    Closed,
    /// It could not be restored.
    Dead,
}

pub struct Tenant {
    pub file: Weak<File>,
    pub flags: OFlag,
    pub place: Place,
    /// In the model.
    pub state: u32,
    pub entered: Instant,
    pub input: Input,
}

impl Tenant {
    pub fn new(file: &Arc<File>, flags: OFlag, place: Place) -> Self {
        Self {
            file: Arc::downgrade(file),
            flags,
            place,
            state: 0,
            entered: Instant::now(),
            input: Input::default(),
        }
    }

    pub fn is_closing(&self) -> bool {
        self.file.strong_count() == 0
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.place, Place::Aside | Place::Closed) && !self.is_closing()
    }

    pub fn reusable_at(&self, model: &Model) -> Option<Instant> {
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
    /// That of the last node, if it was a disk.
    pub medium: Option<Medium>,
    /// On the disk that the node leads to, while the guest has files.
    pub hold: Option<Arc<Hold>>,
    /// The steward has yet to close the files of a node that has gone.
    pub is_lost: bool,
    pub has_ended: bool,
    pub member: Option<Arc<Member>>,
    pub fair: Option<Arc<Fair>>,

    pub standing: Standing,
    /// The last grant that has been given back.
    pub released: u64,
    pub has_asked: bool,
    /// When to ask again for calls that have been interrupted.
    pub ask_at: Option<Instant>,
    /// A poll has been turned away as the turn was ending, too early to ask for the next.
    pub is_polled: bool,
    pub last_progress: Instant,

    pub phase: Phase,
    pub arrived: Instant,
    /// A call has passed the gate in this turn.
    pub has_served: bool,
    /// One has ended since the waiting guests were last told.
    pub has_progressed: bool,
    /// The device lacks the guest's settings.
    pub is_unrestored: bool,
    /// It may still have another guest's data.
    pub is_unwiped: bool,
    pub has_steward: bool,

    pub tenants: BTreeMap<u64, Tenant>,
    pub running: Vec<Running>,
    pub waiters: usize,
    pub pins: usize,
    pub last_serial: u64,

    pub context: Context,
    pub originals: Vec<Saved>,
    /// Keys that were pressed for another machine, and may still be down.
    pub stale_keys: Codes,
    pub watcher: Option<Watcher>,
    pub capture: Option<Capture>,
    /// The arbiter knows that the guest changes this input device.
    pub has_announced_changes: bool,
}

impl State {
    pub fn new() -> Self {
        Self {
            node: None,
            medium: None,
            hold: None,
            is_lost: false,
            has_ended: false,
            member: None,
            fair: None,
            standing: Standing::default(),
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
            has_steward: false,
            tenants: BTreeMap::new(),
            running: Vec::new(),
            waiters: 0,
            pins: 0,
            last_serial: 0,
            context: Context::default(),
            originals: Vec::new(),
            stale_keys: Codes::default(),
            watcher: None,
            capture: None,
            has_announced_changes: false,
        }
    }

    pub fn tell(&self, request: impl FnOnce(u32) -> Request) {
        if let Some(member) = &self.member {
            client::tell(&request(member.id()));
        }
    }

    pub fn is_granted(&self) -> bool {
        self.standing.grant > Some(self.released)
    }

    pub fn ask(&mut self) {
        self.ask_at = None;
        if !self.is_granted() && self.member.is_some() && !self.has_asked {
            self.has_asked = true;
            self.tell(Request::Want);
        }
    }

    /// The caller must unlock the state before it drops these.
    pub fn files(&self, chosen: impl Fn(&Tenant) -> bool) -> Vec<(u64, Arc<File>)> {
        let tenants = self.tenants.iter().filter(|(_, tenant)| chosen(tenant));
        let files = tenants.filter_map(|(serial, tenant)| Some((*serial, tenant.file.upgrade()?)));
        files.collect()
    }

    /// Whether the guest has no other way left to reach the device.
    pub fn is_last(&self, serial: u64) -> bool {
        let mut on = self.tenants.values().filter(|it| it.place == Place::On);
        let own = self.tenants.get(&serial);
        own.is_some_and(|own| own.place == Place::On) && on.all(Tenant::is_closing)
    }

    pub fn is_unused(&self) -> bool {
        self.tenants.is_empty() && self.running.is_empty() && self.pins + self.waiters == 0
    }

    /// From when the device could be handed over, if nothing else happens.
    pub fn reusable_at(&self, model: &Model) -> Option<Instant> {
        let is_owed_a_call = self.waiters > 0 && !self.has_served;
        if self.pins > 0 || is_owed_a_call || self.running.iter().any(|call| !call.waits) {
            return None;
        }
        let mut alive = self.tenants.values().filter(|it| it.place != Place::Dead);
        alive.try_fold(self.arrived + SLICE, |latest, tenant| {
            Some(latest.max(tenant.reusable_at(model)?))
        })
    }
}
