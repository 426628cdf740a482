// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Kept memory, which a driver goes on using after a call has returned. A region of it is either
//! the guest's own pages, or a copy that the guest writes with `OP_STORE` and reads with
//! `OP_FETCH`.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use devfile_base::limits::{MAX_KEPT, MAX_KEPT_RUNS};
use devfile_base::sys::{Locked, Reserved, reserve};
use devfile_protocol::{self as wire, KEEP_READ, KEEP_WRITE};
use devfile_table::Table;
use devfile_virtio::message::{GuestPages, Message};
use devfile_virtio::{Blocked, MigrationBlocker};
use nix::Result;
use nix::errno::Errno;
use vm_memory::VolatileSlice;
use zerocopy::IntoBytes;

use crate::scratch::Scratch;

const PAGE: usize = 4096;

#[derive(Clone, Copy, Default)]
struct Cost {
    bytes: usize,
    vmas: usize,
}

/// What an engine on the host needs to give a driver the guest's own pages.
pub struct DirectMemory {
    pub pages: Arc<dyn GuestPages>,
    pub blocker: Arc<MigrationBlocker>,
}

impl DirectMemory {
    /// The error is `ENOMEM`, at which the guest tries a copy.
    fn block_migration(&self) -> Result<Blocked> {
        self.blocker.block().map_err(|_| {
            log::warn!("a driver cannot have the guest's own pages: QEMU will not block migration");
            Errno::ENOMEM
        })
    }
}

/// Makes one guest's regions, and enforces the limits on their total size.
pub(crate) struct KeptMemory {
    /// `None` in a driver VM: only an engine on the host can map the guest's pages.
    direct: Option<DirectMemory>,
    total: Mutex<Cost>,
    shrunk: Condvar,
}

/// One region's part of the total, which is given back on drop.
struct Charge(Arc<KeptMemory>, Cost);

impl Drop for Charge {
    fn drop(&mut self) {
        let mut total = self.0.total.locked();
        total.bytes -= self.1.bytes;
        total.vmas -= self.1.vmas;
        self.0.shrunk.notify_all();
    }
}

impl KeptMemory {
    pub(crate) fn new(direct: Option<DirectMemory>) -> Arc<Self> {
        Arc::new(Self {
            direct,
            total: Mutex::default(),
            shrunk: Condvar::new(),
        })
    }

    fn charge(self: &Arc<Self>, cost: Cost) -> Result<Charge> {
        let mut total = self.total.locked();
        if cost.bytes > MAX_KEPT - total.bytes || cost.vmas > MAX_KEPT_RUNS - total.vmas {
            log::warn!("refusing to keep memory past {MAX_KEPT} bytes or {MAX_KEPT_RUNS} runs");
            return Err(Errno::ENOMEM);
        }
        total.bytes += cost.bytes;
        total.vmas += cost.vmas;
        Ok(Charge(self.clone(), cost))
    }

    /// Waits until every file through which a driver can write the guest's pages is closed.
    pub(crate) fn wait_for_guest_pages(&self, timeout: Duration) {
        if self.direct.is_some() {
            let wait = self
                .shrunk
                .wait_timeout_while(self.total.locked(), timeout, |total| total.vmas > 0);
            if wait.is_ok_and(|(_, wait)| wait.timed_out()) {
                log::warn!("a driver still has pages of a guest that has been reset");
            }
        }
    }

