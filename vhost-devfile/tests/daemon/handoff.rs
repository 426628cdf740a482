// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Guests that take turns on a pty, under the `handoff` and `foreground` policies.

use devfile_protocol::*;
use devfile_testkit::{Answer, Guest, READ_WRITE, TIMEOUT};
use zerocopy::IntoBytes;

use crate::files::{WINSIZE, ioctl};
use crate::guests::{TwoGuests, assert_guest_command};
use crate::support::{Pty, SpecFile, assert_answer, assert_pending, error};

const TERMIOS: Buffer = Buffer { len: 36, valid: 36 };
const POLLIN: u32 = libc::POLLIN as u32;

/// A guest with the port open.
pub struct PortUser {
    pub guest: Guest,
    pub file: u32,
}

impl PortUser {
    pub fn new(mut guest: Guest) -> Self {
        let file = guest.open(0, READ_WRITE).unwrap();
        Self { guest, file }
    }

    fn termios(&mut self) -> [u32; 9] {
        let answer = self.ioctl(libc::TCGETS, Some(TERMIOS), &[]);
        answer.parse::<[u32; 11]>().unwrap().0[2..]
            .try_into()
            .unwrap()
    }

    pub fn rate(&mut self) -> u32 {
        self.termios()[2] & libc::CBAUD
    }

    pub fn set_rate(&mut self, rate: u32) {
        let mut termios = self.termios();
        termios[2] = termios[2] & !libc::CBAUD | rate;
        let data = [termios.as_bytes(), &[0; 4]].concat();
        assert_eq!(self.call(libc::TCSETS, Some(TERMIOS), &data), 0);
    }

    fn rows(&mut self) -> u16 {
        let answer = self.ioctl(libc::TIOCGWINSZ, Some(WINSIZE), &[]);
        answer.parse::<[u16; 8]>().unwrap().0[4]
    }

    fn call(&mut self, cmd: u64, buffer: Option<Buffer>, data: &[u8]) -> i64 {
        self.ioctl(cmd, buffer, data).result
    }

    fn ioctl(&mut self, cmd: u64, buffer: Option<Buffer>, data: &[u8]) -> Answer {
        ioctl(&mut self.guest, self.file, cmd, buffer, data)
    }

    pub fn write(&mut self, data: &[u8]) -> i64 {
        self.guest.write(self.file, data).unwrap()
    }

    pub fn read(&mut self) -> Answer {
        self.guest.read(self.file, 64).unwrap()
    }
}

fn share(pty: &Pty, options: &[&str]) -> (TwoGuests, [PortUser; 2]) {
    let shared = TwoGuests::start(&[&["--device", &pty.path], options].concat());
    let users = shared.guests().map(PortUser::new);
    (shared, users)
}

/// Shares a pty under a spec in which it cannot be handed off between `TIOCSBRK` and `TIOCCBRK`.
fn share_with_breaks(pty: &Pty, timeout: &str) -> (TwoGuests, [PortUser; 2]) {
    let text = "spec breaks
        include <linux/termios.h>
        allow read, write
        sharing handoff
        ioctl TIOCSBRK, TIOCCBRK, TIOCNXCL: none
        state idle reusable
        state breaking
        on TIOCSBRK: enter breaking
        on TIOCCBRK: enter idle
        on TIOCNXCL: free
        on write in breaking: refuse EPIPE \"the line is low\"";
    let spec = SpecFile::new(text);
    let option = spec.option_for(&pty.path);
    share(pty, &[&option, "--handoff-timeout", timeout])
}

#[test]
fn each_guest_finds_its_own_settings_and_none_of_the_others() {
    let pty = Pty::new();
    let (_shared, [mut first, mut second]) = share(&pty, &["--sharing=handoff"]);
    let original = first.rate();
    first.set_rate(libc::B9600);
    assert_eq!(second.rate(), original);
    second.set_rate(libc::B115200);
    assert_eq!(
        second.call(libc::TIOCSWINSZ, Some(WINSIZE), [24u16; 4].as_bytes()),
        0
    );
    for _ in 0..3 {
        assert_eq!((first.rate(), first.rows()), (libc::B9600, 0));
        assert_eq!((second.rate(), second.rows()), (libc::B115200, 24));
    }
}

#[test]
fn a_setting_outlasts_its_file_but_not_into_another_guests_turn() {
    let pty = Pty::new();
    let (_shared, [mut first, mut second]) = share(&pty, &["--sharing=handoff"]);
    let original = first.rate();
    first.set_rate(libc::B300);
    first.guest.release(first.file).unwrap();
    assert_eq!(second.rate(), original);
    let mut first = PortUser::new(first.guest);
    assert_eq!(first.rate(), libc::B300);
    drop(first);
    assert_eq!(second.rate(), original);
}

#[test]
fn input_that_one_guest_has_left_unread_is_not_the_next_ones() {
    let pty = Pty::new();
    let (_shared, [mut first, mut second]) = share(&pty, &["--sharing=handoff"]);
    first.rate();
    pty.send(b"secret");
    assert_eq!(
        first.guest.read(first.file, 1).unwrap(),
        Answer::bytes(b"s")
    );
    second.rate();
    pty.send(b"own");
    assert_eq!(second.read(), Answer::bytes(b"own"));
}

