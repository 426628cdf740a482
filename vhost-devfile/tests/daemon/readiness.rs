// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Poll and its events, and SIGIO.

use devfile_protocol::*;
use devfile_testkit::{Answer, Guest, TIMEOUT};
use zerocopy::IntoBytes;

use crate::support::{Pty, QUIET_PERIOD, eventually, open};

const IN: u32 = libc::POLLIN.cast_unsigned() as u32;
const OUT: u32 = libc::POLLOUT.cast_unsigned() as u32;
const HUP: u32 = libc::POLLHUP.cast_unsigned() as u32;

/// The `si_code` of a SIGIO for input.
const POLL_IN: u64 = 1;

fn event(guest: &mut Guest) -> Event {
    guest.next_event(TIMEOUT).unwrap().expect("no event came")
}

#[track_caller]
fn assert_ready(guest: &mut Guest, file: u32, mask: u32) {
    let event = event(guest);
    assert_eq!((event.kind, event.handle), (EVENT_READY, file));
    assert_ne!(event.value & u64::from(mask), 0, "{event:?}");
}

#[track_caller]
fn assert_quiet(guest: &mut Guest) {
    assert_eq!(guest.next_event(QUIET_PERIOD).unwrap(), None);
}

/// Sends an empty write that reports that nobody has waited on the file since poll number
/// `sequence` armed it.
fn report_idle(guest: &mut Guest, file: u32, sequence: u32) {
    let request = Request {
        flags: REQ_POLL_IDLE,
        poll_idle: sequence,
        ..guest.request(OP_WRITE, file)
    };
    let call = guest
        .send(request, &[Transfer::default().as_bytes()], 0)
        .unwrap();
    assert_eq!(guest.finish(call).unwrap().result, 0);
}

#[test]
fn unarmed_poll_reports_readiness_and_no_events() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    assert_eq!(guest.poll(file, IN | OUT, None).unwrap(), i64::from(OUT));
    pty.send(b"x");
    eventually("input", || {
        guest.poll(file, IN, None).unwrap() == i64::from(IN)
    });
    assert_quiet(&mut guest);
}

#[test]
fn each_edge_is_an_event_even_while_still_ready() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    assert_eq!(guest.poll(file, IN, Some(1)).unwrap(), 0);
    assert_quiet(&mut guest);
    // Cause more events than the guest has event buffers.
    for _ in 0..40 {
        pty.send(b"x");
        assert_ready(&mut guest, file, IN);
    }
    assert_quiet(&mut guest);
}

#[test]
fn hang_up_is_an_event() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    assert_eq!(guest.poll(file, IN, Some(1)).unwrap(), 0);
    drop(pty);
    assert_ready(&mut guest, file, HUP);
}

#[test]
fn idle_file_is_no_longer_watched_unless_armed_since() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    guest.poll(file, IN, Some(1)).unwrap();
    guest.poll(file, IN, Some(2)).unwrap();
    report_idle(&mut guest, file, 1);
    pty.send(b"x");
    assert_ready(&mut guest, file, IN);

    assert_eq!(guest.read(file, 1).unwrap(), Answer::bytes(b"x"));
    report_idle(&mut guest, file, 2);
    pty.send(b"y");
    assert_quiet(&mut guest);
}

#[test]
fn sigio_is_an_event_while_fasync_is_on() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    assert_eq!(guest.fasync(file, true).unwrap(), 0);
    for _ in 0..3 {
        pty.send(b"x");
        assert_eq!(
            event(&mut guest),
            Event {
                kind: EVENT_SIGIO,
                handle: file,
                value: POLL_IN
            }
        );
    }
    assert_eq!(guest.fasync(file, false).unwrap(), 0);
    pty.send(b"x");
    assert_quiet(&mut guest);
}

#[test]
fn event_during_a_pause_comes_afterwards() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    guest.poll(file, IN, Some(1)).unwrap();
    guest.device.stop().unwrap();
    pty.send(b"x");
    assert_quiet(&mut guest);
    guest.device.start().unwrap();
    assert_ready(&mut guest, file, IN);
}
