// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `reply` target: the relay's data path, between an honest guest and a driver VM that may
//! write anything anywhere in the arena. An input is a series of steps by either VM.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use devfile_base::sys::Waker;
use devfile_control::monitor::Monitor;
use devfile_protocol::link::{ARENA_DATA, QUEUE_CHANNEL};
use devfile_protocol::{QUEUE_EVENT, QUEUE_REQUEST};
use devfile_relay::arena::Arena;
use devfile_relay::link::Link;
use devfile_relay::pump::Pump;
use devfile_testkit::Memory;
use devfile_testkit::driver_vm::{ArenaRing, Chain};
use devfile_testkit::ring::Used;
use devfile_virtio::Ring;
use nix::unistd::{Whence, lseek};

use super::{NO_TIMEOUT, fill, map_arena};
use crate::engine::request::SPEC_REGISTRY;
use crate::fake_vm::{ChainAllocator, Grant, RING_SIZE, Ram, RingDriver, SECRET};
use crate::{InputReader, Target};

pub const TARGET: Target = Target { seeds, run };

const MAX_STEPS: usize = 48;

// The kinds of step. The low bit of a step's byte chooses the request queue or the event queue.
const SEND: u8 = 0;
const ANSWER: u8 = 2;
const FORGE_USED: u8 = 4;
const CORRUPT_ARENA: u8 = 6;

/// Removes [`SECRET`] from `bytes`, so that one in the arena can only have come from the guest's
/// RAM.
fn without_secret(bytes: &[u8]) -> Vec<u8> {
    bytes
        .iter()
        .map(|&byte| if byte == SECRET { 0 } else { byte })
        .collect()
}

struct RelayedQueue {
    guest: RingDriver,
    arena: Memory,
    engine: ArenaRing,
    in_flight: BTreeMap<u16, Grant>,
    /// The heads of the guest's chains that the engine has not taken yet.
    sent: VecDeque<u16>,
    /// The chains that the engine has taken, each with its head in the guest's ring.
    taken: Vec<(u16, Chain)>,
    /// The reply that the guest must get for each head, provided that the engine has been honest.
    expected: BTreeMap<u16, Vec<u8>>,
}

impl RelayedQueue {
    fn send(&mut self, allocator: &mut ChainAllocator, reader: &mut InputReader) -> Option<()> {
        let head = (0..RING_SIZE).find(|head| !self.in_flight.contains_key(head))?;
        let request = without_secret(reader.blob());
        let room = 1 + usize::from(reader.get::<u16>()) % 10_000;
        let chain = allocator.scatter(&self.guest.ram, &request, room, reader)?;
        self.guest
            .set_descriptors(head, &[allocator.indirect(&self.guest.ram, &chain)?]);
        self.guest.offer(head);
        self.in_flight.insert(head, self.guest.grant(head).unwrap());
        self.sent.push_back(head);
        Some(())
    }

    fn take(&mut self) {
        while let Some(head) = self.sent.pop_front() {
            let chain = self.engine.take(&self.arena);
            let chain = chain.expect("the relay forwards each chain");
            let grant = &self.in_flight[&head];
            assert_eq!(
                (&chain.readable, chain.writable.len as usize),
                (&grant.readable, grant.room())
            );
            self.taken.push((head, chain));
        }
    }

    /// Has the engine answer one of the chains that it has taken. Returns whether the answer is
    /// honest.
    fn answer(&mut self, reader: &mut InputReader) -> bool {
        if self.taken.is_empty() {
            return true;
        }
        let (head, chain) = self.taken.swap_remove(reader.below(self.taken.len()));
        let reply = without_secret(reader.blob());
        let honest = fill(&self.arena, &chain, &reply);
        self.expected
            .insert(head, reply[..honest.len as usize].to_vec());
        let len = honest.len.wrapping_add_signed(reader.get::<i8>().into());
        self.engine.push_used(&self.arena, Used { len, ..honest });
        len == honest.len
    }

    /// Checks the guest's completed chains, and returns the ranges that the relay was allowed to
    /// write.
    fn reap(&mut self, is_honest: bool) -> Vec<std::ops::Range<u64>> {
        let mut allowed = vec![self.guest.layout.used_ring()];
        while let Some(Used { id, len }) = self.guest.reap() {
            let head = id.try_into().unwrap();
            let grant = self.in_flight.remove(&head);
            let grant = grant.expect("a chain comes back once");
            assert!(len as usize <= grant.room());
            let written = grant.prefix(len);
            let expected = self.expected.remove(&head);
            assert!(!is_honest || expected == Some(self.guest.ram.gather(&written)));
            allowed.extend(written);
        }
        assert!(!is_honest || self.expected.is_empty(), "an answer is lost");
        allowed
    }
}

