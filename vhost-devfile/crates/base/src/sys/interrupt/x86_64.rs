// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The interruptible system call on x86-64.

use devfile_protocol::ERESTART;
use libc::{REG_RAX, REG_RCX, REG_RIP};

const SYSCALL_INSTRUCTION_LEN: i64 = 2;

// The stub clears rcx, and `syscall` sets it to the address of the next instruction. So rcx tells a
// thread that the kernel has moved back to `syscall` from one that has yet to run it.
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

/// Makes the stub return `-ERESTART`, if the kernel is about to restart its call.
pub(super) fn end_restarted_call(context: &mut libc::mcontext_t) {
    let registers = &mut context.gregs;
    let instruction = &raw const super::devfile_syscall_instruction as i64;
    let next = instruction + SYSCALL_INSTRUCTION_LEN;
    if registers[REG_RIP as usize] == instruction && registers[REG_RCX as usize] == next {
        registers[REG_RIP as usize] = next;
        registers[REG_RAX as usize] = -i64::from(ERESTART);
    }
}
