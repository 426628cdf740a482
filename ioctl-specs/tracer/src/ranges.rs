// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Sets of addresses.

use std::ops::Range;

pub fn span(address: u64, len: u64) -> Range<u64> {
    address..address.saturating_add(len)
}

/// A set of addresses, as sorted ranges that neither overlap nor touch.
#[derive(Default)]
pub struct Ranges(Vec<Range<u64>>);

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|r| !r.is_empty()).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        Ranges(ranges)
    }
}

impl Ranges {
    /// The parts of `range` that are not in the set.
    pub fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let first = self.0.partition_point(|known| known.end <= range.start);
        let (mut gaps, mut start) = (Vec::new(), range.start);
        for known in self.0[first..].iter().take_while(|k| k.start < range.end) {
            gaps.push(start..known.start);
            start = known.end;
        }
        gaps.push(start..range.end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }

    pub fn covers(&self, range: Range<u64>) -> bool {
        self.gaps(range).is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_exact() {
        let set: Ranges = [20..30, 4..8, 8..10, 22..24, 15..15].into_iter().collect();
        assert_eq!(set.gaps(0..31), [0..4, 10..20, 30..31]);
        assert!(set.covers(4..10) && set.covers(12..12) && !set.covers(4..11));
    }
}
