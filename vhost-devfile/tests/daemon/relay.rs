// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The relay's trust rules, against a mock driver VM.

use std::ops::Range;

use devfile_protocol::link::{Description, QUEUE_DOORBELL, QUEUE_SESSION};
use devfile_protocol::*;
use devfile_testkit::driver_vm::{Chain, DriverVm, HOLD, zero_named};
use devfile_testkit::{Answer, Call, Guest, Segment, Ticket, wait_for};
use nix::unistd::Pid;
use zerocopy::IntoBytes;

use crate::mappings::{mapped_pages, writable};
use crate::ram_checks::{SECRET, Snapshot, pages, secret_page};
use crate::support::{
    MODES, QUIET_PERIOD, Served, assert_answer, assert_pending, error, eventually,
};

/// The relay does not check handles, so any will do.
pub const FILE: u32 = 1;

pub const GRANTED: &[u8; 24] = b"granted to the driver VM";
pub const REPLY_ROOM: u32 = 16;

pub struct Relayed {
    pub guest: Guest,
    pub vm: DriverVm,
    /// A `WATCH` in flight, which fails when the guest's epoch ends.
    watch: Call,
    pub served: Served,
    processes: Vec<Pid>,
}

/// Waits for the relay to publish its nodes, and returns a `WATCH` for the next change.
fn watch_nodes(guest: &mut Guest) -> Call {
    let published = || Some(guest.nodes().unwrap()).filter(|list| !list.1.is_empty());
    let (generation, _) = wait_for("nodes", published).unwrap();
    guest.start_watch(generation).unwrap()
}

impl Relayed {
    fn start(options: &[&str], nodes: &[Description], bound: usize) -> Self {
        let (served, socket) = Served::relay_for_mock(options);
        let mut guest = served.guest();
        let mut vm = DriverVm::connect(&socket);
        vm.offer(nodes, bound);
        Self {
            watch: watch_nodes(&mut guest),
            processes: served.daemon.processes(),
            guest,
            vm,
            served,
        }
    }

    pub fn with(options: &[&str]) -> Self {
        Self::start(options, &[zero_named(b"zero")], 1)
    }

    pub fn new() -> Self {
        Self::with(&[])
    }

    /// Sends a chain whose grants lie at unaligned addresses in a page that is otherwise secret.
    pub fn send_amid_secrets(&mut self) -> (Ticket, Chain) {
        let memory = &self.guest.device.memory;
        let page = secret_page(memory);
        memory.write(page + 101, &GRANTED[..10]);
        memory.write(page + 203, &GRANTED[10..]);
        let chain = [
            Segment::readable(page + 101, 10),
            Segment::readable(page + 203, 14),
            Segment::writable(page + 305, REPLY_ROOM),
        ];
        let ticket = self.guest.request_queue().send_chain(&chain).unwrap();
        (ticket, self.vm.take(QUEUE_REQUEST))
    }

    /// Checks that `act` changes no guest memory but `grant`, the used rings and `WATCH`'s reply.
    #[track_caller]
    pub fn assert_changes_only(&mut self, grant: Range<u64>, act: impl FnOnce(&mut Self)) {
        let before = Snapshot::of(&self.guest);
        act(self);
        let watch = self.watch.ticket.reply;
        before.assert_changed_only(&[grant, watch..watch + size_of::<Reply>() as u64]);
    }

    #[track_caller]
    pub fn expect_end_of_epoch(&mut self) {
        assert_answer(&mut self.guest, self.watch, Answer::error(libc::ECONNRESET));
    }

    /// Starts new sessions for both VMs, and checks that the original worker serves them.
    pub fn assert_recovers(&mut self) {
        self.guest.reset().unwrap();
        self.vm.start_session();
        self.vm.offer(&[zero_named(b"zero")], 1);
        self.watch = watch_nodes(&mut self.guest);
        self.assert_serves();
    }

    pub fn assert_serves(&mut self) {
        let read = self.guest.start_read(FILE, 1).unwrap();
        let chain = self.vm.take(QUEUE_REQUEST);
        assert_eq!(chain.request().0.id, read.id);
        self.vm.answer(&chain, 1, b"x");
        assert_answer(&mut self.guest, read, Answer::bytes(b"x"));
        assert_eq!(self.served.daemon.processes(), self.processes);
    }

