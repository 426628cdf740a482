// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! System calls that another thread can interrupt, and that say whether they may be restarted.
//!
//! Without `SA_RESTART`, user space sees `EINTR` both when a driver returns `-EINTR` and when it
//! returns `-ERESTARTSYS`, yet the guest must tell them apart to honour its caller's
//! `SA_RESTART`. So the signal is handled with `SA_RESTART`, and the handler catches the kernel
//! in the act of restarting.

use std::ffi::{c_int, c_long, c_void};
use std::time::Duration;

use devfile_protocol::ERESTART;
use nix::Result;
use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::time::TimeSpec;
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("vhost-devfile runs on x86-64 Linux only");

const SIGNAL: Signal = Signal::SIGUSR1;

/// A signal that arrives before the call has begun does nothing, so it is repeated.
const REPEAT: Duration = Duration::from_millis(5);

const SYSCALL_INSTRUCTION_LEN: i64 = 2;

// `syscall` leaves the address after it in rcx, which is cleared beforehand. That tells a
// thread that was moved back to the instruction from one that has yet to run it.
std::arch::global_asm!(
    ".globl devfile_syscall, devfile_syscall_instruction",
    ".hidden devfile_syscall, devfile_syscall_instruction",
    ".type devfile_syscall, @function",
    "devfile_syscall:",
    "mov rax, r9",
    "mov r10, rcx",
    "xor ecx, ecx",
    "devfile_syscall_instruction:",
    "syscall",
    "ret",
    ".size devfile_syscall, . - devfile_syscall",
);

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

/// Returns the kernel's result: a negated errno on failure, `-ERESTART` included.
///
/// # Safety
///
/// The call must be sound with these arguments.
pub unsafe fn syscall(number: c_long, [a, b, c, d, e]: [u64; 5]) -> i64 {
    #[cfg(feature = "fake-syscalls")]
    if let Some(result) = FAKE.get().and_then(|fake| fake(number, [a, b, c, d, e])) {
        return result;
    }
    // SAFETY: the stub clobbers only caller-saved registers; the caller answers for the rest.
    unsafe { devfile_syscall(a, b, c, d, e, number) }
}

extern "C" fn on_signal(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel gives an SA_SIGINFO handler both, for its use alone.
    let (info, context) = unsafe { (&*info, &mut *context.cast::<libc::ucontext_t>()) };
    let registers = &mut context.uc_mcontext.gregs;
    let instruction = &raw const devfile_syscall_instruction as i64;
    let next = instruction + SYSCALL_INSTRUCTION_LEN;
    if info.si_code == libc::SI_TIMER
        && registers[libc::REG_RIP as usize] == instruction
        && registers[libc::REG_RCX as usize] == next
    {
        registers[libc::REG_RIP as usize] = next;
        registers[libc::REG_RAX as usize] = -i64::from(ERESTART);
    }
}

/// Interrupts the [`syscall`]s of the thread that made it. Other calls restart by themselves.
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

    /// On the interrupted thread, no signal is left pending when this returns.
    pub fn stop(&mut self) {
        self.set(Expiration::OneShot(TimeSpec::new(0, 0)));
    }

    fn set(&mut self, expiration: Expiration) {
        // This fails only for an invalid timer or time.
        let _ = self.0.set(expiration, TimerSetTimeFlags::empty());
    }
}
