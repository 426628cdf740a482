// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The arbiter decides which guest has each device, and whose window has each page of a driver VM.
//! Workers are not trusted: none can make the arbiter's state grow without bound, or keep it
//! locked.

mod daemon_lock;
mod device;
mod pages;
mod server;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use devfile_base::sys::Locked;
use devfile_ipc::arbiter::{
    GuestId, GuestPriority, MAX_WEIGHT, MemberId, Notice, Ownership, Request,
};
use devfile_node::{Node, NodeKey};
use devfile_protocol::MAX_NODES;
use devfile_table::model::Sharing;
use nix::Result;
use nix::errno::Errno;

use self::device::{Device, MemberKey};
use self::pages::Pages;
pub use self::server::WorkerRegistration;
use super::inventory::Inventory;

/// The limit for one worker. It is above `MAX_NODES` because an unplugged node stays a member while
/// it has open files.
const MAX_MEMBERS: usize = 8 * MAX_NODES;

/// How long a switch of the foreground may take. A serial port must drain first.
const SWITCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Where the arbiter runs, which decides the requests that it accepts.
#[derive(Clone, Copy, PartialEq)]
pub enum ArbiterRole {
    /// Knows the guests, and shares the devices among them.
    Host,
    /// Knows the guests, and keeps each page of their driver VM in at most one window.
    Relay,
    /// Shares the devices, and learns of the guests from their relays.
    DriverVm,
}

struct Worker {
    guest: GuestId,
    /// Each member's device, and the `Ownership` that was last sent to the worker.
    members: BTreeMap<MemberId, (NodeKey, Ownership)>,
    last_sent: Option<(GuestPriority, u64)>,
    acked_command: u64,
}

#[derive(Default)]
struct State {
    weights: BTreeMap<GuestId, u32>,
    /// The guest that gets the input of foreground nodes. With `None`, this machine gets it.
    foreground: Option<GuestId>,
    /// Whether a chord can give the input to this machine. Not in a driver VM, where nobody types.
    host_can_be_foreground: bool,
    /// Counts the switches of the foreground, so that a chord that two workers report switches only
    /// once.
    round: u64,
    /// Counts the user's commands.
    command: u64,
    workers: BTreeMap<u64, Worker>,
    last_worker: u64,
    devices: BTreeMap<NodeKey, Device>,
}

pub struct Arbiter {
    role: ArbiterRole,
    /// `None` in a relay, which has no nodes of its own.
    inventory: Option<Arc<Inventory>>,
    state: Mutex<State>,
    changed: Condvar,
    pages: Mutex<Pages>,
}

/// The answer to a request: a number and perhaps a file. `None` if the request gets no answer.
pub type Answer = Option<Result<(u64, Option<Arc<File>>)>>;

impl State {
    /// The foreground after the next chord, or `None` if a chord would not change it.
    fn next_foreground(&self) -> Option<Option<GuestId>> {
        let members = self.devices.values().flat_map(|it| it.members.values());
        let followers = members.filter(|member| member.sharing == Sharing::Foreground);
        let mut candidates = BTreeSet::from_iter(followers.map(|member| Some(member.guest)));
        candidates.extend(self.host_can_be_foreground.then_some(None));
        candidates.remove(&self.foreground);
        let later = candidates
            .iter()
            .find(|candidate| **candidate > self.foreground);
        later.or(candidates.first()).copied()
    }

    fn switch_to(&mut self, guest: Option<GuestId>) {
        self.round += u64::from(self.foreground != guest);
        self.foreground = guest;
    }

    fn update_ownership(&mut self) {
        let chord = self.next_foreground().map(|_| self.round);
        let raw_readers = Vec::from_iter(self.devices.values().flat_map(Device::raw_readers));
        for device in self.devices.values_mut() {
            device.note_raw_readers(&raw_readers);
            device.update_ownership(self.foreground, chord);
        }
        // Keep up to `MAX_NODES` devices that have no members, because such a device still has its
        // last guest's settings, which the next guest must undo.
        let unused = self.devices.iter().filter(|it| it.1.members.is_empty());
        if let Some((&oldest, _)) = unused.rev().nth(MAX_NODES) {
            self.devices.remove(&oldest);
        }
    }

    fn priority(&self, guest: GuestId) -> GuestPriority {
        GuestPriority {
            guest,
            weight: self.weights.get(&guest).copied().unwrap_or(1),
            foreground: self.foreground == Some(guest),
        }
    }

    fn device(&mut self, worker: u64, member: MemberId) -> Result<&mut Device> {
        let members = &self.workers.get(&worker).ok_or(Errno::ENODEV)?.members;
        let (key, _) = members.get(&member).ok_or(Errno::ENODEV)?;
        self.devices.get_mut(key).ok_or(Errno::ENODEV)
    }

