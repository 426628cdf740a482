// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Checks on seeded random inputs that the guest's C walker agrees with the engine's Rust one, and
//! that a walk over the caller's bytes agrees with a walk over the bytes on the wire.

mod common;

use std::collections::HashSet;

use common::round_trip::Trip;
use common::script::Script;
use common::*;
use devfile_spec::Spec;
use devfile_table::format::*;
use devfile_table::{Action, BY_VALUE, Buffer, Call, Reference, Refusal, Table, Target};
use fastrand::Rng;

const SEED: u64 = 0x6465_7666;
/// An ioctl is walked this many times the square of its program's length, because long programs
/// have paths that are rarely taken.
const WALKS_FACTOR: usize = 3;
const MAX_WALKS_PER_IOCTL: usize = 6000;
const MUTANTS_PER_SPEC: usize = 2000;

fn specs() -> Vec<Spec> {
    [devfile_spec::builtin(), vec![CONSTRUCTS.clone()]].concat()
}

fn program_at(table: &Table, start: u32) -> &[Insn] {
    let code = &table.code()[start as usize..];
    code.split_inclusive(|insn| insn.op() == Some(Op::End))
        .next()
        .unwrap()
}

fn program<'a>(table: &'a Table, entry: &Entry) -> &'a [Insn] {
    program_at(table, entry.start.get().into())
}

/// The ioctl's `after` program, or an empty slice if it has none.
fn after_program<'a>(table: &'a Table, entry: &Entry) -> &'a [Insn] {
    let start = immediates(program(table, entry), Op::After).next();
    start.map_or(&[], |start| program_at(table, start))
}

fn immediates(program: &[Insn], op: Op) -> impl Iterator<Item = u32> {
    program
        .iter()
        .filter(move |insn| insn.op() == Some(op))
        .map(|insn| insn.imm.get())
}

/// Uniformly random bytes would nearly always fail the first check, so most words are small or are
/// constants from the program.
fn random_word(rng: &mut Rng, constants: &[u32]) -> u32 {
    match rng.u8(..16) {
        0..5 => 0,
        5..9 => rng.u32(..4),
        9..13 => rng.choice(constants).map_or(1, |constant| *constant),
        13 => rng.u32(..16) << (8 * rng.u32(..4)),
        14 => u32::MAX - rng.u32(..3),
        _ => rng.u32(..),
    }
}

fn random_walk(rng: &mut Rng, table: &Table, entry: &Entry) -> (Call, Walk) {
    let constants: Vec<u32> = immediates(program(table, entry), Op::Const).collect();
    // The size of a versioned struct is among the constants.
    let size = match rng.choice(&constants) {
        // Most commands' programs begin by loading the only length that they accept.
        _ if entry.is_command() && rng.bool() => constants.first().copied().unwrap_or(0),
        Some(&known) if known < 1024 && rng.bool() => known + 4 * rng.u32(..2),
        _ => rng.u32(..40),
    };
    let size = with_size(0, size) & !entry.mask.get();
    let stray_bit = if rng.u8(..20) == 0 {
        1 << rng.u32(..32)
    } else {
        0
    };
    let call = Call {
        cmd: (rng.u32(entry.first.get()..=entry.last.get()) | size) ^ stray_bit,
        arg: if rng.bool() {
            rng.u64(..8)
        } else {
            rng.u64(..)
        },
        compat: rng.u8(..20) == 0,
        max_bytes: if rng.u8(..20) == 0 {
            rng.u32(..200)
        } else {
            8192
        },
    };
    let reads_halves = |insn: &Insn| insn.op() == Some(Op::Load) && insn.d == 2;
    let in_halves = program(table, entry).iter().any(reads_halves) && rng.u8(..3) == 0;
    let walk = walk_with(
        table,
        &call,
        random_variables(rng),
        |buffer| match in_halves {
            true => small_halves(rng, buffer.len),
            false => random_bytes(rng, buffer.len, &constants),
        },
    );
    (call, walk)
}

