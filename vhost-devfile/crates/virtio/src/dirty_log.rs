// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tells QEMU which of a VM's pages this process writes while the VM is being migrated or saved.
//!
//! `vm-memory` calls [`Bitmap::mark_dirty`] after each write. `vhost-user-backend` has a bitmap for
//! this too, but it takes a lock and clones an `Arc` at each access, even with no migration.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use devfile_base::sys::Locked;
use vhost_user_backend::bitmap::{AtomicBitmapMmap, BitmapReplace, MemRegionBitmap, MmapLogReg};
use vm_memory::bitmap::{Bitmap, RefSlice, WithBitmapSlice};
use vm_memory::mmap::NewBitmap;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::Ram;

/// vhost-user's log has one bit for each this many bytes of guest address space.
const LOG_PAGE_SIZE: u64 = 4096;

/// QEMU's log, and the part of the guest's address space that one region of RAM has in it.
#[derive(Debug)]
pub struct RegionLog {
    log: Arc<MmapLogReg>,
    start: u64,
    len: u64,
}

impl MemRegionBitmap for RegionLog {
    fn new<R: GuestMemoryRegion>(region: &R, log: Arc<MmapLogReg>) -> io::Result<Self> {
        // This fails unless the log covers the whole region, so no index below is out of bounds.
        AtomicBitmapMmap::new(region, log.clone())?;
        let (start, len) = (region.start_addr().0, region.len());
        Ok(Self { log, start, len })
    }
}

impl RegionLog {
    /// Each byte of the log that the range's pages are in, with their bits in it.
    fn bits(&self, offset: usize, len: usize) -> impl Iterator<Item = (usize, u8)> {
        let end = (offset.saturating_add(len) as u64).min(self.len);
        let page = |offset| (self.start + offset) / LOG_PAGE_SIZE;
        let pages = ((offset as u64) < end).then(|| (page(offset as u64), page(end - 1)));
        pages.into_iter().flat_map(|(first, last)| {
            (first / 8..=last / 8).filter_map(move |byte| {
                let from_first = u8::MAX << first.saturating_sub(8 * byte);
                let up_to_last = u8::MAX >> (8 * byte + 7).saturating_sub(last);
                Some((byte.try_into().ok()?, from_first & up_to_last))
            })
        })
    }
}

#[derive(Debug, Default)]
struct Shared {
    /// Whether `log` is set. While it is not, a write costs only this load.
    is_on: AtomicBool,
    log: Mutex<Option<RegionLog>>,
}

/// The bitmap of one region of a VM's RAM.
#[derive(Clone, Debug, Default)]
pub struct DirtyLog(Arc<Shared>);

impl DirtyLog {
    fn set(&self, new: Option<RegionLog>) {
        let mut log = self.0.log.locked();
        self.0.is_on.store(new.is_some(), Ordering::SeqCst);
        *log = new;
    }
}

impl<'a> WithBitmapSlice<'a> for DirtyLog {
    type S = RefSlice<'a, Self>;
}

impl Bitmap for DirtyLog {
    #[inline]
    fn mark_dirty(&self, offset: usize, len: usize) {
        if self.0.is_on.load(Ordering::SeqCst)
            && let Some(region) = &*self.0.log.locked()
        {
            for (byte, bits) in region.bits(offset, len) {
                // QEMU must see the new data once it sees the bits.
                region.log[byte].fetch_or(bits, Ordering::Release);
            }
        }
    }

    fn dirty_at(&self, offset: usize) -> bool {
        self.0.log.locked().as_ref().is_some_and(|region| {
            let mut bits = region.bits(offset, 1);
            bits.any(|(byte, bit)| region.log[byte].load(Ordering::Relaxed) & bit != 0)
        })
    }

    #[inline]
    fn slice_at(&self, offset: usize) -> RefSlice<'_, Self> {
        RefSlice::new(self, offset)
    }
}

impl NewBitmap for DirtyLog {
    fn with_len(_len: usize) -> Self {
        Self::default()
    }
}

impl BitmapReplace for DirtyLog {
    type InnerBitmap = RegionLog;

    fn replace(&self, log: RegionLog) {
        self.set(Some(log));
    }
}

/// Passes QEMU's log from one memory map to the next. QEMU does not send the log again when the map
/// changes during a migration, as it does when the guest reboots. It removes regions before it adds
/// any, so a map in between may have no region to hold the log.
#[derive(Default)]
pub(crate) struct CurrentLog(Option<Arc<MmapLogReg>>);

impl CurrentLog {
    pub(crate) fn carry_over(&mut self, old: &Ram, new: &Ram) -> io::Result<()> {
        let log_of = |bitmap: &DirtyLog| Some(bitmap.0.log.locked().as_ref()?.log.clone());
        let latest = old.iter().find_map(|region| log_of((**region).bitmap()));
        self.0 = latest.or(self.0.take());
        let Some(log) = &self.0 else {
            return Ok(());
        };
        for region in new.iter() {
            (**region)
                .bitmap()
                .replace(RegionLog::new(region, log.clone())?);
        }
        Ok(())
    }

    pub(crate) fn stop(&mut self, ram: &Ram) {
        self.0 = None;
        ram.iter().for_each(|region| (**region).bitmap().set(None));
    }
}
