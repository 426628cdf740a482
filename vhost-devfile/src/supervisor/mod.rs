// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The process that the user starts. It owns the sockets, finds the nodes, arbitrates, handles
//! signals and keeps a worker running for each guest. It maps no VM's memory.

pub mod arbiter;
pub mod guest_command;
mod guests;
pub mod inventory;
mod keeper;
mod launch;
mod links;
mod socket;
pub mod specs;
mod splice;
pub mod status;
pub mod watch;

use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use devfile_base::sandbox::Sandbox;
use devfile_base::sys;
use log::LevelFilter;
use nix::unistd::Gid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::unbounded_channel;

use self::arbiter::{Arbiter, Duty};
use self::guest_command::GuestCommand;
use self::guests::Guests;
use self::inventory::{Devices, Inventory};
use self::launch::Common;
pub use self::socket::{Endpoint, group};
use self::watch::Watch;
use crate::worker::{Peers, Role};

/// The options, checked.
pub struct Config {
    pub role: Role,
    /// With each one's weight.
    pub guests: Vec<(Peers<Endpoint>, u32)>,
    pub socket_group: Option<Gid>,
    /// None for a relay.
    pub devices: Devices,
    pub sandbox: Sandbox,
    pub read_only: bool,
    pub watch: watch::Options,
}

/// What other threads ask of the one that starts the workers.
enum Event {
    GuestCommand(GuestCommand, mpsc::Sender<anyhow::Result<()>>),
    Link(PathBuf),
    /// The one connection of an inherited socket has ended.
    HangUp,
}

// On one thread, since a worker's parent-death signal is tied to the thread that started it.
#[tokio::main(flavor = "current_thread")]
pub async fn run(config: Config, log_level: LevelFilter) -> anyhow::Result<()> {
    // Whatever our parent left open is not for a worker. Only kernels without Landlock lack this.
    let _ = sys::file::close_all_on_exec();
    // Before the sockets exist, so that they are always removed.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let (events, mut inbox) = unbounded_channel();
    let mut opened = Vec::new();
    for (peers, weight) in config.guests {
        match &peers {
            Peers::LinkNode(pattern) if links::is_pattern(pattern) => {
                let events = events.clone();
                links::follow(pattern, move |node| _ = events.send(Event::Link(node)))?;
            }
            _ => {
                let open = |endpoint| socket::Socket::open(endpoint, config.socket_group);
                opened.push((peers.map_sockets(open)?, weight));
            }
        }
    }
    let (duty, inventory) = match config.role {
        Role::Host { .. } => (Duty::Host, Some(Inventory::start(config.devices)?)),
        Role::Engine { .. } => (Duty::DriverVm, Some(Inventory::start(config.devices)?)),
        Role::Relay { .. } => (Duty::Relay, None),
    };
    let arbiter = Arbiter::new(duty, inventory.clone());
    let watch = Watch::start(config.watch, &config.role, &arbiter, events.clone())?;
    let sandbox = match &inventory {
        Some(inventory) => (config.sandbox).for_nodes(inventory.directories(), !config.read_only),
        None => config.sandbox.for_relay(),
    };
    let spec_registry = config.role.spec_registry().cloned().map(Arc::new);
    let nodes = inventory
        .map(|inventory| inventory::Server::new(inventory, spec_registry, config.read_only));
    let common = Common {
        role: config.role,
        sandbox,
        log_level,
        socket_group: config.socket_group,
        nodes,
        arbiter,
        is_shared: (opened.len() > 1).into(),
    };
    let mut guests = Guests::new(common, watch, events);
    for (peers, weight) in opened {
        guests.add(peers, weight)?;
    }

    let result = loop {
        let event = tokio::select! {
            _ = terminate.recv() => None,
            _ = interrupt.recv() => None,
            error = guests.failure() => break Err(error),
            event = inbox.recv() => event,
        };
        match event {
            None | Some(Event::HangUp) => break Ok(()),
            Some(Event::GuestCommand(order, reply)) => guests.obey(order, reply),
            Some(Event::Link(node)) => {
                if let Err(error) = guests.add(Peers::LinkNode(node), 1) {
                    log::warn!("{error:#}");
                }
            }
        }
    };
    guests.stop().await;
    result
}
