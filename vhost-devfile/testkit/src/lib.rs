// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A user-space front end for `vhost-devfile`: it plays QEMU and the guest's driver, with no VM.
//!
//! [`Device`] is QEMU's part, [`Queue`] is the driver of a split ring, and [`Guest`] speaks the
//! protocol. [`Runner`] has a daemon serve one [`Workload`] repeatedly. The benchmark, the daemon's
//! integration tests and the fuzz targets are built on this crate.

mod daemon;
mod device;
pub mod driver_vm;
mod fake_engine;
mod guest;
mod memory;
mod migration;
mod ptrace_counts;
mod queue;
pub mod ring;
mod runner;
mod window;
mod workload;

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;

pub use daemon::{Daemon, anonymous_memory, cpu_time};
pub use device::{Device, Role};
pub use guest::{Answer, Call, Guest, READ_WRITE, whole_transfer};
pub use memory::Memory;
pub use migration::{DirtyLog, LOG_PAGE_SIZE};
pub use queue::{Queue, Segment, Ticket, WaitMode};
pub use runner::{CostCounter, Runner};
pub use window::Window;
pub use workload::{FLAT_IOCTL, IOCTL_BYTES, Workload};

/// How long anything may take before the daemon counts as stuck, even on a busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(20);

/// Calls `attempt` until it returns a value, for at most [`TIMEOUT`].
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> anyhow::Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return Ok(value);
        }
        anyhow::ensure!(start.elapsed() < TIMEOUT, "timed out waiting for {what}");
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
