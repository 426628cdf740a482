// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The engine's side of the guest's mappings: it maps each one itself, and has the link module hold
//! the pages.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use devfile_base::sys::{Locked, Mapping};
use devfile_engine::File;
use devfile_engine::sharing::TurnGuard;
use devfile_protocol::{self as wire, link};
use nix::Result;
use nix::errno::Errno;

use super::LinkNode;

/// The engine's mapping of the device. Drivers count their mappings, so it lasts as long as the
/// guest's mapping, even while no pages are held.
struct Mapped {
    mapping: Mapping,
    mmap: wire::Mmap,
    /// `HOLD_IO` or 0.
    flags: u32,
    /// The link module's id for the hold on the mapping's pages.
    hold: Option<u32>,
    _turn_guard: Option<TurnGuard>,
}

pub type Pages = (link::Held, Vec<link::Run>);

impl Mapped {
    fn drop_hold(&mut self, link: &LinkNode) -> Result<()> {
        self.hold.take().map_or(Ok(()), |id| link.drop_hold(id))
    }

    fn hold(&mut self, link: &LinkNode, id: u32, token: u32) -> Result<Pages> {
        let found = link.hold(&self.mapping, &self.mmap, self.flags, token);
        if matches!(found, Err(Errno::EREMOTE)) {
            log::warn!(
                "the guest gets at most a copy of a PCI BAR: for the BAR itself, use the KVM \
                 extension, or serve this device from the host"
            );
        }
        let (held, runs) = found?;
        self.hold = Some(held.id);
        Ok((link::Held { id, ..held }, runs))
    }
}

#[derive(Default)]
pub struct Holds {
    mappings: Mutex<BTreeMap<u32, Arc<Mutex<Mapped>>>>,
    next_id: AtomicU32,
}

impl Holds {
    pub fn map(
        &self,
        link: &LinkNode,
        file: &File,
        mmap: &wire::Mmap,
        flags: u32,
        token: u32,
    ) -> Result<Pages> {
        file.check_mappable(mmap.offset)?;
        let mut mapped = Mapped {
            _turn_guard: file.keep_turn()?,
            mapping: file.map(mmap)?,
            mmap: *mmap,
            flags,
            hold: None,
        };
        let id = loop {
            let id = self.next_id.fetch_add(1, Ordering::Relaxed);
            if !self.mappings.locked().contains_key(&id) {
                break id;
            }
        };
        let pages = mapped.hold(link, id, token)?;
        self.mappings.locked().insert(id, Arc::new(mapped.into()));
        Ok(pages)
    }

    /// Replaces the hold with one on the mapping's current pages. The relay has already removed the
    /// old pages from the guest's window.
    pub fn hold_again(&self, link: &LinkNode, again: link::Rehold) -> Result<Pages> {
        let mapped = self.mappings.locked().get(&again.id).cloned();
        let mapped = mapped.ok_or(Errno::ENOENT)?;
        let mut mapped = mapped.locked();
        mapped.drop_hold(link)?;
        mapped.hold(link, again.id, again.token)
    }

    pub fn unmap(&self, link: &LinkNode, id: u32) -> Result<()> {
        let mapped = self.mappings.locked().remove(&id).ok_or(Errno::ENOENT)?;
        mapped.locked().drop_hold(link)
    }
}
