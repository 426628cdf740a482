// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Replays reads and writes. The data travels with the request, unless the request is a [`batch`]
//! or uses a [`spool`].

mod batch;
pub(crate) mod spool;

use std::ffi::c_long;

use devfile_base::sys::file::{fd_arg, fsync};
use devfile_base::sys::interrupt::syscall;
use devfile_base::sys::negated;
use devfile_protocol::{
    FILE_PREAD, MAX_SEGMENTS, TRANSFER_BATCH, TRANSFER_SPOOL, TRANSFER_SYNC, Transfer,
};
use devfile_table::model::Call;
use devfile_virtio::message::Message;
use nix::Result;
use nix::errno::Errno;

use self::spool::Spool;
use crate::scratch::Guarded;
use crate::{File, Thread};

/// A spooled read up to this size uses the thread's scratch area. Most such reads return too little
/// to need a spool, and copying the others is cheaper than making a mapping for each read.
const MAX_COPIED: u32 = 1 << 20;

/// The system calls for reading, or those for writing.
struct Syscalls {
    call: Call,
    spec_flag: u32,
    plain: c_long,
    positioned: c_long,
    vectored: c_long,
    vectored_positioned: c_long,
}

const READ: Syscalls = Syscalls {
    call: Call::Read,
    spec_flag: devfile_table::READ,
    plain: libc::SYS_read,
    positioned: libc::SYS_pread64,
    vectored: libc::SYS_readv,
    vectored_positioned: libc::SYS_preadv,
};

const WRITE: Syscalls = Syscalls {
    call: Call::Write,
    spec_flag: devfile_table::WRITE,
    plain: libc::SYS_write,
    positioned: libc::SYS_pwrite64,
    vectored: libc::SYS_writev,
    vectored_positioned: libc::SYS_pwritev,
};

pub(crate) fn read(file: &File, thread: &mut Thread, message: &mut Message) -> Result<i64> {
    let transfer = begin(&READ, file, thread, message)?;
    if transfer.flags & TRANSFER_BATCH != 0 {
        return batch::read(file, thread, message, &transfer);
    }
    if transfer.flags & TRANSFER_SPOOL != 0 {
        return read_to_spool(file, thread, message, &transfer);
    }
    let buffer = prepare(&transfer, None, thread, message)?;
    message.need_room(transfer.valid as usize)?;
    let result = read_into(file, thread, &transfer, buffer)?;
    let data = thread.scratch.bytes(buffer);
    message.put(&data[..usize::try_from(result).unwrap_or(0).min(data.len())])?;
    Ok(result)
}

/// Puts as much of the data in the reply as fits, and keeps the rest in a spool of the file.
fn read_to_spool(
    file: &File,
    thread: &mut Thread,
    message: &mut Message,
    transfer: &Transfer,
) -> Result<i64> {
    let charge = spool::charge(transfer.len)?;
    let dedicated = (transfer.len > MAX_COPIED).then(|| Guarded::new(transfer.valid as usize));
    let buffer = prepare(transfer, dedicated.transpose()?, thread, message)?;
    let result = read_into(file, thread, transfer, buffer)?;
    let size = u32::try_from(result).unwrap_or(0).min(transfer.valid);
    let moved = size.min(message.room().try_into().unwrap_or(u32::MAX));
    message.put(&thread.scratch.bytes(buffer)[..moved as usize])?;
    if moved < size {
        let spool = Spool {
            memory: thread.scratch.detach(buffer, size as usize)?,
            size,
            moved,
            _charge: charge,
        };
        file.spools.insert(message.header.id, spool);
    }
    Ok(result)
}

fn write_from_spool(
    file: &File,
    on_host: bool,
    thread: &mut Thread,
    message: &mut Message,
    transfer: &Transfer,
) -> Result<i64> {
    let mut spool = match transfer.valid {
        // A write without valid bytes has sent no piece, so it has no spool yet.
        0 => Spool::empty(0)?,
        _ => file.spools.take(message.header.id)?,
    };
    let sizes = [spool.size, spool.moved].map(|size| size as usize);
    let is_full = sizes == [spool.memory.bytes_mut().len(); 2];
    if !is_full || spool.size != transfer.valid || transfer.len > spool::max_len() {
        return Err(Errno::EPROTO);
    }
    let buffer = prepare(transfer, Some(spool.memory), thread, message)?;
    write_from(file, on_host, thread, transfer, buffer)
}

