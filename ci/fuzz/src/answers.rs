// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! What the far side answers, as the guest driver's own C checks it; the rules are in
//! `c/answers.c` and `c/ioctl.c`. An input is a subject and a call, then tapes of choices and of data.

use std::sync::LazyLock;

use devfile_protocol as wire;
use devfile_spec::Spec;
use devfile_table::format::{Entry, IOC_SIZE_SHIFT};
use zerocopy::IntoBytes;

use crate::{Tape, Target, spec};

pub const TARGET: Target = Target { seeds, run };

/// In a seed, for the calls whose number may have any size.
const ANY_SIZE: u8 = 32;

#[derive(Clone, Copy)]
enum Subject {
    Hello,
    Nodes,
    Sized,
    Event,
    Frames,
    Disk,
    Order,
    Ioctl,
}

/// `struct tape`.
#[repr(C)]
struct CTape(*const u8, usize);

impl CTape {
    fn of(bytes: &[u8]) -> Self {
        Self(bytes.as_ptr(), bytes.len())
    }
}

unsafe extern "C" {
    fn guest_accepts_answer(subject: usize, choices: CTape, data: CTape) -> bool;
    fn guest_accepts_results(
        table: *const u8,
        size: usize,
        cmd: u32,
        command: bool,
        choices: CTape,
        data: CTape,
    ) -> bool;
}

static SPECS: LazyLock<Vec<Spec>> = LazyLock::new(|| {
    let builtin = devfile_spec::builtin().into_iter();
    builtin.chain([spec::constructs()]).collect()
});

/// One ioctl or command for each program of each spec.
static CALLS: LazyLock<Vec<(&Spec, Entry)>> = LazyLock::new(|| {
    let calls = SPECS.iter().flat_map(|spec| {
        let mut entries = spec.table().entries().to_vec();
        entries.sort_by_key(|entry| entry.start.get());
        entries.dedup_by_key(|entry| entry.start);
        entries.into_iter().map(move |entry| (spec, entry))
    });
    calls.collect()
});

fn seed(subject: Subject, call: usize, data: &[u8]) -> Vec<u8> {
    let call = u16::try_from(call).expect("the specs are short");
    let choices = Tape::sized(&[0; 40]);
    [
        &[subject as u8],
        call.as_bytes(),
        &[ANY_SIZE],
        &choices,
        data,
    ]
    .concat()
}

fn seeds() -> Vec<Vec<u8>> {
    let hello = wire::HelloReply {
        version: wire::VERSION,
        max_calls: 256,
        max_control_calls: 16,
        max_transfer: 1 << 20,
        ..Default::default()
    };
    let list = wire::NodesReply {
        count: 2,
        ..Default::default()
    };
    let list = [list.as_bytes(), &[0; 2 * size_of::<wire::Node>()]].concat();
    let event = wire::Event {
        kind: wire::EVENT_SIGIO,
        handle: 1,
        value: 1,
    };
    let frame = [&30u64.to_le_bytes()[..], &[0; 32]].concat();
    let others = [
        seed(Subject::Hello, 0, hello.as_bytes()),
        seed(Subject::Nodes, 0, &list),
        seed(Subject::Sized, 0, &[0; 24]),
        seed(Subject::Event, 0, event.as_bytes()),
        seed(Subject::Frames, 0, &frame.repeat(3)),
        seed(Subject::Disk, 0, &[0, 8]),
        seed(Subject::Disk, 0, &[1, 8]),
        seed(Subject::Disk, 0, &[0, 0]),
        seed(Subject::Order, 0, [3u32, 1, 2, 0].as_bytes()),
    ];
    // Pointers that are not NULL, with counts of 0 and 1 in either half of a word.
    let arguments = [1u64 << 32, 1].map(|word| word.to_le_bytes().repeat(32));
    let ioctls = (0..CALLS.len()).flat_map(|call| {
        let seed = move |data: &Vec<u8>| seed(Subject::Ioctl, call, data);
        arguments.iter().map(seed)
    });
    // So that the few other subjects get a fair part of the mutants.
    let others = others.iter().cycle().take(CALLS.len()).cloned();
    others.chain(ioctls).collect()
}

fn run(input: &[u8]) -> bool {
    let mut tape = Tape::new(input);
    let subject = tape.below(Subject::Ioctl as usize + 1);
    let (spec, entry) = &CALLS[usize::from(tape.get::<u16>()) % CALLS.len()];
    let cmd = entry.last.get() | u32::from(tape.get::<u8>()) << IOC_SIZE_SHIFT & !entry.mask.get();
    let (choices, data) = (CTape::of(tape.blob()), CTape::of(tape.take(usize::MAX)));
    if subject != Subject::Ioctl as usize {
        // SAFETY: the function has this subject, and only reads the tapes.
        return unsafe { guest_accepts_answer(subject, choices, data) };
    }
    let (table, command) = (spec.table().as_bytes(), entry.is_command());
    // SAFETY: the function only reads the table and the tapes.
    unsafe { guest_accepts_results(table.as_ptr(), table.len(), cmd, command, choices, data) }
}

#[test]
fn the_guest_uses_only_what_it_has_granted() {
    TARGET.check(30_000);
}
