// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the host decides for a guest in every placement: which nodes it gets, with which specs.
//!
//! The engine on the host and the relay both answer the guest's control [`queue`] with this crate,
//! and count its calls with the [`monitor`].

pub mod input_kinds;
pub mod monitor;
pub mod node_registry;
pub mod offer;
pub mod queue;
pub mod sharing_choices;
pub mod spec_registry;
