// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Daemons and ptys for the tests.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use devfile_testkit::{Call, Daemon, Guest, PATIENCE, READ_WRITE, cpu_time, wait_for};
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};
use tempfile::TempDir;

/// How long to watch for something that must not happen. A slow machine cannot fail such a check.
pub const A_WHILE: Duration = Duration::from_millis(100);

pub const MODES: [&str; 3] = ["interrupt", "poll", "adaptive"];

pub fn command() -> Command {
    Command::new(env!("CARGO_BIN_EXE_vhost-devfile"))
}

/// Lets a relay offer every class, unless `options` name some.
pub fn any_class(options: &[&str]) -> &'static [&'static str] {
    match options
        .iter()
        .any(|it| it.starts_with("--allow-class") || it.starts_with("--image-class"))
    {
        true => &[],
        false => &["--allow-class=*"],
    }
}

pub fn error(errno: i32) -> i64 {
    (-errno).into()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(())).unwrap();
}

#[track_caller]
pub fn assert_pending(guest: &mut Guest, call: Call) {
    assert_eq!(guest.finish_within(call, A_WHILE).unwrap(), None);
}

/// A daemon, and the directory that holds its socket.
pub struct Served {
    pub daemon: Daemon,
    pub socket: PathBuf,
    _directory: TempDir,
}

impl Served {
    pub fn start(arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        let directory = TempDir::new().unwrap();
        let socket = directory.path().join("socket");
        let mut daemon =
            Daemon::spawn(command().arg("--socket-path").arg(&socket).args(arguments)).unwrap();
        daemon.wait_for_socket(&socket).unwrap();
        Self {
            daemon,
            socket,
            _directory: directory,
        }
    }

    pub fn guest(&self) -> Guest {
        Guest::connect(&self.socket).unwrap()
    }

    /// Waits for a line of the log that contains `text`.
    pub fn expect_log(&self, text: &str) {
        eventually(text, || self.daemon.log().contains(text));
    }

    /// Waits for a stretch in which the daemon does not run at all, longer than any of its ticks.
    pub fn expect_idle(&self) {
        let processes = self.daemon.processes();
        eventually("the daemon to be idle", || {
            let before = cpu_time(&processes).unwrap();
            sleep(Duration::from_millis(700));
            cpu_time(&processes).unwrap() == before
        });
    }
}

/// Serves one node, and returns the handle of a guest that has opened it.
pub fn open_with(node: impl AsRef<Path>, options: &[&str]) -> (Served, Guest, u32) {
    let served = Served::start([&["--device", node.as_ref().to_str().unwrap()], options].concat());
    let mut guest = served.guest();
    let file = guest.open(0, READ_WRITE).unwrap();
    (served, guest, file)
}

pub fn open(node: impl AsRef<Path>) -> (Served, Guest, u32) {
    open_with(node, &[])
}

/// The master of a raw pty whose slave has not been opened.
pub struct Pty {
    master: PtyMaster,
    pub path: String,
}

impl Pty {
    pub fn new() -> Self {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&master).unwrap();
        unlockpt(&master).unwrap();
        let mut settings = tcgetattr(&master).unwrap();
        cfmakeraw(&mut settings);
        tcsetattr(&master, SetArg::TCSANOW, &settings).unwrap();
        Self {
            path: ptsname_r(&master).unwrap(),
            master,
        }
    }

    pub fn send(&self, data: &[u8]) {
        (&self.master).write_all(data).unwrap();
    }

    pub fn receive(&self, len: usize) -> Vec<u8> {
        let mut data = vec![0; len];
        let mut done = 0;
        while done < len {
            assert!(
                self.poll(PATIENCE).contains(PollFlags::POLLIN),
                "got {done} of {len} bytes"
            );
            done += (&self.master).read(&mut data[done..]).unwrap();
        }
        data
    }

    /// Whether the slave has been opened, and closed again by all.
    pub fn is_hung_up(&self) -> bool {
        self.poll(Duration::ZERO).contains(PollFlags::POLLHUP)
    }

    fn poll(&self, timeout: Duration) -> PollFlags {
        let mut fds = [PollFd::new(self.master.as_fd(), PollFlags::POLLIN)];
        poll(&mut fds, PollTimeout::try_from(timeout).unwrap()).unwrap();
        fds[0].revents().unwrap()
    }
}
