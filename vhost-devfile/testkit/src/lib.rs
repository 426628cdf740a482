// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A user-space front end for `vhost-devfile`: it plays QEMU and the guest's driver, with no VM.
//!
//! [`Device`] is QEMU's part, [`Queue`] a split ring's driver, and [`Guest`] speaks the protocol.
//! [`Forwarded`] has a daemon do a piece of [`Work`] over and over. The benchmark and the daemon's
//! integration tests are built on them.

mod daemon;
mod device;
pub mod driver_vm;
mod forwarded;
mod guest;
mod memory;
mod queue;
pub mod ring;
mod stand_in;
mod tracer;
mod window;
mod work;

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;

pub use daemon::{Daemon, cpu_time};
pub use device::{Device, Role};
pub use forwarded::{Counter, Forwarded};
pub use guest::{Answer, Call, Guest, READ_WRITE};
pub use memory::Memory;
pub use queue::{Queue, Segment, Ticket, Waiting};
pub use window::Window;
pub use work::{FLAT_IOCTL, IOCTL_BYTES, Work};

/// How long anything may take before the daemon counts as stuck, even on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Tries `attempt` until it gives a value, for at most [`PATIENCE`].
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> anyhow::Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return Ok(value);
        }
        anyhow::ensure!(start.elapsed() < PATIENCE, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Connects to a socket whose path exists, though it may not be listening yet.
pub fn connect(path: &Path) -> anyhow::Result<UnixStream> {
    let socket = wait_for("the daemon to listen", || match UnixStream::connect(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => None,
        outcome => Some(outcome),
    })?;
    socket.with_context(|| path.display().to_string())
}
