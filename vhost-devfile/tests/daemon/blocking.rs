// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Calls that block: their effect on other calls, their cancellation, and the limit on their
//! number.

use std::time::{Duration, Instant};

use devfile_protocol::{ERESTART, REQ_NONBLOCK};
use devfile_testkit::Answer;

use crate::support::{MODES, Pty, assert_pending, eventually, open, open_with};

#[test]
fn blocked_read_delays_no_other_call_on_its_file() {
    for mode in MODES {
        let pty = Pty::new();
        let (_served, mut guest, file) = open_with(&pty.path, &["--notify", mode]);
        for _ in 0..200 {
            let read = guest.start_read(file, 8).unwrap();
            assert_eq!(guest.write(file, b"ping").unwrap(), 4, "{mode}");
            assert_eq!(pty.receive(4), b"ping");
            pty.send(b"!");
            assert_eq!(guest.finish(read).unwrap(), Answer::bytes(b"!"), "{mode}");
        }
    }
}

#[test]
fn nonblocking_flag_follows_each_request() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    guest.flags = REQ_NONBLOCK;
    assert_eq!(guest.read(file, 1).unwrap(), Answer::error(libc::EAGAIN));
    guest.flags = 0;
    let read = guest.start_read(file, 1).unwrap();
    assert_pending(&mut guest, read);
}

#[test]
fn cancel_restarts_only_its_target() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let [target, other] = [(); 2].map(|()| guest.start_read(file, 1).unwrap());
    assert_pending(&mut guest, target);
    assert_eq!(guest.cancel(target).unwrap(), 0);
    assert_eq!(guest.finish(target).unwrap(), Answer::error(ERESTART));

    // Cancelling a finished call does nothing.
    assert_eq!(guest.cancel(target).unwrap(), 0);
    assert_pending(&mut guest, other);
    pty.send(b"x");
    assert_eq!(guest.finish(other).unwrap(), Answer::bytes(b"x"));
}

#[test]
fn cancel_right_behind_its_target_is_never_lost() {
    for mode in MODES {
        let pty = Pty::new();
        let (_served, mut guest, file) = open_with(&pty.path, &["--notify", mode]);
        for _ in 0..200 {
            let read = guest.start_read(file, 1).unwrap();
            guest.cancel(read).unwrap();
            let answer = guest.finish(read).unwrap();
            assert_eq!(answer, Answer::error(ERESTART), "{mode}");
        }
    }
}

#[test]
fn cancel_racing_with_data_loses_and_repeats_no_byte() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut random_delay = || {
        let until = Instant::now() + Duration::from_micros(random.u64(..150));
        while Instant::now() < until {}
    };
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let sent: Vec<u8> = (0..=u8::MAX).cycle().take(1000).collect();
    let mut received = Vec::new();
    for byte in &sent {
        let read = guest.start_read(file, 2).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| pty.send(&[*byte]));
            random_delay();
            guest.cancel(read).unwrap();
        });
        let answer = guest.finish(read).unwrap();
        assert!(
            answer == Answer::error(ERESTART) || answer.result > 0,
            "{answer:?}"
        );
        received.extend(answer.data);
    }
    while received.len() < sent.len() {
        received.extend(guest.read(file, 100).unwrap().data);
    }
    assert_eq!(received, sent);
}

#[test]
fn cancelled_write_reports_exactly_what_it_wrote() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let data: Vec<u8> = (0..251).cycle().take(1 << 20).collect();
    let write = guest.start_write(file, &data).unwrap();
    assert_eq!(pty.receive(1), data[..1]);
    guest.cancel(write).unwrap();
    let written = usize::try_from(guest.finish(write).unwrap().result).unwrap();
    assert!((1..data.len()).contains(&written));
    assert_eq!(pty.receive(written - 1), data[1..written]);
    guest.write(file, &[255]).unwrap();
    assert_eq!(pty.receive(1), [255]);
}

#[test]
fn stopped_rings_park_a_completion_until_they_restart() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let read = guest.start_read(file, 1).unwrap();
    // Requests are taken in order, so once this write returns, the daemon has taken the read.
    guest.write(file, b"").unwrap();
    guest.device.stop().unwrap();
    let before = guest.device.memory.bytes(read.ticket.reply, 9);
    pty.send(b"x");
    assert_pending(&mut guest, read);
    assert_eq!(guest.device.memory.bytes(read.ticket.reply, 9), before);

    guest.device.start().unwrap();
    assert_eq!(guest.finish(read).unwrap(), Answer::bytes(b"x"));
    pty.send(b"y");
    assert_eq!(guest.read(file, 1).unwrap(), Answer::bytes(b"y"));
}

#[test]
fn pausing_under_load_runs_each_request_once() {
    for mode in MODES {
        let pty = Pty::new();
        let (_served, mut guest, file) = open_with(&pty.path, &["--notify", mode]);
        for byte in 0..100 {
            let write = guest.start_write(file, &[byte]).unwrap();
            guest.device.stop().unwrap();
            guest.device.start().unwrap();
            assert_eq!(guest.finish(write).unwrap().result, 1, "{mode}");
        }
        assert_eq!(pty.receive(100), Vec::from_iter(0..100), "{mode}");
    }
}

#[test]
fn call_past_max_calls_gets_eagain_and_cancels_still_pass() {
    let pty = Pty::new();
    let (served, mut guest, file) = open(&pty.path);
    let limit = guest.limits.max_calls;
    let reads: Vec<_> = (0..limit)
        .map(|_| guest.start_read(file, 1).unwrap())
        .collect();
    assert_eq!(guest.read(file, 1).unwrap(), Answer::error(libc::EAGAIN));
    for read in reads {
        assert_eq!(guest.cancel(read).unwrap(), 0);
        assert_eq!(guest.finish(read).unwrap(), Answer::error(ERESTART));
    }
    assert_eq!(guest.write(file, b"x").unwrap(), 1);
    eventually("spare threads to end", || {
        served.daemon.threads().len() < limit as usize / 4
    });
}
