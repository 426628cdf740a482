// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Replaces the descriptors and kept-memory addresses in an ioctl's argument with the engine's own.
//! The spec's walk calls such a field a *reference*.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Arc, OnceLock};

use devfile_base::sys::Locked;
use devfile_protocol::{HANDLE_CLOSED, HANDLE_FOREIGN, IGNORED};
use devfile_table::{BY_VALUE, Reference, Target};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use crate::kept_memory::Region;
use crate::scratch::{self, Scratch};
use crate::sharing::ShareHandle;
use crate::{BoundSpec, Engine, File};

/// A descriptor number above the highest value of `fs.nr_open`, which is therefore never open.
const CLOSED_FD: RawFd = RawFd::MAX;

/// A harmless file, the read end of a pipe without a writer, that no driver takes for one of its
/// own. It replaces a guest's descriptor that is not a forwarded file, and a real file that is
/// closed.
pub(crate) fn foreign_fd() -> Result<BorrowedFd<'static>> {
    static FOREIGN: OnceLock<Result<OwnedFd>> = OnceLock::new();
    let pipe = || nix::unistd::pipe2(OFlag::O_CLOEXEC).map(|(reader, _)| reader);
    let foreign = FOREIGN.get_or_init(pipe).as_ref();
    foreign.map(AsFd::as_fd).map_err(|errno| *errno)
}

/// The value that the driver gets in a field. The `Arc` keeps the file or region alive during the
/// call.
enum Replacement {
    Descriptor(RawFd, Option<Arc<File>>),
    Address(u64, Option<Arc<Region>>),
    /// The driver may store a new descriptor in the field. Holds the handle, the spec and the share
    /// handle for that file.
    NewDescriptor(u32, Arc<BoundSpec>, Option<ShareHandle>),
}

/// A reference, and the value that replaces it.
pub(super) struct Resolved {
    parent: usize,
    slot: usize,
    replacement: Replacement,
    /// The word that the reply carries for this reference.
    pub word: u32,
}

/// Zeroes a field, and returns its word for the reply: 0 if the field still held the value `given`
/// to the driver, and otherwise `IGNORED`.
fn clear<const N: usize>(field: &mut [u8; N], given: [u8; N]) -> u32 {
    if std::mem::replace(field, [0; N]) == given {
        0
    } else {
        IGNORED
    }
}

impl Resolved {
    /// `word` is the handle or region number that the guest has sent for the reference.
    pub(super) fn new(
        engine: &Engine,
        file: &File,
        reference: &Reference,
        word: u32,
    ) -> Result<Self> {
        let replacement = match reference.target {
            Target::DescriptorIn if reference.value.cast_signed() < 0 => {
                Replacement::Descriptor(-1, None)
            }
            Target::DescriptorIn => match word {
                HANDLE_CLOSED => Replacement::Descriptor(CLOSED_FD, None),
                HANDLE_FOREIGN => Replacement::Descriptor(foreign_fd()?.as_raw_fd(), None),
                handle => {
                    let other = engine.files.get(handle)?;
                    Replacement::Descriptor(other.fd().as_raw_fd(), Some(other))
                }
            },
            Target::DescriptorOut { kind } => {
                engine.files.check_vacant(word)?;
                let name = file.spec().kinds().nth(kind);
                let bound_spec = name.and_then(|name| engine.kinds.locked().get(name).cloned());
                let share_handle = file
                    .share_handle
                    .as_ref()
                    .map(ShareHandle::for_new_descriptor)
                    .transpose()?;
                Replacement::NewDescriptor(word, bound_spec.ok_or(Errno::ENOTTY)?, share_handle)
            }
            Target::Kept { .. } if reference.value == 0 => Replacement::Address(0, None),
            Target::Kept { .. } if word == 0 => {
                Replacement::Address(scratch::fault_address()? as u64, None)
            }
            Target::Kept { len, .. } => {
                let region = file
                    .regions
                    .get(word)
                    .ok()
                    .filter(|region| region.len == len)
                    .filter(|region| region.is_direct || !reference.is_pinned());
                let region = region.ok_or(Errno::EPROTO)?;
                Replacement::Address(region.address(), Some(region))
            }
        };
        Ok(Self {
            parent: reference.parent as usize,
            slot: reference.slot as usize,
            replacement,
            word: 0,
        })
    }

    /// Whether a new descriptor could leak because its buffer is only partly accessible.
    /// `video_usercopy()`, for example, installs a descriptor before it finds that it cannot copy
    /// the number out.
    pub(super) fn could_leak(&self, partly_valid: impl Fn(usize) -> bool) -> bool {
        matches!(self.replacement, Replacement::NewDescriptor(..)) && partly_valid(self.parent)
    }

    /// The descriptor, if it is the ioctl's argument itself and not a field of a buffer.
    pub(super) fn by_value(&self) -> Option<RawFd> {
        match self.replacement {
            Replacement::Descriptor(fd, _) if self.parent == BY_VALUE as usize => Some(fd),
            _ => None,
        }
    }

    fn field<'a, const N: usize>(&self, scratch: &'a mut Scratch) -> Result<&'a mut [u8; N]> {
        let rest = scratch.bytes_mut(self.parent).get_mut(self.slot..);
        rest.and_then(<[u8]>::first_chunk_mut).ok_or(Errno::EPROTO)
    }

    pub(super) fn set(&self, scratch: &mut Scratch) -> Result<()> {
        match &self.replacement {
            _ if self.by_value().is_some() => {}
            Replacement::Descriptor(fd, _held) => *self.field(scratch)? = fd.to_ne_bytes(),
            Replacement::Address(address, _held) => *self.field(scratch)? = address.to_ne_bytes(),
            // Overwrite the guest's number. If the driver left it in place, `finish` would take one
            // of the engine's own descriptors for a new one.
            Replacement::NewDescriptor(..) => *self.field(scratch)? = (-1 as RawFd).to_ne_bytes(),
        }
        Ok(())
    }

    /// Clears the field after the call. If the driver has made a descriptor, adds it to the guest's
    /// files.
    pub(super) fn finish(
        &mut self,
        engine: &Engine,
        scratch: &mut Scratch,
        succeeded: bool,
    ) -> Result<()> {
        match &self.replacement {
            _ if self.by_value().is_some() => {}
            Replacement::Descriptor(fd, _) => {
                self.word = clear(self.field(scratch)?, fd.to_ne_bytes())
            }
            Replacement::Address(address, _) => {
                self.word = clear(self.field(scratch)?, address.to_ne_bytes())
            }
            Replacement::NewDescriptor(..) => {
                let fd = RawFd::from_ne_bytes(std::mem::take(self.field(scratch)?));
                // After a failure the number is stale: the driver may have stored it, and then
                // freed it.
                if succeeded
                    && fd >= 0
                    && let Replacement::NewDescriptor(handle, bound_spec, share_handle) =
                        &mut self.replacement
                {
                    // SAFETY: according to the spec, a number that the driver stores here is a new
                    // descriptor.
                    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
                    self.word = engine
                        .adopt(fd, *handle, bound_spec.clone(), share_handle.take())
                        .unwrap_or(0);
                }
            }
        }
        Ok(())
    }
}
