// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Definitions shared with the BPF program. They mirror `bpf/events.h`, which documents them.

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

#[derive(Clone, Copy, Debug, PartialEq, TryFromBytes)]
#[repr(u32)]
#[allow(dead_code, reason = "the BPF program makes them")]
pub enum EventKind {
    Node,
    Close,
    Use,
    Enter,
    Exit,
    Read,
    Write,
    String,
    Pin,
    Fault,
    Take,
    Make,
    BytesBefore,
    BytesAfter,
}

#[derive(Clone, Copy, TryFromBytes)]
#[repr(C)]
pub struct Event {
    pub kind: EventKind,
    pub thread: u32,
    pub a: u64,
    pub b: u64,
    pub c: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, IntoBytes, Immutable)]
#[repr(u32)]
pub enum Convention {
    CopyFrom,
    CopyTo,
    GetUser,
    PutUser,
    Scan,
    StringCopy,
    StringScan,
    Iovecs,
    FromIter,
    ToIter,
    PageFromIter,
    PageToIter,
    Pin,
    PinUnlocked,
    Take,
    Make,
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq, IntoBytes, Immutable)]
#[repr(C)]
pub struct ProbeSite {
    pub convention: Convention,
    pub width: u32,
}
