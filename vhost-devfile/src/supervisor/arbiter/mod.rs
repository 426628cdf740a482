// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The supervisor's books of guests, devices and pages. No worker is trusted, and none can make
//! them grow or keep them locked.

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

use self::device::{Device, Name};
use self::pages::Pages;
pub use self::server::Attendance;
use super::inventory::Inventory;

/// Nodes that have gone stay members while they have files.
const MAX_MEMBERS: usize = 8 * MAX_NODES;

/// How long a switch may take. A serial port drains first.
const SWITCH_PATIENCE: Duration = Duration::from_secs(5);

/// Which of its tasks the arbiter has.
#[derive(Clone, Copy, PartialEq)]
pub enum Duty {
    /// It knows the guests, and has their devices.
    Host,
    /// It knows the guests, and keeps the pages of their driver VM apart.
    Relay,
    /// It has the devices, and hears of the guests from their relays.
    DriverVm,
}

struct Worker {
    guest: GuestId,
    /// Each member's device, and what the worker was last told of it.
    members: BTreeMap<MemberId, (NodeKey, Ownership)>,
    told: Option<(GuestPriority, u64)>,
    obeyed: u64,
}

#[derive(Default)]
struct Books {
    weights: BTreeMap<GuestId, u32>,
    /// With none, input stays with this machine.
    foreground: Option<GuestId>,
    /// Whether a chord can lead there. Nobody types on a driver VM.
    stops_at_host: bool,
    /// Counts the switches, so that a chord that two workers see makes one.
    round: u64,
    /// Counts the user's commands.
    command: u64,
    workers: BTreeMap<u64, Worker>,
    last_worker: u64,
    devices: BTreeMap<NodeKey, Device>,
}

pub struct Arbiter {
    duty: Duty,
    /// A relay has none.
    inventory: Option<Arc<Inventory>>,
    books: Mutex<Books>,
    changed: Condvar,
    pages: Mutex<Pages>,
}

/// A number and a file, for a request that is answered.
pub type Answer = Option<Result<(u64, Option<Arc<File>>)>>;

impl Books {
    /// What a chord makes the foreground, if it changes that.
    fn next_stop(&self) -> Option<Option<GuestId>> {
        let members = self.devices.values().flat_map(|it| it.members.values());
        let followers = members.filter(|member| member.sharing == Sharing::Foreground);
        let mut stops = BTreeSet::from_iter(followers.map(|member| Some(member.guest)));
        stops.extend(self.stops_at_host.then_some(None));
        stops.remove(&self.foreground);
        let later = stops.iter().find(|stop| **stop > self.foreground);
        later.or(stops.first()).copied()
    }

    fn switch_to(&mut self, guest: Option<GuestId>) {
        self.round += u64::from(self.foreground != guest);
        self.foreground = guest;
    }

    fn settle(&mut self) {
        let chord = self.next_stop().map(|_| self.round);
        let raw_readers = Vec::from_iter(self.devices.values().flat_map(Device::raw_readers));
        for device in self.devices.values_mut() {
            device.note_raw_readers(&raw_readers);
            device.settle(self.foreground, chord);
        }
        // A device that no guest has now still has the last one's settings.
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

    fn has_news(&self, serial: u64) -> bool {
        self.workers.get(&serial).is_none_or(|worker| {
            let is_stale = |(id, (key, told)): (&MemberId, &(NodeKey, Ownership))| {
                self.devices[key].members[&(serial, *id)].ownership != *told
            };
            worker.told != Some((self.priority(worker.guest), self.command))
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
                return answer(
                    self.device(serial, id)
                        .and_then(|it| it.open_first((serial, id))),
                );
            }
            Request::Unclaim(id) => {
                return answer(
                    self.device(serial, id)
                        .map(|it| it.close_last((serial, id))),
                );
            }
            Request::WillChange(id) => {
                return answer(
                    self.device(serial, id)
                        .map(|it| it.expect_changes((serial, id))),
                );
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
                    self.switch_to(self.next_stop()?);
                }
            }
            _ => {}
        }
        None
    }

