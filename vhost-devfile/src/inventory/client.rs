// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The inventory as a worker sees it. A worker cannot look for nodes, so it asks its supervisor.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use serde::de::DeserializeOwned;

use super::messages::{Grant, Listing, Request, Wishes};
use crate::channel;
use crate::node::{Facts, Node, tap};
use crate::roster::Key;
use crate::sys::{self, Locked};

pub struct Client {
    requests: Mutex<UnixStream>,
    /// The latest that the supervisor has announced.
    generation: Mutex<u64>,
    changed: Condvar,
}

impl Client {
    /// Takes the sockets from [`super::Server::start`].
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

    /// Returns the node and its identity, and has its related nodes listed for as long as it is
    /// there. Fails with `ENOENT` if it has gone.
    pub fn take(self: &Arc<Self>, key: Key, wishes: Wishes) -> Result<(Arc<Node>, Vec<u8>)> {
        let (grant, inode) = self.ask::<Option<Grant>>(&Request::Take { key, wishes })?;
        let grant = grant.ok_or(Errno::ENOENT)?;
        let mut node = Node::from_parts(grant.node, inode.ok_or(Errno::EMFILE)?);
        if grant.has_disk {
            let (facts, inode) = self.ask::<Option<Facts>>(&Request::TakeDisk(key))?;
            let disk = Node::from_parts(facts.ok_or(Errno::ENOENT)?, inode.ok_or(Errno::EMFILE)?);
            node.disk = Some(Arc::new(disk));
        }
        if node.description.subsystem == tap::SUBSYSTEM {
            let own = self.clone();
            node.delegate = Some(Box::new(move |flags| own.open_tap(key, flags)));
        }
        Ok((Arc::new(node), grant.identity))
    }

    fn open_tap(&self, key: Key, flags: OFlag) -> Result<OwnedFd> {
        let request = Request::OpenTap(key, flags.bits());
        let (opened, file) = self.ask::<std::result::Result<(), i32>>(&request)?;
        opened.map_err(Errno::from_raw)?;
        Ok(file.ok_or(Errno::EMFILE)?.into())
    }

    /// Waits for a later generation, unless [`Self::give_up`] is called with the same flag.
    pub fn wait_for_change(&self, generation: u64, given_up: &AtomicBool, until: Option<Instant>) {
        drop(
            self.generation
                .locked_until(&self.changed, until, |latest| {
                    *latest > generation || given_up.load(Ordering::SeqCst)
                }),
        );
    }

    pub fn give_up(&self, given_up: &AtomicBool) {
        let _order = self.generation.locked();
        given_up.store(true, Ordering::SeqCst);
        self.changed.notify_all();
    }
}
