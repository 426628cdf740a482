// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The programs that only the engine runs. They can do nothing but refuse, with a positive errno.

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

    /// The cache type that the driver gives a mapping, which user space cannot find out.
    pub fn cache_type(&self, offset: u64) -> u32 {
        let run = |start| Machine::new(self.code(), start, 0, offset).advance(|_| &[]);
        match self.cache_start().map(run) {
            // A program that fails gets the strictest type, which is never wrong.
            Some(Err(code)) => code.cast_unsigned().min(CACHE_UC),
            _ => CACHE_WB,
        }
    }

    /// Judges each whole record of one `write`. `on_host` says that there is no driver VM.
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
            *machine.view_mut(0) = View {
                len,
                valid: len,
                ..View::default()
            };
            if machine.advance(|_| record)?.is_some() {
                return Err(ENOTTY);
            }
            data = rest;
        }
    }
}
