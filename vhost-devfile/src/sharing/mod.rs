// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the workers of several guests must agree on; see `docs/sharing.md`.
//!
//! The supervisor's [`Arbiter`] decides who has each device, and whose window has each page of a
//! driver VM. A worker reaches it through the [`client`], and never on the path of a call that
//! finds the device its own.

mod arbiter;
pub mod client;
pub mod command;
mod daemon_lock;
mod device;
mod keys;
mod messages;
mod options;
mod overlay;
mod pages;
mod server;
pub mod tally;

pub use self::arbiter::{Arbiter, Duty};
pub use self::messages::{GuestId, Request, Saved, Seat, Standing};
pub use self::options::{Choices, MAX_WEIGHT, Options, Terms};
pub use self::server::Attendance;
