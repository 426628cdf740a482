// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! When the daemon has nodes open, and how it handles resets, disconnections and signals.

use std::path::Path;

use devfile_testkit::{Answer, READ_WRITE};
use nix::sys::signal::{Signal, kill};

use crate::support::{MODES, Pty, Served, assert_pending, eventually, open, open_with};

#[test]
fn node_is_open_only_between_open_and_release() {
    let pty = Pty::new();
    let served = Served::start(["--device", &pty.path]);
    let is_open = || served.daemon.has_open(Path::new(&pty.path));
    let mut guest = served.guest();
    assert_eq!(guest.nodes().unwrap().1.len(), 1);
    assert!(!is_open() && !pty.is_hung_up());

    let file = guest.open(0, READ_WRITE).unwrap();
    assert!(is_open());
    assert_eq!(guest.release(file).unwrap(), 0);
    assert!(!is_open() && pty.is_hung_up());
    assert_eq!(guest.read(file, 1).unwrap(), Answer::error(libc::EBADF));
}

#[test]
fn reset_ends_blocked_calls_closes_files_and_serves_on() {
    let pty = Pty::new();
    let (_served, mut guest, old) = open(&pty.path);
    let blocked = guest.start_read(old, 1).unwrap();
    assert_pending(&mut guest, blocked);
    let before = guest.device.memory.bytes(blocked.ticket.reply, 9);

    guest.reset().unwrap();
    eventually("the node to be closed", || pty.is_hung_up());
    assert_eq!(guest.read(old, 1).unwrap(), Answer::error(libc::EBADF));
    let new = guest.open(0, READ_WRITE).unwrap();
    pty.send(b"x");
    assert_eq!(guest.read(new, 1).unwrap(), Answer::bytes(b"x"));
    // The old call's grant ended with the reset.
    assert_eq!(guest.device.memory.bytes(blocked.ticket.reply, 9), before);
}

#[test]
fn disconnect_closes_files_and_the_next_guest_is_served() {
    let pty = Pty::new();
    let (served, mut guest, file) = open(&pty.path);
    let blocked = guest.start_read(file, 1).unwrap();
    assert_pending(&mut guest, blocked);
    drop(guest);
    eventually("the node to be closed", || pty.is_hung_up());

    let mut guest = served.guest();
    let file = guest.open(0, READ_WRITE).unwrap();
    pty.send(b"x");
    assert_eq!(guest.read(file, 1).unwrap(), Answer::bytes(b"x"));
    assert_eq!(served.daemon.log(), "");
}

#[test]
fn many_resets_leave_no_threads_behind() {
    let (served, mut guest, file) = open("/dev/zero");
    guest.read(file, 1).unwrap();
    let before = served.daemon.threads().len();
    for _ in 0..20 {
        guest.reset().unwrap();
        let file = guest.open(0, READ_WRITE).unwrap();
        assert_eq!(guest.read(file, 1).unwrap(), Answer::bytes(&[0]));
    }
    // A pool's size depends a little on timing.
    eventually("old threads to end", || {
        served.daemon.threads().len() <= before + 4
    });
}

#[test]
fn sigterm_ends_daemon_and_worker_and_removes_the_socket() {
    let pty = Pty::new();
    let (mut served, mut guest, file) = open(&pty.path);
    let blocked = guest.start_read(file, 1).unwrap();
    assert_pending(&mut guest, blocked);
    let [_, worker] = served.daemon.processes()[..] else {
        panic!("expected a supervisor and one worker");
    };

    assert!(served.daemon.terminate().unwrap().success());
    assert!(!Path::new(&format!("/proc/{worker}")).exists());
    assert!(!served.socket.exists());
    assert!(pty.is_hung_up());
    assert_eq!(served.daemon.log(), "");
}

#[test]
fn killing_the_supervisor_closes_the_files() {
    let pty = Pty::new();
    let (served, _guest, _) = open(&pty.path);
    kill(served.daemon.pid(), Signal::SIGKILL).unwrap();
    eventually("the node to be closed", || pty.is_hung_up());
}

#[test]
fn killed_worker_is_replaced() {
    let (served, _guest, _) = open("/dev/zero");
    kill(served.daemon.processes()[1], Signal::SIGKILL).unwrap();
    served.expect_log("the worker has failed");
    let mut guest = served.guest();
    let file = guest.open(0, READ_WRITE).unwrap();
    assert_eq!(guest.read(file, 1).unwrap(), Answer::bytes(&[0]));
}

#[test]
fn idle_daemon_uses_no_cpu_in_any_mode() {
    for mode in MODES {
        let pty = Pty::new();
        let (served, mut guest, file) = open_with(&pty.path, &["--notify", mode]);
        // The file stays writable, which must not keep the thread that watches it awake.
        let writable = libc::POLLOUT.cast_unsigned();
        assert_eq!(
            guest.poll(file, writable.into(), Some(1)).unwrap(),
            i64::from(writable)
        );
        let blocked = guest.start_read(file, 1).unwrap();
        served.expect_idle();
        pty.send(b"x");
        let answer = guest.finish(blocked).unwrap();
        assert_eq!(answer, Answer::bytes(b"x"), "{mode}");
    }
}
