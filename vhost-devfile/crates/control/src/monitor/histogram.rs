// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A log-linear histogram of durations. Each bucket is one sixteenth to one eighth as wide as the
//! durations in it.
//!
//! The buckets are a plain array of atomic counters, because they live in the file that a worker
//! shares with the supervisor. The histogram crates keep theirs on the heap.

use std::time::Duration;

use zerocopy::FromZeros;

use super::shared_stats::Counter;

/// Each power of two is divided into `1 << FINE_BITS` buckets.
const FINE_BITS: usize = 3;
const FINE: usize = 1 << FINE_BITS;

/// The last bucket begins at 36 hours, and also takes all longer durations.
const BUCKETS: usize = 45 * FINE;

fn bucket_of(nanoseconds: usize) -> usize {
    let shift = (nanoseconds | FINE).ilog2() as usize - FINE_BITS;
    (shift * FINE + (nanoseconds >> shift)).min(BUCKETS - 1)
}

fn middle_of(bucket: usize) -> Duration {
    let shift = (bucket / FINE).saturating_sub(1);
    let start = (bucket - shift * FINE) << shift;
    Duration::from_nanos((start + (1 << shift) / 2) as u64)
}

#[derive(FromZeros)]
#[repr(C)]
pub struct Histogram([Counter; BUCKETS]);

impl Histogram {
    pub fn record(&self, duration: Duration, weight: u64) {
        let nanoseconds = duration.as_nanos().try_into().unwrap_or(usize::MAX);
        self.0[bucket_of(nanoseconds)].add(weight);
    }

    /// The given percentiles of the sum of the histograms in `all`. `None` if they are all empty.
    pub fn percentiles<const N: usize>(all: &[&Self], percents: [u8; N]) -> Option<[Duration; N]> {
        let mut total = 0;
        let running: [u128; BUCKETS] = std::array::from_fn(|bucket| {
            total += all
                .iter()
                .map(|it| u128::from(it.0[bucket].get()))
                .sum::<u128>();
            total
        });
        (total > 0).then(|| {
            percents.map(|percent| {
                middle_of(running.partition_point(|sum| sum * 100 < total * u128::from(percent)))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_comes_back_within_a_sixteenth() {
        for nanoseconds in (0..100_000).chain((17..47).map(|shift| (1 << shift) - 1)) {
            let back = middle_of(bucket_of(nanoseconds)).as_nanos();
            let exact = nanoseconds as u128;
            assert!(16 * back.abs_diff(exact) <= exact, "{exact}: {back}");
        }
    }

    #[test]
    fn percentiles_follow_the_weights() {
        let histogram = Histogram::new_zeroed();
        assert_eq!(Histogram::percentiles(&[&histogram], [50]), None);
        for (nanoseconds, weight) in [(1, 50), (5, 48), (9, 1), (13, 1)] {
            histogram.record(Duration::from_nanos(nanoseconds), weight);
        }
        let expected = [1, 5, 9, 13].map(Duration::from_nanos);
        assert_eq!(
            Histogram::percentiles(&[&histogram], [50, 90, 99, 100]),
            Some(expected)
        );
    }

    #[test]
    fn the_longest_duration_has_a_bucket() {
        let histogram = Histogram::new_zeroed();
        histogram.record(Duration::MAX, u64::MAX);
        assert_eq!(
            Histogram::percentiles(&[&histogram], [50]),
            Some([middle_of(BUCKETS - 1)])
        );
    }
}
