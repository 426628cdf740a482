// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Limits on the resources that one guest can make the daemon use.

/// Calls in flight. Each can occupy a thread.
pub const MAX_CALLS: u32 = 256;

/// Control requests in flight: a `WATCH`, and mappings being made or removed.
pub const MAX_CONTROL_CALLS: u32 = 16;

/// Bytes that one request carries.
pub const MAX_TRANSFER: u32 = 8 << 20;

/// Bytes in the readable or the writable part of a chain: a transfer, plus its headers and lists.
pub const MAX_PART: usize = MAX_TRANSFER as usize + (64 << 10);

/// Bytes in one read or write that goes through a spool: an 8K frame at eight bytes a pixel.
pub const MAX_SPOOL: u32 = 256 << 20;

/// Total size of the spools in each of three groups: ordinary reads, very large reads, and writes.
/// A spool counts in full even before a driver has filled it.
pub const MAX_SPOOLED: usize = 2 << 30;

pub const MAX_FILES: usize = 4096;

/// A worker's `RLIMIT_NOFILE`. It covers the guest's open files, closed files that calls in flight
/// still use, and the worker's own descriptors.
pub const MAX_DESCRIPTORS: usize = 2 * MAX_FILES;

/// Threads in one process. A guest that resets its device over and over could otherwise leave
/// any number of them blocked in a driver.
pub(crate) const MAX_THREADS: usize = 1024;

/// Guest threads that have a file open whose driver ties state to the opening thread.
pub const MAX_OPENERS: usize = 256;

/// Bytes of kept memory, which drivers go on using after a call: 32 frames of 4K video.
pub const MAX_KEPT: usize = 1 << 30;

/// Runs of guest pages in kept memory. Each run costs the engine a VMA.
pub const MAX_KEPT_RUNS: usize = 40_960;

/// Bytes mapped into the windows.
pub const MAX_MAPPED: u64 = 8 << 30;

/// Runs of pages in the windows. Each costs QEMU a VMA, and `vm.max_map_count` can be 65,530.
pub const MAX_RUNS: usize = devfile_protocol::link::MAX_RUNS;

/// Shadows: mappings whose contents the guest has as a copy. Each costs the engine a VMA.
pub const MAX_SHADOWS: usize = 4096;

/// Bytes in all shadows. Reading a page can make the driver allocate it.
pub const MAX_SHADOWED: usize = 8 << 30;

/// Guests of one daemon.
pub const MAX_GUESTS: usize = 64;

/// Bytes in one context: the saved calls that restore a guest's settings on one node.
pub const MAX_CONTEXT: usize = 512 << 10;

/// Global names that a guest has made on one node.
pub const MAX_NAMES: usize = 65_536;
