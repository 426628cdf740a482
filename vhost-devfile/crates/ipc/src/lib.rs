// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The messages between the supervisor and its workers, and a worker's connection to the arbiter.

pub mod arbiter;
pub mod channel;
pub mod inventory;
mod policy;

pub use policy::SharePolicy;