    fn make_region(self: &Arc<Self>, keep: &wire::Keep, message: &mut Message) -> Result<Region> {
        let (len, page_offset) = (keep.len as usize, keep.page_offset as usize);
        if keep.region == 0 || page_offset >= PAGE || keep.flags & !(KEEP_READ | KEEP_WRITE) != 0 {
            return Err(Errno::EPROTO);
        }
        let bytes = (page_offset + len).next_multiple_of(PAGE);
        let is_writable = keep.flags & KEEP_WRITE != 0;
        let direct = (keep.nr_runs != 0).then(|| self.direct.as_ref().ok_or(Errno::EPROTO));
        let direct = direct.transpose()?;
        // This waits for QEMU, so it comes before the charge, for which a reset makes QEMU wait.
        let unlogged = direct.filter(|_| is_writable);
        let blocked = unlogged.map(DirectMemory::block_migration).transpose()?;
        // The guard page takes one more VMA. Charging first also bounds the list of runs below.
        let charge = self.charge(Cost {
            bytes,
            vmas: keep.nr_runs.max(1) as usize + 1,
        })?;
        let mut memory = Reserved::new(&reserve::KEPT, bytes)?;
        if let Some(DirectMemory { pages, .. }) = direct {
            let mut runs = vec![wire::Run::default(); keep.nr_runs as usize];
            message.get_bytes(runs.as_mut_bytes())?;
            let mut at = 0;
            pages.for_each_run(&runs, bytes as u64, &mut |fd, offset, len| {
                let len = usize::try_from(len).map_err(|_| Errno::EINVAL)?;
                memory.map(at, len, fd, offset, is_writable)?;
                at += len;
                Ok(())
            })?;
        } else {
            memory.fill_with_zeros()?;
        }
        Ok(Region {
            memory,
            page_offset,
            len: keep.len,
            is_direct: direct.is_some(),
            _blocked: blocked,
            _charge: charge,
        })
    }
}

pub(crate) struct Region {
    memory: Reserved,
    page_offset: usize,
    pub len: u32,
    /// The region maps the guest's own pages, and is not a copy.
    pub is_direct: bool,
    _blocked: Option<Blocked>,
    _charge: Charge,
}

impl Region {
    pub(crate) fn address(&self) -> u64 {
        (self.memory.address() + self.page_offset) as u64
    }

    fn part(&self, part: &wire::Region) -> Result<VolatileSlice<'_>> {
        let (offset, len) = (part.offset as usize, part.len as usize);
        let memory = self
            .memory
            .own_memory()
            .filter(|_| offset + len <= self.len as usize);
        memory
            .and_then(|memory| memory.subslice(self.page_offset + offset, len).ok())
            .ok_or(Errno::EPROTO)
    }
}

/// One file's regions, by the number that the guest has given them.
#[derive(Default)]
pub(crate) struct KeptRegions(Mutex<BTreeMap<u32, Arc<Region>>>);

impl KeptRegions {
    pub(crate) fn get(&self, region: u32) -> Result<Arc<Region>> {
        self.0.locked().get(&region).cloned().ok_or(Errno::ENOENT)
    }

    pub(crate) fn has_any(&self) -> bool {
        !self.0.locked().is_empty()
    }

    pub(crate) fn keep(
        &self,
        kept_memory: &Arc<KeptMemory>,
        spec: &Table,
        message: &mut Message,
    ) -> Result<i64> {
        let keep: wire::Keep = message.get()?;
        // No driver could get these pages, so they must not block migration.
        if keep.nr_runs != 0 && !spec.keeps_memory() {
            return Err(Errno::EPROTO);
        }
        let region = kept_memory.make_region(&keep, message)?;
        match self.0.locked().entry(keep.region) {
            Entry::Vacant(entry) => entry.insert(Arc::new(region)),
            Entry::Occupied(_) => return Err(Errno::EPROTO),
        };
        Ok(0)
    }

    pub(crate) fn unkeep(&self, part: &wire::Region) -> Result<i64> {
        let region = self.0.locked().remove(&part.region);
        region.map(|_| 0).ok_or(Errno::ENOENT)
    }

    pub(crate) fn store(&self, scratch: &mut Scratch, message: &mut Message) -> Result<i64> {
        let part: wire::Region = message.get()?;
        let region = self.get(part.region)?;
        let buffer = scratch.add(part.len, part.len)?;
        message.get_bytes(scratch.bytes_mut(buffer))?;
        region.part(&part)?.copy_from(scratch.bytes(buffer));
        Ok(0)
    }

    pub(crate) fn fetch(&self, scratch: &mut Scratch, message: &mut Message) -> Result<i64> {
        let part: wire::Region = message.get()?;
        let buffer = scratch.add(part.len, part.len)?;
        self.get(part.region)?
            .part(&part)?
            .copy_to(scratch.bytes_mut(buffer));
        message.put(scratch.bytes(buffer)).map(|()| 0)
    }
}
