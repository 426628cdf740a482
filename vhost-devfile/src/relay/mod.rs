// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The relay: the trusted part on the host when the device is in a driver VM.
//!
//! It is the vhost-user back end of both VMs, and both are hostile to it. It copies what was
//! granted, checks every mapping, and decides nothing by what the data path carries.

mod arena;
mod arena_ring;
mod bypass;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod guest;
mod link;
mod link_device;
mod loan;
mod lobby;
mod mappings;
mod pages;
mod parked;
mod pump;
mod remote_site;
mod reports;
mod revocations;
mod watch;

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vhost::vhost_user::Listener;

use self::guest::GuestDevice;
use self::link::Link;
use self::link_device::LinkDevice;
use self::lobby::Lobby;
use crate::catalog::Catalog;
use crate::sharing::{Seat, client};
use crate::sys::Locked;
use crate::transport::Notify;
use crate::transport::vhost::{Device, serve_one};
use crate::transport::window::Channel;
use crate::{monitor, sys};

/// A driver VM's breach of the protocol. It ends the session.
#[derive(Debug, thiserror::Error)]
#[error("the driver VM has {0}")]
struct Breach(&'static str);

#[derive(Clone, Serialize, Deserialize)]
pub struct Options {
    pub notify: Notify,
    pub heartbeat_timeout: Duration,
    pub use_kvm: bool,
}

struct Relay {
    catalog: Arc<Catalog>,
    options: Options,
    lobby: Lobby,
    /// The link whose engine knows of the guest's seat.
    seated: Mutex<Weak<Link>>,
}

impl Relay {
    /// Tells an engine whose calls it gets, now and after each of the user's commands.
    fn seat_on(&self, link: &Arc<Link>) -> nix::Result<()> {
        *self.seated.locked() = Arc::downgrade(link);
        client::seat().map_or(Ok(()), |seat| remote_site::seat(link, seat))
    }

    fn obey(&self, seat: Seat) {
        let link = self.seated.locked().upgrade();
        // An engine that has gone needs no word, and the next gets the seat as it is then.
        link.inspect(|link| _ = remote_site::seat(link, seat));
    }
}

/// Serves each socket's VMs one after the other, so that either VM outlives the other.
pub fn run(
    guest: Listener,
    link: Listener,
    arbiter: UnixStream,
    catalog: Catalog,
    mut options: Options,
) -> anyhow::Result<()> {
    // A trace is of the calls that pass through this process.
    options.use_kvm &= !monitor::is_tracing();
    let relay = Arc::new(Relay {
        catalog: Arc::new(catalog),
        options,
        lobby: Lobby::default(),
        seated: Mutex::default(),
    });
    let own = relay.clone();
    client::start(arbiter, move |seat, is_commanded| {
        if is_commanded {
            own.obey(seat);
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
