// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A worker process serves one guest: as its engine on the host, as its relay, or as its engine in
//! a driver VM.

mod driver_vm;
mod host;
pub mod inventory;
mod local_nodes;

use std::os::fd::{FromRawFd, RawFd};
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use devfile_base::sandbox::Sandbox;
use devfile_base::{logging, sandbox, sys};
use devfile_control::monitor;
use devfile_control::spec_registry::SpecRegistry;
use devfile_ipc::arbiter::client;
use devfile_virtio::Notify;
use log::LevelFilter;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use self::driver_vm::LinkNode;

/// The hidden argument that makes the program a worker.
pub const FLAG: &str = "--worker";

#[derive(Clone, Serialize, Deserialize)]
pub enum Role {
    Host {
        spec_registry: SpecRegistry,
        notify: Notify,
    },
    Relay {
        spec_registry: SpecRegistry,
        options: devfile_relay::Options,
    },
    Engine {
        notify: Option<Notify>,
    },
}

impl Role {
    pub fn spec_registry(&self) -> Option<&SpecRegistry> {
        match self {
            Self::Host { spec_registry, .. } | Self::Relay { spec_registry, .. } => {
                Some(spec_registry)
            }
            Self::Engine { .. } => None,
        }
    }
}

/// How a worker reaches its VMs. `S` stands for a vhost-user socket.
#[derive(Serialize, Deserialize)]
pub enum VmChannels<S> {
    Guest(S),
    /// A relay's two sockets: one for the guest, and one for its link in the driver VM.
    GuestAndLink(S, S),
    LinkNode(PathBuf),
}

impl<S> VmChannels<S> {
    pub fn guest(&self) -> Option<&S> {
        match self {
            Self::Guest(guest) | Self::GuestAndLink(guest, _) => Some(guest),
            Self::LinkNode(_) => None,
        }
    }

    pub fn as_ref(&self) -> VmChannels<&S> {
        match self {
            Self::Guest(guest) => VmChannels::Guest(guest),
            Self::GuestAndLink(guest, link) => VmChannels::GuestAndLink(guest, link),
            Self::LinkNode(path) => VmChannels::LinkNode(path.clone()),
        }
    }

    pub fn map_sockets<T, E>(
        self,
        mut map: impl FnMut(S) -> Result<T, E>,
    ) -> Result<VmChannels<T>, E> {
        Ok(match self {
            Self::Guest(guest) => VmChannels::Guest(map(guest)?),
            Self::GuestAndLink(guest, link) => VmChannels::GuestAndLink(map(guest)?, map(link)?),
            Self::LinkNode(path) => VmChannels::LinkNode(path),
        })
    }
}

/// What a worker reads from its standard input. The numbers are descriptors that it has inherited.
#[derive(Serialize, Deserialize)]
pub struct WorkerConfig {
    pub role: Role,
    pub channels: VmChannels<RawFd>,
    /// For an engine: the sockets to the supervisor's inventory.
    pub inventory: Option<[RawFd; 2]>,
    pub arbiter: RawFd,
    pub monitor: Option<monitor::Config>,
    /// All of the descriptors above. The worker closes any other.
    pub descriptors: Vec<RawFd>,
    pub sandbox: Sandbox,
    pub log_level: LevelFilter,
    /// The prefix that distinguishes this worker's log lines from those of other guests.
    pub label: Option<String>,
    pub supervisor: u32,
}

/// Sets the process up. Call this before starting any thread, so that all threads inherit the
/// settings.
fn prepare(supervisor: u32) -> anyhow::Result<()> {
    sandbox::drop_privileges()?;
    // Without a controlling terminal, no forwarded tty subjects the worker to job control.
    nix::unistd::setsid()?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(
        std::os::unix::process::parent_id() == supervisor,
        "the supervisor has gone"
    );
    devfile_virtio::prepare_spinning();
    sys::memory::prepare();
    Ok(devfile_engine::block_signals()?)
}

fn adopt<T: FromRawFd>(fd: RawFd) -> T {
    // SAFETY: the supervisor left this socket open for us, and nothing else owns it.
    unsafe { T::from_raw_fd(fd) }
}

pub fn run() -> anyhow::Result<()> {
    let config: WorkerConfig = serde_json::from_reader(std::io::stdin().lock())
        .with_context(|| format!("{FLAG} is for the daemon's own use"))?;
    // The supervisor has descriptors without close-on-exec: those that its parent left open, and
    // those that other workers have sent it. The call fails only on kernels too old for Landlock.
    // SAFETY: this process has opened nothing so far.
    let _ = unsafe { sys::file::close_all_except(&config.descriptors) };
    logging::init(config.log_level);
    config.label.into_iter().for_each(logging::set_label);
    // Started through /proc/self/exe, the process would be listed as "exe".
    prctl::set_name(c"vhost-devfile")?;
    prepare(config.supervisor).context("cannot set up a worker")?;
    let inventory = || {
        let sockets = config
            .inventory
            .context("the worker's configuration names no inventory")?;
        anyhow::Ok(inventory::Client::start(sockets.map(adopt))?)
    };
    let arbiter = adopt(config.arbiter);
    match (config.role, config.channels) {
        (
            Role::Host {
                spec_registry,
                notify,
            },
            VmChannels::Guest(guest),
        ) => {
            config.sandbox.enter()?;
            monitor::init(config.monitor)?;
            client::start(arbiter, |_, _| {})?;
            host::run(adopt(guest), inventory()?, spec_registry, notify)
        }
        (
            Role::Relay {
                spec_registry,
                options,
            },
            VmChannels::GuestAndLink(guest, link),
        ) => {
            config.sandbox.enter()?;
            monitor::init(config.monitor)?;
            devfile_relay::run(adopt(guest), adopt(link), arbiter, spec_registry, options)
        }
        (Role::Engine { notify }, VmChannels::LinkNode(link)) => {
            let link = LinkNode::start(&link).with_context(|| link.display().to_string())?;
            config.sandbox.enter()?;
            driver_vm::run(link, inventory()?, arbiter, notify)
        }
        _ => bail!("the worker's configuration does not fit its role"),
    }
}
