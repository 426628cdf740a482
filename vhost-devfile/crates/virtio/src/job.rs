// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The request that one thread is handling, from when it is taken off a queue until it is
//! completed.

use std::ops::Range;

use devfile_protocol::{Reply, Request};
use nix::Result;
use zerocopy::FromBytes;

use crate::message::{Grants, Service};
use crate::source::{Sizes, Source};
use crate::{Spinner, message};

/// This many bytes at the start of the request are copied when the chain is taken, and as many of
/// the reply when it is completed. That covers the whole of most ioctls, each of whose buffers
/// would otherwise need the ring's lock.
const STAGED: usize = 512;

/// The most bytes copied under the ring's lock at a time, so that a large transfer does not hold up
/// small ones.
const COPY_CHUNK: usize = 256 << 10;

pub(crate) struct Job<'a, Q: Source> {
    source: &'a Q,
    current: Q::Current,
    sizes: Sizes,
    /// `None` if the chain is too short to be a request.
    header: Option<Request>,
    staged_in: [u8; STAGED],
    staged_out: [u8; STAGED],
}

pub(crate) struct TakeResult {
    /// A request has been taken.
    pub taken: bool,
    /// Another request is waiting.
    pub more: bool,
}

impl<'a, Q: Source> Job<'a, Q> {
    pub(crate) fn new(source: &'a Q) -> Self {
        Self {
            source,
            current: Q::Current::default(),
            sizes: Sizes::default(),
            header: None,
            staged_in: [0; STAGED],
            staged_out: [0; STAGED],
        }
    }

    pub(crate) fn take(
        &mut self,
        spinner: Option<&mut Spinner>,
        mut admit: impl FnMut(&Request),
    ) -> TakeResult {
        let mut taken = false;
        let on_taken = |front: &[u8], sizes: Sizes| {
            (taken, self.sizes) = (true, sizes);
            let header = Request::read_from_prefix(front).ok().map(|read| read.0);
            self.header = header.filter(|_| sizes.writable >= size_of::<Reply>());
            self.header.iter().for_each(&mut admit);
        };
        let more = self
            .source
            .take(&mut self.current, &mut self.staged_in, spinner, on_taken);
        TakeResult { taken, more }
    }

    /// Runs the request, and returns the length of its reply.
    pub(crate) fn answer<S: Service>(&mut self, service: &S, state: &mut S::Thread) -> usize {
        self.header
            .map_or(0, |header| message::answer(service, state, header, self))
    }

    pub(crate) fn complete(&self, written: usize, will_spin: bool) -> Result<()> {
        let front = &self.staged_out[..written.min(STAGED)];
        self.source
            .complete(&self.current, front, written, will_spin)
    }
}

/// The range of the staging buffer that the `len` bytes at `offset` fall into. It may be empty.
fn staged_range(offset: usize, len: usize) -> Range<usize> {
    offset.min(STAGED)..(offset + len).min(STAGED)
}

impl<Q: Source> Grants for Job<'_, Q> {
    fn readable(&self) -> usize {
        self.sizes.readable
    }

    fn writable(&self) -> usize {
        self.sizes.writable
    }

    fn read(&mut self, offset: usize, into: &mut [u8]) -> Result<()> {
        let staged = &self.staged_in[staged_range(offset, into.len())];
        let (front, rest) = into.split_at_mut(staged.len());
        front.copy_from_slice(staged);
        for (index, chunk) in rest.chunks_mut(COPY_CHUNK).enumerate() {
            let offset = offset + front.len() + index * COPY_CHUNK;
            self.source.read(&self.current, offset, chunk)?;
        }
        Ok(())
    }

    fn write(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        let staged = &mut self.staged_out[staged_range(offset, data.len())];
        let (front, rest) = data.split_at(staged.len());
        staged.copy_from_slice(front);
        for (index, chunk) in rest.chunks(COPY_CHUNK).enumerate() {
            let offset = offset + front.len() + index * COPY_CHUNK;
            self.source.write(&self.current, offset, chunk)?;
        }
        Ok(())
    }

    fn write_through(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        self.source.write(&self.current, offset, data)
    }

    fn read_back(&mut self, offset: usize, into: &mut [u8]) -> Result<()> {
        let staged = &self.staged_out[staged_range(offset, into.len())];
        let (front, rest) = into.split_at_mut(staged.len());
        front.copy_from_slice(staged);
        if rest.is_empty() {
            return Ok(());
        }
        self.source
            .read_back(&self.current, offset + front.len(), rest)
    }
}
