// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The seccomp filter, which lists the system calls that a worker may make. Any other call ends the
//! worker.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_long, c_void};
use std::io::{Cursor, Write};

use libc::*;
use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use seccompiler::SeccompCmpArgLen::{Dword, Qword};
use seccompiler::SeccompCmpOp::{Eq, Ge, Lt, MaskedEq};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::sys::fd_paths;
use crate::sys::fd_paths::{CEILING, INDEX_BITS};
use crate::sys::file::F_SETSIG;

#[rustfmt::skip]
const WITH_ANY_ARGUMENTS: &[c_long] = &[
    // Operations on a node, or on another descriptor that the worker already has.
    SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_write, SYS_writev, SYS_pwrite64, SYS_pwritev,
    SYS_ioctl, SYS_lseek, SYS_fsync, SYS_fdatasync, SYS_ppoll, SYS_close, SYS_dup, SYS_dup3, SYS_flock,
    // To check whether a node's device is still present.
    SYS_fstat, SYS_newfstatat, SYS_statx,
    // For sockets that the worker has inherited or been sent.
    SYS_accept4, SYS_recvmsg, SYS_recvfrom, SYS_sendmsg, SYS_sendto,
    // For the arena, and for the dummy file that a driver gets in place of a foreign descriptor.
    SYS_memfd_create, SYS_ftruncate, SYS_fallocate, SYS_pipe2,
    // Waiting.
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2, SYS_signalfd4,
    SYS_futex, SYS_sched_yield, SYS_nanosleep, SYS_clock_nanosleep, SYS_restart_syscall,
    SYS_timer_create, SYS_timer_settime, SYS_timer_delete,
    SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday,
    // The C library's and Rust's run time.
    SYS_brk, SYS_getrandom, SYS_getpid, SYS_gettid, SYS_rseq, SYS_set_robust_list,
    SYS_sched_getaffinity, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack,
    SYS_exit, SYS_exit_group,
    // Libraries try these calls and cope if they fail, so a second filter makes them return an
    // errno instead of ending the worker.
    SYS_clone3, SYS_shutdown,
    // Older forms of calls above, which arm64 lacks.
    #[cfg(target_arch = "x86_64")] SYS_poll,
    #[cfg(target_arch = "x86_64")] SYS_epoll_wait,
];

/// Missing from the `libc` crate.
const FIOSETOWN: u64 = 0x8901;
const SIOCSPGRP: u64 = 0x8902;

/// These ioctls act on other processes or on the whole machine, so they fail even if a spec allows
/// them.
const FORBIDDEN_IOCTLS: &[u64] = &[
    TIOCSTI, TIOCLINUX, TIOCCONS, TIOCSCTTY, TIOCSETD, FIOSETOWN, SIOCSPGRP, TUNSETIFF,
];

const OPEN_FLAGS: c_int =
    O_ACCMODE | O_APPEND | O_EXCL | O_SYNC | O_DIRECT | O_NONBLOCK | O_CLOEXEC;

const THREAD_FLAGS: c_int = CLONE_VM
    | CLONE_FS
    | CLONE_FILES
    | CLONE_SIGHAND
    | CLONE_THREAD
    | CLONE_SYSVSEM
    | CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_CLEARTID;

/// A condition on one argument of a system call: its index, its width, a comparison and a value.
type Condition = (u8, SeccompCmpArgLen, SeccompCmpOp, u64);

/// A system call, and conditions that must all hold. A call that has several cases matches if any
/// of them does.
type Case = (c_long, Vec<Condition>);

fn bits(value: c_int) -> u64 {
    value.cast_unsigned().into()
}

fn is(index: u8, value: c_int) -> Condition {
    (index, Dword, Eq, bits(value))
}

/// Libraries try to open files and cope if they cannot, so that fails instead of ending the worker.
fn opens_outside_the_table(fd_paths: u64) -> [Case; 2] {
    let end = fd_paths + fd_paths::SIZE as u64;
    [(1, Qword, Lt, fd_paths), (1, Qword, Ge, end)].map(|path| (SYS_openat, vec![path]))
}

