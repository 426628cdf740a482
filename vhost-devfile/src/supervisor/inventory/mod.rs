// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The inventory: the list of this machine's nodes that match the `--device` options, kept up to
//! date as devices come and go.

mod directory_watcher;
mod fingerprint;
mod link_names;
mod path_resolve;
mod path_tracker;
pub mod record;
mod selector;
mod server;
pub mod sysfs;
mod uevents;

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
use itertools::Itertools;
use log::Level;
use nix::errno::Errno;
use nix::sys::inotify::Inotify;

use self::directory_watcher::{DirectoryWatcher, WatchSet};
use self::link_names::LinkNames;
use self::path_tracker::PathTracker;
pub use self::record::Records;
pub use self::selector::{Devices, Selector, usb_id};
pub use self::server::{Server, WorkerRegistration};
use self::sysfs::Relation;
use self::uevents::{Uevent, Uevents};

/// The delay before a scan. A device's nodes and links appear in a burst, which one scan should
/// cover.
const SCAN_DELAY: Duration = Duration::from_millis(20);

/// The result of one search for the selected nodes.
#[derive(Default)]
struct Scan {
    /// The selected nodes in the order of `--device`, then their related nodes.
    nodes: Vec<(NodeKey, Arc<Node>)>,
    /// The nodes' names in the guest, where those differ from the kernel's.
    link_names: BTreeMap<NodeKey, String>,
    /// The places where a change could alter this result.
    watch_set: WatchSet,
    /// Why nodes are missing. A message is logged only if the previous scan did not have it.
    messages: BTreeSet<(Level, String)>,
}

impl Scan {
    fn add_message(&mut self, level: Level, text: impl ToString) {
        self.messages.insert((level, text.to_string()));
    }
}

struct State {
    selectors: Vec<Selector>,
    tracker: PathTracker,
    link_names: LinkNames,
    watcher: Option<DirectoryWatcher>,
    last: Scan,
    /// For each worker, the `related` patterns of each node that has any.
    related: BTreeMap<u64, BTreeMap<NodeKey, Vec<Relation>>>,
    last_worker: u64,
    last_key: NodeKey,
    /// Counts the changes to `last.nodes`, and to the disks among them.
    generation: u64,
}

/// The inventory lives in the supervisor, so that it remembers devices across restarts of workers.
pub struct Inventory {
    state: Mutex<State>,
    changed: Condvar,
}

