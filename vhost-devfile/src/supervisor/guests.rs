// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The daemon's list of guests. Each guest has a task that keeps its worker running.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use anyhow::{Result, anyhow, bail, ensure};
use devfile_base::limits::MAX_GUESTS;
use devfile_base::sys;
use devfile_ipc::arbiter::{GuestId, MAX_WEIGHT};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::arbiter::Arbiter;
use super::guest_command::{GuestCommand, is_same_socket};
use super::monitoring::Monitoring;
use super::restart::keep_running;
use super::socket::Socket;
use super::spawn::{Daemon, WorkerSpawner};
use super::{Endpoint, Event};
use crate::worker::{Role, VmChannels};

type Reply = mpsc::Sender<Result<()>>;

struct Guest {
    id: GuestId,
    socket: Option<PathBuf>,
    /// Ends the worker, and takes the channel on which to confirm that. Dropping it also ends the
    /// worker.
    stop: oneshot::Sender<Reply>,
}

pub struct Guests {
    daemon: Arc<Daemon>,
    monitoring: Option<Monitoring>,
    events: UnboundedSender<Event>,
    guests: Vec<Guest>,
    tasks: JoinSet<Result<()>>,
    last_id: GuestId,
}

impl Guests {
    pub fn new(
        daemon: Daemon,
        monitoring: Option<Monitoring>,
        events: UnboundedSender<Event>,
    ) -> Self {
        Self {
            daemon: Arc::new(daemon),
            monitoring,
            events,
            guests: Vec::new(),
            tasks: JoinSet::new(),
            last_id: RandomState::new().hash_one(()) >> 1,
        }
    }

    pub fn add(&mut self, mut channels: VmChannels<Socket>, weight: u32) -> Result<()> {
        ensure!(
            self.guests.len() < MAX_GUESTS,
            "a daemon serves at most {MAX_GUESTS} guests"
        );
        self.last_id += 1;
        let (id, socket) = (self.last_id, channels.guest().and_then(Socket::path));
        let monitoring = self.monitoring.as_ref();
        let monitoring = monitoring.map(|it| it.add(id, socket.clone()));
        let monitoring = monitoring.transpose()?;
        if let VmChannels::Guest(socket) | VmChannels::GuestAndLink(socket, _) = &mut channels
            && let Some(hang_up) = socket.take_hang_up()
        {
            let events = self.events.clone();
            tokio::spawn(async move {
                let _ = hang_up.await;
                let _ = events.send(Event::HangUp);
            });
        }
        let guest = channels.guest().map(|_| id);
        if let Some(guest) = guest {
            self.daemon.arbiter.add_guest(guest, weight);
        }
        if !self.guests.is_empty() {
            self.daemon.is_shared.store(true, Ordering::Relaxed);
        }
        let spawner = WorkerSpawner {
            daemon: self.daemon.clone(),
            channels,
            guest,
            monitoring,
        };
        let (stop, stopped) = oneshot::channel::<Reply>();
        self.tasks.spawn(async move {
            let mut reply = None;
            let result = keep_running(&spawner, async { reply = stopped.await.ok() }).await;
            spawner.daemon.arbiter.remove_guest(id);
            drop(spawner);
            reply.into_iter().for_each(|reply| _ = reply.send(Ok(())));
            result
        });
        self.guests.push(Guest { id, socket, stop });
        Ok(())
    }

    fn find(&self, socket: &Path) -> Result<usize> {
        let is_at = |path: &PathBuf| is_same_socket(path, socket);
        let mut guests = self.guests.iter();
        let found = guests.position(|guest| guest.socket.as_ref().is_some_and(is_at));
        found.ok_or_else(|| {
            anyhow!(
                "{}: not a guest of this daemon: name a --socket-path, as `status` lists them",
                socket.display()
            )
        })
    }

    pub fn execute(&mut self, command: GuestCommand, reply: Reply) {
        if let Err(error) = self.start_command(command, reply.clone()) {
            let _ = reply.send(Err(error));
        }
    }

    fn start_command(&mut self, command: GuestCommand, reply: Reply) -> Result<()> {
        match command {
            GuestCommand::Add {
                socket_path,
                link_socket,
                weight,
                ..
            } => {
                let channels = self.channels(socket_path, link_socket)?;
                let open = |endpoint| Socket::open(endpoint, self.daemon.socket_group);
                self.add(channels.map_sockets(open)?, weight.clamp(1, MAX_WEIGHT))?;
                let _ = reply.send(Ok(()));
            }
            GuestCommand::Remove { socket } => {
                let index = self.find(&socket)?;
                ensure!(
                    self.guests.len() > 1,
                    "{}: the daemon's last guest: end the daemon instead",
                    socket.display()
                );
                let _ = self.guests.remove(index).stop.send(reply);
            }
            GuestCommand::Foreground { socket } => {
                self.run_on_arbiter(&socket, reply, |it, guest| {
                    it.bring_to_foreground(Some(guest))
                })?;
            }
            GuestCommand::Background { socket } => {
                self.run_on_arbiter(&socket, reply, |it, _| it.bring_to_foreground(None))?;
            }
            GuestCommand::Weight { socket, weight } => {
                self.run_on_arbiter(&socket, reply, move |it, guest| {
                    it.set_weight(guest, weight.clamp(1, MAX_WEIGHT))
                })?
            }
        }
        Ok(())
    }

    fn channels(&self, guest: PathBuf, link: Option<PathBuf>) -> Result<VmChannels<Endpoint>> {
        let guest = Endpoint::Path(guest);
        Ok(match (&self.daemon.role, link) {
            (Role::Relay { .. }, Some(link)) => {
                VmChannels::GuestAndLink(guest, Endpoint::Path(link))
            }
            (Role::Relay { .. }, None) => {
                bail!("this daemon is a relay, so each guest needs a link: add --link-socket")
            }
            (_, Some(_)) => bail!("this daemon has no driver VM: remove --link-socket"),
            (_, None) => VmChannels::Guest(guest),
        })
    }

    /// Runs `action` on a thread of its own, because it blocks until the workers have answered.
    fn run_on_arbiter(
        &self,
        socket: &Path,
        reply: Reply,
        action: impl FnOnce(&Arbiter, GuestId) -> bool + Send + 'static,
    ) -> Result<()> {
        let arbiter = self.daemon.arbiter.clone();
        let guest = self.guests[self.find(socket)?].id;
        Ok(sys::spawn("guest-command", move || {
            let _ = reply.send(match action(&arbiter, guest) {
                true => Ok(()),
                false => Err(anyhow!(
                    "a worker has not answered, so this takes effect when it does: see whether it \
                     or its driver VM has been stopped"
                )),
            });
        })?)
    }

    /// Resolves when a guest's worker cannot be started.
    pub async fn failure(&mut self) -> anyhow::Error {
        loop {
            match self.tasks.join_next().await {
                Some(Ok(Ok(()))) => {}
                Some(Ok(Err(error))) => return error,
                Some(Err(error)) => return error.into(),
                None => return std::future::pending().await,
            }
        }
    }

    pub async fn stop(mut self) {
        self.guests.clear();
        self.tasks.join_all().await;
    }
}