/// Small 16-bit values, for structs of 16-bit fields, where small 32-bit words would leave every
/// second field 0.
fn small_halves(rng: &mut Rng, len: u32) -> Vec<u8> {
    let byte = |at| {
        if at % 2 == 0 && rng.bool() {
            rng.u8(..8)
        } else {
            0
        }
    };
    (0..len).map(byte).collect()
}

/// Returns `len` random bytes, or occasionally fewer.
fn random_bytes(rng: &mut Rng, len: u32, constants: &[u32]) -> Vec<u8> {
    let valid = if rng.u8(..8) == 0 {
        rng.u32(..=len)
    } else {
        len
    };
    let content: Vec<u32> = (0..valid.div_ceil(4))
        .map(|_| random_word(rng, constants))
        .collect();
    words(&content)[..valid as usize].to_vec()
}

/// What a hostile back end might return: some words are as they were sent, and the rest are new.
fn random_results(rng: &mut Rng, table: &Table, walk: &Walk) -> Vec<Vec<u8>> {
    let constants: Vec<u32> = immediates(program_at(table, walk.after), Op::Const).collect();
    let returned = |(buffer, sent): (&Buffer, &Vec<u8>)| {
        let mut bytes = random_bytes(rng, buffer.len, &constants);
        for (word, sent) in bytes.chunks_exact_mut(4).zip(sent.chunks_exact(4)) {
            if rng.bool() {
                word.copy_from_slice(sent);
            }
        }
        bytes
    };
    walk.buffers
        .iter()
        .zip(&walk.contents)
        .map(returned)
        .collect()
}

fn random_variables(rng: &mut Rng) -> [u64; 4] {
    std::array::from_fn(|_| rng.u64(..3))
}

fn op_of_reference(reference: &Reference) -> Op {
    match reference.target {
        Target::DescriptorIn if reference.parent == BY_VALUE => Op::DescriptorValue,
        Target::DescriptorIn => Op::DescriptorIn,
        Target::DescriptorOut { .. } => Op::DescriptorOut,
        Target::Kept { .. } if reference.is_pinned() => Op::Pin,
        Target::Kept { .. } => Op::Keep,
    }
}

fn op_of_action(action: &Action) -> Op {
    match action {
        Action::Recall { .. } => Op::Recall,
        Action::Timestamp { .. } => Op::Timestamp,
        Action::Renumber { .. } | Action::Device { .. } => Op::Renumber,
        Action::Remember { .. } => Op::SetVariable,
        Action::Sync { .. } => Op::Sync,
        Action::Forget { .. } => Op::Forget,
        Action::Adopt { .. } => Op::Adopt,
    }
}

/// Adds a walk to the script, and then a walk over random results if the ioctl has an `after`
/// program.
fn replay(
    script: &mut Script,
    rng: &mut Rng,
    table: &Table,
    call: &Call,
    walk: &Walk,
) -> Vec<Action> {
    script.walk(table, call, walk);
    if walk.after == 0 {
        return Vec::new();
    }
    let results = random_results(rng, table, walk);
    script.after(table, call, walk, random_variables(rng), &results)
}

fn replay_records(script: &mut Script, rng: &mut Rng, table: &Table, count: usize) {
    for _ in 0..count {
        let record = random_bytes(rng, table.record_size(), &[]);
        script.read(table, random_variables(rng), record);
    }
}

