// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The protocol between the relay and a driver VM. The first part mirrors `virtio_devfile_link.h`.
//! The rest describes the arena, which only the relay and the engine use.

use crate::{MAX_NODES, NAME_SIZE};

shared_with_c! {
    const DEFAULT_ID: u32 = 61;
    const MAGIC: u32 = 0x4b4c_4644;

    const QUEUE_SESSION: usize = 0;
    const QUEUE_DOORBELL: usize = 1;
    const DOORBELLS: usize = 3;
    const QUEUE_CHANNEL: usize = 4;
    const CHANNELS: usize = 2;
    const CONFIG_KVM_PORT: usize = 16;

    const OP_START: u16 = 64;
    const OP_WAIT: u16 = 65;
    const OP_STOP: u16 = 66;
    const OP_REVOKE: u16 = 67;
    const MAX_RUNS: usize = 49152;
    const RAM_ARENA_SIZE: usize = 0x400_0000;
    const RAM_ARENA_RUNS: usize = 1024;
    const HOLD_WRITE: u32 = 0x1;
    const HOLD_IO: u32 = 0x2;
    const HOLD_PINNED: u32 = 0x4;

    const CALL_TAKE: u8 = 0;
    const CALL_READ: u8 = 1;
    const CALL_WRITE: u8 = 2;
    const CALL_COMPLETE: u8 = 3;
    const CALL_QUIET: u8 = 0x1;
    const CALL_TAKEN: i32 = 0x1;
    const CALL_MORE: i32 = 0x2;
    const MAX_CALL_LEN: usize = 131_072;

    const IOC_TYPE: u32 = 0xdf;
    const IOC_START: u64 = 0xdf00;
    const IOC_DOORBELL: u64 = 0xdf01;
    const IOC_HOLD: u64 = 0xc028_df02;
    const IOC_DROP: u64 = 0xdf03;
    const IOC_CALL: u64 = 0xc030_df04;

    struct Run = run {
        address: u64,
        len: u64,
    }

    struct Hold = hold {
        address: u64,
        len: u64,
        runs: u64,
        nr_runs: u32,
        flags: u32,
        id: u32,
        cache: u32,
    }

    struct Call = call {
        address: u64,
        grant: u64,
        len: u32,
        offset: u32,
        used: u32,
        poll_ns: u32,
        readable: u32,
        writable: u32,
        reserved: u32,
        channel: u16,
        op: u8,
        flags: u8,
    }
}

/// A feature in [`Hello`] and its answer: KVM serves the guest's event and request queues.
pub const FEATURE_KVM: u64 = 1;
/// A feature: [`OP_SEAT`], [`OP_REPORT`] and [`Bind::sharing_size`] are supported.
pub const FEATURE_SHARING: u64 = 2;
/// A feature: reports carry checkpoints, and [`OP_RESTORE`] and [`NOT_BEGUN`] are supported.
pub const FEATURE_REATTACH: u64 = 4;
/// A feature: holds have tokens, and [`OP_REVOKE`] and [`OP_REHOLD`] are supported.
pub const FEATURE_REVOKE: u64 = 0x10_0000;

/// The relay writes this value where a request's reply goes, and the engine overwrites it before
/// the call has any effect. After a crash, it shows which calls were never begun.
pub const NOT_BEGUN: i64 = i64::MIN;

pub const MAX_CHECKPOINT: usize = 4 << 20;

pub const CHANNEL_EVENT: u16 = 0;
pub const CHANNEL_REQUEST: u16 = 1;

// Operations on the arena's control ring. Each comment starts with the request's body, if it has
// one.