    /// Maps one page of the driver VM's RAM into the guest's window.
    fn map_a_page(&mut self) {
        let call = self.guest.start_mmap(FILE, writable(0, 1)).unwrap();
        self.vm
            .hold(&[(self.vm.device.memory.allocate(PAGE_SIZE), PAGE_SIZE)]);
        assert_eq!(self.guest.finish(call).unwrap().result, 0);
        assert_eq!(mapped_pages(&self.guest), [1, 0]);
    }
}

/// Searches all memory that the driver VM can reach: its RAM, and its window, which must hold only
/// the arena.
pub fn driver_vm_can_find(vm: &DriverVm, text: &[u8]) -> bool {
    assert_eq!(
        vm.device.window(WINDOW_RW).mapped_pages() as u64 * PAGE_SIZE,
        vm.arena_size
    );
    let ram = &vm.device.memory;
    let all = pages(vm.arena(), vm.arena_size).chain(pages(ram, ram.size()));
    let used: Vec<u8> = all
        .filter(|page| page.1 != [0; 4096])
        .flat_map(|page| page.1)
        .collect();
    used.windows(text.len()).any(|window| window == text)
}

#[test]
fn calls_and_events_pass_in_every_mode() {
    for mode in MODES {
        let mut relayed = Relayed::with(&["--notify", mode]);
        let Relayed {
            guest, vm, served, ..
        } = &mut relayed;
        let calls = [(); 2].map(|()| guest.start_read(FILE, 8).unwrap());
        let chains = [(); 2].map(|()| vm.take(QUEUE_REQUEST));
        assert_eq!(
            chains.each_ref().map(|chain| chain.request().0.id),
            calls.map(|call| call.id)
        );
        vm.answer(&chains[1], 3, b"two");
        let answer = guest.finish(calls[1]).unwrap();
        assert_eq!(answer, Answer::bytes(b"two"), "{mode}");
        vm.answer(&chains[0], 3, b"one");
        let answer = guest.finish(calls[0]).unwrap();
        assert_eq!(answer, Answer::bytes(b"one"), "{mode}");

        let event = Event {
            kind: EVENT_READY,
            handle: FILE,
            value: 1,
        };
        let buffer = vm.take(QUEUE_EVENT);
        vm.complete(&buffer, event.as_bytes());
        assert_eq!(
            guest.next_event(devfile_testkit::TIMEOUT).unwrap(),
            Some(event),
            "{mode}"
        );
        served.expect_idle();
    }
}

#[test]
fn request_rings_the_doorbell() {
    let mut relayed = Relayed::new();
    let doorbell = &mut relayed.vm.device.queues[QUEUE_DOORBELL + QUEUE_REQUEST];
    let buffer = doorbell.send(&[], 1).unwrap();
    assert_eq!(doorbell.wait_at_most(buffer, QUIET_PERIOD).unwrap(), None);
    relayed.guest.start_read(FILE, 1).unwrap();
    assert_eq!(doorbell.wait(buffer).unwrap(), 0);
}

#[test]
fn driver_vm_sees_granted_bytes_and_no_others() {
    let mut relayed = Relayed::new();
    assert!(!driver_vm_can_find(&relayed.vm, GRANTED));
    let (_, chain) = relayed.send_amid_secrets();
    assert_eq!(
        (&chain.readable[..], chain.writable.len),
        (&GRANTED[..], REPLY_ROOM)
    );
    assert!(driver_vm_can_find(&relayed.vm, GRANTED));
    // The writable grant held secrets too, and a writable grant must not be readable.
    assert!(!driver_vm_can_find(&relayed.vm, SECRET));
}

#[test]
fn only_the_used_prefix_reaches_the_guest() {
    let mut relayed = Relayed::new();
    let (ticket, chain) = relayed.send_amid_secrets();
    let prefix = ticket.reply..ticket.reply + 11;
    relayed.assert_changes_only(prefix, |Relayed { guest, vm, .. }| {
        vm.arena().write(chain.writable.address, &[0xeeu8; 64]);
        vm.push_used(QUEUE_REQUEST, chain.head, 11);
        assert_eq!(guest.request_queue().wait(ticket).unwrap(), 11);
    });
    assert_eq!(
        relayed.guest.device.memory.bytes(ticket.reply, 11),
        [0xee; 11]
    );
}

#[test]
fn oversized_used_length_ends_the_epoch_and_writes_nothing() {
    for len in [REPLY_ROOM + 1, u32::MAX] {
        let mut relayed = Relayed::new();
        let (_, chain) = relayed.send_amid_secrets();
        relayed.assert_changes_only(0..0, |relayed| {
            let arena = relayed.vm.arena();
            arena.write(chain.writable.address, &[0xeeu8; 64]);
            relayed.vm.push_used(QUEUE_REQUEST, chain.head, len);
            relayed.expect_end_of_epoch();
        });
        relayed.served.expect_log("longer than its grant");
        relayed.assert_recovers();
    }
}