/// Walks each ioctl on random inputs, and fails unless the walks reach all of its nested buffers,
/// references and refusals.
fn explore(spec: &Spec, mut visit: impl FnMut(&Call, &Walk)) {
    let (table, mut rng) = (spec.table(), Rng::with_seed(SEED));
    for (entry, name) in table.entries().iter().zip(spec.ioctl_names()) {
        let program = program(table, entry);
        let (mut refusals, mut deepest) = (HashSet::new(), 0);
        let mut references = HashSet::new();
        let len = program.len() + after_program(table, entry).len();
        for _ in 0..(WALKS_FACTOR * len.pow(2)).min(MAX_WALKS_PER_IOCTL) {
            let (call, walk) = random_walk(&mut rng, table, entry);
            match walk.result {
                Ok(_) if !entry.covers(call.cmd) => {}
                Ok(_) => deepest = deepest.max(depth(&walk.buffers)),
                Err(Refusal::Errno(errno)) => _ = refusals.insert(errno.cast_unsigned()),
                Err(_) => {}
            }
            if entry.covers(call.cmd) {
                references.extend(walk.references.iter().map(|r| op_of_reference(r) as u8));
            }
            visit(&call, &walk);
        }
        for op in [
            Op::DescriptorIn,
            Op::DescriptorValue,
            Op::DescriptorOut,
            Op::Keep,
            Op::Pin,
        ] {
            let has_it = immediates(program, op).next().is_some();
            assert_eq!(references.contains(&(op as u8)), has_it, "{op:?} in {name}");
        }
        assert_eq!(
            deepest,
            nesting(program),
            "{name} was not walked to its full depth"
        );
        for errno in immediates(program, Op::Refuse) {
            assert!(refusals.contains(&errno), "{name} never gave errno {errno}");
        }
    }
}

fn depth(buffers: &[Buffer]) -> usize {
    let ancestors = |buffer| {
        std::iter::successors(Some(buffer), |b: &&Buffer| {
            Some(&buffers[b.parent? as usize])
        })
    };
    buffers
        .iter()
        .map(|buffer| ancestors(buffer).count() - 1)
        .max()
        .unwrap_or(0)
}

fn nesting(program: &[Insn]) -> usize {
    let (mut depths, mut deepest) = ([0; VIEWS as usize], 0);
    for insn in program.iter().filter(|insn| insn.op() == Some(Op::Follow)) {
        depths[usize::from(insn.a)] = depths[usize::from(insn.b)] + 1;
        deepest = deepest.max(depths[usize::from(insn.a)]);
    }
    deepest
}

fn mutate(rng: &mut Rng, table: &[u8]) -> Vec<u8> {
    let mut bytes = table.to_vec();
    for _ in 0..rng.u8(1..4) {
        let end = if rng.u8(..8) == 0 {
            size_of::<Header>()
        } else {
            bytes.len()
        };
        let byte = &mut bytes[rng.usize(..end)];
        *byte = match rng.u8(..4) {
            0 => *byte ^ 1 << rng.u8(..8),
            1 => rng.u8(..),
            _ => rng.u8(..24),
        };
    }
    if rng.u8(..50) == 0 {
        bytes.resize(rng.usize(..bytes.len() + 8), 0);
    }
    bytes
}

#[test]
fn the_test_spec_uses_every_opcode() {
    let known: HashSet<u8> = (0..=u8::MAX)
        .filter(|&op| {
            Insn {
                op,
                ..Insn::default()
            }
            .op()
            .is_some()
        })
        .collect();
    let table = CONSTRUCTS.table();
    let code = table.code().iter().chain(&table.compat().code);
    assert_eq!(code.map(|insn| insn.op).collect::<HashSet<_>>(), known);
}

