// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Counts the system calls and allocations of an unmodified process, through ptrace.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::sync_channel;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::daemon::threads_of;

const PTRACE_EVENTMSG_SYSCALL_ENTRY: i64 = 1;

#[derive(Default)]
pub struct ProcessCounts {
    pub system_calls: AtomicU64,
    pub allocations: AtomicU64,
}

fn start_of_libc(process: Pid) -> Result<u64> {
    let maps = fs::read_to_string(format!("/proc/{process}/maps"))?;
    let line = maps.lines().find(|line| line.contains("/libc.so"));
    let start = line.and_then(|line| line.split('-').next());
    Ok(u64::from_str_radix(start.context("no C library")?, 16)?)
}

/// The addresses in `process` of the four functions through which Rust allocates. `process` must
/// use the same C library as this one.
fn allocators(process: Pid) -> Result<[u64; 4]> {
    let shift = start_of_libc(process)?.wrapping_sub(start_of_libc(Pid::this())?);
    let ours = [
        libc::malloc as *const (),
        libc::calloc as *const (),
        libc::realloc as *const (),
        libc::posix_memalign as *const (),
    ];
    Ok(ours.map(|function| (function as u64).wrapping_add(shift)))
}

#[cfg(not(target_arch = "x86_64"))]
fn set_breakpoints(_: Pid, _: [u64; 4]) -> nix::Result<()> {
    Err(Errno::ENOSYS)
}

#[cfg(target_arch = "x86_64")]
fn set_breakpoints(thread: Pid, addresses: [u64; 4]) -> nix::Result<()> {
    /// The value of debug register DR7 that enables all four hardware breakpoints, on execution.
    const ENABLE_BREAKPOINTS: i64 = 0x55;

    let set = |register: usize, value| {
        let offset = std::mem::offset_of!(libc::user, u_debugreg) + 8 * register;
        ptrace::write_user(thread, offset as *mut std::ffi::c_void, value)
    };
    for (register, address) in addresses.into_iter().enumerate() {
        set(register, address.cast_signed())?;
    }
    set(7, ENABLE_BREAKPOINTS)
}

struct Ptracer {
    counts: Arc<ProcessCounts>,
    breakpoints: [u64; 4],
    /// The threads whose breakpoints are set. A new thread does not inherit them.
    armed: BTreeSet<Pid>,
}

impl Ptracer {
    /// Waits for a thread to stop, counts the event, and resumes the thread.
    fn step(&mut self) -> nix::Result<()> {
        let status = waitpid(None, Some(WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD))?;
        match self.resume(status) {
            // The thread has ended.
            Err(Errno::ESRCH) => Ok(()),
            other => other,
        }
    }

    fn resume(&mut self, status: WaitStatus) -> nix::Result<()> {
        let (thread, signal) = match status {
            WaitStatus::PtraceSyscall(thread) => {
                let entry = ptrace::getevent(thread)? == PTRACE_EVENTMSG_SYSCALL_ENTRY;
                let count = &self.counts.system_calls;
                count.fetch_add(entry.into(), Ordering::SeqCst);
                (thread, None)
            }
            WaitStatus::Stopped(thread, Signal::SIGTRAP) => {
                self.counts.allocations.fetch_add(1, Ordering::SeqCst);
                (thread, None)
            }
            WaitStatus::Stopped(thread, signal) => (thread, Some(signal)),
            WaitStatus::PtraceEvent(thread, ..) => (thread, None),
            _ => return Ok(()),
        };
        if self.armed.insert(thread) {
            set_breakpoints(thread, self.breakpoints)?;
        }
        ptrace::syscall(thread, signal)
    }

    fn attach(&mut self, process: Pid) -> nix::Result<()> {
        let options = Options::PTRACE_O_TRACESYSGOOD
            | Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_EXITKILL;
        for thread in threads_of(process) {
            ptrace::seize(thread, options)?;
            ptrace::interrupt(thread)?;
            while !self.armed.contains(&thread) {
                self.step()?;
            }
        }
        Ok(())
    }
}

/// Counts from now until `process` ends. The process must be idle when this is called, and runs
/// slowly from then on.
pub fn attach_to(process: Pid) -> Result<Arc<ProcessCounts>> {
    let counts = Arc::new(ProcessCounts::default());
    let mut ptracer = Ptracer {
        counts: counts.clone(),
        breakpoints: allocators(process)?,
        armed: BTreeSet::new(),
    };
    let (report, attached) = sync_channel(1);
    std::thread::spawn(move || {
        let outcome = ptracer.attach(process);
        let _ = report.send(outcome);
        while outcome.is_ok() && ptracer.step().is_ok() {}
    });
    attached.recv()?.context("cannot trace the worker")?;
    Ok(counts)
}
