// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The interpreter for the instructions that all kinds of program share: loads, arithmetic and
//! jumps.

use crate::format::*;

// The protocol's errno values are Linux's generic ones.
pub const E2BIG: i32 = 7;
pub const ENOMEM: i32 = 12;
pub const EFAULT: i32 = 14;
pub const EINVAL: i32 = 22;
pub const ENOTTY: i32 = 25;

/// A program's view of one fetched buffer. The default is an empty buffer.
#[derive(Clone, Copy, Default)]
pub struct View {
    pub index: u32,
    pub len: u32,
    /// How many leading bytes the program may read.
    pub valid: u32,
    pub dir: u32,
    /// The lowest offset that the next pointer or descriptor may have. These fields must come in
    /// ascending order, so that none can overlap another.
    pub next_slot: u32,
}

impl View {
    /// A view in which all `len` bytes are valid.
    pub fn whole(index: u32, len: u32) -> View {
        View {
            index,
            len,
            valid: len,
            ..View::default()
        }
    }

    /// Bytes past the valid ones read as 0, as they do for a driver that extends a short struct.
    pub fn read<'m>(self, bytes: impl Fn(u32) -> &'m [u8], offset: u32, width: u8) -> u64 {
        if offset >= self.valid {
            return 0;
        }
        let bytes = bytes(self.index);
        let end = bytes.len().min(self.valid as usize);
        let rest = bytes.get(offset as usize..end).unwrap_or_default();
        // Load a whole word where possible. Assembling one in memory from a shorter copy would
        // stall the load that follows.
        let word = match rest.first_chunk() {
            Some(word) => u64::from_le_bytes(*word),
            None => (rest.iter().rev()).fold(0, |word, &byte| word << 8 | u64::from(byte)),
        };
        word & u64::MAX >> (64 - 8 * width)
    }
}

pub struct Machine<'a> {
    code: &'a [Insn],
    next: usize,
    steps: u32,
    registers: [u64; REGISTERS as usize],
    views: [View; VIEWS as usize],
}

impl<'a> Machine<'a> {
    pub fn new(code: &'a [Insn], start: u32, cmd: u32, value: u64) -> Self {
        let mut machine = Machine {
            code,
            next: start as usize,
            steps: 0,
            registers: Default::default(),
            views: Default::default(),
        };
        machine.set(REG_VALUE, value);
        machine.set(REG_SIZE, ioc_size(cmd).into());
        machine
    }

    /// Runs until an instruction that the caller must handle, and returns it. Returns `None` at the
    /// program's end.
    pub fn advance<'m>(
        &mut self,
        bytes: impl Fn(u32) -> &'m [u8],
    ) -> Result<Option<(Op, &'a Insn)>, i32> {
        while self.steps < MAX_STEPS {
            let insn = &self.code[self.next];
            self.next += 1;
            self.steps += 1;
            match insn.op().ok_or(ENOTTY)? {
                Op::End => return Ok(None),
                Op::Refuse => return Err(insn.imm.get().cast_signed()),
                Op::JumpIfZero if self.get(insn.b) == 0 => self.next = insn.imm.get() as usize,
                Op::JumpIfZero => {}
                Op::Const => self.set(insn.a, insn.imm.get().into()),
                Op::Load => {
                    let value = self.view(insn.b).read(&bytes, self.offset(insn)?, insn.d);
                    let value = match insn.mode & MODE_SIGNED {
                        0 => value,
                        _ => sign_extend(value, insn.d),
                    };
                    self.set(insn.a, value);
                }
                Op::Length => self.set(insn.a, self.view(insn.b).len.into()),
                op if (Op::Add as u8..=Op::LessSigned as u8).contains(&insn.op) => {
                    let value = calculate(op, self.get(insn.b), self.get(insn.c));
                    self.set(insn.a, value.ok_or(EINVAL)?);
                }
                op => return Ok(Some((op, insn))),
            }
        }
        Err(E2BIG)
    }

    pub fn jump(&mut self, start: u16) {
        self.next = start.into();
    }

    pub fn get(&self, register: u8) -> u64 {
        self.registers[usize::from(register)]
    }

    pub fn set(&mut self, register: u8, value: u64) {
        self.registers[usize::from(register)] = value;
    }

    pub fn view(&self, view: u8) -> View {
        self.views[usize::from(view)]
    }

    pub fn view_mut(&mut self, view: u8) -> &mut View {
        &mut self.views[usize::from(view)]
    }

    fn offset(&self, insn: &Insn) -> Result<u32, i32> {
        u32::try_from(self.get(insn.c))
            .ok()
            .and_then(|base| base.checked_add(insn.imm.get()))
            .ok_or(EINVAL)
    }

    /// The offset of the instruction's field, or `None` if the field lies wholly beyond the valid
    /// bytes. A field that is only partly valid gives `EFAULT`.
    pub fn field(&self, insn: &Insn, width: u32) -> Result<Option<u32>, i32> {
        let offset = self.offset(insn)?;
        match self.view(insn.b).valid.saturating_sub(offset) {
            0 => Ok(None),
            room if room < width => Err(EFAULT),
            _ => Ok(Some(offset)),
        }
    }
}

pub fn sign_extend(value: u64, width: u8) -> u64 {
    let spare = 64 - 8 * width;
    ((value << spare).cast_signed() >> spare).cast_unsigned()
}

/// `None` if the result is undefined or does not fit.
fn calculate(op: Op, left: u64, right: u64) -> Option<u64> {
    match op {
        Op::Add => left.checked_add(right),
        Op::Sub => left.checked_sub(right),
        Op::Mul => left.checked_mul(right),
        Op::Div => left.checked_div(right),
        Op::And => Some(left & right),
        Op::Or => Some(left | right),
        Op::ShiftLeft if right < 64 => left.checked_mul(1 << right),
        Op::ShiftRight if right < 64 => Some(left >> right),
        Op::Min => Some(left.min(right)),
        Op::Max => Some(left.max(right)),
        Op::Equal => Some((left == right).into()),
        Op::Less => Some((left < right).into()),
        Op::LessSigned => Some((left.cast_signed() < right.cast_signed()).into()),
        _ => None,
    }
}
