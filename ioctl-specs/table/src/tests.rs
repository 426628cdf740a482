// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests the verifier and the walker on malformed or hostile tables, which the compiler would never
//! produce.

use zerocopy::{FromZeros, IntoBytes};

use crate::format::*;
use crate::*;

const IN: u8 = 1;

fn insn(op: Op, [a, b, c, d]: [u8; 4], mode: u8, imm: u32) -> Insn {
    Insn {
        op: op as u8,
        a,
        b,
        c,
        d,
        mode,
        scale: 0.into(),
        imm: imm.into(),
    }
}

/// A table in which ioctl 1 runs a given program, and ioctl 2 an empty one.
struct Draft {
    header: Header,
    entries: [Entry; 2],
    code: Vec<Insn>,
}

impl Draft {
    fn new(program: &[Insn]) -> Draft {
        let code = [program, &[insn(Op::End, [0; 4], 0, 0)]].concat();
        let entry = |cmd: u32, start: usize| Entry {
            first: cmd.into(),
            last: cmd.into(),
            mask: u32::MAX.into(),
            start: u16::try_from(start).unwrap().into(),
            flags: 0.into(),
        };
        let entries = [entry(1, 0), entry(2, program.len())];
        let word = |value: usize| u32::try_from(value).unwrap().into();
        let code_offset = size_of::<Header>() + size_of_val(&entries);
        let mut header = Header {
            magic: MAGIC,
            version: VERSION.into(),
            size: word(code_offset + code.as_bytes().len()),
            entries_offset: word(size_of::<Header>()),
            nr_entries: 2.into(),
            code_offset: word(code_offset),
            nr_insns: word(code.len()),
            ..Header::new_zeroed()
        };
        header.name[0] = b'a';
        Draft {
            header,
            entries,
            code,
        }
    }

    fn parse(&self) -> Result<Table, Error> {
        Table::parse(
            &[
                self.header.as_bytes(),
                self.entries.as_bytes(),
                self.code.as_bytes(),
            ]
            .concat(),
        )
    }

    fn walk(&self, cmd: u32) -> Result<u64, Refusal> {
        self.walk_over(cmd, Ok(()))
    }

    fn walk_over(&self, cmd: u32, fetched: Result<(), i32>) -> Result<u64, Refusal> {
        let call = Call {
            cmd,
            arg: 8,
            compat: false,
            max_bytes: 4096,
        };
        self.parse()
            .unwrap()
            .walk(&call, &mut Zeros(fetched))
            .map(|walked| walked.wire_arg)
    }
}

struct Zeros(Result<(), i32>);

impl Source for Zeros {
    fn fetch(&mut self, _: &Buffer) -> Result<(), i32> {
        self.0
    }

    fn refer(&mut self, _: &Reference) -> Result<(), i32> {
        Ok(())
    }

    fn bytes(&self, _: u32) -> &[u8] {
        &[0; 64]
    }
}

fn verdict(change: fn(&mut Draft)) -> Option<Error> {
    let mut draft = Draft::new(&[]);
    change(&mut draft);
    draft.parse().err()
}

fn with_argument(rest: &[Insn]) -> Draft {
    let argument = [
        insn(Op::Const, [3, 0, 0, 0], 0, 64),
        insn(Op::Argument, [0, 0, 0, 3], IN, 0),
    ];
    Draft::new(&[&argument, rest].concat())
}

#[test]
fn a_bad_header_is_refused() {
    assert_eq!(verdict(|_| ()), None);
    assert_eq!(verdict(|d| d.header.magic[0] = 0), Some(Error::Magic));
    assert_eq!(
        verdict(|d| d.header.version.set(2)),
        Some(Error::Version(2))
    );
    assert_eq!(verdict(|d| d.header.size += 1), Some(Error::Size));
    assert_eq!(verdict(|d| d.header.name[0] = 0), Some(Error::Name));
    assert_eq!(verdict(|d| d.header.name.fill(b'a')), Some(Error::Name));
    assert_eq!(verdict(|d| d.header.shim[0] = b'/'), Some(Error::Name));
    assert_eq!(verdict(|d| d.header.nr_insns += 1), Some(Error::Section));
    assert_eq!(
        verdict(|d| d.header.nr_entries.set(1 << 28)),
        Some(Error::Section)
    );
    assert_eq!(
        verdict(|d| d.header.code_offset.set(0)),
        Some(Error::Section)
    );
    assert_eq!(Table::parse(&MAGIC).err(), Some(Error::Size));
    assert_eq!(
        Draft::new(&vec![Insn::default(); 6000]).parse().err(),
        Some(Error::Size)
    );
}

#[test]
fn a_walk_cannot_leave_the_code() {
    assert_eq!(
        verdict(|d| d.entries[1].start.set(1)),
        Some(Error::Entry(1))
    );
    assert_eq!(
        verdict(|d| d.code[0].op = Op::Add as u8),
        Some(Error::Unterminated)
    );
    assert_eq!(
        verdict(|d| d.header.nr_insns.set(0)),
        Some(Error::Unterminated)
    );
}

