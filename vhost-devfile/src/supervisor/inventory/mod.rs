// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Which nodes of this machine the user has chosen, as devices come and go.

mod claim;
mod fingerprint;
mod link_names;
mod path_resolve;
pub mod record;
mod selector;
mod server;
mod sysfs;
mod uevents;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use devfile_base::sys;
use devfile_base::sys::Locked;
use devfile_ipc::inventory::Listing;
use devfile_node::sysfs::whole;
use devfile_node::{Description, Node, NodeKey};
use devfile_protocol::MAX_NODES;
use log::Level;
use nix::errno::Errno;
use nix::sys::inotify::Inotify;

use self::claim::Claims;
use self::link_names::LinkNames;
pub use self::record::Records;
pub use self::selector::{Devices, Selector};
pub use self::server::{Server, Visit};
use self::sysfs::Relation;
use self::uevents::{Uevent, Uevents};
use self::watch::{Interests, Watcher};

/// A device's nodes and links appear in a burst, which one look should cover.
const SETTLE: Duration = Duration::from_millis(20);

/// The outcome of one look at the machine.
#[derive(Default)]
struct Survey {
    /// In the order of `--device`, then the related ones.
    nodes: Vec<(NodeKey, Arc<Node>)>,
    /// Their names in the guest, where those are not the kernel's.
    link_names: BTreeMap<NodeKey, String>,
    /// Where a change would alter the outcome.
    interests: Interests,
    /// Why a node is not there.
    remarks: BTreeSet<(Level, String)>,
}

impl Survey {
    fn remark(&mut self, level: Level, text: impl ToString) {
        self.remarks.insert((level, text.to_string()));
    }
}

struct State {
    selectors: Vec<Selector>,
    claims: Claims,
    link_names: LinkNames,
    watcher: Option<Watcher>,
    last: Survey,
    /// By worker: the `related` patterns of the nodes that have any.
    related: BTreeMap<u64, BTreeMap<NodeKey, Vec<Relation>>>,
    last_worker: u64,
    last_key: NodeKey,
    /// Counts the changes to `last.nodes`, and to the disks among them.
    generation: u64,
}

/// Lives in the supervisor, so that what it has seen outlasts workers.
pub struct Inventory {
    state: Mutex<State>,
    changed: Condvar,
}

