// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The records of a trace, and the trace file. The file has a line that names the format, followed
//! by one JSON record on each line.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use devfile_spec::{Spec, input};
use serde::{Deserialize, Serialize};

use crate::ranges::span;

const FIRST_LINE: &str = "devfile-spec trace 1";

/// Identifies an open file within one trace.
pub type FileId = u64;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// Comes before the first use of an open node.
    Open(FileId, Node),
    /// The first `read`, `write` or `mmap` of the file that succeeded.
    Use(FileId, Operation),
    Ioctl(Call),
    /// The last record. If `lost` is not 0, that many events were dropped and the trace is
    /// incomplete.
    End {
        lost: u64,
        /// The traced program failed, so it may not have made all of its calls.
        #[serde(default)]
        failed: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    /// Empty if the node has no subsystem.
    pub subsystem: String,
    pub major: u32,
    pub minor: u32,
    /// The user named this node with `--device`.
    pub named: bool,
}

impl Node {
    pub fn matches(&self, spec: &Spec) -> bool {
        spec.matches(&self.subsystem, &self.name, self.major, self.minor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Read,
    Write,
    Mmap,
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Mmap => "mmap",
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Call {
    pub file: FileId,
    pub cmd: u32,
    pub arg: u64,
    /// The caller has the 32-bit ABI.
    pub compat: bool,
    /// The ioctl's return value, or a negative errno.
    pub result: i64,
    /// The driver's accesses to the caller's memory, in order.
    pub accesses: Vec<Access>,
    /// The descriptors that the driver looked up.
    pub taken: Vec<i32>,
    /// The descriptors that the driver installed, and their files.
    pub made: Vec<(i32, FileId)>,
    /// The argument's bytes at entry, followed by the bytes that the driver read.
    pub before: Vec<Chunk>,
    /// The bytes that the driver wrote, followed by the argument's bytes at exit.
    pub after: Vec<Chunk>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub kind: Kind,
    pub address: u64,
    pub len: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Read,
    Write,
    /// A pin covers whole pages, which the driver may go on using after the call.
    PinToRead,
    PinToWrite,
}

impl Access {
    pub fn new(kind: Kind, address: u64, len: u64) -> Self {
        Self { kind, address, len }
    }

    pub fn range(&self) -> Range<u64> {
        span(self.address, self.len)
    }

    pub fn is_pin(&self) -> bool {
        matches!(self.kind, Kind::PinToRead | Kind::PinToWrite)
    }
}

/// A captured range of the caller's memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub address: u64,
    #[serde(with = "hex")]
    pub bytes: Vec<u8>,
}

impl Chunk {
    pub fn range(&self) -> Range<u64> {
        span(self.address, self.bytes.len() as u64)
    }

    /// Copies the part of this chunk that overlaps `memory`, which stands for the bytes at
    /// `address`.
    fn copy_into(&self, address: u64, memory: &mut [u8]) {
        let skip = |by: u64| usize::try_from(by).unwrap_or(usize::MAX);
        let from = self.bytes.get(skip(address.saturating_sub(self.address))..);
        let to = memory.get_mut(skip(self.address.saturating_sub(address))..);
        if let Some((from, to)) = from.zip(to) {
            let len = from.len().min(to.len());
            to[..len].copy_from_slice(&from[..len]);
        }
    }
}

impl Call {
    pub fn succeeded(&self) -> bool {
        self.result >= 0
    }

    pub fn ranges(&self, kind: Kind) -> impl Iterator<Item = Range<u64>> {
        let of_kind = self.accesses.iter().filter(move |a| a.kind == kind);
        of_kind.map(Access::range)
    }

    /// The caller's memory at entry. Bytes that were not captured read as 0.
    pub fn bytes_before(&self, address: u64, len: u32) -> Vec<u8> {
        let mut memory = vec![0; len as usize];
        for chunk in self.before.iter().rev() {
            chunk.copy_into(address, &mut memory);
        }
        memory
    }

    pub fn bytes_after(&self, address: u64, len: u32) -> Vec<u8> {
        let mut memory = self.bytes_before(address, len);
        for chunk in &self.after {
            chunk.copy_into(address, &mut memory);
        }
        memory
    }

    /// The `len` bytes at `address`, at entry and at exit.
    pub fn before_and_after(&self, address: u64, len: u32) -> [Vec<u8>; 2] {
        [Self::bytes_before, Self::bytes_after].map(|bytes| bytes(self, address, len))
    }

    /// Whether the byte at `address` was captured as it was at entry.
    pub fn has_byte_before(&self, address: u64) -> bool {
        self.before.iter().any(|c| c.range().contains(&address))
    }
}

pub struct Writer<W>(W);

impl<W: Write> Writer<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        writeln!(out, "{FIRST_LINE}")?;
        Ok(Self(out))
    }

    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        serde_json::to_writer(&mut self.0, record)?;
        writeln!(self.0)?;
        match record {
            Record::End { .. } => self.0.flush(),
            _ => Ok(()),
        }
    }
}

/// Passes each record of a file to `each`.
pub fn read(path: &Path, each: &mut dyn FnMut(Record)) -> Result<()> {
    let name = path.display();
    let unreadable = || format!("cannot read the trace {name}");
    let mut file = BufReader::new(input::open(path).with_context(unreadable)?);
    let mut first = Vec::new();
    let mut start = file.by_ref().take(2 * FIRST_LINE.len() as u64);
    start
        .read_until(b'\n', &mut first)
        .with_context(unreadable)?;
    let first = String::from_utf8_lossy(&first);
    ensure!(
        first.trim_start_matches('\u{feff}').trim() == FIRST_LINE,
        "{name}: not a trace of this release: make one with `devfile-spec trace`"
    );

    let mut ended = false;
    for (line, number) in file.lines().zip(2..) {
        let line = line.with_context(unreadable)?;
        if line.trim().is_empty() {
            continue;
        }
        let Ok(record) = serde_json::from_str(&line) else {
            bail!("{name}:{number}: the record is damaged: trace the program again");
        };
        ended = matches!(record, Record::End { .. });
        each(record);
    }
    ensure!(
        ended,
        "{name}: the trace was cut short: trace the program again"
    );
    Ok(())
}
