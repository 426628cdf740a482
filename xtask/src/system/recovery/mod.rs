// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Inflicts faults on a rig, one after the other, and checks what docs/user/recovery.md promises.

mod bed;
pub mod census;
pub mod family;
pub mod faults;

pub use bed::{Bed, DEFAULT_HEARTBEAT, PATIENT_HEARTBEAT};
