// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The supervisor's end of a worker's line to the arbiter. A worker that does not read blocks only
//! the threads here.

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

const SLOW: Duration = Duration::from_millis(2);

struct Line {
    arbiter: Arc<Arbiter>,
    serial: u64,
    socket: UnixStream,
    /// Keeps the notices in the order in which they were taken.
    sending: Mutex<()>,
    awaits_switch: AtomicBool,
}

/// Drop it once the worker has ended, and so has no file open: what it held is then free.
pub struct Attendance(Arc<Line>);

impl Attendance {
    /// Also returns the worker's end.
    pub fn begin(arbiter: &Arc<Arbiter>, guest: Option<GuestId>) -> io::Result<(Self, UnixStream)> {
        let (socket, theirs) = UnixStream::pair()?;
        let attendance = Self(Arc::new(Line {
            arbiter: arbiter.clone(),
            serial: arbiter.admit(guest),
            socket,
            sending: Mutex::new(()),
            awaits_switch: AtomicBool::new(false),
        }));
        let line = attendance.0.clone();
        sys::spawn("arbiter", move || {
            let _ = line.answer();
            // A worker that has lost this line ends.
            let _ = line.socket.shutdown(Shutdown::Both);
        })?;
        let line = attendance.0.clone();
        sys::spawn("notices", move || {
            while line.arbiter.wait_for_news(line.serial) && line.send(None, None).is_ok() {}
        })?;
        Ok((attendance, theirs))
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        self.0.arbiter.dismiss(self.0.serial);
        let _ = self.0.socket.shutdown(Shutdown::Both);
    }
}

impl Line {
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
            // Some requests reach a device with the books locked, and other guests need those too.
            if began.elapsed() > SLOW {
                std::thread::sleep(SLOW);
            }
            let (answer, file) = match served {
                None => continue,
                Some(Ok((number, file))) => (Ok(number), file),
                Some(Err(errno)) => (Err(errno as i32), None),
            };
            self.send(Some(Notice::Answer(answer)), file.as_deref())?;
        }
    }

    /// Not on the thread that reads: the switch needs this worker's next requests.
    fn answer_after_switch(self: &Arc<Self>) -> io::Result<()> {
        if self.awaits_switch.swap(true, Ordering::SeqCst) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let line = self.clone();
        sys::spawn("switch", move || {
            let answer = Notice::Switched(line.arbiter.wait_for_switch());
            line.awaits_switch.store(false, Ordering::SeqCst);
            // The thread that reads sees the line's end too.
            let _ = line.send(Some(answer), None);
        })
    }

    /// What a request has changed reaches the worker before its answer.
    fn send(&self, answer: Option<Notice>, file: Option<&File>) -> io::Result<()> {
        let _order = self.sending.locked();
        for notice in self.arbiter.take_news(self.serial) {
            channel::send(&self.socket, &notice, None)?;
        }
        answer.map_or(Ok(()), |answer| {
            channel::send(&self.socket, &answer, file.map(File::as_fd))
        })
    }
}
