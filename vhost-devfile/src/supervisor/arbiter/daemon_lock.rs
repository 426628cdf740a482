// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps other daemons' guests off a device that this one's have open.
//!
//! The lock is an abstract socket's name. Unlike a lock on the node, it can be tried without opening
//! the device, which would raise a port's DTR under its user. It also goes with its process.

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

/// A worker that is being started has a copy of every descriptor for a moment.
const SECOND_TRY: Duration = Duration::from_millis(5);

/// Those that this daemon has, by name.
static HELD: Mutex<BTreeMap<String, Weak<UnixDatagram>>> = Mutex::new(BTreeMap::new());

pub struct DaemonLock {
    _socket: Option<Arc<UnixDatagram>>,
}

impl DaemonLock {
    /// Fails with `EBUSY` if another daemon has it.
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
            std::thread::sleep(SECOND_TRY);
            bind()
        });
        let socket = Arc::new(socket?);
        held.insert(name, Arc::downgrade(&socket));
        Ok(Self {
            _socket: Some(socket),
        })
    }
}
