// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `--trace`, in host placement and with a relay.

use devfile_protocol::*;
use devfile_testkit::{wait_for, whole_transfer};
use zerocopy::IntoBytes;

use crate::files::{WINSIZE, ioctl};
use crate::mappings::writable;
use crate::relay::Relayed;
use crate::support::{Pty, Served, error, open, open_with};

/// Returns the trace's lines without their times and durations, after checking the format of those.
fn calls(served: &Served) -> Vec<String> {
    let is_shaped =
        |text: &str, shape: &str| text.replace(|c: char| c.is_ascii_digit(), "0") == shape;
    let log = served.daemon.log();
    let whole = log
        .split_inclusive('\n')
        .filter_map(|line| line.strip_suffix('\n'));
    let traced = whole.filter(|line| !line.starts_with("vhost-devfile: "));
    let bare = |line: &str| {
        let (time, call) = line.split_once(" [1] ").expect(line);
        assert!(is_shaped(time, "00:00:00.000000"), "{line}");
        if call.ends_with("<unfinished ...>") || call.ends_with("= ?") {
            return call.to_owned();
        }
        let (call, seconds) = call.rsplit_once(" <").expect(line);
        assert!(is_shaped(seconds, "0.000000>"), "{line}");
        call.to_owned()
    };
    traced.map(bare).collect()
}

/// The trace without its `<unfinished ...>` lines, which any call may cause on a busy machine.
/// It waits for `count` lines, because a line can reach the log after its call's reply.
fn finished(served: &Served, count: usize) -> Vec<String> {
    let enough = || {
        let mut calls = calls(served);
        calls.retain(|call| !call.ends_with("<unfinished ...>"));
        (calls.len() >= count).then_some(calls)
    };
    wait_for("the trace", enough).unwrap()
}

fn pty_calls(option: &str) -> Vec<String> {
    let pty = Pty::new();
    let (served, mut guest, file) = open_with(&pty.path, &[option]);
    guest.write(file, b"\x1b[2J\"\n\xff and more").unwrap();
    pty.send(b"k");
    guest.read(file, 9).unwrap();
    let size = b"\x18\0P\0\0\0\0\0";
    ioctl(&mut guest, file, libc::TIOCSWINSZ, Some(WINSIZE), size);
    ioctl(&mut guest, file, libc::TIOCGWINSZ, Some(WINSIZE), &[]);
    let name = pty.path.replace("/dev/pts/", "pts");
    let anonymous = |call: &String| call.replace(&name, "pts");
    finished(&served, 5)[1..].iter().map(anonymous).collect()
}

#[test]
fn data_is_left_out_unless_it_is_asked_for() {
    let expected = [
        "write(1<pts>, ..., 16) = 16",
        "read(1<pts>, ..., 9) = 1",
        "ioctl(1<pts>, TIOCSWINSZ, ...) = 0",
        "ioctl(1<pts>, TIOCGWINSZ, ...) = 0",
    ];
    assert_eq!(pty_calls("--trace"), expected);
}

#[test]
fn data_is_escaped_and_bounded() {
    let expected = [
        r#"write(1<pts>, "\x1b[2J\"\n\xff "..., 16) = 16"#,
        r#"read(1<pts>, "k", 9) = 1"#,
        r#"ioctl(1<pts>, TIOCSWINSZ, in="\x18\x00P\x00\x00\x00\x00\x00") = 0"#,
        r#"ioctl(1<pts>, TIOCGWINSZ, out="\x18\x00P\x00\x00\x00\x00\x00") = 0"#,
    ];
    assert_eq!(pty_calls("--trace-payload=8"), expected);
}

#[test]
fn long_data_is_shown_as_it_was_read() {
    let (served, mut guest, file) = open_with("/dev/urandom", &["--trace-payload=300"]);
    let data = guest.read(file, 400).unwrap().data;
    let shown = data[..300].escape_ascii();
    let expected = format!("read(1<urandom>, \"{shown}\"..., 400) = 400");
    assert_eq!(finished(&served, 2)[1], expected);
}

