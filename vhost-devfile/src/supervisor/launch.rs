// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Starts a worker with the descriptors that it needs, and no others.

use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use log::LevelFilter;
use nix::sys::socket::{getsockopt, sockopt};
use tokio::process::{Child, Command};

use super::socket::Socket;
use super::watch::Watched;
use crate::sandbox::Sandbox;
use crate::sharing::{Arbiter, Attendance, GuestId};
use crate::sys::{self, file::inheritable};
use crate::worker::{self, Orders, Peers, Role};
use crate::{inventory, monitor};

/// What is the same for all guests.
pub struct Common {
    pub role: Role,
    pub sandbox: Sandbox,
    pub log_level: LevelFilter,
    pub nodes: Option<Arc<inventory::Server>>,
    pub arbiter: Arc<Arbiter>,
    /// The daemon has had several guests.
    pub is_shared: AtomicBool,
}

pub struct Launcher {
    pub common: Arc<Common>,
    pub peers: Peers<Socket>,
    /// `None` in a driver VM, where the relay says who it is.
    pub guest: Option<GuestId>,
    pub watched: Option<Watched>,
}

pub struct Launched {
    pub child: Child,
    /// For its standard input.
    pub orders: Vec<u8>,
    pub holdings: (Attendance, Option<inventory::Visit>),
}

/// Our standard error, unless more can be done with it than logging: a terminal has the user's
/// keystrokes, and a socket may be able to address others.
fn log_for_worker() -> io::Result<Stdio> {
    let own = io::stderr();
    if !own.is_terminal() && getsockopt(&own, sockopt::SockType).is_err() {
        return Ok(Stdio::inherit());
    }
    let (mut reader, writer) = io::pipe()?;
    sys::spawn("log", move || {
        let mut lines = vec![0; 64 << 10];
        while let Ok(len @ 1..) = reader.read(&mut lines) {
            // A log that has been closed is no reason to stall the worker.
            let _ = io::stderr().write_all(&lines[..len]);
        }
    })?;
    Ok(writer.into())
}

impl Launcher {
    /// What names the guest in the log, if there are others.
    pub fn label(&self) -> Option<String> {
        let path = match &self.peers {
            _ if !self.common.is_shared.load(Ordering::Relaxed) => return None,
            Peers::LinkNode(path) => path.clone(),
            peers => peers.guest()?.path()?,
        };
        Some(format!("{}: ", path.display()))
    }

    pub fn launch(&self) -> io::Result<Launched> {
        let common = &self.common;
        // These copies are closed before the next worker is started, which must not get them.
        let mut copies = Vec::new();
        let mut pass = |fd: BorrowedFd| -> io::Result<RawFd> {
            let copy = fd.try_clone_to_owned()?;
            let number = inheritable(copy.as_fd())?;
            copies.push(copy);
            Ok(number)
        };
        let visit = common.nodes.as_ref().map(inventory::Server::start);
        let (visit, nodes) = visit.transpose()?.unzip();
        let (attendance, arbiter) = Attendance::begin(&common.arbiter, self.guest)?;
        let orders = Orders {
            role: common.role.clone(),
            peers: self.peers.as_ref().map_sockets(|it| pass(it.as_fd()))?,
            inventory: match &nodes {
                Some([first, second]) => Some([pass(first.as_fd())?, pass(second.as_fd())?]),
                None => None,
            },
            arbiter: pass(arbiter.as_fd())?,
            monitor: match &self.watched {
                Some(watched) => Some(monitor::Orders {
                    board: pass(watched.board.as_fd())?,
                    trace: watched.trace,
                }),
                None => None,
            },
            sandbox: common.sandbox.clone(),
            log_level: common.log_level,
            label: self.label(),
            supervisor: std::process::id(),
        };
        let orders = serde_json::to_vec(&orders)?;
        // This path stays valid when the program's file is replaced.
        let child = Command::new("/proc/self/exe")
            .arg0("vhost-devfile")
            .arg(worker::FLAG)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(log_for_worker()?)
            .spawn()?;
        Ok(Launched {
            child,
            orders,
            holdings: (attendance, visit),
        })
    }
}
