// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The relay: the trusted part on the host when the device is in a driver VM.
//!
//! The relay is the vhost-user back end of both the guest and the driver VM, and trusts neither. It
//! copies only the granted bytes of each request, and checks every mapping. Its access checks do
//! not depend on the contents of the requests and replies that it copies.
//!
//! `guest` serves the guest's device, and `link_device` the driver VM's. They meet in a
//! [`link::Link`], which is one session with an engine. [`pump`] is the data path, and `pages`
//! checks the pages that the engine offers for a mapping.

pub mod arena;
mod arena_in_ram;
mod arena_ring;
mod bypass;
pub mod engine_reports;
mod guest;
pub mod link;
mod link_device;
mod loan;
pub mod mappings;
mod monitor_hooks;
mod pages;
mod pending_calls;
mod pending_link;
pub mod pump;
pub mod remote_nodes;
mod revocations;

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::Duration;

use devfile_base::sys;
use devfile_base::sys::Locked;
use devfile_control::monitor;
use devfile_control::spec_registry::SpecRegistry;
use devfile_ipc::arbiter::{GuestPriority, client};
use devfile_virtio::Notify;
use devfile_virtio::vhost::{Device, serve_one};
use devfile_virtio::window::Channel;
use serde::{Deserialize, Serialize};
use vhost::vhost_user::Listener;

use crate::guest::GuestDevice;
use crate::link::Link;
use crate::link_device::LinkDevice;
use crate::pending_link::PendingLink;

/// A driver VM's violation of the protocol, which ends the session.
#[derive(Debug, thiserror::Error)]
#[error("the driver VM has {0}")]
pub struct ProtocolViolation(&'static str);

#[derive(Clone, Serialize, Deserialize)]
pub struct Options {
    pub notify: Notify,
    pub heartbeat_timeout: Duration,
    pub use_kvm: bool,
}

struct Relay {
    spec_registry: Arc<SpecRegistry>,
    options: Options,
    pending_link: PendingLink,
    /// The link to the engine that must be told when the guest's priority changes.
    priority_link: Mutex<Weak<Link>>,
}

impl Relay {
    /// Sends the guest's priority to this link's engine, now and after each of the user's commands.
    fn send_priority_to(&self, link: &Arc<Link>) -> nix::Result<()> {
        *self.priority_link.locked() = Arc::downgrade(link);
        client::priority().map_or(Ok(()), |priority| {
            remote_nodes::send_priority(link, priority)
        })
    }

    fn on_priority_command(&self, priority: GuestPriority) {
        let link = self.priority_link.locked().upgrade();
        // Errors are ignored: if the engine has gone, the next one gets the priority after its
        // greeting.
        link.inspect(|link| _ = remote_nodes::send_priority(link, priority));
    }
}

/// Runs the relay. Each of the two sockets accepts a new QEMU when the last has gone, so either VM
/// can be restarted while the other runs.
pub fn run(
    guest: Listener,
    link: Listener,
    arbiter: UnixStream,
    spec_registry: SpecRegistry,
    mut options: Options,
) -> anyhow::Result<()> {
    // Calls that KVM carries do not pass through this process, so they could not be traced.
    options.use_kvm &= !monitor::is_tracing();
    let relay = Arc::new(Relay {
        spec_registry: Arc::new(spec_registry),
        options,
        pending_link: PendingLink::default(),
        priority_link: Mutex::default(),
    });
    let own = relay.clone();
    client::start(arbiter, move |priority, is_user_command| {
        if is_user_command {
            own.on_priority_command(priority);
        }
    })?;
    let (failed, failure) = mpsc::channel();
    keep_serving(guest, relay.clone(), GuestDevice::new, failed.clone())?;
    keep_serving(link, relay, LinkDevice::new, failed)?;
    Err(failure.recv()?)
}

fn keep_serving<D: Device>(
    mut listener: Listener,
    relay: Arc<Relay>,
    device: fn(Arc<Relay>, Channel) -> D,
    failed: mpsc::Sender<anyhow::Error>,
) -> std::io::Result<()> {
    sys::spawn("accept", move || {
        loop {
            if let Err(error) = serve_one(&mut listener, |channel| device(relay.clone(), channel)) {
                let _ = failed.send(error);
                return;
            }
        }
    })
}
