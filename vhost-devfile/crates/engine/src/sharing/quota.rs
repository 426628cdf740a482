// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Divides the worker's descriptors among its nodes. A program that leaks files of one node then
//! cannot starve another node, or the worker itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use devfile_base::limits::{MAX_DESCRIPTORS, MAX_FILES};
use nix::Result;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

/// The most descriptors that the worker reserves for itself: for rings, and for hot-plugged nodes.
const RESERVE: usize = 512;

/// Counts the files of all nodes, including files that an engine from before a reset has yet to
/// close.
static ALL: AtomicUsize = AtomicUsize::new(0);

/// Counts one node's files.
#[derive(Default)]
pub(super) struct Quota(Arc<AtomicUsize>);

/// One file's part of a [`Quota`], from before it is opened until it has been closed.
pub(super) struct Charge(Arc<AtomicUsize>);

/// Whether a node with `own` files may open another. A node gets at most two thirds of what the
/// other nodes have left, so some descriptors always remain.
fn fits(own: usize, all: usize, limit: usize) -> bool {
    let capacity = limit - RESERVE.min(limit / 4);
    own < MAX_FILES && own < 2 * capacity.saturating_sub(all)
}

impl Quota {
    pub(super) fn charge(&self) -> Result<Charge> {
        // Read the limit each time, as an administrator can change it.
        let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let limit = usize::try_from(limit).map_or(MAX_DESCRIPTORS, |it| it.min(MAX_DESCRIPTORS));
        let own = self.0.fetch_add(1, Ordering::Relaxed);
        let all = ALL.fetch_add(1, Ordering::Relaxed);
        let charge = Charge(self.0.clone());
        fits(own, all, limit).then_some(charge).ok_or(Errno::ENFILE)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
        ALL.fetch_sub(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many files each of `N` nodes gets, if each in turn opens as many as it can.
    fn files_per_node<const N: usize>(limit: usize) -> [usize; N] {
        let mut all = 0;
        [(); N].map(|()| {
            let own = (0..).find(|own| !fits(*own, all + own, limit)).unwrap();
            all += own;
            own
        })
    }

    #[test]
    fn greedy_nodes_leave_some_to_the_next() {
        assert_eq!(files_per_node(MAX_DESCRIPTORS), [4096, 2390, 796, 266, 88]);
        assert_eq!(files_per_node(256), [128, 43, 14]);
    }
}
