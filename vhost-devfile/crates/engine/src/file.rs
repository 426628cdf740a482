// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A file that the guest has open, and the operations on it that carry no buffer.
//!
//! The *real file* is the one behind the engine's descriptor. When the device changes hands or is
//! replugged, the real file may be closed and reopened while the guest's file stays open.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use devfile_base::sys;
use devfile_base::sys::{Locked, Mapping, negated};
use devfile_protocol as wire;
use devfile_table::Table;
use devfile_table::model::Call;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::mman::ProtFlags;

use crate::BoundSpec;
use crate::cancel::Caller;
use crate::hooks::FileHooks;
use crate::ioctl::foreign_fd;
use crate::kept_memory::KeptRegions;
use crate::opener::Opener;
use crate::readiness::Readiness;
use crate::shadow::Shadows;
use crate::sharing::{Attachment, Data, ShareHandle, TurnGuard};
use crate::transfer::spool::Spools;

/// The poll events of a file, without epoll's flags: POLLIN to POLLMSG, and POLLRDHUP.
const POLL_EVENTS: u32 = 0x27ff;

/// The bits that tell the guest which optional operations a file supports.
pub(crate) const ABILITIES: u32 = wire::FILE_LSEEK | wire::FILE_PREAD | wire::FILE_POLL;

const SEEK_CUR: u32 = libc::SEEK_CUR.cast_unsigned();
const SEEK_SET: u32 = libc::SEEK_SET.cast_unsigned();

/// The poll events that the guest waits for, and the sequence number of its latest poll.
#[derive(Clone, Copy)]
struct Armed {
    events: u16,
    sequence: u32,
}

/// What the guest has set up on the file, and whether that applies to a real file at present.
#[derive(Default)]
struct Status {
    armed: Option<Armed>,
    /// The guest has turned `SIGIO` on.
    signals: bool,
    /// The file is off the device, so `armed` and `signals` are recorded but not applied.
    is_detached: bool,
    /// The real file is closed. `lock` is taken again when the file is reopened.
    is_closed: bool,
    /// The `FLOCK_*` lock that the guest holds.
    lock: u32,
    /// How often the real file has been closed.
    closings: u64,
}

/// One of the guest's open files. The order of the fields matters, as they are dropped in it.
pub struct File {
    /// Dropped before `fd`, because a mapping keeps the real file open.
    pub(crate) shadows: Shadows,
    /// Dropped before `fd`, because the hooks may also keep the real file open.
    pub(crate) hooks: Option<Box<dyn FileHooks>>,
    fd: OwnedFd,
    handle: u32,
    /// Dropped after `fd`, because the driver may use this memory until the file is closed.
    pub(crate) regions: KeptRegions,
    /// Dropped after `fd`, so that no other guest gets the device before the file is closed.
    pub(crate) share_handle: Option<ShareHandle>,
    /// Keeps the turn while the guest holds a `flock` that a handoff would lose by closing the real
    /// file.
    lock_turn_guard: Mutex<Option<TurnGuard>>,
    pub(crate) spools: Spools,
    pub(crate) bound_spec: Arc<BoundSpec>,
    /// The thread that opened the file, if the spec asks for [opener threads](crate::opener).
    pub(crate) opener: Option<Arc<Opener>>,
    readiness: Arc<Readiness>,
    abilities: u32,
    nonblocking: AtomicBool,
    /// The real file's position. Only `llseek` moves it, as reads and writes carry their own
    /// offset.
    position: AtomicI64,
    /// This mutex also serialises changes to the real file's status flags.
    status: Mutex<Status>,
}

/// The open flags that a guest can ask for.
pub(crate) const OPEN_FLAGS: OFlag = OFlag::O_ACCMODE
    .union(OFlag::O_APPEND)
    .union(OFlag::O_EXCL)
    .union(OFlag::O_SYNC)
    .union(OFlag::O_NONBLOCK);

pub(crate) fn open_flags(header: &wire::Request, flags: u32) -> OFlag {
    let has = |flag| flags & flag != 0;
    let mut open = match (has(wire::OPEN_READ), has(wire::OPEN_WRITE)) {
        (true, true) => OFlag::O_RDWR,
        (true, false) => OFlag::O_RDONLY,
        (false, true) => OFlag::O_WRONLY,
        // Linux's access mode 3, which allows only ioctls.
        (false, false) => OFlag::O_ACCMODE,
    };
    open.set(OFlag::O_APPEND, has(wire::OPEN_APPEND));
    open.set(OFlag::O_EXCL, has(wire::OPEN_EXCL));
    open.set(OFlag::O_SYNC, has(wire::OPEN_SYNC));
    open.set(OFlag::O_NONBLOCK, header.flags & wire::REQ_NONBLOCK != 0);
    open
}

