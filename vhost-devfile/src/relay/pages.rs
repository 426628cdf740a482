// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Maps pages of the driver VM into the guest's windows, after checking that they are its own.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use devfile_protocol::link::{self, Held, OP_DROP, OP_HOLD, Unhold};
use devfile_protocol::{self as wire, PAGE_SIZE};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vm_memory::{Address, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use zerocopy::{FromBytes, IntoBytes};

use super::Breach;
use super::link::Link;
use crate::limits::MAX_RUNS;
use crate::sharing::{Request, client};
use crate::sys::{self, kvm};
use crate::transport;
use crate::transport::window::{Lease, Place, Run};

/// Pages that the engine holds for one mapping, and that the supervisor keeps from other guests.
pub struct Hold {
    id: u32,
    claims: Vec<u64>,
}

impl Hold {
    fn claim(id: u32, runs: &[Run]) -> Result<Self> {
        let mut hold = Self {
            id,
            claims: Vec::new(),
        };
        let mut runs = Vec::from_iter(runs);
        runs.sort_by_key(|run| run.fd.as_raw_fd());
        for of_file in runs.chunk_by(|one, other| one.fd.as_raw_fd() == other.fd.as_raw_fd()) {
            // QEMU passes all relays the same open file, and so the same lock.
            let file = sys::file::reopen(of_file[0].fd, OFlag::O_RDONLY).map_err(|_| {
                log::warn!(
                    "cannot open the driver VM's memory file: use memory-backend-memfd, or a \
                     file in /dev/shm or /dev/hugepages that this user can read"
                );
                Errno::EACCES
            })?;
            let request = Request::Map(of_file.iter().map(|it| (it.offset, it.len)).collect());
            let claim = client::ask(&request, Some(file.as_fd())).map_err(|errno| {
                let (why, errno) = match errno {
                    Errno::EEXIST => (
                        "one of its pages is in another guest's window",
                        Errno::EBUSY,
                    ),
                    Errno::EBUSY => ("another daemon has this driver VM's pages mapped", errno),
                    _ => (errno.desc(), errno),
                };
                log::warn!("refusing a mapping: {why}");
                errno
            })?;
            hold.claims.push(claim);
        }
        Ok(hold)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        for &claim in &self.claims {
            // This fails only if the supervisor has gone.
            let _ = client::ask(&Request::Unmap(claim), None);
        }
    }
}

/// The parts of `claimed` that are RAM.
fn within_ram<'a>(memory: &'a GuestMemoryMmap, claimed: &[link::Run]) -> Vec<Run<'a>> {
    let parts = memory.iter().flat_map(|region| {
        let first = region.start_addr().raw_value();
        claimed.iter().filter_map(move |run| {
            let (file, start) = (region.file_offset()?, run.address.max(first));
            let end = run
                .address
                .saturating_add(run.len)
                .min(first + region.len());
            (start < end).then(|| Run {
                fd: file.file().as_fd(),
                offset: file.start() + (start - first),
                len: end - start,
            })
        })
    });
    parts.collect()
}

fn locate(
    memory: &GuestMemoryMmap,
    claimed: impl Iterator<Item = link::Run>,
    len: u64,
) -> std::result::Result<Vec<Run<'_>>, Breach> {
    transport::locate(memory, claimed.map(|run| (run.address, run.len)), len).map_err(Breach)
}

fn parse(reply: &[u8]) -> std::result::Result<(Held, impl Iterator<Item = link::Run>), Breach> {
    let malformed = || Breach("sent a malformed list of pages");
    let (held, runs) = Held::read_from_prefix(reply).map_err(|_| malformed())?;
    if runs.len() != held.nr_runs as usize * size_of::<link::Run>() || held.cache > wire::CACHE_UC {
        return Err(malformed());
    }
    Ok((
        held,
        runs.chunks(size_of::<link::Run>())
            .flat_map(link::Run::read_from_bytes),
    ))
}

fn let_go(link: &Link, id: u32) {
    // If this fails, the end of the session lets the pages go.
    let _ = link.call(OP_DROP, 0, Unhold { id, reserved: 0 }.as_bytes(), 0);
}

