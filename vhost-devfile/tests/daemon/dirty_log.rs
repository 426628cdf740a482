// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The dirty log, from which QEMU learns which pages the daemon writes during a migration.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, mpsc};

use devfile_protocol::*;
use devfile_testkit::{
    Device, DirtyLog, Guest, LOG_PAGE_SIZE as PAGE, Role, Segment, TIMEOUT, Ticket, connect,
    whole_transfer,
};
use devfile_virtio::{Delegate, Ring, vhost as back_end};
use vhost::vhost_user::Listener;
use virtio_queue::Queue;
use zerocopy::IntoBytes;

use crate::relay::{FILE, Relayed};
use crate::support::{Pty, open};

/// More pages than one byte of the log has bits.
const ROOM: u32 = 19 * 4096;
/// The data begins this many bytes before the end of a page.
const LEAD: u64 = 2;

/// A read whose request, reply and data each have pages of their own.
struct Read {
    ticket: Ticket,
    reply: u64,
    data: u64,
}

impl Read {
    /// `shift` is added to the addresses of the writable part.
    fn start(guest: &mut Guest, file: u32, shift: u64) -> Self {
        let (header, transfer) = (guest.request(OP_READ, file), whole_transfer(ROOM));
        let bytes = [header.as_bytes(), transfer.as_bytes()].concat();
        let memory = &guest.device.memory;
        let request = memory.allocate(PAGE);
        let reply = memory.allocate(PAGE) + shift;
        let data = memory.allocate(PAGE + u64::from(ROOM)) + shift;
        memory.write(request, &bytes[..]);
        let chain = [
            Segment::readable(request, bytes.len().try_into().unwrap()),
            Segment::writable(reply, size_of::<Reply>().try_into().unwrap()),
            Segment::writable(data + PAGE - LEAD, ROOM),
        ];
        let ticket = guest.request_queue().send_chain(&chain).unwrap();
        Self {
            ticket,
            reply,
            data,
        }
    }

    /// Checks that the read's `len` bytes have dirtied `pages` pages of data, its reply, its used
    /// ring, and nothing else.
    #[track_caller]
    fn assert_logged(self, guest: &mut Guest, log: &DirtyLog, len: usize, pages: u64) {
        let used = guest.request_queue().wait(self.ticket).unwrap();
        assert_eq!(used as usize, size_of::<Reply>() + len);
        // A page is logged after it is written. As in QEMU, only a stop makes the log complete.
        guest.device.stop().unwrap();
        let mut logged = log.take();
        guest.device.start().unwrap();

        // The other rings' flags change whenever the daemon starts or stops spinning.
        for queue in &guest.device.queues[..QUEUE_REQUEST] {
            logged.remove(&queue.layout.used);
        }
        let data = (0..pages).map(|page| self.data + page * PAGE);
        let expected = data.chain([self.reply, guest.request_queue().layout.used]);
        assert_eq!(logged, BTreeSet::from_iter(expected));
    }
}

#[test]
fn an_engine_logs_exactly_the_pages_that_it_writes() {
    let (_served, mut guest, file) = open("/dev/urandom");
    let log = guest.device.start_log().unwrap();
    Read::start(&mut guest, file, 0).assert_logged(&mut guest, &log, ROOM as usize, 20);
}

#[test]
fn a_call_from_before_the_log_is_logged_as_far_as_it_writes() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let read = Read::start(&mut guest, file, 0);
    // The write queues behind the read, so the read has been taken by now.
    assert_eq!(guest.write(file, b"x").unwrap(), 1);
    let log = guest.device.start_log().unwrap();
    pty.send(b"ab");
    read.assert_logged(&mut guest, &log, 2, 1);
}

#[test]
fn a_relay_logs_exactly_the_pages_that_it_writes() {
    let Relayed { guest, vm, .. } = &mut Relayed::new();
    let log = guest.device.start_log().unwrap();
    let read = Read::start(guest, FILE, 0);
    let chain = vm.take(QUEUE_REQUEST);
    vm.answer(&chain, 3, b"abc");
    read.assert_logged(guest, &log, 3, 2);
}

#[test]
fn the_log_outlasts_a_change_of_the_memory_map() {
    let (_served, mut guest, file) = open("/dev/urandom");
    let log = guest.device.start_log().unwrap();
    guest.device.stop().unwrap();
    guest.device.mirror_memory().unwrap();
    guest.device.start().unwrap();
    let mirror = guest.device.memory.size();
    Read::start(&mut guest, file, mirror).assert_logged(&mut guest, &log, ROOM as usize, 20);
}

#[test]
fn nothing_is_logged_after_a_migration() {
    let (_served, mut guest, file) = open("/dev/urandom");
    let log = guest.device.start_log().unwrap();
    guest.device.stop_log().unwrap();
    log.take();
    assert_eq!(guest.read(file, ROOM).unwrap().result, i64::from(ROOM));
    guest.device.stop().unwrap();
    assert_eq!(log.take(), BTreeSet::new());
}

/// Stands for KVM after its link has been revoked. It reports each start of its ring.
#[derive(Clone)]
struct FailedDelegate(mpsc::Sender<()>);

impl Delegate for FailedDelegate {
    fn start(&self, _: &Queue, _: BorrowedFd, _: BorrowedFd) {
        self.0.send(()).unwrap();
    }

    fn stop(&self) -> Option<u16> {
        None
    }
}

impl back_end::Device for FailedDelegate {
    type Session = ();

    const TYPE: back_end::DeviceType = back_end::DeviceType::GUEST;

    fn set_connected(_: bool) {}

    fn begin(&self, rings: &[Arc<Ring>]) -> io::Result<()> {
        rings[QUEUE_REQUEST].delegate(self.clone());
        Ok(())
    }
}

#[test]
fn a_delegate_s_ring_stops_with_no_page_logged_and_in_a_state_that_loads() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let mut listener = Listener::new(&socket, false).unwrap();
    let (started, starts) = mpsc::channel();
    std::thread::spawn(move || back_end::serve_one(&mut listener, |_| FailedDelegate(started)));
    let mut device = Device::new(connect(&socket).unwrap(), Role::Guest).unwrap();
    starts.recv_timeout(TIMEOUT).unwrap();

    let log = device.start_log().unwrap();
    let used_index = device.queues[QUEUE_REQUEST].layout.used_index();
    device.memory.store(used_index, 5);
    device.stop().unwrap();
    assert_eq!(log.take(), BTreeSet::new());
    assert_eq!(device.queues[QUEUE_REQUEST].base, 5);
}
