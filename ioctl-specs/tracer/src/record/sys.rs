// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The tracer's raw system calls.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use libbpf_sys::perf_event_attr;
use libc::c_long;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

const HW_BREAKPOINT_X: u32 = 4;

fn check(result: c_long) -> io::Result<c_long> {
    match result {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}

fn perf_event(mut attr: perf_event_attr, pid: c_long, cpu: c_long) -> io::Result<OwnedFd> {
    attr.size = libbpf_sys::PERF_ATTR_SIZE_VER5;
    attr.__bindgen_anon_1.sample_period = 1;
    let (group, flags): (c_long, c_long) = (-1, libbpf_sys::PERF_FLAG_FD_CLOEXEC.into());
    // SAFETY: `attr` is at least as large as it says, and outlives the call.
    let fd = unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &raw mut attr,
            pid,
            cpu,
            group,
            flags,
        )
    };
    let fd = RawFd::try_from(check(fd)?).map_err(|_| io::ErrorKind::InvalidData)?;
    // SAFETY: the descriptor is new, so it has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// A hardware breakpoint that fires when this thread, or a task descended from it, executes the
/// kernel instruction at `address`.
pub fn breakpoint(address: u64) -> io::Result<OwnedFd> {
    let mut attr = perf_event_attr {
        type_: libbpf_sys::PERF_TYPE_BREAKPOINT,
        bp_type: HW_BREAKPOINT_X,
        ..Default::default()
    };
    attr.__bindgen_anon_3.bp_addr = address;
    attr.__bindgen_anon_4.bp_len = size_of::<c_long>() as u64;
    attr.set_inherit(1);
    perf_event(attr, 0, -1)
}

/// Opens a trace event on CPU 0. A BPF program that is attached to it still runs on all CPUs.
pub fn trace_event(id: u64) -> io::Result<OwnedFd> {
    let attr = perf_event_attr {
        type_: libbpf_sys::PERF_TYPE_TRACEPOINT,
        config: id,
        ..Default::default()
    };
    perf_event(attr, -1, 0)
}

/// Makes a detached mount of tracefs. The system then need not have tracefs mounted, and no mount
/// is left behind.
pub fn mount_tracefs() -> io::Result<OwnedFd> {
    let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    let (flags, attributes) = (FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty());
    Ok(fsmount(&context, flags, attributes)?)
}

/// Makes the child that `command` starts insert `value` for itself into the task storage `map`,
/// before it calls `exec`. That entry marks the child as traced.
pub fn mark_on_start(command: &mut Command, map: OwnedFd, value: Vec<u8>) {
    let mark = move || {
        let task = pidfd_open(getpid(), PidfdFlags::empty())?;
        let key = task.as_raw_fd();
        // SAFETY: the key is a descriptor, as the map's are, and the caller has sized the value.
        let result = unsafe {
            libbpf_sys::bpf_map_update_elem(
                map.as_raw_fd(),
                (&raw const key).cast(),
                value.as_ptr().cast(),
                0,
            )
        };
        check(result.into()).map(drop)
    };
    // SAFETY: the closure makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(mark) };
}

/// Lets Ctrl-C end only the traced program, so that this process can still finish the trace.
pub fn ignore_interrupts() {
    for signal in [libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: this installs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}
