// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A mock driver VM: the link device's driver, and the device side of the arena's rings.
//! It panics if the relay breaks the protocol.

use std::path::Path;
use std::sync::Arc;

use devfile_protocol::link::{
    self, DOORBELLS, Description, Held, QUEUE_DOORBELL, QUEUE_SESSION, RINGS, Run,
};
use devfile_protocol::{Hello, QUEUE_CONTROL, Reply, Request, VERSION, WINDOW_RW, field};
use zerocopy::{FromBytes, IntoBytes};

use crate::ring::{self, Descriptor, Layout, Used};
use crate::{Device, Memory, Role, Ticket, connect, wait_for};

/// The id that the mock gives to every hold.
pub const HOLD: u32 = 77;

/// A chain that the relay has put in the arena.
pub struct Chain {
    pub ring: usize,
    pub head: u32,
    pub readable: Vec<u8>,
    pub writable: Descriptor,
}

impl Chain {
    pub fn request(&self) -> (Request, &[u8]) {
        Request::read_from_prefix(&self.readable).unwrap()
    }
}

/// The device side of one of the arena's rings.
pub struct ArenaRing {
    number: usize,
    pub layout: Layout,
    next_available: u16,
    next_used: u16,
}

impl ArenaRing {
    pub fn new(number: usize) -> Self {
        Self {
            number,
            layout: RINGS[number].into(),
            next_available: 0,
            next_used: 0,
        }
    }

    pub fn take(&mut self, arena: &Memory) -> Option<Chain> {
        let (layout, index) = (self.layout, self.next_available);
        if arena.load(layout.available_index()) == index {
            return None;
        }
        self.next_available = index.wrapping_add(1);
        let head = arena.load(layout.available_entry(index));
        let readable: Descriptor = arena.read(ring::descriptor(layout.descriptors, head));
        let writable: Descriptor = arena.read(ring::descriptor(layout.descriptors, readable.next));
        assert_eq!((readable.flags, writable.flags), (ring::NEXT, ring::WRITE));
        Some(Chain {
            ring: self.number,
            head: head.into(),
            readable: arena.bytes(readable.address, readable.len as usize),
            writable,
        })
    }

    pub fn push_used(&mut self, arena: &Memory, used: Used) {
        arena.write(self.layout.used_entry(self.next_used), &used);
        self.next_used = self.next_used.wrapping_add(1);
        arena.store(self.layout.used_index(), self.next_used);
    }
}

pub struct DriverVm {
    pub device: Device,
    pub arena_size: u64,
    /// The arena and its pages, unless it is in the window.
    arena_in_ram: Option<(Memory, Run)>,
    rings: [ArenaRing; DOORBELLS],
    /// The `WATCH` and `REPORT` requests that came while another request was expected.
    long_polls: Vec<Chain>,
}

/// Describes /dev/zero under any name.
pub fn zero_named(name: &[u8]) -> Description {
    let mut description = Description {
        major: 1,
        minor: 5,
        subsystem: field("mem").unwrap(),
        path: field("/dev/zero").unwrap(),
        ..Description::default()
    };
    description.name[..name.len()].copy_from_slice(name);
    description
}

fn arena_of<'a>(device: &'a Device, in_ram: &'a Option<(Memory, Run)>) -> &'a Memory {
    let in_window = &device.window(WINDOW_RW).memory;
    in_ram.as_ref().map_or(in_window, |arena| &arena.0)
}

impl DriverVm {
    pub fn connect(socket: &Path) -> Self {
        Self::on(
            Device::new(connect(socket).unwrap(), Role::Link).unwrap(),
            None,
        )
    }

    /// Connects as a VM on an unpatched QEMU does.
    pub fn with_arena_in_ram(socket: &Path) -> Self {
        let len = link::RAM_ARENA_SIZE as u64;
        let memory = Arc::new(Memory::shared(2 * len).unwrap());
        let address = memory.allocate(len);
        let arena = memory.part(address, link::RAM_ARENA_SIZE).unwrap();
        let device = Device::with_memory(connect(socket).unwrap(), Role::BorrowedLink, memory);
        Self::on(device.unwrap(), Some((arena, Run { address, len })))
    }

    /// Connects the link of another guest to the same VM, with the same RAM.
    pub fn with_another_link(&self, socket: &Path) -> Self {
        let (socket, memory) = (connect(socket).unwrap(), self.device.memory.clone());
        Self::on(
            Device::with_memory(socket, Role::Link, memory).unwrap(),
            None,
        )
    }

    fn on(device: Device, arena_in_ram: Option<(Memory, Run)>) -> Self {
        let mut vm = Self {
            device,
            arena_size: 0,
            arena_in_ram,
            rings: std::array::from_fn(ArenaRing::new),
            long_polls: Vec::new(),
        };
        vm.start_session();
        vm
    }

    /// Drops the connection. Returns the arena, if that is in the VM's RAM and so outlasts it.
    pub fn disconnect(self) -> Option<Memory> {
        self.arena_in_ram.map(|arena| arena.0)
    }

    pub fn start_session(&mut self) {
        let runs = Vec::from_iter(self.arena_in_ram.iter().map(|arena| arena.1));
        let start = self.send_runs(link::OP_START, &runs);
        self.arena_size = self.finish(start).try_into().unwrap();
        self.rings = std::array::from_fn(ArenaRing::new);
        self.long_polls.clear();
    }