#[test]
fn unknown_used_id_ends_the_epoch_and_writes_nothing() {
    for distance in [1, 2, 1 << 16, 1 << 17] {
        let mut relayed = Relayed::new();
        let (_, chain) = relayed.send_amid_secrets();
        let unknown = chain.head + distance;
        relayed.assert_changes_only(0..0, |relayed| {
            relayed.vm.push_used(QUEUE_REQUEST, unknown, 8);
            relayed.expect_end_of_epoch();
        });
        relayed.served.expect_log("not in flight");
        relayed.assert_recovers();
    }
}

#[test]
fn second_answer_ends_the_epoch_and_finds_the_grant_over() {
    let mut relayed = Relayed::new();
    let (ticket, chain) = relayed.send_amid_secrets();
    relayed.vm.answer(&chain, 0, &[]);
    relayed.guest.request_queue().wait(ticket).unwrap();
    relayed.assert_changes_only(0..0, |relayed| {
        relayed.vm.answer(&chain, -1, b"too late");
        relayed.expect_end_of_epoch();
    });
    relayed.served.expect_log("not in flight");
    relayed.assert_recovers();
}

#[test]
fn badly_named_or_unknown_nodes_are_not_offered() {
    let bad: [&[u8]; 7] = [
        b"",
        b"../sda",
        b"a/b",
        b".hidden",
        b"two\nlines",
        b"\xff",
        &[b'x'; NAME_SIZE],
    ];
    let mut nodes = Vec::from(bad.map(zero_named));
    nodes.push(Description {
        minor: 200,
        path: field("/dev/odd\nforged").unwrap(),
        ..zero_named(b"odd")
    });
    nodes.push(zero_named(b"good"));
    let mut relayed = Relayed::start(&[], &nodes, 1);
    let offered = relayed.guest.nodes().unwrap().1;
    assert_eq!(
        Vec::from_iter(offered.iter().map(|node| (node.id, text(&node.name)))),
        [(1, Some("good"))]
    );
    // The log has one line for each refused node, and no line forged by a newline in a name.
    let about_nodes = |line: &&str| !line.ends_with("the guest's calls go through the relay");
    let daemon = &relayed.served.daemon;
    eventually("the log", || {
        daemon.log().lines().filter(about_nodes).count() >= 8
    });
    let log = daemon.log();
    assert_eq!(log.lines().filter(about_nodes).count(), 8, "{log}");
}

#[test]
fn scattered_pages_are_shared_until_munmap_and_dropped_after_it() {
    let Relayed { guest, vm, .. } = &mut Relayed::new();
    let ram = vm.device.memory.clone();
    let base = ram.allocate(8 * PAGE_SIZE);
    let page = |number| base + number * PAGE_SIZE;
    (0..8).for_each(|number| ram.write(page(number), &number));
    let call = guest.start_mmap(FILE, writable(1, 3)).unwrap();
    vm.hold(&[(page(5), PAGE_SIZE), (page(2), 2 * PAGE_SIZE)]);
    assert_eq!(guest.finish(call).unwrap().result, i64::from(CACHE_WB));

    let window = &guest.device.window(WINDOW_RW).memory;
    assert_eq!(
        [0, 1, 2, 3, 4].map(|at| window.read::<u64>(at * PAGE_SIZE)),
        [0, 5, 2, 3, 0]
    );
    window.write(PAGE_SIZE, &99u64);
    assert_eq!(ram.read::<u64>(page(5)), 99);

    let call = guest.start_munmap(WINDOW_RW, PAGE_SIZE).unwrap();
    let drop = vm.expect(link::OP_DROP);
    assert_eq!(mapped_pages(guest), [0, 0]);
    let unhold = link::Unhold {
        id: HOLD,
        reserved: 0,
    };
    assert_eq!(drop.request().1, unhold.as_bytes());
    vm.answer(&drop, 0, &[]);
    assert_eq!(guest.finish(call).unwrap().result, 0);
}