    fn join(
        &mut self,
        (serial, id): Name,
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
    pub fn new(duty: Duty, inventory: Option<Arc<Inventory>>) -> Arc<Self> {
        let books = Books {
            stops_at_host: duty == Duty::Host,
            ..Books::default()
        };
        Arc::new(Self {
            duty,
            inventory,
            books: Mutex::new(books),
            changed: Condvar::new(),
            pages: Mutex::default(),
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Books) -> T) -> T {
        let mut books = self.books.locked();
        let result = change(&mut books);
        books.settle();
        self.changed.notify_all();
        result
    }

    fn wait_until(&self, done: impl Fn(&Books) -> bool) -> bool {
        let books = self.books.locked();
        let wait = self
            .changed
            .wait_timeout_while(books, SWITCH_PATIENCE, |books| !done(books));
        !wait.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// The first guest starts in the foreground.
    pub fn add_guest(&self, guest: GuestId, weight: u32) {
        self.change(|books| {
            if books.weights.is_empty() {
                books.switch_to(Some(guest));
            }
            books.weights.insert(guest, weight);
        });
    }

    /// What was being typed for it is not for another, so none takes its place in the foreground.
    pub fn remove_guest(&self, guest: GuestId) {
        self.change(|books| {
            books.weights.remove(&guest);
            books.switch_to(books.foreground.filter(|&it| it != guest));
        });
    }

    pub fn priority(&self, guest: GuestId) -> GuestPriority {
        self.books.locked().priority(guest)
    }

    pub fn set_weight(&self, guest: GuestId, weight: u32) -> bool {
        self.command(|books| {
            let known = books.weights.entry(guest);
            known.and_modify(|known| *known = weight);
        })
    }

    pub fn bring_to_foreground(&self, guest: Option<GuestId>) -> bool {
        self.command(|books| books.switch_to(guest))
    }

    /// Returns once it has had its effect, or `false` if a worker has not answered.
    fn command(&self, change: impl FnOnce(&mut Books)) -> bool {
        let number = self.change(|books| {
            change(books);
            books.command += 1;
            books.command
        });
        self.wait_until(|books| {
            books.has_switched() && books.workers.values().all(|it| it.obeyed >= number)
        })
    }

    /// Returns the worker's serial number. In a driver VM its guest is not known yet.
    fn admit(&self, guest: Option<GuestId>) -> u64 {
        self.change(|books| {
            books.last_worker += 1;
            let worker = Worker {
                guest: guest.unwrap_or(books.last_worker),
                members: BTreeMap::new(),
                told: None,
                obeyed: books.command,
            };
            books.workers.insert(books.last_worker, worker);
            books.last_worker
        })
    }

    fn dismiss(&self, serial: u64) {
        self.change(|books| {
            let worker = books.workers.remove(&serial);
            if let Some(worker) = worker.filter(|_| self.duty == Duty::DriverVm) {
                books.weights.remove(&worker.guest);
            }
            for device in books.devices.values_mut() {
                device.leave(|(worker, _)| worker == serial);
            }
        });
        self.pages.locked().release_all(serial);
    }

    fn serve(&self, serial: u64, request: Request, file: Option<File>) -> Answer {
        match (request, self.duty) {
            (Request::Map(runs), Duty::Relay) => {
                let mut pages = self.pages.locked();
                // A request can still be on its way when its worker has been dismissed.
                self.books.locked().workers.get(&serial)?;
                let claim = file.ok_or(Errno::EMFILE);
                let claim = claim.and_then(|file| pages.claim(serial, file, &runs));
                Some(claim.map(|number| (number, None)))
            }
            (Request::Unmap(number), Duty::Relay) => {
                self.pages.locked().release(serial, number);
                Some(Ok((0, None)))
            }
            (Request::Foreground, Duty::Relay) => self.change(|books| {
                books.switch_to(Some(books.workers.get(&serial)?.guest));
                None
            }),
            (Request::SetPriority(priority), Duty::DriverVm) => {
                self.change(|books| books.set_priority(serial, priority));
                None
            }
            (Request::Obeyed(number), _) => self.change(|books| {
                books.workers.get_mut(&serial)?.obeyed = number;
                None
            }),
            (Request::Join(id, key, sharing), Duty::Host | Duty::DriverVm) => {
                let node = self.inventory.as_ref().and_then(|it| it.node(key));
                self.change(|books| books.join((serial, id), key, node, sharing))
            }
            (request, _) => self.change(|books| books.serve_member(serial, request)),
        }
    }

    /// Returns `false` if the foreground has not settled in time.
    fn wait_for_switch(&self) -> bool {
        self.wait_until(Books::has_switched)
    }

    /// Returns `false` once the worker has been dismissed.
    fn wait_for_news(&self, serial: u64) -> bool {
        let has_news = |books: &Books| books.has_news(serial);
        let books = self.books.locked_when(&self.changed, has_news);
        books.workers.contains_key(&serial)
    }

    /// What the worker has yet to be told.
    fn take_news(&self, serial: u64) -> Vec<Notice> {
        let mut books = self.books.locked();
        let Some(guest) = books.workers.get(&serial).map(|worker| worker.guest) else {
            return Vec::new();
        };
        let (priority, command) = (books.priority(guest), books.command);
        let Books {
            workers, devices, ..
        } = &mut *books;
        let mut news = Vec::new();
        if let Some(worker) = workers.get_mut(&serial) {
            for (&id, (key, told)) in &mut worker.members {
                let device = &devices[key];
                let now = device.members[&(serial, id)].ownership;
                let is_new_turn = now.turn.is_some() && now.turn != told.turn;
                let originals = is_new_turn.then(|| device.originals.clone());
                if std::mem::replace(told, now) != now {
                    news.push(Notice::Ownership(id, now, originals.unwrap_or_default()));
                }
            }
            if worker.told.replace((priority, command)) != Some((priority, command)) {
                news.push(Notice::GuestPriority(priority, command));
            }
        }
        news
    }
}