/// [`Hello`]; answered with [`crate::Hello`].
pub const OP_HELLO: u16 = 96;
/// Answered with a [`Description`] of each node.
pub const OP_DESCRIBE: u16 = 97;
/// [`Bind`], followed by a compiled spec, its attributes, its related patterns, the node's
/// sharing policy in JSON, and to the end of the request its settings. Each attribute, pattern and
/// setting ends with a NUL. Answered with the node's identity.
pub const OP_BIND: u16 = 98;
/// [`crate::Mmap`], and with [`FEATURE_REVOKE`] a token; answered with [`Held`] and its [`Run`]s.
pub const OP_HOLD: u16 = 99;
/// [`Unhold`]: releases a mapping's pages.
pub const OP_DROP: u16 = 100;
pub const OP_PING: u16 = 101;
/// [`Kind`], followed by a compiled spec.
pub const OP_KIND: u16 = 102;
/// Answered once the last answer to [`OP_DESCRIBE`] is out of date.
pub const OP_WATCH: u16 = 103;
/// [`Seat`]: sets the guest's priority. Answered once the foreground has switched accordingly.
pub const OP_SEAT: u16 = 104;
/// [`Known`]; answered with a newer [`Report`], followed by a checkpoint if the engine can make
/// one.
pub const OP_REPORT: u16 = 105;
/// The previous engine's checkpoint, or nothing if it made none. Restores the guest's files.
pub const OP_RESTORE: u16 = 106;
/// [`Rehold`]: finds the pages that a mapping has now. Answered as [`OP_HOLD`] is.
pub const OP_REHOLD: u16 = 112;

// How a node was chosen: by a path, by a USB device's ids, or through another node's spec.
pub const ORIGIN_PATH: u32 = 0;
pub const ORIGIN_USB: u32 = 1;
pub const ORIGIN_RELATED: u32 = 2;

/// A description's flag: the node's reports are also the events of an input device.
pub const NODE_RAW_INPUT: u32 = 1;

wire_structs! {
    struct Hello {
        version: u32,
        notify: u32,
        features: u64,
    }

    /// What the relay needs to choose a spec.
    struct Description {
        key: u32,
        origin: u32,
        major: u32,
        minor: u32,
        name: [u8; NAME_SIZE],
        subsystem: [u8; 28],
        flags: u32,
        path: [u8; 256],
    }

    struct Bind {
        key: u32,
        node: u32,
        size: u32,
        attributes_size: u32,
        related_size: u32,
        sharing_size: u32,
    }

    /// The guest's priority on shared devices.
    struct Seat {
        guest: u64,
        weight: u32,
        foreground: u32,
    }

    /// The sequence number of the last report that the relay has received.
    struct Known {
        sequence: u64,
    }

    /// The ids of the nodes that the guest holds. `chords` counts how often a chord has brought the
    /// guest to the foreground.
    struct Report {
        sequence: u64,
        chords: u32,
        nr_held: u32,
        held: [u32; MAX_NODES],
    }

    struct Kind {
        size: u32,
        reserved: u32,
    }

    /// The answer to [`OP_HOLD`]. `flags` is [`HOLD_PINNED`] or 0.
    struct Held {
        id: u32,
        cache: u32,
        nr_runs: u32,
        flags: u32,
    }

    struct Rehold {
        id: u32,
        token: u32,
    }

    struct Unhold {
        id: u32,
        reserved: u32,
    }
}

/// Where a split ring lies in the arena.
#[derive(Clone, Copy, Debug)]
pub struct RingLayout {
    pub size: u16,
    pub descriptors: usize,
    pub available: usize,
    pub used: usize,
}

const fn ring_at(start: usize, size: u16) -> RingLayout {
    RingLayout {
        size,
        descriptors: start,
        available: start + 0x8000,
        used: start + 0xa000,
    }
}

/// The control, event and request rings, in the order of their doorbells.
pub const RINGS: [RingLayout; DOORBELLS] = [
    ring_at(0, 256),
    ring_at(0x1_0000, 128),
    ring_at(0x2_0000, 2048),
];

/// The offset after the rings. The relay allocates chains' data from here to the end of the arena.
pub const ARENA_DATA: usize = 0x3_0000;
