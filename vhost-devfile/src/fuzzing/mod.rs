// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The daemon's fuzz targets, which also run as seeded tests; see `docs/testing.md`.

pub mod checkpoint;
pub(crate) mod driver;
pub mod identity;
pub mod request;
pub(crate) mod vm;

pub use crate::relay::fuzzing::{link, reply};
