// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The interruptible system call on arm64.

use devfile_protocol::ERESTART;

const INSTRUCTION_LEN: u64 = 4;

std::arch::global_asm!(
    ".globl devfile_syscall, devfile_syscall_instruction",
    ".hidden devfile_syscall, devfile_syscall_instruction",
    ".type devfile_syscall, @function",
    ".balign 4",
    "devfile_syscall:",
    "mov x8, x5",
    "devfile_syscall_instruction:",
    "svc #0",
    "ret",
    ".size devfile_syscall, . - devfile_syscall",
);

/// Makes the stub return `-ERESTART`, if the kernel is about to restart its call.
///
/// `svc` changes no register, so a thread that the kernel has moved back to it looks like one that
/// has yet to run it. A signal at that one instruction thus ends a call that was never entered,
/// which `-ERESTART` allows. Waiting for a second signal instead would run a SCSI command twice.
pub(super) fn end_restarted_call(context: &mut libc::mcontext_t) {
    let instruction = &raw const super::devfile_syscall_instruction as u64;
    if context.pc == instruction {
        context.pc += INSTRUCTION_LEN;
        context.regs[0] = (-i64::from(ERESTART)).cast_unsigned();
    }
}
