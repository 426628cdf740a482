// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Turns the real files' wake-ups and `SIGIO`s into events for the guest.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use devfile_base::sys;
use devfile_base::sys::{Locked, Waker};
use devfile_protocol::{EVENT_READY, EVENT_SIGIO, Event};
use devfile_virtio::message::EventSink;
use nix::Result;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// The values of `si_code` for I/O: POLL_IN to POLL_HUP.
const SIGIO_CODES: std::ops::RangeInclusive<u32> = 1..=6;

/// The signal that files send in place of `SIGIO`. Real-time signals are queued, and carry the
/// descriptor that raised them. When the queue is full, the kernel sends a plain `SIGIO` instead.
fn file_signal() -> c_int {
    libc::SIGRTMIN()
}

fn signals() -> SigSet {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initializes the set, and both signals are valid.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGIO);
        libc::sigaddset(set.as_mut_ptr(), file_signal());
        SigSet::from_sigset_t_unchecked(set.assume_init())
    }
}

/// Blocks the signals that files raise, which would otherwise kill the process. Call this before
/// starting a second thread, so that every thread inherits the mask.
pub fn block_signals() -> Result<()> {
    signals().thread_block()
}

/// What the guest has yet to be told about one file.
#[derive(Default)]
struct Pending {
    events: u32,
    /// A bit for each `si_code`.
    sigio: u32,
}

#[derive(Default)]
struct State {
    /// The handle of each descriptor that may raise `SIGIO`.
    asynchronous: BTreeMap<RawFd, u32>,
    /// The unsent events, by handle.
    pending: BTreeMap<u32, Pending>,
    /// The handle at which the next flush starts, so that a busy file cannot starve the others.
    next: u32,
}

/// Watches one guest's files, and has a thread that sends their events to the guest.
pub(crate) struct Readiness {
    /// The armed files, edge-triggered. Read only with `state` locked.
    files: Epoll,
    signals: SignalFd,
    waker: Arc<Waker>,
    state: Mutex<State>,
    stopped: AtomicBool,
}

fn interest(handle: u32, events: u16) -> EpollEvent {
    EpollEvent::new(
        EpollFlags::from_bits_retain(events.into()) | EpollFlags::EPOLLET,
        handle.into(),
    )
}

impl Readiness {
    pub(crate) fn start(mut sink: impl EventSink) -> io::Result<Arc<Self>> {
        let readiness = Arc::new(Self {
            files: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            signals: SignalFd::with_flags(
                &signals(),
                SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
            )?,
            waker: Arc::new(Waker::new()?),
            state: Mutex::default(),
            stopped: AtomicBool::new(false),
        });
        readiness.waker.watch(&readiness.files.0)?;
        readiness.waker.watch(&readiness.signals)?;
        sink.wake_on_room(&readiness.waker)?;
        let this = readiness.clone();
        sys::spawn("readiness", move || {
            while !this.stopped.load(Ordering::SeqCst) {
                let mut state = this.state.locked();
                this.collect_edges(&mut state, None);
                this.collect_signals(&mut state);
                state.flush(&mut sink);
                drop(state);
                this.waker.wait(None);
            }
        })?;
        Ok(readiness)
    }

    pub(crate) fn stop(&self) {
        self.stopped.store(true, Ordering::SeqCst);
        self.waker.wake();
    }

    /// Whether the file supports `poll`. `do_epoll_ctl()` checks this before it looks the file up,
    /// so deleting a file that was never added reveals the answer.
    pub(crate) fn can_watch(&self, fd: BorrowedFd) -> bool {
        self.files.delete(fd) != Err(Errno::EPERM)
    }

