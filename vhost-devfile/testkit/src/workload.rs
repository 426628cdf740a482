// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The operations that are measured, each sent as the guest's driver would send it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use devfile_protocol::{
    Buffer, Ioctl, OP_IOCTL, OP_READ, PAGE_SIZE, QUEUE_REQUEST, Reply, Request,
};
use zerocopy::IntoBytes;

use crate::ring::Descriptor;
use crate::{Guest, Segment, whole_transfer};

/// `RNDGETENTCNT`, which writes an int at the start of its argument and ignores the rest. Both
/// ioctl workloads use it under different specs, so they differ only in the work of forwarding.
pub const FLAT_IOCTL: u32 = 0x8004_5200;

/// The size of the flat argument, and of the nested one's buffers together.
pub const IOCTL_BYTES: usize = 96;

const HEADER: &str = "struct flat { char bytes[96]; };
struct message { short address, flags; unsigned len; char *data; };
struct transfer { int result; unsigned count; struct message *messages; };
";
const SPEC_START: &str = "spec work
include <linux/random.h>
include \"work.h\"
ioctl RNDGETENTCNT: inout ";
const FLAT_RULE: &str = "struct flat misdeclared\n";
/// The argument has the shape of an `I2C_RDWR` that reads a register.
const NESTED_RULE: &str = "struct transfer misdeclared {
    messages: in struct message[count] {
        if flags & 1 { data: inout bytes[len] } else { data: in bytes[len] }
    }
}
";

const MEGABYTE: u32 = 1 << 20;
const PAGE: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    /// Reads one byte of /dev/zero.
    Byte,
    /// Reads 1 MiB of `node`, into contiguous memory or into pages of which no two are adjacent.
    Megabyte {
        node: &'static str,
        scattered: bool,
    },
    FlatIoctl,
    NestedIoctl,
}

impl Workload {
    pub fn node(self) -> &'static str {
        match self {
            Self::Byte => "/dev/zero",
            Self::Megabyte { node, .. } => node,
            Self::FlatIoctl | Self::NestedIoctl => "/dev/urandom",
        }
    }

    /// Writes the spec for this workload and returns its path, unless a built-in spec will do.
    pub(crate) fn write_spec(self, directory: &Path) -> Result<Option<PathBuf>> {
        let rule = match self {
            Self::FlatIoctl => FLAT_RULE,
            Self::NestedIoctl => NESTED_RULE,
            _ => return Ok(None),
        };
        let path = directory.join("work.spec");
        fs::write(directory.join("work.h"), HEADER)?;
        fs::write(&path, [SPEC_START, rule].concat())?;
        Ok(Some(path))
    }
}

/// A call whose memory has been laid out, so that repeating it allocates nothing.
pub(crate) struct PreparedCall {
    op: u16,
    handle: u32,
    body: Vec<u8>,
    table: u64,
    chain: Vec<Segment>,
    result: i64,
    reply_len: u32,
}

fn read_body(len: u32) -> Vec<u8> {
    whole_transfer(len).as_bytes().to_vec()
}

/// Each buffer is a whole number of 8-byte words, so none needs padding.
fn ioctl_body(buffers: &[&[u64]]) -> Result<Vec<u8>> {
    let ioctl = Ioctl {
        arg: PAGE_SIZE,
        cmd: FLAT_IOCTL,
        nr_buffers: buffers.len().try_into()?,
        ..Ioctl::default()
    };
    let mut body = ioctl.as_bytes().to_vec();
    for words in buffers {
        let len = size_of_val(*words).try_into()?;
        body.extend(Buffer { len, valid: len }.as_bytes());
    }
    let data = buffers.concat();
    ensure!(size_of_val(&data[..]) == IOCTL_BYTES, "the sizes differ");
    body.extend(data.as_bytes());
    Ok(body)
}

impl PreparedCall {
    pub fn new(workload: Workload, guest: &Guest, handle: u32) -> Result<Self> {
        // An ioctl's reply has a length for each buffer, padded, and the bytes that come back.
        let (op, body, inline_len, result) = match workload {
            Workload::Byte => (OP_READ, read_body(1), 1, 1),
            Workload::Megabyte { .. } => (OP_READ, read_body(MEGABYTE), 0, MEGABYTE),
            Workload::FlatIoctl => (OP_IOCTL, ioctl_body(&[&[0; 12]])?, 8 + 96, 0),
            Workload::NestedIoctl => {
                let (pointer, read) = (PAGE_SIZE, 1 << 16);
                let transfer = [2 << 32, pointer];
                let messages = [8 << 32, pointer, 40 << 32 | read, pointer];
                let body = ioctl_body(&[&transfer, &messages, &[0], &[0; 5]])?;
                (OP_IOCTL, body, 16 + 16 + 40, 0)
            }
        };

        let memory = &guest.device.memory;
        let segment = |len: u32, room: u32, writable| Segment {
            address: memory.allocate(room.into()),
            len,
            writable,
        };
        let request_len = u32::try_from(size_of::<Request>() + body.len())?;
        let reply_len = u32::try_from(size_of::<Reply>())? + inline_len;
        let mut chain = vec![
            segment(request_len, PAGE, false),
            segment(reply_len, PAGE, true),
        ];
        match workload {
            Workload::Megabyte {
                scattered: true, ..
            } => chain.extend((0..MEGABYTE / PAGE).map(|_| segment(PAGE, 2 * PAGE, true))),
            Workload::Megabyte { .. } => chain.push(segment(MEGABYTE, MEGABYTE, true)),
            _ => {}
        }
        Ok(Self {
            op,
            handle,
            body,
            table: memory.allocate((chain.len() * size_of::<Descriptor>()) as u64),
            reply_len: chain[1..].iter().map(|segment| segment.len).sum(),
            chain,
            result: result.into(),
        })
    }

    pub fn run(&self, guest: &mut Guest) -> Result<()> {
        let request = guest.request(self.op, self.handle);
        let (memory, start) = (&guest.device.memory, self.chain[0].address);
        memory.write(start, &request);
        memory.write(start + size_of::<Request>() as u64, &self.body[..]);
        let queue = &mut guest.device.queues[QUEUE_REQUEST];
        let ticket = queue.send_chain_through(self.table, &self.chain)?;
        let used = queue.wait(ticket)?;
        let Reply { result } = memory.read(ticket.reply);
        ensure!(
            (result, used) == (self.result, self.reply_len),
            "the call gave {result}, in {used} bytes"
        );
        Ok(())
    }
}
