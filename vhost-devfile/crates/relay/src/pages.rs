// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Puts pages of the driver VM into the guest's windows, after checking that they belong to the
//! driver VM and are in no other guest's window.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use devfile_base::limits::MAX_RUNS;
use devfile_base::sys::kvm;
use devfile_control::queue::MapReply;
use devfile_ipc::arbiter::{Request, client};
use devfile_protocol::link::{self, Held};
use devfile_protocol::{self as wire, PAGE_SIZE};
use devfile_virtio::Ram;
use devfile_virtio::window::{Place, Run, SessionWindows};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vm_memory::{Address, GuestMemoryBackend, GuestMemoryRegion};
use zerocopy::FromBytes;

use crate::link::Link;
use crate::loan::Loan;
use crate::{ProtocolViolation, loan};

/// Pages that the arbiter keeps out of other guests' windows until this is dropped.
#[derive(Default)]
pub struct Claims(Vec<u64>);

impl Claims {
    /// Claims `runs`, which must come from [`sorted`].
    fn make(runs: &[Run]) -> Result<Self> {
        let mut claims = Self(Vec::new());
        for of_file in runs.chunk_by(|one, other| one.fd.as_raw_fd() == other.fd.as_raw_fd()) {
            let file = loan::reopen(of_file[0].fd, OFlag::O_RDONLY)?;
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
            claims.0.push(claim);
        }
        Ok(claims)
    }
}

impl Drop for Claims {
    fn drop(&mut self) {
        for &claim in &self.0 {
            // This fails only if the supervisor has gone.
            let _ = client::ask(&Request::Unmap(claim), None);
        }
    }
}

/// The parts of `claimed` that lie in the driver VM's RAM, as runs of its memory files.
fn within_ram<'a>(memory: &'a Ram, claimed: &[link::Run]) -> Vec<Run<'a>> {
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
    memory: &Ram,
    claimed: impl Iterator<Item = link::Run>,
    len: u64,
) -> std::result::Result<Vec<Run<'_>>, ProtocolViolation> {
    devfile_virtio::locate(memory, claimed.map(|run| (run.address, run.len)), len)
        .map_err(ProtocolViolation)
}

fn position(run: &Run) -> (i32, u64) {
    (run.fd.as_raw_fd(), run.offset)
}

/// Sorts the runs by file and offset, and merges adjacent ones. That can save many runs: an
/// allocator that hands out pages from the top down makes each page a run of its own.
fn sorted<'a>(runs: &[Run<'a>]) -> Vec<Run<'a>> {
    let mut sorted = runs.to_vec();
    sorted.sort_by_key(position);
    sorted.dedup_by(|next, last| {
        let touches = position(next) == (last.fd.as_raw_fd(), last.offset + last.len);
        last.len += if touches { next.len } else { 0 };
        touches
    });
    sorted
}

/// For each page of `runs`, its index among the pages of [`sorted`].
fn order(runs: &[Run]) -> Vec<u32> {
    let pages = |run: &Run| u32::try_from(run.len / PAGE_SIZE).unwrap_or(u32::MAX);
    let mut indices = Vec::from_iter(0..runs.len());
    indices.sort_by_key(|&index| position(&runs[index]));
    let (mut ranges, mut next) = (vec![0..0; runs.len()], 0);
    for index in indices {
        ranges[index] = next..next + pages(&runs[index]);
        next = ranges[index].end;
    }
    ranges.into_iter().flatten().collect()
}

fn fail_link(link: &Link, violation: &ProtocolViolation) -> Errno {
    link.fail(violation);
    Errno::EIO
}

/// The pages that an engine says a mapping has. Their addresses have not been checked.
pub(crate) struct Pages {
    pub held: Held,
    runs: Vec<link::Run>,
}

impl Pages {
    /// Sends a `HOLD` or a `REHOLD` for a mapping of `len` bytes, and parses the answer.
    pub(crate) fn hold(link: &Link, op: u16, handle: u32, body: &[u8], len: u64) -> Result<Self> {
        let most_runs = usize::try_from(len / PAGE_SIZE).map_or(MAX_RUNS, |it| it.min(MAX_RUNS));
        let room = size_of::<Held>() + most_runs * size_of::<link::Run>();
        let reply = link.call(op, handle, body, room)?;

        let malformed = || fail_link(link, &ProtocolViolation("sent a malformed list of pages"));
        let (held, runs) = Held::read_from_prefix(&reply).map_err(|_| malformed())?;
        let runs_len = held.nr_runs as usize * size_of::<link::Run>();
        if runs.len() != runs_len || held.cache > wire::CACHE_UC {
            return Err(malformed());
        }
        let runs = runs.chunks(size_of::<link::Run>());
        let runs = runs.flat_map(link::Run::read_from_bytes).collect();
        Ok(Self { held, runs })
    }

