// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Answers a worker's requests for nodes. The worker is not trusted, so it gets only the nodes that
//! the user selected.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use devfile_base::sys;
use devfile_control::spec_registry::SpecRegistry;
use devfile_ipc::channel;
use devfile_ipc::inventory::{Request, SysfsQuery, TakenNode};
use devfile_node::{Description, Node, NodeKey, Origin, identity};
use devfile_table::{Spec, is_setting_path, is_sysfs_path};
use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::Inventory;
use super::sysfs::Relation;

/// The limit on a node's `related` patterns, far above any spec's. Each pattern costs a search of
/// sysfs in every scan.
const MAX_PATTERNS: usize = 32;

/// The settings that one worker may open, for each node that it has taken. In a driver VM the worker
/// itself names them, as its relay has told it. So only its first request for a node counts, which it
/// makes before the guest hears of that node.
type Settings = BTreeMap<NodeKey, Vec<String>>;

pub struct Server {
    inventory: Arc<Inventory>,
    /// `None` in a driver VM, where the worker gets its specs from the relay.
    spec_registry: Option<Arc<SpecRegistry>>,
    read_only: bool,
}

/// Keeps a worker registered with the inventory. Dropping it removes the related nodes that no
/// other worker asked for.
pub struct WorkerRegistration(Arc<Inventory>, u64);

impl Drop for WorkerRegistration {
    fn drop(&mut self) {
        self.0.remove_worker(self.1);
    }
}

impl Server {
    pub fn new(
        inventory: Arc<Inventory>,
        spec_registry: Option<Arc<SpecRegistry>>,
        read_only: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            inventory,
            spec_registry,
            read_only,
        })
    }

    /// Returns the sockets for a new worker's inventory client, and serves them until they are
    /// closed.
    pub fn start(self: &Arc<Self>) -> io::Result<(WorkerRegistration, [UnixStream; 2])> {
        let worker = self.inventory.add_worker();
        let registration = WorkerRegistration(self.inventory.clone(), worker);
        let (requests, their_requests) = UnixStream::pair()?;
        let (changes, their_changes) = UnixStream::pair()?;
        let over = Arc::new(AtomicBool::new(false));
        let (server, ended) = (self.clone(), over.clone());
        sys::spawn("node-requests", move || {
            let error = server.answer(worker, &requests);
            if error.kind() == ErrorKind::InvalidData {
                log::warn!("a worker has sent a malformed request: it gets no more nodes");
            }
            server.inventory.cancel_wait(&ended);
        })?;
        let inventory = self.inventory.clone();
        sys::spawn("node-changes", move || {
            let mut generation = 0;
            while !over.load(Ordering::SeqCst) && channel::send(&changes, &generation, None).is_ok()
            {
                generation = inventory.wait_for_change(generation, &over);
            }
        })?;
        Ok((registration, [their_requests, their_changes]))
    }

    fn answer(&self, worker: u64, socket: &UnixStream) -> io::Error {
        let mut settings = Settings::new();
        loop {
            let answered = channel::receive(socket).and_then(|(request, _)| match request {
                Request::List => channel::send(socket, &self.inventory.list(), None),
                Request::Take { key, query } => {
                    let (taken, node) = self.taken(worker, key, query, &mut settings).unzip();
                    channel::send(socket, &taken, node.as_deref().map(Node::inode))
                }
                Request::TakeBacking(key) => {
                    let node = self.allowed(key);
                    let backing = node.as_ref().and_then(|node| node.backing.as_deref());
                    channel::send(socket, &backing.map(Node::parts), backing.map(Node::inode))
                }
                Request::Open(key, flags) => self.send_opened(socket, key, flags, open_for_worker),
                Request::OpenSetting(key, path, flags) => {
                    let is_named = settings.get(&key).is_some_and(|it| it.contains(&path));
                    self.send_opened(socket, key, flags, |node, flags| match is_named {
                        true => node.open_setting(&path, flags).map(OwnedFd::from),
                        false => Err(Errno::ENOENT),
                    })
                }
            });
            if let Err(error) = answered {
                return error;
            }
        }
    }

    fn send_opened(
        &self,
        socket: &UnixStream,
        key: NodeKey,
        flags: i32,
        open: impl FnOnce(&Node, OFlag) -> nix::Result<OwnedFd>,
    ) -> io::Result<()> {
        let node = self.allowed(key).ok_or(Errno::ENODEV);
        let flags = OFlag::from_bits_retain(flags);
        let file = match self.read_only && flags.intersects(OFlag::O_ACCMODE) {
            true => Err(Errno::EACCES),
            false => node.and_then(|node| open(&node, flags)),
        };
        let opened = file.as_ref().map(drop).map_err(|errno| *errno as i32);
        channel::send(socket, &opened, file.as_ref().ok().map(AsFd::as_fd))
    }

    fn allowed(&self, key: NodeKey) -> Option<Arc<Node>> {
        let node = self.inventory.node(key)?;
        let spec_registry = self.spec_registry.as_ref();
        (spec_registry.is_none_or(|it| it.choose(&node.description).is_ok())).then_some(node)
    }

    fn taken(
        &self,
        worker: u64,
        key: NodeKey,
        mut query: SysfsQuery,
        settings: &mut Settings,
    ) -> Option<(TakenNode, Arc<Node>)> {
        let node = self.inventory.node(key)?;
        let mut named = std::mem::take(&mut query.settings);
        let (attributes, relations) = match &self.spec_registry {
            Some(spec_registry) => {
                let (_, spec) = spec_registry.choose(&node.description).ok()?;
                named = spec.settings().to_vec();
                let relations = spec.related().iter().cloned().map(Relation::Anywhere);
                (spec.attributes().to_vec(), relations.collect())
            }
            None => sanitize_query(query, &node.description),
        };
        named.retain(|path| is_setting_path(path));
        settings.retain(|key, _| self.inventory.node(*key).is_some());
        let settings = settings.entry(key).or_insert(named);
        let mut identity = identity::describe(node.sysfs_link(), &attributes, settings);
        let link_name = self.inventory.link_name(key);
        if let Some(name) = link_name.filter(|it| *it != node.description.name) {
            identity::add_link_name(&mut identity, &name);
        }
        // If the node has gone, the identity just read may belong to the next device with its
        // number.
        if !node.is_present() {
            return None;
        }
        if node.description.origin != Origin::Related {
            self.inventory.add_related(worker, key, relations);
        }
        let taken = TakenNode {
            node: node.parts(),
            has_backing: node.backing.is_some(),
            identity,
        };
        Some((taken, node))
    }
}

