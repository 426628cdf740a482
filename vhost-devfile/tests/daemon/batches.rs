// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Batched and synchronous transfers. A pty in canonical mode serves as a device with messages, as
//! it returns one line for each read.

use std::os::fd::AsRawFd;

use devfile_protocol::*;
use devfile_testkit::{Answer, Call, Guest};
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};
use zerocopy::IntoBytes;

use crate::support::{Pty, assert_pending, error, eventually, open};

const ROOM: u32 = 8 + MAX_BATCHED;

fn batch(messages: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for message in messages {
        let len = message.len().try_into().unwrap();
        bytes.extend(Batched { len, reserved: 0 }.as_bytes());
        bytes.extend(*message);
        bytes.resize(padded(bytes.len()), 0);
    }
    bytes
}

fn transfer(len: u32, flags: u32) -> Transfer {
    Transfer {
        len,
        valid: len,
        flags,
        ..Transfer::default()
    }
}

fn write(guest: &mut Guest, file: u32, flags: u32, data: &[u8]) -> i64 {
    let head = transfer(data.len().try_into().unwrap(), flags);
    let answer = guest.call(OP_WRITE, file, &[head.as_bytes(), data], 0);
    answer.unwrap().result
}

fn start_read(guest: &mut Guest, file: u32, len: u32) -> Call {
    let head = transfer(len, TRANSFER_BATCH);
    let call = guest.start(OP_READ, file, &[head.as_bytes()], len as usize);
    call.unwrap()
}

fn read(guest: &mut Guest, file: u32, len: u32) -> Answer {
    let call = start_read(guest, file, len);
    guest.finish(call).unwrap()
}

#[test]
fn a_read_waits_for_one_message_and_takes_those_that_are_sure_to_fit() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let own = std::fs::File::open(&pty.path).unwrap();
    let mut settings = tcgetattr(&own).unwrap();
    settings.local_flags |= LocalFlags::ICANON;
    tcsetattr(&own, SetArg::TCSANOW, &settings).unwrap();

    let call = start_read(&mut guest, file, 2 * ROOM);
    assert_pending(&mut guest, call);
    pty.send(b"first\n");
    let answer = guest.finish(call).unwrap();
    assert_eq!(answer, Answer::bytes(&batch(&[b"first\n"])));

    pty.send(b"a\nbb\nccc\n");
    eventually("the lines", || {
        let mut waiting: libc::c_int = 0;
        // SAFETY: the call writes one int.
        unsafe { libc::ioctl(own.as_raw_fd(), libc::FIONREAD, &mut waiting) };
        waiting == 9
    });
    let one = read(&mut guest, file, ROOM);
    assert_eq!(one, Answer::bytes(&batch(&[b"a\n"])));
    let rest = read(&mut guest, file, 2 * ROOM);
    assert_eq!(rest, Answer::bytes(&batch(&[b"bb\n", b"ccc\n"])));
}

#[test]
fn a_cancelled_read_can_be_restarted() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let call = start_read(&mut guest, file, ROOM);
    guest.cancel(call).unwrap();
    assert_eq!(guest.finish(call).unwrap().result, -i64::from(ERESTART));
}

#[test]
fn a_write_sends_each_message_without_its_head_and_padding() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let messages = batch(&[b"one", b"and then two", b"!"]);
    assert_eq!(write(&mut guest, file, TRANSFER_BATCH, &messages), 16);
    assert_eq!(pty.receive(16), b"oneand then two!");
}

#[test]
fn malformed_batches_and_unknown_flags_are_refused() {
    let (_served, mut guest, file) = open("/dev/null");
    let (refused, whole) = (error(libc::EPROTO), batch(&[&[7; 16]]));
    let too_long = batch(&[&vec![7; MAX_BATCHED as usize + 1]]);
    for data in [&whole[..4], &whole[..16], &too_long] {
        assert_eq!(write(&mut guest, file, TRANSFER_BATCH, data), refused);
    }
    for flags in [TRANSFER_BATCH | TRANSFER_SYNC, 8] {
        assert_eq!(write(&mut guest, file, flags, &whole), refused);
    }
    assert_eq!(read(&mut guest, file, ROOM - 1).result, refused);
    assert_eq!(write(&mut guest, file, TRANSFER_BATCH, &whole), 16);
}

#[test]
fn a_synchronous_write_that_cannot_be_flushed_fails() {
    let (_served, mut guest, file) = open("/dev/null");
    assert_eq!(
        write(&mut guest, file, TRANSFER_SYNC, b"x"),
        error(libc::EIO)
    );
}
