// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Who can connect to the daemon.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use devfile_testkit::{Daemon, Guest};
use nix::sys::stat::{Mode, umask};
use nix::unistd::getegid;
use tempfile::TempDir;

use crate::support::{Served, command};

/// The permissions of a socket, and of the directory that the daemon creates for it, with umask 0.
fn modes(options: &[&str]) -> [u32; 2] {
    let base = TempDir::new().unwrap();
    let socket = base.path().join("new/socket");
    let mut command = command();
    command.arg("--socket-path").arg(&socket);
    // SAFETY: the closure makes one system call.
    unsafe {
        command.pre_exec(|| {
            umask(Mode::empty());
            Ok(())
        })
    };
    let mut daemon = Daemon::spawn(command.arg("--device=/dev/null").args(options)).unwrap();
    daemon.wait_for_socket(&socket).unwrap();
    Guest::connect(&socket).unwrap();
    let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o777;
    [mode(&socket), mode(socket.parent().unwrap())]
}

#[test]
fn a_socket_is_for_its_user_and_the_group_that_is_named() {
    assert_eq!(modes(&[]), [0o600, 0o700]);
    let group = getegid().to_string();
    assert_eq!(modes(&["--socket-group", &group]), [0o660, 0o750]);
}

#[test]
fn an_unknown_group_is_named() {
    let arguments = "--socket-path=s --device=/dev/null --socket-group=no-such-group";
    let output = command().args(arguments.split(' ')).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(complaint.contains("no such group"), "{complaint}");
}

#[test]
fn a_worker_has_only_a_pipe_to_the_log() {
    let served = Served::start(["--device=/dev/null"]);
    let _guest = served.guest();
    let worker = served.daemon.processes()[1];
    let log = fs::read_link(format!("/proc/{worker}/fd/2")).unwrap();
    assert!(log.to_string_lossy().starts_with("pipe:"), "{log:?}");
}
