// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks a guest's requests against their node's spec, and replays them on the real node.
//!
//! The guest is not trusted: no value that it sends reaches a driver as an address or a descriptor.
//!
//! Start reading at `Engine::dispatch`, which passes each request on:
//!
//! | Requests | Module |
//! |---|---|
//! | Reads and writes | `transfer` |
//! | Ioctls, and commands that are sent with `write` | `ioctl` |
//! | Poll, `fasync`, `flock`, seek and sync | `file` |
//! | Memory that a driver keeps | `kept_memory` |
//! | Mappings that cannot be put in a window | `shadow` |
//! | Files in sysfs | `setting` |
//!
//! [`sharing`] decides when a call may reach a device that other guests use too, and [`hooks`] is
//! where a class of device adds checks of its own.

#![warn(unreachable_pub)]

mod bound_spec;
mod cancel;
mod engine;
mod file;
mod file_table;
pub mod hooks;
mod host_notifier;
mod ioctl;
mod kept_memory;
mod opener;
mod readiness;
mod scratch;
mod setting;
mod shadow;
pub mod sharing;
mod transfer;

pub use crate::bound_spec::BoundSpec;
pub use crate::engine::{Engine, Thread};
pub use crate::file::File;
pub use crate::host_notifier::HostNotifier;
pub use crate::kept_memory::DirectMemory;
pub use crate::readiness::block_signals;