fn assert_holds_no_secret(arena: &Arena) {
    let file = File::from(arena.fd().try_clone_to_owned().unwrap());
    let mut end = ARENA_DATA.try_into().unwrap();
    while let Ok(start) = lseek(&file, end, Whence::SeekData) {
        end = lseek(&file, start, Whence::SeekHole).unwrap();
        let mut bytes = vec![0; (end - start).try_into().unwrap()];
        file.read_exact_at(&mut bytes, start.cast_unsigned())
            .unwrap();
        assert!(
            !bytes.contains(&SECRET),
            "the arena has a byte that was not granted"
        );
    }
}

fn run(input: &[u8]) -> bool {
    let (ram, arena, mut allocator) = (Ram::new(), Arena::new().unwrap(), ChainAllocator::new());
    let unused = || Ring::new(ram.0.clone());
    let doorbells = [(); QUEUE_CHANNEL].map(|()| unused());
    let link = Link::start(arena.clone(), &doorbells, NO_TIMEOUT).unwrap();
    let mut queues = [QUEUE_REQUEST, QUEUE_EVENT].map(|queue| RelayedQueue {
        guest: RingDriver::new(&ram, queue as u64),
        arena: map_arena(&arena),
        engine: ArenaRing::new(queue),
        in_flight: BTreeMap::new(),
        sent: VecDeque::new(),
        taken: Vec::new(),
        expected: BTreeMap::new(),
    });
    let rings = [unused(), queues[1].guest.start(), queues[0].guest.start()];
    let waker = Arc::new(Waker::new().unwrap());
    let monitor = Monitor::new(SPEC_REGISTRY.clone());
    let mut pump = Pump::new(&link, &rings, &waker, &monitor).unwrap();

    let (mut reader, mut is_honest, mut outcome) = (InputReader::new(input), true, Ok(false));
    for _ in 0..MAX_STEPS {
        if reader.is_empty() || outcome.is_err() {
            break;
        }
        let kind = reader.get::<u8>() % 8;
        let queue = &mut queues[usize::from(kind & 1)];
        match kind & !1 {
            SEND => _ = queue.send(&mut allocator, &mut reader),
            ANSWER => is_honest &= queue.answer(&mut reader),
            FORGE_USED => queue.engine.push_used(&queue.arena, reader.get()),
            _ => {
                let layout = queue.engine.layout;
                let bases = [
                    layout.used,
                    layout.available,
                    layout.descriptors,
                    ARENA_DATA as u64,
                ];
                let address = bases[reader.below(bases.len())] + u64::from(reader.get::<u8>());
                queue
                    .arena
                    .write(address, &without_secret(reader.blob())[..]);
            }
        }
        is_honest &= kind < FORGE_USED;

        let before = ram.snapshot();
        outcome = Ok(true);
        while let Ok(true) = outcome {
            outcome = pump.pass();
        }
        assert!(!is_honest || outcome.is_ok(), "{outcome:?}");
        let allowed = queues.each_mut().map(|queue| queue.reap(is_honest));
        ram.assert_changed_only(before, &allowed.concat());
        if is_honest {
            queues.iter_mut().for_each(RelayedQueue::take);
        }
    }
    assert_holds_no_secret(&arena);
    link.end();
    outcome.is_ok()
}

fn seeds() -> Vec<Vec<u8>> {
    let blob = |byte: u8, len| InputReader::encode_blob(&vec![byte; len]);
    let send = |queue, len, room: u16| {
        let (request, room) = (blob(1, len), room.to_le_bytes());
        [&[SEND + queue], &request[..], &room, &[1, 9, 1, 5]].concat()
    };
    let answer = |queue, len| [&[ANSWER + queue, 0], &blob(2, len)[..], &[0]].concat();
    let corrupt_arena = [&[CORRUPT_ARENA, 2, 16], &blob(0xff, 16)[..]].concat();
    let forge_used = vec![FORGE_USED, 0, 0, 0, 0, 8, 0, 0, 0];
    [
        vec![
            send(0, 24, 16),
            answer(0, 12),
            send(0, 48, 9000),
            answer(0, 40),
        ],
        vec![
            send(1, 0, 15),
            send(0, 24, 7),
            send(0, 30, 7),
            answer(1, 16),
            answer(0, 8),
        ],
        vec![send(0, 24, 7), [&answer(0, 8)[..12], &[1]].concat()],
        vec![send(0, 24, 16), corrupt_arena, answer(0, 8)],
        vec![send(0, 24, 16), answer(0, 8), forge_used],
    ]
    .map(|steps| steps.concat())
    .into()
}

#[test]
fn a_driver_vm_reads_and_writes_only_what_was_granted() {
    TARGET.check(600);
}
