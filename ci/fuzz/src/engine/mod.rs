// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The fuzz targets that feed the engine.

pub mod checkpoint;
mod fake_driver;
pub mod request;
