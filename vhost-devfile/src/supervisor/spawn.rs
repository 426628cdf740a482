// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Starts a worker with the descriptors that it needs, and no others.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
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

use super::arbiter::{Arbiter, WorkerRegistration};
use super::inventory;
use super::monitoring::GuestMonitoring;
use super::socket::Socket;
use crate::worker;
use crate::worker::{Role, VmChannels, WorkerConfig};

/// The settings and services that all guests of the daemon share.
pub struct Daemon {
    pub role: Role,
    pub sandbox: Sandbox,
    pub log_level: LevelFilter,
    pub socket_group: Option<Gid>,
    pub nodes: Option<Arc<inventory::Server>>,
    pub arbiter: Arc<Arbiter>,
    /// Set once the daemon has had more than one guest.
    pub is_shared: AtomicBool,
}

/// Everything that is needed to start a worker for one guest.
pub struct WorkerSpawner {
    pub daemon: Arc<Daemon>,
    pub channels: VmChannels<Socket>,
    /// `None` in a driver VM, where the relay names the guest.
    pub guest: Option<GuestId>,
    pub monitoring: Option<GuestMonitoring>,
}

pub struct SpawnedWorker {
    pub child: Child,
    /// The serialised `WorkerConfig`, to be written to the worker's standard input.
    pub config: Vec<u8>,
    /// Resolves once the worker's last line has been copied to the log.
    pub log_end: oneshot::Receiver<()>,
    pub registrations: (WorkerRegistration, Option<inventory::WorkerRegistration>),
}

/// Returns a pipe that is copied to our standard error, and a receiver that resolves at the pipe's
/// end. A worker must not get our descriptor itself: it could truncate a log file, read a
/// terminal's keystrokes, or send to other addresses through a socket.
fn log_for_worker() -> io::Result<(Stdio, oneshot::Receiver<()>)> {
    let (mut reader, writer) = io::pipe()?;
    let (ended, end) = oneshot::channel();
    sys::spawn("worker-log", move || {
        let mut lines = vec![0; 64 << 10];
        while let Ok(len @ 1..) = reader.read(&mut lines) {
            // On a terminal, control characters could erase earlier lines.
            let is_control = |c: char| c.is_control() && c != '\n' && c != '\t';
            let text = String::from_utf8_lossy(&lines[..len]).replace(is_control, "?");
            // Keep reading even if the log has been closed, or the worker would stall.
            let _ = io::stderr().write_all(text.as_bytes());
        }
        let _ = ended.send(());
    })?;
    Ok((writer.into(), end))
}

impl WorkerSpawner {
    /// The prefix that names the guest in log lines, if the daemon has had several guests.
    pub fn label(&self) -> Option<String> {
        let path = match &self.channels {
            _ if !self.daemon.is_shared.load(Ordering::Relaxed) => return None,
            VmChannels::LinkNode(path) => path.clone(),
            channels => channels.guest()?.path()?,
        };
        Some(format!("{}: ", path.display()))
    }

    pub fn spawn(&self) -> io::Result<SpawnedWorker> {
        let daemon = &self.daemon;
        // The inheritable copies are closed when this function returns, so that the next worker
        // does not inherit them.
        let mut copies = Vec::new();
        let mut pass = |fd: BorrowedFd| -> io::Result<RawFd> {
            let copy = fd.try_clone_to_owned()?;
            let number = inheritable(copy.as_fd())?;
            copies.push(copy);
            Ok(number)
        };
        let inventory_registration = daemon.nodes.as_ref().map(inventory::Server::start);
        let (inventory_registration, nodes) = inventory_registration.transpose()?.unzip();
        let (arbiter_registration, arbiter) =
            WorkerRegistration::start(&daemon.arbiter, self.guest)?;
        let channels = self.channels.as_ref();
        let config = WorkerConfig {
            role: daemon.role.clone(),
            channels: channels.map_sockets(|it| pass(it.for_worker()?))?,
            inventory: match &nodes {
                Some([first, second]) => Some([pass(first.as_fd())?, pass(second.as_fd())?]),
                None => None,
            },
            arbiter: pass(arbiter.as_fd())?,
            monitor: match &self.monitoring {
                Some(monitoring) => Some(monitor::Config {
                    stats: pass(monitoring.stats.as_fd())?,
                    trace: monitoring.trace,
                }),
                None => None,
            },
            descriptors: copies.iter().map(AsRawFd::as_raw_fd).collect(),
            sandbox: daemon.sandbox.clone(),
            log_level: daemon.log_level,
            label: self.label(),
            supervisor: std::process::id(),
        };
        let config = serde_json::to_vec(&config)?;
        let (log, log_end) = log_for_worker()?;
        // /proc/self/exe stays valid when an upgrade replaces the program's file.
        let child = Command::new("/proc/self/exe")
            .arg0("vhost-devfile")
            .arg(worker::FLAG)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()?;
        Ok(SpawnedWorker {
            child,
            config,
            log_end,
            registrations: (arbiter_registration, inventory_registration),
        })
    }
}
