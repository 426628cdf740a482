// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The worker's client of the supervisor's inventory. A worker's sandbox does not let it look for
//! nodes itself.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

use devfile_base::sys;
use devfile_base::sys::{Locked, negated};
use devfile_ipc::channel;
use devfile_ipc::inventory::{Listing, Request, SysfsQuery, TakenNode};
use devfile_node::{Node, NodeKey, NodeParts};
use nix::Result;
use nix::errno::Errno;
use serde::de::DeserializeOwned;

pub struct Client {
    requests: Mutex<UnixStream>,
    /// The latest generation that the supervisor has announced.
    generation: Mutex<u64>,
    changed: Condvar,
}

impl Client {
    /// Takes the sockets that the supervisor's inventory server has made for this worker.
    pub fn start([requests, changes]: [UnixStream; 2]) -> io::Result<Arc<Self>> {
        let client = Arc::new(Self {
            requests: Mutex::new(requests),
            generation: Mutex::new(0),
            changed: Condvar::new(),
        });
        let own = client.clone();
        sys::spawn("inventory", move || {
            while let Ok((generation, _)) = channel::receive(&changes) {
                *own.generation.locked() = generation;
                own.changed.notify_all();
            }
        })?;
        Ok(client)
    }

    fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<(T, Option<File>)> {
        let socket = self.requests.locked();
        channel::send(&socket, request, None)
            .and_then(|()| channel::receive(&socket))
            .map_err(|error| sys::errno_of(&error))
    }

    pub fn list(&self) -> Result<Listing> {
        Ok(self.ask(&Request::List)?.0)
    }

    /// Returns the node and its identity. The inventory then also lists the node's related nodes,
    /// for as long as the node is present. Fails with `ENOENT` if the node has gone.
    pub fn take(self: &Arc<Self>, key: NodeKey, query: SysfsQuery) -> Result<(Arc<Node>, Vec<u8>)> {
        let (taken, inode) = self.ask::<Option<TakenNode>>(&Request::Take { key, query })?;
        let taken = taken.ok_or(Errno::ENOENT)?;
        let mut node = Node::from_parts(taken.node, inode.ok_or(Errno::EMFILE)?);
        if taken.has_backing {
            let (parts, inode) = self.ask::<Option<NodeParts>>(&Request::TakeBacking(key))?;
            let backing =
                Node::from_parts(parts.ok_or(Errno::ENOENT)?, inode.ok_or(Errno::EMFILE)?);
            node.backing = Some(Arc::new(backing));
        }
        let (class, own) = (devfile_class::of(&node.description), self.clone());
        node.opener = Some(match class.properties().is_opened_by_supervisor {
            true => Box::new(move |node, flags| {
                let request = Request::Open(key, flags.bits());
                node.open_if_present(|| own.open(&request).map(OwnedFd::from).map_err(negated))
            }),
            false => Box::new(|node, flags| class.open(node, flags)),
        });
        let own = self.clone();
        node.setting_opener = Some(Box::new(move |path, access| {
            own.open(&Request::OpenSetting(key, path.into(), access.bits()))
        }));
        Ok((Arc::new(node), taken.identity))
    }

    /// Has the supervisor open a file.
    fn open(&self, request: &Request) -> Result<File> {
        let (opened, file) = self.ask::<std::result::Result<(), i32>>(request)?;
        opened.map_err(Errno::from_raw)?;
        file.ok_or(Errno::EMFILE)
    }

    /// Waits for a later generation, or until `until`. [`Self::cancel_wait`] with the same flag
    /// ends the wait early.
    pub fn wait_for_change(&self, generation: u64, cancelled: &AtomicBool, until: Option<Instant>) {
        let over = |latest: &u64| *latest > generation || cancelled.load(Ordering::SeqCst);
        drop(self.generation.locked_until(&self.changed, until, over));
    }

    pub fn cancel_wait(&self, cancelled: &AtomicBool) {
        let _order = self.generation.locked();
        cancelled.store(true, Ordering::SeqCst);
        self.changed.notify_all();
    }
}
