// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A worker process: it serves one guest, in one of the three roles.

use std::os::fd::{FromRawFd, RawFd};
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use log::LevelFilter;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::catalog::Catalog;
use crate::driver_vm::{self, LinkNode};
use crate::sandbox::{self, Sandbox};
use crate::transport::{self, Notify};
use crate::{engine, host, inventory, logging, monitor, relay, sharing, sys};

/// The hidden argument that makes the program a worker.
pub const FLAG: &str = "--worker";

#[derive(Clone, Serialize, Deserialize)]
pub enum Role {
    Host {
        catalog: Catalog,
        notify: Notify,
    },
    Relay {
        catalog: Catalog,
        options: relay::Options,
    },
    Engine {
        notify: Option<Notify>,
    },
}

impl Role {
    pub fn catalog(&self) -> Option<&Catalog> {
        match self {
            Self::Host { catalog, .. } | Self::Relay { catalog, .. } => Some(catalog),
            Self::Engine { .. } => None,
        }
    }
}

/// How a worker reaches its VMs. `S` stands for a vhost-user socket.
#[derive(Serialize, Deserialize)]
pub enum Peers<S> {
    Guest(S),
    /// The guest's, and that of its link in the driver VM.
    Both(S, S),
    LinkNode(PathBuf),
}

impl<S> Peers<S> {
    pub fn guest(&self) -> Option<&S> {
        match self {
            Self::Guest(guest) | Self::Both(guest, _) => Some(guest),
            Self::LinkNode(_) => None,
        }
    }

    pub fn as_ref(&self) -> Peers<&S> {
        match self {
            Self::Guest(guest) => Peers::Guest(guest),
            Self::Both(guest, link) => Peers::Both(guest, link),
            Self::LinkNode(path) => Peers::LinkNode(path.clone()),
        }
    }

    pub fn map_sockets<T, E>(self, mut map: impl FnMut(S) -> Result<T, E>) -> Result<Peers<T>, E> {
        Ok(match self {
            Self::Guest(guest) => Peers::Guest(map(guest)?),
            Self::Both(guest, link) => Peers::Both(map(guest)?, map(link)?),
            Self::LinkNode(path) => Peers::LinkNode(path),
        })
    }
}

/// What a worker reads from its standard input. It inherits the descriptors.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub role: Role,
    pub peers: Peers<RawFd>,
    /// For an engine: the sockets to the supervisor's inventory.
    pub inventory: Option<[RawFd; 2]>,
    pub arbiter: RawFd,
    pub monitor: Option<monitor::Orders>,
    pub sandbox: Sandbox,
    pub log_level: LevelFilter,
    /// Tells its lines from those of other guests.
    pub label: Option<String>,
    pub supervisor: u32,
}

/// Sets the process up. This comes before any thread, so that all inherit it.
fn prepare(supervisor: u32) -> anyhow::Result<()> {
    sandbox::drop_privileges()?;
    // Without a controlling terminal, no forwarded tty subjects the worker to job control.
    nix::unistd::setsid()?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(
        std::os::unix::process::parent_id() == supervisor,
        "the supervisor has gone"
    );
    transport::prepare_spinning();
    sys::memory::prepare();
    Ok(engine::block_signals()?)
}

fn adopt<T: FromRawFd>(fd: RawFd) -> T {
    // SAFETY: the supervisor left this socket open for us, and nothing else owns it.
    unsafe { T::from_raw_fd(fd) }
}

pub fn run() -> anyhow::Result<()> {
    let orders: Orders = serde_json::from_reader(std::io::stdin().lock())
        .with_context(|| format!("{FLAG} is for the daemon's own use"))?;
    logging::init(orders.log_level);
    orders.label.into_iter().for_each(logging::set_label);
    // Started through /proc/self/exe, the process would be listed as "exe".
    prctl::set_name(c"vhost-devfile")?;
    prepare(orders.supervisor).context("cannot set up a worker")?;
    let inventory = || {
        let sockets = orders.inventory.context("the orders name no inventory")?;
        anyhow::Ok(inventory::Client::start(sockets.map(adopt))?)
    };
    let arbiter = adopt(orders.arbiter);
    match (orders.role, orders.peers) {
        (Role::Host { catalog, notify }, Peers::Guest(guest)) => {
            orders.sandbox.enter()?;
            monitor::init(orders.monitor)?;
            sharing::client::start(arbiter, |_, _| {})?;
            host::run(adopt(guest), inventory()?, catalog, notify)
        }
        (Role::Relay { catalog, options }, Peers::Both(guest, link)) => {
            orders.sandbox.enter()?;
            monitor::init(orders.monitor)?;
            relay::run(adopt(guest), adopt(link), arbiter, catalog, options)
        }
        (Role::Engine { notify }, Peers::LinkNode(link)) => {
            let link = LinkNode::start(&link).with_context(|| link.display().to_string())?;
            orders.sandbox.enter()?;
            driver_vm::run(link, inventory()?, arbiter, notify)
        }
        _ => bail!("the orders do not fit the role"),
    }
}
