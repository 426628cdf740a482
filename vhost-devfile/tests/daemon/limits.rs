// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest that reaches a limit gets an errno at once, and delays no other guest.

use std::process::Command;

use devfile_protocol::*;
use devfile_testkit::{Answer, Guest, READ_WRITE};

use crate::hotplug::{ById, await_ids};
use crate::mappings::writable;
use crate::support::{Pty, Served, assert_errno, eventually, open, open_with};

const MAX_FILES: u32 = 4096;

#[test]
fn file_past_the_limit_gives_enfile_until_one_is_closed() {
    let (_served, mut guest, first) = open("/dev/zero");
    for _ in 1..MAX_FILES {
        guest.open(0, READ_WRITE).unwrap();
    }
    let refused = guest.open_as(2 * MAX_FILES, 0, READ_WRITE);
    assert_eq!(refused.unwrap(), Answer::error(libc::ENFILE));
    assert_eq!(guest.release(first).unwrap(), 0);
    guest.open(0, READ_WRITE).unwrap();
}

#[test]
fn mapping_past_the_limit_gives_enomem() {
    let (_served, mut guest, file) = open("/dev/zero");
    let too_large = writable(0, (8 << 30) / PAGE_SIZE + 1);
    assert_errno(guest.mmap(file, too_large), libc::ENOMEM);
}

#[test]
fn guest_at_its_limit_does_not_stall_another_on_the_same_device() {
    let pty = Pty::new();
    let open = |path| open_with(path, &["--sharing=concurrent"]);
    let (_served, mut greedy, file) = open(&pty.path);
    for _ in 0..greedy.limits.max_calls {
        greedy.start_read(file, 1).unwrap();
    }
    assert_eq!(greedy.read(file, 1).unwrap(), Answer::error(libc::EAGAIN));

    let (_other_served, mut other, file) = open(&pty.path);
    assert_eq!(other.write(file, b"still served").unwrap(), 12);
    assert_eq!(pty.receive(12), b"still served");
}

/// Sets the soft limit on a running worker's descriptors, as an administrator can.
fn limit_worker(served: &Served, descriptors: u32) {
    let supervisor = served.daemon.pid();
    let mut processes = served.daemon.processes().into_iter();
    let worker = processes.find(|pid| *pid != supervisor).unwrap();
    let mut prlimit = Command::new("prlimit");
    prlimit.arg(format!("--pid={worker}"));
    prlimit.arg(format!("--nofile={descriptors}:"));
    assert!(prlimit.status().unwrap().success());
}

fn start(by_id: &ById) -> (Served, Guest, u32) {
    let devices = ["/dev/zero", "/dev/null", by_id.link.to_str().unwrap()];
    let devices = devices.map(|path| format!("--device={path}"));
    let served = Served::start(devices.iter().map(String::as_str).chain(["--hotplug"]));
    let mut guest = served.guest();
    let file = guest.open(0, READ_WRITE).unwrap();
    (served, guest, file)
}

#[test]
fn a_leak_on_one_node_fails_neither_another_nor_a_new_one() {
    let by_id = ById::new();
    let (served, mut guest, file) = start(&by_id);
    limit_worker(&served, 256);
    let leaked = (0..256).take_while(|_| guest.open(0, READ_WRITE).is_ok());
    assert_eq!(leaked.count(), 127);

    let pty = by_id.plug();
    await_ids(&mut guest, &[0, 1, 2]);
    let port = guest.open(2, READ_WRITE).unwrap();
    assert_eq!(guest.write(port, b"new").unwrap(), 3);
    assert_eq!(pty.receive(3), b"new");
    guest.open(1, READ_WRITE).unwrap();
    assert_eq!(guest.read(file, 1).unwrap().result, 1);
}

#[test]
fn a_node_for_which_there_is_no_descriptor_comes_once_there_is() {
    let by_id = ById::new();
    let (served, mut guest, file) = start(&by_id);
    limit_worker(&served, 3);
    let _pty = by_id.plug();
    served.expect_log("no descriptor is left for a new node");
    assert_eq!(guest.read(file, 1).unwrap().result, 1);

    limit_worker(&served, 256);
    eventually("the new node", || guest.nodes().unwrap().1.len() == 3);
}
