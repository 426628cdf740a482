// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads fields out of a request and its reply. Whatever is missing or malformed is `None`.

use devfile_protocol::{self as wire, padded};
use nix::Result;
use zerocopy::{FromBytes, IntoBytes};

const BODY: usize = size_of::<wire::Request>();
const RESULTS: usize = size_of::<wire::Reply>();
const IOCTL_LISTS: usize = BODY + size_of::<wire::Ioctl>();
const WORD: usize = size_of::<u32>();

#[derive(Clone, Copy)]
pub enum Part {
    Request,
    /// The reply, as far as it has been written.
    Reply,
}

/// Read access to the bytes of one call's request and reply.
pub trait CallBytes {
    fn size(&self, part: Part) -> usize;

    /// Copies bytes out of `part`. The caller ensures that the range lies within it.
    fn copy(&mut self, part: Part, offset: usize, into: &mut [u8]) -> Result<()>;
}

/// The part of a request, apart from its operation, by which a spec allows or refuses it.
#[derive(Clone, Copy)]
pub enum Target {
    Open(wire::Open),
    Ioctl(u32),
    Mmap(u64),
    File,
}

/// The first bytes of a payload, for a trace.
pub(crate) struct Excerpt {
    pub bytes: Vec<u8>,
    pub is_cut: bool,
}

impl dyn CallBytes + '_ {
    pub fn get<T: FromBytes + IntoBytes>(&mut self, part: Part, offset: usize) -> Option<T> {
        let mut value = T::new_zeroed();
        let fits = offset + size_of::<T>() <= self.size(part);
        (fits && self.copy(part, offset, value.as_mut_bytes()).is_ok()).then_some(value)
    }

    pub(super) fn body<T: FromBytes + IntoBytes>(&mut self) -> Option<T> {
        self.get(Part::Request, BODY)
    }

    pub(super) fn target(&mut self, header: &wire::Request) -> Target {
        let target = match header.op {
            wire::OP_OPEN => self.body().map(Target::Open),
            wire::OP_IOCTL | wire::OP_COMMAND => self
                .body()
                .map(|ioctl: wire::Ioctl| Target::Ioctl(ioctl.cmd)),
            wire::OP_MMAP => self
                .body()
                .map(|mmap: wire::Mmap| Target::Mmap(mmap.offset)),
            _ => None,
        };
        target.unwrap_or(Target::File)
    }

    /// Calls `visit` with the handle of each file that an ioctl has made.
    pub(super) fn for_each_made(&mut self, ioctl: &wire::Ioctl, mut visit: impl FnMut(u32)) {
        let buffers = usize::from(ioctl.nr_buffers);
        let handles = IOCTL_LISTS + buffers * size_of::<wire::Buffer>();
        let reply_words = RESULTS + buffers * WORD;
        for index in 0..usize::from(ioctl.nr_references).min(wire::MAX_REFERENCES) {
            let word = self.get::<u32>(Part::Reply, reply_words + index * WORD);
            if word.is_some_and(|word| word & wire::MADE != 0)
                && let Some(handle) = self.get(Part::Request, handles + index * WORD)
            {
                visit(handle);
            }
        }
    }

    /// At most `limit` of the `len` bytes at `offset`.
    fn excerpt(&mut self, part: Part, offset: usize, len: usize, limit: usize) -> Option<Excerpt> {
        let len = len.min(self.size(part).checked_sub(offset)?);
        let mut bytes = vec![0; len.min(limit)];
        self.copy(part, offset, &mut bytes).ok()?;
        let is_cut = len > limit;
        Some(Excerpt { bytes, is_cut })
    }

    pub(super) fn data_read(&mut self, len: usize, limit: usize) -> Option<Excerpt> {
        self.excerpt(Part::Reply, RESULTS, len, limit)
    }

    pub(super) fn data_written(&mut self, write: &wire::Transfer, limit: usize) -> Option<Excerpt> {
        let data = BODY + size_of_val(write) + padded(write.nr_segments as usize * WORD);
        self.excerpt(Part::Request, data, write.valid as usize, limit)
    }

    /// The ioctl's input buffers, concatenated.
    pub(super) fn ioctl_input(&mut self, ioctl: &wire::Ioctl, limit: usize) -> Option<Excerpt> {
        let buffers = usize::from(ioctl.nr_buffers) * size_of::<wire::Buffer>();
        let data = IOCTL_LISTS + padded(buffers + usize::from(ioctl.nr_references) * WORD);
        let len = match ioctl.nr_buffers {
            1 => self.get::<wire::Buffer>(Part::Request, IOCTL_LISTS)?.valid as usize,
            _ => usize::MAX,
        };
        self.excerpt(Part::Request, data, len, limit)
    }

    /// The ioctl's output buffers, concatenated.
    pub(super) fn ioctl_output(&mut self, ioctl: &wire::Ioctl, limit: usize) -> Option<Excerpt> {
        let words = usize::from(ioctl.nr_buffers) + usize::from(ioctl.nr_references);
        let len = match ioctl.nr_buffers {
            1 => self.get::<u32>(Part::Reply, RESULTS)? as usize,
            _ => usize::MAX,
        };
        self.excerpt(Part::Reply, RESULTS + padded(words * WORD), len, limit)
    }
}
