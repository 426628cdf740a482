// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Spools: large reads and writes whose data crosses in several requests.

use devfile_protocol::*;
use devfile_testkit::{Answer, Guest};
use zerocopy::IntoBytes;

use crate::support::{Pty, error, open};

const ID: u64 = 1 << 40;

fn transfer(guest: &mut Guest, op: u16, file: u32, [len, valid]: [u32; 2], room: usize) -> Answer {
    let request = Request {
        id: ID,
        ..guest.request(op, file)
    };
    let transfer = Transfer {
        len,
        valid,
        flags: TRANSFER_SPOOL,
        ..Transfer::default()
    };
    let call = guest.send(request, &[transfer.as_bytes()], room).unwrap();
    guest.finish(call).unwrap()
}

fn piece(size: u32, offset: u32, len: u32) -> Spool {
    Spool {
        id: ID,
        size,
        offset,
        len,
        reserved: 0,
    }
}

fn pull(guest: &mut Guest, file: u32, piece: Spool) -> Answer {
    let answer = guest.call(OP_SPOOL_READ, file, &[piece.as_bytes()], piece.len as usize);
    answer.unwrap()
}

fn push(guest: &mut Guest, file: u32, piece: Spool, data: &[u8]) -> i64 {
    let answer = guest.call(OP_SPOOL_WRITE, file, &[piece.as_bytes(), data], 0);
    answer.unwrap().result
}

fn max_spool(guest: &mut Guest) -> u32 {
    let answer = guest.call(OP_FEATURES, 0, &[], size_of::<FeaturesReply>());
    let (reply, _) = answer.as_ref().unwrap().parse::<FeaturesReply>().unwrap();
    assert_eq!(reply.features & FEATURE_SPOOL, FEATURE_SPOOL);
    reply.max_spool
}

#[test]
fn read_longer_than_a_request_is_one_call_and_crosses_in_pieces() {
    let (_served, mut guest, file) = open("/dev/urandom");
    let (len, step) = (17 << 20, 1 << 20);
    let first = transfer(&mut guest, OP_READ, file, [len, len], step as usize);
    assert_eq!((first.result, first.data.len()), (len.into(), 1 << 20));
    for offset in (step..len).step_by(step as usize) {
        let next = pull(&mut guest, file, piece(len, offset, step));
        assert_eq!((next.result, next.data.len()), (0, 1 << 20));
        assert!(next.data != first.data && next.data.chunks(32).all(|it| it != [0; 32]));
    }
    let gone = pull(&mut guest, file, piece(len, len, 0));
    assert_eq!(gone, Answer::error(libc::EIO));
}

#[test]
fn spool_has_only_what_the_reply_had_no_room_for() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    for len in [4096, 16 << 20] {
        pty.send(b"0123456789");
        let first = transfer(&mut guest, OP_READ, file, [len, len], 4);
        assert_eq!((first.result, &first.data[..]), (10, &b"0123"[..]));
        assert_eq!(pull(&mut guest, file, piece(10, 4, 6)).data, b"456789");

        pty.send(b"abc");
        let whole = transfer(&mut guest, OP_READ, file, [len, len], 4);
        assert_eq!(whole, Answer::bytes(b"abc"));
        let none = pull(&mut guest, file, piece(3, 3, 0));
        assert_eq!(none, Answer::error(libc::EIO));
    }
}

#[test]
fn driver_meets_the_callers_bad_address_in_a_spool() {
    let (_served, mut guest, file) = open("/dev/zero");
    let valid = (9 << 20) + 4096;
    let answer = transfer(&mut guest, OP_READ, file, [16 << 20, valid], 0);
    assert_eq!(answer.result, i64::from(valid));
}

#[test]
fn write_takes_a_full_spool_once() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let write = |guest: &mut Guest| transfer(guest, OP_WRITE, file, [6, 6], 0).result;
    assert_eq!(push(&mut guest, file, piece(6, 0, 4), b"lost"), 0);
    assert_eq!(write(&mut guest), error(libc::EPROTO));

    assert_eq!(push(&mut guest, file, piece(6, 0, 4), b"spoo"), 0);
    assert_eq!(push(&mut guest, file, piece(6, 4, 2), b"ls"), 0);
    assert_eq!(write(&mut guest), 6);
    assert_eq!(pty.receive(6), b"spools");
    assert_eq!(write(&mut guest), error(libc::EIO));
}

#[test]
fn inconsistent_piece_gives_eproto() {
    let (_served, mut guest, file) = open("/dev/null");
    let too_long = max_spool(&mut guest) + 1;
    for bad in [
        piece(too_long, 0, 4),
        piece(8, 5, 3),
        piece(9, 4, 4),
        piece(8, 4, 5),
        piece(8, 4, u32::MAX),
    ] {
        assert_eq!(push(&mut guest, file, piece(8, 0, 4), &[1; 4]), 0);
        assert_eq!(push(&mut guest, file, bad, &[1; 8]), error(libc::EPROTO));
    }
    let answer = transfer(&mut guest, OP_READ, file, [too_long, 0], 0);
    assert_eq!(answer, Answer::error(libc::EPROTO));
}

#[test]
fn spools_count_against_a_limit_until_they_are_dropped_or_closed() {
    let (_served, mut guest, file) = open("/dev/null");
    let size = max_spool(&mut guest);
    let named = |id| Spool {
        id,
        ..piece(size, 0, 0)
    };
    let ram = nix::sys::sysinfo::sysinfo().unwrap().ram_total();
    let fitting = (ram / 2).min(2 << 30) / u64::from(size);
    for id in 0..fitting {
        assert_eq!(push(&mut guest, file, named(id), &[]), 0);
    }
    let last = named(fitting);
    assert_eq!(push(&mut guest, file, last, &[]), error(libc::ENOMEM));
    let dropped = guest.call(OP_SPOOL_DROP, file, &[named(0).as_bytes()], 0);
    assert_eq!(dropped.unwrap().result, 0);
    assert_eq!(push(&mut guest, file, last, &[]), 0);

    assert_eq!(guest.release(file).unwrap(), 0);
    let file = guest.open(0, OPEN_WRITE).unwrap();
    assert_eq!(push(&mut guest, file, last, &[]), 0);
}
