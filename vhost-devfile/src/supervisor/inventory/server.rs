// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hands nodes to a worker. The worker is not trusted: it gets what the user chose, and no more.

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
use devfile_table::Spec;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::Inventory;
use super::sysfs::Relation;

/// Far above any spec. Each is a search of sysfs at every change.
const MAX_PATTERNS: usize = 32;

pub struct Server {
    inventory: Arc<Inventory>,
    /// On the host. A driver VM's specs come from the relay, by way of the worker.
    spec_registry: Option<Arc<SpecRegistry>>,
    read_only: bool,
}

/// Lasts as long as a worker. The nodes that only it has asked for go with it.
pub struct Visit(Arc<Inventory>, u64);

impl Drop for Visit {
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

    /// Returns the sockets for a new worker's inventory client, and serves until they are closed.
    pub fn start(self: &Arc<Self>) -> io::Result<(Visit, [UnixStream; 2])> {
        let worker = self.inventory.add_worker();
        let visit = Visit(self.inventory.clone(), worker);
        let (requests, their_requests) = UnixStream::pair()?;
        let (changes, their_changes) = UnixStream::pair()?;
        let over = Arc::new(AtomicBool::new(false));
        let (server, ended) = (self.clone(), over.clone());
        sys::spawn("answer", move || {
            let error = server.answer(worker, &requests);
            if error.kind() == ErrorKind::InvalidData {
                log::warn!("a worker has sent a malformed request: it gets no more nodes");
            }
            server.inventory.give_up(&ended);
        })?;
        let inventory = self.inventory.clone();
        sys::spawn("announce", move || {
            let mut generation = 0;
            while !over.load(Ordering::SeqCst) && channel::send(&changes, &generation, None).is_ok()
            {
                generation = inventory.wait_for_change(generation, &over);
            }
        })?;
        Ok((visit, [their_requests, their_changes]))
    }

    fn answer(&self, worker: u64, socket: &UnixStream) -> io::Error {
        loop {
            let answered = channel::receive(socket).and_then(|(request, _)| match request {
                Request::List => channel::send(socket, &self.inventory.list(), None),
                Request::Take { key, query } => {
                    let (taken, node) = self.taken(worker, key, query).unzip();
                    channel::send(socket, &taken, node.as_deref().map(Node::inode))
                }
                Request::TakeBacking(key) => {
                    let node = self.allowed(key);
                    let backing = node.as_ref().and_then(|node| node.backing.as_deref());
                    channel::send(socket, &backing.map(Node::parts), backing.map(Node::inode))
                }
                Request::Open(key, flags) => {
                    let node = self.allowed(key).ok_or(Errno::ENODEV);
                    let flags = OFlag::from_bits_retain(flags);
                    let file = match self.read_only && flags.intersects(OFlag::O_ACCMODE) {
                        true => Err(Errno::EACCES),
                        false => node.and_then(|it| open_for_worker(&it, flags)),
                    };
                    let opened = file.as_ref().map(drop).map_err(|errno| *errno as i32);
                    channel::send(socket, &opened, file.as_ref().ok().map(AsFd::as_fd))
                }
            });
            if let Err(error) = answered {
                return error;
            }
        }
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
        query: SysfsQuery,
    ) -> Option<(TakenNode, Arc<Node>)> {
        let node = self.inventory.node(key)?;
        let (attributes, relations) = match &self.spec_registry {
            Some(spec_registry) => {
                let (_, spec) = spec_registry.choose(&node.description).ok()?;
                let relations = spec.related().iter().cloned().map(Relation::Anywhere);
                (spec.attributes().to_vec(), relations.collect())
            }
            None => vet(query, &node.description),
        };
        let mut identity = identity::describe(node.sysfs_link(), &attributes);
        let link_name = self.inventory.link_name(key);
        if let Some(name) = link_name.filter(|it| *it != node.description.name) {
            identity::add_link_name(&mut identity, &name);
        }
        // Otherwise that may have been the identity of the next device with this number.
        if !node.is_present() {
            return None;
        }
        if node.description.origin != Origin::Related {
            self.inventory.bring_along(worker, key, relations);
        }
        let taken = TakenNode {
            node: node.parts(),
            has_backing: node.backing.is_some(),
            identity,
        };
        Some((taken, node))
    }
}

/// A worker must open any other node itself, so that its sandbox applies.
fn open_for_worker(node: &Node, flags: OFlag) -> nix::Result<OwnedFd> {
    let class = devfile_class::of(&node.description);
    match class.properties().is_opened_by_supervisor {
        true => class.open(node, flags).map_err(sys::errno_in),
        false => Err(Errno::EINVAL),
    }
}

/// Links in sysfs lead everywhere, so only a built-in spec's pattern may leave the node's device.
fn vet(mut query: SysfsQuery, node: &Description) -> (Vec<String>, Vec<Relation>) {
    let mut builtin = devfile_spec::builtin();
    builtin.retain(|spec| spec.matches(&node.subsystem, &node.name, node.major, node.minor));
    let relation = |pattern| match builtin
        .iter()
        .flat_map(Spec::related)
        .any(|p| *p == pattern)
    {
        true => Relation::Anywhere(pattern),
        false => Relation::SameDevice(pattern),
    };
    query
        .attributes
        .retain(|path| devfile_table::is_sysfs_path(path, false));
    query
        .related
        .retain(|path| devfile_table::is_sysfs_path(path, true));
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
    fn client_of(spec_registry: Option<SpecRegistry>) -> (Arc<Client>, NodeKey, Visit) {
        let (devices, _) =
            Devices::check(&["/dev/zero".into()], false, Records::default()).unwrap();
        let server = Server::new(
            Inventory::start(devices).unwrap(),
            spec_registry.map(Arc::new),
            false,
        );
        let (visit, sockets) = server.start().unwrap();
        let client = Client::start(sockets).unwrap();
        let key = client.list().unwrap().1[0].0;
        (client, key, visit)
    }

    #[test]
    fn a_worker_cannot_wish_for_other_nodes_or_files() {
        for spec_registry in [None, Some(specs::load(&[], &[]).unwrap())] {
            let (client, key, _visit) = client_of(spec_registry);
            let query = SysfsQuery {
                attributes: vec!["/proc/version".into(), "../null/dev".into()],
                related: ["subsystem/null", "../null", "**"].map(String::from).into(),
            };
            let (node, identity) = client.take(key, query).unwrap();
            assert_eq!(node.description.name, "zero");
            assert_eq!(identity, b"");
            assert_eq!(client.list().unwrap().1.len(), 1);
            assert!(client.take(key + 1, SysfsQuery::default()).is_err());
        }
    }

    #[test]
    fn a_worker_gets_no_node_of_a_class_that_is_not_allowed() {
        let (client, key, _visit) = client_of(Some(specs::load(&[], &["tty".into()]).unwrap()));
        assert!(client.take(key, SysfsQuery::default()).is_err());
    }
}
