// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A device node on this machine: how it is found, described, identified and opened.
//!
//! Nothing here depends on the kind of device. `devfile-class` adds what some kinds need.

mod description;
mod error;
pub mod identity;
mod medium;
mod name;
mod node;
pub mod sysfs;

pub use description::{Description, NodeKey, Origin};
pub use error::{Error, is_missing};
pub use medium::Medium;
pub use name::{is_valid_name, last_component, valid_name_like};
pub use node::{Node, NodeParts, Opener, SettingOpener};
