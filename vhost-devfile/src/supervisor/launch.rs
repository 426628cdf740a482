// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Starts a worker with the descriptors that it needs, and no others.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use devfile_base::sandbox::Sandbox;
use devfile_base::sys;
use devfile_base::sys::file::inheritable;
use devfile_control::monitor;
use devfile_ipc::arbiter::GuestId;
use log::LevelFilter;
use nix::unistd::Gid;
use tokio::process::{Child, Command};
use tokio::sync::oneshot;

use super::arbiter::{Arbiter, Attendance};
use super::inventory;
use super::socket::Socket;
use super::watch::Watched;
use crate::worker;
use crate::worker::{Peers, Role, WorkerConfig};

/// What is the same for all guests.
pub struct Common {
    pub role: Role,
    pub sandbox: Sandbox,
    pub log_level: LevelFilter,
    pub socket_group: Option<Gid>,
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
    pub config: Vec<u8>,
    /// Resolves once its last line is in the log.
    pub log_end: oneshot::Receiver<()>,
    pub holdings: (Attendance, Option<inventory::Visit>),
}

/// Returns a pipe to our standard error, and word of its end. With the descriptor itself, a worker
/// could truncate a file, read a terminal's keystrokes or address others through a socket.
fn log_for_worker() -> io::Result<(Stdio, oneshot::Receiver<()>)> {
    let (mut reader, writer) = io::pipe()?;
    let (ended, end) = oneshot::channel();
    sys::spawn("log", move || {
        let mut lines = vec![0; 64 << 10];
        while let Ok(len @ 1..) = reader.read(&mut lines) {
            // On a terminal, these could wipe out earlier lines.
            let steers = |c: char| c.is_control() && c != '\n' && c != '\t';
            let text = String::from_utf8_lossy(&lines[..len]).replace(steers, "?");
            // A log that has been closed is no reason to stall the worker.
            let _ = io::stderr().write_all(text.as_bytes());
        }
        let _ = ended.send(());
    })?;
    Ok((writer.into(), end))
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
        let config = WorkerConfig {
            role: common.role.clone(),
            peers: self
                .peers
                .as_ref()
                .map_sockets(|it| pass(it.for_worker()?))?,
            inventory: match &nodes {
                Some([first, second]) => Some([pass(first.as_fd())?, pass(second.as_fd())?]),
                None => None,
            },
            arbiter: pass(arbiter.as_fd())?,
            monitor: match &self.watched {
                Some(watched) => Some(monitor::Config {
                    stats: pass(watched.stats.as_fd())?,
                    trace: watched.trace,
                }),
                None => None,
            },
            sandbox: common.sandbox.clone(),
            log_level: common.log_level,
            label: self.label(),
            supervisor: std::process::id(),
        };
        let config = serde_json::to_vec(&config)?;
        let (log, log_end) = log_for_worker()?;
        // This path stays valid when the program's file is replaced.
        let child = Command::new("/proc/self/exe")
            .arg0("vhost-devfile")
            .arg(worker::FLAG)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()?;
        Ok(Launched {
            child,
            config,
            log_end,
            holdings: (attendance, visit),
        })
    }
}
