// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Inflicts faults on a rig, one after the other, and checks that it recovers as documented. The
//! recovery scenarios and `cargo xtask soak` share this.

pub mod faults;
mod fixture;
pub mod resource_snapshot;

pub use fixture::{DEFAULT_HEARTBEAT, Fixture, LONG_HEARTBEAT};
