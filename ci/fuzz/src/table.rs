// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The `table` target: the guest driver's C and the engine's Rust must accept the same tables, and
//! every walk must give both the same result. An input is a table, then the choices for the walks.

use devfile_table::format::{
    CACHE_UC, Entry, Extras, HAS_COMPAT, HAS_MAPPING_RULES, Header, Insn, Op,
};
use devfile_table::{Call, Refusal, Table, Target as Referent};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::guest_driver::ffi;
use crate::round_trip::Trip;
use crate::walk::{self, FakeCaller, Found, check_errno};
use crate::{InputReader, Target, spec};

pub const TARGET: Target = Target { seeds, run };

const MAX_CALLS: usize = 4;

/// Returns a table with only `entry`, and perhaps the conversions, so that a mutation is likely to
/// hit the code that runs.
fn extract(table: &Table, entry: &Entry, with_compat: bool) -> Vec<u8> {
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
    let mut kinds = &table.as_bytes()[extras.kinds_offset.get() as usize..];
    if !with_compat {
        kinds = &kinds[..kinds.len() - table.compat().size()];
        header.flags &= !HAS_COMPAT;
    }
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
    let head = [header.as_bytes(), extras.as_bytes(), entry.as_bytes()].concat();
    [&head, code.as_bytes(), kinds].concat()
}

/// Of the entries that share a program, keeps only the first.
pub(crate) fn one_entry_per_program(table: &Table) -> Vec<Entry> {
    let mut entries = table.entries().to_vec();
    entries.sort_by_key(|entry| entry.start.get());
    entries.dedup_by_key(|entry| entry.start);
    entries
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for spec in spec::all_specs() {
        let table = spec.table();
        let entries = one_entry_per_program(table);
        seeds.extend(entries.iter().map(|entry| extract(table, entry, false)));
        seeds.extend(entries.first().map(|entry| extract(table, entry, true)));
        seeds.push(table.as_bytes().to_vec());
    }
    // Keep one seed of each length: most ioctls take one flat struct, and differ only in its size.
    seeds.sort_by_key(Vec::len);
    seeds.dedup_by_key(|seed| seed.len());
    let whole = [0, 0, 0, 0, 1, 0, 0, 0].repeat(16);
    // The first 15 bytes choose the call and its variables. The next cuts the first buffer short.
    let cut = [&[0; 15][..], &[walk::ONE_SHORT], &whole].concat();
    let with_choices = |table: &Vec<u8>| [&whole, &cut].map(|reader| [&table[..], reader].concat());
    seeds.iter().flat_map(with_choices).collect()
}

/// C identifies a kind by its name and Rust by its index, and a table may list a name twice.
/// Replaces each index by the first with that name, so that the two can be compared.
fn use_first_of_equal_kinds(table: &Table, found: &mut Found) {
    for reference in &mut found.references {
        if let Referent::DescriptorOut { kind } = &mut reference.target {
            let name = table.kinds().nth(*kind);
            let first = table.kinds().position(|other| Some(other) == name);
            *kind = first.expect("the table has this kind");
        }
    }
}

fn compare_call(table: &Table, c_spec: &ffi::Spec, call: &Call, reader: &mut InputReader) {
    let [mut rust, mut c] = [(); 2].map(|()| FakeCaller::new(call, reader.clone()));
    let outcome = walk::ioctl_or_command(table, call, &mut rust).map(|walked| {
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
    let in_c = c_spec.walk(table, call, &mut c);
    assert_eq!(in_c, outcome, "C is on the left");
    assert_eq!((c.found, c.variables), (rust.found, rust.variables));
    *reader = rust.reader;
}

fn compare_record(table: &Table, c_spec: &ffi::Spec, call: &Call, reader: &InputReader) {
    let [mut rust, mut c] = [(); 2].map(|()| {
        let mut caller = FakeCaller::new(call, reader.clone());
        caller.read_record(table.record_size());
        caller
    });
    let mut variables = rust.variables;
    let outcome = table.walk_read(&mut variables, &mut rust);
    assert_eq!(c_spec.walk_read(&mut c), outcome, "C is on the left");
    assert_eq!((c.found, c.variables), (rust.found, variables));
}

/// Converts one buffer of an i386 program's call, or some records.
fn compare_conversion(table: &Table, c_spec: &ffi::Spec, mut reader: InputReader) {
    let compat = table.compat();
    let (cmd, layout, site) = match reader.choose(&compat.entries).filter(|_| !reader.rarely()) {
        Some(entry) => {
            let layout = reader.choose(compat.layouts_of(entry));
            let site = layout.map_or(0, |layout| layout.site.get());
            (walk::call(&entry.i386, &mut reader).cmd, layout, Some(site))
        }
        None => (0, compat.record_layout(), None),
    };
    let size = layout.map_or(0, |layout| usize::from(layout.narrow_size));
    let (salt, more) = (reader.get(), reader.below(32));
    let mut rust = Trip::new(compat, cmd, site, reader.bytes(size + more), salt);
    let mut c = rust.clone();
    let outcome = rust.run(compat).inspect_err(|&errno| check_errno(errno));
    assert_eq!(c_spec.round_trip(&mut c), outcome, "C is on the left");
    if outcome.is_ok() {
        assert_eq!(c, rust);
    }
}

/// Runs both verifiers and both walkers, and compares them. Returns whether the table is valid.
pub(crate) fn compare(bytes: &[u8], mut reader: InputReader) -> bool {
    // A copy of exactly its size, so that AddressSanitizer sees a read past it.
    let bytes = Box::<[u8]>::from(bytes);
    let (table, c_spec) = match (Table::parse(&bytes), ffi::Spec::verify(&bytes)) {
        (Ok(table), Some(c_spec)) => (table, c_spec),
        (Err(_), None) => return false,
        (rust, _) => panic!("the guest's verifier disagrees with {rust:?}"),
    };
    assert!(c_spec.describes(&table));

    assert!(table.cache_type(reader.clone().get()) <= CACHE_UC);
    let verdicts = [
        table.check_mmap(reader.clone().get()),
        table.check_write(reader.clone().take(32), true),
    ];
    verdicts
        .into_iter()
        .filter_map(Result::err)
        .for_each(check_errno);
    compare_conversion(&table, &c_spec, reader.clone());
    for index in 0..MAX_CALLS {
        let entry = reader.choose(table.entries());
        let call = walk::call(entry.unwrap_or(&Entry::new_zeroed()), &mut reader);
        if index == 0 {
            compare_record(&table, &c_spec, &call, &reader);
        }
        compare_call(&table, &c_spec, &call, &mut reader);
        if reader.is_empty() {
            break;
        }
    }
    true
}

fn run(input: &[u8]) -> bool {
    let size = Header::ref_from_prefix(input).map_or(usize::MAX, |(h, _)| h.size.get() as usize);
    let mut reader = InputReader::new(input);
    compare(reader.take(size), reader)
}

#[test]
fn both_walkers_agree_and_keep_within_their_buffers() {
    TARGET.check(3000);
}
