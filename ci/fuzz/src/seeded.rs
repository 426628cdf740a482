// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs a target as an ordinary test: the same inputs each time, and no coverage to guide them.

use std::panic::catch_unwind;

use fastrand::Rng;

use crate::Target;

const SEED: u64 = 0x6675_7a7a;

fn mutate(rng: &mut Rng, seeds: &[Vec<u8>]) -> Vec<u8> {
    let mut input = seeds[rng.usize(..seeds.len())].clone();
    for _ in 0..rng.u8(1..5) {
        let at = rng.usize(..=input.len());
        let end = (at + rng.usize(1..9)).min(input.len());
        let other = &seeds[rng.usize(..seeds.len())];
        let from = rng.usize(..=other.len());
        match rng.u8(..12) {
            0 => input.truncate(at),
            1 => _ = input.drain(at..end),
            2 => _ = input.splice(at..at, other[from..].iter().copied().take(rng.usize(..64))),
            3 => input[at..end].fill(u8::MAX),
            4..8 => input[at..end.min(at + 1)].fill(rng.u8(..)),
            _ => input[at..end.min(at + 1)].fill(rng.u8(..16)),
        }
    }
    input
}

impl Target {
    /// Runs the seeds and `count` mutants of them. Both outcomes must be common among those, or
    /// the target has stopped reaching its parser's checks, or what lies behind them.
    pub fn check(&self, count: usize) {
        let run = |input: &[u8]| {
            catch_unwind(|| (self.run)(input))
                .unwrap_or_else(|_| panic!("the input was \"{}\"", input.escape_ascii()))
        };
        let (seeds, mut rng) = ((self.seeds)(), Rng::with_seed(SEED));
        let good = seeds.iter().filter(|seed| run(seed)).count();
        assert!(2 * good > seeds.len(), "{good} of {} seeds", seeds.len());
        let accepted = (0..count).filter(|_| run(&mutate(&mut rng, &seeds)));
        let accepted = accepted.count();
        let rarer = accepted.min(count - accepted);
        assert!(rarer >= count / 50, "{accepted} of {count} were accepted");
    }
}