fn lock_operation(kind: u32) -> Result<libc::c_int> {
    match kind {
        wire::FLOCK_UNLOCK => Ok(libc::LOCK_UN),
        wire::FLOCK_SHARED => Ok(libc::LOCK_SH),
        wire::FLOCK_EXCLUSIVE => Ok(libc::LOCK_EX),
        _ => Err(Errno::EINVAL),
    }
}

impl File {
    /// Wraps a real file. Also returns its `MADE*` and `FILE_*` bits.
    pub(crate) fn new(
        fd: OwnedFd,
        handle: u32,
        bound_spec: Arc<BoundSpec>,
        readiness: &Arc<Readiness>,
    ) -> Result<(Self, u32)> {
        let status = OFlag::from_bits_retain(fcntl(&fd, FcntlArg::F_GETFL)?);
        let mode = status & OFlag::O_ACCMODE;
        let nonblocking = status.contains(OFlag::O_NONBLOCK);
        let bits = [
            (
                wire::FILE_LSEEK,
                sys::file::lseek(fd.as_fd(), 0, SEEK_CUR) != negated(Errno::ESPIPE),
            ),
            (wire::FILE_PREAD, sys::file::can_pread(fd.as_fd())),
            (wire::FILE_POLL, readiness.can_watch(fd.as_fd())),
            (
                wire::MADE_READ,
                mode == OFlag::O_RDONLY || mode == OFlag::O_RDWR,
            ),
            (
                wire::MADE_WRITE,
                mode == OFlag::O_WRONLY || mode == OFlag::O_RDWR,
            ),
            (
                wire::MADE_CLOEXEC,
                fcntl(&fd, FcntlArg::F_GETFD)? & libc::FD_CLOEXEC != 0,
            ),
            (wire::MADE_NONBLOCK, nonblocking),
        ];
        let made = bits
            .iter()
            .filter(|(_, is_set)| *is_set)
            .fold(wire::MADE, |all, (bit, _)| all | bit);
        let hooks = (bound_spec.hooks.iter()).find_map(|it| it.for_file(fd.as_fd()).transpose());
        let file = Self {
            hooks: hooks.transpose()?,
            fd,
            handle,
            shadows: Shadows::default(),
            regions: KeptRegions::default(),
            share_handle: None,
            lock_turn_guard: Mutex::default(),
            spools: Spools::default(),
            bound_spec,
            opener: None,
            readiness: readiness.clone(),
            abilities: made & ABILITIES,
            nonblocking: AtomicBool::new(nonblocking),
            position: AtomicI64::new(0),
            status: Mutex::default(),
        };
        Ok((file, made))
    }

    /// Makes a file from a checkpoint, whose real file has yet to be reopened.
    pub(crate) fn closed(
        handle: u32,
        bound_spec: Arc<BoundSpec>,
        readiness: &Arc<Readiness>,
        abilities: u32,
    ) -> Result<Self> {
        let fd = foreign_fd()?.try_clone_to_owned();
        let fd = fd.map_err(|error| sys::errno_of(&error))?;
        let (mut file, _) = Self::new(fd, handle, bound_spec, readiness)?;
        file.abilities = abilities & ABILITIES;
        *file.status.locked() = Status {
            is_detached: true,
            is_closed: true,
            ..Status::default()
        };
        Ok(file)
    }

    pub fn spec(&self) -> &Table {
        &self.bound_spec.spec
    }

