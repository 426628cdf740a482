// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads, writes and ioctls, compared with the same calls made directly where that is possible.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use devfile_protocol::*;
use devfile_testkit::{Answer, Guest, Memory, Segment, whole_transfer};
use nix::errno::Errno;
use zerocopy::IntoBytes;

use crate::support::{Pty, assert_errno, error, open, open_with};

#[test]
fn all_byte_values_pass_both_ways() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let bytes = Vec::from_iter(0..=u8::MAX);
    assert_eq!(guest.write(file, &bytes).unwrap(), 256);
    assert_eq!(pty.receive(256), bytes);
    pty.send(&bytes);
    let mut received = Vec::new();
    while received.len() < bytes.len() {
        received.extend(guest.read(file, 300).unwrap().data);
    }
    assert_eq!(received, bytes);
}

#[test]
fn largest_transfer_is_filled_to_its_end() {
    let (_served, mut guest, file) = open("/dev/urandom");
    let len = guest.limits.max_transfer;
    let answer = guest.read(file, len).unwrap();
    assert_eq!(
        (answer.result, answer.data.len()),
        (len.into(), len as usize)
    );
    assert!(answer.data.chunks(32).all(|chunk| chunk != [0; 32]));
}

#[test]
fn access_mode_is_the_real_files() {
    let (_served, mut guest, _) = open("/dev/zero");
    let file = guest.open(0, OPEN_READ).unwrap();
    assert_errno(guest.write(file, b"x"), libc::EBADF);
    assert_eq!(guest.read(file, 1).unwrap(), Answer::bytes(&[0]));
}

#[test]
fn division_into_descriptors_means_nothing() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let transfer = whole_transfer(5);
    let request = guest.request(OP_WRITE, file);
    let bytes = [request.as_bytes(), transfer.as_bytes(), b"hello"].concat();
    let memory = guest.device.memory.clone();
    let base = memory.allocate(PAGE_SIZE);
    let byte = |index: usize, writable| Segment {
        address: base + 2 * index as u64,
        len: 1,
        writable,
    };
    let mut chain: Vec<_> = (0..bytes.len()).map(|index| byte(index, false)).collect();
    for (segment, value) in chain.iter().zip(&bytes) {
        memory.write(segment.address, value);
    }
    chain.extend((100..108).map(|index| byte(index, true)));
    memory.write(base + 200, &[0xffu8; 16]);

    let queue = guest.request_queue();
    let ticket = queue.send_chain(&chain).unwrap();
    assert_eq!(queue.wait(ticket).unwrap(), 8);
    assert_eq!(
        memory.read::<[u16; 8]>(base + 200),
        [
            0xff05, 0xff00, 0xff00, 0xff00, 0xff00, 0xff00, 0xff00, 0xff00
        ]
    );
    assert_eq!(pty.receive(5), b"hello");
}

#[test]
fn vectored_write_keeps_its_segments_in_order() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let transfer = Transfer {
        len: 5,
        valid: 5,
        nr_segments: 3,
        ..Transfer::default()
    };
    let lengths_and_padding = [2u32, 0, 3, 0];
    let body = [
        transfer.as_bytes(),
        lengths_and_padding.as_bytes(),
        b"hello",
    ];
    assert_eq!(guest.call(OP_WRITE, file, &body, 0).unwrap().result, 5);
    assert_eq!(pty.receive(5), b"hello");
}

/// Makes a direct read or write of `len` bytes, of which only the first `valid` are accessible.
fn native(op: u16, path: &str, len: u32, valid: u32) -> i64 {
    const HALF: usize = 1 << 16;
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NOCTTY)
        .open(path)
        .unwrap();
    let memory = Memory::anonymous(2 * HALF as u64).unwrap();
    let guard = memory.as_ptr().wrapping_add(HALF);
    let buffer = guard.wrapping_sub(valid as usize).cast();
    assert!(len as usize <= HALF);
    // SAFETY: The guard and the buffer are inside `memory`, to which there is no reference.
    let result = unsafe {
        assert_eq!(libc::mprotect(guard.cast(), HALF, libc::PROT_NONE), 0);
        match op {
            OP_READ => libc::read(file.as_raw_fd(), buffer, len as usize),
            _ => libc::write(file.as_raw_fd(), buffer, len as usize),
        }
    };
    Errno::result(result).map_or_else(|errno| error(errno as i32), |count| count as i64)
}

fn forwarded(guest: &mut Guest, op: u16, file: u32, len: u32, valid: u32) -> i64 {
    let transfer = Transfer {
        len,
        valid,
        ..Transfer::default()
    };
    let (data, room) = match op {
        OP_READ => (Vec::new(), valid as usize),
        _ => (vec![0; valid as usize], 0),
    };
    guest
        .call(op, file, &[transfer.as_bytes(), &data], room)
        .unwrap()
        .result
}

const PARTLY_VALID: [(u32, u32); 6] = [
    (0, 0),
    (10, 0),
    (10, 3),
    (100, 64),
    (9000, 4096),
    (9000, 5000),
];

