// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs a target as a unit test, on its seeds and a fixed set of random mutations of them. No
//! coverage guides the mutations.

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
    /// Runs the seeds and `count` mutations of them. Both accepted and rejected inputs must be
    /// common: otherwise the target no longer reaches the parser's checks, or the code behind them.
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
