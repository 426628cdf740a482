// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Gives a driver the engine's own descriptors and kept memory in place of the guest's.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Arc, OnceLock};

use devfile_base::sys::Locked;
use devfile_protocol::{HANDLE_CLOSED, HANDLE_FOREIGN, IGNORED};
use devfile_table::{BY_VALUE, Reference, Target};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use crate::kept::Region;
use crate::sharing::ShareHandle;
use crate::{BoundSpec, Engine, File, Scratch, scratch};

/// Above the highest value of `fs.nr_open`, so never open.
const CLOSED_FD: RawFd = RawFd::MAX;

/// A file that no driver takes for one of its own, and that leads nowhere.
pub fn foreign_fd() -> Result<BorrowedFd<'static>> {
    static FOREIGN: OnceLock<Result<OwnedFd>> = OnceLock::new();
    let pipe = || nix::unistd::pipe2(OFlag::O_CLOEXEC).map(|(reader, _)| reader);
    let foreign = FOREIGN.get_or_init(pipe).as_ref();
    foreign.map(AsFd::as_fd).map_err(|errno| *errno)
}

/// What a field is given. A file or a region is held for the call.
enum Stand {
    Descriptor(RawFd, Option<Arc<File>>),
    Address(u64, Option<Arc<Region>>),
    /// For the file that the driver may make.
    Vacancy(u32, Arc<BoundSpec>, Option<ShareHandle>),
}

pub struct Resolved {
    parent: usize,
    slot: usize,
    stand: Stand,
    /// For the reply.
    pub word: u32,
}

/// Returns the reply's word for a field that was `given` to the driver.
fn clear<const N: usize>(field: &mut [u8; N], given: [u8; N]) -> u32 {
    if std::mem::replace(field, [0; N]) == given {
        0
    } else {
        IGNORED
    }
}

impl Resolved {
    /// `word` is what the guest has sent for the reference.
    pub fn new(engine: &Engine, file: &File, reference: &Reference, word: u32) -> Result<Self> {
        let stand = match reference.target {
            Target::DescriptorIn if reference.value.cast_signed() < 0 => {
                Stand::Descriptor(-1, None)
            }
            Target::DescriptorIn => match word {
                HANDLE_CLOSED => Stand::Descriptor(CLOSED_FD, None),
                HANDLE_FOREIGN => Stand::Descriptor(foreign_fd()?.as_raw_fd(), None),
                handle => {
                    let other = engine.files.get(handle)?;
                    Stand::Descriptor(other.fd().as_raw_fd(), Some(other))
                }
            },
            Target::DescriptorOut { kind } => {
                engine.files.check_vacant(word)?;
                let name = file.spec().kinds().nth(kind);
                let bound = name.and_then(|name| engine.kinds.locked().get(name).cloned());
                let share_handle = file
                    .share_handle
                    .as_ref()
                    .map(ShareHandle::offspring)
                    .transpose()?;
                Stand::Vacancy(word, bound.ok_or(Errno::ENOTTY)?, share_handle)
            }
            Target::Kept { .. } if reference.value == 0 => Stand::Address(0, None),
            Target::Kept { .. } if word == 0 => Stand::Address(scratch::nowhere()? as u64, None),
            Target::Kept { len, .. } => {
                let region = file
                    .regions
                    .get(word)
                    .ok()
                    .filter(|region| region.len == len)
                    .filter(|region| region.is_direct || !reference.is_pinned());
                let region = region.ok_or(Errno::EPROTO)?;
                Stand::Address(region.address(), Some(region))
            }
        };
        Ok(Self {
            parent: reference.parent as usize,
            slot: reference.slot as usize,
            stand,
            word: 0,
        })
    }

    /// `video_usercopy()` installs a descriptor before it finds that it cannot report it.
    pub fn would_be_lost(&self, partly_valid: impl Fn(usize) -> bool) -> bool {
        matches!(self.stand, Stand::Vacancy(..)) && partly_valid(self.parent)
    }

    /// The descriptor, if it is the argument itself and in no field.
    pub fn by_value(&self) -> Option<RawFd> {
        match self.stand {
            Stand::Descriptor(fd, _) if self.parent == BY_VALUE as usize => Some(fd),
            _ => None,
        }
    }

    fn field<'a, const N: usize>(&self, scratch: &'a mut Scratch) -> Result<&'a mut [u8; N]> {
        let rest = scratch.bytes_mut(self.parent).get_mut(self.slot..);
        rest.and_then(<[u8]>::first_chunk_mut).ok_or(Errno::EPROTO)
    }

    pub fn set(&self, scratch: &mut Scratch) -> Result<()> {
        match &self.stand {
            _ if self.by_value().is_some() => {}
            Stand::Descriptor(fd, _held) => *self.field(scratch)? = fd.to_ne_bytes(),
            Stand::Address(address, _held) => *self.field(scratch)? = address.to_ne_bytes(),
            // Were the guest's number left here, we could take one of our own files for new.
            Stand::Vacancy(..) => *self.field(scratch)? = (-1 as RawFd).to_ne_bytes(),
        }
        Ok(())
    }

    /// Clears the field after the call, and gives the guest the file that the driver has made.
    pub fn finish(
        &mut self,
        engine: &Engine,
        scratch: &mut Scratch,
        succeeded: bool,
    ) -> Result<()> {
        match &self.stand {
            _ if self.by_value().is_some() => {}
            Stand::Descriptor(fd, _) => self.word = clear(self.field(scratch)?, fd.to_ne_bytes()),
            Stand::Address(address, _) => {
                self.word = clear(self.field(scratch)?, address.to_ne_bytes())
            }
            Stand::Vacancy(..) => {
                let fd = RawFd::from_ne_bytes(std::mem::take(self.field(scratch)?));
                // A driver that fails may have stored a number that it then gave back.
                if succeeded
                    && fd >= 0
                    && let Stand::Vacancy(handle, bound, share_handle) = &mut self.stand
                {
                    // SAFETY: the spec vouches that a number stored here is a new descriptor.
                    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
                    self.word = engine
                        .adopt(fd, *handle, bound.clone(), share_handle.take())
                        .unwrap_or(0);
                }
            }
        }
        Ok(())
    }
}
