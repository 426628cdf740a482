// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The fuzz targets that feed the guest driver's C, which `build.rs` compiles for user space.

pub mod answers;
pub(crate) mod ffi;
pub mod identity;
