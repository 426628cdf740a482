// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Reads the running kernel's code through `/proc/kcore`.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use zerocopy::FromBytes;

/// Functions are read in address order, so one large read serves many of them.
const READ_AHEAD: u64 = 256 << 10;
/// Room for the ELF header and a few hundred segments.
const HEADERS_SIZE: usize = 32 << 10;

#[derive(FromBytes)]
#[repr(C)]
struct ElfHeader {
    _before: [u8; 32],
    segments_offset: usize,
    _between: [u8; 16],
    segment_count: u16,
}

#[derive(FromBytes)]
#[repr(C)]
struct Segment {
    kind: u32,
    _flags: u32,
    offset: u64,
    address: u64,
    _physical: u64,
    size: u64,
    _rest: [u64; 2],
}

pub struct Kcore {
    file: File,
    segments: Vec<Segment>,
    cached: Range<u64>,
    cache: Vec<u8>,
}

impl Kcore {
    pub fn open() -> Result<Self> {
        let mut headers = vec![0; HEADERS_SIZE];
        let file = File::open("/proc/kcore")
            .and_then(|file| file.read_exact_at(&mut headers, 0).map(|()| file))
            .context("cannot read /proc/kcore: run as root, on a kernel that is not locked down")?;
        let segments = segments(&headers).context("/proc/kcore has an unknown format")?;
        Ok(Self {
            file,
            segments,
            cached: 0..0,
            cache: Vec::new(),
        })
    }

    /// Returns fewer than `len` bytes if the range passes the end of a segment.
    pub fn read(&mut self, address: u64, len: u64) -> Result<&[u8]> {
        if address < self.cached.start || address.saturating_add(len) > self.cached.end {
            let within = |s: &&Segment| address.wrapping_sub(s.address) < s.size;
            let Some(segment) = self.segments.iter().find(within) else {
                return Ok(&[]);
            };
            let skip = address - segment.address;
            let size = len.max(READ_AHEAD).min(segment.size - skip);
            self.cache.resize(size.try_into()?, 0);
            let read = self
                .file
                .read_exact_at(&mut self.cache, segment.offset + skip);
            read.context("cannot read /proc/kcore")?;
            self.cached = address..address + size;
        }
        let rest = &self.cache[usize::try_from(address - self.cached.start)?..];
        Ok(&rest[..rest.len().min(len.try_into()?)])
    }
}

fn segments(headers: &[u8]) -> Option<Vec<Segment>> {
    let (header, _) = ElfHeader::read_from_prefix(headers).ok()?;
    let table = headers
        .get(header.segments_offset..)?
        .chunks_exact(size_of::<Segment>());
    let all = table.take(header.segment_count.into());
    let all = all.filter_map(|bytes| Segment::read_from_bytes(bytes).ok());
    Some(
        all.filter(|segment| segment.kind == libc::PT_LOAD)
            .collect(),
    )
}
