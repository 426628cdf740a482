// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A request as its server sees it, whatever carried it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use devfile_base::sys::{Waker, negated};
use devfile_protocol::{Event, Reply, Request, Run, padded};
use nix::Result;
use nix::errno::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The bytes that a request lets its server read, and those that it lets it write.
pub(crate) trait Grants {
    fn readable(&self) -> usize;
    fn writable(&self) -> usize;
    fn read(&mut self, offset: usize, into: &mut [u8]) -> Result<()>;
    fn write(&mut self, offset: usize, data: &[u8]) -> Result<()>;

    /// Reads what has been written, which the peer may have changed since.
    fn read_back(&mut self, _offset: usize, _into: &mut [u8]) -> Result<()> {
        Err(Errno::ENOSYS)
    }

    /// Writes at once, where `write` may wait for the completion.
    fn write_through(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        self.write(offset, data)
    }
}

/// Answers requests, on as many threads as there are requests in flight.
pub trait Service: Send + Sync + 'static {
    type Thread;

    /// Called on each new thread.
    fn new_thread(&self) -> io::Result<Self::Thread>;

    /// Called before `run`, and before the queue's next request is taken. Must not block.
    fn admit(&self, _thread: &mut Self::Thread, _header: &Request) {}

    /// Whether the thread keeps memory for its next call, which `free_spare` would give back.
    fn has_spare(&self, _thread: &Self::Thread) -> bool {
        false
    }

    /// Called when a thread that has spare memory has been idle for a while.
    fn free_spare(&self, _thread: &mut Self::Thread) {}

    /// Returns the reply's result. An `Err` drops all that was put into the reply.
    fn run(&self, thread: &mut Self::Thread, message: &mut Message) -> Result<i64>;
}

/// Takes the events that no request asked for.
pub trait EventSink: Send + 'static {
    /// Has `waker` woken whenever a `send` that failed is worth another try.
    fn wake_on_room(&self, waker: &Arc<Waker>) -> Result<()>;

    /// Returns false, without blocking, if there is no room.
    fn send(&mut self, event: &Event) -> bool;
}

/// The guest's RAM, for a driver that keeps memory.
pub trait GuestPages: Send + Sync {
    /// Checks that `claimed` is `len` bytes of it in whole pages, and calls `visit` with the
    /// file, offset and length of each run.
    fn for_each_run(
        &self,
        claimed: &[Run],
        len: u64,
        visit: &mut dyn FnMut(BorrowedFd, u64, u64) -> Result<()>,
    ) -> Result<()>;
}

/// Reads a request front to back, so no byte is fetched twice, and builds its reply.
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
        if into.len() > self.readable.saturating_sub(self.read) {
            return Err(Errno::EPROTO);
        }
        self.grants.read(self.read, into)?;
        self.read += into.len();
        Ok(())
    }

    pub fn skip_padding(&mut self) {
        self.read = padded(self.read);
    }

    /// How many more bytes fit in the reply.
    pub fn room(&self) -> usize {
        self.writable - self.written
    }

    /// Fails unless `len` more bytes fit in the reply. A call checks this before it has effects.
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

    /// Shows the relay that the call may have had an effect.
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

/// For an onlooker. These bytes are fetched anew, so nothing may be decided on them.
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

/// Runs a request that has room for a reply, and returns how many bytes were written.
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