#[test]
fn c_and_rust_walk_alike() {
    let (mut script, mut rng) = (Script::default(), Rng::with_seed(SEED));
    for spec in specs() {
        let table = script.verify(spec.table().as_bytes()).unwrap();
        let mut reached = HashSet::new();
        explore(&spec, |call, walk| {
            let actions = replay(&mut script, &mut rng, &table, call, walk);
            reached.extend(actions.iter().map(|action| op_of_action(action) as u8));
        });
        for op in [
            Op::Recall,
            Op::Timestamp,
            Op::Sync,
            Op::Forget,
            Op::Adopt,
            Op::Renumber,
        ] {
            let mut programs = table
                .entries()
                .iter()
                .map(|entry| after_program(&table, entry));
            let has_it = programs.any(|program| immediates(program, op).next().is_some());
            assert_eq!(reached.contains(&(op as u8)), has_it, "{op:?} in {table:?}");
        }
        replay_records(&mut script, &mut rng, &table, 100);
    }

    // Random inputs stay too small for the limits on references and buffers.
    let table = CONSTRUCTS.table();
    for count in [64, 65] {
        let call = call(with_size(number(&CONSTRUCTS, "T_MANY"), 4 * count));
        script.walk(table, &call, &walk_call(table, &call, &[vec![0; 4 * 65]]));
    }
    for count in [2046, 2047] {
        let call = call(number(&CONSTRUCTS, "T_TRANSFER"));
        let contents = [words(&[1, 0, count, 0]), vec![0; 16 * 2047]];
        script.walk(table, &call, &walk_call(table, &call, &contents));
    }
    script.assert_c_agrees();
}

#[test]
fn c_and_rust_verify_and_walk_mutated_tables_alike() {
    let (mut script, mut rng) = (Script::default(), Rng::with_seed(SEED));
    for spec in specs() {
        let original = spec.table();
        for _ in 0..MUTANTS_PER_SPEC {
            let Some(mutant) = script.verify(&mutate(&mut rng, original.as_bytes())) else {
                continue;
            };
            let changed = mutant
                .entries()
                .iter()
                .zip(original.entries())
                .filter(|(new, old)| {
                    new.flags != old.flags
                        || program(&mutant, new) != program(original, old)
                        || after_program(&mutant, new) != after_program(original, old)
                });
            for (entry, _) in changed.take(2).collect::<Vec<_>>().repeat(4) {
                let (call, walk) = random_walk(&mut rng, &mutant, entry);
                replay(&mut script, &mut rng, &mutant, &call, &walk);
            }
            replay_records(&mut script, &mut rng, &mutant, 1);
        }
    }

    let (e2big, enomem, efault, einval, enotty) = ("(7))", "(12))", "(14))", "(22))", "(25))");
    for outcome in [
        "invalid",
        "Ok(1)",
        "after 0",
        "after 14",
        "after 25",
        "(Unknown)",
        "(NoCompat)",
        e2big,
        enomem,
        efault,
        einval,
        enotty,
    ] {
        let count = script
            .expected
            .iter()
            .filter(|line| line.ends_with(outcome))
            .count();
        assert!(count >= 20, "only {count} records end in {outcome}");
    }
    script.assert_c_agrees();
}

/// Adds the conversion of one random buffer of an i386 program's call, or of random records.
fn convert_randomly(script: &mut Script, rng: &mut Rng, table: &Table) {
    let compat = table.compat();
    let (cmd, layout, site) = match rng.choice(&compat.entries).filter(|_| rng.u8(..8) != 0) {
        Some(entry) => {
            let size = with_size(0, 4 * rng.u32(..40)) & !entry.i386.mask.get();
            let cmd = rng.u32(entry.i386.first.get()..=entry.i386.last.get()) | size;
            let layout = rng.choice(compat.layouts_of(entry));
            (cmd, layout, Some(layout.map_or(0, |it| it.site.get())))
        }
        None => (0, compat.record_layout(), None),
    };
    let size = layout.map_or(0, |layout| layout.narrow_size.get().min(2000));
    let constants: Vec<u32> = immediates(&compat.code, Op::Const).collect();
    let len = u32::from(size) * rng.u32(1..3);
    let narrow = random_bytes(rng, len, &constants);
    script.convert(table, Trip::new(compat, cmd, site, narrow, rng.u8(..9)));
}