#[test]
fn a_blocked_read_gives_way_and_carries_on() {
    let pty = Pty::new();
    let (shared, [mut first, mut second]) = share(&pty, &["--sharing=handoff"]);
    first.rate();
    let read = first.guest.start_read(first.file, 8).unwrap();
    assert_pending(&mut first.guest, read);
    assert_eq!(second.write(b"ping"), 4);
    assert_eq!(pty.receive(4), b"ping");
    shared.expect_holdings([1, 0]);
    pty.send(b"pong");
    assert_answer(&mut first.guest, read, Answer::bytes(b"pong"));
}

#[test]
fn a_poll_asks_for_the_turn_and_is_woken_by_it() {
    let pty = Pty::new();
    let (_shared, [mut first, _second]) = share(&pty, &["--sharing=handoff"]);
    let (guest, writable) = (&mut first.guest, libc::POLLOUT as u32);
    assert_eq!(guest.poll(first.file, writable, Some(1)).unwrap(), 0);
    assert!(guest.next_event(TIMEOUT).unwrap().is_some());
    assert_eq!(
        guest.poll(first.file, writable, None).unwrap(),
        i64::from(writable)
    );
}

#[test]
fn a_call_waits_until_the_holder_is_in_a_reusable_state() {
    let pty = Pty::new();
    let (shared, [mut first, mut second]) = share_with_breaks(&pty, "600");
    assert_eq!(first.call(libc::TIOCSBRK, None, &[]), 0);
    assert_eq!(first.write(b"x"), error(libc::EPIPE));
    assert_eq!(second.call(libc::TIOCNXCL, None, &[]), 0);

    let cancelled = second.guest.start_write(second.file, b"never").unwrap();
    assert_pending(&mut second.guest, cancelled);
    second.guest.cancel(cancelled).unwrap();
    assert_answer(&mut second.guest, cancelled, Answer::error(ERESTART));
    second.guest.flags = REQ_NONBLOCK;
    assert_eq!(second.write(b"never"), error(libc::EAGAIN));
    assert_eq!(second.call(libc::TIOCSBRK, None, &[]), error(libc::EAGAIN));
    second.guest.flags = 0;

    let write = second.guest.start_write(second.file, b"later").unwrap();
    assert_pending(&mut second.guest, write);
    shared.expect_holdings([1, 0]);
    assert_eq!(first.call(libc::TIOCCBRK, None, &[]), 0);
    assert_eq!(second.guest.finish(write).unwrap().result, 5);
    assert_eq!(pty.receive(5), b"later");
}

#[test]
fn no_guest_waits_for_ever_behind_one_that_is_idle() {
    let pty = Pty::new();
    let (_shared, [mut first, mut second]) = share_with_breaks(&pty, "2");
    assert_eq!(first.call(libc::TIOCSBRK, None, &[]), 0);
    assert_eq!(second.write(b"x"), error(libc::EBUSY));
    drop(first);
    assert_eq!(second.write(b"x"), 1);
}

#[test]
fn calls_from_both_guests_at_once_each_meet_their_own_settings() {
    let pty = Pty::new();
    let (_shared, users) = share(&pty, &["--sharing=handoff"]);
    std::thread::scope(|scope| {
        for (mut user, rate) in users.into_iter().zip([libc::B1200, libc::B57600]) {
            scope.spawn(move || {
                user.set_rate(rate);
                (0..20_000).for_each(|_| assert_eq!(user.rate(), rate));
            });
        }
    });
}

#[test]
fn only_the_foreground_guest_gets_input() {
    let pty = Pty::new();
    let (shared, mut users) = share(&pty, &["--sharing=foreground"]);
    let mut reads = users
        .each_mut()
        .map(|it| it.guest.start_read(it.file, 8).unwrap());
    for (front, back) in [(0, 1), (1, 0), (0, 1)] {
        assert_guest_command("foreground", &shared.sockets[front], &[]);
        pty.send(b"typed");
        let PortUser { guest, file } = &mut users[front];
        assert_eq!(guest.finish(reads[front]).unwrap(), Answer::bytes(b"typed"));
        reads[front] = guest.start_read(*file, 8).unwrap();
        let PortUser { guest, file } = &mut users[back];
        assert_pending(guest, reads[back]);
        assert_eq!(guest.poll(*file, POLLIN, None).unwrap(), 0);
    }
}

#[test]
fn input_for_a_foreground_guest_that_has_gone_reaches_no_other() {
    let pty = Pty::new();
    let (shared, [_first, mut second]) = share(&pty, &["--sharing=foreground"]);
    let read = second.guest.start_read(second.file, 8).unwrap();
    assert_guest_command("remove", &shared.sockets[0], &[]);
    pty.send(b"secret");
    assert_pending(&mut second.guest, read);
    assert_guest_command("foreground", &shared.sockets[1], &[]);
    pty.send(b"own");
    assert_answer(&mut second.guest, read, Answer::bytes(b"own"));
}