#[test]
fn runs_that_are_not_the_mappings_worth_of_ram_are_refused() {
    const PAGE: u64 = PAGE_SIZE;
    type Runs = fn(u64) -> Vec<(u64, u64)>;
    let cases: [(Runs, &str); 7] = [
        (|end| vec![(0, PAGE), (end, PAGE)], "outside its RAM"),
        (|end| vec![(end - PAGE, 2 * PAGE)], "outside its RAM"),
        (
            |_| vec![(0u64.wrapping_sub(PAGE), 2 * PAGE)],
            "outside its RAM",
        ),
        (|_| vec![(0, PAGE)], "do not add up"),
        (|_| vec![(0, 3 * PAGE)], "do not add up"),
        (
            |_| vec![(0, 0u64.wrapping_sub(PAGE)), (0, 3 * PAGE)],
            "do not add up",
        ),
        (|_| vec![(8, 2 * PAGE)], "part of a page"),
    ];
    for (runs, reason) in cases {
        let mut relayed = Relayed::new();
        let call = relayed.guest.start_mmap(FILE, writable(0, 2)).unwrap();
        relayed.vm.hold(&runs(relayed.vm.device.memory.size()));
        assert_eq!(
            relayed.guest.finish(call).unwrap().result,
            error(libc::EIO),
            "{reason}"
        );
        assert_eq!(mapped_pages(&relayed.guest), [0, 0], "{reason}");
        relayed.expect_end_of_epoch();
        relayed.served.expect_log(reason);
        relayed.assert_recovers();
    }
}

#[test]
fn stop_is_answered_once_the_pages_have_left_the_guest() {
    let mut relayed = Relayed::new();
    relayed.map_a_page();
    let stop = relayed.vm.send(link::OP_STOP);
    assert_eq!(relayed.vm.finish(stop), 0);
    assert_eq!(mapped_pages(&relayed.guest), [0, 0]);
    relayed.expect_end_of_epoch();
}

#[test]
fn link_reset_is_answered_once_the_pages_have_left_the_guest() {
    let mut relayed = Relayed::new();
    relayed.map_a_page();
    relayed.vm.device.reset().unwrap();
    assert_eq!(mapped_pages(&relayed.guest), [0, 0]);
    relayed.expect_end_of_epoch();
}

#[test]
fn driver_vm_that_exits_ends_the_epoch_and_takes_its_pages() {
    let mut relayed = Relayed::new();
    relayed.map_a_page();
    drop(relayed.vm);
    let answer = relayed.guest.finish(relayed.watch).unwrap();
    assert_eq!(answer, Answer::error(libc::ECONNRESET));
    eventually("an empty window", || mapped_pages(&relayed.guest) == [0, 0]);
}

#[test]
fn guest_reset_ends_the_session_and_the_next_arena_is_clean() {
    let mut relayed = Relayed::new();
    relayed.send_amid_secrets();
    let Relayed { guest, vm, .. } = &mut relayed;
    let wait = vm.send(link::OP_WAIT);
    let session = &mut vm.device.queues[QUEUE_SESSION];
    assert_eq!(session.wait_at_most(wait, QUIET_PERIOD).unwrap(), None);
    guest.reset().unwrap();
    assert_eq!(vm.finish(wait), 0);

    vm.start_session();
    assert!(!driver_vm_can_find(vm, GRANTED));
    vm.offer(&[zero_named(b"zero")], 1);
    watch_nodes(guest);
    let read = guest.start_read(FILE, 1).unwrap();
    let chain = vm.take(QUEUE_REQUEST);
    vm.answer(&chain, 1, b"x");
    assert_eq!(guest.finish(read).unwrap(), Answer::bytes(b"x"));
}

#[test]
fn answer_for_a_paused_guest_waits() {
    let Relayed { guest, vm, .. } = &mut Relayed::new();
    let read = guest.start_read(FILE, 1).unwrap();
    let chain = vm.take(QUEUE_REQUEST);
    guest.device.stop().unwrap();
    vm.answer(&chain, 1, b"x");
    assert_pending(guest, read);
    guest.device.start().unwrap();
    assert_eq!(guest.finish(read).unwrap(), Answer::bytes(b"x"));
}

#[test]
fn engine_that_stops_answering_pings_ends_the_epoch() {
    let mut relayed = Relayed::with(&["--heartbeat-timeout", "2"]);
    relayed.guest.start_read(FILE, 1).unwrap();
    // A call may block for longer than the timeout, as long as the engine answers pings.
    for _ in 0..6 {
        relayed.vm.ack(link::OP_PING);
    }
    assert_pending(&mut relayed.guest, relayed.watch);
    relayed.expect_end_of_epoch();
    relayed.served.expect_log("stopped answering");
}
