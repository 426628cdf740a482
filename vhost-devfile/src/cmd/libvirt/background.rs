// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Starts and stops processes that outlive the hook or the command that has started them.
//!
//! Each has a *pid file*, which holds the id of its process group. The file is the process's
//! standard output, so each supervisor inherits the lock on it, but no worker does.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, geteuid, setsid};

/// How long a daemon gets to exit before it is killed. libvirt is blocked meanwhile.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Executes what follows in a unit of its own. At a shutdown, that ends after the domains are saved.
const IN_SCOPE: [&str; 5] = [
    "systemd-run",
    "--scope",
    "--quiet",
    "--collect",
    "--property=Before=libvirt-guests.service",
];

pub const POLL_PERIOD: Duration = Duration::from_millis(10);

pub fn open_private(path: &Path) -> Result<File> {
    let file = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

/// Removes a file that may be absent.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Whether to leave this process's control group. systemd ends that of a login along with the
/// login, but spares the processes that libvirt has started.
fn needs_scope() -> bool {
    let cgroup = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let is_hook = ["/libvirtd.service", "/virtqemud.service"]
        .iter()
        .any(|it| cgroup.contains(it));
    let mut trial = Command::new(IN_SCOPE[0]);
    trial.args(&IN_SCOPE[1..]).arg("true").stderr(Stdio::null());
    geteuid().is_root() && !is_hook && trial.status().is_ok_and(|it| it.success())
}

/// A command that runs this program, for [`start`].
pub fn command() -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    if needs_scope() {
        command = Command::new(IN_SCOPE[0]);
        command.args(&IN_SCOPE[1..]).arg(env::current_exe()?);
    }
    // The process may become another user's.
    command
        .env_clear()
        .envs(env::var_os("PATH").map(|it| ("PATH", it)));
    Ok(command)
}

pub fn start(mut command: Command, pid_file: &Path, log: &Path) -> Result<Child> {
    let mut writer = open_private(pid_file)?;
    let lock = File::open(pid_file)?;
    lock.try_lock()?;
    // A session of its own frees the process from the terminal in which `attach` ran.
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(|| setsid().map(drop).map_err(io::Error::from)) };
    let child = command
        .current_dir("/")
        .stdout(lock)
        .stderr(open_private(log)?)
        .spawn()?;
    writeln!(writer, "{}", child.id())?;
    Ok(child)
}

pub fn is_running(pid_file: &Path) -> bool {
    File::open(pid_file).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

pub fn stop(pid_file: &Path) -> Result<()> {
    if is_running(pid_file) {
        let group = fs::read_to_string(pid_file)?.trim().parse().unwrap_or(0);
        ensure!(group > 1, "{} holds no process id", pid_file.display());
        // This fails if the group has just ended.
        let _ = killpg(Pid::from_raw(group), Signal::SIGTERM);
        let start = Instant::now();
        while is_running(pid_file) && start.elapsed() < STOP_TIMEOUT {
            thread::sleep(POLL_PERIOD);
        }
        if is_running(pid_file) {
            let _ = killpg(Pid::from_raw(group), Signal::SIGKILL);
        }
    }
    remove(pid_file)
}
