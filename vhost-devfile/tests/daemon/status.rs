// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `status` subcommand, in host placement and with a relay.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Output;

use devfile_protocol::*;
use devfile_testkit::{Daemon, Guest, READ_WRITE, wait_for};
use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};
use tempfile::TempDir;
use zerocopy::IntoBytes;

use crate::files::ioctl;
use crate::mappings::writable;
use crate::relay::Relayed;
use crate::support::{Pty, Served, command, error, open};

const RNDGETENTCNT: u64 = 0x8004_5200;

fn run(arguments: &[&str], path: &Path) -> Output {
    let mut status = command();
    status.args(["status", "--interval=0.01"]).args(arguments);
    status.arg(path).output().unwrap()
}

pub fn status_when(socket: &Path, holds: impl Fn(&Value) -> bool) -> Value {
    let found = wait_for("a status", || {
        let daemons: Value = serde_json::from_slice(&run(&["--json"], socket).stdout).unwrap();
        daemons.get(0).filter(|status| holds(status)).cloned()
    });
    found.unwrap()
}

pub fn status(socket: &Path) -> Value {
    status_when(socket, |_| true)
}

fn operation<'a>(status: &'a Value, name: &str) -> &'a Value {
    let mut operations = status["operations"].as_array().unwrap().iter();
    let found = operations.find(|operation| operation["name"] == name);
    found.unwrap_or(&Value::Null)
}

fn counts(status: &Value, name: &str) -> Value {
    let keys = ["calls", "in_flight", "failed", "bytes"];
    keys.iter()
        .map(|key| operation(status, name)[key].clone())
        .collect()
}

impl Relayed {
    /// Makes a call from the guest, and has the driver VM answer it with `result` and `data`.
    pub fn exchange(&mut self, op: u16, file: u32, body: &[&[u8]], result: i64, data: &[u8]) {
        let call = self.guest.start(op, file, body, 64).unwrap();
        let chain = self.vm.take(QUEUE_REQUEST);
        self.vm.answer(&chain, result, data);
        assert_eq!(self.guest.finish(call).unwrap().result, result);
    }

    pub fn open_as(&mut self, file: u32) {
        let (node, flags) = (0, READ_WRITE);
        self.exchange(OP_OPEN, file, &[Open { node, flags }.as_bytes()], 0, &[]);
    }

    pub fn bare_ioctl(&mut self, file: u32, cmd: u64, result: i64) {
        let ioctl = Ioctl {
            cmd: cmd.try_into().unwrap(),
            ..Ioctl::default()
        };
        self.exchange(OP_IOCTL, file, &[ioctl.as_bytes()], result, &[]);
    }

    /// Makes an ioctl with two references, of which only the second returns a file, as the handle
    /// `made`.
    pub fn ioctl_returning_fd(&mut self, file: u32, made: u32) {
        let ioctl = Ioctl {
            cmd: 0xc040_5610,
            nr_buffers: 1,
            nr_references: 2,
            ..Ioctl::default()
        };
        let lists = [8, 8, made + 1, made, 0, 0];
        let reply = [0, 0, MADE | MADE_READ, 0];
        let body = [ioctl.as_bytes(), lists.as_bytes()];
        self.exchange(OP_IOCTL, file, &body, 0, reply.as_bytes());
    }
}