    /// Checks the pages and maps them at `place`. The guest's reply has `room` bytes for their
    /// order.
    pub(crate) fn check_and_map(
        &self,
        link: &Link,
        windows: &SessionWindows<Claims>,
        mmap: &wire::Mmap,
        place: Place,
        room: usize,
    ) -> Result<MapReply> {
        let memory = link.ram();
        let located = locate(&memory, self.runs.iter().copied(), mmap.len);
        let cache = self.held.cache;
        let has_pages = mmap.flags & wire::MAP_PAGES != 0 && self.held.flags == link::HOLD_PINNED;
        let run_by_run = |runs: &[Run]| {
            let merged = sorted(runs);
            let claims = Claims::make(&merged)?;
            let has_room = mmap.len / PAGE_SIZE <= (room / size_of::<u32>()) as u64;
            let (mapped, order) = match has_room && merged.len() < runs.len() {
                true => (&merged[..], order(runs)),
                false => (runs, Vec::new()),
            };
            windows.map(place, &Loan::new(link, mapped, place)?.of(mapped), claims)?;
            Ok(MapReply {
                cache,
                has_pages,
                order,
            })
        };
        let Some(kvm) = link.kvm() else {
            return run_by_run(&located.map_err(|violation| fail_link(link, &violation))?);
        };
        // The file that KVM makes has bare page frames, which QEMU cannot use for direct I/O. So
        // pinned RAM is mapped from the memory files instead.
        if has_pages && let Ok(runs) = &located {
            return run_by_run(runs);
        }
        let claims = Claims::make(&sorted(&within_ram(&memory, &self.runs)))?;
        match (map_in_kvm(&kvm, &self.runs, mmap), located) {
            (Ok(file), _) => {
                let (fd, offset, len) = (file.as_fd(), 0, mmap.len);
                windows.map(place, &[Run { fd, offset, len }], claims)?;
                Ok(MapReply {
                    cache,
                    ..MapReply::default()
                })
            }
            // RAM that KVM may not pin can still be mapped run by run.
            (Err(Errno::ENOMEM | Errno::EFAULT), Ok(runs)) => {
                drop(claims);
                run_by_run(&runs)
            }
            (Err(errno), _) => {
                log::warn!("KVM refuses to map pages of the driver VM: {errno}");
                Err(errno)
            }
        }
    }
}

/// Has KVM make a file of the runs. KVM checks that the pages belong to the driver VM, which here
/// includes its devices' BARs.
fn map_in_kvm(kvm: &kvm::Link, runs: &[link::Run], mmap: &wire::Mmap) -> Result<OwnedFd> {
    let len = runs
        .iter()
        .try_fold(0u64, |sum, run| sum.checked_add(run.len));
    if len != Some(mmap.len) {
        return Err(Errno::EINVAL);
    }
    kvm.map(runs, mmap.window == wire::WINDOW_RW)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use vm_memory::{FileOffset, GuestAddress};

    use super::*;

    /// Two pages at 0 and two at 1 MiB, one after the other in their file.
    fn ram() -> Arc<Ram> {
        let file = Arc::new(tempfile::tempfile().unwrap());
        file.set_len(0x4000).unwrap();
        let region = |address, offset| {
            (
                GuestAddress(address),
                0x2000,
                Some(FileOffset::from_arc(file.clone(), offset)),
            )
        };
        Arc::new(Ram::from_ranges_with_files([region(0, 0), region(0x10_0000, 0x2000)]).unwrap())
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
    fn pages_in_falling_order_become_one_run_and_are_found_again() {
        let claimed = [
            (0x10_1000, 0x1000),
            (0x1000, 0x1000),
            (0x10_0000, 0x1000),
            (0, 0x1000),
        ];
        let claimed = claimed.map(|(address, len)| link::Run { address, len });
        let memory = ram();
        let runs = locate(&memory, claimed.into_iter(), 0x4000).unwrap();
        let merged = Vec::from_iter(sorted(&runs).iter().map(|run| (run.offset, run.len)));
        assert_eq!(merged, [(0, 0x4000)]);
        assert_eq!(order(&runs), [3, 1, 2, 0]);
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