#[test]
fn bad_operands_are_refused() {
    let bad = [
        insn(Op::Refuse, [0; 4], 0, 0),
        insn(Op::Refuse, [0; 4], 0, 512),
        insn(Op::JumpIfZero, [0; 4], 0, 2),
        insn(Op::Const, [REGISTERS, 0, 0, 0], 0, 0),
        insn(Op::Load, [0, VIEWS, 0, 4], 0, 0),
        insn(Op::Load, [0, 0, 0, 3], 0, 0),
        insn(Op::Length, [0, VIEWS, 0, 0], 0, 0),
        insn(Op::Argument, [0; 4], 0, 0),
        insn(Op::Argument, [0; 4], 0x81, 0),
        insn(Op::Follow, [1, 1, 0, 0], IN, 0),
        insn(Op::Follow, [VIEWS, 0, 0, 0], IN, 0),
        insn(Op::Add, [0, 0, REGISTERS, 0], 0, 0),
        insn(Op::DescriptorIn, [REGISTERS, 0, 0, 0], MODE_KEYED, 0),
        insn(Op::DescriptorOut, [0; 4], 0, 0),
        insn(Op::Keep, [0; 4], 0, 0),
        insn(Op::After, [0; 4], 0, 0),
        insn(Op::After, [0; 4], 0, 2),
        insn(Op::Find, [VIEWS, 0, 0, 0], 0, 0),
        insn(Op::Recall, [0, 0, 0, 2], 0, 0),
        insn(Op::Timestamp, [0; 4], 0xff, 0),
        insn(Op::Forget, [0, 0, 0, REGISTERS], 0, 0),
        insn(Op::SetVariable, [0; 4], 0, 4),
    ];
    for (index, insn) in bad.into_iter().enumerate() {
        assert_eq!(
            Draft::new(&[insn]).parse().err(),
            Some(Error::Insn(0)),
            "case {index}"
        );
    }
}

#[test]
fn what_a_later_release_adds_refuses_only_the_ioctl_that_uses_it() {
    let opcode = Draft::new(&[Insn {
        op: 200,
        a: 255,
        ..Insn::default()
    }]);
    assert_eq!(
        [1, 2].map(|cmd| opcode.walk(cmd)),
        [Err(Refusal::Errno(25)), Ok(0)]
    );

    let mut flags = Draft::new(&[]);
    flags.entries[0].flags.set(0x8000);
    flags.header.flags.set(1 << 31 | READ);
    assert_eq!(
        [1, 2].map(|cmd| flags.walk(cmd)),
        [Err(Refusal::Errno(25)), Ok(0)]
    );
    assert_eq!(flags.parse().unwrap().flags(), READ);
}

#[test]
fn an_endless_loop_ends() {
    assert_eq!(
        Draft::new(&[insn(Op::JumpIfZero, [0; 4], 0, 0)]).walk(1),
        Err(Refusal::Errno(7))
    );
}

#[test]
fn slots_cannot_overlap() {
    let follow = |slot| insn(Op::Follow, [1, 0, 0, 0], IN, slot);
    let walk = |second| with_argument(&[follow(8), follow(second)]).walk(1);
    assert_eq!([8, 15, 4].map(walk), [Err(Refusal::Errno(22)); 3]);
    assert_eq!(walk(16), Ok(1));
}

#[test]
fn references_and_pointers_cannot_overlap() {
    let descriptor = insn(Op::DescriptorIn, [0; 4], 0, 8);
    let walk = |(op, slot)| with_argument(&[descriptor, insn(op, [1, 0, 0, 0], IN, slot)]).walk(1);
    let overlapping = [(Op::DescriptorIn, 11), (Op::Keep, 4), (Op::Follow, 8)];
    assert_eq!(overlapping.map(walk), [Err(Refusal::Errno(22)); 3]);
    assert_eq!(walk((Op::Keep, 12)), Ok(1));
}

#[test]
fn the_first_walk_cannot_act_on_results() {
    let draft = with_argument(&[insn(Op::Recall, [0, 0, 0, 8], 0, 0)]);
    assert_eq!(draft.walk(1), Err(Refusal::Errno(25)));
}

#[test]
fn the_argument_is_one_pointer_or_one_value() {
    let twice = with_argument(&[insn(Op::Argument, [0; 4], IN, 0)]);
    assert_eq!(twice.walk(1), Err(Refusal::Errno(22)));
    let mut both = with_argument(&[]);
    both.entries[0].flags.set(ENTRY_VALUE);
    assert_eq!(both.walk(1), Err(Refusal::Errno(22)));
}

#[test]
fn a_failed_fetch_ends_the_walk() {
    assert_eq!(
        with_argument(&[]).walk_over(1, Err(71)),
        Err(Refusal::Errno(71))
    );
}
