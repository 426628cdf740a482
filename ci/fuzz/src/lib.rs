// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The fuzz targets. Each also runs as a seeded unit test; see `docs/internals/testing.md`.

pub mod answers;
pub mod engine;
pub mod guest;
pub mod identity;
pub mod relay;
mod seeded;
pub mod spec;
pub mod table;
mod tape;
mod vm;
pub mod walk;

use std::path::PathBuf;
use std::{env, fs};

pub use tape::Tape;

/// A parser, and what must hold of it for any input.
pub struct Target {
    /// Inputs that get far.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if a rule is broken. Returns whether the input got past the parser's checks.
    pub run: fn(&[u8]) -> bool,
}

impl Target {
    /// Adds the seeds to the corpus that `cargo xtask fuzz` has named.
    pub fn sow(&self) {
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
        libfuzzer_sys::fuzz_target!(init: $target.sow(), |input: &[u8]| {
            ($target.run)(input);
        });
    };
}
