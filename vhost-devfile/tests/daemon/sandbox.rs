// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks that real workers run in their sandbox. The sandbox's unit tests check what it forbids.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use devfile_testkit::{Answer, Daemon, Guest, READ_WRITE};
use nix::unistd::geteuid;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tempfile::TempDir;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::support::{Pty, Served, command, eventually};

/// The worker's directory in /proc. The connected guest shows that the worker has finished
/// starting.
fn worker_of(daemon: &Daemon, _: &Guest) -> PathBuf {
    format!("/proc/{}", daemon.processes()[1]).into()
}

#[track_caller]
fn assert_all_threads_confined(worker: &Path) {
    let threads = fs::read_dir(worker.join("task")).unwrap().flatten();
    let statuses = threads.flat_map(|thread| fs::read_to_string(thread.path().join("status")));
    let statuses: Vec<_> = statuses.collect();
    assert!(statuses.len() > 1);
    for status in statuses {
        let sets = ["Inh", "Prm", "Eff", "Amb"].map(|set| format!("Cap{set}:\t{:016x}", 0));
        let others = ["NoNewPrivs:\t1".into(), "Seccomp:\t2".into()];
        for line in sets.into_iter().chain(others) {
            assert!(status.lines().any(|has| has == line), "{line}: {status}");
        }
    }
}

#[test]
fn engine_is_confined() {
    let served = Served::start(["--device", "/dev/zero"]);
    assert_all_threads_confined(&worker_of(&served.daemon, &served.guest()));
}

#[test]
fn worker_cannot_raise_its_limit_on_pinned_memory() {
    let served = Served::start(["--device", "/dev/zero"]);
    let guest = served.guest();
    let limits = worker_of(&served.daemon, &guest).join("limits");
    let limits = std::fs::read_to_string(limits).unwrap();
    let line = limits
        .lines()
        .find_map(|it| it.strip_prefix("Max locked memory"));
    let bytes = Vec::from_iter(line.unwrap().split_whitespace().flat_map(str::parse::<u64>));
    assert!(
        matches!(bytes[..], [soft, hard] if soft == hard && hard <= 1 << 30),
        "{line:?}"
    );
}

#[test]
fn relay_is_confined() {
    let directory = TempDir::new().unwrap();
    let served = Served::start([Path::new("--link-socket"), &directory.path().join("link")]);
    assert_all_threads_confined(&worker_of(&served.daemon, &served.guest()));
}

/// Whether the process with this directory in /proc has a descriptor for `file`.
fn has_file(process: impl AsRef<Path>, file: &Path) -> bool {
    let mut fds = fs::read_dir(process.as_ref().join("fd")).unwrap().flatten();
    fds.any(|fd| fs::read_link(fd.path()).is_ok_and(|target| target == file))
}

#[test]
fn worker_does_not_get_what_the_daemon_inherited() {
    let directory = TempDir::new().unwrap();
    let secret = directory.path().join("secret");
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"exec "$@" >"$0" 7>"$0""#]).arg(&secret);
    shell.arg(command().get_program());
    let served = Served::start_as(shell, &["--device", "/dev/zero"]);
    let guest = served.guest();
    assert!(has_file(format!("/proc/{}", served.daemon.pid()), &secret));
    assert!(!has_file(worker_of(&served.daemon, &guest), &secret));
}

#[test]
fn worker_does_not_get_what_the_daemon_was_sent() {
    let served = Served::start(["--device", "/dev/zero"]);
    let first_guest = served.guest();
    let secret = tempfile::NamedTempFile::new().unwrap();
    // The supervisor keeps the descriptor while it waits for the rest of this message.
    let mut client = UnixStream::connect(served.socket.with_extension("status")).unwrap();
    client.read_to_end(&mut Vec::new()).unwrap();
    let length = 4096usize.to_ne_bytes();
    client
        .send_with_fd(&length[..], secret.as_raw_fd())
        .unwrap();
    let supervisor_has_it = || {
        // Each byte restarts the supervisor's timeout.
        (&client).write_all(b" ").unwrap();
        has_file(format!("/proc/{}", served.daemon.pid()), secret.path())
    };
    eventually("the supervisor to get the descriptor", supervisor_has_it);

    drop(first_guest);
    let guest = served.guest();
    assert!(supervisor_has_it());
    assert!(!has_file(worker_of(&served.daemon, &guest), secret.path()));
}

#[test]
fn daemon_needs_no_root() {
    const NOBODY: u32 = 65534;
    let (pty, directory) = (Pty::new(), TempDir::new().unwrap());
    // Copy the program, because other users may have no access to the checkout.
    let program = directory.path().join("vhost-devfile");
    let copied = Command::new("cp")
        .args([command().get_program(), program.as_os_str()])
        .status();
    assert!(copied.unwrap().success());
    let mut command = Command::new(&program);
    if geteuid().is_root() {
        fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
        for path in [Path::new(&pty.path), directory.path()] {
            chown(path, Some(NOBODY), None).unwrap();
        }
        command.uid(NOBODY).gid(NOBODY);
    }
    let served = Served::start_in(directory, command, ["--device", &pty.path]);
    let mut guest = served.guest();
    let file = guest.open(0, READ_WRITE).unwrap();
    pty.send(b"x");
    assert_eq!(guest.read(file, 1).unwrap(), Answer::bytes(b"x"));
    assert_all_threads_confined(&worker_of(&served.daemon, &guest));
}

/// The daemon's command, under a seccomp filter that makes the kernel seem to lack this system
/// call.
fn command_without(call: libc::c_long) -> Command {
    let missing = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    let rules = [(call, Vec::new())].into();
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        missing,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    let apply = move || seccompiler::apply_filter(&program).map_err(std::io::Error::other);
    let mut command = command();
    // SAFETY: unless it fails, the closure only makes two system calls.
    unsafe { command.pre_exec(apply) };
    command
}

#[test]
fn missing_mechanism_is_named_and_needs_a_flag() {
    for (call, name) in [
        (libc::SYS_seccomp, "lacks seccomp"),
        (libc::SYS_landlock_create_ruleset, "lacks Landlock"),
    ] {
        let directory = TempDir::new().unwrap();
        let mut command = command_without(call);
        command.args(["--device", "/dev/zero", "--socket-path"]);
        let mut daemon = Daemon::spawn(command.arg(directory.path().join("socket"))).unwrap();
        assert!(!daemon.wait_for_exit().unwrap().success());
        assert!(daemon.log().contains(name) && daemon.log().contains("--allow-weak-sandbox"));

        let options = ["--allow-weak-sandbox", "--device", "/dev/zero"];
        let served = Served::start_in(directory, command_without(call), options);
        served.guest().open(0, READ_WRITE).unwrap();
        served.expect_log(name);
    }
}
