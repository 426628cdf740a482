// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tracks the queues that a guest creates on rxe, so that the guest can map only what is safe: a
//! completion queue, or the [copy](super::ring) of a work queue.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use devfile_base::sys::{self, Claim, Locked, Quota};
use nix::Result;
use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::ring::{Direction, Ring};
use super::{Command, word};

/// The limits on work queues. Each costs the engine two VMAs, and also a descriptor until the guest
/// has mapped it.
const MAX_RINGS: usize = 4096;
const MAX_UNMAPPED_RINGS: usize = 256;

const CREATE_CQ: u32 = 18;
const RESIZE_CQ: u32 = 19;
const DESTROY_CQ: u32 = 20;
const CREATE_QP: u32 = 24;
const MODIFY_QP: u32 = 26;
const DESTROY_QP: u32 = 27;
const POST_SEND: u32 = 28;
const CREATE_SRQ: u32 = 32;
const MODIFY_SRQ: u32 = 33;
const DESTROY_SRQ: u32 = 35;
const CREATE_XSRQ: u32 = 39;
const EXTENDED: u32 = 1 << 31;

const SRQ_MAX_WR: u32 = 1;
const QP_STATE: u32 = 1;
const QPS_RESET: u8 = 0;
const QPT_GSI: u8 = 1;
const QPT_UD: u8 = 4;

/// The size of `struct mminfo`, which says where to map a ring.
const MMINFO_SIZE: usize = 16;

/// How often the rings are polled while there are any, because posting a receive makes no system
/// call.
const TICK: Duration = Duration::from_millis(1);

static RINGS: Quota = Quota::new(MAX_RINGS);
static UNMAPPED: Quota = Quota::new(MAX_UNMAPPED_RINGS);

/// The files that have work queues. `Some` while the thread that polls them is running.
static ACTIVE: Mutex<Option<Vec<Weak<Rxe>>>> = Mutex::new(None);

struct WorkQueue {
    ring: Ring,
    offset: u64,
    /// The file that holds the copy, until the guest has mapped it.
    unmapped: Option<(File, Claim)>,
    _claim: Claim,
}

/// One file's queues, by the handle of their verbs object, which is unique within the file.
#[derive(Default)]
struct Queues {
    /// A duplicate of the real file, until the guest closes the file.
    fd: Option<OwnedFd>,
    /// The `mmap` offset of each completion queue.
    completion: BTreeMap<u32, u64>,
    work: BTreeMap<u32, Vec<WorkQueue>>,
}

pub(super) struct Rxe {
    queues: Mutex<Queues>,
    /// Held across a command that creates or destroys a queue, because the kernel reuses handles.
    order: Mutex<()>,
}

fn active() -> Vec<Arc<Rxe>> {
    let active = ACTIVE.locked();
    active.iter().flatten().filter_map(Weak::upgrade).collect()
}

pub(super) fn forward_receives() {
    for file in active() {
        let mut queues = file.queues.locked();
        let rings = queues.work.values_mut().flatten().map(|it| &mut it.ring);
        for ring in rings.filter(|ring| ring.direction == Direction::Receive) {
            ring.forward();
        }
    }
}

fn poll_rings() {
    loop {
        std::thread::sleep(TICK);
        forward_receives();
        active().iter().for_each(|file| file.forward_late_sends());
        let mut files = ACTIVE.locked();
        let has_work = |file: Arc<Rxe>| !file.queues.locked().work.is_empty();
        files
            .iter_mut()
            .for_each(|it| it.retain(|file| file.upgrade().is_some_and(has_work)));
        if files.take_if(|files| files.is_empty()).is_some() {
            return;
        }
    }
}

/// The offset and the size in a `struct mminfo`, if the driver has filled it in.
fn read_mminfo(response: &[u8], at: usize) -> Option<(u64, u32)> {
    let offset = u64::from_ne_bytes(*response.get(at..)?.first_chunk()?);
    Some((offset, word(response, at + 8).filter(|size| *size > 0)?))
}

impl Rxe {
    pub(super) fn new(fd: BorrowedFd) -> Result<Arc<Self>> {
        let fd = fd.try_clone_to_owned();
        let queues = Queues {
            fd: Some(fd.map_err(|error| sys::errno_of(&error))?),
            ..Queues::default()
        };
        Ok(Arc::new(Self {
            queues: Mutex::new(queues),
            order: Mutex::new(()),
        }))
    }

    /// Releases the real file and its rings, even if another thread still has a reference to
    /// `self`. The driver must have finished with the guest's pages before the guest learns that
    /// the file is closed.
    pub(super) fn close(&self) {
        *self.queues.locked() = Queues::default();
    }

    /// Returns the file to map in place of the real one, if any. Each work queue can be mapped only
    /// once, as with the real driver.
    pub(super) fn substitute(&self, offset: u64) -> Result<Option<File>> {
        let mut queues = self.queues.locked();
        if queues.completion.values().any(|known| *known == offset) {
            return Ok(None);
        }
        let queue = queues
            .work
            .values_mut()
            .flatten()
            .find(|it| it.offset == offset);
        let (file, _) = queue
            .and_then(|it| it.unmapped.take())
            .ok_or(Errno::EINVAL)?;
        Ok(Some(file))
    }

