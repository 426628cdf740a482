// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Traces a program's ioctls on real nodes, and checks or drafts specs from what the drivers did.
//!
//! `record` makes a `trace`; `verify` and `learn` read one, and need no privilege.
//! `docs/reference/tracer.md` says which accesses a trace has.

pub mod learn;
mod ranges;
pub mod record;
pub mod trace;
pub mod verify;
