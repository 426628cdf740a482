// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Memory that is shared with the daemon: a VM's RAM, or a window.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use devfile_protocol::PAGE_SIZE;
use nix::sys::memfd::{MFdFlags, memfd_create};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory, VolatileSlice};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A mapping, addressed from 0. An access outside it is the caller's bug, and panics.
pub struct Memory {
    region: MmapRegion,
    allocated: AtomicU64,
}

impl Memory {
    /// Makes a memfd and maps it.
    pub fn shared(size: u64) -> Result<Self> {
        let file = File::from(memfd_create("guest-ram", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(size)?;
        Self::from_file(file)
    }

    pub fn from_file(file: File) -> Result<Self> {
        let size = file.metadata()?.len().try_into()?;
        Ok(Self::new(MmapRegion::from_file(
            FileOffset::new(file, 0),
            size,
        )?))
    }

    /// Maps a part of shared memory again, addressed from 0.
    pub fn part(&self, address: u64, len: usize) -> Result<Self> {
        let file = self.file().context("the memory has no file")?.try_clone()?;
        let region = MmapRegion::from_file(FileOffset::new(file, address), len)?;
        Ok(Self::new(region))
    }

    pub fn anonymous(size: u64) -> Result<Self> {
        Ok(Self::new(MmapRegion::new(size.try_into()?)?))
    }

    fn new(region: MmapRegion) -> Self {
        // To QEMU, address 0 means "not set up", so a guest allocates nothing in the first page.
        let allocated = AtomicU64::new(PAGE_SIZE);
        Self { region, allocated }
    }

    pub fn size(&self) -> u64 {
        self.region.size() as u64
    }

    pub fn file(&self) -> Option<&File> {
        self.region.file_offset().map(FileOffset::file)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.region.as_ptr()
    }

    /// Returns the address of whole pages that have never been used. Nothing is ever freed.
    pub fn allocate(&self, len: u64) -> u64 {
        let len = len.next_multiple_of(PAGE_SIZE);
        let address = self.allocated.fetch_add(len, Ordering::Relaxed);
        assert!(address + len <= self.size(), "guest RAM is used up");
        address
    }

    fn slice(&self, address: u64, len: usize) -> VolatileSlice<'_> {
        usize::try_from(address)
            .ok()
            .and_then(|offset| self.region.get_slice(offset, len).ok())
            .unwrap_or_else(|| panic!("{address:#x}+{len:#x} is outside the memory"))
    }

    pub fn write<T: IntoBytes + Immutable + ?Sized>(&self, address: u64, value: &T) {
        let bytes = value.as_bytes();
        self.slice(address, bytes.len()).copy_from(bytes);
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> T {
        let mut value = T::new_zeroed();
        self.slice(address, size_of::<T>())
            .copy_to(value.as_mut_bytes());
        value
    }

    pub fn bytes(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.slice(address, len).copy_to(&mut bytes);
        bytes
    }

    /// Reads a ring's index or flags.
    pub fn load(&self, address: u64) -> u16 {
        let value = self.slice(address, 2).load(0, Ordering::Acquire);
        value.expect("ring fields are aligned")
    }

    /// Publishes a ring's index or flags.
    pub fn store(&self, address: u64, value: u16) {
        let stored = self.slice(address, 2).store(value, 0, Ordering::Release);
        stored.expect("ring fields are aligned");
    }
}
