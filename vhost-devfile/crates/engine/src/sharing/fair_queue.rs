// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Divides a concurrent device's calls among the guests that want them, by weight.
//!
//! Each worker holds its own guest back while that guest is ahead of another. If the other guest
//! has just made a call, the worker waits for it briefly, because a guest that makes one call at a
//! time has none in flight between two calls. Otherwise the worker only limits its own guest to one
//! call in the driver at a time.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use devfile_base::sys::{InterruptibleCondvar, Locked};
use devfile_ipc::arbiter::client;
use devfile_ipc::arbiter::fair_counters::{FairCounters, Slot};
use nix::time::{ClockId, clock_gettime};

use super::admission::RESTART;
use crate::cancel::Caller;

/// The service that one call is charged at weight 1.
const UNIT: u64 = 1 << 20;

/// How many calls a guest may be ahead of another before it is held back.
const LEAD: u64 = 32;
/// The most calls that a guest which is behind can catch up.
const LAG: u64 = 4096;

/// A guest whose last call is more recent than this is expected to call again at once.
const EXPECTED: Duration = Duration::from_micros(500);
/// A guest counts as active for this long after it was last seen, as its call may be slow.
const RECENT: Duration = Duration::from_secs(1);
/// After a pause of this length, a guest loses its credit and starts level with the others.
const IDLE: Duration = Duration::from_millis(100);

const RECHECK_INTERVAL: Duration = Duration::from_micros(100);

/// One call is admitted at least this often, even if a call blocks in the driver or a compromised
/// worker writes false counts.
const LONGEST_STALL: Duration = Duration::from_millis(100);

#[derive(Debug, PartialEq)]
enum Verdict {
    Go,
    OneAtATime,
    Yield,
}

#[derive(Default)]
struct Queue {
    in_driver: usize,
    /// A call is at the head of the queue. Only that call reads the counters, and the others wait
    /// behind it.
    has_head: bool,
    behind: usize,
    last_admitted: u64,
}

/// Where one guest's calls on one concurrent device wait for their share.
pub(super) struct FairQueue {
    counters: FairCounters,
    slot: usize,
    queue: Mutex<Queue>,
    for_head: InterruptibleCondvar,
    for_others: InterruptibleCondvar,
}

/// A call that the fair queue has admitted.
pub(super) struct Admitted<'a> {
    fair_queue: &'a FairQueue,
    occupies: bool,
}

/// Nanoseconds on the monotonic clock, which all workers have in common.
fn now() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from);
    time.map_or(0, |time| time.as_nanos().try_into().unwrap_or(u64::MAX))
}

fn since(then: u64, now: u64) -> Duration {
    Duration::from_nanos(now.saturating_sub(then))
}

/// Decides whether the guest in slot `own` may make a call, and limits the credit that it has saved
/// up.
fn decide(slots: &[Slot], own: usize, cost: u64, now: u64) -> Verdict {
    let Some(mine) = slots.get(own) else {
        return Verdict::Go;
    };
    let others = slots.iter().enumerate().filter(|(index, _)| *index != own);
    let seen = |(_, it): (_, &Slot)| {
        (
            since(it.last_seen.load(Relaxed), now),
            it.service.load(Relaxed),
        )
    };
    let (mut last, mut last_expected) = (u64::MAX, u64::MAX);
    for (age, service) in others.map(seen).filter(|(age, _)| *age < RECENT) {
        last = last.min(service);
        if age < EXPECTED {
            last_expected = last_expected.min(service);
        }
    }
    if last == u64::MAX {
        return Verdict::Go;
    }
    let service = match since(mine.last_seen.swap(now, Relaxed), now) > IDLE {
        true => last,
        false => mine
            .service
            .load(Relaxed)
            .max(last.saturating_sub(LAG * cost)),
    };
    mine.service.store(service, Relaxed);
    let is_ahead_of = |other: u64| service.saturating_sub(other) > LEAD * cost;
    match (is_ahead_of(last_expected), is_ahead_of(last)) {
        (true, _) => Verdict::Yield,
        (_, true) => Verdict::OneAtATime,
        _ => Verdict::Go,
    }
}

