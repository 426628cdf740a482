// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Widens one buffer of an i386 program, changes it as a driver might, and narrows it again.
//! `c/round_trip.c` does the same with the guest's code. The fuzzer includes both files too.

use devfile_table::format::Layout;
use devfile_table::{Compat, Converter, Narrow};

const ENOENT: i32 = 2;

/// The inputs of a round trip, and afterwards its outputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Trip {
    pub cmd: u32,
    /// `None` for the records of `read` and `write`.
    pub site: Option<u16>,
    pub narrow: Vec<u8>,
    pub wide: Vec<u8>,
    /// Changes the results, and the answers to `ask`. With 3 the call fails, and with 7 `ask` does.
    pub salt: u8,
    pub variables: [u64; 4],
}

fn scramble(bytes: &mut [u8], salt: u8) {
    bytes.iter_mut().step_by(4).for_each(|byte| *byte ^= salt);
}

impl Trip {
    /// `narrow` may end within an element, which is then left out.
    pub fn new(compat: &Compat, cmd: u32, site: Option<u16>, narrow: Vec<u8>, salt: u8) -> Trip {
        let mut trip = Trip {
            cmd,
            site,
            narrow,
            wide: Vec::new(),
            salt,
            variables: [salt.into(), 0, 1, 1 << 30],
        };
        let len = trip.narrow.len();
        let wide_len = trip.layout(compat).map_or(0, |layout| layout.wide_len(len));
        trip.wide.resize(wide_len, 0);
        trip
    }

    fn layout<'a>(&self, compat: &'a Compat) -> Option<&'a Layout> {
        let Some(site) = self.site else {
            return compat.record_layout();
        };
        let layouts = compat.layouts_of(compat.entry(self.cmd)?);
        layouts.iter().find(|layout| layout.site == site)
    }

    /// Returns whether the table converts the call, or a positive errno.
    pub fn run(&mut self, compat: &Compat) -> Result<bool, i32> {
        let (layout, salt) = (self.layout(compat), self.salt);
        let mut is_converted = layout.is_some();
        if self.site.is_some() {
            (self.cmd, is_converted) = compat.number(self.cmd)?;
        }
        let Some(layout) = layout.filter(|_| is_converted) else {
            return Ok(is_converted);
        };
        let mut converter = Converter {
            compat,
            variables: self.variables,
            ask: |_, answer: &mut [u8]| {
                scramble(answer, salt);
                if salt == 7 { Err(ENOENT) } else { Ok(()) }
            },
        };
        let mut narrow = Narrow::new(layout, &self.narrow);
        self.wide = converter.widen(&mut narrow)?;
        let mut results = self.wide.clone();
        scramble(&mut results, salt);
        converter.narrow(&mut narrow, &results, salt != 3)?;
        (self.narrow, self.variables) = (narrow.bytes, converter.variables);
        Ok(true)
    }
}
