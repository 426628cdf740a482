// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Malformed requests get the errors that the protocol specifies, and the daemon keeps working.

use devfile_protocol::*;
use devfile_testkit::{Answer, READ_WRITE, Segment};
use zerocopy::IntoBytes;

use crate::support::open;

#[test]
fn unknown_operation_gives_enosys() {
    let (_served, mut guest, file) = open("/dev/zero");
    for op in [0, OP_OPEN - 1, link::OP_BIND, u16::MAX] {
        let answer = guest.call(op, file, &[], 0).unwrap();
        assert_eq!(answer, Answer::error(libc::ENOSYS), "{op}");
    }
}

#[test]
fn missing_body_gives_eproto() {
    let (_served, mut guest, file) = open("/dev/zero");
    let control = [OP_HELLO, OP_SPEC, OP_WATCH, OP_MMAP, OP_MUNMAP];
    let requests = [
        OP_OPEN, OP_READ, OP_WRITE, OP_IOCTL, OP_POLL, OP_FASYNC, OP_LLSEEK, OP_FSYNC,
    ];
    for op in control.into_iter().chain(requests) {
        let answer = guest.call(op, file, &[&[0; 7]], 64).unwrap();
        assert_eq!(answer, Answer::error(libc::EPROTO), "{op}");
    }
}

#[test]
fn unknown_handle_gives_ebadf() {
    let (_served, mut guest, file) = open("/dev/zero");
    for op in [
        OP_RELEASE, OP_READ, OP_WRITE, OP_IOCTL, OP_POLL, OP_FASYNC, OP_LLSEEK, OP_FSYNC,
    ] {
        let answer = guest.call(op, file + 1, &[&[0; 32]], 0).unwrap();
        assert_eq!(answer, Answer::error(libc::EBADF), "{op}");
    }
}

#[test]
fn open_refuses_an_unknown_node_and_a_handle_in_use() {
    let (_served, mut guest, file) = open("/dev/zero");
    let mut open = |node, handle| guest.open_as(handle, node, READ_WRITE).unwrap();
    assert_eq!(open(1, file + 1), Answer::error(libc::ENODEV));
    assert_eq!(open(0, file), Answer::error(libc::EPROTO));
}

#[test]
fn inconsistent_transfer_gives_eproto() {
    let (_served, mut guest, file) = open("/dev/zero");
    let too_long = guest.limits.max_transfer + 1;
    let cases: [(&str, u16, [u32; 3], &[u32]); 7] = [
        ("valid exceeds len", OP_READ, [4, 8, 0], &[]),
        ("len exceeds max_transfer", OP_READ, [too_long, 0, 0], &[]),
        ("no room for the data", OP_READ, [17, 17, 0], &[]),
        ("data is missing", OP_WRITE, [8, 8, 0], &[0]),
        ("segments do not add up", OP_READ, [8, 8, 2], &[4, 5]),
        (
            "segments add up by overflow",
            OP_READ,
            [8, 8, 2],
            &[u32::MAX, 9],
        ),
        ("too many segments", OP_READ, [0, 0, 1026], &[0; 1026]),
    ];
    for (what, op, [len, valid, nr_segments], rest) in cases {
        let transfer = Transfer {
            len,
            valid,
            nr_segments,
            ..Transfer::default()
        };
        let answer = guest
            .call(op, file, &[transfer.as_bytes(), rest.as_bytes()], 16)
            .unwrap();
        assert_eq!(answer, Answer::error(libc::EPROTO), "{what}");
    }
    assert_eq!(guest.read(file, 1).unwrap(), Answer::bytes(&[0]));
}

#[test]
fn unusable_chain_comes_back_empty_and_unrun() {
    let (_served, mut guest, file) = open("/dev/zero");
    let memory = guest.device.memory.clone();
    let address = memory.allocate(PAGE_SIZE);
    memory.write(address, &guest.request(OP_RELEASE, file));
    let request = Segment::readable(address, 24);
    let reply = Segment::writable(address + 64, 8);
    let reply_at = |address| Segment { address, ..reply };
    let cases: [(&str, &[Segment]); 7] = [
        ("short request", &[Segment { len: 23, ..request }, reply]),
        ("short reply", &[request, Segment { len: 7, ..reply }]),
        ("no request", &[reply]),
        ("no reply", &[request]),
        ("wrong order", &[reply, request]),
        (
            "past the end of RAM",
            &[request, reply_at(memory.size() - 4)],
        ),
        ("address wraps", &[request, reply_at(u64::MAX - 3)]),
    ];
    let queue = guest.request_queue();
    for (what, chain) in cases {
        let ticket = queue.send_chain(chain).unwrap();
        assert_eq!(queue.wait(ticket).unwrap(), 0, "{what}");
    }
    assert_eq!(guest.release(file).unwrap(), 0);
}

#[test]
fn seeded_random_requests_are_all_answered() {
    let mut random = fastrand::Rng::with_seed(2);
    let (served, mut guest, file) = open("/dev/null");
    let ops = [
        OP_HELLO, OP_NODES, OP_SPEC, OP_MMAP, OP_MUNMAP, OP_READ, OP_WRITE, OP_IOCTL, OP_POLL,
        OP_FASYNC, OP_LLSEEK, OP_FSYNC, OP_CANCEL,
    ];
    for _ in 0..5000 {
        let words = [0, 0, 0, 1, 2, 8, 4096, 1 << 31, u32::MAX, random.u32(..)];
        let body: Vec<_> = (0..random.usize(..12))
            .map(|_| random.choice(words).unwrap())
            .collect();
        let op = random.choice(ops).unwrap();
        let answer = guest
            .call(op, file, &[body.as_bytes()], random.usize(..64))
            .unwrap();
        assert!(answer.result >= -133, "{op} {body:?} gave {answer:?}");
    }
    assert_eq!(guest.write(file, b"x").unwrap(), 1);
    assert!(!served.daemon.log().contains("panicked"));
}
