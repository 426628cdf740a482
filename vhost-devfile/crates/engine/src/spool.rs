// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Spools: the buffers of reads and writes whose data does not travel with their request.
//!
//! The driver gets one system call with the whole buffer, as many take each call for a message.
//! The guest fills the buffer beforehand, or empties it afterwards, a piece at a time.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};

use devfile_base::limits::{MAX_SPOOL, MAX_SPOOLED};
use devfile_base::sys::{Claim, Locked, Quota, memory};
use devfile_protocol as wire;
use devfile_virtio::message::Message;
use nix::Result;
use nix::errno::Errno;

use crate::scratch::Guarded;
use crate::transfer::MAX_COPIED;

/// Any spool counts for this much, which bounds their number.
const LEAST_CHARGE: usize = 4 << 20;

/// The longest transfer. A third of a small machine leaves room for its driver's own two buffers.
pub fn max_len() -> u32 {
    u32::try_from(*memory::TOTAL / 3).map_or(MAX_SPOOL, |third| third.min(MAX_SPOOL))
}

/// Makes room for a read's spool. The read does this first, as it must not fail once it has taken data.
pub fn charge(size: u32) -> Result<Claim> {
    static SPOOLED: Quota = Quota::new(MAX_SPOOLED);
    // A few reads that wait with huge buffers must not fail the ordinary ones of other nodes.
    static LARGE: Quota = Quota::new(MAX_SPOOLED);
    if size > max_len() {
        return Err(Errno::EPROTO);
    }
    let quota = if size > MAX_COPIED { &LARGE } else { &SPOOLED };
    let claim = quota.claim(LEAST_CHARGE.max(size as usize));
    claim.ok_or(Errno::ENOMEM)
}

pub struct Spool {
    pub memory: Guarded,
    /// The bytes of `memory` that are data.
    pub size: u32,
    /// How many of those have crossed to or from the guest.
    pub moved: u32,
    pub _charge: Claim,
}

impl Spool {
    /// One that the guest has yet to fill.
    pub fn empty(size: u32) -> Result<Self> {
        // Unlike a read's, these take their memory whatever the driver does.
        static WRITTEN: LazyLock<Quota> = LazyLock::new(|| {
            Quota::new(
                usize::try_from(*memory::TOTAL / 2).map_or(MAX_SPOOLED, |it| it.min(MAX_SPOOLED)),
            )
        });
        if size > max_len() {
            return Err(Errno::EPROTO);
        }
        Ok(Self {
            _charge: WRITTEN
                .claim(LEAST_CHARGE.max(size as usize))
                .ok_or(Errno::ENOMEM)?,
            memory: Guarded::new(size as usize)?,
            size,
            moved: 0,
        })
    }

    /// Pieces come in order, so each byte crosses once.
    fn next_piece(&mut self, piece: &wire::Spool) -> Result<&mut [u8]> {
        let fits = piece.len <= self.size - self.moved;
        if !fits || (piece.size, piece.offset) != (self.size, self.moved) {
            return Err(Errno::EPROTO);
        }
        self.moved += piece.len;
        Ok(&mut self.memory.bytes_mut()[piece.offset as usize..self.moved as usize])
    }
}

/// One file's spools, by the id of their transfer. One that is in use is not in the map, so no
/// lock is held while a paused guest is waited for, and any failure drops it.
#[derive(Default)]
pub struct Spools(Mutex<BTreeMap<u64, Spool>>);

impl Spools {
    pub fn insert(&self, id: u64, spool: Spool) {
        self.0.locked().insert(id, spool);
    }

    /// An honest guest names an unknown spool only if the engine that had it has crashed.
    pub fn take(&self, id: u64) -> Result<Spool> {
        self.0.locked().remove(&id).ok_or(Errno::EIO)
    }

    pub fn write(&self, message: &mut Message) -> Result<i64> {
        let piece: wire::Spool = message.get()?;
        let mut spool = match piece.offset {
            0 => Spool::empty(piece.size)?,
            _ => self.take(piece.id)?,
        };
        message.get_bytes(spool.next_piece(&piece)?)?;
        self.insert(piece.id, spool);
        Ok(0)
    }

    pub fn read(&self, message: &mut Message) -> Result<i64> {
        let piece: wire::Spool = message.get()?;
        let mut spool = self.take(piece.id)?;
        message.put(&*spool.next_piece(&piece)?)?;
        if spool.moved < spool.size {
            self.insert(piece.id, spool);
        }
        Ok(0)
    }

    pub fn discard(&self, piece: &wire::Spool) -> i64 {
        drop(self.take(piece.id));
        0
    }
}
