// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks that the monitor allocates nothing on the data path, and copes with hostile bytes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use zerocopy::IntoBytes;

use super::*;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes each call on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are those that `System` asks for.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// A request and its reply. A range outside them panics.
struct Bytes([Vec<u8>; 2]);

impl CallBytes for Bytes {
    fn size(&self, part: Part) -> usize {
        self.0[part as usize].len()
    }

    fn copy(&mut self, part: Part, offset: usize, into: &mut [u8]) -> nix::Result<()> {
        into.copy_from_slice(&self.0[part as usize][offset..offset + into.len()]);
        Ok(())
    }
}

fn monitor() -> Monitor {
    let (spec_registry, stats) = (
        SpecRegistry::new(devfile_spec::builtin(), Vec::new()),
        SharedStats::private(),
    );
    Monitor {
        stats,
        tracer: None,
        open_objects: Mutex::new(OpenObjects::new(Arc::new(spec_registry), stats)),
    }
}

fn header(op: u16, handle: u32) -> wire::Request {
    wire::Request {
        op,
        handle,
        ..Default::default()
    }
}

#[test]
fn calls_on_an_open_file_allocate_nothing_whatever_their_outcome() {
    let monitor = monitor();
    let mut bytes = Bytes([vec![0; 256], vec![0; 256]]);
    let outcomes = [
        Outcome::Replayed(1),
        Outcome::Opaque(-11),
        Outcome::Refused(Errno::EPERM),
    ];
    let before = ALLOCATIONS.get();
    for op in [wire::OP_READ, wire::OP_WRITE, wire::OP_IOCTL, wire::OP_POLL] {
        for outcome in outcomes {
            let call = monitor.begin(header(op, 1), &mut bytes).unwrap();
            monitor.end(call, &mut bytes, outcome).print();
        }
    }
    assert_eq!(ALLOCATIONS.get(), before);
    assert_eq!(monitor.stats.refused.get(), 5);
    assert!(before > 0, "the allocator counts nothing");
}

#[test]
fn any_bytes_give_one_short_and_printable_line() {
    let (monitor, mut random) = (monitor(), fastrand::Rng::with_seed(1));
    for _ in 0..20_000 {
        let op = OPERATIONS[random.usize(..OPERATIONS.len())].0;
        let header = header(op, random.u32(..4));
        // Mostly zeros, so that counts are often small enough to be followed.
        let mut part = || {
            let (len, choices) = (random.usize(..200), [0, 0, 0, 0, 0, 1, 0x1b, 0xff]);
            Vec::from_iter((0..len).map(|_| choices[random.usize(..choices.len())]))
        };
        let mut bytes = Bytes([[header.as_bytes(), &part()].concat(), part()]);
        let result = [0, 7, -1, i64::MIN, i64::MAX][random.usize(..5)];

        let line = format::call(&monitor.open_objects, &header, &mut bytes, 16, Some(result));
        assert!(line.len() < 1500, "{line}");
        assert!(line.bytes().all(|byte| matches!(byte, b' '..=b'~')));
        let call = monitor.begin(header, &mut bytes).unwrap();
        monitor
            .end(call, &mut bytes, Outcome::Opaque(result))
            .print();
    }
}

#[test]
fn each_call_of_a_loop_gets_its_share_of_samples() {
    for period in [1, 2, 3, 4, 16, 32] {
        for phase in 0..period {
            let calls = (0..10_000).map(|turn| turn * period + phase);
            let weight: u64 = calls.filter_map(sample_weight).sum();
            assert!((9_500..10_500).contains(&weight), "{period}: {weight}");
        }
    }
}
