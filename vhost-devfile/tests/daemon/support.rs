// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Helpers that start daemons and make ptys for the tests.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use devfile_testkit::{Answer, Call, Daemon, Guest, READ_WRITE, TIMEOUT, cpu_time, wait_for};
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};
use tempfile::TempDir;

/// How long to watch for something that must not happen. A slow machine cannot make such a check
/// fail.
pub const QUIET_PERIOD: Duration = Duration::from_millis(100);

pub const MODES: [&str; 3] = ["interrupt", "poll", "adaptive"];

pub fn command() -> Command {
    Command::new(env!("CARGO_BIN_EXE_vhost-devfile"))
}

pub fn error(errno: i32) -> i64 {
    (-errno).into()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(())).unwrap();
}

#[track_caller]
pub fn assert_pending(guest: &mut Guest, call: Call) {
    assert_eq!(guest.finish_within(call, QUIET_PERIOD).unwrap(), None);
}

/// Waits for `call`, and checks its answer.
#[track_caller]
pub fn assert_answer(guest: &mut Guest, call: Call, expected: Answer) {
    assert_eq!(guest.finish(call).unwrap(), expected);
}

/// Checks that the daemon has answered a call with `errno`.
#[track_caller]
pub fn assert_errno(result: anyhow::Result<i64>, errno: i32) {
    assert_eq!(result.unwrap(), error(errno));
}

/// A spec in a temporary directory.
pub struct SpecFile(TempDir);

impl SpecFile {
    pub fn new(text: &str) -> Self {
        Self(TempDir::new().unwrap()).with_file("spec", text)
    }

    /// Adds a file that the spec can include.
    pub fn with_file(self, name: &str, text: &str) -> Self {
        std::fs::write(self.0.path().join(name), text).unwrap();
        self
    }

    /// The option that gives this spec to `node`.
    pub fn option_for(&self, node: &str) -> String {
        format!("--spec={node}={}", self.0.path().join("spec").display())
    }
}

/// A daemon, and the directory that holds its socket.
pub struct Served {
    pub daemon: Daemon,
    pub socket: PathBuf,
    _directory: TempDir,
}

impl Served {
    pub fn start(arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        Self::start_in(TempDir::new().unwrap(), command(), arguments)
    }

    /// Like [`Self::start`], but with a command that the test has prepared.
    pub fn start_as(command: Command, arguments: &[&str]) -> Self {
        Self::start_in(TempDir::new().unwrap(), command, arguments)
    }

    /// Like [`Self::start_as`], but with the socket in `directory`.
    pub fn start_in(
        directory: TempDir,
        mut command: Command,
        arguments: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> Self {
        let socket = directory.path().join("socket");
        command.arg("--socket-path").arg(&socket).args(arguments);
        let mut daemon = Daemon::spawn(&mut command).unwrap();
        daemon.wait_for_socket(&socket).unwrap();
        Self {
            daemon,
            socket,
            _directory: directory,
        }
    }

    /// Starts a relay, and returns it with the path of its link socket.
    pub fn relay(options: &[&str]) -> (Self, PathBuf) {
        let directory = TempDir::new().unwrap();
        let link = directory.path().join("link");
        let own = ["--link-socket", link.to_str().unwrap()];
        let mut served = Self::start_in(directory, command(), [&own, options].concat());
        served.daemon.wait_for_socket(&link).unwrap();
        (served, link)
    }

    /// Starts a relay for a mock driver VM. It allows every class, unless `options` name some.
    pub fn relay_for_mock(options: &[&str]) -> (Self, PathBuf) {
        let names_class = |it: &&str| it.starts_with("--allow-class");
        // The mock answers pings only while it waits for something else, so a missed ping must
        // not end the epoch.
        let mut all = vec!["--heartbeat-timeout", "600"];
        all.extend(options);
        if !options.iter().any(names_class) {
            all.push("--allow-class=*");
        }
        Self::relay(&all)
    }

    pub fn guest(&self) -> Guest {
        Guest::connect(&self.socket).unwrap()
    }

    /// Waits for a line of the log that contains `text`.
    pub fn expect_log(&self, text: &str) {
        eventually(text, || self.daemon.log().contains(text));
    }

    /// Waits until the daemon uses no CPU at all for a period longer than any of its timers'.
    pub fn expect_idle(&self) {
        let processes = self.daemon.processes();
        eventually("the daemon to be idle", || {
            let before = cpu_time(&processes).unwrap();
            sleep(Duration::from_millis(700));
            cpu_time(&processes).unwrap() == before
        });
    }
}

/// Serves one node, and returns the daemon, a guest, and that guest's handle for the open node.
pub fn open_with(node: impl AsRef<Path>, options: &[&str]) -> (Served, Guest, u32) {
    let served = Served::start([&["--device", node.as_ref().to_str().unwrap()], options].concat());
    let mut guest = served.guest();
    let file = guest.open(0, READ_WRITE).unwrap();
    (served, guest, file)
}

pub fn open(node: impl AsRef<Path>) -> (Served, Guest, u32) {
    open_with(node, &[])
}

pub fn open_with_spec(node: &str, spec: &SpecFile) -> (Served, Guest, u32) {
    open_with(node, &[&spec.option_for(node)])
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

    pub fn open_slave(&self) -> File {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_NOCTTY);
        options.open(&self.path).unwrap()
    }

    /// The 8 bytes that `TIOCSWINSZ` last gave to the driver.
    pub fn window_size(&self) -> u64 {
        let mut size = 0u64;
        // SAFETY: TIOCGWINSZ writes 8 bytes.
        let result =
            unsafe { libc::ioctl(self.master.as_raw_fd(), libc::TIOCGWINSZ, &raw mut size) };
        assert_eq!(result, 0);
        size
    }

    pub fn send(&self, data: &[u8]) {
        (&self.master).write_all(data).unwrap();
    }

    pub fn receive(&self, len: usize) -> Vec<u8> {
        let mut data = vec![0; len];
        let mut done = 0;
        while done < len {
            assert!(
                self.poll(TIMEOUT).contains(PollFlags::POLLIN),
                "got {done} of {len} bytes"
            );
            done += (&self.master).read(&mut data[done..]).unwrap();
        }
        data
    }

    /// Whether the slave has been opened, and all of its files have been closed again.
    pub fn is_hung_up(&self) -> bool {
        self.poll(Duration::ZERO).contains(PollFlags::POLLHUP)
    }

    fn poll(&self, timeout: Duration) -> PollFlags {
        let mut fds = [PollFd::new(self.master.as_fd(), PollFlags::POLLIN)];
        poll(&mut fds, PollTimeout::try_from(timeout).unwrap()).unwrap();
        fds[0].revents().unwrap()
    }
}
