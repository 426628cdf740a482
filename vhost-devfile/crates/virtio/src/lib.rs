// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Virtio rings and vhost-user: how requests arrive, and how pages reach a window.

mod blocker;
mod borrowed;
mod busy;
mod chain;
mod dirty_log;
mod events;
mod fence;
mod job;
mod locate;
pub mod message;
pub mod pool;
mod ring;
pub mod source;
mod spin;
pub mod vhost;
pub mod window;

pub use blocker::{Blocked, MigrationBlocker};
pub use chain::Chain;
pub use dirty_log::DirtyLog;
pub use events::EventRing;
pub use locate::locate;
pub use ring::{Delegate, LiveRing, Ring};
pub use spin::{Notify, SPIN_MICROSECONDS, Spinner, prepare_spinning};

/// A snapshot of a peer's memory table. A *peer* is whoever drives a ring: a VM, or for an engine
/// in a driver VM, the relay.
pub type Memory = std::sync::Arc<Ram>;

/// A peer's RAM, mapped into this process. Each write to it is logged while the peer migrates.
pub type Ram = vm_memory::GuestMemoryMmap<DirtyLog>;
