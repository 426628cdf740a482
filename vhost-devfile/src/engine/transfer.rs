// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Replays read and write.

use std::ffi::c_long;

use devfile_protocol::{FILE_PREAD, MAX_SEGMENTS, Transfer};
use devfile_spec::model::Call;
use nix::Result;
use nix::errno::Errno;

use super::{File, Thread};
use crate::message::Message;
use crate::sys::file::fd_arg;
use crate::sys::interrupt::syscall;

/// One direction's system calls.
struct Calls {
    call: Call,
    spec_flag: u32,
    plain: c_long,
    positioned: c_long,
    vectored: c_long,
    vectored_positioned: c_long,
}

const READ: Calls = Calls {
    call: Call::Read,
    spec_flag: devfile_table::READ,
    plain: libc::SYS_read,
    positioned: libc::SYS_pread64,
    vectored: libc::SYS_readv,
    vectored_positioned: libc::SYS_preadv,
};

const WRITE: Calls = Calls {
    call: Call::Write,
    spec_flag: devfile_table::WRITE,
    plain: libc::SYS_write,
    positioned: libc::SYS_pwrite64,
    vectored: libc::SYS_writev,
    vectored_positioned: libc::SYS_pwritev,
};

pub fn read(file: &File, thread: &mut Thread, message: &mut Message) -> Result<i64> {
    let (transfer, buffer) = prepare(&READ, file, thread, message)?;
    message.need_room(transfer.valid as usize)?;
    let result = replay(&READ, file, thread, &transfer, buffer)?;
    let data = thread.scratch.bytes(buffer);
    message.put(&data[..usize::try_from(result).unwrap_or(0).min(data.len())])?;
    Ok(result)
}

pub fn write(
    file: &File,
    on_host: bool,
    thread: &mut Thread,
    message: &mut Message,
) -> Result<i64> {
    let (transfer, buffer) = prepare(&WRITE, file, thread, message)?;
    message.get_bytes(thread.scratch.bytes_mut(buffer))?;
    let mut rest = thread.scratch.bytes(buffer);
    // Many drivers take each segment for a write of its own.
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
    replay(&WRITE, file, thread, &transfer, buffer)
}

/// Sets up the buffer, and the segments that divide it.
fn prepare(
    calls: &Calls,
    file: &File,
    thread: &mut Thread,
    message: &mut Message,
) -> Result<(Transfer, usize)> {
    if file.spec().flags() & calls.spec_flag == 0 {
        return Err(Errno::EINVAL);
    }
    let transfer: Transfer = message.get()?;
    if transfer.nr_segments as usize > MAX_SEGMENTS {
        return Err(Errno::EPROTO);
    }
    if transfer.nr_segments > 0 {
        // ALSA takes the first segment's length for each of them.
        thread.scratch.wipe_rest();
    }
    let buffer = thread.scratch.add(transfer.len, transfer.valid)?;
    thread.segments.clear();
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
    Ok((transfer, buffer))
}

fn replay(
    calls: &Calls,
    file: &File,
    thread: &mut Thread,
    transfer: &Transfer,
    buffer: usize,
) -> Result<i64> {
    let positioned = file.abilities() & FILE_PREAD != 0;
    let (number, address, count) = if thread.segments.is_empty() {
        let number = if positioned {
            calls.positioned
        } else {
            calls.plain
        };
        (number, thread.scratch.address(buffer) as u64, transfer.len)
    } else {
        let number = if positioned {
            calls.vectored_positioned
        } else {
            calls.vectored
        };
        (
            number,
            thread.segments.as_ptr() as u64,
            transfer.nr_segments,
        )
    };
    let offset = transfer.offset.cast_unsigned();
    let arguments = [fd_arg(file.fd()), address, count.into(), offset, 0];
    // SAFETY: the buffer, or the segments that add up to it, span `len` bytes of scratch memory
    // or guard pages, and no reference to them is alive. The spec vouches that the data holds
    // no pointers.
    let run = || unsafe { syscall(number, arguments) };
    let data = Some((&mut thread.scratch, buffer));
    file.call(&thread.caller, calls.call, data, run)
}
