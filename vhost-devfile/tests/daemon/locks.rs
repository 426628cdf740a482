// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Locks hold between a guest, the host and another daemon's guest.

use std::fs::TryLockError;

use devfile_protocol::*;
use devfile_testkit::{Call, Guest};
use zerocopy::IntoBytes;

use crate::guests::{TwoGuests, try_open};
use crate::handoff::PortUser;
use crate::support::{Pty, Served, SpecFile, assert_pending, error, eventually, open, open_with};

fn start_flock(guest: &mut Guest, file: u32, kind: u32, wait: bool) -> Call {
    let wait = wait.into();
    let body = Flock { kind, wait };
    guest.start(OP_FLOCK, file, &[body.as_bytes()], 0).unwrap()
}

fn try_flock(guest: &mut Guest, file: u32, kind: u32) -> i64 {
    let call = start_flock(guest, file, kind, false);
    guest.finish(call).unwrap().result
}

#[test]
fn flock_holds_between_guest_and_host() {
    let pty = Pty::new();
    let (host, (_served, mut guest, file)) = (pty.open_slave(), open(&pty.path));
    assert_eq!(try_flock(&mut guest, file, FLOCK_EXCLUSIVE), 0);
    assert!(matches!(
        host.try_lock_shared(),
        Err(TryLockError::WouldBlock)
    ));
    assert_eq!(try_flock(&mut guest, file, FLOCK_SHARED), 0);
    host.try_lock_shared().unwrap();
    assert_eq!(
        try_flock(&mut guest, file, FLOCK_EXCLUSIVE),
        error(libc::EAGAIN)
    );

    let interrupted = start_flock(&mut guest, file, FLOCK_EXCLUSIVE, true);
    assert_pending(&mut guest, interrupted);
    guest.cancel(interrupted).unwrap();
    assert_eq!(guest.finish(interrupted).unwrap().result, error(ERESTART));

    let waiting = start_flock(&mut guest, file, FLOCK_EXCLUSIVE, true);
    assert_pending(&mut guest, waiting);
    host.unlock().unwrap();
    assert_eq!(guest.finish(waiting).unwrap().result, 0);
    guest.release(file).unwrap();
    host.try_lock().unwrap();
}

#[test]
fn flock_holds_between_the_guests_of_two_daemons() {
    let pty = Pty::new();
    let [mut first, mut second] = [(); 2].map(|()| open_with(&pty.path, &["--sharing=concurrent"]));
    assert_eq!(try_flock(&mut first.1, first.2, FLOCK_EXCLUSIVE), 0);
    assert_eq!(
        try_flock(&mut second.1, second.2, FLOCK_SHARED),
        error(libc::EAGAIN)
    );
    assert_eq!(try_flock(&mut first.1, first.2, FLOCK_UNLOCK), 0);
    assert_eq!(try_flock(&mut second.1, second.2, FLOCK_SHARED), 0);
    assert_eq!(try_flock(&mut second.1, second.2, 3), error(libc::EINVAL));
}

#[test]
fn flock_keeps_a_file_that_a_handoff_would_close() {
    let pty = Pty::new();
    let text = "spec closing
        allow read, write
        sharing handoff
        state idle reusable
        on departure: close";
    let spec = SpecFile::new(text);
    let option = spec.option_for(&pty.path);
    let shared = TwoGuests::start(&["--device", &pty.path, &option, "--handoff-timeout=1"]);
    let [mut holder, mut other] = shared.guests().map(PortUser::new);
    assert_eq!(
        try_flock(&mut holder.guest, holder.file, FLOCK_EXCLUSIVE),
        0
    );
    assert_eq!(other.write(b"x"), error(libc::EBUSY));
    assert!(pty.open_slave().try_lock_shared().is_err());
    assert_eq!(try_flock(&mut holder.guest, holder.file, FLOCK_UNLOCK), 0);
    assert_eq!(other.write(b"x"), 1);
}

#[test]
fn two_daemons_keep_their_guests_apart() {
    for policy in ["--sharing=exclusive", "--sharing=handoff"] {
        let pty = Pty::new();
        let (_first, mut holder, file) = open_with(&pty.path, &[policy]);
        let second = Served::start(["--device", &pty.path, policy]);
        let mut other = second.guest();
        assert_eq!(try_open(&mut other, 1), error(libc::EBUSY));
        holder.release(file).unwrap();
        eventually("the port to be free", || try_open(&mut other, 1) == 0);
        assert_eq!(try_open(&mut holder, 9), error(libc::EBUSY));
        drop(other);
        eventually("the port to be free", || try_open(&mut holder, 9) == 0);
    }
}