#[test]
fn c_and_rust_convert_alike_also_with_mutated_tables() {
    let (mut script, mut rng) = (Script::default(), Rng::with_seed(SEED));
    for spec in specs() {
        let (bytes, compat) = (spec.table().as_bytes(), spec.table().compat());
        script.verify(bytes);
        for _ in 0..20 * compat.entries.len() + 20 {
            convert_randomly(&mut script, &mut rng, spec.table());
        }
        for _ in 0..compat.size().min(500) {
            let mut mutant = bytes.to_vec();
            let at = bytes.len() - 1 - rng.usize(..compat.size());
            mutant[at] = match rng.bool() {
                true => mutant[at] ^ 1 << rng.u8(..8),
                false => rng.u8(..24),
            };
            if let Some(mutant) = script.verify(&mutant) {
                (0..8).for_each(|_| convert_randomly(&mut script, &mut rng, &mutant));
            }
        }
    }
    for outcome in [
        "invalid",
        "converted 0",
        "converted 1",
        "conversion 2",
        "conversion 22",
    ] {
        let lines = script.expected.iter();
        let count = lines.filter(|line| line.ends_with(outcome)).count();
        assert!(count >= 20, "only {count} records end in {outcome}");
    }
    script.assert_c_agrees();
}

/// Blanks the field as the guest does for the wire, and returns the reference that the engine
/// should then find.
fn blank_reference(reference: &Reference, wire: &mut [Vec<u8>]) -> Reference {
    let (value, width) = match reference.target {
        Target::DescriptorIn => ((reference.value.cast_signed() >> 63).cast_unsigned(), 4),
        Target::DescriptorOut { .. } => (reference.value, 4),
        Target::Kept { .. } => ((reference.value != 0).into(), 8),
    };
    if reference.parent != BY_VALUE {
        wire[reference.parent as usize][reference.slot as usize..][..width]
            .copy_from_slice(&value.to_le_bytes()[..width]);
    }
    Reference {
        value,
        ..*reference
    }
}

#[test]
fn without_variables_the_engine_finds_every_field_to_clear() {
    let mut rng = Rng::with_seed(SEED);
    for spec in specs() {
        explore(&spec, |call, walk| {
            if walk.after == 0 {
                return;
            }
            let results = random_results(&mut rng, spec.table(), walk);
            let recalls = |variables| {
                let mut actions = walk_after(spec.table(), call, walk, variables, &results).actions;
                actions.retain(|action| op_of_action(action) == Op::Recall);
                actions
            };
            assert_eq!(
                recalls([0; 4]),
                recalls(random_variables(&mut rng)),
                "{call:x?}"
            );
        });
    }
}

#[test]
fn a_walk_over_blanked_fields_finds_the_same_buffers_and_references() {
    for spec in specs() {
        explore(&spec, |call, guest| {
            let Ok(arg) = guest.result else { return };
            let blank = |buffer: &Buffer| Buffer {
                address: (buffer.address != 0).into(),
                ..*buffer
            };
            let blanked: Vec<Buffer> = guest.buffers.iter().map(blank).collect();
            let mut wire = guest.contents.clone();
            for Buffer {
                address,
                parent,
                slot,
                ..
            } in blanked.iter().filter(|buffer| buffer.parent.is_some())
            {
                wire[parent.unwrap() as usize][*slot as usize..][..8]
                    .copy_from_slice(&address.to_le_bytes());
            }

            let references: Vec<Reference> = guest
                .references
                .iter()
                .map(|reference| blank_reference(reference, &mut wire))
                .collect();

            let call = Call {
                arg,
                compat: false,
                ..*call
            };
            let mut wire = wire.into_iter();
            let engine = walk_with(spec.table(), &call, guest.variables, |_| {
                wire.next().unwrap_or_default()
            });
            assert_eq!(
                (
                    engine.result,
                    engine.after,
                    engine.buffers,
                    engine.references
                ),
                (Ok(arg), guest.after, blanked, references),
                "{call:x?}"
            );
        });
    }
}
