// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The relay's data path, between an honest guest and a driver VM that may write anything
//! anywhere in the arena. An input is a series of moves by either.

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
use devfile_testkit::ring::Used;
use devfile_virtio::Ring;
use nix::unistd::{Whence, lseek};

use super::{DeviceSide, NO_TIMEOUT, Taken};
use crate::engine::request::SPEC_REGISTRY;
use crate::vm::{Driver, Grant, Heap, RING_SIZE, Ram, SECRET};
use crate::{Tape, Target};

pub const TARGET: Target = Target { seeds, run };

const MAX_MOVES: usize = 48;

// The low bit of a move chooses the request or the event queue.
const SEND: u8 = 0;
const ANSWER: u8 = 2;
const INVENT: u8 = 4;
const SCRIBBLE: u8 = 6;

/// So that a secret in the arena can only have come from the guest's RAM.
fn public(bytes: &[u8]) -> Vec<u8> {
    bytes
        .iter()
        .map(|&byte| if byte == SECRET { 0 } else { byte })
        .collect()
}

struct Lane {
    guest: Driver,
    engine: DeviceSide,
    in_flight: BTreeMap<u16, Grant>,
    /// The guest's heads: those that the engine has yet to take, and those that it has.
    sent: VecDeque<u16>,
    taken: Vec<(u16, Taken)>,
    /// What the guest is owed, as long as the engine has been honest.
    expected: BTreeMap<u16, Vec<u8>>,
}

impl Lane {
    fn send(&mut self, heap: &mut Heap, tape: &mut Tape) -> Option<()> {
        let head = (0..RING_SIZE).find(|head| !self.in_flight.contains_key(head))?;
        let (request, room) = (
            public(tape.blob()),
            1 + usize::from(tape.get::<u16>()) % 10_000,
        );
        let chain = heap.scatter(&self.guest.ram, &request, room, tape)?;
        self.guest
            .set_descriptors(head, &[heap.indirect(&self.guest.ram, &chain)?]);
        self.guest.offer(head);
        self.in_flight.insert(head, self.guest.grant(head).unwrap());
        self.sent.push_back(head);
        Some(())
    }

    fn take(&mut self) {
        while let Some(head) = self.sent.pop_front() {
            let chain = self.engine.take().expect("the relay forwards each chain");
            let grant = &self.in_flight[&head];
            assert_eq!(
                (&chain.readable, chain.writable.len as usize),
                (&grant.readable, grant.room())
            );
            self.taken.push((head, chain));
        }
    }

    /// Returns whether the answer is honest.
    fn answer(&mut self, tape: &mut Tape) -> bool {
        if self.taken.is_empty() {
            return true;
        }
        let (head, chain) = self.taken.swap_remove(tape.below(self.taken.len()));
        let reply = public(tape.blob());
        let honest = self.engine.fill(&chain, &reply);
        self.expected
            .insert(head, reply[..honest.len as usize].to_vec());
        let len = honest.len.wrapping_add_signed(tape.get::<i8>().into());
        self.engine.push(Used { len, ..honest });
        len == honest.len
    }

    /// Returns what the relay may have written.
    fn reap(&mut self, is_honest: bool) -> Vec<std::ops::Range<u64>> {
        let mut allowed = vec![self.guest.used_ring()];
        while let Some(Used { id, len }) = self.guest.reap() {
            let head = id.try_into().unwrap();
            let grant = self
                .in_flight
                .remove(&head)
                .expect("a chain comes back once");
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
    let (ram, arena, mut heap) = (Ram::new(), Arena::new().unwrap(), Heap::new());
    let unused = || Ring::new(ram.0.clone());
    let link = Link::start(
        arena.clone(),
        &[(); QUEUE_CHANNEL].map(|()| unused()),
        NO_TIMEOUT,
    )
    .unwrap();
    let mut lanes = [QUEUE_REQUEST, QUEUE_EVENT].map(|queue| Lane {
        guest: Driver::new(&ram, queue as u64),
        engine: DeviceSide::new(&arena, queue),
        in_flight: BTreeMap::new(),
        sent: VecDeque::new(),
        taken: Vec::new(),
        expected: BTreeMap::new(),
    });
    let rings = [unused(), lanes[1].guest.start(), lanes[0].guest.start()];
    let waker = Arc::new(Waker::new().unwrap());
    let monitor = Monitor::new(SPEC_REGISTRY.clone());
    let mut pump = Pump::new(&link, &rings, &waker, &monitor).unwrap();

    let (mut tape, mut is_honest, mut outcome) = (Tape::new(input), true, Ok(false));
    for _ in 0..MAX_MOVES {
        if tape.is_empty() || outcome.is_err() {
            break;
        }
        let kind = tape.get::<u8>() % 8;
        let lane = &mut lanes[usize::from(kind & 1)];
        match kind & !1 {
            SEND => _ = lane.send(&mut heap, &mut tape),
            ANSWER => is_honest &= lane.answer(&mut tape),
            INVENT => lane.engine.push(tape.get()),
            _ => {
                let layout = lane.engine.layout;
                let bases = [
                    layout.used,
                    layout.available,
                    layout.descriptors,
                    ARENA_DATA as u64,
                ];
                let address = bases[tape.below(bases.len())] + u64::from(tape.get::<u8>());
                lane.engine.write(address, &public(tape.blob())[..]);
            }
        }
        is_honest &= kind < INVENT;

        let before = ram.snapshot();
        outcome = Ok(true);
        while let Ok(true) = outcome {
            outcome = pump.pass();
        }
        assert!(!is_honest || outcome.is_ok(), "{outcome:?}");
        let allowed = lanes.each_mut().map(|lane| lane.reap(is_honest));
        ram.assert_changed_only(before, &allowed.concat());
        if is_honest {
            lanes.iter_mut().for_each(Lane::take);
        }
    }
    assert_holds_no_secret(&arena);
    link.end();
    outcome.is_ok()
}

fn seeds() -> Vec<Vec<u8>> {
    let send = |lane, len, room: u16| {
        [
            &[SEND + lane],
            &Tape::sized(&vec![1; len])[..],
            &room.to_le_bytes(),
            &[1, 9, 1, 5],
        ]
        .concat()
    };
    let answer = |lane, len| [&[ANSWER + lane, 0], &Tape::sized(&vec![2; len])[..], &[0]].concat();
    let scribble = [&[SCRIBBLE, 2, 16], &Tape::sized(&[0xff; 16])[..]].concat();
    let invent = vec![INVENT, 0, 0, 0, 0, 8, 0, 0, 0];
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
        vec![send(0, 24, 16), scribble, answer(0, 8)],
        vec![send(0, 24, 16), answer(0, 8), invent],
    ]
    .map(|moves| moves.concat())
    .into()
}

#[test]
fn a_driver_vm_reads_and_writes_only_what_was_granted() {
    TARGET.check(600);
}