    /// Starts to report the file's edges. Events that are already pending are not reported, so the
    /// caller must poll the file afterwards.
    pub(crate) fn watch(&self, fd: BorrowedFd, handle: u32, events: u16) -> Result<()> {
        let mut state = self.state.locked();
        self.files.add(fd, interest(handle, events))?;
        // Discard the event that epoll reports for a file that is already ready. It is not an edge,
        // and an edge-triggered waiter in the guest would see it twice.
        self.collect_edges(&mut state, Some(handle));
        if !state.pending.is_empty() {
            self.waker.wake();
        }
        Ok(())
    }

    pub(crate) fn widen(&self, fd: BorrowedFd, handle: u32, events: u16) -> Result<()> {
        self.files.modify(fd, &mut interest(handle, events))
    }

    pub(crate) fn unwatch(&self, fd: BorrowedFd) {
        // Deleting fails only if the file is not being watched.
        let _ = self.files.delete(fd);
    }

    pub(crate) fn forward_sigio(&self, fd: BorrowedFd, handle: u32) -> Result<()> {
        self.state
            .locked()
            .asynchronous
            .insert(fd.as_raw_fd(), handle);
        sys::file::redirect_sigio(fd, file_signal())
    }

    /// Sends the guest poll events that come from the engine, and not from a driver.
    pub(crate) fn notify(&self, handle: u32, events: u32) {
        self.state
            .locked()
            .pending
            .entry(handle)
            .or_default()
            .events |= events;
        self.waker.wake();
    }

    /// Sends the guest a `SIGIO` for input that comes from the engine, and not from a driver.
    pub(crate) fn signal(&self, handle: u32) {
        self.state.locked().pending.entry(handle).or_default().sigio |= 1 << SIGIO_CODES.start();
        self.waker.wake();
    }

    /// Call this before closing a file. Closing alone may not remove the file from epoll, because a
    /// mapping in QEMU can keep it open.
    pub(crate) fn forget(&self, fd: BorrowedFd, handle: u32) {
        let mut state = self.state.locked();
        self.unwatch(fd);
        state.asynchronous.remove(&fd.as_raw_fd());
        state.pending.remove(&handle);
    }

    fn collect_edges(&self, state: &mut State, except: Option<u32>) {
        let mut batch = [EpollEvent::empty(); 32];
        loop {
            let count = self.files.wait(&mut batch, EpollTimeout::ZERO).unwrap_or(0);
            for edge in &batch[..count] {
                if let Some(handle) = u32::try_from(edge.data())
                    .ok()
                    .filter(|h| Some(*h) != except)
                {
                    state.pending.entry(handle).or_default().events |=
                        edge.events().bits().cast_unsigned();
                }
            }
            if count < batch.len() {
                return;
            }
        }
    }

    fn collect_signals(&self, state: &mut State) {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            let code = signal.ssi_code.cast_unsigned();
            let (files, code) = if SIGIO_CODES.contains(&code) {
                (signal.ssi_fd..=signal.ssi_fd, code)
            } else {
                (0..=RawFd::MAX, *SIGIO_CODES.start())
            };
            for (_, handle) in state.asynchronous.range(files) {
                state.pending.entry(*handle).or_default().sigio |= 1 << code;
            }
        }
    }
}

impl State {
    /// Sends pending events until none is left or the event queue is full.
    fn flush(&mut self, sink: &mut impl EventSink) {
        while let Some((&handle, _)) = self
            .pending
            .range(self.next..)
            .next()
            .or(self.pending.first_key_value())
        {
            let pending = self.pending.entry(handle).or_default();
            let mut send = |kind, value: u32| {
                sink.send(&Event {
                    kind,
                    handle,
                    value: value.into(),
                })
            };
            if pending.events != 0 && !send(EVENT_READY, pending.events) {
                return;
            }
            pending.events = 0;
            for code in SIGIO_CODES {
                if pending.sigio & 1 << code != 0 && !send(EVENT_SIGIO, code) {
                    return;
                }
                pending.sigio &= !(1 << code);
            }
            self.pending.remove(&handle);
            self.next = handle.wrapping_add(1);
        }
    }
}
