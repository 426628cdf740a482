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

/// How long the guest has to give up a mapping. The driver waits meanwhile, and so does any other
/// guest that uses it. A running guest needs only milliseconds.
const ACK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
struct State {
    unsent: BTreeSet<Place>,
    /// How many lists the guest has been sent, and how many of them it has acted on.
    sent: u64,
    acknowledged: u64,
    /// The guest has missed a deadline, and has not caught up since. Revocations do not wait for
    /// the guest while this is set.
    is_late: bool,
    is_closed: bool,
}

#[derive(Default)]
pub struct Revocations {
    state: Mutex<State>,
    changed: Condvar,
}

impl Revocations {
    /// Tells the guest to give up the mapping at `place`, and waits. Returns whether the guest has
    /// unmapped it from its programs in time.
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

    /// Drops the pending revocation of a mapping that has been removed, so that a guest that never
    /// asks for the list cannot make it grow.
    pub(crate) fn forget(&self, place: Place) {
        let mut state = self.state.locked();
        // Unless the guest is late, `announce` is still waiting for a list with this place.
        if state.is_late {
            state.unsent.remove(&place);
        }
    }

    /// Handles the guest's `REVOKED`: acknowledges the last list, and waits for the next.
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
