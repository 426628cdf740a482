// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Plays the guest driver's part: builds the protocol's requests and parses the replies.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use devfile_protocol::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::{Device, Queue, Role, TIMEOUT, Ticket, WaitMode, connect};

/// Flags for [`Guest::open`].
pub const READ_WRITE: u32 = OPEN_READ | OPEN_WRITE;

const EVENT_BUFFERS: usize = 16;

/// The header of a read or write whose `len` bytes are all accessible.
pub fn whole_transfer(len: u32) -> Transfer {
    Transfer {
        len,
        valid: len,
        ..Transfer::default()
    }
}

/// A request in flight.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub id: u64,
    pub queue: usize,
    pub ticket: Ticket,
}

/// A reply's result, and the bytes that follow it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub result: i64,
    pub data: Vec<u8>,
}

impl Answer {
    pub fn error(errno: i32) -> Self {
        Self {
            result: (-errno).into(),
            data: Vec::new(),
        }
    }

    /// The answer to a read that returns `data`.
    pub fn bytes(data: &[u8]) -> Self {
        Self {
            result: (data.len() as u64).cast_signed(),
            data: data.to_vec(),
        }
    }

    /// Splits the data of a successful call into a structure and the rest.
    pub fn parse<T: FromBytes>(&self) -> Result<(T, &[u8])> {
        ensure!(self.result >= 0, "the call failed with {}", self.result);
        T::read_from_prefix(&self.data).map_err(|_| anyhow!("the reply is too short"))
    }
}

pub struct Guest {
    pub device: Device,
    /// The answer to `HELLO`.
    pub limits: HelloReply,
    /// The `REQ_*` flags of the requests that follow.
    pub flags: u16,
    events: VecDeque<Ticket>,
    last_id: u64,
    last_handle: u32,
}

impl Guest {
    pub fn connect(path: &Path) -> Result<Self> {
        Self::new(connect(path)?)
    }

    pub fn new(socket: UnixStream) -> Result<Self> {
        Self::on(Device::new(socket, Role::Guest)?)
    }

    pub fn on(device: Device) -> Result<Self> {
        let mut guest = Self {
            device,
            limits: HelloReply::default(),
            flags: 0,
            events: VecDeque::new(),
            last_id: 0,
            last_handle: 0,
        };
        guest.probe()?;
        Ok(guest)
    }

    pub fn reset(&mut self) -> Result<()> {
        self.device.reset()?;
        self.probe()
    }

    /// Greets the back end on new rings.
    pub fn probe(&mut self) -> Result<()> {
        let hello = Hello {
            version: VERSION,
            ..Hello::default()
        };
        let answer = self.call(OP_HELLO, 0, &[hello.as_bytes()], size_of::<HelloReply>())?;
        self.limits = answer.parse().context("HELLO")?.0;
        let spin = Duration::from_micros(self.limits.spin_us.into());
        self.device.queues[QUEUE_REQUEST].wait_mode = match self.limits.notify {
            NOTIFY_INTERRUPT => WaitMode::Sleep,
            NOTIFY_POLL => WaitMode::Spin(spin),
            NOTIFY_ADAPTIVE => WaitMode::Adaptive(spin),
            other => bail!("HELLO names the unknown notification mode {other}"),
        };
        self.events.clear();
        (0..EVENT_BUFFERS).try_for_each(|_| self.offer_event_buffer())
    }

    pub fn request_queue(&mut self) -> &mut Queue {
        &mut self.device.queues[QUEUE_REQUEST]
    }

    /// Makes the header of a new request.
    pub fn request(&mut self, op: u16, handle: u32) -> Request {
        self.last_id += 1;
        Request {
            id: self.last_id,
            op,
            flags: self.flags,
            handle,
            thread: 1,
            poll_idle: 0,
        }
    }

    /// Sends a request on its operation's queue, with `room` bytes for results after the reply.
    pub fn send(&mut self, request: Request, body: &[&[u8]], room: usize) -> Result<Call> {
        let queue = if request.op < OP_OPEN {
            QUEUE_CONTROL
        } else {
            QUEUE_REQUEST
        };
        let readable = [&[request.as_bytes()], body].concat();
        let ticket = self.device.queues[queue].send(&readable, size_of::<Reply>() + room)?;
        Ok(Call {
            id: request.id,
            queue,
            ticket,
        })
    }

    pub fn start(&mut self, op: u16, handle: u32, body: &[&[u8]], room: usize) -> Result<Call> {
        let request = self.request(op, handle);
        self.send(request, body, room)
    }

    pub fn finish_within(&mut self, call: Call, timeout: Duration) -> Result<Option<Answer>> {
        let Some(used) = self.device.queues[call.queue].wait_at_most(call.ticket, timeout)? else {
            return Ok(None);
        };
        let bytes = self.device.memory.bytes(call.ticket.reply, used as usize);
        let (reply, data) = Reply::read_from_prefix(&bytes)
            .map_err(|_| anyhow!("the reply has only {used} bytes"))?;
        Ok(Some(Answer {
            result: reply.result,
            data: data.to_vec(),
        }))
    }

    pub fn finish(&mut self, call: Call) -> Result<Answer> {
        self.finish_within(call, TIMEOUT)?
            .context("the daemon did not answer")
    }

