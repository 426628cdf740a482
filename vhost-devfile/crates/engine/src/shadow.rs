// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Shadows, for mappings that cannot be put in a window. The engine keeps the real mapping, and the
//! guest keeps a copy of the pages that its programs touch.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use devfile_base::limits::{MAX_SHADOWED, MAX_SHADOWS};
use devfile_base::sys::revocable::RevocableMapping;
use devfile_base::sys::{Claim, Locked, Quota};
use devfile_protocol::{self as wire, MAX_SHADOW_PIECE};
use devfile_virtio::message::Message;
use nix::Result;
use nix::errno::Errno;

use crate::File;
use crate::sharing::TurnGuard;

struct Shadow {
    memory: RevocableMapping,
    _turn_guard: Option<TurnGuard>,
    _claims: (Claim, Claim),
}

/// One file's shadows, by the id that the guest has given them.
#[derive(Default)]
pub(crate) struct Shadows(Mutex<BTreeMap<u32, Arc<Shadow>>>);

pub(crate) fn open(file: &File, request: &wire::Shadow) -> Result<i64> {
    static SHADOWS: Quota = Quota::new(MAX_SHADOWS);
    static BYTES: Quota = Quota::new(MAX_SHADOWED);
    // These are kept apart, so that a program's anonymous memory cannot crowd out devices' buffers.
    static ANONYMOUS_BYTES: Quota = Quota::new(MAX_SHADOWED);
    file.check_mappable(request.offset)?;
    let is_anonymous = file.spec().flags() & devfile_table::ANONYMOUS != 0;
    if file.spec().sync_points().is_empty() && !is_anonymous {
        return Err(Errno::ENODEV);
    }
    let len = usize::try_from(request.len).map_err(|_| Errno::ENOMEM)?;
    let bytes = if is_anonymous {
        &ANONYMOUS_BYTES
    } else {
        &BYTES
    };
    let claims = SHADOWS.claim(1).zip(bytes.claim(len));
    let (claims, turn_guard) = (claims.ok_or(Errno::ENOMEM)?, file.keep_turn()?);
    let memory = file.map(&wire::Mmap {
        offset: request.offset,
        len: request.len,
        // Map a private mapping read-only. The guest keeps its own copies of the pages that it
        // writes, and copies made here would count against no limit. It does so for an anonymous
        // mapping too, where even a read of shared memory would allocate a page here.
        flags: match request.flags & wire::MAP_SHARED == 0 || is_anonymous {
            true => wire::MAP_READ,
            false => request.flags,
        },
        ..wire::Mmap::default()
    })?;
    match file.shadows.0.locked().entry(request.id) {
        Entry::Occupied(_) => return Err(Errno::EPROTO),
        Entry::Vacant(entry) => entry.insert(Arc::new(Shadow {
            memory: RevocableMapping(memory),
            _turn_guard: turn_guard,
            _claims: claims,
        })),
    };
    Ok(0)
}

/// The ranges in which `new` differs from `old`. Only these are written back, because the driver
/// may be writing the bytes in between.
fn changes(old: &[u8], new: &[u8]) -> Vec<Range<usize>> {
    let mut parts: Vec<Range<usize>> = Vec::new();
    for index in (0..new.len()).filter(|&index| old[index] != new[index]) {
        match parts.last_mut() {
            Some(last) if last.end == index => last.end += 1,
            _ => parts.push(index..index + 1),
        }
    }
    parts
}

impl Shadows {
    /// Reads a request for a piece of a shadow. Returns the shadow, and the piece's offset and
    /// length.
    fn piece(&self, message: &mut Message) -> Result<(Arc<Shadow>, usize, usize)> {
        let piece: wire::Shadow = message.get()?;
        let shadow = self.0.locked().get(&piece.id).cloned();
        match (piece.offset.try_into(), piece.len.try_into()) {
            (Ok(offset), Ok(len @ ..=MAX_SHADOW_PIECE)) => {
                Ok((shadow.ok_or(Errno::ENOENT)?, offset, len))
            }
            _ => Err(Errno::EPROTO),
        }
    }

    pub(crate) fn read(&self, message: &mut Message) -> Result<i64> {
        let (shadow, offset, len) = self.piece(message)?;
        let mut bytes = vec![0; len];
        shadow.memory.read(offset, &mut bytes)?;
        message.put(&bytes[..]).map(|()| 0)
    }

    pub(crate) fn write(&self, message: &mut Message) -> Result<i64> {
        let (shadow, offset, len) = self.piece(message)?;
        let mut bytes = vec![0; 2 * len];
        message.get_bytes(&mut bytes)?;
        let (old, new) = bytes.split_at(len);
        let written = shadow.memory.write(offset, new, &changes(old, new));
        written.map(|()| 0)
    }

    pub(crate) fn close(&self, request: &wire::Shadow) -> Result<i64> {
        let shadow = self.0.locked().remove(&request.id);
        shadow.map(|_| 0).ok_or(Errno::ENOENT)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_bytes_that_differ_are_changes() {
        assert_eq!(super::changes(b"abcdef", b"XbcYZf"), [0..1, 3..5]);
    }
}
