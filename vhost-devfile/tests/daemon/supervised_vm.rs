// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `driver-vm run`, with a script that plays a misbehaving QEMU.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use devfile_testkit::Daemon;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::image::FakeSystem;
use crate::support::{command, eventually};

/// Finds the VM's two ports among QEMU's arguments, and runs the test's script.
const PRELUDE: &str = r#"#!/bin/bash
for word; do
    case $word in
    --version) exec echo QEMU emulator version 7.2.0 ;;
    help) exec echo 'name "vhost-user-blk-pci"' ;;
    socket,id=console,fd=*) console=${word##*=} ;;
    socket,id=pulse,fd=*) pulse=${word##*=} ;;
    esac
done
. ./script
"#;

const COMES_UP_AND_HANGS: &str = "echo >&$pulse; exec sleep 1000";

fn system_with(script: &str) -> FakeSystem {
    let system = FakeSystem::new();
    system.build(&[]).unwrap();
    system.append("script", script);
    system.append("prelude", PRELUDE);
    // Have `install` write the executable. If this process did, a child forked by another test
    // could inherit the open file, and running it would fail with `ETXTBSY`.
    let mut install = Command::new("install");
    let install = install.args(["prelude", "qemu"]).current_dir(&system.0);
    assert!(install.status().unwrap().success());
    system
}

fn start(system: &FakeSystem, options: &[&str]) -> Daemon {
    let mut run = command();
    run.args(["driver-vm", "run", "image", "--qemu=./qemu", "--accel=tcg"]);
    run.args(["--socket-path=socket", "--device=/dev/zero"]);
    Daemon::spawn(run.args(options).current_dir(&system.0)).unwrap()
}

fn expect_log(daemon: &Daemon, text: &str) {
    eventually(text, || daemon.log().contains(text));
}

fn children(daemon: &Daemon) -> Vec<Pid> {
    daemon.processes().split_off(1)
}

fn has_ended(pid: &Pid) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    status.map_or(true, |status| status.contains("State:\tZ"))
}

#[track_caller]
fn assert_refused(system: &FakeSystem, options: &[&str], words: &str) {
    let mut daemon = start(system, options);
    assert_eq!(daemon.wait_for_exit().unwrap().code(), Some(1));
    assert!(daemon.log().contains(words), "{}", daemon.log());
    assert!(!system.path("socket").exists());
}

#[test]
fn a_vm_that_keeps_failing_waits_ever_longer() {
    // Only the first VM comes up. It lives until the test has seen that.
    let script = "[ -e seen ] && exit 3; echo >&$pulse; until [ -e seen ]; do sleep 0.05; done";
    let system = system_with(script);
    let daemon = start(&system, &[]);
    expect_log(&daemon, "is up");
    system.append("seen", "");
    expect_log(&daemon, "it has shut down: starting another in 250ms");
    expect_log(&daemon, "(exit status: 3): starting another in 500ms");
    expect_log(&daemon, "(exit status: 3): starting another in 1s");
}

#[test]
fn a_silent_vm_is_killed_and_replaced() {
    let system = system_with(COMES_UP_AND_HANGS);
    let daemon = start(&system, &["--hang-timeout=3"]);
    expect_log(&daemon, "is up");
    let before = children(&daemon);
    expect_log(&daemon, "no sign of life for 3s");
    assert_eq!(before.iter().filter(|pid| has_ended(pid)).count(), 1);
    eventually("another VM", || daemon.log().matches("is up").count() == 2);
}

#[test]
fn nothing_outlives_the_supervisor() {
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGKILL] {
        let system = system_with(COMES_UP_AND_HANGS);
        let mut daemon = start(&system, &[]);
        expect_log(&daemon, "is up");
        let relay_and_qemu = children(&daemon);
        assert_eq!(relay_and_qemu.len(), 2);
        kill(daemon.pid(), signal).unwrap();
        let status = daemon.wait_for_exit().unwrap();
        assert_eq!(status.success(), signal != Signal::SIGKILL);
        eventually("both to end", || relay_and_qemu.iter().all(has_ended));
        assert!(!system.path("socket").exists() && !system.path("socket.link").exists());
    }
}

#[test]
fn a_first_vm_that_fails_is_an_error_with_its_last_words() {
    let script = r"echo 'bad option' >&2; printf 'Kernel panic: \033[2Jno init\n' >&$console";
    let system = system_with(script);
    assert_refused(&system, &[], "vhost-devfile: bad option");
    assert_refused(&system, &[], "after \"Kernel panic: ?[2Jno init\"");
    let silent = system_with("exec sleep 1000");
    assert_refused(&silent, &["--boot-timeout=1"], "did not come up: no sign");
}

#[test]
fn mistakes_are_refused_before_a_vm_starts() {
    let system = system_with("touch started");
    symlink("elsewhere", system.path("linked")).unwrap();
    assert_refused(
        &system,
        &["--allow-class=nonesuch"],
        "no spec has this name",
    );
    assert_refused(&system, &["--memory=1"], "give more");
    assert_refused(&system, &["--engine-arg=bare"], "write --OPTION=VALUE");
    assert_refused(&system, &["--device=/dev/null"; 40], "has room for 28");
    assert_refused(&system, &["--console-log=linked"], "not a regular file");
    fs::remove_file(system.path("qemu")).unwrap();
    assert_refused(&system, &[], "cannot run ./qemu");
    fs::remove_file(system.path("image/kernel")).unwrap();
    assert_refused(&system, &[], "image: not an image");
    assert!(!system.path("started").exists());
}

#[test]
fn a_second_supervisor_on_the_same_socket_starts_no_vm() {
    let system = system_with(&format!("echo >>starts; {COMES_UP_AND_HANGS}"));
    let first = start(&system, &[]);
    expect_log(&first, "is up");
    let mut second = start(&system, &[]);
    assert!(!second.wait_for_exit().unwrap().success());
    assert!(second.log().contains("socket is in use"));
    assert_eq!(fs::read(system.path("starts")).unwrap(), b"\n");
}
