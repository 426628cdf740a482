// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a call costs, in counts that are the same on every machine.

use std::path::Path;

use devfile_report::Counts;
use devfile_testkit::{CostCounter, READ_WRITE, Runner, Workload, wait_for};

/// The calls in one sample: few enough to fit between two preemptions, and enough that a single
/// extra event changes the mean.
const CALLS: u32 = 16;

fn daemon() -> &'static Path {
    env!("CARGO_BIN_EXE_vhost-devfile").as_ref()
}

fn counter(mode: &str, workload: Workload) -> CostCounter {
    let runner = Runner::start(daemon(), mode, workload).unwrap();
    runner.into_counter().unwrap()
}

/// Checks the costs of a call. An end that is preempted for longer than the other spins causes an
/// extra wake-up, so this retries until one sample is undisturbed. A call that always costs more
/// never gives such a sample.
#[track_caller]
fn expect(mut counter: CostCounter, system_calls: f64, notifications: f64, bytes: f64) {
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
    expect(counter("poll", Workload::Byte), 1.0, 0.0, 57.0);
}

#[test]
fn other_files_and_blocked_calls_add_nothing() {
    let crowded = Runner::crowded(daemon(), "poll", 100, 10).unwrap();
    expect(crowded.into_counter().unwrap(), 1.0, 0.0, 57.0);
}

#[test]
fn a_state_model_adds_nothing_to_a_call_that_it_does_not_name() {
    let with_state_model = Runner::with_state_model(daemon(), "poll").unwrap();
    expect(with_state_model.into_counter().unwrap(), 1.0, 0.0, 57.0);
}

#[test]
fn polled_ioctl_takes_the_same_however_many_pointers_it_has() {
    expect(counter("poll", Workload::FlatIoctl), 1.0, 0.0, 288.0);
    expect(counter("poll", Workload::NestedIoctl), 1.0, 0.0, 280.0);
}

#[test]
fn sleeping_adds_a_wait_and_an_interrupt() {
    expect(counter("interrupt", Workload::Byte), 3.0, 1.0, 57.0);
}

#[test]
fn allocations_are_seen() {
    let open = |runner: &mut Runner| runner.guest.open(0, READ_WRITE).map(drop);
    let counts = counter("interrupt", Workload::Byte).count_of(CALLS, open);
    assert!(counts.unwrap().allocations >= 1.0);
}
