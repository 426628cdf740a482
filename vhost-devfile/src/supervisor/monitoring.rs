// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Sets up the two ways in which the user can observe the daemon: the status socket, and the
//! workers' trace.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use devfile_control::monitor::shared_stats::MappedStats;
use devfile_ipc::arbiter::GuestId;
use nix::sys::socket::{Shutdown, shutdown};
use tokio::sync::mpsc::UnboundedSender;

use super::arbiter::Arbiter;
use super::socket::Socket;
use super::{Event, status};
use crate::worker::Role;

/// The limit of `--trace-payload`. It is enough for any structure and most messages, and small
/// enough not to slow the relay, which has one thread.
const MAX_PAYLOAD: i64 = 4096;

#[derive(clap::Args)]
#[group(id = "monitoring")]
pub struct Options {
    /// Answer `vhost-devfile status` at this path, which gets the ending .status if it lacks it
    /// [default: that of each guest's socket]
    #[arg(long, value_name = "PATH", conflicts_with = "link")]
    status_socket: Option<PathBuf>,

    /// Print each of the guest's operations to standard error
    #[arg(long, conflicts_with = "link")]
    trace: bool,

    /// Trace, and show up to this many bytes of each operation's data
    #[arg(long, value_name = "BYTES", conflicts_with = "link")]
    #[arg(value_parser = clap::value_parser!(u16).range(..=MAX_PAYLOAD))]
    trace_payload: Option<u16>,
}

/// A status socket, which is served until this is dropped.
struct StatusSocket(Socket);

impl StatusSocket {
    fn open(path: PathBuf, server: &Arc<status::Server>) -> Result<Self> {
        let socket = Socket::bind(path, None)?;
        server.clone().serve(socket.listener()?)?;
        Ok(Self(socket))
    }
}

impl Drop for StatusSocket {
    fn drop(&mut self) {
        let _ = shutdown(self.0.as_fd().as_raw_fd(), Shutdown::Both);
    }
}

pub struct Monitoring {
    server: Arc<status::Server>,
    trace: Option<usize>,
    /// The socket of `--status-socket`. Without it, each guest gets a status socket of its own.
    status_socket: Option<StatusSocket>,
}

/// One guest's statistics and status socket.
pub struct GuestMonitoring {
    pub stats: File,
    pub trace: Option<usize>,
    server: Arc<status::Server>,
    guest: GuestId,
    _status_socket: Option<StatusSocket>,
}

impl Monitoring {
    /// Returns `None` in a driver VM, because the relay sees the same calls.
    pub(super) fn start(
        options: Options,
        role: &Role,
        arbiter: &Arc<Arbiter>,
        events: UnboundedSender<Event>,
    ) -> Result<Option<Self>> {
        let role = match role {
            Role::Host { .. } => status::Role::Host,
            Role::Relay { .. } => status::Role::Relay,
            Role::Engine { .. } => return Ok(None),
        };
        let server = status::Server::new(role, arbiter.clone(), move |command| {
            let (reply, outcome) = mpsc::channel();
            let _ = events.send(Event::GuestCommand(command, reply));
            outcome.recv()?
        });
        let path = options.status_socket.as_deref().map(status::socket_named);
        let trace = options.trace_payload.or(options.trace.then_some(0));
        Ok(Some(Self {
            status_socket: path
                .map(|path| StatusSocket::open(path, &server))
                .transpose()?,
            trace: trace.map(usize::from),
            server,
        }))
    }

    pub fn add(&self, guest: GuestId, socket: Option<PathBuf>) -> Result<GuestMonitoring> {
        let (stats, file) = MappedStats::create()?;
        let beside = socket.as_deref().filter(|_| self.status_socket.is_none());
        let beside = beside.map(status::socket_beside);
        self.server.add(guest, socket, stats);
        // The user did not ask for this socket, so failing to create it is not fatal.
        let status_socket = beside.and_then(|path| {
            StatusSocket::open(path, &self.server)
                .inspect_err(|error| log::info!("no status: {error}: use --status-socket"))
                .ok()
        });
        Ok(GuestMonitoring {
            stats: file,
            trace: self.trace,
            server: self.server.clone(),
            guest,
            _status_socket: status_socket,
        })
    }
}

impl GuestMonitoring {
    pub fn worker_has_ended(&self, failed: bool) {
        self.server.worker_has_ended(self.guest, failed);
    }
}

impl Drop for GuestMonitoring {
    fn drop(&mut self) {
        self.server.remove(self.guest);
    }
}
