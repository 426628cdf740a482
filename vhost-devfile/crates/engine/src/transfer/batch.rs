// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Batches: many reads or writes in one request, for nodes that carry one message in each call.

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

fn single_transfer(len: u32) -> Transfer {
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

/// Waits for one message, then reads more while the file is readable and the reply has room for a
/// message of the largest size.
pub(super) fn read(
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
        let result = transfer::read_into(file, thread, &single_transfer(MAX_BATCHED), buffer);
        let len = match result.map(u32::try_from) {
            // A driver may report the full length of a message that it has truncated, as a tap
            // does.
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

/// Writes each message in turn, and carries on past one that the driver refuses. Returns the number
/// of bytes that the driver accepted or, if it accepted none, the last write's result.
pub(super) fn write(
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
        last = transfer::write_from(file, on_host, thread, &single_transfer(len), buffer);
        taken += last.unwrap_or(0).max(0);
        if thread.caller.is_cancelled() {
            break;
        }
    }
    if taken > 0 { Ok(taken) } else { last }
}
