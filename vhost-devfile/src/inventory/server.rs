// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hands nodes to a worker. The worker is not trusted: it gets what the user chose, and no more.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use devfile_spec::Spec;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::Inventory;
use super::messages::{Grant, Request, Wishes};
use super::sysfs::Relation;
use crate::catalog::Catalog;
use crate::node::{Description, Node, Origin, tap};
use crate::roster::Key;
use crate::{channel, identity, sys};

/// Far above any spec. Each is a search of sysfs at every change.
const MAX_PATTERNS: usize = 32;

pub struct Server {
    inventory: Arc<Inventory>,
    /// On the host. A driver VM's specs come from the relay, by way of the worker.
    catalog: Option<Arc<Catalog>>,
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
        catalog: Option<Arc<Catalog>>,
        read_only: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            inventory,
            catalog,
            read_only,
        })
    }

    /// Returns the sockets for a new worker's [`super::Client`], and serves until they are closed.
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
                Request::Take { key, wishes } => {
                    let (grant, node) = self.grant(worker, key, wishes).unzip();
                    channel::send(socket, &grant, node.as_deref().map(Node::inode))
                }
                Request::TakeDisk(key) => {
                    let node = self.allowed(key);
                    let disk = node.as_ref().and_then(|node| node.disk.as_deref());
                    channel::send(socket, &disk.map(Node::facts), disk.map(Node::inode))
                }
                Request::OpenTap(key, flags) => {
                    let node = self.allowed(key).ok_or(Errno::ENODEV);
                    let flags = OFlag::from_bits_retain(flags);
                    let file = match self.read_only && flags.intersects(OFlag::O_ACCMODE) {
                        true => Err(Errno::EACCES),
                        false => node.and_then(|it| tap::open(&it, flags)),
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

    fn allowed(&self, key: Key) -> Option<Arc<Node>> {
        let node = self.inventory.node(key)?;
        let catalog = self.catalog.as_ref();
        (catalog.is_none_or(|it| it.choose(&node.description).is_ok())).then_some(node)
    }

    fn grant(&self, worker: u64, key: Key, wishes: Wishes) -> Option<(Grant, Arc<Node>)> {
        let node = self.inventory.node(key)?;
        let (attributes, relations) = match &self.catalog {
            Some(catalog) => {
                let (_, spec) = catalog.choose(&node.description).ok()?;
                let relations = spec.related().iter().cloned().map(Relation::Anywhere);
                (spec.attributes().to_vec(), relations.collect())
            }
            None => vet(wishes, &node.description),
        };
        let mut identity = identity::describe(&node.description.sysfs_link(), &attributes);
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
        let grant = Grant {
            node: node.facts(),
            has_disk: node.disk.is_some(),
            identity,
        };
        Some((grant, node))
    }
}

/// Links in sysfs lead everywhere, so only a built-in spec's pattern may leave the node's device.
fn vet(mut wishes: Wishes, node: &Description) -> (Vec<String>, Vec<Relation>) {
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
    wishes
        .attributes
        .retain(|path| devfile_spec::is_sysfs_path(path, false));
    wishes
        .related
        .retain(|path| devfile_spec::is_sysfs_path(path, true));
    let relations = wishes.related.into_iter().take(MAX_PATTERNS);
    (wishes.attributes, relations.map(relation).collect())
}

#[cfg(test)]
mod tests {
    use super::super::{Client, Devices, Records};
    use super::*;

    /// Serves /dev/zero, which has /dev/null as a neighbour in sysfs.
    fn client_of(catalog: Option<Catalog>) -> (Arc<Client>, Key, Visit) {
        let (devices, _) =
            Devices::check(&["/dev/zero".into()], false, Records::default()).unwrap();
        let server = Server::new(
            Inventory::start(devices).unwrap(),
            catalog.map(Arc::new),
            false,
        );
        let (visit, sockets) = server.start().unwrap();
        let client = Client::start(sockets).unwrap();
        let key = client.list().unwrap().1[0].0;
        (client, key, visit)
    }

    #[test]
    fn a_worker_cannot_wish_for_other_nodes_or_files() {
        for catalog in [None, Some(Catalog::load(&[], &[]).unwrap())] {
            let (client, key, _visit) = client_of(catalog);
            let wishes = Wishes {
                attributes: vec!["/proc/version".into(), "../null/dev".into()],
                related: ["subsystem/null", "../null", "**"].map(String::from).into(),
            };
            let (node, identity) = client.take(key, wishes).unwrap();
            assert_eq!(node.description.name, "zero");
            assert_eq!(identity, b"");
            assert_eq!(client.list().unwrap().1.len(), 1);
            assert!(client.take(key + 1, Wishes::default()).is_err());
        }
    }

    #[test]
    fn a_worker_gets_no_node_of_a_class_that_is_not_allowed() {
        let (client, key, _visit) = client_of(Some(Catalog::load(&[], &["tty".into()]).unwrap()));
        assert!(client.take(key, Wishes::default()).is_err());
    }
}
