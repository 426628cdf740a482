// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Serves the guest's event and request queues through the hypercalls of the KVM extension.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use devfile_base::sys::{Locked, Waker};
use devfile_protocol::link::{self, Call, MAX_CALL_LEN};
use devfile_protocol::{Event, QUEUE_EVENT};
use devfile_virtio::Spinner;
use devfile_virtio::message::EventSink;
use devfile_virtio::source::{Sizes, Source};
use nix::Result;
use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::LinkNode;

/// The delay before a retry, when the guest is paused or KVM has no room.
const RETRY: Duration = Duration::from_millis(50);

pub struct Channel {
    node: Arc<File>,
    index: u16,
    doorbell: File,
    /// Held from taking a chain until that chain has been admitted.
    taking: Mutex<()>,
}

fn narrow(value: usize) -> Result<u32> {
    value.try_into().map_err(|_| Errno::EPROTO)
}

impl Channel {
    pub fn open(link: &LinkNode, index: u16) -> io::Result<Self> {
        Ok(Self {
            node: link.file(),
            index,
            doorbell: link.doorbell(QUEUE_EVENT + usize::from(index))?,
            taking: Mutex::new(()),
        })
    }

    /// Whether hypercalls reach KVM. The probe writes to grant 0, which KVM rejects with `ENOENT`.
    pub fn works(&self) -> bool {
        self.send(link::CALL_WRITE, Call::default(), &[]) == Err(Errno::ENOENT)
    }

    /// # Safety
    ///
    /// `call` must point to valid bytes. For a take or a read, the caller must also be allowed to
    /// write them.
    unsafe fn call(&self, call: &mut Call) -> Result<i32> {
        call.channel = self.index;
        // SAFETY: the module writes to `call`, and touches only the bytes that it names.
        Errno::result(unsafe { libc::ioctl(self.node.as_raw_fd(), link::IOC_CALL, &raw mut *call) })
    }

    /// Makes a hypercall that only reads `data`: a write or a completion.
    fn send(&self, op: u8, mut call: Call, data: &[u8]) -> Result<()> {
        (call.op, call.address, call.len) = (op, data.as_ptr() as u64, narrow(data.len())?);
        // SAFETY: these operations only read.
        unsafe { self.call(&mut call) }.map(drop)
    }

    /// Makes a hypercall that fills `into`: a take or a read.
    fn receive(&self, op: u8, call: &mut Call, into: &mut [u8]) -> Result<i32> {
        (call.op, call.address, call.len) = (op, into.as_mut_ptr() as u64, narrow(into.len())?);
        // SAFETY: the bytes are borrowed mutably.
        unsafe { self.call(call) }
    }

    /// Returns a combination of the flags `CALL_TAKEN` and `CALL_MORE`.
    fn try_take(&self, call: &mut Call, front: &mut [u8]) -> i32 {
        match self.receive(link::CALL_TAKE, call, front) {
            Ok(found) => found,
            Err(Errno::ENODEV) => 0,
            // Have the caller try again: a chain may be waiting, and its kick has been consumed.
            Err(_) => {
                std::thread::sleep(RETRY);
                link::CALL_MORE
            }
        }
    }
}

fn retry_while_paused<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match attempt() {
            Err(Errno::EAGAIN) => std::thread::sleep(RETRY),
            result => return result,
        }
    }
}

fn at(grant: u64, offset: usize) -> Result<Call> {
    Ok(Call {
        grant,
        offset: narrow(offset)?,
        ..Call::default()
    })
}

impl Source for Channel {
    /// The grant's id.
    type Current = u64;

    fn wake_on_kick(&self, waker: &Arc<Waker>) -> Result<()> {
        waker.watch(&self.doorbell)
    }

    /// Does nothing, because it is the relay that ends the link.
    fn kill(&self) {}

    fn take(
        &self,
        grant: &mut u64,
        front: &mut [u8],
        spinner: Option<&mut Spinner>,
        mut admit: impl FnMut(&[u8], Sizes),
    ) -> bool {
        let _taking = self.taking.locked();
        let (mut call, mut found) = (Call::default(), 0);
        let mut take = |poll_ns| {
            call.poll_ns = poll_ns;
            found = self.try_take(&mut call, front);
            found & link::CALL_TAKEN != 0
        };
        let taken = match spinner {
            // KVM spins within the hypercall, because only KVM can see the ring.
            Some(spinner) => spinner.spin_by(|_, limit| take(limit.subsec_nanos())),
            None => take(0),
        };
        if taken {
            *grant = call.grant;
            let (readable, writable) = (call.readable as usize, call.writable as usize);
            let sizes = Sizes { readable, writable };
            admit(&front[..front.len().min(readable)], sizes);
        }
        found & link::CALL_MORE != 0
    }

    fn read(&self, grant: &u64, offset: usize, into: &mut [u8]) -> Result<()> {
        for (index, chunk) in into.chunks_mut(MAX_CALL_LEN).enumerate() {
            let mut call = at(*grant, offset + index * MAX_CALL_LEN)?;
            retry_while_paused(|| self.receive(link::CALL_READ, &mut call, chunk))?;
        }
        Ok(())
    }

    fn write(&self, grant: &u64, offset: usize, data: &[u8]) -> Result<()> {
        for (index, chunk) in data.chunks(MAX_CALL_LEN).enumerate() {
            let call = at(*grant, offset + index * MAX_CALL_LEN)?;
            retry_while_paused(|| self.send(link::CALL_WRITE, call, chunk))?;
        }
        Ok(())
    }

    fn complete(&self, grant: &u64, front: &[u8], written: usize, will_spin: bool) -> Result<()> {
        let call = Call {
            used: narrow(written)?,
            flags: if will_spin { link::CALL_QUIET } else { 0 },
            ..at(*grant, 0)?
        };
        retry_while_paused(|| self.send(link::CALL_COMPLETE, call, front))
    }
}

pub struct Events {
    channel: Channel,
    /// A buffer that was taken just before the guest was paused, and is used for the next event.
    spare: Option<Call>,
}

impl Events {
    pub fn new(channel: Channel) -> Self {
        let spare = None;
        Self { channel, spare }
    }

    fn take(&self) -> Option<Call> {
        // Ask for no kicks. New buffers matter only once all have run out, and then KVM turns kicks
        // on.
        let mut call = Call {
            flags: link::CALL_QUIET,
            ..Call::default()
        };
        loop {
            match self.channel.try_take(&mut call, &mut []) {
                0 => return None,
                link::CALL_MORE => {}
                _ => return Some(call),
            }
        }
    }
}

impl EventSink for Events {
    fn wake_on_room(&self, waker: &Arc<Waker>) -> Result<()> {
        self.channel.wake_on_kick(waker)
    }

    fn send(&mut self, event: &Event) -> bool {
        let Some(mut call) = self.spare.take().or_else(|| self.take()) else {
            return false;
        };
        let fits = call.writable as usize >= size_of::<Event>();
        let data = if fits { event.as_bytes() } else { &[] };
        call.used = narrow(data.len()).unwrap_or(0);
        if self.channel.send(link::CALL_COMPLETE, call, data) == Err(Errno::EAGAIN) {
            self.spare = Some(call);
        }
        self.spare.is_none()
    }
}
