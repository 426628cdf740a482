// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Sends events by filling the empty buffers that the peer keeps in its event ring.

use std::sync::Arc;

use devfile_base::sys::Waker;
use devfile_protocol::Event;
use zerocopy::IntoBytes;

use crate::message::EventSink;
use crate::{Chain, Ring};

pub struct EventRing {
    ring: Arc<Ring>,
    chain: Chain,
}

impl EventRing {
    pub fn new(ring: Arc<Ring>) -> Self {
        Self {
            ring,
            chain: Chain::default(),
        }
    }
}

impl EventSink for EventRing {
    fn wake_on_room(&self, waker: &Arc<Waker>) -> nix::Result<()> {
        self.ring.wake_on_kick(waker)
    }

    fn send(&mut self, event: &Event) -> bool {
        while let Some(mut live) = self.ring.lock_live() {
            if live.take(&mut self.chain) {
                // A kick for new buffers is needed only once the ring has run out of them.
                live.suppress_kicks();
                let fits = live.write(&self.chain, 0, event.as_bytes()).is_ok();
                live.complete(&self.chain, if fits { size_of::<Event>() } else { 0 });
                return true;
            }
            if !live.allow_kicks() {
                break;
            }
        }
        false
    }
}
