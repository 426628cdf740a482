// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! With `--reattach`: holds a guest's calls from when one engine has gone until the next has come,
//! and decides which of them may be sent again.

use std::collections::VecDeque;
use std::sync::Arc;

use devfile_base::sys::negated;
use devfile_control::monitor::Monitor;
use devfile_protocol::{self as wire, ERESTART, Reply, Request};
use devfile_virtio::{Chain, LiveRing, Ring};
use nix::errno::Errno;
use zerocopy::{FromZeros, IntoBytes};

use crate::arena::Space;
use crate::arena_ring::Returned;
use crate::monitor_hooks;
use crate::pump::Origin;

/// More than a well-behaved guest has in flight, cancels included.
const MAX_PENDING: usize = 1024;

/// How far a call has got.
pub(crate) enum Progress {
    NotBegun,
    /// It is in the arena of the engine that has gone, and a hung engine may yet begin it.
    Sent(Space),
    MayHaveBegun,
}

pub(crate) struct PendingCall {
    pub origin: Origin,
    pub progress: Progress,
}

/// The unfinished work of one of the pump's forwarders.
#[derive(Default)]
pub(crate) struct PendingCalls {
    /// In the order in which the guest has sent them.
    pub calls: VecDeque<PendingCall>,
    pub answers: VecDeque<Returned<Origin>>,
}

fn header(live: &LiveRing, chain: &Chain) -> Option<Request> {
    let mut header = Request::new_zeroed();
    let read = live.read(chain, 0, header.as_mut_bytes().into());
    read.ok().map(|()| header)
}

/// Whether the operation can always be repeated safely, given that the first engine has gone.
fn is_repeatable(op: u16) -> bool {
    use wire::{OP_CANCEL, OP_CLOCK, OP_FASYNC, OP_FLOCK, OP_OPEN, OP_POLL, OP_READ, OP_RELEASE};
    [
        OP_OPEN, OP_RELEASE, OP_READ, OP_POLL, OP_FASYNC, OP_FLOCK, OP_CLOCK, OP_CANCEL,
    ]
    .contains(&op)
        || op == wire::OP_SETTING_READ
}

impl PendingCall {
    /// Finds out whether the engine that has gone had begun the call. Do this once the next engine
    /// has come, and before that is sent any call, since its arena may lie in the same pages.
    pub(crate) fn settle(&mut self) {
        if let Progress::Sent(space) = &self.progress {
            self.progress = match space.is_not_begun() {
                true => Progress::NotBegun,
                false => Progress::MayHaveBegun,
            };
        }
    }

    fn is_not_begun(&self) -> bool {
        matches!(self.progress, Progress::NotBegun)
    }

    /// Whether the call may go to the next engine: it was never begun, or can be repeated safely.
    pub(crate) fn may_be_sent(&self, live: &LiveRing, monitor: Option<&Monitor>) -> bool {
        // A chain without a header is an event buffer, which can always be sent again.
        self.is_not_begun()
            || header(live, &self.origin.chain).is_none_or(|it| is_repeatable(it.op))
            // For a call that its spec marks as repeatable, the engine leaves `NOT_BEGUN` in place
            // only until it writes the reply. It may have crashed after that, but before returning
            // the chain.
            || monitor_hooks::is_repeatable(monitor, live, &self.origin.chain)
    }

    pub(crate) fn answer(self, live: LiveRing, monitor: Option<&Monitor>, result: i64) {
        let Origin { chain, call, .. } = self.origin;
        let reply = live.write(&chain, 0, Reply { result }.as_bytes());
        let written = reply.map_or(0, |()| size_of::<Reply>());
        let line = monitor_hooks::end(monitor.zip(call), &live, &chain, Ok(written));
        live.complete(&chain, written);
        line.print();
    }
}

impl PendingCalls {
    /// While there is no engine: queues the guest's new requests, and answers those that it
    /// cancels.
    pub(crate) fn poll_guest(&mut self, rings: &[Arc<Ring>], monitor: &Monitor) {
        for (index, ring) in rings.iter().enumerate() {
            for _ in self.calls.len()..MAX_PENDING {
                let (Some(mut live), mut chain) = (ring.lock_live(), Chain::default()) else {
                    break;
                };
                if !live.take(&mut chain) {
                    break;
                }
                let origin = Origin {
                    ring: index,
                    call: monitor_hooks::begin(Some(monitor), &live, &chain),
                    chain,
                    sequence: 0,
                };
                let call = PendingCall {
                    origin,
                    progress: Progress::NotBegun,
                };
                let cancel =
                    header(&live, &call.origin.chain).filter(|it| it.op == wire::OP_CANCEL);
                let Some(cancel) = cancel else {
                    self.calls.push_back(call);
                    continue;
                };
                let is_target = |it: &PendingCall| {
                    it.origin.ring == index
                        && header(&live, &it.origin.chain).is_some_and(|it| it.id == cancel.id)
                };
                let target = self.calls.iter().position(is_target);
                let Some(target) = target.and_then(|index| self.calls.remove(index)) else {
                    call.answer(live, Some(monitor), 0);
                    continue;
                };
                let op = header(&live, &target.origin.chain).map(|it| it.op);
                let result = match target.is_not_begun() || op == Some(wire::OP_READ) {
                    true => -i64::from(ERESTART),
                    false => negated(Errno::EIO),
                };
                // A `RELEASE`, or an `OPEN` that has been sent, must wait for the next engine.
                // Failing it could leave a file open there that the guest does not have.
                if op == Some(wire::OP_RELEASE)
                    || (op == Some(wire::OP_OPEN) && !target.is_not_begun())
                {
                    self.calls.extend([target, call]);
                    continue;
                }
                target.answer(live, Some(monitor), result);
                match ring.lock_live() {
                    Some(live) => call.answer(live, Some(monitor), 0),
                    None => self.calls.push_back(call),
                }
            }
        }
    }
}
