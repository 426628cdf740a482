// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The supervisor is the process that the user starts. It owns the sockets, finds the nodes, runs
//! the arbiter, handles signals and keeps a worker running for each guest. It maps no VM's memory.

pub mod arbiter;
pub mod guest_command;
mod guests;
pub mod inventory;
mod links;
pub mod monitoring;
mod restart;
pub mod socket;
pub mod socket_proxy;
mod spawn;
pub mod specs;
pub mod status;

use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use devfile_base::sandbox::Sandbox;
use log::LevelFilter;
use nix::unistd::Gid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::unbounded_channel;

use self::arbiter::{Arbiter, ArbiterRole};
use self::guest_command::GuestCommand;
use self::guests::Guests;
use self::inventory::{Devices, Inventory};
use self::monitoring::Monitoring;
pub use self::socket::{Endpoint, group};
use self::spawn::Daemon;
use crate::worker::{Role, VmChannels};

/// The checked options.
pub struct Config {
    pub role: Role,
    /// Each guest's channels and weight.
    pub guests: Vec<(VmChannels<Endpoint>, u32)>,
    pub socket_group: Option<Gid>,
    /// Empty for a relay.
    pub devices: Devices,
    pub sandbox: Sandbox,
    pub read_only: bool,
    pub monitoring: monitoring::Options,
}

/// What other threads send to the main thread, which alone starts workers.
enum Event {
    GuestCommand(GuestCommand, mpsc::Sender<anyhow::Result<()>>),
    Link(PathBuf),
    /// The connection that was inherited through `--fd` has ended.
    HangUp,
}

// The runtime has one thread, since a worker's parent-death signal is tied to the thread that
// started it.
#[tokio::main(flavor = "current_thread")]
pub async fn run(config: Config, log_level: LevelFilter) -> anyhow::Result<()> {
    // Handle signals before creating the sockets, so that the sockets are always removed.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let (events, mut inbox) = unbounded_channel();
    let mut opened = Vec::new();
    for (channels, weight) in config.guests {
        match &channels {
            VmChannels::LinkNode(pattern) if links::is_pattern(pattern) => {
                let events = events.clone();
                links::follow(pattern, move |node| _ = events.send(Event::Link(node)))?;
            }
            _ => {
                let open = |endpoint| socket::Socket::open(endpoint, config.socket_group);
                opened.push((channels.map_sockets(open)?, weight));
            }
        }
    }
    let arbiter_role = match config.role {
        Role::Host { .. } => ArbiterRole::Host,
        Role::Engine { .. } => ArbiterRole::DriverVm,
        Role::Relay { .. } => ArbiterRole::Relay,
    };
    let inventory = (arbiter_role != ArbiterRole::Relay).then(|| Inventory::start(config.devices));
    let inventory = inventory.transpose()?;
    let arbiter = Arbiter::new(arbiter_role, inventory.clone());
    let monitoring = Monitoring::start(config.monitoring, &config.role, &arbiter, events.clone())?;
    let sandbox = match &inventory {
        Some(inventory) => (config.sandbox).for_nodes(inventory.directories(), !config.read_only),
        None => config.sandbox.for_relay(),
    };
    let spec_registry = config.role.spec_registry().cloned().map(Arc::new);
    let nodes = inventory
        .map(|inventory| inventory::Server::new(inventory, spec_registry, config.read_only));
    let daemon = Daemon {
        role: config.role,
        sandbox,
        log_level,
        socket_group: config.socket_group,
        nodes,
        arbiter,
        is_shared: (opened.len() > 1).into(),
    };
    let mut guests = Guests::new(daemon, monitoring, events);
    for (channels, weight) in opened {
        guests.add(channels, weight)?;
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
            Some(Event::GuestCommand(command, reply)) => guests.execute(command, reply),
            Some(Event::Link(node)) => {
                if let Err(error) = guests.add(VmChannels::LinkNode(node), 1) {
                    log::warn!("{error:#}");
                }
            }
        }
    };
    guests.stop().await;
    result
}
