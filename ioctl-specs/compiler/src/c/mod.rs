// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Asks the C compiler for the constants and types that a spec names.

pub mod abi_file;
mod dwarf;
pub mod headers;
pub mod types;
