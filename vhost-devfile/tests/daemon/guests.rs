// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Several guests on one daemon: adding and removing them, their isolation, and the exclusive
//! policy.

use std::path::{Path, PathBuf};
use std::process::Output;

use devfile_protocol::*;
use devfile_testkit::{Answer, Guest, READ_WRITE};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::hotplug::resources;
use crate::mappings::{mapped_pages, writable};
use crate::status::{status, status_when};
use crate::support::{Pty, Served, assert_errno, command, error, eventually};

/// A daemon with sockets for two guests.
pub struct TwoGuests {
    pub served: Served,
    pub sockets: [PathBuf; 2],
    _directory: TempDir,
}

impl TwoGuests {
    pub fn start(options: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let second = directory.path().join("second");
        let own = ["--socket-path", second.to_str().unwrap()];
        let mut served = Served::start([&own, options].concat());
        let status = second.with_extension("status");
        served.daemon.wait_for_socket(&status).unwrap();
        Self {
            sockets: [served.socket.clone(), second],
            served,
            _directory: directory,
        }
    }

    pub fn guests(&self) -> [Guest; 2] {
        self.sockets
            .each_ref()
            .map(|it| Guest::connect(it).unwrap())
    }

    /// Waits until `status` shows that each guest holds its number of nodes in `counts`.
    pub fn expect_holdings(&self, counts: [usize; 2]) {
        let count = |guest: &Value| guest["holds"].as_array().unwrap().len();
        status_when(&self.sockets[0], |it| {
            [0, 1].map(|n| count(&it["seats"][n])) == counts
        });
    }
}

pub fn guest_command(verb: &str, socket: &Path, rest: &[&str]) -> Output {
    // The status socket, which takes the commands, appears a moment after the guest's.
    if socket.exists() {
        status(socket);
    }
    let mut command = command();
    command.args(["guest", verb]).arg(socket).args(rest);
    command.output().unwrap()
}

#[track_caller]
pub fn assert_guest_command(verb: &str, socket: &Path, rest: &[&str]) {
    let output = guest_command(verb, socket, rest);
    assert!(output.status.success(), "{output:?}");
}

#[track_caller]
fn assert_fails(output: &Output, cause: &str) {
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && text.contains(cause), "{text}");
}

/// What each of a process's descriptors refers to.
fn open_files(pid: Pid) -> Vec<PathBuf> {
    let links = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let paths = links.flatten().map(|link| link.path());
    paths.flat_map(std::fs::read_link).collect()
}

pub fn try_open(guest: &mut Guest, handle: u32) -> i64 {
    guest.open_as(handle, 0, READ_WRITE).unwrap().result.min(0)
}

#[test]
fn the_first_to_open_a_port_has_it_until_its_last_close() {
    let pty = Pty::new();
    let shared = TwoGuests::start(&["--device", &pty.path]);
    let [mut first, mut second] = shared.guests();
    let files = [(); 2].map(|()| first.open(0, READ_WRITE).unwrap());
    for file in files {
        assert_eq!(try_open(&mut second, 1), error(libc::EBUSY));
        shared.expect_holdings([1, 0]);
        first.release(file).unwrap();
    }
    assert_eq!(try_open(&mut second, 1), 0);
    assert_eq!(try_open(&mut first, 9), error(libc::EBUSY));
    shared.expect_holdings([0, 1]);

    let text = command()
        .args(["status", "--interval=0.01"])
        .args(&shared.sockets)
        .output();
    let text = String::from_utf8(text.unwrap().stdout).unwrap();
    let holder = format!("{} ", shared.sockets[1].display());
    let rows = Vec::from_iter(text.lines().filter(|line| line.starts_with(&holder)));
    assert!(rows.len() == 1 && rows[0].contains(" pts"), "{text}");
}

#[test]
fn a_device_is_free_once_its_holder_has_been_reset_or_has_lost_its_worker() {
    let pty = Pty::new();
    let shared = TwoGuests::start(&["--device", &pty.path]);
    let [mut first, mut second] = shared.guests();
    first.open(0, READ_WRITE).unwrap();
    first.reset().unwrap();
    eventually("the port", || try_open(&mut second, 1) == 0);

    let has_port = |pid| {
        let targets = open_files(pid).into_iter();
        targets.filter(|it| it == Path::new(&pty.path)).count() > 1
    };
    let workers = shared.served.daemon.processes();
    let holder = workers[1..].iter().rfind(|it| has_port(**it)).unwrap();
    kill(*holder, Signal::SIGKILL).unwrap();
    eventually("the port", || try_open(&mut first, 7) == 0);
}

#[test]
fn a_mapping_keeps_an_exclusive_node_after_its_file_has_been_closed() {
    let shared = TwoGuests::start(&["--device=/dev/zero", "--sharing=exclusive"]);
    let [mut first, mut second] = shared.guests();
    let file = first.open(0, READ_WRITE).unwrap();
    assert_eq!(first.mmap(file, writable(0, 1)).unwrap(), 0);
    first.release(file).unwrap();
    assert_eq!(try_open(&mut second, 1), error(libc::EBUSY));
    first.munmap(WINDOW_RW, 0).unwrap();
    assert_eq!(try_open(&mut second, 1), 0);
}

