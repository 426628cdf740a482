// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The `spec` target: spec files, as text and compiled. The first byte of an input chooses which of
//! [`TEXTS`] supplies the C names that the compiler knows.

use std::path::{Path, PathBuf};

use devfile_spec::{Names, Spec};
use devfile_table::{BY_VALUE, Buffer, Call, Reference, Source, Table, Target as Referent};

use crate::walk::{self, FakeCaller};
use crate::{InputReader, Target, table};

pub const TARGET: Target = Target { seeds, run };

/// Specs that together use the whole language, each with its directory.
const TEXTS: [(&str, &str); 3] = [
    (
        "tests/data",
        include_str!("../../../ioctl-specs/tests/data/constructs.spec"),
    ),
    (
        "specs",
        include_str!("../../../ioctl-specs/specs/evdev.spec"),
    ),
    (
        "specs",
        include_str!("../../../ioctl-specs/specs/snd_pcm.spec"),
    ),
];

/// Patterns that fill the caller's memory during the walks. They are not part of the input, because
/// a mutation that changes the text's length would shift them.
const MEMORY: [[u8; 8]; 3] = [[0; 8], [1, 0, 0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 2, 0, 0]];

/// Part of the error message for a table that the compiler produced and the verifier rejects.
const BUG: &str = "report this bug";

/// A spec that must be rejected, because a variable decides whether a field is a pointer. So must
/// its mutations that keep the flaw.
const UNSOUND: &str = "spec s\nvariable v\nioctl T_TAGGED: in struct t_tagged {
let w = v\nif w { text: in char[len] } else { text: opaque }\n}";

/// A spec with each kind of line of a state model. It uses the C names of the second of [`TEXTS`].
const MODEL: &str = "spec s\nallow read\nioctl EVIOCGRAB: value
ioctl EVIOCSMASK: inout struct input_mask misdeclared { codes_ptr: in bytes[codes_size] }
sharing handoff for name a*\nstate a reusable after 5 ms\nstate b
on read, EVIOCG* in a, b: enter b\non EVIOCGRAB: refuse EPERM \"\" if !arg
on EVIOCSMASK: save EVIOCSMASK for EVIOCSMASK by type, codes_ptr.self
on EVIOCSMASK: own n type while codes_size\non EVIOCGRAB: need n arg\non EVIOCGRAB: disown n arg
on arrival: call EVIOCGRAB EV_SYN\non departure: close";

thread_local! {
    static NAMES: [Names; 3] = TEXTS.map(|(directory, text)| {
        Names::of(text, &path_in(directory)).expect("the spec compiles")
    });
}

fn path_in(directory: &str) -> PathBuf {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../ioctl-specs");
    top.join(directory).join("fuzzed.spec")
}

/// The spec that uses every construct of the language.
pub fn all_constructs() -> Spec {
    let (directory, text) = TEXTS[0];
    devfile_spec::compile(text, &path_in(directory)).expect("the spec compiles")
}

/// The shipped specs, and then [`all_constructs`].
pub fn all_specs() -> impl Iterator<Item = Spec> {
    devfile_spec::builtin()
        .into_iter()
        .chain([all_constructs()])
}

/// The seeds include each text whole, its head alone, and each of its ioctls alone after the text's
/// variables.
fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = vec![[&[0], &all_constructs().to_bytes()[..]].concat()];
    seeds.push([&[0], UNSOUND.as_bytes()].concat());
    seeds.push([&[1], MODEL.as_bytes()].concat());
    for (names, (_, text)) in (0..).zip(TEXTS) {
        let variables = text.lines().filter(|line| line.starts_with("variable"));
        let variables = Vec::from_iter(variables).join("\n");
        let mut parts = text.split("\nioctl ");
        let head = parts.next().unwrap_or_default();
        let head = head.split("\nrules").next().unwrap_or_default();
        let ioctls = parts.map(|part| format!("spec s\n{variables}\nioctl {part}"));
        let texts = ioctls.chain([head, text].map(str::to_owned));
        seeds.extend(texts.map(|text| [&[names], text.as_bytes()].concat()));
    }
    seeds
}

/// A call as the engine receives it: the guest has blanked every pointer and descriptor.
struct WireRequest {
    contents: Vec<Box<[u8]>>,
    variables: [u64; 4],
    slots: Vec<(Option<u32>, u32, u32)>,
    references: Vec<(u32, u32)>,
}