fn allowed(fd_paths: u64) -> Vec<Case> {
    let own_pid = nix::unistd::getpid().as_raw();
    let path_from_the_table = (1, Qword, MaskedEq(!INDEX_BITS), fd_paths);
    let plain_open = (2, Dword, MaskedEq(bits(!OPEN_FLAGS)), bits(O_NOCTTY));
    // arm64 ignores an address's top byte, so an address with a tag there could be the table's.
    let above_the_table =
        |other: &[Condition]| [&[(0, Qword, Ge, CEILING), (0, Qword, Lt, 1 << 56)], other].concat();
    let not_fixed = (3, Dword, MaskedEq(bits(MAP_FIXED)), 0);
    let not_executable = || (2, Dword, MaskedEq(bits(PROT_EXEC)), 0);
    let mut cases = vec![
        (SYS_openat, vec![path_from_the_table, plain_open]),
        (SYS_mmap, vec![not_fixed, not_executable()]),
        (SYS_mmap, above_the_table(&[not_executable()])),
        (SYS_mprotect, above_the_table(&[not_executable()])),
        (SYS_mremap, above_the_table(&[is(3, MREMAP_MAYMOVE)])),
        (SYS_munmap, above_the_table(&[])),
        (SYS_madvise, above_the_table(&[])),
        (SYS_clone, vec![(0, Qword, Eq, bits(THREAD_FLAGS))]),
        (SYS_prctl, vec![is(0, PR_SET_NAME)]),
        (SYS_getsockopt, vec![is(1, SOL_SOCKET), is(2, SO_DOMAIN)]),
        (SYS_getsockopt, vec![is(1, SOL_SOCKET), is(2, SO_TYPE)]),
        // The worker may read its own resource limits, but not set any.
        (SYS_prlimit64, vec![is(0, 0), (2, Qword, Eq, 0)]),
        (SYS_tgkill, vec![is(0, own_pid)]),
        (SYS_fcntl, vec![is(1, F_SETOWN), is(2, own_pid)]),
    ];
    let commands = [F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC];
    let commands = commands
        .into_iter()
        .chain([F_SETSIG, F_ADD_SEALS, F_OFD_GETLK, F_OFD_SETLK]);
    cases.extend(commands.map(|command| (SYS_fcntl, vec![is(1, command)])));
    cases.extend(WITH_ANY_ARGUMENTS.iter().map(|&call| (call, Vec::new())));
    // `denied` fails these.
    cases.extend(opens_outside_the_table(fd_paths));
    cases
}

fn denied(fd_paths: u64) -> Vec<Case> {
    let ioctl = |&number| (SYS_ioctl, vec![(1, Dword, Eq, number)]);
    let ioctls = FORBIDDEN_IOCTLS.iter().map(ioctl);
    // Shutting a listening socket down would end it for the supervisor and all later workers too.
    let shutdown = [(SYS_shutdown, Vec::new())];
    let opens = opens_outside_the_table(fd_paths);
    ioctls.chain(shutdown).chain(opens).collect()
}

fn apply(cases: Vec<Case>, action: SeccompAction, otherwise: SeccompAction) -> anyhow::Result<()> {
    let mut rules: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (call, tests) in cases {
        let conditions = tests
            .into_iter()
            .map(|(index, width, test, value)| SeccompCondition::new(index, width, test, value))
            .collect::<Result<Vec<_>, _>>()?;
        let of_call = rules.entry(call).or_default();
        if !conditions.is_empty() {
            of_call.push(SeccompRule::new(conditions)?);
        }
    }
    let filter = SeccompFilter::new(rules, otherwise, action, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

/// The start of a `siginfo_t` for `SIGSYS`.
#[repr(C)]
struct SigsysInfo {
    _header: [c_int; 3],
    _address: *mut c_void,
    call: c_int,
}

extern "C" fn on_forbidden_call(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a whole `siginfo_t`.
    let call = unsafe { (*info.cast::<SigsysInfo>()).call };
    let mut line = Cursor::new([0; 128]);
    let _ = writeln!(
        line,
        "vhost-devfile: a worker made the forbidden system call {call}: report this bug"
    );
    let len = usize::try_from(line.position()).unwrap_or(0);
    // SAFETY: the buffer has this many bytes, and both calls are async-signal-safe.
    unsafe {
        write(STDERR_FILENO, line.get_ref().as_ptr().cast(), len);
        _exit(128 + SIGSYS)
    }
}

pub(crate) fn is_available() -> bool {
    // SAFETY: a null program installs nothing.
    let result = unsafe { syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, 0usize) };
    Errno::result(result) == Err(Errno::EFAULT)
}

pub(crate) fn restrict() -> anyhow::Result<()> {
    use SeccompAction::{Allow, Errno as Fail, Trap};

    let handler = SigHandler::SigAction(on_forbidden_call);
    let action = SigAction::new(handler, SaFlags::SA_SIGINFO, SigSet::empty());
    // SAFETY: the handler uses only its stack, and does not return.
    unsafe { sigaction(Signal::SIGSYS, &action) }?;
    // Of several filters, the strictest verdict applies. `clone3` takes its flags in memory, which
    // seccomp cannot read, so it gets `ENOSYS` and the C library falls back to `clone`.
    let clone3 = vec![(SYS_clone3, Vec::new())];
    apply(clone3, Fail(ENOSYS.cast_unsigned()), Allow)?;
    let fd_paths = fd_paths::start()?;
    apply(denied(fd_paths), Fail(EPERM.cast_unsigned()), Allow)?;
    apply(allowed(fd_paths), Allow, Trap)
}
