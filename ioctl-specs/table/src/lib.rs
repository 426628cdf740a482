// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Compiled ioctl specs: their format, verifier and walker, and the metadata that stays on the
//! host.
//!
//! A [`Table`] holds a small program for each ioctl. To *walk* a call is to run that program over
//! the call's arguments, which finds every buffer, descriptor and piece of kept memory that the
//! driver will use. The guest driver has the same verifier and walker in C, in
//! `guest-driver/spec/`, and tests keep the two in agreement. `docs/internals/spec-tables.md`
//! describes the format.
//!
//! The trusted relay links this crate, so it must not depend on the compiler.

#![forbid(unsafe_code)]

mod compat;
mod convert;
mod engine_checks;
pub mod format;
mod machine;
mod matcher;
pub mod model;
mod restrict;
mod spec;
#[cfg(test)]
mod tests;
mod verify;
mod walk;
mod walk_results;

pub use compat::Compat;
pub use convert::{Converter, Narrow};
pub use matcher::Matcher;
pub use spec::{Metadata, Spec, is_setting_path, is_sysfs_path, split_class_path};
pub use verify::{Error, Table};
pub use walk::{BY_VALUE, Buffer, Call, Reference, Refusal, Source, Target, Walked};
pub use walk_results::{Action, Results};

/// `read` is forwarded.
pub const READ: u32 = 0x01;
/// `write` is forwarded.
pub const WRITE: u32 = 0x02;
/// `mmap` is forwarded.
pub const MMAP: u32 = 0x04;
/// The data is a byte stream, so a `read` or `write` may be split into several.
pub const STREAM: u32 = 0x08;
/// The data of `read` and `write` has the same layout for 32-bit callers.
pub const COMPAT_DATA: u32 = 0x10;
/// Setting `O_ASYNC` also gives the file a default owner for `SIGIO`.
pub const ASYNC_OWNER: u32 = 0x20;
/// All opens by one guest thread must be made by one engine thread.
pub const SAME_THREAD: u32 = 0x80;
/// The engine opens the node only for reading. A policy sets this, never a spec.
pub const READ_ONLY: u32 = 0x100;
/// Each `write` is a command, which is walked as an ioctl is.
pub const COMMANDS: u32 = 0x200;
/// Each mapping is new memory that the driver does not use, so a shadow needs no sync points.
pub const ANONYMOUS: u32 = 0x800;

/// The driver reads the buffer.
pub const DIR_IN: u32 = 0x1;
/// The driver writes the buffer.
pub const DIR_OUT: u32 = 0x2;