impl WireRequest {
    fn new(guest: &FakeCaller, variables: [u64; 4]) -> Self {
        let mut contents = guest.contents.clone();
        let mut blank = |parent: u32, slot: u32, with: &[u8]| {
            contents[parent as usize][slot as usize..][..with.len()].copy_from_slice(with);
        };
        for buffer in &guest.found.buffers {
            if let Some(parent) = buffer.parent {
                let pointer = u64::from(buffer.address != 0);
                blank(parent, buffer.slot, &pointer.to_le_bytes());
            }
        }
        for reference in &guest.found.references {
            let (parent, slot, value) = (reference.parent, reference.slot, reference.value);
            match reference.target {
                Referent::DescriptorIn if parent != BY_VALUE => {
                    let sign = value.cast_signed() >> 63;
                    blank(parent, slot, &sign.to_le_bytes()[..4]);
                }
                Referent::Kept { .. } => blank(parent, slot, &u64::from(value != 0).to_le_bytes()),
                _ => {}
            }
        }
        Self {
            contents,
            variables,
            slots: Vec::new(),
            references: Vec::new(),
        }
    }
}

impl Source for WireRequest {
    fn fetch(&mut self, buffer: &Buffer) -> Result<(), i32> {
        self.slots.push((buffer.parent, buffer.slot, buffer.len));
        Ok(())
    }

    fn refer(&mut self, reference: &Reference) -> Result<(), i32> {
        self.references.push((reference.parent, reference.slot));
        Ok(())
    }

    fn bytes(&self, index: u32) -> &[u8] {
        self.contents.get(index as usize).map_or(&[], |bytes| bytes)
    }

    fn variable(&mut self, index: usize) -> u64 {
        self.variables[index]
    }
}

/// Checks two guarantees of the compiler. The engine's walk finds the same buffers as the guest's,
/// although it sees no addresses. And a guest that lies about the variables cannot hide any of the
/// argument's pointers or descriptors from the engine.
fn check_call(table: &Table, call: &Call, reader: InputReader) {
    let mut guest = FakeCaller::new(call, reader);
    let Ok(walked) = walk::ioctl_or_command(table, call, &mut guest) else {
        return;
    };
    let call = Call {
        arg: walked.wire_arg,
        ..*call
    };
    let mut honest = WireRequest::new(&guest, guest.variables);
    let in_engine = walk::ioctl_or_command(table, &call, &mut honest);
    assert_eq!(in_engine, Ok(walked));
    let buffers = &guest.found.buffers;
    let slots = buffers.iter().map(|b| (b.parent, b.slot, b.len));
    assert_eq!(honest.slots, Vec::from_iter(slots));
    assert_eq!(honest.references.len(), guest.found.references.len());

    let mut lied_to = WireRequest::new(&guest, guest.variables.map(|value| (value == 0).into()));
    if walk::ioctl_or_command(table, &call, &mut lied_to).is_ok() {
        let replaced = |wire: &WireRequest| {
            let pointers = wire.slots.iter().filter_map(|b| Some((b.0?, b.1)));
            let fields = pointers.chain(wire.references.iter().copied());
            let first = honest.slots.first().map_or(0, |argument| argument.2);
            Vec::from_iter(fields.filter(|&(parent, slot)| parent == 0 && slot < first))
        };
        if lied_to.slots.first() == honest.slots.first() {
            assert_eq!(replaced(&lied_to), replaced(&honest), "a variable decides");
        }
    }
}

fn check_compiled(spec: &Spec) {
    let file = spec.to_bytes();
    assert_eq!(
        Spec::from_bytes(&file).map(|again| again.to_bytes()),
        Ok(file)
    );
    let table = spec.table();
    assert_eq!(spec.ioctl_names().len(), table.entries().len());
    assert!(table::compare(table.as_bytes(), InputReader::new(&[])));
    for memory in MEMORY.map(|word| word.repeat(32)) {
        for entry in table.entries() {
            let mut reader = InputReader::new(&memory);
            check_call(table, &walk::call(entry, &mut reader), reader);
        }
    }
}

fn run(input: &[u8]) -> bool {
    let Some((&names, file)) = input.split_first() else {
        return false;
    };
    if Spec::is_compiled(file) {
        let spec = Spec::from_bytes(file);
        return spec
            .inspect(|spec| _ = spec.matches("misc", "t1", 240, 1))
            .is_ok();
    }
    let text = String::from_utf8_lossy(file);
    match NAMES.with(|all| all[usize::from(names) % all.len()].compile(&text)) {
        Ok(spec) => {
            check_compiled(&spec);
            true
        }
        Err(error) => {
            let lines = text.split(['\n', '\r']).count();
            assert!(
                error.line.is_none_or(|line| line as usize <= lines + 1),
                "{error}"
            );
            assert!(!error.message.contains('\n'), "{error}");
            assert!(
                !error.message.contains(BUG) || text.contains(BUG),
                "{error}"
            );
            false
        }
    }
}

#[test]
fn any_text_gives_a_sound_table_or_an_error() {
    TARGET.check(1500);
}

#[test]
fn the_seed_for_state_models_compiles() {
    assert!(run(&[&[1], MODEL.as_bytes()].concat()));
}