    fn has_notices(&self, serial: u64) -> bool {
        self.workers.get(&serial).is_none_or(|worker| {
            let is_stale = |(id, (key, last_sent)): (&MemberId, &(NodeKey, Ownership))| {
                self.devices[key].members[&(serial, *id)].ownership != *last_sent
            };
            worker.last_sent != Some((self.priority(worker.guest), self.command))
                || worker.members.iter().any(is_stale)
        })
    }

    fn has_switched(&self) -> bool {
        let mut devices = self.devices.values();
        devices.all(|device| device.has_switched(self.foreground))
    }

    /// Acts on a request about one of the worker's members.
    fn serve_member(&mut self, serial: u64, request: Request) -> Answer {
        let answer = |result: Result<()>| Some(result.map(|()| (0, None)));
        match request {
            Request::Claim(id) => {
                let device = self.device(serial, id);
                return answer(device.and_then(|it| it.open_first((serial, id))));
            }
            Request::Unclaim(id) => {
                let device = self.device(serial, id);
                return answer(device.map(|it| it.close_last((serial, id))));
            }
            Request::WillChange(id) => {
                let device = self.device(serial, id);
                return answer(device.map(|it| it.expect_changes((serial, id))));
            }
            Request::Leave(id) => {
                self.device(serial, id).ok()?.leave(|it| it == (serial, id));
                self.workers.get_mut(&serial)?.members.remove(&id);
            }
            Request::Want(id) => self.device(serial, id).ok()?.want((serial, id), true),
            Request::Release(id) => self.device(serial, id).ok()?.release((serial, id)),
            Request::Progress(id) => self.device(serial, id).ok()?.note_progress((serial, id)),
            Request::Original(id, setting) => {
                let device = self.device(serial, id).ok()?;
                device.note_original((serial, id), setting);
            }
            Request::Arrived(id) => {
                let members = &mut self.device(serial, id).ok()?.members;
                members.get_mut(&(serial, id))?.arrived = true;
            }
            Request::Yield(id, has_yielded) => {
                let members = &mut self.device(serial, id).ok()?.members;
                members.get_mut(&(serial, id))?.has_yielded = has_yielded;
            }
            Request::Chord(id, round) => {
                let member = self.device(serial, id).ok()?.members.get(&(serial, id))?;
                let it = member.ownership;
                if it.chord == Some(round) && (it.watches || it.turn.is_some()) {
                    self.switch_to(self.next_foreground()?);
                }
            }
            _ => {}
        }
        None
    }

    fn join(
        &mut self,
        (serial, id): MemberKey,
        key: NodeKey,
        node: Option<Arc<Node>>,
        sharing: Sharing,
    ) -> Answer {
        let worker = self.workers.get_mut(&serial)?;
        if worker.members.len() >= MAX_MEMBERS || worker.members.contains_key(&id) {
            return Some(Err(Errno::ENFILE));
        }
        let device = self.devices.entry(key).or_default();
        device.node = node.or(device.node.take());
        let joined = device.join((serial, id), worker.guest, sharing);
        Some(joined.map(|(slot, counters)| {
            worker.members.insert(id, (key, Ownership::default()));
            (slot as u64, counters)
        }))
    }

    fn set_priority(&mut self, serial: u64, priority: GuestPriority) -> Option<()> {
        let worker = self.workers.get_mut(&serial)?;
        if worker.members.is_empty() {
            self.weights.remove(&worker.guest);
            worker.guest = priority.guest;
        }
        let guest = worker.guest;
        self.weights
            .insert(guest, priority.weight.clamp(1, MAX_WEIGHT));
        if priority.foreground || self.foreground == Some(guest) {
            self.switch_to(priority.foreground.then_some(guest));
        }
        Some(())
    }
}