impl Inventory {
    pub fn start(devices: Devices) -> io::Result<Arc<Self>> {
        let watcher = Watcher::new().inspect_err(|errno| {
            log::warn!(
                "cannot watch for devices that come and go ({errno}): raise the sysctl \
                 fs.inotify.max_user_instances"
            );
        });
        let events = watcher.as_ref().ok().map(Watcher::events);
        let uevents = Uevents::open().inspect_err(|errno| {
            log::info!("cannot hear of resized disks and new taps: no netlink socket ({errno})");
        });
        let Devices { selectors, claims } = devices;
        let mut state = State {
            link_names: LinkNames::new(&selectors),
            selectors,
            claims,
            watcher: watcher.ok(),
            last: Survey::default(),
            related: BTreeMap::new(),
            last_worker: 0,
            last_key: 0,
            generation: 0,
        };
        state.refresh(Level::Debug);
        let inventory = Arc::new(Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
        });
        if let Some(events) = events {
            let own = inventory.clone();
            sys::spawn("inventory", move || own.follow(&events))?;
        }
        if let Ok(uevents) = uevents {
            let own = inventory.clone();
            sys::spawn("uevents", move || own.follow_uevents(&uevents))?;
        }
        Ok(inventory)
    }

    fn follow_uevents(&self, uevents: &Uevents) {
        while let Ok(event) = uevents.wait() {
            let mut state = self.state.locked();
            if state.minds(&event) {
                state.refresh(Level::Info);
                // A disk that is still the same may have another size.
                state.generation += u64::from(event != Uevent::Named);
                self.changed.notify_all();
            }
        }
    }

    fn follow(&self, events: &Inotify) {
        loop {
            let events = match events.read_events() {
                Ok(events) => events,
                Err(Errno::EINTR) => continue,
                Err(errno) => return log::warn!("cannot watch for devices any more: {errno}"),
            };
            let matters = |watcher: &Watcher| events.iter().any(|event| watcher.minds(event));
            if self.state.locked().watcher.as_ref().is_some_and(matters) {
                std::thread::sleep(SETTLE);
                self.state.locked().refresh(Level::Info);
                self.changed.notify_all();
            }
        }
    }

    /// Where the nodes are now, and where they may appear.
    pub fn directories(&self) -> Vec<PathBuf> {
        let state = self.state.locked();
        let present = state.last.nodes.iter();
        let present = present.filter_map(|(_, node)| node.directory());
        // Such as one that has yet to be made with mknod.
        let absent = state
            .selectors
            .iter()
            .filter_map(|selector| match selector {
                Selector::Path(path) if !path.exists() => Some(path.parent()?.into()),
                _ => None,
            });
        let all: BTreeSet<_> = present.chain(absent).chain(["/dev".into()]).collect();
        all.into_iter().collect()
    }

    fn list(&self) -> Listing {
        let state = self.state.locked();
        let describe = |(key, node): &(NodeKey, Arc<Node>)| (*key, node.description.clone());
        let nodes = state.last.nodes.iter().map(describe).collect();
        (state.generation, nodes)
    }

    fn link_name(&self, key: NodeKey) -> Option<String> {
        self.state.locked().last.link_names.get(&key).cloned()
    }

    pub fn node(&self, key: NodeKey) -> Option<Arc<Node>> {
        let state = self.state.locked();
        let found = state.last.nodes.iter().find(|(known, _)| *known == key);
        found.map(|(_, node)| node.clone())
    }

    fn add_worker(&self) -> u64 {
        let mut state = self.state.locked();
        state.last_worker += 1;
        let worker = state.last_worker;
        state.related.insert(worker, BTreeMap::new());
        worker
    }

    /// Lists the nodes that `relations` lead to from this one, while it and the worker are there.
    fn bring_along(&self, worker: u64, key: NodeKey, relations: Vec<Relation>) {
        let mut state = self.state.locked();
        if let Some(own) = state.related.get_mut(&worker)
            && !relations.is_empty()
        {
            own.insert(key, relations);
            state.refresh(Level::Debug);
            self.changed.notify_all();
        }
    }

    /// The next worker may have other specs.
    fn remove_worker(&self, worker: u64) {
        let mut state = self.state.locked();
        state.related.remove(&worker);
        state.refresh(Level::Debug);
        self.changed.notify_all();
    }

    /// Returns a later generation, unless [`Self::give_up`] is called with the same flag.
    fn wait_for_change(&self, generation: u64, given_up: &AtomicBool) -> u64 {
        let over =
            |state: &State| state.generation != generation || given_up.load(Ordering::SeqCst);
        self.state.locked_when(&self.changed, over).generation
    }

    fn give_up(&self, given_up: &AtomicBool) {
        let _state = self.state.locked();
        given_up.store(true, Ordering::SeqCst);
        self.changed.notify_all();
    }
}

impl State {
    fn minds(&self, event: &Uevent) -> bool {
        let mut ours = self.last.nodes.iter().filter_map(|(_, node)| node.sysfs());
        match event {
            Uevent::Named => (self.selectors.iter()).any(|it| matches!(it, Selector::Named(_))),
            Uevent::Changed(changed) => ours.any(|own| own == changed || whole(own) == changed),
            Uevent::Any => true,
        }
    }

