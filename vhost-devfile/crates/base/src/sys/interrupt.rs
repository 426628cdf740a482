// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! System calls that another thread can interrupt, and that say whether they may be restarted.
//!
//! Without `SA_RESTART`, user space sees `EINTR` both when a driver returns `-EINTR` and when it
//! returns `-ERESTARTSYS`, yet the guest must tell them apart to honour its caller's `SA_RESTART`.
//! So the signal is handled with `SA_RESTART`. If the handler finds that the kernel has moved the
//! thread back to the system call's instruction, it skips the instruction and makes the result
//! `-ERESTART`.

use std::ffi::{c_int, c_long, c_void};
use std::time::Duration;

use nix::Result;
use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::time::TimeSpec;
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

#[cfg_attr(target_arch = "aarch64", path = "interrupt/aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "interrupt/x86_64.rs")]
mod arch;

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    target_pointer_width = "64",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("vhost-devfile needs Linux on x86-64 or arm64, whose ABI its specs describe");

const SIGNAL: Signal = Signal::SIGUSR1;

/// The signal is repeated at this interval, because one that arrives before the system call has
/// begun has no effect.
const REPEAT: Duration = Duration::from_millis(5);

// `arch` defines these.
unsafe extern "C" {
    fn devfile_syscall(a: u64, b: u64, c: u64, d: u64, e: u64, number: c_long) -> i64;
    static devfile_syscall_instruction: u8;
}

/// Answers a system call in place of the kernel, or with `None` lets it through.
#[cfg(feature = "fake-syscalls")]
pub type Fake = fn(c_long, [u64; 5]) -> Option<i64>;

/// The fuzz targets set this, so that a fake driver gets the engine's calls.
#[cfg(feature = "fake-syscalls")]
pub static FAKE: std::sync::OnceLock<Fake> = std::sync::OnceLock::new();

/// Makes an interruptible system call. On failure the result is a negated errno, or `-ERESTART`.
///
/// # Safety
///
/// The call must be sound with these arguments.
pub unsafe fn syscall(number: c_long, [a, b, c, d, e]: [u64; 5]) -> i64 {
    #[cfg(feature = "fake-syscalls")]
    if let Some(result) = FAKE.get().and_then(|fake| fake(number, [a, b, c, d, e])) {
        return result;
    }
    // SAFETY: the stub clobbers only caller-saved registers, and the caller guarantees that the
    // system call is sound.
    unsafe { devfile_syscall(a, b, c, d, e, number) }
}

extern "C" fn on_signal(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes an SA_SIGINFO handler two valid pointers, which nothing else uses.
    let (info, context) = unsafe { (&*info, &mut *context.cast::<libc::ucontext_t>()) };
    if info.si_code == libc::SI_TIMER {
        arch::end_restarted_call(&mut context.uc_mcontext);
    }
}

/// Interrupts the [`syscall`]s of the thread that created it. System calls made in any other way
/// are restarted as usual.
pub struct Interrupter(Timer);

// SAFETY: a timer id is valid on every thread of its process.
unsafe impl Send for Interrupter {}

impl Interrupter {
    pub fn for_this_thread() -> Result<Self> {
        let flags = SaFlags::SA_RESTART | SaFlags::SA_SIGINFO;
        let action = SigAction::new(SigHandler::SigAction(on_signal), flags, SigSet::empty());
        // SAFETY: the handler touches nothing but the interrupted context.
        unsafe { sigaction(SIGNAL, &action) }?;
        SigSet::from(SIGNAL).thread_unblock()?;
        let event = SigEvent::new(SigevNotify::SigevThreadId {
            signal: SIGNAL,
            thread_id: nix::unistd::gettid().as_raw(),
            si_value: 0,
        });
        Timer::new(ClockId::CLOCK_MONOTONIC, event).map(Self)
    }

    pub fn start(&mut self) {
        self.start_after(Duration::from_nanos(1));
    }

    pub fn start_after(&mut self, delay: Duration) {
        self.set(Expiration::IntervalDelayed(delay.into(), REPEAT.into()));
    }

    /// Stops the signals. If the interrupted thread calls this, none is pending when it returns.
    pub fn stop(&mut self) {
        self.set(Expiration::OneShot(TimeSpec::new(0, 0)));
    }

    fn set(&mut self, expiration: Expiration) {
        // This fails only for an invalid timer or time.
        let _ = self.0.set(expiration, TimerSetTimeFlags::empty());
    }
}