#[test]
fn files_mappings_and_calls_are_counted_until_the_guest_goes() {
    let served = Served::start(["--device=/dev/null", "--device=/dev/zero"]);
    assert_eq!(status(&served.socket)["guests"], json!([]));
    let mut guest = served.guest();
    let files = [1, 1, 1, 0].map(|node| guest.open(node, READ_WRITE).unwrap());
    guest.release(files[1]).unwrap();
    for (first, pages) in [(0, 1), (2, 3), (8, 5)] {
        guest.mmap(files[0], writable(first, pages)).unwrap();
    }
    guest.munmap(WINDOW_RW, 0).unwrap();
    for _ in 0..1500 {
        guest.read(files[0], 3).unwrap();
    }
    guest.write(files[3], b"hello").unwrap();

    let during = status(&served.socket);
    let expected = json!([{
        "state": "running", "open_files": 3, "mappings": 2, "mapped_bytes": 8 * 4096,
        "kvm": null, "socket": served.socket,
        "nodes": [
            { "name": "null", "spec": "mem", "sharing": "concurrent", "open_files": 1 },
            { "name": "zero", "spec": "mem", "sharing": "concurrent", "open_files": 2 },
        ],
    }]);
    assert_eq!(during["guests"], expected);
    assert_eq!(counts(&during, "read"), json!([1500, 0, 0, 4500]));
    assert_eq!(counts(&during, "write"), json!([1, 0, 0, 5]));
    assert_eq!(operation(&during, "read")["per_second"], 0.0);

    guest.reset().unwrap();
    let reset = &status(&served.socket)["guests"][0];
    assert_eq!([&reset["open_files"], &reset["mappings"]], [0, 0]);
    drop(guest);
    let after = status_when(&served.socket, |status| status["guests"] == json!([]));
    assert_eq!(counts(&after, "read"), json!([1500, 0, 0, 4500]));
}

#[test]
fn a_blocked_call_is_in_flight_and_its_wait_is_its_latency() {
    let pty = Pty::new();
    let (served, mut guest, file) = open(&pty.path);
    let read = guest.start_read(file, 1).unwrap();
    let is_blocked = |status: &Value| operation(status, "read")["in_flight"] == 1;
    status_when(&served.socket, is_blocked);
    // `status` takes at least its interval of 10 ms, so the read blocks for that long.
    assert!(is_blocked(&status(&served.socket)));
    pty.send(b"x");
    guest.finish(read).unwrap();

    let status = status(&served.socket);
    assert_eq!(counts(&status, "read"), json!([1, 0, 0, 1]));
    let median = operation(&status, "read")["latency_us"]["p50"].as_f64();
    assert!(median.unwrap() > 9_000.0);
}

#[test]
fn refusals_are_told_from_the_drivers_errors() {
    let pty = Pty::new();
    let (served, mut guest, file) = open(&pty.path);
    for cmd in [libc::TIOCSTI, 0xee01, libc::TIOCSTI] {
        ioctl(&mut guest, file, cmd, None, &[]);
    }
    guest.mmap(file, writable(0, 1)).unwrap();
    guest.flags = REQ_NONBLOCK;
    assert_eq!(guest.read(file, 1).unwrap().result, error(libc::EAGAIN));

    let status = status(&served.socket);
    let node = &status["guests"][0]["nodes"][0]["name"];
    let unknown = "ioctl _IOC(_IOC_NONE, 0xee, 0x1, 0x0)";
    let expected = json!([
        { "node": node, "call": "mmap", "error": "ENODEV", "count": 1 },
        { "node": node, "call": "ioctl TIOCSTI", "error": "EPERM", "count": 2 },
        { "node": node, "call": unknown, "error": "ENOTTY", "count": 1 },
    ]);
    assert_eq!(status["refusals"], expected);
    assert_eq!(status["refused"], 4);
    assert_eq!(counts(&status, "read"), json!([1, 0, 1, 0]));

    let text = String::from_utf8(run(&[], &served.socket).stdout).unwrap();
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    for line in [
        "running; open files: 1;",
        "ioctl 3 0 0 3",
        "TIOCSTI EPERM 2",
    ] {
        assert!(words.contains(line), "{text}");
    }
}