pub fn map(
    link: &Link,
    lease: &Lease<Hold>,
    handle: u32,
    mmap: &wire::Mmap,
    place: Place,
) -> Result<u32> {
    let most_runs =
        usize::try_from(mmap.len / PAGE_SIZE).map_or(MAX_RUNS, |pages| pages.min(MAX_RUNS));
    let room = size_of::<Held>() + most_runs * size_of::<link::Run>();
    let reply = link.call(OP_HOLD, handle, mmap.as_bytes(), room)?;

    let breached = |breach| {
        link.fail(&breach);
        Errno::EIO
    };
    let (held, runs) = parse(&reply).map_err(breached)?;
    let runs = Vec::from_iter(runs);
    let memory = link.ram();
    let located = locate(&memory, runs.iter().copied(), mmap.len);
    let mapped = match link.kvm() {
        Some(kvm) => Hold::claim(held.id, &within_ram(&memory, &runs)).and_then(|hold| {
            match (map_in_kvm(&kvm, &runs, mmap), located) {
                (Ok(file), _) => {
                    let (fd, offset, len) = (file.as_fd(), 0, mmap.len);
                    lease.map(place, &[Run { fd, offset, len }], hold)
                }
                // RAM that KVM may not pin can still be mapped run by run.
                (Err(Errno::ENOMEM | Errno::EFAULT), Ok(runs)) => lease.map(place, &runs, hold),
                (Err(errno), _) => {
                    log::warn!("KVM refuses to map pages of the driver VM: {errno}");
                    Err(errno)
                }
            }
        }),
        None => {
            let runs = located.map_err(breached)?;
            let hold = Hold::claim(held.id, &runs);
            hold.and_then(|hold| lease.map(place, &runs, hold))
        }
    };
    mapped.inspect_err(|_| let_go(link, held.id))?;
    Ok(held.cache)
}

/// KVM checks that the pages are the driver VM's, which here includes its devices' BARs.
fn map_in_kvm(kvm: &kvm::Link, runs: &[link::Run], mmap: &wire::Mmap) -> Result<OwnedFd> {
    let len = runs
        .iter()
        .try_fold(0u64, |sum, run| sum.checked_add(run.len));
    if len != Some(mmap.len) {
        return Err(Errno::EINVAL);
    }
    kvm.map(runs, mmap.window == wire::WINDOW_RW)
}

pub fn unmap(link: &Link, lease: &Lease<Hold>, place: Place) -> Result<()> {
    let id = lease.unmap(place)?.id;
    let_go(link, id);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use vm_memory::{FileOffset, GuestAddress};

    use super::*;

    /// Two pages at 0 and two at 1 MiB, one after the other in their file.
    fn ram() -> Arc<GuestMemoryMmap> {
        let file = Arc::new(tempfile::tempfile().unwrap());
        file.set_len(0x4000).unwrap();
        let region = |address, offset| {
            (
                GuestAddress(address),
                0x2000,
                Some(FileOffset::from_arc(file.clone(), offset)),
            )
        };
        Arc::new(
            GuestMemoryMmap::from_ranges_with_files([region(0, 0), region(0x10_0000, 0x2000)])
                .unwrap(),
        )
    }

    fn located(claimed: &[(u64, u64)], len: u64) -> Option<Vec<(u64, u64)>> {
        let claimed = claimed
            .iter()
            .map(|&(address, len)| link::Run { address, len });
        let memory = ram();
        let runs = locate(&memory, claimed, len).ok()?;
        Some(runs.iter().map(|run| (run.offset, run.len)).collect())
    }

    #[test]
    fn runs_become_file_offsets_and_merge() {
        let claimed = [(0x10_1000, 0x1000), (0x1000, 0x1000), (0x10_0000, 0x1000)];
        assert_eq!(
            located(&claimed, 0x3000),
            Some(vec![(0x3000, 0x1000), (0x1000, 0x2000)])
        );
    }

    #[test]
    fn runs_that_are_not_whole_pages_of_ram_are_refused() {
        assert_eq!(located(&[(0x1000, 0x2000)], 0x2000), None);
        assert_eq!(located(&[(u64::MAX - 0xfff, 0x2000)], 0x2000), None);
        assert_eq!(located(&[(0x800, 0x1000)], 0x1000), None);
        assert_eq!(located(&[(0, 0x1000)], 0x2000), None);
        assert_eq!(located(&[(0, 0x2000)], 0x1000), None);
    }

    #[test]
    fn the_ram_in_a_run_that_reaches_beyond_it_is_claimed() {
        let (address, len, memory) = (0x1000, 0x10_0000, ram());
        let runs = within_ram(&memory, &[link::Run { address, len }]);
        let runs = Vec::from_iter(runs.iter().map(|run| (run.offset, run.len)));
        assert_eq!(runs, [(0x1000, 0x1000), (0x2000, 0x1000)]);
    }
}
