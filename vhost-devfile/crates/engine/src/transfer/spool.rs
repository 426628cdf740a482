// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Spools: the buffers of reads and writes whose data does not travel with their request.
//!
//! The driver gets one system call with the whole buffer, because many drivers treat each call as
//! one message. The guest fills the buffer beforehand, or empties it afterwards, a piece at a time.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};

use devfile_base::limits::{MAX_SPOOL, MAX_SPOOLED};
use devfile_base::sys::{Claim, Locked, Quota, memory};
use devfile_protocol as wire;
use devfile_virtio::message::Message;
use nix::Result;
use nix::errno::Errno;

use super::MAX_COPIED;
use crate::scratch::Guarded;

/// Every spool is charged at least this much, which bounds the number of spools.
const LEAST_CHARGE: usize = 4 << 20;

/// The length of the longest transfer. On a small machine it is a third of the memory, which leaves
/// room for two buffers of that size in the driver.
pub(crate) fn max_len() -> u32 {
    u32::try_from(*memory::TOTAL / 3).map_or(MAX_SPOOL, |third| third.min(MAX_SPOOL))
}

/// Reserves quota for a read's spool. A read does this before it calls the driver, because a
/// failure after that would lose the data.
pub(crate) fn charge(size: u32) -> Result<Claim> {
    static SPOOLED: Quota = Quota::new(MAX_SPOOLED);
    // Large reads have a separate quota, so that a few that block with huge buffers cannot make
    // ordinary reads of other nodes fail.
    static LARGE: Quota = Quota::new(MAX_SPOOLED);
    if size > max_len() {
        return Err(Errno::EPROTO);
    }
    let quota = if size > MAX_COPIED { &LARGE } else { &SPOOLED };
    let claim = quota.claim(LEAST_CHARGE.max(size as usize));
    claim.ok_or(Errno::ENOMEM)
}

pub(crate) struct Spool {
    pub memory: Guarded,
    /// How many bytes of `memory` hold data.
    pub size: u32,
    /// How many bytes of the data have been sent to or received from the guest.
    pub moved: u32,
    pub _charge: Claim,
}

impl Spool {
    /// Makes a write's spool, which the guest has yet to fill.
    pub(crate) fn empty(size: u32) -> Result<Self> {
        // Writes have a quota that depends on the machine's memory. Unlike a read's spool, a
        // write's becomes resident whatever the driver does.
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

    /// The memory for the next piece. Pieces must come in order, so that each byte crosses once.
    fn next_piece(&mut self, piece: &wire::Spool) -> Result<&mut [u8]> {
        let fits = piece.len <= self.size - self.moved;
        if !fits || (piece.size, piece.offset) != (self.size, self.moved) {
            return Err(Errno::EPROTO);
        }
        self.moved += piece.len;
        Ok(&mut self.memory.bytes_mut()[piece.offset as usize..self.moved as usize])
    }
}

/// One file's spools, by the id of their transfer. A spool is taken out of the map while it is in
/// use. So no mutex is held while the engine waits for a paused guest, and any failure frees the
/// spool.
#[derive(Default)]
pub(crate) struct Spools(Mutex<BTreeMap<u64, Spool>>);

impl Spools {
    pub(crate) fn insert(&self, id: u64, spool: Spool) {
        self.0.locked().insert(id, spool);
    }

    /// Fails with `EIO` for an unknown spool. A correct guest names one only after the engine that
    /// had the spool has crashed.
    pub(crate) fn take(&self, id: u64) -> Result<Spool> {
        self.0.locked().remove(&id).ok_or(Errno::EIO)
    }

    pub(crate) fn write(&self, message: &mut Message) -> Result<i64> {
        let piece: wire::Spool = message.get()?;
        let mut spool = match piece.offset {
            0 => Spool::empty(piece.size)?,
            _ => self.take(piece.id)?,
        };
        message.get_bytes(spool.next_piece(&piece)?)?;
        self.insert(piece.id, spool);
        Ok(0)
    }

    pub(crate) fn read(&self, message: &mut Message) -> Result<i64> {
        let piece: wire::Spool = message.get()?;
        let mut spool = self.take(piece.id)?;
        message.put(&*spool.next_piece(&piece)?)?;
        if spool.moved < spool.size {
            self.insert(piece.id, spool);
        }
        Ok(0)
    }

    pub(crate) fn discard(&self, piece: &wire::Spool) -> i64 {
        drop(self.take(piece.id));
        0
    }
}
