// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps each page of a driver VM in at most one guest's window, which is trust rule 5 of
//! `docs/internals/architecture.md`.
//!
//! Daemons do not know of each other, so they cannot compare pages. Instead, a daemon locks a
//! memory file for as long as it has any page of that file mapped.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::fs::{File, TryLockError};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use devfile_base::limits::MAX_MAPPED;
use devfile_base::sys;
use devfile_protocol::PAGE_SIZE;
use nix::Result;
use nix::errno::Errno;

/// Far above the number of files behind any VM's RAM. Each file costs a descriptor.
const MAX_FILES: usize = 256;

/// A file's device and inode numbers.
type FileId = (u64, u64);

struct MemoryFile {
    _locked: File,
    /// For each mapped page: the worker that has it, and how many of that worker's claims cover it.
    pages: HashMap<u64, (u64, u32)>,
}

struct PageClaim {
    file: FileId,
    runs: Vec<Range<u64>>,
}

#[derive(Default)]
struct WorkerPages {
    claims: BTreeMap<u64, PageClaim>,
    pages: u64,
}

#[derive(Default)]
pub struct Pages {
    files: HashMap<FileId, MemoryFile>,
    /// By the worker's serial number.
    workers: BTreeMap<u64, WorkerPages>,
    last_claim: u64,
}

fn count(runs: &[Range<u64>]) -> u64 {
    let lengths = runs.iter().map(|run| run.end - run.start);
    lengths.fold(0, u64::saturating_add)
}

impl Pages {
    /// Reserves `runs`, which are byte offsets and lengths in `file`, and returns the claim's
    /// number. Fails with `EBUSY` if another daemon has locked the file, and with `EEXIST` if
    /// another guest has one of the pages.
    pub fn claim(&mut self, worker: u64, file: File, runs: &[(u64, u64)]) -> Result<u64> {
        let pages = |&(offset, len): &(u64, u64)| {
            let end = offset.checked_add(len).filter(|_| len > 0)?;
            Some(offset / PAGE_SIZE..end.div_ceil(PAGE_SIZE))
        };
        let runs: Option<Vec<_>> = runs.iter().map(pages).collect();
        let runs = runs.filter(|runs| !runs.is_empty()).ok_or(Errno::EINVAL)?;
        let owned = self.workers.entry(worker).or_default();
        // No run is empty, so the limit on pages also bounds the number of runs.
        if count(&runs) > MAX_MAPPED / PAGE_SIZE - owned.pages {
            return Err(Errno::ENOMEM);
        }

        let metadata = file.metadata().map_err(|error| sys::errno_of(&error))?;
        let (id, is_full) = (
            (metadata.dev(), metadata.ino()),
            self.files.len() >= MAX_FILES,
        );
        let memory = match self.files.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if is_full => return Err(Errno::ENFILE),
            Entry::Vacant(entry) => match file.try_lock() {
                Ok(()) => entry.insert(MemoryFile {
                    _locked: file,
                    pages: HashMap::new(),
                }),
                Err(TryLockError::WouldBlock) => return Err(Errno::EBUSY),
                Err(TryLockError::Error(error)) => return Err(sys::errno_of(&error)),
            },
        };
        let each_page = || runs.iter().cloned().flatten();
        if each_page().any(|page| memory.pages.get(&page).is_some_and(|it| it.0 != worker)) {
            return Err(Errno::EEXIST);
        }
        each_page().for_each(|page| memory.pages.entry(page).or_insert((worker, 0)).1 += 1);
        owned.pages += count(&runs);
        self.last_claim += 1;
        let claim = PageClaim { file: id, runs };
        owned.claims.insert(self.last_claim, claim);
        Ok(self.last_claim)
    }

    pub fn release(&mut self, worker: u64, number: u64) {
        if let Some(owned) = self.workers.get_mut(&worker)
            && let Some(claim) = owned.claims.remove(&number)
        {
            owned.pages -= count(&claim.runs);
            self.unmark(claim);
        }
    }

    pub fn release_all(&mut self, worker: u64) {
        let claims = self.workers.remove(&worker).unwrap_or_default().claims;
        claims.into_values().for_each(|claim| self.unmark(claim));
    }

    fn unmark(&mut self, claim: PageClaim) {
        let Entry::Occupied(mut memory) = self.files.entry(claim.file) else {
            return;
        };
        for page in claim.runs.into_iter().flatten() {
            if let Entry::Occupied(mut owner) = memory.get_mut().pages.entry(page) {
                owner.get_mut().1 -= 1;
                if owner.get().1 == 0 {
                    owner.remove();
                }
            }
        }
        if memory.get().pages.is_empty() {
            memory.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_one_workers_until_its_last_claim_has_gone() {
        let ram = tempfile::NamedTempFile::new().unwrap();
        let mut pages = Pages::default();
        let mut claim = |worker, run| pages.claim(worker, ram.reopen().unwrap(), &[run]);
        let both = [claim(1, (0, 0x3000)), claim(1, (0x2000, 0x1000))];
        assert_eq!(claim(2, (0x2000, 0x2000)), Err(Errno::EEXIST));
        assert!(claim(2, (0x3000, 0x1000)).is_ok());
        for (number, is_free) in both.into_iter().zip([false, true]) {
            pages.release(2, number.unwrap());
            pages.release(1, number.unwrap());
            let taken = pages.claim(2, ram.reopen().unwrap(), &[(0x2000, 0x1000)]);
            assert_eq!(taken.is_ok(), is_free);
        }
    }

    #[test]
    fn only_one_daemon_at_a_time_maps_a_driver_vm() {
        let ram = tempfile::NamedTempFile::new().unwrap();
        let (mut first, mut second) = (Pages::default(), Pages::default());
        first.claim(1, ram.reopen().unwrap(), &[(0, 1)]).unwrap();
        let mut other = || second.claim(1, ram.reopen().unwrap(), &[(0x1000, 1)]);
        assert_eq!(other(), Err(Errno::EBUSY));
        first.release_all(1);
        assert!(other().is_ok());
    }

    #[test]
    fn a_worker_cannot_claim_more_than_it_may_map() {
        let claim = |runs: &[_]| Pages::default().claim(1, tempfile::tempfile().unwrap(), runs);
        assert_eq!(claim(&[(0, u64::MAX); 8192]), Err(Errno::ENOMEM));
        assert_eq!(claim(&[(u64::MAX, 2)]), Err(Errno::EINVAL));
        assert_eq!(claim(&[]), Err(Errno::EINVAL));
    }
}
