// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tells the monitor of each call that the relay forwards.
//!
//! The monitor reads the guest's memory, never the arena, where a driver VM could rewrite requests.

use devfile_base::sys::negated;
use devfile_control::monitor::{Call, CallBytes, Monitor, Outcome, Part, TraceLine};
use devfile_protocol::Reply;
use devfile_virtio::{Chain, LiveRing};
use nix::Result;
use nix::errno::Errno;

struct ChainBytes<'a> {
    live: &'a LiveRing<'a>,
    chain: &'a Chain,
    written: usize,
}

impl CallBytes for ChainBytes<'_> {
    fn size(&self, part: Part) -> usize {
        match part {
            Part::Request => self.chain.readable.len(),
            Part::Reply => self.written,
        }
    }

    fn copy(&mut self, part: Part, offset: usize, into: &mut [u8]) -> Result<()> {
        match part {
            Part::Request => self.live.read(self.chain, offset, into.into()),
            Part::Reply => self.live.read_back(self.chain, offset, into),
        }
    }
}

pub(crate) fn begin(monitor: Option<&Monitor>, live: &LiveRing, chain: &Chain) -> Option<Call> {
    let bytes: &mut dyn CallBytes = &mut ChainBytes {
        live,
        chain,
        written: 0,
    };
    monitor?.begin(bytes.get(Part::Request, 0)?, bytes)
}

/// Whether the file's spec says that the call may be made twice.
pub(crate) fn is_repeatable(monitor: Option<&Monitor>, live: &LiveRing, chain: &Chain) -> bool {
    let bytes: &mut dyn CallBytes = &mut ChainBytes {
        live,
        chain,
        written: 0,
    };
    let monitored = monitor.zip(bytes.get(Part::Request, 0));
    monitored.is_some_and(|(monitor, header)| monitor.is_repeatable(&header, bytes))
}

/// Reports the end of a call. `written` is the length of the driver VM's reply, or the error with
/// which the relay has refused the call.
pub(crate) fn end(
    monitored: Option<(&Monitor, Call)>,
    live: &LiveRing,
    chain: &Chain,
    written: Result<usize>,
) -> TraceLine {
    let Some((monitor, call)) = monitored else {
        return TraceLine::default();
    };
    let bytes: &mut dyn CallBytes = &mut ChainBytes {
        live,
        chain,
        written: written.unwrap_or(0),
    };
    let outcome = match (written, bytes.get::<Reply>(Part::Reply, 0)) {
        (Err(errno), _) => Outcome::Refused(errno),
        (_, Some(reply)) => Outcome::Opaque(reply.result),
        // The guest driver turns a reply that is too short into `EIO`.
        (_, None) => Outcome::Replayed(negated(Errno::EIO)),
    };
    monitor.end(call, bytes, outcome)
}
