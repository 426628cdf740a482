// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest's mappings of one driver VM's pages.
//!
//! A mapping lasts from `MMAP` to `MUNMAP`, but its driver may take the pages back at any time, as
//! a GPU's does when it moves a buffer. The guest then asks for a refill when it next needs them.
//!
//! A *fill* is one round of asking the engine for a mapping's pages and putting them into the
//! window. The relay gives each fill a token, so that the driver VM can revoke the fill even before
//! the engine's answer has arrived.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use devfile_base::limits::MAX_RUNS;
use devfile_base::sys::Locked;
use devfile_control::queue::MapReply;
use devfile_protocol::link::{FEATURE_REVOKE, OP_DROP, OP_HOLD, OP_REHOLD, Rehold, Unhold};
use devfile_protocol::{self as wire, MAP_REVOCABLE};
use devfile_virtio::window::{Place, SessionWindows, limit_exceeded};
use nix::Result;
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use zerocopy::IntoBytes;

use crate::link::Link;
use crate::pages::{Claims, Pages};
use crate::revocations::Revocations;

/// How often a fill starts over because the driver has moved the pages while they were listed.
const MAX_ATTEMPTS: usize = 8;

struct Mapping {
    mmap: wire::Mmap,
    /// The engine's id for the mapping, once it has answered the first `HOLD`.
    id: Option<u32>,
    /// The token of the fill that is in the window or under way, or 0 if there is none.
    token: u32,
    is_in_window: bool,
    /// The driver VM has pinned the pages, and the guest's devices may reach them.
    has_pages: bool,
    /// A fill is under way. The guest sends one request at a time for each mapping.
    is_busy: bool,
}

#[derive(Default)]
struct Table {
    mappings: BTreeMap<Place, Mapping>,
    tokens: BTreeMap<u32, Place>,
    last_token: u32,
}

impl Table {
    fn idle(&mut self, place: Place) -> Result<&mut Mapping> {
        match self.mappings.get_mut(&place) {
            Some(mapping) if mapping.is_busy => Err(Errno::EBUSY),
            mapping => mapping.ok_or(Errno::ENOENT),
        }
    }

    fn end_fill(&mut self, place: Place) {
        if let Some(mapping) = self.mappings.get_mut(&place) {
            self.tokens.remove(&std::mem::take(&mut mapping.token));
            mapping.is_in_window = false;
        }
    }

    /// Gives the mapping a new token. Returns the engine's id for the mapping, and the token.
    fn begin_fill(&mut self, place: Place) -> Result<(Option<u32>, u32)> {
        let mapping = self.mappings.get_mut(&place).ok_or(Errno::ENOENT)?;
        while self.last_token == 0 || self.tokens.contains_key(&self.last_token) {
            self.last_token = self.last_token.wrapping_add(1);
        }
        mapping.token = self.last_token;
        self.tokens.insert(mapping.token, place);
        self.last_token = self.last_token.wrapping_add(1);
        Ok((mapping.id, mapping.token))
    }
}

pub struct Mappings {
    pub(crate) windows: SessionWindows<Claims>,
    revocations: Arc<Revocations>,
    /// Locked across requests to QEMU, but never while waiting for either VM.
    table: Mutex<Table>,
}

impl Mappings {
    pub fn new(windows: SessionWindows<Claims>, revocations: Arc<Revocations>) -> Arc<Self> {
        Arc::new(Self {
            windows,
            revocations,
            table: Mutex::default(),
        })
    }

    pub fn map(
        &self,
        link: &Link,
        handle: u32,
        mmap: &wire::Mmap,
        place: Place,
        room: usize,
    ) -> Result<MapReply> {
        // An unpatched QEMU would not wait for the pages to leave the guest's window before it
        // resets the driver VM. This error makes the guest use a shadow.
        if link.arena.is_in_ram() {
            return Err(Errno::EREMOTE);
        }
        {
            let mut table = self.table.locked();
            if table.mappings.len() >= MAX_RUNS {
                return Err(limit_exceeded());
            }
            let Entry::Vacant(entry) = table.mappings.entry(place) else {
                return Err(Errno::EEXIST);
            };
            entry.insert(Mapping {
                mmap: *mmap,
                id: None,
                token: 0,
                is_in_window: false,
                has_pages: false,
                is_busy: true,
            });
        }
        let reply = self.fill(link, handle, mmap, place, room);
        reply.inspect_err(|_| _ = self.unmap(link, place))
    }

    pub(crate) fn refill(&self, link: &Link, place: Place, room: usize) -> Result<MapReply> {
        let mmap = {
            let mut table = self.table.locked();
            self.empty(&mut table, place)?;
            let mapping = table.idle(place)?;
            mapping.is_busy = true;
            mapping.mmap
        };
        self.fill(link, 0, &mmap, place, room)
    }