    /// Changes are logged at `level`.
    fn refresh(&mut self, level: Level) {
        // A change that came before its directory was watched shows only in another look.
        let survey = loop {
            let survey = self.survey();
            let watches_more = |watcher: &mut Watcher| watcher.set(&survey.interests);
            if !self.watcher.as_mut().is_some_and(watches_more) {
                break survey;
            }
        };
        let before = std::mem::replace(&mut self.last, survey);
        let now = &self.last;
        for (from, to, verb) in [(&before, now, "gone"), (now, &before, "come")] {
            for (key, node) in &from.nodes {
                if to.nodes.iter().all(|(other, _)| other != key) {
                    let Description { path, name, .. } = &node.description;
                    log::log!(level, "{}: {name} has {verb}", path.display());
                    self.generation += 1;
                }
            }
        }
        for (level, remark) in now.remarks.difference(&before.remarks) {
            log::log!(*level, "{remark}");
        }
        for related in self.related.values_mut() {
            related.retain(|key, _| now.nodes.iter().any(|(present, _)| present == key));
        }
    }

    fn survey(&mut self) -> Survey {
        let mut survey = Survey::default();
        for (index, selector) in self.selectors.clone().iter().enumerate() {
            let found = match selector {
                Selector::Path(path) => vec![self.claims.find(index, path, &mut survey.interests)],
                Selector::Named(text) => {
                    survey.interests.all_of_dev();
                    vec![selector::find_named(text)]
                }
                Selector::Usb(usb) => {
                    survey.interests.all_of_dev();
                    sysfs::nodes_of_usb_device(usb)
                }
            };
            if found.iter().all(devfile_node::is_missing) {
                survey.remark(Level::Info, format!("{selector}: waiting for this device"));
            }
            self.enter(&mut survey, found, None);
        }
        for (key, node) in &survey.nodes.clone() {
            if node.may_get_backing {
                survey.interests.all_of_dev();
            }
            let mut relations = Vec::new();
            for relation in self
                .related
                .values()
                .filter_map(|own| own.get(key))
                .flatten()
            {
                if !relations.contains(relation) {
                    relations.push(relation.clone());
                }
            }
            if !relations.is_empty() {
                let found = sysfs::related_nodes(node, &relations);
                survey.interests.all_of_dev();
                self.enter(&mut survey, found, Some(node));
            }
        }
        survey
    }

    fn enter(
        &mut self,
        survey: &mut Survey,
        found: Vec<Result<Arc<Node>, devfile_node::Error>>,
        bringer: Option<&Node>,
    ) {
        for node in found {
            match node.and_then(|node| self.key_for(survey, node)) {
                Ok(None) => {}
                Ok(Some((key, node))) => {
                    let name = self.last.link_names.get(&key).cloned();
                    let chosen = bringer.unwrap_or(&node);
                    let name = name.or_else(|| self.link_names.choose(&node, chosen));
                    survey.link_names.extend(name.map(|name| (key, name)));
                    survey.nodes.push((key, node));
                }
                // The other node's permissions may be on their way.
                Err(error @ devfile_node::Error::NeedsOtherNode(..)) => {
                    survey.interests.all_of_dev();
                    survey.remark(Level::Warn, error);
                }
                // From sysfs, a node can be known a moment before it exists and after it has gone.
                Err(devfile_node::Error::Missing(_)) => {}
                Err(error) => survey.remark(Level::Warn, error),
            }
        }
    }

    /// Returns `None` for a device that the survey has already.
    fn key_for(
        &mut self,
        survey: &Survey,
        node: Arc<Node>,
    ) -> Result<Option<(NodeKey, Arc<Node>)>, devfile_node::Error> {
        if survey.nodes.iter().any(|(_, other)| other.is_alias(&node)) {
            return Ok(None);
        }
        if survey.nodes.len() == MAX_NODES {
            return Err(devfile_node::Error::TooMany(node.description.path.clone()));
        }
        // How a node was found bears on its spec, so one that is found another way is new.
        let unchanged = |(_, old): &&(NodeKey, Arc<Node>)| {
            old.is_same(&node) && old.description == node.description
        };
        if let Some(entry) = self.last.nodes.iter().find(unchanged) {
            return Ok(Some(entry.clone()));
        }
        devfile_class::check_access(&node)?;
        self.last_key = self.last_key.wrapping_add(1);
        Ok(Some((self.last_key, node)))
    }
}
