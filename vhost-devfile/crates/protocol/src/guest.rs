// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The protocol between a guest and the daemon. It mirrors `virtio_devfile.h`.

shared_with_c! {
    const DEFAULT_ID: u32 = 60;
    const MAGIC: u32 = 0x4c49_4644;
    const VERSION: u32 = 1;

    const F_GUEST: u32 = 0;
    const F_LINK: u32 = 1;
    const F_WINDOW_STATE: u32 = 2;
    const CONFIG_WINDOW_STATE: usize = 16;
    const FAULT_PENDING: u64 = 0x1;
    const FAULT_LOST: u64 = 0x2;
    const FAULT_RO: u64 = 0x4;

    const STATE_DOWN: u32 = 0;
    const STATE_UP: u32 = 1;

    const QUEUE_CONTROL: usize = 0;
    const QUEUE_EVENT: usize = 1;
    const QUEUE_REQUEST: usize = 2;
    const MAX_QUEUES: usize = 18;

    const WINDOW_RW: u32 = 0;
    const WINDOW_RO: u32 = 1;

    const OP_HELLO: u16 = 1;
    const OP_NODES: u16 = 2;
    const OP_SPEC: u16 = 3;
    const OP_WATCH: u16 = 4;
    const OP_MMAP: u16 = 5;
    const OP_MUNMAP: u16 = 6;
    const OP_KIND: u16 = 7;
    const OP_IDENTITY: u16 = 8;
    const OP_EVICT: u16 = 9;
    const OP_REFILL: u16 = 10;
    const OP_REVOKED: u16 = 11;

    const OP_OPEN: u16 = 32;
    const OP_RELEASE: u16 = 33;
    const OP_READ: u16 = 34;
    const OP_WRITE: u16 = 35;
    const OP_IOCTL: u16 = 36;
    const OP_POLL: u16 = 37;
    const OP_FASYNC: u16 = 38;
    const OP_LLSEEK: u16 = 39;
    const OP_FSYNC: u16 = 40;
    const OP_CANCEL: u16 = 41;
    const OP_KEEP: u16 = 42;
    const OP_UNKEEP: u16 = 43;
    const OP_STORE: u16 = 44;
    const OP_FETCH: u16 = 45;
    const OP_CLOCK: u16 = 46;
    const OP_COMMAND: u16 = 47;
    const OP_FEATURES: u16 = 48;
    const OP_SPOOL_WRITE: u16 = 49;
    const OP_SPOOL_READ: u16 = 50;
    const OP_SPOOL_DROP: u16 = 51;
    const OP_FLOCK: u16 = 52;
    const OP_SETTING_READ: u16 = 53;
    const OP_SETTING_WRITE: u16 = 54;
    const OP_SHADOW: u16 = 56;
    const OP_UNSHADOW: u16 = 57;
    const OP_SHADOW_READ: u16 = 58;
    const OP_SHADOW_WRITE: u16 = 59;

    const FLOCK_UNLOCK: u32 = 0;
    const FLOCK_SHARED: u32 = 1;
    const FLOCK_EXCLUSIVE: u32 = 2;

    const SETTING_PATH_SIZE: usize = 64;
    const MAX_SETTING_SIZE: usize = 4096;

    const REQ_NONBLOCK: u16 = 0x1;
    const REQ_POLL_IDLE: u16 = 0x2;
    const ERESTART: i32 = 512;

    const FEATURE_DIRECT: u64 = 0x1;
    const FEATURE_REVOKE: u64 = 0x10_0000;
    const FEATURE_SPOOL: u64 = 0x100;

    const NOTIFY_INTERRUPT: u32 = 0;
    const NOTIFY_POLL: u32 = 1;
    const NOTIFY_ADAPTIVE: u32 = 2;

    const MAX_NODES: usize = 64;
    const NAME_SIZE: usize = 64;
    const MAX_SPEC_SIZE: usize = 65536;
    const KIND_SIZE: usize = 32;
    const MAX_IDENTITY_SIZE: usize = 16384;

    const MAP_READ: u32 = 0x1;
    const MAP_WRITE: u32 = 0x2;
    const MAP_SHARED: u32 = 0x4;
    const MAP_REVOCABLE: u32 = 0x8;
    const MAP_PAGES: u32 = 0x10;
    const MAPPED_PAGES: u32 = 0x4;
    const MAX_REVOKED: usize = 64;
    const MAX_SHADOW_PIECE: usize = 262_144;

    const CACHE_WB: u32 = 0;
    const CACHE_WC: u32 = 1;
    const CACHE_UC: u32 = 2;

    const OPEN_READ: u32 = 0x01;
    const OPEN_WRITE: u32 = 0x02;
    const OPEN_APPEND: u32 = 0x04;
    const OPEN_EXCL: u32 = 0x08;
    const OPEN_SYNC: u32 = 0x10;

    const FILE_LSEEK: u32 = 0x1;
    const FILE_PREAD: u32 = 0x2;
    const FILE_POLL: u32 = 0x4;

    const TRANSFER_SYNC: u32 = 0x1;
    const TRANSFER_BATCH: u32 = 0x2;
    const TRANSFER_SPOOL: u32 = 0x4;

    const MAX_BATCHED: u32 = 65792;
    const MAX_SEGMENTS: usize = 1024;
    const MAX_BUFFERS: usize = 2048;
    const MAX_REFERENCES: usize = 64;
    const VARIABLES: usize = 4;

    const HANDLE_CLOSED: u32 = 0;
    const HANDLE_FOREIGN: u32 = 0xffff_ffff;

    const MADE: u32 = 0x0100;
    const MADE_READ: u32 = 0x0200;
    const MADE_WRITE: u32 = 0x0400;
    const MADE_CLOEXEC: u32 = 0x0800;
    const MADE_NONBLOCK: u32 = 0x1000;
    const IGNORED: u32 = 0x2000;

    const KEEP_READ: u32 = 0x1;
    const KEEP_WRITE: u32 = 0x2;

    const CLOCKS: usize = 8;

    const POLL_ARM: u32 = 0x1;

    const EVENT_READY: u32 = 1;
    const EVENT_SIGIO: u32 = 2;
    const EVENT_START_OVER: u32 = 3;

    struct Config = config {
        magic: u32,
        epoch: u32,
        state: u32,
        num_queues: u32,
    }

    struct WindowState = window_state {
        reserved: u32,
        dma_windows: u32,
        fault: u64,
    }

    struct Request = request {
        id: u64,
        op: u16,
        flags: u16,
        handle: u32,
        thread: u32,
        poll_idle: u32,
    }

    struct Reply = reply {
        result: i64,
    }

    struct Hello = hello {
        version: u32,
        reserved: u32,
        features: u64,
    }

    struct HelloReply = hello_reply {
        version: u32,
        notify: u32,
        features: u64,
        spin_us: u32,
        max_calls: u32,
        max_control_calls: u32,
        max_transfer: u32,
    }

    struct Node = node {
        id: u32,
        spec: u32,
        name: [u8; NAME_SIZE],
    }

    struct NodesReply = nodes_reply {
        generation: u32,
        count: u32,
    }

    struct SpecRequest = spec {
        spec: u32,
        reserved: u32,
    }

    struct Kind = kind {
        name: [u8; KIND_SIZE],
    }

    struct Identify = identify {
        node: u32,
        reserved: u32,
    }

    struct Watch = watch {
        generation: u32,
        reserved: u32,
    }

    struct Mmap = mmap {
        offset: u64,
        len: u64,
        window_offset: u64,
        window: u32,
        flags: u32,
    }

    struct Munmap = munmap {
        window_offset: u64,
        window: u32,
        reserved: u32,
    }

    struct Open = open {
        node: u32,
        flags: u32,
    }

    struct Transfer = transfer {
        offset: i64,
        len: u32,
        valid: u32,
        nr_segments: u32,
        flags: u32,
    }

    struct Batched = batched {
        len: u32,
        reserved: u32,
    }

    struct Ioctl = ioctl {
        arg: u64,
        cmd: u32,
        nr_buffers: u16,
        nr_references: u16,
        variables: [u64; VARIABLES],
    }

    struct Buffer = buffer {
        len: u32,
        valid: u32,
    }

    struct Keep = keep {
        region: u32,
        flags: u32,
        len: u32,
        page_offset: u32,
        nr_runs: u32,
        reserved: u32,
    }

    struct Run = run {
        address: u64,
        len: u64,
    }

    struct Region = region {
        region: u32,
        offset: u32,
        len: u32,
        reserved: u32,
    }

    struct FeaturesReply = features_reply {
        features: u64,
        max_spool: u32,
        reserved: u32,
    }

    struct Spool = spool {
        id: u64,
        size: u32,
        offset: u32,
        len: u32,
        reserved: u32,
    }

    struct Shadow = shadow {
        offset: u64,
        len: u64,
        id: u32,
        flags: u32,
    }

    struct ClockReply = clock_reply {
        now: [u64; CLOCKS],
    }

    struct Poll = poll {
        events: u32,
        flags: u32,
        sequence: u32,
        reserved: u32,
    }

    struct Fasync = fasync {
        on: u32,
        reserved: u32,
    }

    struct Llseek = llseek {
        offset: i64,
        position: i64,
        whence: u32,
        reserved: u32,
    }

    struct Flock = flock {
        kind: u32,
        wait: u32,
    }

    struct Fsync = fsync {
        datasync: u32,
        reserved: u32,
    }

    struct Setting = setting {
        node: u32,
        len: u32,
        path: [u8; SETTING_PATH_SIZE],
    }

    struct Event = event {
        kind: u32,
        handle: u32,
        value: u64,
    }
}