pub(crate) fn write(
    file: &File,
    on_host: bool,
    thread: &mut Thread,
    message: &mut Message,
) -> Result<i64> {
    let transfer = begin(&WRITE, file, thread, message)?;
    if transfer.flags & TRANSFER_BATCH != 0 {
        return batch::write(file, on_host, thread, message, &transfer);
    }
    if transfer.flags & TRANSFER_SPOOL != 0 {
        return write_from_spool(file, on_host, thread, message, &transfer);
    }
    let buffer = prepare(&transfer, None, thread, message)?;
    message.get_bytes(thread.scratch.bytes_mut(buffer))?;
    write_from(file, on_host, thread, &transfer, buffer)
}

fn read_into(file: &File, thread: &mut Thread, transfer: &Transfer, buffer: usize) -> Result<i64> {
    replay(&READ, file, thread, transfer, buffer)
}

fn write_from(
    file: &File,
    on_host: bool,
    thread: &mut Thread,
    transfer: &Transfer,
    buffer: usize,
) -> Result<i64> {
    let mut rest = thread.scratch.bytes(buffer);
    // Check each segment separately, because many drivers treat each as a write of its own.
    for len in thread
        .segments
        .iter()
        .map(|segment| segment.iov_len)
        .chain([usize::MAX])
    {
        let (segment, after) = rest.split_at(len.min(rest.len()));
        file.spec()
            .check_write(segment, on_host)
            .map_err(Errno::from_raw)?;
        rest = after;
    }
    replay(&WRITE, file, thread, transfer, buffer)
}

/// Reads and validates the request's `Transfer`.
fn begin(
    syscalls: &Syscalls,
    file: &File,
    thread: &mut Thread,
    message: &mut Message,
) -> Result<Transfer> {
    if file.spec().flags() & syscalls.spec_flag == 0 {
        return Err(Errno::EINVAL);
    }
    let transfer: Transfer = message.get()?;
    let has_known_flags = match transfer.flags {
        0 | TRANSFER_BATCH | TRANSFER_SPOOL => true,
        flags => flags == TRANSFER_SYNC && syscalls.call == Call::Write,
    };
    if !has_known_flags
        || transfer.valid > transfer.len
        || transfer.nr_segments as usize > MAX_SEGMENTS
    {
        return Err(Errno::EPROTO);
    }
    thread.segments.clear();
    Ok(transfer)
}

/// Sets up the buffer and the segments that divide it, and returns the buffer's index. The buffer
/// is `dedicated` if that is given, and otherwise scratch memory.
fn prepare(
    transfer: &Transfer,
    dedicated: Option<Guarded>,
    thread: &mut Thread,
    message: &mut Message,
) -> Result<usize> {
    if transfer.nr_segments > 0 {
        // A driver may run past a segment: ALSA, for example, uses the first segment's length for
        // all.
        thread.scratch.wipe_rest();
    }
    let buffer = match dedicated {
        Some(memory) => thread.scratch.adopt(memory),
        None => thread.scratch.add(transfer.len, transfer.valid)?,
    };
    let mut total = 0;
    for _ in 0..transfer.nr_segments {
        let iov_len = message.get::<u32>()? as usize;
        let iov_base = thread.scratch.address(buffer).wrapping_add(total).cast();
        thread.segments.push(libc::iovec { iov_base, iov_len });
        total += iov_len;
    }
    if transfer.nr_segments > 0 && total != transfer.len as usize {
        return Err(Errno::EPROTO);
    }
    message.skip_padding();
    Ok(buffer)
}

fn replay(
    syscalls: &Syscalls,
    file: &File,
    thread: &mut Thread,
    transfer: &Transfer,
    buffer: usize,
) -> Result<i64> {
    let positioned = file.abilities() & FILE_PREAD != 0;
    let (number, address, count) = if thread.segments.is_empty() {
        let number = if positioned {
            syscalls.positioned
        } else {
            syscalls.plain
        };
        (number, thread.scratch.address(buffer) as u64, transfer.len)
    } else {
        let number = if positioned {
            syscalls.vectored_positioned
        } else {
            syscalls.vectored
        };
        (
            number,
            thread.segments.as_ptr() as u64,
            transfer.nr_segments,
        )
    };
    let offset = transfer.offset.cast_unsigned();
    let arguments = [fd_arg(file.fd()), address, count.into(), offset, 0];
    // SAFETY: the buffer, or the segments that add up to it, span `len` bytes of scratch memory or
    // guard pages, to which no Rust reference is alive. According to the spec, the data holds no
    // pointers.
    let call = || unsafe { syscall(number, arguments) };
    let run = || match call() {
        written @ 1.. if transfer.flags == TRANSFER_SYNC => match fsync(file.fd(), true) {
            0 => written,
            // The data has been written, so an interrupted sync must not restart the call.
            _ => negated(Errno::EIO),
        },
        result => result,
    };
    let data = Some((&mut thread.scratch, buffer, &thread.segments[..]));
    file.call(&thread.caller, syscalls.call, data, run)
}
