// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs commands on a machine: in a VM over a virtio port, or on this machine over a socket pair.
//!
//! The agent is the current executable, started as `xtask agent`. On this machine it is the parent
//! of every QEMU, daemon and set-up process, and kills them all when its client ends, even by
//! SIGKILL.

mod client;
mod process;
mod server;
mod wire;

pub use client::{Agent, Job, SELF, Sink, strict};
pub use process::{Deadline, Output, Process};
pub use server::{Args, run};
