// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The size of the machine's RAM, and the tuning of the C library's allocator.

use std::sync::LazyLock;

use nix::sys::sysinfo::sysinfo;

/// The machine's RAM in bytes.
pub static TOTAL: LazyLock<u64> = LazyLock::new(|| sysinfo().map_or(u64::MAX, |it| it.ram_total()));

/// Reads [`TOTAL`] and tunes the allocator. Call it before the process has a second thread or a
/// sandbox.
pub fn prepare() {
    LazyLock::force(&TOTAL);
    // glibc would reserve 64 MiB of address space for each thread, up to eight times the number
    // of CPUs. The data path allocates nothing, so its threads can share a few heaps.
    #[cfg(target_env = "gnu")]
    // SAFETY: no argument is a pointer, and no other thread is allocating.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 4)
    };
}
