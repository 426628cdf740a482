// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! System calls on a device file that involve no guest buffer. Functions that return an `i64` can
//! be [interrupted](super::interrupt), and return the kernel's raw result.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::fd_paths;
use super::interrupt::syscall;

/// Missing from the `libc` crate; the same on all architectures but one.
pub(crate) const F_SETSIG: c_int = 10;

pub fn fd_arg(fd: BorrowedFd) -> u64 {
    fd.as_raw_fd().cast_unsigned().into()
}

/// The path through which a descriptor's inode can be opened again.
pub fn proc_path(fd: BorrowedFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// Opens the inode of `fd` again. The sandbox lets a worker open files in no other way.
pub fn reopen(fd: BorrowedFd, flags: OFlag) -> std::result::Result<OwnedFd, i64> {
    let path = fd_paths::address_of(fd).map_err(|errno| -(errno as i64))?;
    let flags = flags | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let flags = flags.bits().cast_unsigned().into();
    // SAFETY: the path is a C string that is never freed. It is absolute, so no directory is used.
    let result = unsafe { syscall(libc::SYS_openat, [0, path, flags, 0, 0]) };
    match c_int::try_from(result) {
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(fd @ 0..) => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        _ => Err(result),
    }
}

pub fn lseek(fd: BorrowedFd, offset: i64, whence: u32) -> i64 {
    // SAFETY: no argument is a pointer.
    unsafe {
        syscall(
            libc::SYS_lseek,
            [fd_arg(fd), offset.cast_unsigned(), whence.into(), 0, 0],
        )
    }
}

pub fn fsync(fd: BorrowedFd, data_only: bool) -> i64 {
    let number = if data_only {
        libc::SYS_fdatasync
    } else {
        libc::SYS_fsync
    };
    // SAFETY: no argument is a pointer.
    unsafe { syscall(number, [fd_arg(fd), 0, 0, 0, 0]) }
}

pub fn flock(fd: BorrowedFd, operation: c_int) -> i64 {
    let operation = operation.cast_unsigned().into();
    // SAFETY: no argument is a pointer.
    unsafe { syscall(libc::SYS_flock, [fd_arg(fd), operation, 0, 0, 0]) }
}

/// Polls once, without waiting. This uses `libc`, because `nix` drops event bits that it has no
/// name for.
pub fn poll(fd: BorrowedFd, events: u16) -> Result<u16> {
    let mut entry = libc::pollfd {
        fd: fd.as_raw_fd(),
        events: events.cast_signed(),
        revents: 0,
    };
    // SAFETY: the array has the one entry that is announced.
    Errno::result(unsafe { libc::poll(&mut entry, 1, 0) })?;
    Ok(entry.revents.cast_unsigned())
}

/// Whether the file supports `pread`. The driver is not called: `do_preadv()` checks FMODE_PREAD,
/// and then returns early because there are no segments.
pub fn can_pread(fd: BorrowedFd) -> bool {
    nix::sys::uio::preadv(fd, &mut [], 0) != Err(Errno::ESPIPE)
}

pub fn set_status_flag(fd: BorrowedFd, flag: OFlag, on: bool) -> Result<()> {
    let mut flags = OFlag::from_bits_retain(fcntl(fd, FcntlArg::F_GETFL)?);
    flags.set(flag, on);
    fcntl(fd, FcntlArg::F_SETFL(flags)).map(drop)
}

/// Has the file's `SIGIO` sent to this process as `signal`, whose `siginfo_t` names the descriptor.
pub fn redirect_sigio(fd: BorrowedFd, signal: c_int) -> Result<()> {
    let pid = nix::unistd::getpid().as_raw();
    for (command, value) in [(F_SETSIG, signal), (libc::F_SETOWN, pid)] {
        // SAFETY: both commands take an integer.
        Errno::result(unsafe { libc::fcntl(fd.as_raw_fd(), command, value) })?;
    }
    Ok(())
}

/// Closes every descriptor but the three standard streams and those in `keep`.
///
/// # Safety
///
/// Nothing in the process may own any of the descriptors that this closes.
pub unsafe fn close_all_except(keep: &[RawFd]) -> Result<()> {
    let mut keep = Vec::from_iter(keep.iter().map(|fd| fd.cast_unsigned()));
    keep.extend([0, 1, 2, u32::MAX]);
    keep.sort_unstable();
    for pair in keep.windows(2).filter(|pair| pair[1] - pair[0] > 1) {
        // SAFETY: no argument is a pointer, and the caller guarantees that nothing owns these.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_close_range, pair[0] + 1, pair[1] - 1, 0)
        })?;
    }
    Ok(())
}

/// Lets the programs that this process starts inherit a descriptor, and returns its number.
pub fn inheritable(fd: BorrowedFd) -> Result<RawFd> {
    fcntl(fd, FcntlArg::F_SETFD(FdFlag::empty())).map(|_| fd.as_raw_fd())
}

/// Creates a zeroed memfd whose size is sealed, so that a process that shares it cannot resize it.
pub fn sealed_memfd(name: &str, len: usize) -> io::Result<File> {
    let flags = MFdFlags::MFD_ALLOW_SEALING | MFdFlags::MFD_CLOEXEC;
    let file = File::from(memfd_create(name, flags)?);
    file.set_len(len as u64)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file)
}

/// Makes `fd` refer to the same open file as `other`, closing the file that it referred to before.
pub fn redirect(fd: BorrowedFd, other: BorrowedFd) -> Result<()> {
    // SAFETY: no argument is a pointer, and `fd` stays open throughout, so its owner still owns it.
    let result = unsafe { libc::dup3(other.as_raw_fd(), fd.as_raw_fd(), libc::O_CLOEXEC) };
    Errno::result(result).map(drop)
}
