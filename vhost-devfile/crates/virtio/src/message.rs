// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The interface between a transport and a [`Service`]: a request is a string of bytes to read and
//! another to write, whether it came through a ring or through KVM.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use devfile_base::sys::{Waker, negated};
use devfile_protocol::{Event, Reply, Request, Run, padded};
use nix::Result;
use nix::errno::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A request's memory: the bytes that the service may read, and those that it may write.
pub(crate) trait Grants {
    fn readable(&self) -> usize;
    fn writable(&self) -> usize;
    fn read(&mut self, offset: usize, into: &mut [u8]) -> Result<()>;
    fn write(&mut self, offset: usize, data: &[u8]) -> Result<()>;

    /// Reads from the writable part. The peer may have changed the bytes since they were written.
    fn read_back(&mut self, _offset: usize, _into: &mut [u8]) -> Result<()> {
        Err(Errno::ENOSYS)
    }

    /// Writes to the peer's memory at once, whereas `write` may buffer the data until completion.
    fn write_through(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        self.write(offset, data)
    }
}

/// Answers requests, on as many threads as there are requests in flight.
pub trait Service: Send + Sync + 'static {
    type Thread;

    /// Called on each new thread.
    fn new_thread(&self) -> io::Result<Self::Thread>;

    /// Called before `run`, and before the queue's next request is taken, so it sees requests in
    /// queue order. Must not block.
    fn admit(&self, _thread: &mut Self::Thread, _header: &Request) {}

    /// Whether the thread keeps memory for its next call that `free_spare` would release.
    fn has_spare(&self, _thread: &Self::Thread) -> bool {
        false
    }

    /// Called when a thread that has spare memory has been idle for a while.
    fn free_spare(&self, _thread: &mut Self::Thread) {}

    /// Handles a request, and returns the reply's result. An `Err` discards all that was put into
    /// the reply.
    fn run(&self, thread: &mut Self::Thread, message: &mut Message) -> Result<i64>;
}

/// Delivers events, such as poll readiness, to the guest.
pub trait EventSink: Send + 'static {
    /// Arranges for `waker` to be woken whenever a `send` that failed is worth retrying.
    fn wake_on_room(&self, waker: &Arc<Waker>) -> Result<()>;

    /// Returns false, without blocking, if there is no room.
    fn send(&mut self, event: &Event) -> bool;
}

/// Access to the guest's RAM, so that a driver can use the guest's own pages as kept memory.
pub trait GuestPages: Send + Sync {
    /// Checks that `claimed` is `len` bytes of guest RAM in whole pages, and calls `visit` with the
    /// file, offset and length of each run.
    fn for_each_run(
        &self,
        claimed: &[Run],
        len: u64,
        visit: &mut dyn FnMut(BorrowedFd, u64, u64) -> Result<()>,
    ) -> Result<()>;
}

/// Reads a request and builds its reply. Reading goes front to back and fetches no byte twice, so
/// the peer cannot change a value after it has been checked.
pub struct Message<'a> {
    pub header: Request,
    grants: &'a mut dyn Grants,
    readable: usize,
    writable: usize,
    read: usize,
    written: usize,
}

impl Message<'_> {
    pub fn get<T: FromBytes + IntoBytes>(&mut self) -> Result<T> {
        let mut value = T::new_zeroed();
        self.get_bytes(value.as_mut_bytes())?;
        Ok(value)
    }

    pub fn get_bytes(&mut self, into: &mut [u8]) -> Result<()> {
        if into.len() > self.unread() {
            return Err(Errno::EPROTO);
        }
        self.grants.read(self.read, into)?;
        self.read += into.len();
        Ok(())
    }

    /// How many bytes of the request are left.
    pub fn unread(&self) -> usize {
        self.readable.saturating_sub(self.read)
    }

    pub fn skip_padding(&mut self) {
        self.read = padded(self.read);
    }

    /// How many more bytes fit in the reply.
    pub fn room(&self) -> usize {
        self.writable - self.written
    }

    /// Fails unless `len` more bytes fit in the reply. Check this before doing anything that has
    /// side effects.
    pub fn need_room(&self, len: usize) -> Result<()> {
        if len > self.room() {
            return Err(Errno::EPROTO);
        }
        Ok(())
    }

    pub fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> Result<()> {
        let data = value.as_bytes();
        self.need_room(data.len())?;
        self.grants.write(self.written, data)?;
        self.written += data.len();
        Ok(())
    }

    /// Overwrites the relay's `NOT_BEGUN` mark in the reply, so that after a crash the relay knows
    /// that the call may have had an effect.
    pub fn mark_begun(&mut self) -> Result<()> {
        self.grants.write_through(0, Reply::default().as_bytes())
    }

    pub fn put_padding(&mut self) -> Result<()> {
        match padded(self.written) - self.written {
            0 => Ok(()),
            len => self.put(&[0u8; 8][..len]),
        }
    }
}

/// Accessors for the monitor. They fetch the bytes again, and the peer may have changed them, so
/// they must not be used to decide how a request is handled.
impl Message<'_> {
    pub fn request_len(&self) -> usize {
        self.readable
    }

    pub fn reply_len(&self) -> usize {
        self.written
    }

    pub fn peek_request(&mut self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.grants.read(offset, into)
    }

    pub fn peek_reply(&mut self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.grants.read_back(offset, into)
    }
}

/// Runs a request whose writable part has room for a [`Reply`], and returns the reply's length.
pub(crate) fn answer<S: Service>(
    service: &S,
    thread: &mut S::Thread,
    header: Request,
    grants: &mut dyn Grants,
) -> usize {
    let mut message = Message {
        header,
        readable: grants.readable(),
        writable: grants.writable(),
        grants,
        read: size_of::<Request>(),
        written: size_of::<Reply>(),
    };
    let (result, written) = match service.run(thread, &mut message) {
        Ok(result) => (result, message.written),
        Err(errno) => (negated(errno), size_of::<Reply>()),
    };
    grants
        .write(0, Reply { result }.as_bytes())
        .map_or(0, |()| written)
}