#[test]
fn handles_and_mappings_of_one_guest_are_useless_to_another() {
    let shared = TwoGuests::start(&["--device=/dev/zero"]);
    let [mut first, mut second] = shared.guests();
    let file = first.open(0, READ_WRITE).unwrap();
    assert_eq!(first.mmap(file, writable(0, 1)).unwrap(), 0);
    assert_eq!(second.read(file, 1).unwrap(), Answer::error(libc::EBADF));
    assert_errno(second.mmap(file, writable(0, 1)), libc::EBADF);
    assert_errno(second.munmap(WINDOW_RW, 0), libc::ENOENT);
    assert_errno(second.release(file), libc::EBADF);
    assert_eq!([&first, &second].map(mapped_pages), [[1, 0], [0, 0]]);
    assert_eq!(first.read(file, 1).unwrap(), Answer::bytes(&[0]));
}

#[test]
fn a_worker_has_no_socket_or_counters_of_another_guests() {
    let shared = TwoGuests::start(&["--device=/dev/zero"]);
    let _guests = shared.guests();
    let workers = shared.served.daemon.processes();
    let sockets = |pid| {
        let targets = open_files(pid).into_iter();
        Vec::from_iter(targets.filter(|it| it.to_string_lossy().starts_with("socket:")))
    };
    let stats_files = |pid| {
        let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let targets = open_files(pid).into_iter();
        format!("{maps}{:?}", Vec::from_iter(targets))
            .matches("devfile-status")
            .count()
    };
    let (one, other) = (sockets(workers[1]), sockets(workers[2]));
    assert!(!one.is_empty() && one.iter().all(|it| !other.contains(it)));
    assert_eq!([workers[1], workers[2]].map(stats_files), [1, 1]);
}

#[test]
fn guests_come_and_go_while_another_runs_and_leave_nothing_behind() {
    let served = Served::start(["--device=/dev/zero"]);
    let mut first = served.guest();
    let file = first.open(0, READ_WRITE).unwrap();
    let socket = served.socket.with_file_name("new");
    let mut come_and_go = || {
        let options = ["--weight=3", "--socket-path", socket.to_str().unwrap()];
        assert_guest_command("add", &served.socket, &options);
        let mut second = Guest::connect(&socket).unwrap();
        let other = second.open(0, READ_WRITE).unwrap();
        assert_eq!(second.read(other, 1).unwrap(), Answer::bytes(&[0]));
        assert_eq!(status(&socket)["seats"][1]["weight"], 3);
        assert_guest_command("remove", &socket, &[]);
        assert!(!socket.exists() && !socket.with_extension("status").exists());
        assert_eq!(first.read(file, 1).unwrap(), Answer::bytes(&[0]));
    };
    come_and_go();
    let before = resources(&served.daemon);
    (0..10).for_each(|_| come_and_go());
    let settled = || {
        resources(&served.daemon)
            .iter()
            .zip(before)
            .all(|it| *it.0 <= it.1)
    };
    eventually("the resources to be given back", settled);
}

#[test]
fn weights_and_the_foreground_follow_their_commands() {
    let shared = TwoGuests::start(&["--device=/dev/zero"]);
    let seats = || {
        let seats = status(&shared.sockets[1])["seats"].clone();
        json!([0, 1].map(|n| [&seats[n]["weight"], &seats[n]["foreground"]]))
    };
    assert_eq!(seats(), json!([[1, true], [1, false]]));
    assert_guest_command("weight", &shared.sockets[0], &["7"]);
    assert_guest_command("foreground", &shared.sockets[1], &[]);
    assert_eq!(seats(), json!([[7, false], [1, true]]));
}

#[test]
fn an_order_that_cannot_be_carried_out_says_why() {
    let served = Served::start(["--device=/dev/zero"]);
    let (socket, own) = (&served.socket, served.socket.to_str().unwrap());
    assert_fails(&guest_command("remove", socket, &[]), "last guest");
    assert_fails(
        &guest_command("add", socket, &["--socket-path", own]),
        "in use",
    );
    let with_link = ["--socket-path=a", "--link-socket=b"];
    assert_fails(&guest_command("add", socket, &with_link), "no driver VM");
    assert_fails(&guest_command("weight", socket, &["0"]), "1..=1000");
    let unknown = Path::new("/nonexistent/socket");
    assert_fails(&guest_command("foreground", unknown, &[]), "no such socket");
    assert_fails(
        &guest_command("remove", unknown, &["--status-socket", own]),
        "not a guest",
    );
    served.guest().open(0, READ_WRITE).unwrap();
}

#[test]
fn a_choice_that_would_have_no_effect_is_refused() {
    let directory = TempDir::new().unwrap();
    for (options, cause) in [
        (
            "--device=/dev/zero --sharing=handoff",
            "no --device has a state model",
        ),
        (
            "--device=/dev/zero --sharing=/dev/zero=foreground",
            "\"mem\" has no state model",
        ),
        (
            "--device=/dev/zero --sharing=/dev/null=exclusive",
            "no --device has this path",
        ),
        ("--device=/dev/zero --sharing=fair", "choose from"),
        (
            "--device=/dev/zero --weight=other=2",
            "no --socket-path has this path",
        ),
        (
            "--device=/dev/zero --switch-chord=hyper",
            "no key is called",
        ),
        ("--device=/dev/zero --socket-path=a", "in use"),
        (
            "--socket-path=b --link-socket=c",
            "a --link-socket for each",
        ),
    ] {
        let mut daemon = command();
        daemon.current_dir(&directory).arg("--socket-path=a");
        assert_fails(&daemon.args(options.split(' ')).output().unwrap(), cause);
        assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    }
}