impl FairQueue {
    pub(super) fn new(counters: FairCounters, slot: usize) -> Self {
        Self {
            counters,
            slot,
            queue: Mutex::default(),
            for_head: InterruptibleCondvar::default(),
            for_others: InterruptibleCondvar::default(),
        }
    }

    pub(super) fn is_shared(&self) -> bool {
        !self.counters.slots().is_empty()
    }

    /// Waits until the guest may make a call. A call that `waits` for an event does not count as
    /// occupying the driver. An error is the result to give the guest.
    pub(super) fn admit(&self, caller: &Caller, waits: bool) -> Result<Admitted<'_>, i64> {
        let mut queue = self.queue.locked();
        let mut is_queued = queue.has_head || queue.behind > 0;
        while is_queued {
            queue.behind += 1;
            queue = self.for_others.wait(&self.queue, queue, None);
            queue.behind -= 1;
            is_queued = queue.has_head;
            if is_queued && caller.is_cancelled() {
                return Err(RESTART);
            }
        }

        queue.has_head = true;
        let cost = UNIT / u64::from(client::weight().max(1));
        let began = now();
        let mut time = began;
        while since(began.max(queue.last_admitted), time) < LONGEST_STALL && !caller.is_cancelled()
        {
            let pause = match decide(self.counters.slots(), self.slot, cost, time) {
                Verdict::Yield => RECHECK_INTERVAL,
                Verdict::OneAtATime if queue.in_driver > 0 && !waits => {
                    match LONGEST_STALL.checked_sub(since(queue.last_admitted, time)) {
                        Some(left) => left,
                        None => break,
                    }
                }
                _ => break,
            };
            queue = (self.for_head).wait(&self.queue, queue, Some(Instant::now() + pause));
            time = now();
        }
        if let Some(mine) = self.counters.slots().get(self.slot) {
            let service = mine.service.load(Relaxed).saturating_add(cost);
            mine.service.store(service, Relaxed);
            mine.last_seen.store(time, Relaxed);
        }
        queue.in_driver += usize::from(!waits);
        (queue.has_head, queue.last_admitted) = (false, time);
        drop(queue);
        self.for_others.notify_one();
        Ok(Admitted {
            fair_queue: self,
            occupies: !waits,
        })
    }
}

impl Drop for Admitted<'_> {
    fn drop(&mut self) {
        let fair_queue = self.fair_queue;
        if let Some(mine) = fair_queue.counters.slots().get(fair_queue.slot) {
            mine.last_seen.store(now(), Relaxed);
        }
        let mut queue = fair_queue.queue.locked();
        queue.in_driver -= usize::from(self.occupies);
        let is_empty = queue.in_driver == 0;
        drop(queue);
        if is_empty {
            fair_queue.for_head.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = 100_000_000_000;

    /// Takes each guest's number of calls, and the microseconds since its last. The first guest is
    /// the one under test.
    fn slots(guests: [(u64, u64); 2]) -> [Slot; 2] {
        guests.map(|(calls, age)| Slot {
            service: (calls * UNIT).into(),
            last_seen: (NOW - 1000 * age).into(),
        })
    }

    fn verdict(guests: [(u64, u64); 2]) -> Verdict {
        decide(&slots(guests), 0, UNIT, NOW)
    }

    #[test]
    fn a_guest_that_is_ahead_waits_only_for_one_that_is_about_to_call() {
        assert_eq!(verdict([(LEAD, 1), (0, 1)]), Verdict::Go);
        assert_eq!(verdict([(100, 1), (0, 400)]), Verdict::Yield);
        assert_eq!(verdict([(100, 1), (0, 600)]), Verdict::OneAtATime);
        assert_eq!(verdict([(100, 1), (0, 2_000_000)]), Verdict::Go);
    }

    #[test]
    fn a_guest_saves_up_nothing_while_idle_and_little_otherwise() {
        for (age, calls) in [(200_000, 10_000), (1, 10_000 - LAG)] {
            let slots = slots([(0, age), (10_000, 1)]);
            assert_eq!(decide(&slots, 0, UNIT, NOW), Verdict::Go);
            assert_eq!(slots[0].service.load(Relaxed), calls * UNIT);
        }
    }
}