impl Inventory {
    pub fn start(devices: Devices) -> io::Result<Arc<Self>> {
        let watcher = DirectoryWatcher::new().inspect_err(|errno| {
            log::warn!(
                "cannot watch for devices that come and go ({errno}): raise the sysctl \
                 fs.inotify.max_user_instances"
            );
        });
        let events = watcher.as_ref().ok().map(DirectoryWatcher::events);
        let uevents = Uevents::open().inspect_err(|errno| {
            log::info!("cannot hear of resized disks and new taps: no netlink socket ({errno})");
        });
        let Devices { selectors, tracker } = devices;
        let mut state = State {
            link_names: LinkNames::new(&selectors),
            selectors,
            tracker,
            watcher: watcher.ok(),
            last: Scan::default(),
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
            if state.is_relevant(&event) {
                state.refresh(Level::Info);
                // Tell the workers even if the list is unchanged: a disk may have been resized.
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
            let matters =
                |watcher: &DirectoryWatcher| events.iter().any(|event| watcher.is_relevant(event));
            if self.state.locked().watcher.as_ref().is_some_and(matters) {
                std::thread::sleep(SCAN_DELAY);
                self.state.locked().refresh(Level::Info);
                self.changed.notify_all();
            }
        }
    }

    /// The directories that hold the nodes now, or in which they may appear.
    pub fn directories(&self) -> Vec<PathBuf> {
        let state = self.state.locked();
        let present = state.last.nodes.iter();
        let present = present.filter_map(|(_, node)| node.directory());
        // For example, a node that has yet to be made with mknod.
        let absent = state.selectors.iter().filter_map(|it| match it {
            Selector::Path(path) if !path.exists() => Some(path.parent()?.into()),
            _ => None,
        });
        let all = present.chain(absent).chain(["/dev".into()]);
        all.sorted().dedup().collect()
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

    /// Adds the nodes that `relations` lead to from the node `key`. They stay listed for as long as
    /// that node and the worker exist.
    fn add_related(&self, worker: u64, key: NodeKey, relations: Vec<Relation>) {
        let mut state = self.state.locked();
        if let Some(own) = state.related.get_mut(&worker)
            && !relations.is_empty()
        {
            own.insert(key, relations);
            state.refresh(Level::Debug);
            self.changed.notify_all();
        }
    }

    /// Drops the related nodes that the worker asked for, since the next worker may have other
    /// specs.
    fn remove_worker(&self, worker: u64) {
        let mut state = self.state.locked();
        state.related.remove(&worker);
        state.refresh(Level::Debug);
        self.changed.notify_all();
    }

    /// Waits for a new generation and returns it. [`Self::cancel_wait`] with the same flag ends the
    /// wait early.
    fn wait_for_change(&self, generation: u64, cancelled: &AtomicBool) -> u64 {
        let over =
            |state: &State| state.generation != generation || cancelled.load(Ordering::SeqCst);
        self.state.locked_when(&self.changed, over).generation
    }

    fn cancel_wait(&self, cancelled: &AtomicBool) {
        let _state = self.state.locked();
        cancelled.store(true, Ordering::SeqCst);
        self.changed.notify_all();
    }
}

impl State {
    fn is_relevant(&self, event: &Uevent) -> bool {
        let mut ours = self.last.nodes.iter().filter_map(|(_, node)| node.sysfs());
        match event {
            Uevent::Named => (self.selectors.iter()).any(|it| matches!(it, Selector::Named(_))),
            Uevent::Changed(changed) => ours.any(|own| own == changed || whole(own) == changed),
            Uevent::Overflow => true,
        }
    }

    /// Scans again, and logs at `level` which nodes have come or gone.
    fn refresh(&mut self, level: Level) {
        // A change that happened before its directory was watched raises no event. So scan again
        // until no new watch is needed.
        let scan = loop {
            let scan = self.scan();
            let watches_more = |watcher: &mut DirectoryWatcher| watcher.set(&scan.watch_set);
            if !self.watcher.as_mut().is_some_and(watches_more) {
                break scan;
            }
        };
        let before = std::mem::replace(&mut self.last, scan);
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
        for (level, message) in now.messages.difference(&before.messages) {
            log::log!(*level, "{message}");
        }
        for related in self.related.values_mut() {
            related.retain(|key, _| now.nodes.iter().any(|(present, _)| present == key));
        }
    }

    fn scan(&mut self) -> Scan {
        let mut scan = Scan::default();
        for (index, selector) in self.selectors.clone().iter().enumerate() {
            let found = match selector {
                Selector::Path(path) => vec![self.tracker.find(index, path, &mut scan.watch_set)],
                Selector::Named(text) => {
                    scan.watch_set.all_of_dev();
                    vec![selector::find_named(text)]
                }
                Selector::Usb(usb) => {
                    scan.watch_set.all_of_dev();
                    sysfs::nodes_of_usb_device(usb)
                }
            };
            if found.iter().all(devfile_node::is_missing) {
                scan.add_message(Level::Info, format!("{selector}: waiting for this device"));
            }
            self.add_found(&mut scan, found, None);
        }
        for (key, node) in &scan.nodes.clone() {
            if node.may_get_backing {
                scan.watch_set.all_of_dev();
            }
            let asked = self.related.values().filter_map(|own| own.get(key));
            let relations = asked.flatten().unique().cloned().collect_vec();
            if !relations.is_empty() {
                let found = sysfs::related_nodes(node, &relations);
                scan.watch_set.all_of_dev();
                self.add_found(&mut scan, found, Some(node));
            }
        }
        scan
    }

    fn add_found(
        &mut self,
        scan: &mut Scan,
        found: Vec<Result<Arc<Node>, devfile_node::Error>>,
        related_to: Option<&Node>,
    ) {
        for node in found {
            match node.and_then(|node| self.key_for(scan, node)) {
                Ok(None) => {}
                Ok(Some((key, node))) => {
                    let name = self.last.link_names.get(&key).cloned();
                    let chosen = related_to.unwrap_or(&node);
                    let name = name.or_else(|| self.link_names.choose(&node, chosen));
                    scan.link_names.extend(name.map(|name| (key, name)));
                    scan.nodes.push((key, node));
                }
                // The other node may be about to get its permissions, so watch for that.
                Err(error @ devfile_node::Error::NeedsOtherNode(..)) => {
                    scan.watch_set.all_of_dev();
                    scan.add_message(Level::Warn, error);
                }
                // sysfs can list a node shortly before it exists in /dev, and shortly after it has
                // gone.
                Err(devfile_node::Error::Missing(_)) => {}
                Err(error) => scan.add_message(Level::Warn, error),
            }
        }
    }

    /// Returns the node's existing key or a new one, or `None` if `scan` already has the device.
    fn key_for(
        &mut self,
        scan: &Scan,
        node: Arc<Node>,
    ) -> Result<Option<(NodeKey, Arc<Node>)>, devfile_node::Error> {
        if scan.nodes.iter().any(|(_, other)| other.is_alias(&node)) {
            return Ok(None);
        }
        if scan.nodes.len() == MAX_NODES {
            return Err(devfile_node::Error::TooMany(node.description.path.clone()));
        }
        // How a node was selected affects its spec, so a node whose description has changed gets a
        // new key.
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
