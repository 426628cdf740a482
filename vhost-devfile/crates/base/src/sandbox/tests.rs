// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Each test confines a child process, and has it try what a compromised worker would.

use std::ffi::{CStr, c_long};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use libc::*;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use super::{Mechanism, Sandbox, drop_privileges};
use crate::sys;
use crate::sys::fd_paths;

#[derive(Debug, PartialEq)]
enum Outcome {
    Allowed,
    Failed(Errno),
    Ended,
}
use Outcome::*;

fn for_dev() -> Sandbox {
    Sandbox::default().for_nodes(vec!["/dev".into()], true)
}

fn without(mechanism: Mechanism) -> Sandbox {
    Sandbox {
        waived: vec![mechanism],
        ..for_dev()
    }
}

/// Runs `attempt` in a sandboxed child process. `attempt` returns a negated errno if it fails.
fn inside(sandbox: &Sandbox, attempt: impl FnOnce() -> i64) -> Outcome {
    // Build the path table before forking, or the child could inherit one that another test's
    // thread has only half built.
    fd_paths::start().unwrap();
    // SAFETY: the child takes no lock but the allocator's, which the C library resets.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            let _ = nix::unistd::dup2_stderr(File::open("/dev/null").unwrap());
            let confined = drop_privileges().and_then(|()| sandbox.enter());
            let status = confined.map_or(255, |()| -attempt().min(0));
            // SAFETY: this ends the process, with none of the parent's clean-up.
            unsafe { _exit(status.try_into().unwrap_or(255)) }
        }
        ForkResult::Parent { child } => match waitpid(child, None).unwrap() {
            WaitStatus::Exited(_, 0) => Allowed,
            WaitStatus::Exited(_, status) if status == 128 + SIGSYS => Ended,
            WaitStatus::Exited(_, errno @ ..128) => Failed(Errno::from_raw(errno)),
            other => panic!("{other:?}"),
        },
    }
}

fn call_in(sandbox: &Sandbox, number: c_long, arguments: &[u64]) -> Outcome {
    let arguments = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: it runs in a child, which ends straight afterwards.
    inside(sandbox, || unsafe {
        sys::interrupt::syscall(number, arguments)
    })
}

fn call(number: c_long, arguments: &[u64]) -> Outcome {
    call_in(&for_dev(), number, arguments)
}

fn text(path: &'static CStr) -> u64 {
    path.as_ptr() as u64
}

fn flags(value: c_int) -> u64 {
    value.cast_unsigned().into()
}

fn pin(path: impl AsRef<Path>) -> File {
    let mut options = File::options();
    options.read(true).custom_flags(O_PATH).open(path).unwrap()
}

fn reopen(sandbox: &Sandbox, file: &File, flags: OFlag) -> Outcome {
    inside(sandbox, || {
        sys::file::reopen(file.as_fd(), flags).err().unwrap_or(0)
    })
}

#[test]
fn a_node_that_was_given_can_be_opened() {
    let node = pin("/dev/zero");
    assert_eq!(reopen(&for_dev(), &node, OFlag::O_RDWR), Allowed);
}

#[test]
fn its_neighbour_cannot() {
    let (null, plain) = (text(c"/dev/null"), flags(O_NOCTTY));
    #[cfg(target_arch = "x86_64")]
    assert_eq!(call(SYS_open, &[null, plain]), Ended);
    assert_eq!(call(SYS_openat, &[0, null, plain]), Failed(Errno::EPERM));
    assert_eq!(call(SYS_openat2, &[0, null]), Ended);
    let unfiltered = without(Mechanism::Seccomp);
    assert_eq!(call_in(&unfiltered, SYS_openat, &[0, null, plain]), Allowed);
}

#[test]
fn only_whole_paths_of_the_table_count() {
    let node = pin("/dev/zero");
    let path = fd_paths::address_of(node.as_fd()).unwrap();
    let past_the_end = fd_paths::start().unwrap() + fd_paths::INDEX_BITS + 32;
    let open = |path, how| call(SYS_openat, &[0, path, flags(how)]);
    assert_eq!(open(path, O_NOCTTY), Allowed);
    assert_eq!(open(path + 1, O_NOCTTY), Ended);
    let before_the_start = fd_paths::start().unwrap() - 1;
    for outside in [before_the_start, past_the_end, path + (1 << 32)] {
        assert_eq!(open(outside, O_NOCTTY), Failed(Errno::EPERM));
    }
    for other in [0, O_NOCTTY | O_TRUNC, O_NOCTTY | O_CREAT] {
        assert_eq!(open(path, other), Ended);
    }
}

