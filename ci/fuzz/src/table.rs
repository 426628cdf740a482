// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Compiled specs: the guest's C and the engine's Rust must accept the same tables, and find the
//! same in every walk. An input is a table, then a tape for the walks.

use devfile_table::format::{CACHE_UC, Entry, Extras, HAS_MAPPING_RULES, Header, Insn, Op};
use devfile_table::{Call, Refusal, Table, Target as Referent};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::walk::{self, Caller, Found, check_errno};
use crate::{Tape, Target, guest, spec};

pub const TARGET: Target = Target { seeds, run };

const MAX_CALLS: usize = 4;

/// A table with only this entry, in which a mutation is likely to hit the code that runs.
fn extract(table: &Table, entry: &Entry) -> Vec<u8> {
    let start = u32::from(entry.start.get());
    let starts = table.entries().iter().map(|other| other.start.get().into());
    let end = starts.filter(|&other| other > start as usize).min();
    let code = &table.code()[start as usize..end.unwrap_or(table.code().len())];
    let moved = |insn: &Insn| match insn.op() {
        Some(Op::JumpIfZero | Op::After) => Insn {
            imm: insn.imm - start,
            ..*insn
        },
        _ => *insn,
    };
    let code = Vec::from_iter(code.iter().map(moved));
    let entry = Entry {
        start: 0.into(),
        ..*entry
    };

    let (mut header, rest) = Header::read_from_prefix(table.as_bytes()).expect("verified");
    let (extras, _) = Extras::read_from_prefix(rest).expect("the compiler writes them");
    let kinds = &table.as_bytes()[extras.kinds_offset.get() as usize..];
    let word = |value: usize| u32::try_from(value).expect("a table is short").into();
    let code_offset = size_of::<Header>() + size_of::<Extras>() + size_of::<Entry>();
    let kinds_offset = code_offset + code.as_bytes().len();
    (header.nr_entries, header.nr_insns) = (word(1), word(code.len()));
    (header.code_offset, header.size) = (word(code_offset), word(kinds_offset + kinds.len()));
    header.flags &= !HAS_MAPPING_RULES;
    header.entries_offset = word(code_offset - size_of::<Entry>());
    let extras = Extras {
        kinds_offset: word(kinds_offset),
        nr_kinds: extras.nr_kinds,
        ..Extras::default()
    };
    [
        header.as_bytes(),
        extras.as_bytes(),
        entry.as_bytes(),
        code.as_bytes(),
        kinds,
    ]
    .concat()
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for spec in devfile_spec::builtin()
        .into_iter()
        .chain([spec::constructs()])
    {
        let table = spec.table();
        let mut entries = table.entries().to_vec();
        entries.sort_by_key(|entry| entry.start.get());
        entries.dedup_by_key(|entry| entry.start);
        seeds.extend(entries.iter().map(|entry| extract(table, entry)));
        seeds.push(table.as_bytes().to_vec());
    }
    // Most ioctls are one flat struct, and differ only in its size.
    seeds.sort_by_key(Vec::len);
    seeds.dedup_by_key(|seed| seed.len());
    let whole = [0, 0, 0, 0, 1, 0, 0, 0].repeat(16);
    // After the choices of the call and its variables.
    let cut = [&[0; 15][..], &[walk::ONE_SHORT], &whole].concat();
    let with_tapes = |table: &Vec<u8>| [&whole, &cut].map(|tape| [&table[..], tape].concat());
    seeds.iter().flat_map(with_tapes).collect()
}

/// C gives a kind by its name, which a table may list twice.
fn use_first_of_equal_kinds(table: &Table, found: &mut Found) {
    for reference in &mut found.references {
        if let Referent::DescriptorOut { kind } = &mut reference.target {
            let name = table.kinds().nth(*kind);
            let first = table.kinds().position(|other| Some(other) == name);
            *kind = first.expect("the table has this kind");
        }
    }
}

fn compare_call(table: &Table, twin: &guest::Spec, call: &Call, tape: &mut Tape) {
    let [mut rust, mut c] = [(); 2].map(|()| Caller::new(call, tape.clone()));
    let outcome = walk::either(table, call, &mut rust).map(|walked| {
        rust.answer();
        let mut variables = rust.variables;
        let after = table.walk_after(call, &walked, &mut variables, &mut rust);
        rust.variables = variables;
        (walked, after)
    });
    if let Err(Refusal::Errno(errno)) | Ok((_, Err(errno))) = outcome {
        check_errno(errno);
    }
    use_first_of_equal_kinds(table, &mut rust.found);
    assert_eq!(twin.walk(table, call, &mut c), outcome, "C is on the left");
    assert_eq!((c.found, c.variables), (rust.found, rust.variables));
    *tape = rust.tape;
}

fn compare_record(table: &Table, twin: &guest::Spec, call: &Call, tape: &Tape) {
    let [mut rust, mut c] = [(); 2].map(|()| {
        let mut reader = Caller::new(call, tape.clone());
        reader.read_record(table.record_size());
        reader
    });
    let mut variables = rust.variables;
    let outcome = table.walk_read(&mut variables, &mut rust);
    assert_eq!(twin.walk_read(&mut c), outcome, "C is on the left");
    assert_eq!((c.found, c.variables), (rust.found, variables));
}

/// Returns whether the table is valid.
pub(crate) fn compare(bytes: &[u8], mut tape: Tape) -> bool {
    // A copy of exactly its size, so that AddressSanitizer sees a read past it.
    let bytes = Box::<[u8]>::from(bytes);
    let (table, twin) = match (Table::parse(&bytes), guest::Spec::verify(&bytes)) {
        (Ok(table), Some(twin)) => (table, twin),
        (Err(_), None) => return false,
        (rust, _) => panic!("the guest's verifier disagrees with {rust:?}"),
    };
    assert!(twin.describes(&table));

    assert!(table.cache_type(tape.clone().get()) <= CACHE_UC);
    let judged = [
        table.check_mmap(tape.clone().get()),
        table.check_write(tape.clone().take(32), true),
    ];
    judged
        .into_iter()
        .filter_map(Result::err)
        .for_each(check_errno);
    for index in 0..MAX_CALLS {
        let entry = table
            .entries()
            .get(tape.below(table.entries().len().max(1)));
        let call = walk::call(entry.unwrap_or(&Entry::new_zeroed()), &mut tape);
        if index == 0 {
            compare_record(&table, &twin, &call, &tape);
        }
        compare_call(&table, &twin, &call, &mut tape);
        if tape.is_empty() {
            break;
        }
    }
    true
}

fn run(input: &[u8]) -> bool {
    let size = Header::ref_from_prefix(input).map_or(usize::MAX, |(h, _)| h.size.get() as usize);
    let mut tape = Tape::new(input);
    compare(tape.take(size), tape)
}

#[test]
fn both_walkers_agree_and_keep_within_their_buffers() {
    TARGET.check(3000);
}