    pub fn call(&mut self, op: u16, handle: u32, body: &[&[u8]], room: usize) -> Result<Answer> {
        let call = self.start(op, handle, body, room)?;
        self.finish(call)
    }

    /// Sends a cancel, and returns the cancel's own result.
    pub fn cancel(&mut self, target: Call) -> Result<i64> {
        let request = Request {
            id: target.id,
            op: OP_CANCEL,
            ..Request::default()
        };
        let call = self.send(request, &[], 0)?;
        Ok(self.finish(call)?.result)
    }

    /// Returns the generation and the nodes.
    pub fn nodes(&mut self) -> Result<(u32, Vec<Node>)> {
        let room = size_of::<NodesReply>() + MAX_NODES * size_of::<Node>();
        let answer = self.call(OP_NODES, 0, &[], room)?;
        let (list, rest) = answer.parse::<NodesReply>().context("NODES")?;
        ensure!(
            rest.len() == list.count as usize * size_of::<Node>(),
            "NODES has a wrong count"
        );
        let nodes = rest
            .chunks(size_of::<Node>())
            .flat_map(Node::read_from_bytes);
        Ok((list.generation, nodes.collect()))
    }

    pub fn start_watch(&mut self, generation: u32) -> Result<Call> {
        let watch = Watch {
            generation,
            reserved: 0,
        };
        self.start(OP_WATCH, 0, &[watch.as_bytes()], 0)
    }

    /// Tries to open `node` as `handle`.
    pub fn open_as(&mut self, handle: u32, node: u32, flags: u32) -> Result<Answer> {
        self.call(OP_OPEN, handle, &[Open { node, flags }.as_bytes()], 0)
    }

    /// Returns the new file's handle.
    pub fn open(&mut self, node: u32, flags: u32) -> Result<u32> {
        self.last_handle += 1;
        let result = self.open_as(self.last_handle, node, flags)?.result;
        ensure!(result >= 0, "OPEN of node {node} failed with {result}");
        Ok(self.last_handle)
    }

    pub fn release(&mut self, handle: u32) -> Result<i64> {
        Ok(self.call(OP_RELEASE, handle, &[], 0)?.result)
    }

    pub fn start_read(&mut self, handle: u32, len: u32) -> Result<Call> {
        let transfer = whole_transfer(len);
        self.start(OP_READ, handle, &[transfer.as_bytes()], len as usize)
    }

    pub fn read(&mut self, handle: u32, len: u32) -> Result<Answer> {
        let call = self.start_read(handle, len)?;
        self.finish(call)
    }

    pub fn start_write(&mut self, handle: u32, data: &[u8]) -> Result<Call> {
        let len = data.len().try_into()?;
        let transfer = whole_transfer(len);
        self.start(OP_WRITE, handle, &[transfer.as_bytes(), data], 0)
    }

    pub fn write(&mut self, handle: u32, data: &[u8]) -> Result<i64> {
        let call = self.start_write(handle, data)?;
        Ok(self.finish(call)?.result)
    }

    /// Polls, and arms the file if there is a `sequence`.
    pub fn poll(&mut self, handle: u32, events: u32, sequence: Option<u32>) -> Result<i64> {
        let poll = Poll {
            events,
            flags: sequence.map_or(0, |_| POLL_ARM),
            sequence: sequence.unwrap_or(0),
            reserved: 0,
        };
        Ok(self.call(OP_POLL, handle, &[poll.as_bytes()], 0)?.result)
    }

    pub fn fasync(&mut self, handle: u32, on: bool) -> Result<i64> {
        let fasync = Fasync {
            on: on.into(),
            reserved: 0,
        };
        Ok(self
            .call(OP_FASYNC, handle, &[fasync.as_bytes()], 0)?
            .result)
    }

    pub fn start_mmap(&mut self, handle: u32, mmap: Mmap) -> Result<Call> {
        self.start(OP_MMAP, handle, &[mmap.as_bytes()], 0)
    }

    pub fn mmap(&mut self, handle: u32, mmap: Mmap) -> Result<i64> {
        let call = self.start_mmap(handle, mmap)?;
        Ok(self.finish(call)?.result)
    }

    pub fn start_munmap(&mut self, window: u32, window_offset: u64) -> Result<Call> {
        let munmap = Munmap {
            window_offset,
            window,
            reserved: 0,
        };
        self.start(OP_MUNMAP, 0, &[munmap.as_bytes()], 0)
    }

    pub fn munmap(&mut self, window: u32, window_offset: u64) -> Result<i64> {
        let call = self.start_munmap(window, window_offset)?;
        Ok(self.finish(call)?.result)
    }

    fn offer_event_buffer(&mut self) -> Result<()> {
        let ticket = self.device.queues[QUEUE_EVENT].send(&[], size_of::<Event>())?;
        self.events.push_back(ticket);
        Ok(())
    }

    pub fn next_event(&mut self, timeout: Duration) -> Result<Option<Event>> {
        let ticket = *self.events.front().context("no event buffers")?;
        let Some(used) = self.device.queues[QUEUE_EVENT].wait_at_most(ticket, timeout)? else {
            return Ok(None);
        };
        ensure!(
            used as usize == size_of::<Event>(),
            "an event has {used} bytes"
        );
        let event = self.device.memory.read(ticket.reply);
        self.events.pop_front();
        self.offer_event_buffer()?;
        Ok(Some(event))
    }
}
