// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The supervisor's end of the status socket.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use devfile_base::sys;
use devfile_base::sys::Locked;
use devfile_control::monitor::shared_stats::MappedStats;
use devfile_ipc::arbiter::GuestId;
use devfile_ipc::channel;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Uid, geteuid};

use super::snapshot::{GuestSource, Role, Snapshot};
use crate::supervisor::arbiter::Arbiter;
use crate::supervisor::guest_command::GuestCommand;

/// How long a client may stay silent or not read. Also the pause after `accept` has failed, as it
/// does when descriptors run out.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Server {
    role: Role,
    arbiter: Arc<Arbiter>,
    execute: Box<dyn Fn(GuestCommand) -> anyhow::Result<()> + Send + Sync>,
    guests: Mutex<BTreeMap<GuestId, (Option<PathBuf>, MappedStats)>>,
    started: Instant,
    worker_failures: AtomicU64,
}

impl Server {
    pub fn new(
        role: Role,
        arbiter: Arc<Arbiter>,
        execute: impl Fn(GuestCommand) -> anyhow::Result<()> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            role,
            arbiter,
            execute: Box::new(execute),
            guests: Mutex::default(),
            started: Instant::now(),
            worker_failures: AtomicU64::new(0),
        })
    }

    pub fn add(&self, guest: GuestId, socket: Option<PathBuf>, shared_stats: MappedStats) {
        self.guests.locked().insert(guest, (socket, shared_stats));
    }

    pub fn remove(&self, guest: GuestId) {
        self.guests.locked().remove(&guest);
    }

    pub fn worker_has_ended(&self, guest: GuestId, failed: bool) {
        if let Some((_, shared_stats)) = self.guests.locked().get(&guest) {
            shared_stats.end_worker();
        }
        self.worker_failures
            .fetch_add(failed.into(), Ordering::Relaxed);
    }

    /// Serves until the socket is shut down.
    pub fn serve(self: Arc<Self>, listener: UnixListener) -> io::Result<()> {
        sys::spawn("status", move || {
            for client in listener.incoming() {
                let server = self.clone();
                match client {
                    // A client that has gone needs no answer.
                    Ok(client) => {
                        _ = sys::spawn("status-client", move || _ = server.answer(client))
                    }
                    Err(error) if error.kind() == ErrorKind::InvalidInput => return,
                    Err(_) => std::thread::sleep(TIMEOUT),
                }
            }
        })
    }

    fn snapshot(&self) -> Snapshot {
        let guests = self.guests.locked();
        let sources = guests.iter().map(|(guest, (socket, stats))| GuestSource {
            socket: socket.as_deref(),
            priority: self.arbiter.priority(*guest),
            shared_stats: stats,
        });
        let sources = Vec::from_iter(sources);
        let failures = self.worker_failures.load(Ordering::Relaxed);
        Snapshot::read(&sources, self.role, self.started.elapsed(), failures)
    }

    /// Sends a snapshot, and shuts down the sending side to mark its end. The client may then send
    /// a `GuestCommand`, together with a socket on which to receive the outcome.
    fn answer(&self, mut client: UnixStream) -> io::Result<()> {
        // Check the user, because the socket's mode may have been widened together with that of the
        // vhost-user socket beside it.
        let user = Uid::from_raw(getsockopt(&client, sockopt::PeerCredentials)?.uid());
        if user != geteuid() && !user.is_root() {
            return Ok(());
        }
        client.set_write_timeout(Some(TIMEOUT))?;
        client.set_read_timeout(Some(TIMEOUT))?;
        client.write_all(&serde_json::to_vec(&self.snapshot())?)?;
        client.shutdown(Shutdown::Write)?;

        let (command, Some(reply)) = channel::receive(&client)? else {
            return Ok(());
        };
        let outcome = (self.execute)(command).map_err(|error| format!("{error:#}"));
        channel::send(&OwnedFd::from(reply).into(), &outcome, None)
    }
}
