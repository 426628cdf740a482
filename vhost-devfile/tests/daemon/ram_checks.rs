// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks of a VM's RAM: that the daemon writes only to grants, and leaks no secret from elsewhere.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use devfile_protocol::PAGE_SIZE;
use devfile_testkit::{Guest, Memory};
use nix::unistd::{Whence, lseek};

pub const SECRET: &[u8; 8] = b"SECRET!!";

pub fn pages(memory: &Memory, size: u64) -> impl Iterator<Item = (u64, Vec<u8>)> {
    (0..size)
        .step_by(4096)
        .map(|address| (address, memory.bytes(address, 4096)))
}

/// The pages that have been touched, by address. Reading the memory file's holes too would allocate
/// them, which is slow.
fn touched_pages(memory: &Memory) -> BTreeMap<u64, Vec<u8>> {
    let (file, mut pages, mut next) = (memory.file().unwrap(), BTreeMap::new(), 0);
    while let Ok(page) = lseek(file, next, Whence::SeekData) {
        pages.insert(
            page.cast_unsigned(),
            memory.bytes(page.cast_unsigned(), 4096),
        );
        next = page + 4096;
    }
    pages
}

/// Returns the address of a new page that is filled with [`SECRET`].
pub fn secret_page(memory: &Memory) -> u64 {
    let page = memory.allocate(PAGE_SIZE);
    memory.write(page, &[*SECRET; 512]);
    page
}

pub struct Snapshot {
    memory: Arc<Memory>,
    before: BTreeMap<u64, Vec<u8>>,
    /// The parts of the rings that may change: the used rings, and what the front end itself writes
    /// as it sends and waits.
    rings: Vec<Range<u64>>,
}

impl Snapshot {
    pub fn of(guest: &Guest) -> Self {
        let memory = guest.device.memory.clone();
        let ring = |queue: &devfile_testkit::Queue| {
            let layout = queue.layout;
            [layout.used_ring(), layout.descriptors..layout.used]
        };
        Self {
            before: touched_pages(&memory),
            rings: guest.device.queues.iter().flat_map(ring).collect(),
            memory,
        }
    }

    #[track_caller]
    pub fn assert_changed_only(&self, grants: &[Range<u64>]) {
        for (start, new) in touched_pages(&self.memory) {
            let old = self
                .before
                .get(&start)
                .map_or(&[0; 4096][..], Vec::as_slice);
            let bytes = (start..).zip(old.iter().zip(&new));
            for (address, _) in bytes.filter(|(_, (old, new))| old != new) {
                let mut allowed = grants.iter().chain(&self.rings);
                assert!(
                    allowed.any(|range| range.contains(&address)),
                    "{address:#x} changed"
                );
            }
        }
    }
}
