// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a call costs, in counts that are the same on every machine.

use std::path::Path;

use devfile_report::Counts;
use devfile_testkit::{Counter, Forwarded, READ_WRITE, Work, wait_for};

/// Few enough to fit between two preemptions, and so many that one more of anything shows.
const CALLS: u32 = 16;

fn daemon() -> &'static Path {
    env!("CARGO_BIN_EXE_vhost-devfile").as_ref()
}

fn counter(mode: &str, work: Work) -> Counter {
    let forwarded = Forwarded::start(daemon(), mode, work).unwrap();
    forwarded.into_counter().unwrap()
}

/// A side that loses its CPU for longer than the other spins costs a wake-up. So this asks for one
/// stretch of calls without such a gap, which a call that always costs more cannot give.
#[track_caller]
fn expect(mut counter: Counter, system_calls: f64, notifications: f64, bytes: f64) {
    let expected = Counts {
        round_trips: 1.0,
        kicks: notifications,
        interrupts: notifications,
        system_calls,
        allocations: 0.0,
        bytes,
    };
    let mut last = Counts::default();
    let _ = wait_for("undisturbed calls", || {
        last = counter.count(CALLS).unwrap();
        (last == expected).then_some(())
    });
    assert_eq!(last, expected);
}

#[test]
fn polled_read_takes_one_system_call_and_nothing_else() {
    expect(counter("poll", Work::Byte), 1.0, 0.0, 57.0);
}

#[test]
fn other_files_and_blocked_calls_add_nothing() {
    let crowded = Forwarded::crowded(daemon(), "poll", 100, 10).unwrap();
    expect(crowded.into_counter().unwrap(), 1.0, 0.0, 57.0);
}

#[test]
fn a_state_model_adds_nothing_to_a_call_that_it_does_not_name() {
    let modelled = Forwarded::modelled(daemon(), "poll").unwrap();
    expect(modelled.into_counter().unwrap(), 1.0, 0.0, 57.0);
}

#[test]
fn polled_ioctl_takes_the_same_however_many_pointers_it_has() {
    expect(counter("poll", Work::FlatIoctl), 1.0, 0.0, 288.0);
    expect(counter("poll", Work::NestedIoctl), 1.0, 0.0, 280.0);
}

#[test]
fn sleeping_adds_a_wait_and_an_interrupt() {
    expect(counter("interrupt", Work::Byte), 3.0, 1.0, 57.0);
}

#[test]
fn allocations_are_seen() {
    let open = |forwarded: &mut Forwarded| forwarded.guest.open(0, READ_WRITE).map(drop);
    let counts = counter("interrupt", Work::Byte).count_of(CALLS, open);
    assert!(counts.unwrap().allocations >= 1.0);
}
