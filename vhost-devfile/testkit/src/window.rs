// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The device's windows, which the back end fills under the same rules as in QEMU.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;

use anyhow::Result;
use devfile_protocol::{PAGE_SIZE, WINDOW_RO};
use nix::errno::Errno;
use nix::sys::socket::{Shutdown, shutdown};
use vhost::vhost_user::message::{VhostUserMMap, VhostUserMMapFlags};
use vhost::vhost_user::{
    Error, Frontend, FrontendReqHandler, VhostUserFrontend, VhostUserFrontendReqHandler,
};

use crate::Memory;
use crate::migration::Migration;

/// An unmap in this region sets or clears the migration blocker.
const SHMID_BLOCKER: u8 = 254;

pub struct Window {
    pub memory: Memory,
    read_only: bool,
    /// The numbers of the pages at which a file is mapped.
    pages: Mutex<BTreeSet<u64>>,
}

/// Returns whether `fd` is a regular file. Fails if it is one that ends within the range, unless it
/// is empty. The size is checked instead of faulting the pages in, which would allocate a memfd's
/// pages.
fn is_regular_up_to(fd: RawFd, start: i64, len: usize) -> Result<bool, Errno> {
    let file = std::fs::metadata(format!("/proc/self/fd/{fd}")).map_err(|_| Errno::EBADF)?;
    let end = start.cast_unsigned().saturating_add(len as u64);
    if file.is_file() && (1..end).contains(&file.len()) {
        return Err(Errno::EFAULT);
    }
    Ok(file.is_file())
}

impl Window {
    pub fn mapped_pages(&self) -> usize {
        self.pages().len()
    }

    fn pages(&self) -> MutexGuard<'_, BTreeSet<u64>> {
        self.pages.lock().expect("no holder panics")
    }

    /// Maps `file`, which is a descriptor and an offset, over a range of the window. Without a
    /// file, the range becomes anonymous memory.
    fn replace(&self, offset: u64, len: u64, file: Option<(RawFd, u64)>) -> Result<(), Errno> {
        let end = offset
            .checked_add(len)
            .filter(|&end| end <= self.memory.size());
        let end = end.ok_or(Errno::EINVAL)?;
        if len == 0 || !(offset | len).is_multiple_of(PAGE_SIZE) {
            return Err(Errno::EINVAL);
        }
        let size = |bytes| usize::try_from(bytes).map_err(|_| Errno::EINVAL);
        let address = self
            .memory
            .as_ptr()
            .wrapping_add(size(offset)?)
            .cast::<libc::c_void>();
        let len = size(len)?;
        let protection = libc::PROT_READ | if self.read_only { 0 } else { libc::PROT_WRITE };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let (flags, fd, start) = file.map_or((flags, -1, 0), |(fd, start)| {
            (libc::MAP_SHARED, fd, start.cast_signed())
        });

        let is_device = file.is_some() && !is_regular_up_to(fd, start, len)?;
        let mut pages = self.pages();
        // SAFETY: The kernel chooses the address, so nothing is replaced.
        let trial = Errno::result(unsafe {
            libc::mmap(std::ptr::null_mut(), len, protection, flags, fd, start)
        })?;
        // SAFETY: `trial` is ours alone. `address` and `len` are inside the window, which
        // stays mapped throughout and is only ever accessed as volatile memory.
        unsafe {
            let lacks_pages = is_device
                && libc::madvise(trial, len, libc::MADV_POPULATE_READ) != 0
                && Errno::last() != Errno::EINVAL;
            let how = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            if lacks_pages || libc::mremap(trial, len, len, how, address) == libc::MAP_FAILED {
                let error = Errno::last();
                libc::munmap(trial, len);
                return Err(error);
            }
        }
        let range = offset / PAGE_SIZE..end / PAGE_SIZE;
        match file {
            Some(_) => pages.extend(range),
            None => pages.retain(|page| !range.contains(page)),
        }
        Ok(())
    }
}

pub(crate) struct Windows(pub Vec<Window>, Mutex<Migration>);

impl Windows {
    pub fn new(count: u32, size: u64) -> Result<Self> {
        let window = |id| {
            let memory = Memory::anonymous(size)?;
            Ok(Window {
                memory,
                read_only: id == WINDOW_RO,
                pages: Mutex::default(),
            })
        };
        let windows = (0..count).map(window).collect::<Result<_>>()?;
        Ok(Self(windows, Mutex::default()))
    }

    pub fn migration(&self) -> MutexGuard<'_, Migration> {
        self.1.lock().expect("no holder panics")
    }

    pub fn clear(&self) -> Result<()> {
        for window in &self.0 {
            window.replace(0, window.memory.size(), None)?;
        }
        Ok(())
    }

    fn named_by(&self, request: &VhostUserMMap) -> Result<&Window, Errno> {
        self.0.get(usize::from(request.shmid)).ok_or(Errno::EINVAL)
    }
}

impl VhostUserFrontendReqHandler for Windows {
    fn shmem_map(&self, request: &VhostUserMMap, fd: &dyn AsRawFd) -> io::Result<u64> {
        let window = self.named_by(request)?;
        if !window.read_only && request.flags & VhostUserMMapFlags::WRITABLE.bits() == 0 {
            return Err(Errno::EINVAL.into());
        }
        let file = (fd.as_raw_fd(), request.fd_offset);
        window.replace(request.shm_offset, request.len, Some(file))?;
        Ok(0)
    }

    fn shmem_unmap(&self, request: &VhostUserMMap) -> io::Result<u64> {
        if request.shmid == SHMID_BLOCKER {
            self.migration().set_blocker(request.shm_offset != 0)?;
            return Ok(0);
        }
        self.named_by(request)?
            .replace(request.shm_offset, request.len, None)?;
        Ok(0)
    }
}

/// The thread that serves the back end's requests, until this is dropped.
pub(crate) struct BackendRequestServer {
    socket: RawFd,
    /// The thread returns its handler, so that `socket` stays open until the thread is joined.
    thread: Option<JoinHandle<FrontendReqHandler<Windows>>>,
}

impl BackendRequestServer {
    pub fn start(frontend: &mut Frontend, windows: Arc<Windows>) -> Result<Self> {
        let mut handler = FrontendReqHandler::new(windows)?;
        handler.set_reply_ack_flag(true);
        frontend.set_backend_request_fd(&handler.get_tx_raw_fd())?;
        let socket = handler.as_raw_fd();
        let thread = std::thread::spawn(move || {
            while let Ok(_) | Err(Error::ReqHandlerError(_)) = handler.handle_request() {}
            handler
        });
        Ok(Self {
            socket,
            thread: Some(thread),
        })
    }
}

impl Drop for BackendRequestServer {
    fn drop(&mut self) {
        if shutdown(self.socket, Shutdown::Both).is_ok() {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}
