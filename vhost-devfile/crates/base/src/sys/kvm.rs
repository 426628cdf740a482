// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The host's side of the KVM extension. It follows `kvm-patches/include/uapi/linux/kvm_link.h`.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use devfile_protocol::link::Run;
use libc::{_IO, _IOR, _IOW};
use nix::Result;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

const KVMIO: u32 = 0xae;
const CHECK_EXTENSION: u64 = _IO(KVMIO, 0x03);
const CAP_LINK: u64 = 19531;

const REVOKE: u64 = _IO(KVMIO, 0xf1);
const CONNECT: u64 = _IO(KVMIO, 0xf2);
const START_QUEUE: u64 = _IOW::<QueueArgs>(KVMIO, 0xf3);
const STOP_QUEUE: u64 = _IO(KVMIO, 0xf4);
const SET_IRQ: u64 = _IOW::<IrqArgs>(KVMIO, 0xf5);
const MAP: u64 = _IOW::<MapArgs>(KVMIO, 0xf6);
const GET_STATS: u64 = _IOR::<Stats>(KVMIO, 0xf7);

const MAP_WRITE: u32 = 1;

#[repr(C)]
pub struct QueueArgs<'a> {
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    pub index: u16,
    pub channel: u16,
    pub size: u16,
    pub next_available: u16,
    pub kick: BorrowedFd<'a>,
    pub call: BorrowedFd<'a>,
}

#[repr(C)]
struct IrqArgs<'a> {
    channel: u32,
    fd: BorrowedFd<'a>,
}

#[repr(C)]
struct MapArgs {
    runs: *const Run,
    nr_runs: u32,
    flags: u32,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Stats {
    pub hypercalls: u64,
    pub requests: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub kicks: u64,
    pub interrupts: u64,
    pub mapped_pages: u64,
    pub broken_queues: u64,
}

/// Makes an ioctl that takes its argument by value.
fn command(file: &impl AsRawFd, number: u64, value: u64) -> Result<i32> {
    // SAFETY: callers pass only ioctl numbers whose argument is not a pointer.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), number, value) })
}

pub fn has_extension() -> io::Result<bool> {
    let kvm = File::options().read(true).write(true).open("/dev/kvm")?;
    Ok(command(&kvm, CHECK_EXTENSION, CAP_LINK)? > 0)
}

/// KVM's link between two VMs. Dropping it ends the link, if nothing has done so before.
pub struct Link(OwnedFd);

impl Link {
    /// Links the VMs of two ports: the driver VM is the server, and the guest the client. Fails
    /// with `ENOTTY` or `EBADF` if either file is not a port.
    pub fn connect(server: &File, client: &File) -> Result<Self> {
        let fd = command(server, CONNECT, client.as_raw_fd().cast_unsigned().into())?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    fn with<T>(&self, number: u64, argument: &mut T) -> Result<i32> {
        // SAFETY: each number has the size of its argument's type, whose pointers KVM only reads.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), number, &raw mut *argument) })
    }

    /// Ends the link, and returns once neither VM can reach the other.
    pub fn revoke(&self) {
        // This cannot fail.
        let _ = command(&self.0, REVOKE, 0);
    }

    pub fn start_queue(&self, mut queue: QueueArgs) -> Result<()> {
        self.with(START_QUEUE, &mut queue).map(drop)
    }

    /// Stops KVM from serving a queue. Returns the index in the available ring to resume at.
    pub fn stop_queue(&self, index: u16) -> Result<u16> {
        let next = command(&self.0, STOP_QUEUE, index.into())?;
        next.try_into().map_err(|_| Errno::EOVERFLOW)
    }

    pub fn set_irq(&self, channel: u16, fd: BorrowedFd) -> Result<()> {
        let channel = channel.into();
        self.with(SET_IRQ, &mut IrqArgs { channel, fd }).map(drop)
    }

    /// Returns a file whose contents are these runs of the server's pages, in order.
    pub fn map(&self, runs: &[Run], writable: bool) -> Result<OwnedFd> {
        let mut args = MapArgs {
            runs: runs.as_ptr(),
            nr_runs: runs.len().try_into().map_err(|_| Errno::E2BIG)?,
            flags: if writable { MAP_WRITE } else { 0 },
        };
        let fd = self.with(MAP, &mut args)?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    pub fn stats(&self) -> Result<Stats> {
        let mut stats = Stats::default();
        self.with(GET_STATS, &mut stats).map(|_| stats)
    }
}
