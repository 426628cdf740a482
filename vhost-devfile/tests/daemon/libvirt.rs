// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The libvirt hook, with this process playing both libvirtd and QEMU.

use std::fs;
use std::io::{Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Output;
use std::rc::Rc;

use devfile_testkit::{Guest, READ_WRITE, wait_for};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::status::status;
use crate::support::{Pty, command, eventually};

const UUID: &str = "11111111-2222-3333-4444-555555555555";
const CLONE: &str = "66666666-7777-8888-9999-000000000000";

/// A domain of a `qemu:///session` connection, whose run-time files are in a temporary directory.
struct Domain {
    runtime: Rc<TempDir>,
    xml: String,
}

impl Domain {
    fn new(options: &[&str]) -> Self {
        let mut domain = Self {
            runtime: Rc::new(TempDir::new().unwrap()),
            xml: format!("<domain><name>d</name><uuid>{UUID}</uuid></domain>"),
        };
        domain.attach(options);
        domain
    }

    fn attach(&mut self, options: &[&str]) {
        let output = self.run(&[&["attach", "-", "--connect=qemu:///session"], options].concat());
        assert!(output.status.success(), "{output:?}");
        self.xml = String::from_utf8(output.stdout).unwrap();
    }

    /// Makes a clone, which is in the same groups.
    fn add_clone(&mut self) -> Self {
        let mut clone = Self {
            runtime: self.runtime.clone(),
            xml: self
                .xml
                .replace(&format!("<uuid>{UUID}"), &format!("<uuid>{CLONE}")),
        };
        clone.attach(&[]);
        self.xml = self
            .xml
            .replace(&format!("\"{UUID}\""), &format!("\"{UUID} {CLONE}\""));
        clone
    }

    fn run(&self, args: &[&str]) -> Output {
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(self.xml.as_bytes()).unwrap();
        input.rewind().unwrap();
        let mut command = command();
        command.env("XDG_RUNTIME_DIR", self.runtime.path());
        command.arg("libvirt").args(args).stdin(input);
        command.output().unwrap()
    }

    #[track_caller]
    fn hook(&self, operation: &str) {
        let output = self.run(&["hook", operation]);
        assert!(
            output.status.success() && output.stdout.is_empty(),
            "{output:?}"
        );
    }

    fn start(&self, qemu: u32) {
        let directory = self.runtime.path().join("libvirt/qemu/run");
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("d.pid"), qemu.to_string()).unwrap();
        self.hook("start");
    }

    fn failure_to_start(&self) -> String {
        let output = self.run(&["hook", "start"]);
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    }

    fn file(&self, name: &str) -> PathBuf {
        self.runtime.path().join("virtio-devfile").join(name)
    }

    fn socket(&self) -> PathBuf {
        self.file(&format!("{UUID}.sock"))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        self.run(&["hook", "release"]);
    }
}

#[test]
fn the_daemon_lasts_from_start_to_release() {
    let pty = Pty::new();
    let domain = Domain::new(&["--device", &pty.path]);
    domain.start(std::process::id());
    // Connect twice, as QEMU does when it has lost its connection.
    drop(Guest::connect(&domain.socket()).unwrap());
    let mut guest = Guest::connect(&domain.socket()).unwrap();
    let file = guest.open(0, READ_WRITE).unwrap();
    assert_eq!(guest.write(file, b"hi").unwrap(), 2);
    assert_eq!(pty.receive(2), b"hi");

    domain.hook("release");
    eventually("the pty to be closed", || pty.is_hung_up());
    assert!(!domain.socket().exists());
}

#[test]
fn a_process_that_is_not_the_domains_qemu_is_turned_away() {
    let domain = Domain::new(&["--device", "/dev/null"]);
    domain.start(std::process::id() + 1);
    let mode = fs::metadata(domain.socket()).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);

    let mut connection = UnixStream::connect(domain.socket()).unwrap();
    connection
        .set_read_timeout(Some(devfile_testkit::TIMEOUT))
        .unwrap();
    assert_eq!(connection.read(&mut [0]).unwrap(), 0);
    let log = fs::read_to_string(domain.file("d.log")).unwrap();
    assert!(log.contains("is not the domain's QEMU"), "{log}");
}

#[test]
fn a_bad_entry_keeps_the_domain_from_starting() {
    let domain = Domain::new(&["--device", "/dev/null", "--spec", "no-such-spec"]);
    assert!(domain.failure_to_start().contains("no-such-spec"));
    assert!(!domain.socket().exists());

    let domain = Domain::new(&["--group=g", "--device=/dev/null", "--spec=no-such-spec"]);
    assert!(domain.failure_to_start().contains("no-such-spec"));
    assert!(!domain.file("g.group").exists());
}

