// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Lowers the reading, setting and looking up of variables.

use devfile_table::format::*;
use devfile_table::{DIR_IN, DIR_OUT};

use super::Lowering;
use crate::ast::{Expr, LookUp};
use crate::{Result, bail};

const ENOTTY: u32 = 25;

impl Lowering<'_> {
    pub(super) fn get_variable(&mut self, index: u32, to: u8) -> Result<()> {
        if let Some(after) = &mut self.after {
            after.reads_variable = true;
        }
        // A conversion ends before the walk sees its buffer, and so hides nothing from the engine.
        self.taint.reads += u32::from(self.compat.is_none());
        let index = self.own_variable(index)?;
        self.asm.immediate(Op::GetVariable, to, 0, index);
        Ok(())
    }

    /// Turns an index from `File::variable` into the one for this kind of program.
    fn own_variable(&self, index: u32) -> Result<u32> {
        let count = u32::try_from(VARIABLES).expect("a few");
        if (index >= count) != self.compat.is_some() {
            bail!(
                self.name.line,
                "`compat` lines and other rules share no variables: declare one for each, with `compat variable` and `variable`"
            );
        }
        Ok(index % count)
    }

    pub(super) fn set_variable(&mut self, index: u32, value: &Expr, mode: u8) -> Result<Insn> {
        self.sets_variable = true;
        Ok(Insn {
            a: self.value(value)?,
            mode,
            imm: self.own_variable(index)?.into(),
            ..Insn::default()
        })
    }

    pub(super) fn look_up(&mut self, look_up: &LookUp) -> Result<()> {
        let (name, line) = (&look_up.ioctl.text, look_up.ioctl.line);
        let takes_a_key =
            |cmd: &u32| cmd >> IOC_DIR_SHIFT == DIR_IN | DIR_OUT && ioc_size(*cmd) >= 4;
        let cmd = u32::try_from(self.headers.constant(&look_up.ioctl)).ok();
        let Some(cmd) = cmd.filter(takes_a_key) else {
            bail!(
                line,
                "{name} cannot be asked about a key: name an `inout` ioctl of at least 32 bits"
            );
        };
        let key = self.value(&look_up.key)?;
        // The engine gets only the variables that the walk ends with.
        if self.taint.reads != 0 {
            bail!(
                line,
                "`look_up` replaces a variable that has been read: move it up"
            );
        }
        self.taint.reads += 1;
        self.taint.condition = true;

        let found = self.asm.register()?;
        self.asm.set(found, cmd);
        let operands = Insn {
            a: found,
            b: key,
            c: found,
            mode: MODE_KEYED,
            imm: self.own_variable(look_up.variable)?.into(),
            ..Insn::default()
        };
        self.asm.emit(Op::GetVariable, operands);
        // A guest that ignores the mode has only the latest variables, which may be another key's.
        self.asm.calculate(Op::Equal, found, found, key);
        self.asm.calculate(Op::Equal, found, found, REG_ZERO);
        self.asm.refuse_if(found, ENOTTY);
        self.asm.release(key);
        Ok(())
    }
}
