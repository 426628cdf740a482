// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Emits instructions, and allocates registers like a stack.

use devfile_table::format::{Insn, Op, REG_SIZE, REG_ZERO, REGISTERS};

use crate::{Result, bail};

pub struct Assembler {
    code: Vec<Insn>,
    free: u8,
    line: u32,
}

/// A forward jump whose target is not known yet.
#[must_use]
pub struct Jump(usize);

/// A loop over the bytes of a view.
#[must_use]
pub struct Loop {
    /// The register that holds the current offset.
    pub cursor: u8,
    top: u32,
    exit: Jump,
}

impl Assembler {
    /// `line` is the line of the ioctl's declaration, for error messages.
    pub fn new(line: u32) -> Assembler {
        Assembler {
            code: Vec::new(),
            free: REG_SIZE + 1,
            line,
        }
    }

    pub fn finish(mut self) -> Vec<Insn> {
        self.emit(Op::End, Insn::default());
        self.code
    }

    pub fn register(&mut self) -> Result<u8> {
        if self.free == REGISTERS {
            bail!(
                self.line,
                "the rules need over {REGISTERS} registers: nest expressions and arrays less"
            );
        }
        self.free += 1;
        Ok(self.free - 1)
    }

    /// Frees the register, and every register that was allocated after it.
    pub fn release(&mut self, register: u8) {
        self.free = register;
    }

    /// The next register that would be allocated, for a later `release`.
    pub fn mark(&self) -> u8 {
        self.free
    }

    pub fn here(&self) -> u32 {
        // Saturating is safe: a program that long exceeds the table's size, and is rejected later.
        self.code.len().try_into().unwrap_or(u32::MAX)
    }

    pub fn emit(&mut self, op: Op, operands: Insn) {
        self.code.push(Insn {
            op: op as u8,
            ..operands
        });
    }

    pub fn calculate(&mut self, op: Op, a: u8, b: u8, c: u8) {
        let mut operands = Insn::default();
        (operands.a, operands.b, operands.c) = (a, b, c);
        self.emit(op, operands);
    }

    /// Emits an instruction whose only operands are `a`, `b` and `imm`.
    pub fn immediate(&mut self, op: Op, a: u8, b: u8, imm: u32) {
        let mut operands = Insn::default();
        (operands.a, operands.b, operands.imm) = (a, b, imm.into());
        self.emit(op, operands);
    }

    pub fn set(&mut self, a: u8, value: u32) {
        self.immediate(Op::Const, a, 0, value);
    }

    /// `r[a] = r[a] OP value`
    pub fn apply(&mut self, op: Op, a: u8, value: u32) -> Result<()> {
        let operand = self.register()?;
        self.set(operand, value);
        self.calculate(op, a, a, operand);
        self.release(operand);
        Ok(())
    }

    pub fn refuse(&mut self, errno: u32) {
        self.immediate(Op::Refuse, 0, 0, errno);
    }

    /// Refuses the call unless the register `condition` is 0.
    pub fn refuse_if(&mut self, condition: u8, errno: u32) {
        let accepted = self.jump_if_zero(condition);
        self.refuse(errno);
        self.patch_jump(accepted);
    }

    pub fn jump_if_zero(&mut self, b: u8) -> Jump {
        self.immediate(Op::JumpIfZero, 0, b, 0);
        Jump(self.code.len() - 1)
    }

    pub fn jump(&mut self) -> Jump {
        self.jump_if_zero(REG_ZERO)
    }

    /// Ends the walk over the argument. What follows runs over the results.
    pub fn begin_after(&mut self) {
        self.immediate(Op::After, 0, 0, self.here().saturating_add(2));
        self.emit(Op::End, Insn::default());
    }

    pub fn patch_jump(&mut self, Jump(from): Jump) {
        self.code[from].imm = self.here().into();
    }

    pub fn begin_loop(&mut self, view: u8, from: u32) -> Result<Loop> {
        let (cursor, more) = (self.register()?, self.register()?);
        self.set(cursor, from);
        let top = self.here();
        self.calculate(Op::Length, more, view, 0);
        self.calculate(Op::Less, more, cursor, more);
        let exit = self.jump_if_zero(more);
        self.release(more);
        Ok(Loop { cursor, top, exit })
    }

    pub fn end_loop(&mut self, Loop { cursor, top, exit }: Loop, stride: u32) {
        // `begin_loop` allocated this register, so it is within range.
        let step = cursor + 1;
        self.set(step, stride);
        self.calculate(Op::Add, cursor, cursor, step);
        self.immediate(Op::JumpIfZero, 0, REG_ZERO, top);
        self.patch_jump(exit);
        self.release(cursor);
    }
}
