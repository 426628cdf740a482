// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The link module's node, through which the engine reaches the relay.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use devfile_base::sys::Mapping;
use devfile_protocol::link::{self, RINGS};
use devfile_protocol::{self as wire, PAGE_SIZE};
use devfile_virtio::{Memory, Ram, Ring};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use virtio_queue::{Queue, QueueState};
use vm_memory::{FileOffset, GuestAddress};

use super::flag_if;

/// The delay before a retry, when the link is being torn down or reset.
const RETRY: Duration = Duration::from_millis(100);

pub struct LinkNode {
    file: Arc<File>,
    arena_size: usize,
}

/// Returns once `path` exists.
fn wait_for(path: &Path) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    let changes = Inotify::init(InitFlags::IN_CLOEXEC)?;
    let directory = path.parent().filter(|parent| parent.is_dir());
    let created = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO;
    changes.add_watch(directory.unwrap_or(Path::new(".")), created)?;
    // The node is briefly absent whenever the relay comes or goes, so warn only if it stays away.
    let mut timeout = PollTimeout::from(5000u16);
    while !path.exists() {
        let mut readable = [PollFd::new(changes.as_fd(), PollFlags::POLLIN)];
        if poll(&mut readable, timeout)? > 0 {
            changes.read_events()?;
        } else {
            log::warn!(
                "{}: waiting for this node: it needs -device virtio-devfile-link and the module \
                 virtio_devfile_link",
                path.display()
            );
            timeout = PollTimeout::NONE;
        }
    }
    Ok(())
}

/// Makes an ioctl that takes its argument by value.
fn command(file: &File, number: u64, value: u64) -> nix::Result<libc::c_int> {
    // SAFETY: the link's ioctls that are passed here take no pointer.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), number, value) })
}

impl LinkNode {
    /// Waits for the node and for a relay, and starts a session.
    pub fn start(path: &Path) -> io::Result<Self> {
        loop {
            wait_for(path)?;
            let started = Self::open(path);
            match started.as_ref().map_err(devfile_base::sys::errno_of) {
                Err(Errno::ENOENT | Errno::ENODEV | Errno::ENXIO) => std::thread::sleep(RETRY),
                _ => return started,
            }
        }
    }

    fn open(path: &Path) -> io::Result<Self> {
        let file = Arc::new(File::options().read(true).write(true).open(path)?);
        let arena_size = command(&file, link::IOC_START, 0)?.cast_unsigned() as usize;
        Ok(Self { file, arena_size })
    }

    /// Maps the arena and starts its control, event and request rings.
    pub fn rings(&self) -> io::Result<Vec<Arc<Ring>>> {
        let file = FileOffset::from_arc(self.file.clone(), 0);
        let arena = [(GuestAddress(0), self.arena_size, Some(file))];
        let arena = Ram::from_ranges_with_files(arena).map_err(io::Error::other)?;
        let memory = Memory::new(arena);
        let start = |(index, layout): (usize, &link::RingLayout)| {
            let queue = Queue::try_from(QueueState {
                max_size: layout.size,
                size: layout.size,
                ready: true,
                desc_table: layout.descriptors as u64,
                avail_ring: layout.available as u64,
                used_ring: layout.used as u64,
                ..QueueState::default()
            });
            let doorbell = self.doorbell(index)?;
            let ring = Ring::new(memory.clone());
            ring.start(
                queue.map_err(io::Error::other)?,
                doorbell.try_clone()?.into(),
                move || {
                    // This fails only once the session is over.
                    let _ = (&doorbell).write(&1u64.to_ne_bytes());
                },
            )?;
            Ok(ring)
        };
        RINGS.iter().enumerate().map(start).collect()
    }

    pub(super) fn file(&self) -> Arc<File> {
        self.file.clone()
    }

    pub(super) fn doorbell(&self, index: usize) -> io::Result<File> {
        let fd = command(&self.file, link::IOC_DOORBELL, index as u64)?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) }.into())
    }

    /// Holds the pages behind `mapping`, which was made for the request `mmap`. `HOLD_WRITE` is
    /// added to `flags` if the window is writable.
    pub fn hold(
        &self,
        mapping: &Mapping,
        mmap: &wire::Mmap,
        flags: u32,
        token: u32,
    ) -> nix::Result<(link::Held, Vec<link::Run>)> {
        let pages = usize::try_from(mmap.len / PAGE_SIZE).unwrap_or(usize::MAX);
        let mut runs = vec![link::Run::default(); pages.min(link::MAX_RUNS)];
        let mut hold = link::Hold {
            address: mapping.as_ptr() as u64,
            len: mmap.len,
            runs: runs.as_mut_ptr() as u64,
            nr_runs: runs.len().try_into().map_err(|_| Errno::EOVERFLOW)?,
            flags: flags | flag_if(mmap.window == wire::WINDOW_RW, link::HOLD_WRITE),
            id: token,
            cache: 0,
        };
        // SAFETY: the module writes to `hold`, and to at most `nr_runs` elements of `runs`.
        Errno::result(unsafe {
            libc::ioctl(self.file.as_raw_fd(), link::IOC_HOLD, &raw mut hold)
        })?;
        runs.truncate(hold.nr_runs as usize);
        Ok((
            link::Held {
                id: hold.id,
                cache: hold.cache,
                nr_runs: hold.nr_runs,
                flags: hold.flags & link::HOLD_PINNED,
            },
            runs,
        ))
    }

    pub fn drop_hold(&self, id: u32) -> nix::Result<()> {
        command(&self.file, link::IOC_DROP, id.into()).map(drop)
    }

    pub fn wait_until_over(&self) -> nix::Result<()> {
        let mut hang_up = [PollFd::new(self.file.as_fd(), PollFlags::empty())];
        loop {
            match poll(&mut hang_up, PollTimeout::NONE) {
                Err(Errno::EINTR) => {}
                result => return result.map(drop),
            }
        }
    }
}