#[test]
fn the_table_cannot_be_changed() {
    let table = fd_paths::start().unwrap();
    let (writable, fixed) = (flags(PROT_WRITE), flags(MAP_FIXED | MAP_PRIVATE | MAP_ANON));
    let own = vec![0u8; 8192];
    let own = (own.as_ptr() as u64).next_multiple_of(4096);
    let moved = flags(MREMAP_MAYMOVE | MREMAP_FIXED);
    assert_eq!(call(SYS_mprotect, &[table, 4096, writable]), Ended);
    assert_eq!(call(SYS_mmap, &[table, 4096, writable, fixed]), Ended);
    assert_eq!(call(SYS_mmap, &[0, table + 4096, writable, fixed]), Ended);
    assert_eq!(call(SYS_munmap, &[table, 4096]), Ended);
    assert_eq!(call(SYS_madvise, &[table, 4096, flags(MADV_REMOVE)]), Ended);
    assert_eq!(call(SYS_mremap, &[table, 0, 4096, 1]), Ended);
    assert_eq!(call(SYS_mremap, &[own, 4096, 4096, moved, table]), Ended);
    for number in [SYS_mprotect, SYS_munmap, SYS_madvise] {
        assert_eq!(call(number, &[table | 1 << 56, 4096, writable]), Ended);
    }
    assert_eq!(call(SYS_getrandom, &[table, 8]), Failed(Errno::EFAULT));
}

#[test]
fn landlock_alone_keeps_other_files_out() {
    let sandbox = without(Mechanism::Seccomp);
    let secret = tempfile::NamedTempFile::new().unwrap();
    let denied = Failed(Errno::EACCES);
    assert_eq!(reopen(&sandbox, &pin(&secret), OFlag::O_RDONLY), denied);
    assert_eq!(call_in(&sandbox, SYS_openat, &[0, text(c"/dev")]), denied);
    let no_landlock = without(Mechanism::Landlock);
    assert_eq!(
        reopen(&no_landlock, &pin(&secret), OFlag::O_RDONLY),
        Allowed
    );
}

#[test]
fn a_read_only_export_cannot_be_opened_for_writing() {
    let sandbox = Sandbox::default().for_nodes(vec!["/dev".into()], false);
    let node = pin("/dev/zero");
    assert_eq!(reopen(&sandbox, &node, OFlag::O_RDONLY), Allowed);
    assert_eq!(
        reopen(&sandbox, &node, OFlag::O_WRONLY),
        Failed(Errno::EACCES)
    );
}

#[test]
fn a_relay_opens_no_node() {
    let sandbox = Sandbox::default().for_relay();
    assert_eq!(
        reopen(&sandbox, &pin("/dev/zero"), OFlag::O_RDONLY),
        Failed(Errno::EACCES)
    );
}

#[test]
fn there_is_no_network() {
    for family in [AF_INET, AF_INET6, AF_UNIX, AF_NETLINK, AF_VSOCK] {
        assert_eq!(call(SYS_socket, &[flags(family), flags(SOCK_DGRAM)]), Ended);
    }
    for number in [SYS_socketpair, SYS_connect, SYS_bind, SYS_io_uring_setup] {
        assert_eq!(call(number, &[u64::MAX]), Ended);
    }
}

#[test]
fn no_program_or_process_can_be_started() {
    for number in [SYS_execve, SYS_execveat, SYS_unshare] {
        assert_eq!(call(number, &[]), Ended);
    }
    #[cfg(target_arch = "x86_64")]
    for number in [SYS_fork, SYS_vfork] {
        assert_eq!(call(number, &[]), Ended);
    }
    assert_eq!(call(SYS_clone, &[flags(SIGCHLD)]), Ended);
    assert_eq!(call(SYS_clone3, &[]), Failed(Errno::ENOSYS));
    let (code, anonymous) = (flags(PROT_EXEC), flags(MAP_PRIVATE | MAP_ANON));
    assert_eq!(call(SYS_mmap, &[0, 4096, code, anonymous]), Ended);
}

#[test]
fn no_other_process_can_be_reached() {
    let parent = std::process::id().into();
    assert_eq!(call(SYS_kill, &[parent, 0]), Ended);
    assert_eq!(call(SYS_tgkill, &[parent, parent, 0]), Ended);
    assert_eq!(call(SYS_fcntl, &[u64::MAX, flags(F_SETOWN), parent]), Ended);
    for number in [SYS_ptrace, SYS_process_vm_readv, SYS_pidfd_open] {
        assert_eq!(call(number, &[u64::MAX]), Ended);
    }
}

#[test]
fn ioctls_that_act_on_the_machine_fail_whatever_their_upper_half() {
    let null = File::open("/dev/null").unwrap();
    let ioctl = |number| call(SYS_ioctl, &[flags(null.as_raw_fd()), number]);
    assert_eq!(ioctl(TCGETS), Failed(Errno::ENOTTY));
    for number in [TIOCSTI, TIOCSTI | 1 << 32, TIOCCONS, TIOCSETD, TIOCLINUX] {
        assert_eq!(ioctl(number), Failed(Errno::EPERM));
    }
}

#[test]
fn a_listening_socket_cannot_be_shut_down() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("s");
    let listener = UnixListener::bind(&path).unwrap();
    let arguments = [flags(listener.as_raw_fd()), flags(SHUT_RDWR)];
    assert_eq!(call(SYS_shutdown, &arguments), Failed(Errno::EPERM));
    UnixStream::connect(&path).unwrap();
}

#[test]
fn no_tap_can_be_chosen() {
    let null = File::open("/dev/null").unwrap();
    let arguments = [flags(null.as_raw_fd()), TUNSETIFF];
    assert_eq!(call(SYS_ioctl, &arguments), Failed(Errno::EPERM));
}
