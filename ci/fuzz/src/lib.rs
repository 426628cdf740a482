// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The fuzz targets. Each also runs as a seeded unit test; see `docs/internals/testing.md`.

pub mod engine;
mod fake_vm;
pub mod guest_driver;
mod input_reader;
pub mod relay;
pub mod spec;
pub mod table;
mod unit_test;
mod walk;

#[path = "../../../ioctl-specs/tests/common/round_trip.rs"]
mod round_trip;

use std::path::PathBuf;
use std::{env, fs};

use input_reader::InputReader;

/// A fuzz target: a parser, and the assertions that must hold for any input.
pub struct Target {
    /// Returns the initial inputs, most of which pass the parser's checks.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if an assertion fails. Returns whether the input passed the parser's checks.
    pub run: fn(&[u8]) -> bool,
}

impl Target {
    /// Writes the seeds to the corpus directory that `cargo xtask fuzz` names in the environment.
    pub fn write_seeds(&self) {
        let Some(corpus) = env::var_os("DEVFILE_FUZZ_CORPUS").map(PathBuf::from) else {
            return;
        };
        for (index, seed) in (self.seeds)().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), seed).expect("a writable corpus");
        }
    }
}

/// Makes a libFuzzer program of a [`Target`].
#[macro_export]
macro_rules! fuzz {
    ($target:path) => {
        libfuzzer_sys::fuzz_target!(init: $target.write_seeds(), |input: &[u8]| {
            ($target.run)(input);
        });
    };
}
