// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tells a guest which mappings their driver wants back, and waits for it to give them up.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use devfile_base::sys::Locked;
use devfile_protocol::MAX_REVOKED;
use devfile_virtio::window::Place;
use nix::Result;
use nix::errno::Errno;

/// The driver waits meanwhile, and with it any other guest. A running guest needs milliseconds.
const ACK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
struct State {
    unsent: BTreeSet<Place>,
    /// The lists that the guest has been sent, and those among them that it has acted on.
    sent: u64,
    acknowledged: u64,
    /// The guest has missed a deadline, and has not caught up since. Nobody waits for it then.
    is_late: bool,
    is_closed: bool,
}

#[derive(Default)]
pub struct Revocations {
    state: Mutex<State>,
    changed: Condvar,
}

impl Revocations {
    /// Returns whether the guest has taken the mapping from its programs in time.
    pub(crate) fn announce(&self, place: Place) -> bool {
        let list = {
            let mut state = self.state.locked();
            state.unsent.insert(place);
            self.changed.notify_all();
            state.sent + 1
        };
        let deadline = Some(Instant::now() + ACK_TIMEOUT);
        let mut state = self.state.locked_until(&self.changed, deadline, |state| {
            state.acknowledged >= list || state.is_late || state.is_closed
        });
        state.is_late |= state.acknowledged < list;
        !state.is_late
    }

    /// The mapping has gone. A guest that never asks must not make the list grow.
    pub(crate) fn forget(&self, place: Place) {
        let mut state = self.state.locked();
        // Otherwise the driver is waiting for the list that has it.
        if state.is_late {
            state.unsent.remove(&place);
        }
    }

    /// Acknowledges the last list, and waits for the next.
    pub(crate) fn next(&self) -> Result<Vec<Place>> {
        {
            let mut state = self.state.locked();
            state.acknowledged = state.sent;
            state.is_late &= !state.unsent.is_empty();
            self.changed.notify_all();
        }
        let has_news = |state: &State| state.is_closed || !state.unsent.is_empty();
        let mut state = self.state.locked_when(&self.changed, has_news);
        if state.is_closed {
            return Err(Errno::ENODEV);
        }
        state.sent += 1;
        let places = std::iter::from_fn(|| state.unsent.pop_first());
        Ok(places.take(MAX_REVOKED).collect())
    }

    pub(crate) fn close(&self) {
        self.state.locked().is_closed = true;
        self.changed.notify_all();
    }
}