    /// Sends a request on the session queue.
    pub fn send(&mut self, op: u16) -> Ticket {
        self.send_runs(op, &[])
    }

    /// Sends a request on the session queue, with a token that counts the runs.
    pub fn send_runs(&mut self, op: u16, runs: &[Run]) -> Ticket {
        let token = u32::try_from(runs.len()).unwrap();
        let request = Request {
            id: op.into(),
            op,
            ..Request::default()
        };
        let parts = [request.as_bytes(), token.as_bytes(), runs.as_bytes()];
        self.device.queues[QUEUE_SESSION]
            .send(&parts, size_of::<Reply>())
            .unwrap()
    }

    pub fn finish(&mut self, ticket: Ticket) -> i64 {
        self.device.queues[QUEUE_SESSION].wait(ticket).unwrap();
        self.device.memory.read::<Reply>(ticket.reply).result
    }

    pub fn arena(&self) -> &Memory {
        arena_of(&self.device, &self.arena_in_ram)
    }

    /// Waits for the next chain on one of the arena's rings.
    pub fn take(&mut self, ring: usize) -> Chain {
        wait_for("a chain in the arena", || self.try_take(ring)).unwrap()
    }

    pub fn try_take(&mut self, ring: usize) -> Option<Chain> {
        self.rings[ring].take(arena_of(&self.device, &self.arena_in_ram))
    }

    /// Puts an entry, valid or not, in a used ring, and notifies the relay.
    pub fn push_used(&mut self, ring: usize, id: u32, len: u32) {
        self.push_used_silently(ring, Used { id, len });
        self.device.queues[QUEUE_DOORBELL + ring].kick().unwrap();
    }

    pub fn push_used_silently(&mut self, ring: usize, used: Used) {
        self.rings[ring].push_used(arena_of(&self.device, &self.arena_in_ram), used);
    }

    pub fn complete(&mut self, chain: &Chain, bytes: &[u8]) {
        self.arena().write(chain.writable.address, bytes);
        self.push_used(chain.ring, chain.head, bytes.len().try_into().unwrap());
    }

    pub fn answer(&mut self, chain: &Chain, result: i64, data: &[u8]) {
        self.complete(chain, &[Reply { result }.as_bytes(), data].concat());
    }

    /// Takes the next control request, which must be `op`, and answers any pings before it.
    pub fn expect(&mut self, op: u16) -> Chain {
        wait_for("a control request", || self.try_expect(op)).unwrap()
    }

    fn try_expect(&mut self, op: u16) -> Option<Chain> {
        let has_op = |chain: &Chain| chain.request().0.op == op;
        if let Some(index) = self.long_polls.iter().position(has_op) {
            return Some(self.long_polls.remove(index));
        }
        loop {
            let chain = self.try_take(QUEUE_CONTROL)?;
            match chain.request().0.op {
                found if found == op => return Some(chain),
                found @ (link::OP_WATCH | link::OP_REPORT) => {
                    assert!(self.long_polls.iter().all(|it| it.request().0.op != found));
                    self.long_polls.push(chain);
                }
                link::OP_PING => self.answer(&chain, 0, &[]),
                other => panic!("expected operation {op}, not {other}"),
            }
        }
    }

    /// Waits for a control request `op`, answers it with success, and returns it.
    pub fn ack(&mut self, op: u16) -> Chain {
        let chain = self.expect(op);
        self.answer(&chain, 0, &[]);
        chain
    }

    /// Answers a control request `op` with success, if one has come.
    pub fn ack_if_pending(&mut self, op: u16) {
        if let Some(chain) = self.try_expect(op) {
            self.answer(&chain, 0, &[]);
        }
    }

    pub fn greet(&mut self, features: u64) {
        let hello = self.expect(link::OP_HELLO);
        let answer = Hello {
            version: VERSION,
            reserved: 0,
            features,
        };
        self.answer(&hello, 0, answer.as_bytes());
    }

    /// Plays the engine's part of the handshake, in which the relay binds `bound` nodes. Each
    /// node's key is its index in `nodes`.
    pub fn offer(&mut self, nodes: &[Description], bound: usize) {
        self.greet(0);
        let keyed = (0..)
            .zip(nodes)
            .map(|(key, &node)| Description { key, ..node });
        self.describe(&Vec::from_iter(keyed));
        for _ in 0..bound {
            self.ack(link::OP_BIND);
        }
    }

    pub fn describe(&mut self, nodes: &[Description]) {
        let describe = self.expect(link::OP_DESCRIBE);
        self.answer(&describe, 0, nodes.as_bytes());
    }

    /// Answers a `HOLD` with these addresses and lengths.
    pub fn hold(&mut self, runs: &[(u64, u64)]) {
        let chain = self.expect(link::OP_HOLD);
        let held = Held {
            id: HOLD,
            nr_runs: runs.len().try_into().unwrap(),
            ..Held::default()
        };
        let runs = Vec::from_iter(runs.iter().map(|&(address, len)| Run { address, len }));
        self.answer(&chain, 0, &[held.as_bytes(), runs.as_bytes()].concat());
    }
}
