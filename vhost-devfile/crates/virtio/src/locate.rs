// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Translates a VM's physical addresses into offsets in the files that back its RAM.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use devfile_protocol::{self as wire, PAGE_SIZE};
use nix::errno::Errno;
use vm_memory::{Address, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use crate::message::GuestPages;
use crate::window::Run;
use crate::{Ram, Ring};

/// Turns the addresses and lengths that a VM claims into runs of its memory files, merging adjacent
/// runs. They must be whole pages of the VM's RAM, `len` bytes in all. The error text completes the
/// sentence "the VM has ...".
pub fn locate(
    memory: &Ram,
    claimed: impl Iterator<Item = (u64, u64)>,
    len: u64,
) -> Result<Vec<Run<'_>>, &'static str> {
    const OUTSIDE: &str = "offered pages outside its RAM";
    const WRONG_LENGTH: &str = "offered pages that do not add up to the mapping";
    let mut runs: Vec<Run> = Vec::new();
    let mut missing = len;
    for (mut address, mut len) in claimed {
        missing = missing.checked_sub(len).ok_or(WRONG_LENGTH)?;
        while len > 0 {
            let (region, within) = memory
                .to_region_addr(GuestAddress(address))
                .ok_or(OUTSIDE)?;
            let file = region.file_offset().ok_or(OUTSIDE)?;
            let run = Run {
                fd: file.file().as_fd(),
                offset: file.start() + within.raw_value(),
                len: len.min(region.len() - within.raw_value()),
            };
            if !(run.offset | run.len).is_multiple_of(PAGE_SIZE) {
                return Err("offered a part of a page");
            }
            address += run.len;
            len -= run.len;
            match runs.last_mut() {
                Some(last)
                    if last.fd.as_raw_fd() == run.fd.as_raw_fd()
                        && last.offset + last.len == run.offset =>
                {
                    last.len += run.len;
                }
                _ => runs.push(run),
            }
        }
    }
    if missing == 0 {
        Ok(runs)
    } else {
        Err(WRONG_LENGTH)
    }
}

impl GuestPages for Ring {
    fn for_each_run(
        &self,
        claimed: &[wire::Run],
        len: u64,
        visit: &mut dyn FnMut(BorrowedFd, u64, u64) -> nix::Result<()>,
    ) -> nix::Result<()> {
        let memory = self.memory();
        let claimed = claimed.iter().map(|run| (run.address, run.len));
        let runs = locate(&memory, claimed, len).map_err(|_| Errno::EINVAL)?;
        runs.iter()
            .try_for_each(|run| visit(run.fd, run.offset, run.len))
    }
}
