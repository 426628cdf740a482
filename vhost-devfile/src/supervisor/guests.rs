// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The daemon's guests, as they are added and removed.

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
use super::keeper::keep_worker;
use super::launch::{Common, Launcher};
use super::socket::Socket;
use super::watch::Watch;
use super::{Endpoint, Event};
use crate::worker::{Peers, Role};

type Reply = mpsc::Sender<Result<()>>;

struct Guest {
    id: GuestId,
    socket: Option<PathBuf>,
    /// Dropping it ends the worker too, with nobody to tell.
    stop: oneshot::Sender<Reply>,
}

pub struct Guests {
    common: Arc<Common>,
    watch: Option<Watch>,
    events: UnboundedSender<Event>,
    guests: Vec<Guest>,
    keepers: JoinSet<Result<()>>,
    last_id: GuestId,
}

impl Guests {
    pub fn new(common: Common, watch: Option<Watch>, events: UnboundedSender<Event>) -> Self {
        Self {
            common: Arc::new(common),
            watch,
            events,
            guests: Vec::new(),
            keepers: JoinSet::new(),
            last_id: RandomState::new().hash_one(()) >> 1,
        }
    }

    pub fn add(&mut self, mut peers: Peers<Socket>, weight: u32) -> Result<()> {
        ensure!(
            self.guests.len() < MAX_GUESTS,
            "a daemon serves at most {MAX_GUESTS} guests"
        );
        self.last_id += 1;
        let (id, socket) = (self.last_id, peers.guest().and_then(Socket::path));
        let watch = self.watch.as_ref();
        let watched = watch.map(|watch| watch.add(id, socket.clone()));
        let watched = watched.transpose()?;
        if let Peers::Guest(socket) | Peers::Both(socket, _) = &mut peers
            && let Some(hang_up) = socket.take_hang_up()
        {
            let events = self.events.clone();
            tokio::spawn(async move {
                let _ = hang_up.await;
                let _ = events.send(Event::HangUp);
            });
        }
        let guest = peers.guest().map(|_| id);
        if let Some(guest) = guest {
            self.common.arbiter.add_guest(guest, weight);
        }
        if !self.guests.is_empty() {
            self.common.is_shared.store(true, Ordering::Relaxed);
        }
        let launcher = Launcher {
            common: self.common.clone(),
            peers,
            guest,
            watched,
        };
        let (stop, stopped) = oneshot::channel::<Reply>();
        self.keepers.spawn(async move {
            let mut reply = None;
            let result = keep_worker(&launcher, async { reply = stopped.await.ok() }).await;
            launcher.common.arbiter.remove_guest(id);
            drop(launcher);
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

    pub fn obey(&mut self, order: GuestCommand, reply: Reply) {
        if let Err(error) = self.begin(order, reply.clone()) {
            let _ = reply.send(Err(error));
        }
    }

    fn begin(&mut self, order: GuestCommand, reply: Reply) -> Result<()> {
        match order {
            GuestCommand::Add {
                socket_path,
                link_socket,
                weight,
                ..
            } => {
                let peers = self.peers(socket_path, link_socket)?;
                let open = |endpoint| Socket::open(endpoint, self.common.socket_group);
                self.add(peers.map_sockets(open)?, weight.clamp(1, MAX_WEIGHT))?;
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
                self.command(&socket, reply, |it, guest| {
                    it.bring_to_foreground(Some(guest))
                })?;
            }
            GuestCommand::Background { socket } => {
                self.command(&socket, reply, |it, _| it.bring_to_foreground(None))?;
            }
            GuestCommand::Weight { socket, weight } => {
                self.command(&socket, reply, move |it, guest| {
                    it.set_weight(guest, weight.clamp(1, MAX_WEIGHT))
                })?
            }
        }
        Ok(())
    }

    fn peers(&self, guest: PathBuf, link: Option<PathBuf>) -> Result<Peers<Endpoint>> {
        let guest = Endpoint::Path(guest);
        Ok(match (&self.common.role, link) {
            (Role::Relay { .. }, Some(link)) => Peers::Both(guest, Endpoint::Path(link)),
            (Role::Relay { .. }, None) => {
                bail!("this daemon is a relay, so each guest needs a link: add --link-socket")
            }
            (_, Some(_)) => bail!("this daemon has no driver VM: remove --link-socket"),
            (_, None) => Peers::Guest(guest),
        })
    }

    /// A command waits for the workers, so it gets a thread.
    fn command(
        &self,
        socket: &Path,
        reply: Reply,
        command: impl FnOnce(&Arbiter, GuestId) -> bool + Send + 'static,
    ) -> Result<()> {
        let (arbiter, guest) = (
            self.common.arbiter.clone(),
            self.guests[self.find(socket)?].id,
        );
        Ok(sys::spawn("command", move || {
            let _ = reply.send(match command(&arbiter, guest) {
                true => Ok(()),
                false => Err(anyhow!(
                    "a worker has not answered, so this takes effect when it does: see whether it \
                     or its driver VM has been stopped"
                )),
            });
        })?)
    }

    /// Resolves if a guest can no longer have a worker.
    pub async fn failure(&mut self) -> anyhow::Error {
        loop {
            match self.keepers.join_next().await {
                Some(Ok(Ok(()))) => {}
                Some(Ok(Err(error))) => return error,
                Some(Err(error)) => return error.into(),
                None => return std::future::pending().await,
            }
        }
    }

    pub async fn stop(mut self) {
        self.guests.clear();
        self.keepers.join_all().await;
    }
}