#[test]
fn a_groups_daemon_serves_its_domains_until_the_last_has_stopped() {
    let pty = Pty::new();
    let mut first = Domain::new(&["--group=g", "--device", &pty.path]);
    let second = first.add_clone();
    first.start(std::process::id());
    second.start(std::process::id());
    let sockets = [UUID, CLONE].map(|uuid| first.file(&format!("{uuid}.g.sock")));
    let [mut one, mut other] = sockets.each_ref().map(|it| Guest::connect(it).unwrap());
    assert_eq!(status(&sockets[0])["seats"].as_array().unwrap().len(), 2);
    one.open(0, READ_WRITE).unwrap();
    assert!(other.open(0, READ_WRITE).is_err());

    first.hook("release");
    let file = wait_for("the pty to be free", || other.open(0, READ_WRITE).ok()).unwrap();
    assert_eq!(other.write(file, b"hi").unwrap(), 2);
    assert_eq!(pty.receive(2), b"hi");

    let daemon = status(&sockets[1])["pid"].as_i64().unwrap();
    kill(Pid::from_raw(daemon.try_into().unwrap()), Signal::SIGKILL).unwrap();
    eventually("the pty to be closed", || pty.is_hung_up());
    let mut guest = wait_for("another daemon", || Guest::connect(&sockets[1]).ok()).unwrap();
    guest.open(0, READ_WRITE).unwrap();

    second.hook("release");
    eventually("the pty to be closed", || pty.is_hung_up());
    assert!(!first.file("g.group").exists());
}

#[test]
fn a_domain_that_its_running_group_does_not_know_is_told_the_cure() {
    let mut first = Domain::new(&["--group=g", "--device=/dev/null"]);
    first.start(std::process::id());
    let late = first.add_clone();
    assert!(late.failure_to_start().contains("--replug"));
    late.hook("release");
    Guest::connect(&first.file(&format!("{UUID}.g.sock"))).unwrap();
}

#[test]
fn a_domain_gets_no_device_that_only_its_running_group_still_has() {
    let mut first = Domain::new(&["--group=g", "--device=/dev/null", "--device=/dev/zero"]);
    let mut second = first.add_clone();
    first.start(std::process::id());
    let detached = second.run(&["detach", "-", "--group=g", "--device=/dev/zero"]);
    second.xml = String::from_utf8(detached.stdout).unwrap();
    assert!(second.failure_to_start().contains("--replug"));
}

#[test]
fn root_does_not_run_an_emulator_that_another_user_can_replace() {
    let directory = TempDir::new().unwrap();
    fs::set_permissions(&directory, PermissionsExt::from_mode(0o777)).unwrap();
    let mut write = std::process::Command::new("sh");
    write.args([
        "-c",
        "printf '#!/bin/sh\\nid -u >$0.user' >qemu; chmod 755 qemu",
    ]);
    assert!(write.current_dir(&directory).status().unwrap().success());
    let emulator = format!("--emulator={}/qemu", directory.path().display());
    Domain::new(&["--device=/dev/null", &emulator]);
    let user = fs::read_to_string(directory.path().join("qemu.user")).unwrap();
    assert_ne!(user, "0\n");
}

#[test]
fn a_restored_domain_whose_devices_were_detached_gets_none() {
    let mut domain = Domain::new(&["--device", "/dev/null"]);
    domain.xml = domain
        .xml
        .replace("<devfile:device path=\"/dev/null\"/>", "");
    domain.start(std::process::id());
    let mut guest = Guest::connect(&domain.socket()).unwrap();
    assert!(guest.nodes().unwrap().1.is_empty());
}

#[test]
fn the_first_releases_generic_device_is_refused_with_the_cure() {
    let mut domain = Domain::new(&["--device", "/dev/null"]);
    domain.xml = include_str!("released/unpatched-qemu.xml")
        .replace("/run/", &format!("{}/", domain.runtime.path().display()));
    assert!(domain.failure_to_start().contains("libvirt attach guest"));
}

#[test]
fn a_clone_leaves_the_daemon_of_its_original_alone() {
    let original = Domain::new(&["--device", "/dev/null"]);
    original.start(std::process::id());
    let clone = Domain {
        runtime: Rc::new(TempDir::new().unwrap()),
        xml: original.xml.replace("<uuid>1", "<uuid>2"),
    };
    assert!(clone.failure_to_start().contains("libvirt attach d"));
    clone.hook("release");
    Guest::connect(&original.socket()).unwrap();
}

#[test]
fn list_shows_what_was_attached() {
    let domain = Domain::new(&["--device=usb:0403:6001", "--daemon-arg", "--notify=poll"]);
    let list = domain.run(&["list", "-"]).stdout;
    assert_eq!(list, b"d\tusb:0403:6001\nd\t--daemon-arg=--notify=poll\n");
}

/// Runs the hook's script with a daemon that cannot be run, and returns whether the domain starts.
fn starts_despite_a_broken_daemon(xml: &str) -> bool {
    let script = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../ci/packaging/debian/local/libvirt-hook.sh"
    );
    let script = fs::read_to_string(script).unwrap();
    let script = script.replace("$(command -v vhost-devfile)", "/dev/null");
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(xml.as_bytes()).unwrap();
    input.rewind().unwrap();
    let mut shell = std::process::Command::new("sh");
    shell
        .args(["-c", &script, "hook", "d", "start"])
        .stdin(input);
    shell.output().unwrap().status.success()
}

#[test]
fn a_fault_of_ours_stops_only_domains_with_our_device() {
    assert!(starts_despite_a_broken_daemon(
        "<domain><name>virtio-devfile</name></domain>"
    ));
    let ours = Domain::new(&["--device", "/dev/null"]);
    assert!(!starts_despite_a_broken_daemon(&ours.xml));
}
