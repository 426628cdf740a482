// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Starts a daemon, and observes it through its log and /proc.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use crate::wait_for;

/// The CPU time that these processes have used, in all their threads.
pub fn cpu_time(processes: &[Pid]) -> Result<Duration> {
    let time = |&pid| Ok(Duration::from(clock_getcpuclockid(pid)?.now()?));
    processes.iter().map(time).sum()
}

/// The bytes of a process's anonymous memory that are resident. A VM's shared RAM is not among them.
pub fn anonymous_memory(process: Pid) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status.lines().find_map(|it| it.strip_prefix("RssAnon:"));
    let kib = line.and_then(|line| line.split_whitespace().next());
    Ok(kib.context("no RssAnon")?.parse::<u64>()? << 10)
}

/// The entries of a directory in /proc that are named by a process or thread id.
fn ids_in(directory: impl AsRef<Path>) -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)))
}

pub(crate) fn threads_of(process: Pid) -> impl Iterator<Item = Pid> {
    ids_in(format!("/proc/{process}/task"))
}

fn parent(pid: Pid) -> Option<Pid> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    Some(Pid::from_raw(parent.trim().parse().ok()?))
}

/// A daemon's process. It is killed when this is dropped, or when the thread that started it ends.
pub struct Daemon {
    child: Child,
    log: NamedTempFile,
}

impl Daemon {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let log = NamedTempFile::new()?;
        // SAFETY: The closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        let child = command.stderr(log.reopen()?).spawn();
        let child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        Ok(Self { child, log })
    }

    pub fn wait_for_socket(&mut self, path: &Path) -> Result<()> {
        let exit = wait_for("the daemon's socket", || match self.child.try_wait() {
            Ok(None) => path.exists().then_some(None),
            exit => Some(exit.transpose()),
        })?;
        match exit {
            Some(status) => bail!("the daemon ended with {}: {}", status?, self.log()),
            None => Ok(()),
        }
    }

    pub fn wait_for_exit(&mut self) -> Result<ExitStatus> {
        Ok(wait_for("the daemon to end", || {
            self.child.try_wait().transpose()
        })??)
    }

    pub fn terminate(&mut self) -> Result<ExitStatus> {
        kill(self.pid(), Signal::SIGTERM)?;
        self.wait_for_exit()
    }

    /// Everything that the daemon has written to stderr.
    pub fn log(&self) -> String {
        // The supervisor's `log` thread copies the workers' lines. Once it sleeps, none is left to
        // copy.
        let is_copying = |thread| {
            let stat = fs::read_to_string(format!("/proc/{thread}/stat")).unwrap_or_default();
            stat.contains(" (log) R ") || stat.contains(" (log) D ")
        };
        let is_copied = || !threads_of(self.pid()).any(is_copying);
        let _ = wait_for("the log", || is_copied().then_some(()));
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap_or_default()).into_owned()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    /// The supervisor, then its workers.
    pub fn processes(&self) -> Vec<Pid> {
        let workers = ids_in("/proc").filter(|&pid| parent(pid) == Some(self.pid()));
        std::iter::once(self.pid()).chain(workers).collect()
    }

    pub fn threads(&self) -> Vec<Pid> {
        self.processes().into_iter().flat_map(threads_of).collect()
    }

    /// Whether one of the daemon's processes has `path` open. An `O_PATH` descriptor does not
    /// count.
    pub fn has_open(&self, path: &Path) -> bool {
        let descriptors = |pid| fs::read_dir(format!("/proc/{pid}/fd"));
        let directories = self.processes().into_iter().flat_map(descriptors);
        directories.flatten().flatten().any(|link| {
            // A link's permissions show its descriptor's access mode.
            fs::read_link(link.path()).is_ok_and(|target| target == path)
                && link.metadata().is_ok_and(|link| link.mode() & 0o600 != 0)
        })
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprint!("The daemon's log:\n{}", self.log());
        }
        // Kill only a process that has not been reaped, since its id may be reused after that.
        if let Ok(None) = self.child.try_wait() {
            for pid in self.processes().into_iter().rev() {
                let _ = kill(pid, Signal::SIGKILL);
            }
            let _ = self.child.wait();
        }
    }
}
