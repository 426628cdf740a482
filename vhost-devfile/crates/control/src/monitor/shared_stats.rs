// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The counters that workers write and the supervisor reads, in a file that both map.
//!
//! A worker may be compromised. So the file's size is sealed, every field is atomic and may hold
//! any value, and the supervisor uses none as an index or a length.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Deref;
use std::os::fd::{AsFd, FromRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use devfile_base::sys;
use devfile_base::sys::{Mapping, kvm};
use devfile_protocol::{MAX_NODES, NAME_SIZE};
use nix::sys::mman::ProtFlags;
use zerocopy::FromZeros;

use super::OPERATIONS;
use super::histogram::Histogram;

/// How many distinct refusals are kept. A new one replaces the least recent.
const REFUSALS: usize = 32;

pub(crate) const KVM_COUNTERS: usize = size_of::<kvm::Stats>() / size_of::<u64>();

#[derive(FromZeros)]
#[repr(transparent)]
pub struct Counter(pub(super) AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    pub fn add(&self, value: u64) {
        self.0.fetch_add(value, Relaxed);
    }
}

/// A string in shared memory. It ends at the first NUL, or fills the array.
#[derive(FromZeros)]
#[repr(transparent)]
pub struct Text([AtomicU8; NAME_SIZE]);

/// Formats without allocating, and cuts off what does not fit.
pub(super) fn text(value: impl fmt::Display) -> [u8; NAME_SIZE] {
    let mut bytes = [0; NAME_SIZE];
    let _ = write!(&mut bytes[..], "{value}");
    bytes
}

impl Text {
    pub(super) fn bytes(&self) -> [u8; NAME_SIZE] {
        self.0.each_ref().map(|byte| byte.load(Relaxed))
    }

    pub(super) fn set(&self, bytes: &[u8; NAME_SIZE]) {
        for (to, from) in self.0.iter().zip(bytes) {
            to.store(*from, Relaxed);
        }
    }

    /// The text, escaped to printable ASCII.
    pub fn get(&self) -> String {
        let bytes = self.bytes().into_iter().take_while(|&byte| byte != 0);
        Vec::from_iter(bytes).escape_ascii().to_string()
    }
}

#[derive(FromZeros)]
#[repr(C, align(64))]
pub struct Operation {
    pub started: Counter,
    pub ended: Counter,
    pub failed: Counter,
    pub bytes: Counter,
    pub latency: Histogram,
}

/// The slot of one node. It is unused while its name is empty.
#[derive(FromZeros)]
#[repr(C)]
pub struct Node {
    pub name: Text,
    pub spec: Text,
    pub files: Counter,
    pub sharing: Text,
    /// This guest has the node, and no other can use it.
    pub held: Counter,
}

#[derive(FromZeros)]
#[repr(C)]
pub struct Refusal {
    pub node: Text,
    pub call: Text,
    pub errno: Counter,
    pub count: Counter,
    /// The value of [`SharedStats::refused`] after this refusal last occurred; 0 in an unused slot.
    pub last: Counter,
}

#[derive(FromZeros)]
#[repr(C)]
pub struct SharedStats {
    // These count from when the guest was added.
    pub operations: [Operation; OPERATIONS.len()],
    pub refused: Counter,
    pub refusals: [Refusal; REFUSALS],

    // Whether a QEMU is connected now.
    pub guest_connected: Counter,
    pub driver_vm_connected: Counter,

    // These describe the current session, which began when the guest driver started the device.
    pub started: Counter,
    /// An engine has listed its nodes.
    pub serving: Counter,
    pub nodes: [Node; MAX_NODES],
    pub files: Counter,
    pub mappings: Counter,
    pub mapped_bytes: Counter,
    /// Set while the calls go through KVM, where the counters above do not see them.
    pub through_kvm: Counter,
    /// The fields of [`devfile_base::sys::kvm::Stats`].
    pub kvm: [Counter; KVM_COUNTERS],
}

/// A mapping of a file that holds a [`SharedStats`].
pub struct MappedStats(Mapping);

impl MappedStats {
    /// Creates and maps the file in the supervisor. Also returns the file, to pass to the guest's
    /// workers.
    pub fn create() -> io::Result<(Self, File)> {
        let file = sys::file::sealed_memfd("devfile-status", size_of::<SharedStats>())?;
        Ok((Self::of(&file)?, file))
    }

    fn of(file: &File) -> io::Result<Self> {
        let (len, prot) = (
            size_of::<SharedStats>(),
            ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
        );
        Ok(Self(Mapping::of_file(
            file.as_fd(),
            0,
            len as u64,
            prot,
            true,
        )?))
    }
}

impl Deref for MappedStats {
    type Target = SharedStats;

    fn deref(&self) -> &SharedStats {
        // SAFETY: the mapping starts at a page, and its file cannot shrink. All fields are atomic
        // integers, so any bytes are valid and another process may change them.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

impl SharedStats {
    /// Maps the file that a worker has inherited from the supervisor.
    pub(super) fn adopt(fd: RawFd) -> io::Result<&'static Self> {
        // SAFETY: the supervisor left this file open for us, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        Ok(Box::leak(Box::new(MappedStats::of(&file)?)))
    }

    /// Statistics in private memory, which no other process sees.
    pub fn private() -> &'static Self {
        Box::leak(Box::new(Self::new_zeroed()))
    }

    pub(super) fn end_session(&self) {
        let counts = [&self.files, &self.mappings, &self.mapped_bytes];
        for gauge in counts.into_iter().chain([&self.started, &self.serving]) {
            gauge.set(0);
        }
        self.nodes.iter().for_each(|node| node.name.set(&text("")));
    }

    /// Resets the gauges after a worker has ended. A worker that is killed cannot do that itself.
    pub fn end_worker(&self) {
        self.end_session();
        self.through_kvm.set(0);
        self.guest_connected.set(0);
        self.driver_vm_connected.set(0);
        for operation in &self.operations {
            operation.ended.set(operation.started.get());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_cannot_resize_the_file() {
        let (_, file) = MappedStats::create().unwrap();
        for len in [0, 1 << 30] {
            let error = file.set_len(len).unwrap_err();
            assert_eq!(error.raw_os_error(), Some(libc::EPERM));
        }
    }
}
