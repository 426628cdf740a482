// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! RDMA: keeps rxe's work queues out of the guest's reach, and limits the connection manager's ids.

mod ids;
mod ring;
mod rxe;

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use devfile_engine::hooks::{Command, FileHooks, Hooks, IoctlCopies, Target};
use devfile_table::format::Escape;
use nix::Result;
use nix::errno::Errno;

use self::ids::CmFile;
use self::rxe::Rxe;
use crate::Class;

pub(crate) struct Rdma;

impl Class for Rdma {
    fn hooks(&self, target: &Target) -> Option<Box<dyn Hooks>> {
        Some(Box::new(
            match (target.node, target.has_escape(Escape::UverbsRxe)) {
                (Some(_), true) => RdmaHooks::Verbs,
                (None, true) => RdmaHooks::Descriptor,
                (Some(node), false) if node.subsystem == "misc" && node.name == "rdma_cm" => {
                    RdmaHooks::ConnectionManager
                }
                _ => return None,
            },
        ))
    }
}

enum RdmaHooks {
    Verbs,
    ConnectionManager,
    /// A descriptor that a driver has made, and whose spec names `escape uverbs_rxe`.
    Descriptor,
}

impl Hooks for RdmaHooks {
    fn run_escape(&self, escape: Escape, ioctl: &IoctlCopies) -> Option<Result<()>> {
        (escape == Escape::UverbsRxe).then(|| check_driver_is_rxe(ioctl.fd))
    }

    fn for_file(&self, fd: BorrowedFd) -> Result<Option<Box<dyn FileHooks>>> {
        Ok(match self {
            Self::Verbs => Some(Box::new(RdmaFile::Verbs(Rxe::new(fd)?))),
            Self::ConnectionManager => Some(Box::new(RdmaFile::ConnectionManager(CmFile::new()))),
            Self::Descriptor => None,
        })
    }
}

/// The state of one open file.
enum RdmaFile {
    Verbs(Arc<Rxe>),
    ConnectionManager(CmFile),
}

impl FileHooks for RdmaFile {
    fn run_command(&self, command: &mut dyn Command) -> Result<i64> {
        // Any command may cause a message to arrive, for which the guest has just posted a receive.
        rxe::forward_receives();
        match self {
            Self::Verbs(rxe) => rxe.run(command),
            Self::ConnectionManager(file) => file.run(command),
        }
    }

    fn substitute(&self, offset: u64) -> Result<Option<std::fs::File>> {
        match self {
            Self::Verbs(rxe) => rxe.substitute(offset),
            Self::ConnectionManager(_) => Ok(None),
        }
    }
}

impl Drop for RdmaFile {
    fn drop(&mut self) {
        if let Self::Verbs(rxe) = self {
            rxe.close();
        }
    }
}

/// `struct ib_uverbs_ioctl_hdr`.
#[repr(C)]
#[derive(Default)]
struct VerbsHeader {
    length: u16,
    object_id: u16,
    method_id: u16,
    num_attrs: u16,
    reserved1: u64,
    driver_id: u32,
    reserved2: u32,
}

const RDMA_VERBS_IOCTL: u64 = 0xc018_1b01;
const RDMA_DRIVER_RXE: u32 = 14;

/// Refuses every driver but rxe. Each driver adds its own data to commands, and other drivers' data
/// holds addresses.
///
/// An administrator can rename a device in sysfs, so this asks the file itself:
/// `ib_uverbs_cmd_verbs()` returns `EINVAL` for another driver's id before it finds that the method
/// does not exist.
fn check_driver_is_rxe(fd: BorrowedFd) -> Result<()> {
    let header = VerbsHeader {
        length: 24,
        object_id: u16::MAX,
        method_id: u16::MAX,
        driver_id: RDMA_DRIVER_RXE,
        ..VerbsHeader::default()
    };
    // SAFETY: with no attributes, the driver only reads the struct.
    let result = unsafe { libc::ioctl(fd.as_raw_fd(), RDMA_VERBS_IOCTL, &raw const header) };
    if Errno::result(result) == Err(Errno::EPROTONOSUPPORT) {
        return Ok(());
    }
    log::warn!("refusing an RDMA device whose driver is not rxe: it needs a spec of its own");
    Err(Errno::EOPNOTSUPP)
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}
