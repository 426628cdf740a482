// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! An arena in the driver VM's own RAM, for a link that has no window.
//!
//! Those pages are the arena's only while the link's rings run. An older QEMU stops the rings alike
//! for a pause and for a reset, after which the VM's next kernel uses the pages for something else.
//! So at each stop the relay *detaches* from them, and keeps a private copy of what is in use.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;
use std::sync::{OnceLock, RwLock, RwLockReadGuard};

use devfile_base::sys::Mapping;
use devfile_protocol::PAGE_SIZE;
use devfile_protocol::link::{RAM_ARENA_RUNS, RAM_ARENA_SIZE, Run};
use devfile_virtio::message::Message;
use devfile_virtio::{Memory, Ram, locate, window};
use nix::Result;
use nix::errno::Errno;
use nix::sys::mman::ProtFlags;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

/// The pages that the driver VM has offered for the arena.
pub struct ArenaPages {
    runs: Vec<Run>,
    /// Whether the arena is mapped to the pages. Held for reading while the relay writes there.
    pub(crate) is_attached: RwLock<bool>,
    /// The VM's RAM, once its QEMU has disconnected. The VM may still be running, so the private
    /// copy can go out of date. The relay only reads this.
    pub(crate) abandoned_in: OnceLock<Memory>,
}

impl ArenaPages {
    /// Reads the body of a `START`. Returns `None` if it asks for an arena in the window.
    pub(crate) fn offered(start: &mut Message) -> Result<Option<Self>> {
        let count = start.get::<u32>().unwrap_or(0) as usize;
        if count > RAM_ARENA_RUNS {
            return Err(Errno::EPROTO);
        }
        let mut runs = vec![Run::default(); count];
        start.get_bytes(runs.as_mut_bytes())?;
        Ok((count > 0).then_some(Self {
            runs,
            is_attached: RwLock::new(false),
            abandoned_in: OnceLock::new(),
        }))
    }

    /// Whether the `value` that the private copy has at `offset` is up to date.
    pub(crate) fn is_unchanged(&self, offset: usize, value: i64) -> bool {
        let Some(ram) = self.abandoned_in.get() else {
            return true;
        };
        let found = self.address_of(offset as u64);
        found.and_then(|address| ram.load(address, Ordering::Acquire).ok()) == Some(value)
    }

    fn address_of(&self, mut offset: u64) -> Option<GuestAddress> {
        for run in &self.runs {
            if offset < run.len {
                return run.address.checked_add(offset).map(GuestAddress);
            }
            offset -= run.len;
        }
        None
    }

    /// Checks that the pages are the VM's RAM, and finds them in its memory files.
    pub(crate) fn locate<'a>(&self, ram: &'a Ram) -> Result<Vec<window::Run<'a>>> {
        let claimed = self.runs.iter().map(|run| (run.address, run.len));
        let runs = locate(ram, claimed, RAM_ARENA_SIZE as u64).and_then(|runs| {
            let are_small = runs.iter().all(|run| has_small_pages(run.fd));
            are_small
                .then_some(runs)
                .ok_or("huge pages, which a link cannot use")
        });
        runs.map_err(|what| {
            log::warn!("refusing an arena: the driver VM has {what}");
            Errno::EINVAL
        })
    }
}

/// The kernel would round a mapping of huge pages up, beyond the arena's end. Such a file cannot be
/// mapped at an offset of one small page.
fn has_small_pages(file: BorrowedFd) -> bool {
    Mapping::of_file(file, PAGE_SIZE, PAGE_SIZE, ProtFlags::PROT_READ, true).is_ok()
}

/// While this exists, what the relay writes to the arena reaches the engine.
pub(crate) struct Attached<'a> {
    pub _lock: Option<RwLockReadGuard<'a, bool>>,
}
