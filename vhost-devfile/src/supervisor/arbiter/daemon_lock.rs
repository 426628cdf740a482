// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps the guests of other daemons off a device while a guest of this daemon has it open.
//!
//! The lock is the name of an abstract socket. Unlike a lock on the node, it can be tried without
//! opening the device, which would raise DTR on a serial port that is in use. The kernel also
//! releases the name when the process ends.

use std::collections::BTreeMap;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use devfile_base::sys;
use devfile_base::sys::Locked;
use devfile_node::Node;
use nix::Result;
use nix::errno::Errno;

/// The delay before the one retry. A released name can stay bound for a moment, because a worker
/// that is being started has a copy of every descriptor until its `exec`.
const RETRY_DELAY: Duration = Duration::from_millis(5);

/// The locks that this daemon holds, by name.
static HELD: Mutex<BTreeMap<String, Weak<UnixDatagram>>> = Mutex::new(BTreeMap::new());

pub struct DaemonLock {
    _socket: Option<Arc<UnixDatagram>>,
}

impl DaemonLock {
    /// Fails with `EBUSY` if another daemon holds the node's lock.
    pub fn take(node: &Node) -> Result<Self> {
        let Some(name) = devfile_class::of(&node.description).lock_name(node) else {
            return Ok(Self { _socket: None });
        };
        let mut held = HELD.locked();
        held.retain(|_, socket| socket.strong_count() > 0);
        if let Some(socket) = held.get(&name).and_then(Weak::upgrade) {
            return Ok(Self {
                _socket: Some(socket),
            });
        }
        let bind = || {
            let bound =
                SocketAddr::from_abstract_name(&name).and_then(|it| UnixDatagram::bind_addr(&it));
            bound.map_err(|error| match sys::errno_of(&error) {
                Errno::EADDRINUSE => Errno::EBUSY,
                errno => errno,
            })
        };
        let socket = bind().or_else(|_| {
            std::thread::sleep(RETRY_DELAY);
            bind()
        });
        let socket = Arc::new(socket?);
        held.insert(name, Arc::downgrade(&socket));
        Ok(Self {
            _socket: Some(socket),
        })
    }
}
