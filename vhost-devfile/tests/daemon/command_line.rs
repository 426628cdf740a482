// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Options, and the errors that a user can cause with them.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use devfile_protocol::text;
use devfile_testkit::{Answer, Daemon, Guest, READ_WRITE};
use nix::sys::stat::{Mode, SFlag, mknod};
use tempfile::TempDir;

use crate::support::{Pty, Served, command};

/// Runs the daemon in `directory` with `arguments`, which spaces separate, and checks that it fails
/// with one line that has all `words`.
#[track_caller]
pub fn assert_refused(directory: &TempDir, arguments: &str, words: &[&str]) {
    assert_arguments_refused(directory, &Vec::from_iter(arguments.split(' ')), words);
}

#[track_caller]
fn assert_arguments_refused(directory: &TempDir, arguments: &[&str], words: &[&str]) {
    let mut daemon = Daemon::spawn(command().current_dir(directory).args(arguments)).unwrap();
    let code = daemon.wait_for_exit().unwrap().code();
    assert!(code.is_some_and(|code| code != 0), "exit code {code:?}");
    let log = daemon.log();
    assert_eq!(log.lines().count(), 1);
    for word in words {
        assert!(log.contains(word), "the line lacks {word:?}");
    }
}

fn directory_with(name: &str, contents: &str) -> TempDir {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join(name), contents).unwrap();
    directory
}

#[track_caller]
fn assert_serves_zero(mut guest: Guest) {
    let file = guest.open(0, READ_WRITE).unwrap();
    assert_eq!(guest.read(file, 3).unwrap(), Answer::bytes(&[0; 3]));
}

#[test]
fn missing_node_is_refused_and_leaves_no_socket() {
    let directory = TempDir::new().unwrap();
    let arguments = "--socket-path s --device unplugged";
    let words = ["unplugged", "no such device", "--hotplug"];
    assert_refused(&directory, arguments, &words);
    assert!(!directory.path().join("s").exists());
}

#[test]
fn node_that_is_no_device_is_refused() {
    let arguments = "--socket-path s --device plain";
    let directory = directory_with("plain", "");
    assert_refused(&directory, arguments, &["plain", "not a device"]);
}

#[test]
fn socket_in_use_is_refused_and_its_owner_serves_on() {
    let first = Served::start(["--device", "/dev/zero"]);
    let socket = first.socket.to_str().unwrap();
    let arguments = ["--socket-path", socket, "--device", "/dev/null"];
    let directory = TempDir::new().unwrap();
    assert_arguments_refused(&directory, &arguments, &[socket, "in use"]);
    assert_serves_zero(first.guest());
}

#[test]
fn bad_spec_is_refused_with_its_place() {
    let directory = directory_with("bad.spec", "spec bad\nfrobnicate all\n");
    let arguments = "--socket-path s --device /dev/zero --spec bad.spec";
    assert_refused(&directory, arguments, &["bad.spec:2", "frobnicate"]);
}

#[test]
fn missing_spec_is_refused() {
    let arguments = "--socket-path s --device /dev/zero --spec absent";
    assert_refused(&TempDir::new().unwrap(), arguments, &["absent", "stream"]);
}

/// No spec matches the pty multiplexer. The daemon only inspects the node, and does not open it.
#[test]
fn node_of_unknown_class_is_refused() {
    let arguments = "--socket-path s --device /dev/ptmx";
    let words = ["/dev/ptmx", "unknown class", "--spec"];
    assert_refused(&TempDir::new().unwrap(), arguments, &words);
}

#[test]
fn class_that_is_not_allowed_is_refused() {
    let arguments = "--socket-path s --device /dev/zero --allow-class tty";
    let words = ["/dev/zero", "--allow-class mem"];
    assert_refused(&TempDir::new().unwrap(), arguments, &words);
}

#[test]
fn descriptor_that_is_not_open_is_refused() {
    let arguments = "--fd 999 --device /dev/zero";
    assert_refused(&TempDir::new().unwrap(), arguments, &["--fd 999"]);
}

#[test]
fn regular_file_at_the_socket_path_is_kept() {
    let directory = directory_with("notes", "precious");
    let arguments = "--socket-path notes --device /dev/zero";
    assert_refused(&directory, arguments, &["notes", "not a socket"]);
    assert_eq!(
        fs::read(directory.path().join("notes")).unwrap(),
        b"precious"
    );
}

#[test]
fn stale_socket_is_replaced() {
    let directory = TempDir::new().unwrap();
    let socket = directory.path().join("s");
    // Make the socket file with `mknod`. A listener that this test closed could stay open for a
    // moment in a child that another test has forked.
    mknod(&socket, SFlag::S_IFSOCK, Mode::S_IRWXU, 0).unwrap();
    let mut command = command();
    command.args(["--device", "/dev/zero", "--socket-path"]);
    let _daemon = Daemon::spawn(command.arg(&socket)).unwrap();
    let stream = devfile_testkit::wait_for("the new socket", || UnixStream::connect(&socket).ok());
    assert_serves_zero(Guest::new(stream.unwrap()).unwrap());
}

#[test]
fn print_capabilities_ignores_other_options() {
    let directory = TempDir::new().unwrap();
    let arguments = "--socket-path s --no-such-option --print-capabilities --device absent";
    let mut daemon = command();
    daemon.current_dir(&directory).args(arguments.split(' '));
    let output = daemon.output().unwrap();
    assert!(output.status.success());
    assert_eq!(output.stderr, b"");
    let capabilities: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(capabilities["type"], "devfile");
    assert!(!directory.path().join("s").exists());
}

fn serve_descriptor(socket: impl Into<OwnedFd>) -> Daemon {
    let mut command = command();
    command.args(["--fd", "0", "--device", "/dev/zero"]);
    Daemon::spawn(command.stdin(socket.into())).unwrap()
}

#[test]
fn listening_descriptor_serves_one_guest_after_another() {
    let directory = TempDir::new().unwrap();
    let socket = directory.path().join("s");
    let _daemon = serve_descriptor(UnixListener::bind(&socket).unwrap());
    assert_serves_zero(Guest::connect(&socket).unwrap());
    assert_serves_zero(Guest::connect(&socket).unwrap());
}

#[test]
fn connected_descriptor_serves_its_guest_and_ends_with_it() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut daemon = serve_descriptor(theirs);
    assert_serves_zero(Guest::new(ours).unwrap());
    assert!(daemon.wait_for_exit().unwrap().success());
}

#[test]
fn devices_are_offered_in_order_and_through_symlinks() {
    let (pty, directory) = (Pty::new(), TempDir::new().unwrap());
    let link = directory.path().join("by-id");
    symlink(&pty.path, &link).unwrap();
    let devices = ["/dev/null", link.to_str().unwrap(), "/dev/zero"];
    let served = Served::start(devices.iter().flat_map(|device| ["--device", device]));
    let mut guest = served.guest();

    let nodes = guest.nodes().unwrap().1;
    let listed: Vec<_> = nodes
        .iter()
        .map(|node| (node.id, text(&node.name).unwrap()))
        .collect();
    let pts = format!("pts{}", Path::new(&pty.path).file_name().unwrap().display());
    assert_eq!(listed, [(0, "null"), (1, &*pts), (2, "zero")]);

    let files = [0, 1, 2].map(|node| guest.open(node, READ_WRITE).unwrap());
    pty.send(b"p");
    let read = files.map(|file| guest.read(file, 1).unwrap());
    assert_eq!(read, [&b""[..], b"p", b"\0"].map(Answer::bytes));
}
