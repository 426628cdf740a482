// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A counted limit on a resource that the threads of a process share.

use std::sync::atomic::{AtomicUsize, Ordering};

pub struct Quota {
    left: AtomicUsize,
}

/// A part of a quota, held until it is dropped.
pub struct Claim {
    quota: &'static Quota,
    amount: usize,
}

impl Quota {
    pub const fn new(limit: usize) -> Self {
        Self {
            left: AtomicUsize::new(limit),
        }
    }

    pub fn claim(&'static self, amount: usize) -> Option<Claim> {
        let take = |left: usize| left.checked_sub(amount);
        let taken = (self.left).fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        taken.ok().map(|_| Claim {
            quota: self,
            amount,
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.quota.left.fetch_add(self.amount, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_is_refused_past_the_limit_and_comes_back() {
        static QUOTA: Quota = Quota::new(5);
        let claims = [3, 3, 2].map(|amount| QUOTA.claim(amount));
        assert_eq!(claims.each_ref().map(Option::is_some), [true, false, true]);
        drop(claims);
        assert!(QUOTA.claim(5).is_some());
    }
}