    pub(super) fn run(self: &Arc<Self>, command: &mut dyn Command) -> Result<i64> {
        let number = word(command.request(), 0).ok_or(Errno::EINVAL)?;
        if number == POST_SEND {
            word(command.request(), 16).inspect(|handle| _ = self.forward_sends(*handle));
        }
        if number & !EXTENDED == MODIFY_QP {
            self.prepare_reset(number, command.request());
        }
        let changes_queues = [
            CREATE_CQ,
            RESIZE_CQ,
            DESTROY_CQ,
            CREATE_QP,
            DESTROY_QP,
            CREATE_SRQ,
            MODIFY_SRQ,
            DESTROY_SRQ,
            CREATE_XSRQ,
        ];
        if !changes_queues.contains(&(number & !EXTENDED)) {
            return command.run();
        }
        let _order = self.order.locked();
        let result = command.run()?;
        if result >= 0 {
            // A failure to record the queue is safe: the program's `mmap` then fails, and it
            // destroys the queue.
            self.record(number, command.request(), command.response());
        }
        Ok(result)
    }

    /// A reset empties a queue pair's rings, and so must empty their copies.
    fn prepare_reset(&self, number: u32, request: &[u8]) -> Option<()> {
        let body = request.get(if number & EXTENDED == 0 { 8 } else { 24 }..)?;
        if word(body, 68)? & QP_STATE != 0 && *body.get(96)? == QPS_RESET {
            let mut queues = self.queues.locked();
            let rings = queues.work.get_mut(&word(body, 64)?)?;
            rings.iter_mut().for_each(|it| _ = it.ring.discard());
        }
        Some(())
    }

    fn record(self: &Arc<Self>, number: u32, request: &[u8], response: &[u8]) -> Option<()> {
        // The driver's part of a response follows the part that the RDMA core writes.
        let after = |plain_size| match number & EXTENDED {
            0 => Some(plain_size),
            _ => Some(8 * (word(request, 4)? >> 16) as usize),
        };
        let (made, named) = (word(response, 0), word(request, 16));
        match number & !EXTENDED {
            number @ (CREATE_CQ | RESIZE_CQ) => {
                let handle = if number == CREATE_CQ { made } else { named };
                let (offset, _) = read_mminfo(response, after(8)?)?;
                self.queues.locked().completion.insert(handle?, offset);
            }
            DESTROY_CQ => _ = self.queues.locked().completion.remove(&named?),
            DESTROY_QP | DESTROY_SRQ => _ = self.queues.locked().work.remove(&named?),
            CREATE_QP => {
                let at = after(32)?;
                let send = match *request.get(if number & EXTENDED == 0 { 61 } else { 69 })? {
                    QPT_GSI | QPT_UD => Direction::SendDatagrams,
                    _ => Direction::Send,
                };
                let mminfos = [(at, Direction::Receive), (at + MMINFO_SIZE, send)];
                self.add_work_queues(made?, response, &mminfos);
            }
            CREATE_SRQ | CREATE_XSRQ => {
                self.add_work_queues(made?, response, &[(16, Direction::Receive)])
            }
            MODIFY_SRQ if word(request, 12)? & SRQ_MAX_WR != 0 => {
                self.add_work_queues(word(request, 8)?, response, &[(0, Direction::Receive)]);
            }
            _ => {}
        }
        Some(())
    }

    fn add_work_queues(
        self: &Arc<Self>,
        handle: u32,
        response: &[u8],
        mminfos: &[(usize, Direction)],
    ) {
        let mut queues = self.queues.locked();
        let queue = |&(at, direction): &(usize, Direction)| {
            let (offset, size) = read_mminfo(response, at)?;
            let (claim, unmapped) = (RINGS.claim(1)?, UNMAPPED.claim(1)?);
            let fd = queues.fd.as_ref()?.as_fd();
            let (ring, file) = Ring::new(fd, offset, size, direction).ok()?;
            Some(WorkQueue {
                ring,
                offset,
                unmapped: Some((file, unmapped)),
                _claim: claim,
            })
        };
        let work = mminfos.iter().filter_map(queue).collect();
        queues.work.insert(handle, work);
        drop(queues);

        let mut active = ACTIVE.locked();
        if active.is_none() && sys::spawn("rings", poll_rings).is_err() {
            self.queues.locked().work.remove(&handle);
            return;
        }
        let (files, this) = (active.get_or_insert_default(), Arc::downgrade(self));
        if !files.iter().any(|file| file.ptr_eq(&this)) {
            files.push(this);
        }
    }

    fn forward_sends(&self, handle: u32) -> bool {
        let mut queues = self.queues.locked();
        let rings = queues.work.get_mut(&handle).into_iter().flatten();
        let send = rings
            .map(|it| &mut it.ring)
            .find(|it| it.direction != Direction::Receive);
        send.is_some_and(Ring::forward)
    }

    /// Forwards the send requests that found the real ring full when the guest rang the doorbell.
    fn forward_late_sends(&self) {
        let handles = Vec::from_iter(self.queues.locked().work.keys().copied());
        for handle in handles.into_iter().filter(|it| self.forward_sends(*it)) {
            self.ring_doorbell(handle);
        }
    }

    fn ring_doorbell(&self, handle: u32) {
        let mut response = 0u32;
        let address = (&raw mut response).expose_provenance() as u64;
        // The command header, with both lengths in words, and a `struct ib_uverbs_post_send` that
        // holds no request but gives the size of one.
        let header = u64::from(POST_SEND) | 8 << 32 | 1 << 48;
        let command = [header, address, handle.into(), 56 << 32];
        if let Some(fd) = &self.queues.locked().fd {
            // Ignore an error: the guest's own doorbell has then failed too.
            let _ = nix::unistd::write(fd, command.as_bytes());
        }
    }
}
