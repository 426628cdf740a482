// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Starts and ends child processes that cannot outlive this process.

use std::ffi::OsStr;
use std::process::Stdio;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpid, getppid};
use tokio::process::{Child, Command};
use tokio::time::timeout;

/// The time that QEMU gets to give a USB device back, or the relay to remove its sockets.
const EXIT_GRACE: Duration = Duration::from_secs(3);

/// The kernel sends the child the signal `when_orphaned` if this process dies.
pub fn command(program: impl AsRef<OsStr>, when_orphaned: Signal) -> Command {
    let parent = getpid();
    let mut command = Command::new(program);
    // The child gets its own process group, so that Ctrl-C reaches only us. Otherwise its exit
    // would be mistaken for a crash.
    command.stdin(Stdio::null()).process_group(0);
    let die_with_parent = move || {
        prctl::set_pdeathsig(when_orphaned)?;
        if getppid() == parent {
            Ok(())
        } else {
            Err(Errno::ESRCH.into())
        }
    };
    // SAFETY: the closure makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(die_with_parent) };
    command
}

pub async fn end(child: &mut Child) {
    let Some(pid) = child.id() else {
        return;
    };
    let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGTERM);
    if timeout(EXIT_GRACE, child.wait()).await.is_err() {
        let _ = kill_group(child).await;
    }
}

/// Kills the whole process group, since the child may be a script that has started the real
/// program.
pub async fn kill_group(child: &mut Child) -> std::io::Result<()> {
    if let Some(pid) = child.id() {
        killpg(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL)?;
    }
    child.wait().await.map(drop)
}
