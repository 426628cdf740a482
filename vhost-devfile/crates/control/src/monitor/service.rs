// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Wraps a [`Service`] so that the monitor sees each of its calls.

use std::io;
use std::sync::Arc;

use devfile_base::sys::negated;
use devfile_protocol::{OP_MMAP, Request};
use devfile_virtio::message::{Message, Service};
use nix::Result;

use super::{CallBytes, Monitor, Outcome, Part};

pub struct Monitored<S> {
    service: Arc<S>,
    monitor: Arc<Monitor>,
}

impl<S> Monitored<S> {
    pub fn new(service: Arc<S>, monitor: Arc<Monitor>) -> Arc<Self> {
        Arc::new(Self { service, monitor })
    }
}

impl<S: Service> Service for Monitored<S> {
    type Thread = S::Thread;

    fn new_thread(&self) -> io::Result<S::Thread> {
        self.service.new_thread()
    }

    fn admit(&self, thread: &mut S::Thread, header: &Request) {
        self.service.admit(thread, header);
    }

    fn has_spare(&self, thread: &S::Thread) -> bool {
        self.service.has_spare(thread)
    }

    fn free_spare(&self, thread: &mut S::Thread) {
        self.service.free_spare(thread);
    }

    fn run(&self, thread: &mut S::Thread, message: &mut Message) -> Result<i64> {
        let call = self.monitor.begin(message.header, message);
        let result = self.service.run(thread, message);
        if let Some(call) = call {
            let outcome = match result {
                Ok(result) => Outcome::Replayed(result),
                // A mapper returns the driver's errors in the same way as its own refusals.
                Err(errno) if message.header.op == OP_MMAP => Outcome::Opaque(negated(errno)),
                Err(errno) => Outcome::Refused(errno),
            };
            self.monitor.end(call, message, outcome).print();
        }
        result
    }
}

impl CallBytes for Message<'_> {
    fn size(&self, part: Part) -> usize {
        match part {
            Part::Request => self.request_len(),
            Part::Reply => self.reply_len(),
        }
    }

    fn copy(&mut self, part: Part, offset: usize, into: &mut [u8]) -> Result<()> {
        match part {
            Part::Request => self.peek_request(offset, into),
            Part::Reply => self.peek_reply(offset, into),
        }
    }
}
