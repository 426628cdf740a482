// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `--read-only` and the lists of ioctls, against a guest that ignores its copy of the spec.

use devfile_protocol::*;
use devfile_testkit::{Answer, READ_WRITE};
use tempfile::TempDir;

use crate::command_line::assert_refused;
use crate::files::{WINSIZE, ioctl};
use crate::mappings::writable;
use crate::support::{Pty, Served, assert_errno, error};

const DENIED: i64 = -libc::EPERM as i64;

/// The results of TIOCGWINSZ, TIOCSWINSZ and TIOCNXCL.
fn get_set_and_unlock(options: &[&str]) -> [i64; 3] {
    let pty = Pty::new();
    let served = Served::start([&["--device", &pty.path], options].concat());
    let mut guest = served.guest();
    let file = guest.open(0, OPEN_READ).unwrap();
    [
        ioctl(&mut guest, file, libc::TIOCGWINSZ, Some(WINSIZE), &[]),
        ioctl(&mut guest, file, libc::TIOCSWINSZ, Some(WINSIZE), &[1; 8]),
        ioctl(&mut guest, file, libc::TIOCNXCL, None, &[]),
    ]
    .map(|answer| answer.result)
}

#[test]
fn denied_ioctl_is_refused_and_no_other() {
    assert_eq!(get_set_and_unlock(&[]), [0, 0, 0]);
    let options = ["--deny-ioctl", "TIOCS*"];
    assert_eq!(get_set_and_unlock(&options), [0, DENIED, 0]);
}

#[test]
fn allow_list_refuses_all_others_and_yields_to_the_deny_list() {
    let options = ["--allow-ioctl", "TIOCGWINSZ,TIOCNXCL"];
    assert_eq!(get_set_and_unlock(&options), [0, DENIED, 0]);
    let options = ["--allow-ioctl", "*WINSZ", "--deny-ioctl", "TIOCGWINSZ"];
    assert_eq!(get_set_and_unlock(&options), [DENIED, 0, DENIED]);
}

#[test]
fn read_only_export_keeps_queries_and_what_is_allowed() {
    assert_eq!(get_set_and_unlock(&["--read-only"]), [0, DENIED, DENIED]);
    let options = ["--read-only", "--allow-ioctl", "TIOCSWINSZ"];
    assert_eq!(get_set_and_unlock(&options), [0, 0, DENIED]);
}

#[test]
fn read_only_export_can_be_read_and_not_written() {
    let served = Served::start(["--device", "/dev/zero", "--read-only"]);
    let mut guest = served.guest();
    for flags in [READ_WRITE, OPEN_WRITE, 0] {
        let answer = guest.open_as(99, 0, flags).unwrap();
        assert_eq!(answer.result, error(libc::EACCES));
    }
    let file = guest.open(0, OPEN_READ).unwrap();
    assert_eq!(guest.read(file, 1).unwrap(), Answer::bytes(&[0]));
    assert_errno(guest.write(file, b"x"), libc::EBADF);
    let mapped = guest.mmap(file, writable(0, 1)).unwrap();
    assert_eq!(mapped, error(libc::EACCES));
}

#[test]
fn misspelt_ioctl_is_refused_at_start() {
    let arguments = "--socket-path=s --device=/dev/zero --deny-ioctl=TCSET";
    let words = ["--deny-ioctl TCSET", "no spec has such an ioctl"];
    assert_refused(&TempDir::new().unwrap(), arguments, &words);
}
