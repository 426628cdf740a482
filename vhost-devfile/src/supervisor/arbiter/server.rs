// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The supervisor's end of a worker's connection to the arbiter. Each connection has its own
//! threads, so a worker that stops reading blocks nobody else.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use devfile_base::sys;
use devfile_base::sys::Locked;
use devfile_ipc::arbiter::{GuestId, Notice, Request};
use devfile_ipc::channel;

use super::Arbiter;

const SLOW_REQUEST: Duration = Duration::from_millis(2);

struct Connection {
    arbiter: Arc<Arbiter>,
    serial: u64,
    socket: UnixStream,
    /// Held while notices are taken and sent, so that they arrive in order.
    sending: Mutex<()>,
    awaits_switch: AtomicBool,
}

/// Keeps a worker registered with the arbiter. Dropping it frees the worker's devices and pages, so
/// drop it only after the worker has ended and its files are closed.
pub struct WorkerRegistration(Arc<Connection>);

impl WorkerRegistration {
    /// Registers a worker and starts serving it. Also returns the worker's end of the socket.
    pub fn start(arbiter: &Arc<Arbiter>, guest: Option<GuestId>) -> io::Result<(Self, UnixStream)> {
        let (socket, theirs) = UnixStream::pair()?;
        let registration = Self(Arc::new(Connection {
            arbiter: arbiter.clone(),
            serial: arbiter.add_worker(guest),
            socket,
            sending: Mutex::new(()),
            awaits_switch: AtomicBool::new(false),
        }));
        let connection = registration.0.clone();
        sys::spawn("arbiter", move || {
            let _ = connection.answer();
            // A worker exits when it loses this connection.
            let _ = connection.socket.shutdown(Shutdown::Both);
        })?;
        let connection = registration.0.clone();
        sys::spawn("arbiter-notices", move || {
            while connection.arbiter.wait_for_notices(connection.serial)
                && connection.send(None, None).is_ok()
            {}
        })?;
        Ok((registration, theirs))
    }
}

impl Drop for WorkerRegistration {
    fn drop(&mut self) {
        self.0.arbiter.remove_worker(self.0.serial);
        let _ = self.0.socket.shutdown(Shutdown::Both);
    }
}

impl Connection {
    fn answer(self: &Arc<Self>) -> io::Result<Infallible> {
        loop {
            let (request, file) = channel::receive(&self.socket)?;
            if let Request::SetPriority(_) = request {
                self.arbiter.serve(self.serial, request, None);
                self.answer_after_switch()?;
                continue;
            }
            let began = Instant::now();
            let served = self.arbiter.serve(self.serial, request, file);
            // Some requests access a device while the arbiter's state is locked. Pause after a slow
            // one, so that other guests get the lock too.
            if began.elapsed() > SLOW_REQUEST {
                std::thread::sleep(SLOW_REQUEST);
            }
            let (answer, file) = match served {
                None => continue,
                Some(Ok((number, file))) => (Ok(number), file),
                Some(Err(errno)) => (Err(errno as i32), None),
            };
            self.send(Some(Notice::Answer(answer)), file.as_deref())?;
        }
    }

    /// Waits on a new thread, because the switch cannot finish unless the reading thread goes on
    /// serving this worker's requests.
    fn answer_after_switch(self: &Arc<Self>) -> io::Result<()> {
        if self.awaits_switch.swap(true, Ordering::SeqCst) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let connection = self.clone();
        sys::spawn("arbiter-switch", move || {
            let answer = Notice::Switched(connection.arbiter.wait_for_switch());
            connection.awaits_switch.store(false, Ordering::SeqCst);
            // If the connection is broken, the reading thread notices too.
            let _ = connection.send(Some(answer), None);
        })
    }

    /// Sends pending notices before `answer`, so that the worker sees a request's effects first.
    fn send(&self, answer: Option<Notice>, file: Option<&File>) -> io::Result<()> {
        let _order = self.sending.locked();
        for notice in self.arbiter.take_notices(self.serial) {
            channel::send(&self.socket, &notice, None)?;
        }
        answer.map_or(Ok(()), |answer| {
            channel::send(&self.socket, &answer, file.map(File::as_fd))
        })
    }
}
