// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Shows the monitor the calls that the relay passes on.
//!
//! It looks at the guest's memory, never at the arena, where the driver VM could rewrite a request.

use devfile_base::sys::negated;
use devfile_control::monitor::{Call, Exchange, Line, Monitor, Outcome, Part};
use devfile_protocol::Reply;
use devfile_virtio::{Chain, LiveRing};
use nix::Result;
use nix::errno::Errno;

struct View<'a> {
    live: &'a LiveRing<'a>,
    chain: &'a Chain,
    written: usize,
}

impl Exchange for View<'_> {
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

pub fn begin(monitor: Option<&Monitor>, live: &LiveRing, chain: &Chain) -> Option<Call> {
    let view: &mut dyn Exchange = &mut View {
        live,
        chain,
        written: 0,
    };
    monitor?.begin(view.get(Part::Request, 0)?, view)
}

/// Whether the file's spec says that the call may be made twice.
pub fn is_repeatable(monitor: Option<&Monitor>, live: &LiveRing, chain: &Chain) -> bool {
    let view: &mut dyn Exchange = &mut View {
        live,
        chain,
        written: 0,
    };
    let watched = monitor.zip(view.get(Part::Request, 0));
    watched.is_some_and(|(monitor, header)| monitor.is_repeatable(&header, view))
}

/// `written` is the length of the driver VM's reply, or why the relay has refused the call.
pub fn end(
    watched: Option<(&Monitor, Call)>,
    live: &LiveRing,
    chain: &Chain,
    written: Result<usize>,
) -> Line {
    let Some((monitor, call)) = watched else {
        return Line::default();
    };
    let view: &mut dyn Exchange = &mut View {
        live,
        chain,
        written: written.unwrap_or(0),
    };
    let outcome = match (written, view.get::<Reply>(Part::Reply, 0)) {
        (Err(errno), _) => Outcome::Refused(errno),
        (_, Some(reply)) => Outcome::Opaque(reply.result),
        // As the guest's driver takes it.
        (_, None) => Outcome::Replayed(negated(Errno::EIO)),
    };
    monitor.end(call, view, outcome)
}
