// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs commands on a machine: in a VM over a virtio port, or on this one over a socket pair.
//!
//! The agent is xtask itself, started as `xtask agent`. On this machine it is the parent of every
//! QEMU, daemon and set-up process, and ends them all when xtask goes, however that happens.

mod client;
mod process;
mod server;
mod wire;

pub use client::{Agent, Job, SELF, Sink, strict};
pub use process::{Deadline, Output, Process};
pub use server::{Args, run};
