// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Compiled ioctl specs: their format, verifier and walker.
//!
//! `guest-driver/spec/*.c` are the same in C, and tests
//! keep the two in agreement. `docs/internals/spec-tables.md` describes the format.

#![forbid(unsafe_code)]

mod after;
pub mod format;
mod judge;
mod machine;
mod matcher;
pub mod model;
mod restrict;
mod spec;
#[cfg(test)]
mod tests;
mod verify;
mod walk;

pub use after::{Action, Results};
pub use matcher::Matcher;
pub use spec::{Metadata, Spec, is_sysfs_path, split_class_path};
pub use verify::{Error, Table};
pub use walk::{BY_VALUE, Buffer, Call, Reference, Refusal, Source, Target, Walked};

/// `read` is forwarded.
pub const READ: u32 = 0x01;
/// `write` is forwarded.
pub const WRITE: u32 = 0x02;
/// `mmap` is forwarded.
pub const MMAP: u32 = 0x04;
/// A transfer may be split.
pub const STREAM: u32 = 0x08;
/// What is read and written suits 32-bit callers.
pub const COMPAT_DATA: u32 = 0x10;
/// `O_ASYNC` sets a default owner.
pub const ASYNC_OWNER: u32 = 0x20;
/// All opens by one of the guest's threads must come from one thread.
pub const SAME_THREAD: u32 = 0x80;
/// The engine opens the node only for reading. A policy sets this, never a spec.
pub const READ_ONLY: u32 = 0x100;
/// Each `write` is a command, which is walked as an ioctl is.
pub const COMMANDS: u32 = 0x200;

/// The driver reads the buffer.
pub const DIR_IN: u32 = 0x1;
/// The driver writes the buffer.
pub const DIR_OUT: u32 = 0x2;
