// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Sets of addresses.

use std::ops::Range;

use rangemap::RangeSet;

pub fn span(address: u64, len: u64) -> Range<u64> {
    address..address.saturating_add(len)
}

/// A set of addresses. Unlike a bare `RangeSet`, it can be built from ranges that are empty.
pub struct Ranges(RangeSet<u64>);

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        Ranges(ranges.into_iter().filter(|r| !r.is_empty()).collect())
    }
}

impl Ranges {
    /// The parts of `range` that are not in the set.
    pub fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        self.0.gaps(&range).collect()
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
