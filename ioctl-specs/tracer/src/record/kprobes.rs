// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Registers hundreds of kprobes as one trace event. With an event for each probe, removing them
//! would take minutes.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result, bail};

use super::sys;

const EVENT: &str = "devfile_spec/site";

pub struct Kprobes {
    tracefs: OwnedFd,
    /// `kprobe_events`. It is locked to allow only one tracer at a time: a probe overwrites its
    /// call instruction, which a second tracer would then not find.
    control: File,
}

impl Kprobes {
    pub fn new() -> Result<Self> {
        let tracefs = sys::mount_tracefs().context("cannot mount tracefs: run as root")?;
        // Truncating the file would remove everybody's probes.
        let control = File::options()
            .append(true)
            .open(path(&tracefs, "kprobe_events"));
        let control = control.context("no kprobe events: trace on a kernel that has them")?;
        match control.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another trace is being made: wait for its end"),
            result => result.context("cannot lock kprobe_events")?,
        }
        let mut kprobes = Self { tracefs, control };
        // A tracer that was killed may have left its probes behind, disabled.
        kprobes.remove();
        Ok(kprobes)
    }

    pub fn add(&mut self, address: u64) -> io::Result<()> {
        // The kernel tells an event's probes apart by symbol and arguments, not by address. The
        // dummy argument makes each probe unique.
        let probe = format!("p:{EVENT} {address:#x} at=\\{address:#x}\n");
        self.control.write_all(probe.as_bytes())
    }

    /// The probes fire for as long as the returned descriptor is open.
    pub fn enable(&self) -> Result<OwnedFd> {
        let id = fs::read_to_string(path(&self.tracefs, &format!("events/{EVENT}/id")))?;
        Ok(sys::trace_event(id.trim().parse()?)?)
    }

    fn remove(&mut self) {
        // The write fails if the event does not exist, which is harmless.
        _ = self.control.write_all(format!("-:{EVENT}\n").as_bytes());
    }
}

impl Drop for Kprobes {
    fn drop(&mut self) {
        self.remove();
    }
}

fn path(tracefs: &OwnedFd, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", tracefs.as_raw_fd())
}
