// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Many reads or writes in one request, for nodes that carry one message in each.

use devfile_base::sys;
use devfile_protocol::{Batched, MAX_BATCHED, Transfer, padded};
use devfile_virtio::message::Message;
use nix::Result;
use nix::errno::Errno;

use crate::{File, Thread, transfer};

const HEAD: usize = size_of::<Batched>();

fn check(batch: &Transfer) -> Result<usize> {
    let is_plain = batch.nr_segments == 0 && batch.valid == batch.len;
    is_plain.then_some(batch.len as usize).ok_or(Errno::EPROTO)
}

fn one(len: u32) -> Transfer {
    Transfer {
        len,
        valid: len,
        ..Transfer::default()
    }
}

fn is_readable(file: &File) -> bool {
    let wanted = libc::POLLIN.cast_unsigned();
    sys::file::poll(file.fd(), wanted).is_ok_and(|events| events & wanted != 0)
}

/// Waits for one message, and takes as many more as are there and sure to fit.
pub fn read(
    file: &File,
    thread: &mut Thread,
    message: &mut Message,
    batch: &Transfer,
) -> Result<i64> {
    let most = HEAD + MAX_BATCHED as usize;
    let last_start = check(batch)?.checked_sub(most).ok_or(Errno::EPROTO)?;
    message.need_room(batch.len as usize)?;
    let buffer = thread.scratch.add(MAX_BATCHED, MAX_BATCHED)?;
    let mut used = 0;
    while used == 0 || (used <= last_start && is_readable(file)) {
        let result = transfer::read_into(file, thread, &one(MAX_BATCHED), buffer);
        let len = match result.map(u32::try_from) {
            // A tap reports the whole length of a frame that it has cut short.
            Ok(Ok(len @ 1..)) => len.min(MAX_BATCHED),
            _ if used == 0 => return result,
            _ => break,
        };
        message.put(&Batched { len, reserved: 0 })?;
        message.put(&thread.scratch.bytes(buffer)[..len as usize])?;
        message.put_padding()?;
        used += HEAD + padded(len as usize);
    }
    used.try_into().map_err(|_| Errno::EOVERFLOW)
}

/// A message that is refused holds up no other. Returns the bytes that the driver has taken, or
/// if there are none, the last failure.
pub fn write(
    file: &File,
    on_host: bool,
    thread: &mut Thread,
    message: &mut Message,
    batch: &Transfer,
) -> Result<i64> {
    let (mut left, mut taken, mut last) = (check(batch)?, 0, Ok(0));
    while left > 0 {
        let len = message.get::<Batched>()?.len;
        let rest = left.checked_sub(HEAD + padded(len as usize));
        left = rest.filter(|_| len <= MAX_BATCHED).ok_or(Errno::EPROTO)?;
        thread.scratch.clear();
        let buffer = thread.scratch.add(len, len)?;
        message.get_bytes(thread.scratch.bytes_mut(buffer))?;
        message.skip_padding();
        last = transfer::write_from(file, on_host, thread, &one(len), buffer);
        taken += last.unwrap_or(0).max(0);
        if thread.caller.is_cancelled() {
            break;
        }
    }
    if taken > 0 { Ok(taken) } else { last }
}
