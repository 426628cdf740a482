// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The `answers` target: the guest driver's C checks what the back end sends it. The assertions are
//! in `c/replies.c` and `c/ioctl.c`.
//!
//! An input is the kind of message, an index into [`CALLS`], an ioctl's size, a blob of choices,
//! and then the message's data.

use std::sync::LazyLock;

use devfile_protocol as wire;
use devfile_spec::Spec;
use devfile_table::format::{Entry, IOC_SIZE_SHIFT};
use zerocopy::IntoBytes;

use crate::{InputReader, Target, spec, table};

pub const TARGET: Target = Target { seeds, run };

/// The argument size that seeds use for ioctls whose number may encode any size.
const ANY_SIZE: u8 = 32;

#[derive(Clone, Copy)]
enum MessageKind {
    Hello,
    Nodes,
    Sized,
    Event,
    Frames,
    Disk,
    Order,
    Ioctl,
}

/// `struct input_reader` in `c/fake_call.h`.
#[repr(C)]
struct CReader(*const u8, usize);

impl CReader {
    fn of(bytes: &[u8]) -> Self {
        Self(bytes.as_ptr(), bytes.len())
    }
}

unsafe extern "C" {
    fn guest_accepts_answer(kind: usize, choices: CReader, data: CReader) -> bool;
    fn guest_accepts_results(
        table: *const u8,
        size: usize,
        cmd: u32,
        command: bool,
        is_i386: bool,
        choices: CReader,
        data: CReader,
    ) -> bool;
}

static SPECS: LazyLock<Vec<Spec>> = LazyLock::new(|| spec::all_specs().collect());

/// One ioctl or command for each distinct program in each spec's table, and, marked with `true`,
/// each ioctl that is converted for i386 programs.
static CALLS: LazyLock<Vec<(&Spec, Entry, bool)>> = LazyLock::new(|| {
    let calls = SPECS.iter().flat_map(|spec| {
        let entries = table::one_entry_per_program(spec.table());
        let converted = spec.table().compat().entries.iter();
        let converted = converted.filter(|entry| entry.nr_layouts != 0);
        let native = entries.into_iter().map(move |entry| (spec, entry, false));
        native.chain(converted.map(move |entry| (spec, entry.i386, true)))
    });
    calls.collect()
});

fn seed(kind: MessageKind, call: usize, data: &[u8]) -> Vec<u8> {
    let call = u16::try_from(call).expect("the specs are short");
    let choices = InputReader::encode_blob(&[0; 40]);
    [&[kind as u8], call.as_bytes(), &[ANY_SIZE], &choices, data].concat()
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
        seed(MessageKind::Hello, 0, hello.as_bytes()),
        seed(MessageKind::Nodes, 0, &list),
        seed(MessageKind::Sized, 0, &[0; 24]),
        seed(MessageKind::Event, 0, event.as_bytes()),
        seed(MessageKind::Frames, 0, &frame.repeat(3)),
        seed(MessageKind::Disk, 0, &[0, 8]),
        seed(MessageKind::Disk, 0, &[1, 8]),
        seed(MessageKind::Disk, 0, &[0, 0]),
        seed(MessageKind::Order, 0, [3u32, 1, 2, 0].as_bytes()),
    ];
    // Read as pointers, these words are not NULL. Read as two counts, they are 0 and 1, in either
    // order.
    let arguments = [1u64 << 32, 1].map(|word| word.to_le_bytes().repeat(32));
    let ioctls = (0..CALLS.len()).flat_map(|call| {
        let seed = move |data: &Vec<u8>| seed(MessageKind::Ioctl, call, data);
        arguments.iter().map(seed)
    });
    // Repeat the few seeds that are not ioctls, so that they get a fair share of the mutations.
    let others = others.iter().cycle().take(CALLS.len()).cloned();
    others.chain(ioctls).collect()
}

fn run(input: &[u8]) -> bool {
    let mut reader = InputReader::new(input);
    let kind = reader.below(MessageKind::Ioctl as usize + 1);
    let (spec, entry, is_i386) = &CALLS[usize::from(reader.get::<u16>()) % CALLS.len()];
    let cmd =
        entry.last.get() | u32::from(reader.get::<u8>()) << IOC_SIZE_SHIFT & !entry.mask.get();
    let choices = CReader::of(reader.blob());
    let data = CReader::of(reader.take(usize::MAX));
    if kind != MessageKind::Ioctl as usize {
        // SAFETY: `kind` is within the function's table, and the function only reads the two
        // slices.
        return unsafe { guest_accepts_answer(kind, choices, data) };
    }
    let (table, command) = (spec.table().as_bytes(), entry.is_command());
    // SAFETY: the function only reads the table and the two slices.
    unsafe {
        guest_accepts_results(
            table.as_ptr(),
            table.len(),
            cmd,
            command,
            *is_i386,
            choices,
            data,
        )
    }
}

#[test]
fn the_guest_uses_only_what_it_has_granted() {
    TARGET.check(30_000);
}