/// Opens only the classes that a worker cannot open. A worker must open all others itself, so that
/// its sandbox applies.
fn open_for_worker(node: &Node, flags: OFlag) -> nix::Result<OwnedFd> {
    let class = devfile_class::of(&node.description);
    match class.properties().is_opened_by_supervisor {
        true => class.open(node, flags).map_err(sys::errno_in),
        false => Err(Errno::EINVAL),
    }
}

/// Restricts the sysfs paths that a worker asks for. Links in sysfs lead everywhere, so a `related`
/// pattern may leave the node's device only if a built-in spec has that pattern.
fn sanitize_query(mut query: SysfsQuery, node: &Description) -> (Vec<String>, Vec<Relation>) {
    let mut builtin = devfile_spec::builtin();
    builtin.retain(|spec| spec.matches(&node.subsystem, &node.name, node.major, node.minor));
    let known = Vec::from_iter(builtin.iter().flat_map(Spec::related));
    let relation = |pattern: String| match known.contains(&&pattern) {
        true => Relation::Anywhere(pattern),
        false => Relation::SameDevice(pattern),
    };
    query.attributes.retain(|path| is_sysfs_path(path, false));
    query.related.retain(|path| is_sysfs_path(path, true));
    let relations = query.related.into_iter().take(MAX_PATTERNS);
    (query.attributes, relations.map(relation).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::supervisor::inventory::{Devices, Records};
    use crate::supervisor::specs;
    use crate::worker::inventory::Client;

    /// Serves /dev/zero, which has /dev/null as a neighbour in sysfs.
    fn client_of(
        spec_registry: Option<SpecRegistry>,
    ) -> (Arc<Client>, NodeKey, WorkerRegistration) {
        let (devices, _) =
            Devices::check(&["/dev/zero".into()], false, Records::default()).unwrap();
        let server = Server::new(
            Inventory::start(devices).unwrap(),
            spec_registry.map(Arc::new),
            false,
        );
        let (registration, sockets) = server.start().unwrap();
        let client = Client::start(sockets).unwrap();
        let key = client.list().unwrap().1[0].0;
        (client, key, registration)
    }

    #[test]
    fn a_worker_cannot_wish_for_other_nodes_or_files() {
        for spec_registry in [None, Some(specs::load(&[], &[]).unwrap())] {
            let (client, key, _registration) = client_of(spec_registry);
            let query = SysfsQuery {
                attributes: vec!["/proc/version".into(), "../null/dev".into()],
                settings: vec!["subsystem/null/dev".into(), "power".into()],
                related: ["subsystem/null", "../null", "**"].map(String::from).into(),
            };
            let (node, identity) = client.take(key, query).unwrap();
            assert_eq!(node.description.name, "zero");
            assert_eq!(identity, b"");
            assert_eq!(client.list().unwrap().1.len(), 1);
            assert!(client.take(key + 1, SysfsQuery::default()).is_err());

            let second_thoughts = SysfsQuery {
                settings: vec!["dev".into()],
                ..SysfsQuery::default()
            };
            client.take(key, second_thoughts).unwrap();
            for path in ["subsystem/null/dev", "power", "dev"] {
                let opened = node.open_setting(path, OFlag::O_RDONLY);
                assert_eq!(opened.err(), Some(Errno::ENOENT), "{path}");
            }
        }
    }

    #[test]
    fn a_worker_gets_no_node_of_a_class_that_is_not_allowed() {
        let (client, key, _registration) =
            client_of(Some(specs::load(&[], &["tty".into()]).unwrap()));
        assert!(client.take(key, SysfsQuery::default()).is_err());
    }
}