#[test]
fn partly_valid_buffer_gives_the_native_result() {
    let mut results = Vec::new();
    for path in ["/dev/zero", "/dev/null", "/dev/urandom"] {
        let (_served, mut guest, file) = open(path);
        for (len, valid) in PARTLY_VALID {
            for op in [OP_READ, OP_WRITE] {
                let result = forwarded(&mut guest, op, file, len, valid);
                let expected = native(op, path, len, valid);
                assert_eq!(result, expected, "{path} {op} {len} {valid}");
                results.push(result);
            }
        }
    }
    // Check that the cases include a fault, a short count, and a driver that ignores the buffer.
    let kinds = [error(libc::EFAULT), 4096, 9000];
    assert!(kinds.iter().all(|result| results.contains(result)));
}

#[test]
fn partly_valid_buffer_gives_the_native_result_on_a_pty() {
    for (len, valid) in PARTLY_VALID {
        let (ours, theirs) = (Pty::new(), Pty::new());
        let (_served, mut guest, file) = open(&theirs.path);
        ours.send(b"01234");
        theirs.send(b"01234");
        for op in [OP_READ, OP_WRITE] {
            let result = forwarded(&mut guest, op, file, len, valid);
            let expected = native(op, &ours.path, len, valid);
            assert_eq!(result, expected, "{op} {len} {valid}");
        }
    }
}

/// Makes an ioctl whose argument is a plain value, or points to one flat buffer.
pub fn ioctl(
    guest: &mut Guest,
    file: u32,
    cmd: u64,
    buffer: Option<Buffer>,
    data: &[u8],
) -> Answer {
    let count = u16::from(buffer.is_some());
    let ioctl = Ioctl {
        arg: count.into(),
        cmd: cmd.try_into().unwrap(),
        nr_buffers: count,
        ..Ioctl::default()
    };
    let body = [ioctl.as_bytes(), buffer.as_slice().as_bytes(), data];
    guest.call(OP_IOCTL, file, &body, 64).unwrap()
}

pub const WINSIZE: Buffer = Buffer { len: 8, valid: 8 };

#[test]
fn ioctl_carries_data_in_and_out() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let size = [24u16, 80, 640, 480].as_bytes();
    let set = ioctl(&mut guest, file, libc::TIOCSWINSZ, Some(WINSIZE), size);
    assert_eq!(set, Answer::bytes(b""));
    let got = ioctl(&mut guest, file, libc::TIOCGWINSZ, Some(WINSIZE), &[]);
    assert_eq!(got.parse::<[u32; 2]>().unwrap(), ([8, 0], size));
}

#[test]
fn ioctl_on_a_bad_address_gives_efault() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let unmapped = Buffer { len: 8, valid: 0 };
    let answer = ioctl(&mut guest, file, libc::TIOCGWINSZ, Some(unmapped), &[]);
    assert_eq!(answer, Answer::error(libc::EFAULT));
}

#[test]
fn ioctl_that_differs_from_the_spec_gives_eproto() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let short = Buffer { len: 4, valid: 4 };
    let cases = [
        (libc::TIOCGWINSZ, Some(short)),
        (libc::TIOCGWINSZ, None),
        (libc::TIOCSWINSZ, Some(WINSIZE)),
        (libc::TIOCNXCL, Some(WINSIZE)),
    ];
    for (cmd, buffer) in cases {
        let answer = ioctl(&mut guest, file, cmd, buffer, &[]);
        assert_eq!(answer, Answer::error(libc::EPROTO), "{cmd:#x} {buffer:?}");
    }
}

#[test]
fn named_spec_replaces_the_detected_one() {
    let pty = Pty::new();
    let (_served, mut guest, file) =
        open_with(&pty.path, &["--spec", &format!("{}=stream", pty.path)]);
    assert_eq!(
        ioctl(&mut guest, file, libc::TIOCNXCL, None, &[]),
        Answer::error(libc::ENOTTY)
    );
    assert_eq!(guest.write(file, b"x").unwrap(), 1);
}

#[test]
fn unknown_ioctl_gives_enotty_and_one_line() {
    let (served, mut guest, file) = open("/dev/zero");
    for _ in 0..100 {
        assert_eq!(
            ioctl(&mut guest, file, 0xc008_7a55, None, &[]),
            Answer::error(libc::ENOTTY)
        );
    }
    served.expect_log("0xc0087a55");
    let log = served.daemon.log();
    assert_eq!(log.lines().count(), 1);
    assert!(log.contains("/dev/zero") && log.contains("0xc0087a55"));
}

#[test]
fn many_unknown_ioctls_do_not_flood_the_log() {
    let (served, mut guest, file) = open("/dev/zero");
    for number in 0..2000 {
        let answer = ioctl(&mut guest, file, 0xc008_0000 + number, None, &[]);
        assert_eq!(answer, Answer::error(libc::ENOTTY));
    }
    assert!(served.daemon.log().lines().count() < 1000);
}