    pub(crate) fn evict(&self, place: Place) -> Result<()> {
        self.empty(&mut self.table.locked(), place)
    }

    pub(crate) fn unmap(&self, link: &Link, place: Place) -> Result<()> {
        let mapping = {
            let mut table = self.table.locked();
            self.empty(&mut table, place)?;
            self.revocations.forget(place);
            table.mappings.remove(&place)
        };
        if let Some(id) = mapping.and_then(|mapping| mapping.id) {
            // If this fails, the driver VM releases the pages when the session ends.
            let _ = link.call(OP_DROP, 0, Unhold { id, reserved: 0 }.as_bytes(), 0);
        }
        Ok(())
    }

    /// Returns once the guest no longer uses the pages of the fill with this token. After an error
    /// it may still be using them.
    pub(crate) fn revoke(&self, token: u32) -> Result<()> {
        let place = {
            let mut table = self.table.locked();
            let Some(&place) = table.tokens.get(&token) else {
                return Ok(());
            };
            let mapping = table.mappings.get(&place).ok_or(Errno::ENOENT)?;
            if !mapping.is_in_window {
                table.end_fill(place);
                return Ok(());
            }
            if mapping.mmap.flags & MAP_REVOCABLE == 0 {
                log::warn!("a driver has moved a buffer that the guest maps: update its module");
                return Err(Errno::EOPNOTSUPP);
            }
            place
        };
        let is_given_up = self.revocations.announce(place);
        let mut table = self.table.locked();
        if !table.tokens.contains_key(&token) {
            return Ok(());
        }
        if is_given_up {
            self.windows.unmap(place)?;
        } else if table.mappings.get(&place).is_some_and(|it| !it.has_pages) {
            // The guest has not answered in time. If it is paused, it may touch the mapping before
            // it learns of the revocation. Mapping an empty file turns that access into a fault, on
            // which QEMU stops the vCPU. QEMU cannot stop a device's access in that way, so pinned
            // pages stay in the window until the guest asks for new ones.
            let nothing = memfd_create(c"revoked", MFdFlags::MFD_CLOEXEC)?;
            self.windows.cover(place, Some(nothing.as_fd()))?;
        }
        table.end_fill(place);
        Ok(())
    }

    /// Takes an idle mapping's pages out of the window.
    fn empty(&self, table: &mut Table, place: Place) -> Result<()> {
        table.idle(place)?;
        match self.windows.unmap(place) {
            Ok(_) | Err(Errno::ENOENT) => table.end_fill(place),
            Err(errno) => return Err(errno),
        }
        Ok(())
    }

    /// Gets the mapping's pages from the engine and maps them, retrying if they move. The caller
    /// must have marked the mapping as busy, and it is idle afterwards.
    fn fill(
        &self,
        link: &Link,
        handle: u32,
        mmap: &wire::Mmap,
        place: Place,
        room: usize,
    ) -> Result<MapReply> {
        let attempts = (0..MAX_ATTEMPTS).map(|_| self.try_fill(link, handle, mmap, place, room));
        let reply = attempts.flat_map(Result::transpose).next();
        let reply = reply.unwrap_or(Err(Errno::EAGAIN));
        let mut table = self.table.locked();
        if reply.is_err() {
            table.end_fill(place);
        }
        table
            .mappings
            .entry(place)
            .and_modify(|it| it.is_busy = false);
        let can_evict = mmap.flags & MAP_REVOCABLE != 0 && link.has(FEATURE_REVOKE);
        reply.map_err(|errno| match errno {
            Errno::ENOSPC if !can_evict => limit_exceeded(),
            _ => errno,
        })
    }

    /// One attempt at a fill. Returns `None` if the pages were revoked before they could be mapped.
    fn try_fill(
        &self,
        link: &Link,
        handle: u32,
        mmap: &wire::Mmap,
        place: Place,
        room: usize,
    ) -> Result<Option<MapReply>> {
        let (id, token) = self.table.locked().begin_fill(place)?;
        let (op, body) = match id {
            Some(id) => (OP_REHOLD, Rehold { id, token }.as_bytes().to_vec()),
            None => (OP_HOLD, [mmap.as_bytes(), token.as_bytes()].concat()),
        };
        let pages = Pages::hold(link, op, handle, &body, mmap.len)?;

        let mut table = self.table.locked();
        let mapping = table.mappings.get_mut(&place).ok_or(Errno::ENOENT)?;
        mapping.id = Some(pages.held.id);
        if mapping.token != token {
            return Ok(None);
        }
        let reply = pages.check_and_map(link, &self.windows, mmap, place, room)?;
        (mapping.is_in_window, mapping.has_pages) = (true, reply.has_pages);
        Ok(Some(reply))
    }
}