#[test]
fn each_operation_has_its_arguments_and_its_result() {
    let (served, mut guest, file) = open_with("/dev/zero", &["--trace"]);
    guest.poll(file, 0x5, None).unwrap();
    guest.mmap(file, writable(2, 1)).unwrap();
    guest.munmap(WINDOW_RW, 2 * PAGE_SIZE).unwrap();
    guest
        .call(OP_LLSEEK, file, &[Llseek::default().as_bytes()], 0)
        .unwrap();
    guest
        .call(OP_FSYNC, file, &[Fsync::default().as_bytes()], 0)
        .unwrap();
    ioctl(&mut guest, file, libc::TCFLSH, None, &[]);
    guest.call(OP_READ, file, &[], 0).unwrap();
    guest.call(99, file, &[], 0).unwrap();
    guest.release(file).unwrap();
    guest.flags = REQ_NONBLOCK;
    guest.open(5, OPEN_READ | OPEN_EXCL).unwrap_err();
    let expected = [
        r#"open("zero", O_RDWR) = 1"#,
        "poll(1<zero>, POLLIN|POLLOUT) = POLLIN|POLLOUT",
        "mmap(1<zero>, 4096, PROT_READ|PROT_WRITE, MAP_SHARED, 0x0) = rw:0x2000",
        "munmap(rw:0x2000) = 0",
        "lseek(1<zero>, 0, SEEK_SET) = 0",
        "fsync(1<zero>) = -1 EINVAL (Invalid argument)",
        "ioctl(1<zero>, TCFLSH, 0x0) = -1 ENOTTY (Not a typewriter) (refused)",
        "read(<malformed>) = -1 EPROTO (Protocol error) (refused)",
        "unknown(op=99) = -1 ENOSYS (Function not implemented) (refused)",
        "close(1<zero>) = 0",
        "open(node=5, O_RDONLY|O_NONBLOCK|O_EXCL) = -1 ENODEV (No such device) (refused)",
    ];
    assert_eq!(finished(&served, expected.len()), expected);
}

#[test]
fn a_blocked_call_is_shown_once_and_then_the_daemon_sleeps() {
    let pty = Pty::new();
    let (served, mut guest, file) = open_with(&pty.path, &["--trace"]);
    let read = guest.start_read(file, 1).unwrap();
    served.expect_log("..., 1) <unfinished ...>\n");
    served.expect_idle();
    pty.send(b"x");
    guest.finish(read).unwrap();
    finished(&served, 2);
    let calls = calls(&served);
    let ends = calls.iter().filter_map(|call| call.split_once("..., 1) "));
    let ends = Vec::from_iter(ends.map(|(_, end)| end));
    assert_eq!(ends, ["<unfinished ...>", "= 1"]);
}

#[test]
fn the_logs_limit_drops_no_line_of_the_trace() {
    let (served, mut guest, file) = open_with("/dev/zero", &["--trace", "--log-level=off"]);
    (0..200).for_each(|_| _ = guest.read(file, 1).unwrap());
    assert_eq!(finished(&served, 201).len(), 201);
}

#[test]
fn nothing_is_traced_unasked() {
    let (served, mut guest, file) = open("/dev/zero");
    guest.read(file, 1).unwrap();
    assert_eq!(calls(&served), [""; 0]);
}

#[test]
fn a_relay_traces_whatever_the_driver_vm_answers() {
    let mut relayed = Relayed::with(&["--trace-payload=4"]);
    let read = whole_transfer(8);
    relayed.open_as(1);
    relayed.exchange(OP_READ, 1, &[read.as_bytes()], 2, b"\x1b\n");
    relayed.exchange(OP_READ, 1, &[read.as_bytes()], i64::MAX, b"a");
    relayed.exchange(OP_READ, 1, &[read.as_bytes()], i64::MIN, b"");
    relayed.bare_ioctl(1, libc::TIOCEXCL, error(libc::ENOTTY));
    relayed.ioctl_returning_fd(1, 7);
    relayed.guest.start_read(7, 1).unwrap();
    relayed.vm.take(QUEUE_REQUEST);
    drop(relayed.vm);

    let expected = [
        r#"open("zero", O_RDWR) = 1"#,
        r#"read(1<zero>, "\x1b\n", 8) = 2"#,
        r#"read(1<zero>, "a", 8) = 9223372036854775807"#,
        "read(1<zero>, ..., 8) = -1 (errno 9223372036854775808)",
        "ioctl(1<zero>, TIOCEXCL) = -1 ENOTTY (Not a typewriter) (refused)",
        r#"ioctl(1<zero>, VIDIOC_EXPBUF, in="\x00\x00\x00\x00"...) = 0 (made 7)"#,
        "read(7<zero>, ..., 1) = ?",
    ];
    assert_eq!(finished(&relayed.served, expected.len()), expected);
}
