// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs the programs that only the engine needs: the checks of `mmap` and `write`, and the choice
//! of a mapping's cache type. They can do nothing but refuse, with a positive errno.

use crate::Table;
use crate::format::{CACHE_UC, CACHE_WB, Op};
use crate::machine::{ENOTTY, Machine, View};

impl Table {
    pub fn check_mmap(&self, offset: u64) -> Result<(), i32> {
        let Some(start) = self.mmap_start() else {
            return Ok(());
        };
        match Machine::new(self.code(), start, 0, offset).advance(|_| &[])? {
            None => Ok(()),
            Some(_) => Err(ENOTTY),
        }
    }

    /// The cache type that the driver gives a mapping. The spec must state it, because user space
    /// cannot query it.
    pub fn cache_type(&self, offset: u64) -> u32 {
        let run = |start| Machine::new(self.code(), start, 0, offset).advance(|_| &[]);
        match self.cache_start().map(run) {
            // The program returns the type in place of an errno. A real failure has a larger value,
            // and so gets the strictest type, which is always safe.
            Some(Err(code)) => code.cast_unsigned().min(CACHE_UC),
            _ => CACHE_WB,
        }
    }

    /// Checks each whole record of one `write`. `on_host` is true in host placement.
    pub fn check_write(&self, mut data: &[u8], on_host: bool) -> Result<(), i32> {
        let Some(start) = self.write_start() else {
            return Ok(());
        };
        loop {
            let mut machine = Machine::new(self.code(), start, 0, on_host.into());
            let len = match machine.advance(|_| &[])? {
                Some((Op::Argument, insn)) => u32::try_from(machine.get(insn.d)).ok(),
                _ => None,
            };
            let len = len.filter(|&len| len > 0).ok_or(ENOTTY)?;
            let Some((record, rest)) = data.split_at_checked(len as usize) else {
                return Ok(());
            };
            *machine.view_mut(0) = View::whole(0, len);
            if machine.advance(|_| record)?.is_some() {
                return Err(ENOTTY);
            }
            data = rest;
        }
    }
}