impl Arbiter {
    pub fn new(role: ArbiterRole, inventory: Option<Arc<Inventory>>) -> Arc<Self> {
        let state = State {
            host_can_be_foreground: role == ArbiterRole::Host,
            ..State::default()
        };
        Arc::new(Self {
            role,
            inventory,
            state: Mutex::new(state),
            changed: Condvar::new(),
            pages: Mutex::default(),
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.locked();
        let result = change(&mut state);
        state.update_ownership();
        self.changed.notify_all();
        result
    }

    fn wait_until(&self, done: impl Fn(&State) -> bool) -> bool {
        let state = self.state.locked();
        let wait = self
            .changed
            .wait_timeout_while(state, SWITCH_TIMEOUT, |state| !done(state));
        !wait.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// The first guest starts in the foreground.
    pub fn add_guest(&self, guest: GuestId, weight: u32) {
        self.change(|state| {
            if state.weights.is_empty() {
                state.switch_to(Some(guest));
            }
            state.weights.insert(guest, weight);
        });
    }

    /// If the guest was in the foreground, no other guest takes its place: keys that were being
    /// typed for it must not reach another guest.
    pub fn remove_guest(&self, guest: GuestId) {
        self.change(|state| {
            state.weights.remove(&guest);
            state.switch_to(state.foreground.filter(|&it| it != guest));
        });
    }

    pub fn priority(&self, guest: GuestId) -> GuestPriority {
        self.state.locked().priority(guest)
    }

    pub fn set_weight(&self, guest: GuestId, weight: u32) -> bool {
        self.command(|state| {
            let known = state.weights.entry(guest);
            known.and_modify(|known| *known = weight);
        })
    }

    pub fn bring_to_foreground(&self, guest: Option<GuestId>) -> bool {
        self.command(|state| state.switch_to(guest))
    }

    /// Makes a change that the user asked for, and waits until all workers have acted on it.
    /// Returns `false` on a timeout.
    fn command(&self, change: impl FnOnce(&mut State)) -> bool {
        let number = self.change(|state| {
            change(state);
            state.command += 1;
            state.command
        });
        self.wait_until(|state| {
            state.has_switched() && state.workers.values().all(|it| it.acked_command >= number)
        })
    }

    /// Returns the worker's serial number. `guest` is `None` in a driver VM, where the relay names
    /// the guest later.
    fn add_worker(&self, guest: Option<GuestId>) -> u64 {
        self.change(|state| {
            state.last_worker += 1;
            let worker = Worker {
                guest: guest.unwrap_or(state.last_worker),
                members: BTreeMap::new(),
                last_sent: None,
                acked_command: state.command,
            };
            state.workers.insert(state.last_worker, worker);
            state.last_worker
        })
    }

    fn remove_worker(&self, serial: u64) {
        self.change(|state| {
            let worker = state.workers.remove(&serial);
            if let Some(worker) = worker.filter(|_| self.role == ArbiterRole::DriverVm) {
                state.weights.remove(&worker.guest);
            }
            for device in state.devices.values_mut() {
                device.leave(|(worker, _)| worker == serial);
            }
        });
        self.pages.locked().release_all(serial);
    }

    fn serve(&self, serial: u64, request: Request, file: Option<File>) -> Answer {
        match (request, self.role) {
            (Request::Map(runs), ArbiterRole::Relay) => {
                let mut pages = self.pages.locked();
                // A request can still be in flight after its worker has been removed.
                self.state.locked().workers.get(&serial)?;
                let claim = file.ok_or(Errno::EMFILE);
                let claim = claim.and_then(|file| pages.claim(serial, file, &runs));
                Some(claim.map(|number| (number, None)))
            }
            (Request::Unmap(number), ArbiterRole::Relay) => {
                self.pages.locked().release(serial, number);
                Some(Ok((0, None)))
            }
            (Request::Foreground, ArbiterRole::Relay) => self.change(|state| {
                state.switch_to(Some(state.workers.get(&serial)?.guest));
                None
            }),
            (Request::SetPriority(priority), ArbiterRole::DriverVm) => {
                self.change(|state| state.set_priority(serial, priority));
                None
            }
            (Request::CommandDone(number), _) => self.change(|state| {
                state.workers.get_mut(&serial)?.acked_command = number;
                None
            }),
            (Request::Join(id, key, sharing), ArbiterRole::Host | ArbiterRole::DriverVm) => {
                let node = self.inventory.as_ref().and_then(|it| it.node(key));
                self.change(|state| state.join((serial, id), key, node, sharing))
            }
            (request, _) => self.change(|state| state.serve_member(serial, request)),
        }
    }

    /// Returns `false` if the switch of the foreground has not finished in time.
    fn wait_for_switch(&self) -> bool {
        self.wait_until(State::has_switched)
    }

    /// Waits until there are notices for the worker. Returns `false` once it has been removed.
    fn wait_for_notices(&self, serial: u64) -> bool {
        let has_notices = |state: &State| state.has_notices(serial);
        let state = self.state.locked_when(&self.changed, has_notices);
        state.workers.contains_key(&serial)
    }

    /// Returns the changes that the worker has not been sent yet, and marks them as sent.
    fn take_notices(&self, serial: u64) -> Vec<Notice> {
        let mut state = self.state.locked();
        let Some(guest) = state.workers.get(&serial).map(|worker| worker.guest) else {
            return Vec::new();
        };
        let (priority, command) = (state.priority(guest), state.command);
        let State {
            workers, devices, ..
        } = &mut *state;
        let mut notices = Vec::new();
        if let Some(worker) = workers.get_mut(&serial) {
            for (&id, (key, last_sent)) in &mut worker.members {
                let device = &devices[key];
                let now = device.members[&(serial, id)].ownership;
                let is_new_turn = now.turn.is_some() && now.turn != last_sent.turn;
                let originals = is_new_turn.then(|| device.originals.clone());
                if std::mem::replace(last_sent, now) != now {
                    notices.push(Notice::Ownership(id, now, originals.unwrap_or_default()));
                }
            }
            if worker.last_sent.replace((priority, command)) != Some((priority, command)) {
                notices.push(Notice::GuestPriority(priority, command));
            }
        }
        notices
    }
}
