// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Sets up what lets the user watch the daemon: the status socket, and the workers' trace.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use devfile_control::monitor::shared_stats::Mapped;
use devfile_ipc::arbiter::GuestId;
use nix::sys::socket::{Shutdown, shutdown};
use tokio::sync::mpsc::UnboundedSender;

use super::arbiter::Arbiter;
use super::socket::Socket;
use super::{Event, status};
use crate::worker::Role;

/// Enough for any structure and most messages, and no burden on the relay, which has one thread.
const MAX_PAYLOAD: i64 = 4096;

#[derive(clap::Args)]
#[group(id = "watch")]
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
struct Desk(Socket);

impl Desk {
    fn open(path: PathBuf, server: &Arc<status::Server>) -> Result<Self> {
        let socket = Socket::bind(path, None)?;
        server.clone().serve(socket.listener()?)?;
        Ok(Self(socket))
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        let _ = shutdown(self.0.as_fd().as_raw_fd(), Shutdown::Both);
    }
}

pub struct Watch {
    server: Arc<status::Server>,
    trace: Option<usize>,
    /// From `--status-socket`.
    desk: Option<Desk>,
}

/// One guest's part.
pub struct Watched {
    pub stats: File,
    pub trace: Option<usize>,
    server: Arc<status::Server>,
    guest: GuestId,
    _desk: Option<Desk>,
}

impl Watch {
    /// Returns `None` in a driver VM, as the relay sees the same calls.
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
        let server = status::Server::new(role, arbiter.clone(), move |order| {
            let (reply, outcome) = mpsc::channel();
            let _ = events.send(Event::GuestCommand(order, reply));
            outcome.recv()?
        });
        let path = options.status_socket.as_deref().map(status::socket_named);
        let trace = options.trace_payload.or(options.trace.then_some(0));
        Ok(Some(Self {
            desk: path.map(|path| Desk::open(path, &server)).transpose()?,
            trace: trace.map(usize::from),
            server,
        }))
    }

    pub fn add(&self, guest: GuestId, socket: Option<PathBuf>) -> Result<Watched> {
        let (stats, file) = Mapped::create()?;
        let beside = socket.as_deref().filter(|_| self.desk.is_none());
        let beside = beside.map(status::socket_beside);
        self.server.add(guest, socket, stats);
        // Nobody has asked for this one, so the daemon goes on without it.
        let desk = beside.and_then(|path| {
            Desk::open(path, &self.server)
                .inspect_err(|error| log::info!("no status: {error}: use --status-socket"))
                .ok()
        });
        Ok(Watched {
            stats: file,
            trace: self.trace,
            server: self.server.clone(),
            guest,
            _desk: desk,
        })
    }
}

impl Watched {
    pub fn worker_has_ended(&self, failed: bool) {
        self.server.worker_has_ended(self.guest, failed);
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.server.remove(self.guest);
    }
}