    /// The file's name in log messages.
    pub fn label(&self) -> &str {
        &self.bound_spec.label
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    pub(crate) fn abilities(&self) -> u32 {
        self.abilities
    }

    pub(crate) fn is_nonblocking(&self) -> bool {
        self.nonblocking.load(Ordering::Acquire)
    }

    /// Applies the changes that a request's header reports, and for which the guest sends no
    /// request of their own: `O_NONBLOCK` has changed, or nobody polls the file any more.
    pub(crate) fn apply_header(&self, header: &wire::Request) -> Result<()> {
        let nonblocking = header.flags & wire::REQ_NONBLOCK != 0;
        if self.is_nonblocking() != nonblocking {
            let _order = self.status.locked();
            sys::file::set_status_flag(self.fd(), OFlag::O_NONBLOCK, nonblocking)?;
            self.nonblocking.store(nonblocking, Ordering::Release);
        }
        if header.flags & wire::REQ_POLL_IDLE != 0 {
            let mut status = self.status.locked();
            let idle = status.armed.take_if(|it| it.sequence == header.poll_idle);
            idle.inspect(|_| self.readiness.unwatch(self.fd()));
        }
        Ok(())
    }

    /// Runs a call other than an ioctl, once the sharing policy admits it.
    pub(crate) fn call(
        &self,
        caller: &Caller,
        call: Call,
        data: Data,
        run: impl Fn() -> i64,
    ) -> Result<i64> {
        match &self.share_handle {
            Some(share_handle) => share_handle.call(self, caller, call, data, run),
            None => Ok(run()),
        }
    }

    pub(crate) fn poll(&self, poll: &wire::Poll) -> Result<i64> {
        let events = (poll.events & POLL_EVENTS) as u16;
        if poll.flags & wire::POLL_ARM != 0 && self.abilities & wire::FILE_POLL != 0 {
            self.arm(Armed {
                events,
                sequence: poll.sequence,
            })?;
        }
        // Poll after arming, so that an edge between the two steps is not missed.
        let run = || sys::file::poll(self.fd(), events).map(i64::from);
        match &self.share_handle {
            Some(share_handle) => share_handle.poll(self, events, run),
            None => run(),
        }
    }

    fn arm(&self, mut new: Armed) -> Result<()> {
        let mut status = self.status.locked();
        if let Some(old) = status.armed {
            new.events |= old.events;
            if old.sequence.wrapping_sub(new.sequence).cast_signed() > 0 {
                new.sequence = old.sequence;
            }
            if new.events != old.events && !status.is_detached {
                self.readiness.widen(self.fd(), self.handle, new.events)?;
            }
        } else if !status.is_detached {
            self.readiness.watch(self.fd(), self.handle, new.events)?;
        }
        status.armed = Some(new);
        Ok(())
    }

    pub(crate) fn fasync(&self, fasync: &wire::Fasync) -> Result<i64> {
        let mut status = self.status.locked();
        if !status.is_detached {
            self.set_signals(fasync.on != 0)?;
        }
        status.signals = fasync.on != 0;
        Ok(0)
    }

    fn set_signals(&self, on: bool) -> Result<()> {
        if on {
            self.readiness.forward_sigio(self.fd(), self.handle)?;
        }
        sys::file::set_status_flag(self.fd(), OFlag::O_ASYNC, on)
    }

    /// Whether the guest is waiting for a poll event on the file.
    pub fn is_armed(&self) -> bool {
        self.status.locked().armed.is_some()
    }

    pub(crate) fn signals(&self) -> bool {
        self.status.locked().signals
    }

    /// Calls `run` while no other thread can change the real file's status flags.
    pub fn with_status_flags_fixed<T>(&self, run: impl FnOnce() -> T) -> T {
        let _order = self.status.locked();
        run()
    }

    /// Wakes the guest's waiters on this file, which then poll it again.
    pub fn notify(&self) {
        self.readiness.notify(self.handle, POLL_EVENTS);
    }

    /// Sends the guest a `SIGIO` for input, if it has turned `SIGIO` on.
    pub fn signal(&self) {
        if self.signals() {
            self.readiness.signal(self.handle);
        }
    }

    /// Takes the file off the device: stops watching the real file and, if `closes`, closes it. The
    /// descriptor number stays reserved for this file.
    pub(crate) fn detach(&self, closes: bool) -> Attachment {
        let mut status = self.status.locked();
        status.is_detached = true;
        self.readiness.unwatch(self.fd());
        // Clearing the flag fails only if the driver has gone.
        let _ = sys::file::set_status_flag(self.fd(), OFlag::O_ASYNC, false);
        status.is_closed |= closes;
        status.closings += u64::from(closes);
        drop(status);
        let close = || sys::file::redirect(self.fd(), foreign_fd()?);
        match closes && close().is_ok() {
            true => Attachment::Closed,
            false => Attachment::Detached,
        }
    }

    /// Puts the file back on the device, and applies the guest's `O_NONBLOCK`, poll, `SIGIO` and
    /// `flock` state to the real file.
    pub(crate) fn attach(&self) -> Result<()> {
        let mut status = self.status.locked();
        sys::file::set_status_flag(self.fd(), OFlag::O_NONBLOCK, self.is_nonblocking())?;
        if let Some(armed) = status.armed {
            self.readiness.watch(self.fd(), self.handle, armed.events)?;
        }
        if status.signals {
            self.set_signals(true)?;
        }
        if status.is_closed && status.lock != wire::FLOCK_UNLOCK {
            // Another program may have taken the lock meanwhile, and there is no way to tell the
            // guest.
            if sys::file::flock(self.fd(), lock_operation(status.lock)? | libc::LOCK_NB) != 0 {
                log::info!("{}: a file has lost its lock", self.label());
            }
        }
        (status.is_detached, status.is_closed) = (false, false);
        Ok(())
    }

    pub(crate) fn flock(&self, caller: &Caller, flock: &wire::Flock) -> Result<i64> {
        let waits = flock.wait != 0;
        let operation = lock_operation(flock.kind)? | if waits { 0 } else { libc::LOCK_NB };
        let is_closed = self.status.locked().is_closed;
        let share_handle = self.share_handle.as_ref();
        let share_handle = share_handle.filter(|_| flock.kind != wire::FLOCK_UNLOCK);
        let turn_guard =
            match share_handle.map(|it| it.keep_turn_for_lock(caller, waits, is_closed)) {
                Some(Err(result)) => return Ok(result),
                Some(Ok(turn_guard)) => turn_guard,
                None => None,
            };
        let (mut status, mut result) = (self.status.locked(), 0);
        while !status.is_closed {
            let closings = status.closings;
            drop(status);
            result = sys::file::flock(self.fd(), operation);
            status = self.status.locked();
            // If the real file was closed during the call, the lock went with it, so try again.
            if result != 0 || status.closings == closings {
                break;
            }
        }
        // A failure leaves no lock, as the kernel drops the old lock before it tries for the new
        // one.
        status.lock = match result {
            0 => flock.kind,
            _ => wire::FLOCK_UNLOCK,
        };
        drop(status);
        *self.lock_turn_guard.locked() = turn_guard.filter(|_| result == 0);
        Ok(result)
    }

    /// Records the lock to take when a [closed](Self::closed) file is reopened.
    pub(crate) fn restore_lock(&self, kind: u32) -> Result<()> {
        lock_operation(kind).map(|_| self.status.locked().lock = kind)
    }

    /// The `FLOCK_*` lock that the guest holds.
    pub(crate) fn lock(&self) -> u32 {
        self.status.locked().lock
    }

    pub(crate) fn llseek(&self, seek: &wire::Llseek) -> i64 {
        if seek.whence == SEEK_CUR && seek.position != self.position.load(Ordering::Relaxed) {
            // Move to the guest's position first. A driver that refuses keeps no position, so
            // ignore errors.
            sys::file::lseek(self.fd(), seek.position, SEEK_SET);
        }
        let result = sys::file::lseek(self.fd(), seek.offset, seek.whence);
        self.position.store(result, Ordering::Relaxed);
        result
    }

    pub(crate) fn fsync(&self, fsync: &wire::Fsync) -> i64 {
        sys::file::fsync(self.fd(), fsync.datasync != 0)
    }

    /// Fails unless the spec allows a mapping at `offset`. If the spec allows none at all, the
    /// error is that of a driver without `mmap`.
    pub fn check_mappable(&self, offset: u64) -> Result<()> {
        if self.spec().flags() & devfile_table::MMAP == 0 {
            return Err(Errno::ENODEV);
        }
        self.spec().check_mmap(offset).map_err(Errno::from_raw)
    }

    /// The file that the guest is to map at `offset` instead of the real file, if any.
    pub fn substitute(&self, offset: u64) -> Result<Option<std::fs::File>> {
        (self.hooks.as_ref()).map_or(Ok(None), |it| it.substitute(offset))
    }

    /// Waits until the guest has the device. The guest keeps it until the guard is dropped.
    pub fn keep_turn(&self) -> Result<Option<TurnGuard>> {
        self.share_handle
            .as_ref()
            .map(ShareHandle::keep_turn)
            .transpose()
    }

    /// Maps the file into this process, with the protection and sharing that the guest asked for.
    pub fn map(&self, mmap: &wire::Mmap) -> Result<Mapping> {
        self.check_mappable(mmap.offset)?;
        let mut prot = ProtFlags::PROT_NONE;
        prot.set(ProtFlags::PROT_READ, mmap.flags & wire::MAP_READ != 0);
        prot.set(ProtFlags::PROT_WRITE, mmap.flags & wire::MAP_WRITE != 0);
        Mapping::of_file(
            self.fd(),
            mmap.offset,
            mmap.len,
            prot,
            mmap.flags & wire::MAP_SHARED != 0,
        )
    }
}

impl Drop for File {
    fn drop(&mut self) {
        self.readiness.forget(self.fd.as_fd(), self.handle);
        if let Some(share_handle) = &self.share_handle {
            share_handle.closing(self);
        }
    }
}