#[test]
fn a_relay_counts_what_passes_through_it() {
    let mut relayed = Relayed::with(&[]);
    relayed.open_as(1);
    relayed.open_as(2);
    relayed.exchange(OP_RELEASE, 2, &[], 0, &[]);
    relayed.ioctl_returning_fd(1, 7);
    relayed.exchange(OP_READ, 1, &[Transfer::default().as_bytes()], 2, b"hi");
    relayed.bare_ioctl(1, libc::TCGETS, error(libc::ENOTTY));
    relayed.bare_ioctl(1, RNDGETENTCNT, i64::MIN);

    let during = status(&relayed.served.socket);
    assert_eq!(during["driver_vm_connected"], true);
    let nodes =
        json!([{ "name": "zero", "spec": "mem", "sharing": "concurrent", "open_files": 2 }]);
    assert_eq!(during["guests"][0]["nodes"], nodes);
    assert_eq!(counts(&during, "read"), json!([1, 0, 0, 2]));
    assert_eq!(counts(&during, "ioctl"), json!([3, 0, 2, 0]));
    let refusal = json!({ "node": "zero", "call": "ioctl TCGETS", "error": "ENOTTY", "count": 1 });
    assert_eq!(during["refusals"], json!([refusal]));

    relayed.guest.start_read(1, 1).unwrap();
    relayed.vm.take(QUEUE_REQUEST);
    drop(relayed.vm);
    let socket = &relayed.served.socket;
    status_when(socket, |status| {
        status["driver_vm_connected"] == false && counts(status, "read") == json!([2, 0, 0, 2])
    });
    relayed.guest.reset().unwrap();
    let guest = &status(socket)["guests"][0];
    assert_eq!(guest["state"], "no-engine");
    assert_eq!(guest["open_files"], 0);
}

#[test]
fn a_relay_knows_which_opens_its_policy_refuses() {
    let mut relayed = Relayed::with(&["--read-only"]);
    for (flags, errno) in [(READ_WRITE, libc::EACCES), (OPEN_READ, libc::EBUSY)] {
        let open = Open { node: 0, flags };
        relayed.exchange(OP_OPEN, 1, &[open.as_bytes()], error(errno), &[]);
    }
    let refusal = json!({ "node": "zero", "call": "open", "error": "EACCES", "count": 1 });
    assert_eq!(status(&relayed.served.socket)["refusals"], json!([refusal]));
}

#[test]
fn a_qemu_whose_guest_has_no_driver_is_told_apart() {
    let served = Served::start(["--device=/dev/zero"]);
    let _qemu = devfile_testkit::connect(&served.socket).unwrap();
    let status = status_when(&served.socket, |status| status["guests"] != json!([]));
    assert_eq!(status["guests"][0]["state"], "no-driver");
}

#[test]
fn a_killed_worker_leaves_nothing_standing() {
    let pty = Pty::new();
    let (served, mut guest, file) = open(&pty.path);
    guest.start_read(file, 1).unwrap();
    status_when(&served.socket, |status| {
        operation(status, "read")["in_flight"] == 1
    });
    kill(served.daemon.processes()[1], Signal::SIGKILL).unwrap();
    let status = status_when(&served.socket, |status| status["worker_failures"] == 1);
    assert_eq!(status["guests"], json!([]));
    assert_eq!(counts(&status, "read"), json!([1, 0, 0, 0]));
}

#[test]
fn the_socket_is_private_wakes_nobody_and_goes_with_the_daemon() {
    let (mut served, _guest, _) = open("/dev/zero");
    let directory = served.socket.parent().unwrap().to_owned();
    let socket = directory.join("socket.status");
    assert_eq!(status(&directory)["socket"], socket.to_str().unwrap());
    assert_eq!(fs::metadata(&socket).unwrap().mode() & 0o777, 0o600);
    let _silent_client = UnixStream::connect(&socket).unwrap();
    assert_eq!(status(&socket)["role"], "host");
    served.expect_idle();

    served.daemon.terminate().unwrap();
    let output = run(&[], &served.socket);
    assert_eq!(output.status.code(), Some(1));
    let complaint = String::from_utf8(output.stderr).unwrap();
    assert!(complaint.contains("socket.status: no such socket"));
}

#[test]
fn a_connected_descriptor_has_status_where_it_is_asked_for() {
    let directory = TempDir::new().unwrap();
    let socket = directory.path().join("any-name");
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut daemon = command();
    daemon.args(["--fd=0", "--device=/dev/zero", "--status-socket"]);
    let _daemon = Daemon::spawn(daemon.arg(&socket).stdin(OwnedFd::from(theirs))).unwrap();
    let _guest = Guest::new(ours).unwrap();
    assert_eq!(status(&socket)["guests"][0]["state"], "running");
}
