// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest that breaks the rules of its rings and handles, on the host and through the relay.

use devfile_protocol::*;
use devfile_testkit::ring::{Descriptor, INDIRECT, NEXT, WRITE};
use devfile_testkit::{Answer, Guest, READ_WRITE, Segment, Ticket, whole_transfer};
use zerocopy::IntoBytes;

use crate::ram_checks::{SECRET, Snapshot, secret_page};
use crate::relay::{FILE, GRANTED, Relayed, driver_vm_can_find};
use crate::support::{Pty, assert_errno, error, open};

/// Sends malformed chains that would each release `file` if they were run, and checks that each
/// comes back unused.
fn send_broken_chains(guest: &mut Guest, file: u32) {
    let memory = guest.device.memory.clone();
    let (page, end) = (secret_page(&memory), memory.size());
    memory.write(page, &guest.request(OP_RELEASE, file));
    let request = Descriptor::new(page, 24, NEXT, 1);
    let reply = |flags, next| Descriptor::new(page + 64, 8, WRITE | flags, next);
    let table = |chain: &[Descriptor]| {
        let table = memory.allocate(size_of_val(chain) as u64);
        memory.write(table, chain);
        Descriptor::new(table, size_of_val(chain).try_into().unwrap(), INDIRECT, 0)
    };
    let whole = table(&[request, reply(0, 0)]);
    let links = (1..=u16::MAX).map(|next| Descriptor::new(page, 24, NEXT, next));
    let longest = Vec::from_iter(links.take(8000).chain([reply(0, 0)]));
    let table_at = |address| Descriptor { address, ..whole };
    let cases = [
        ("a loop", table(&[request, reply(NEXT, 1)])),
        ("a link past the table", table(&[request, reply(NEXT, 2)])),
        (
            "a link past the ring",
            Descriptor::new(page, 24, NEXT, u16::MAX),
        ),
        ("a table in a table", table(&[whole])),
        ("a table of no whole size", Descriptor { len: 33, ..whole }),
        ("an empty table", Descriptor { len: 0, ..whole }),
        ("a table outside RAM", table_at(end)),
        ("a table that wraps", table_at(u64::MAX - 15)),
        ("too many descriptors", table(&longest)),
        (
            "readable after writable",
            table(&[
                request,
                reply(NEXT, 2),
                Descriptor::new(page + 128, 8, 0, 0),
            ]),
        ),
        (
            "readable past RAM",
            table(&[Descriptor::new(page, u32::MAX, NEXT, 1), reply(0, 0)]),
        ),
        (
            "writable past RAM",
            table(&[
                request,
                reply(NEXT, 2),
                Descriptor::new(end - 4, 8, WRITE, 0),
            ]),
        ),
    ];
    let before = Snapshot::of(guest);
    let queue = guest.request_queue();
    for (what, head) in cases {
        let ticket = queue.send_descriptor(head, 8).unwrap();
        assert_eq!(queue.wait(ticket).unwrap(), 0, "{what}");
    }
    before.assert_changed_only(&[]);
}

#[test]
fn broken_chain_is_not_run_and_changes_nothing() {
    let (served, mut guest, file) = open("/dev/zero");
    let processes = served.daemon.processes();
    send_broken_chains(&mut guest, file);
    assert_eq!(guest.release(file).unwrap(), 0);
    assert_eq!(served.daemon.processes(), processes);
}

#[test]
fn broken_chain_is_not_relayed_and_changes_nothing() {
    let mut relayed = Relayed::new();
    send_broken_chains(&mut relayed.guest, FILE);
    assert!(!driver_vm_can_find(&relayed.vm, SECRET));
    relayed.assert_serves();
}

/// Ways to break the available ring: the head to put in it, and how far to advance its index.
const BROKEN_RINGS: [(u16, u16); 2] = [(u16::MAX, 1), (0, 0x8000)];

fn break_ring(guest: &Guest, (head, advance): (u16, u16)) {
    let (memory, queue) = (&guest.device.memory, &guest.device.queues[QUEUE_REQUEST]);
    let index = memory.load(queue.layout.available_index());
    memory.write(queue.layout.available_entry(index), &head);
    memory.store(queue.layout.available_index(), index + advance);
    queue.kick().unwrap();
}

#[test]
fn broken_ring_is_left_alone_until_a_reset() {
    for fault in BROKEN_RINGS {
        let (served, mut guest, _) = open("/dev/zero");
        let (processes, before) = (served.daemon.processes(), Snapshot::of(&guest));
        break_ring(&guest, fault);
        served.expect_log("has broken a ring");
        before.assert_changed_only(&[]);
        guest.reset().unwrap();
        guest.open(0, READ_WRITE).unwrap();
        assert_eq!(served.daemon.processes(), processes);
    }
}

#[test]
fn broken_ring_is_left_alone_by_the_relay_until_a_reset() {
    for fault in BROKEN_RINGS {
        let mut relayed = Relayed::new();
        relayed.assert_changes_only(0..0, |relayed| {
            break_ring(&relayed.guest, fault);
            relayed.served.expect_log("has broken a ring");
        });
        relayed.assert_recovers();
    }
}

#[test]
fn chains_that_would_overfill_the_arena_get_an_errno() {
    let mut relayed = Relayed::new();
    let memory = relayed.guest.device.memory.clone();
    let most = relayed.guest.limits.max_transfer;
    let address = memory.allocate(2 * u64::from(most));
    let chain = |readable, writable| {
        [
            Segment::readable(address, readable),
            Segment::writable(address, writable),
        ]
    };
    let queue = relayed.guest.request_queue();
    let too_long = queue.send_chain(&chain(2 * most, 8)).unwrap();
    let result = |guest: &mut Guest, ticket: Ticket| {
        assert_eq!(guest.request_queue().wait(ticket).unwrap(), 8);
        memory.read::<Reply>(ticket.reply).result
    };
    assert_eq!(result(&mut relayed.guest, too_long), error(libc::EPROTO));

    let chain = chain(24, most);
    let queue = relayed.guest.request_queue();
    let tickets =
        (0..relayed.vm.arena_size / u64::from(most)).map(|_| queue.send_chain(&chain).unwrap());
    let last = Vec::from_iter(tickets).pop().unwrap();
    assert_eq!(result(&mut relayed.guest, last), error(libc::ENOMEM));
    relayed.assert_recovers();
}

/// Sends a request whose buffers lie among secrets, through an indirect table whose address is
/// returned. The writable part is 11 bytes at the ticket's `reply`, and the rest 700 bytes after
/// it.
fn send_scattered(guest: &mut Guest, request: &[u8], room: u32) -> (Ticket, u64) {
    let memory = guest.device.memory.clone();
    let (page, table) = (secret_page(&memory), memory.allocate(PAGE_SIZE));
    let (first, second) = request.split_at(request.len() - 3);
    memory.write(page + 101, first);
    memory.write(page + 501, second);
    let chain = [
        Descriptor::new(page + 101, first.len().try_into().unwrap(), NEXT, 1),
        Descriptor::new(page + 501, 3, NEXT, 2),
        Descriptor::new(page + 1001, 11, WRITE | NEXT, 3),
        Descriptor::new(page + 1701, room - 3, WRITE, 0),
    ];
    memory.write(table, &chain);
    let queue = guest.request_queue();
    let mut ticket = queue
        .send_descriptor(Descriptor::new(table, 64, INDIRECT, 0), 8 + u64::from(room))
        .unwrap();
    ticket.reply = page + 1001;
    (ticket, table)
}

/// Points every descriptor of a chain that is in flight at other secrets.
fn redirect(guest: &Guest, table: u64) {
    let memory = &guest.device.memory;
    let elsewhere = secret_page(memory);
    (0..4).for_each(|index| memory.write(table + 16 * index, &elsewhere));
}

fn transfer(guest: &mut Guest, op: u16, file: u32, len: u32) -> Vec<u8> {
    let transfer = whole_transfer(len);
    [guest.request(op, file).as_bytes(), transfer.as_bytes()].concat()
}

/// Checks that a read sent by [`send_scattered`] returns "abcde", and changes nothing else.
fn assert_gets_five_bytes(guest: &mut Guest, ticket: Ticket, before: &Snapshot) {
    assert_eq!(guest.request_queue().wait(ticket).unwrap(), 13);
    let (first, rest) = (ticket.reply, ticket.reply + 700);
    before.assert_changed_only(&[first..first + 11, rest..rest + 2]);
    let memory = &guest.device.memory;
    assert_eq!(
        [memory.bytes(first + 8, 3), memory.bytes(rest, 2)].concat(),
        b"abcde"
    );
}

#[test]
fn chain_that_is_changed_in_flight_keeps_its_first_grants() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let read = transfer(&mut guest, OP_READ, file, 200);
    let (ticket, table) = send_scattered(&mut guest, &read, 200);
    // Chains are taken in order, so once this poll returns, the daemon has taken the read.
    guest.poll(file, 0, None).unwrap();
    redirect(&guest, table);
    let before = Snapshot::of(&guest);
    pty.send(b"abcde");
    assert_gets_five_bytes(&mut guest, ticket, &before);
}

#[test]
fn chain_that_is_changed_in_the_relay_keeps_its_first_grants() {
    let Relayed { guest, vm, .. } = &mut Relayed::new();
    let (ticket, table) = send_scattered(guest, GRANTED, 200);
    let chain = vm.take(QUEUE_REQUEST);
    assert_eq!(chain.readable, GRANTED);
    redirect(guest, table);
    let before = Snapshot::of(guest);
    vm.answer(&chain, 5, b"abcde");
    assert_gets_five_bytes(guest, ticket, &before);
    assert!(!driver_vm_can_find(vm, SECRET));
}

#[test]
fn write_that_claims_more_than_its_grant_sends_nothing() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let data = [b'x'; 200];
    for (claimed, result) in [(201, error(libc::EPROTO)), (200, 200)] {
        let write = [&transfer(&mut guest, OP_WRITE, file, claimed)[..], &data].concat();
        let (ticket, _) = send_scattered(&mut guest, &write, 3);
        guest.request_queue().wait(ticket).unwrap();
        assert_eq!(
            guest.device.memory.read::<Reply>(ticket.reply).result,
            result
        );
    }
    guest.write(file, b"end").unwrap();
    assert_eq!(pty.receive(203), [&data[..], b"end"].concat());
}

#[track_caller]
fn assert_is_dead(guest: &mut Guest, handle: u32) {
    for op in (OP_RELEASE..=OP_FETCH).filter(|&op| op != OP_CANCEL) {
        let answer = guest.call(op, handle, &[&[0; 64]], 64).unwrap();
        assert_eq!(answer, Answer::error(libc::EBADF), "operation {op}");
    }
    let mapping = crate::mappings::writable(0, 1);
    assert_errno(guest.mmap(handle, mapping), libc::EBADF);
}

#[test]
fn handle_is_dead_after_release_after_a_reset_and_to_the_next_guest() {
    let (served, mut guest, released) = open("/dev/zero");
    guest.release(released).unwrap();
    assert_is_dead(&mut guest, released);

    let before_reset = guest.open(0, READ_WRITE).unwrap();
    guest.reset().unwrap();
    assert_is_dead(&mut guest, before_reset);

    let foreign = guest.open(0, READ_WRITE).unwrap();
    drop(guest);
    assert_is_dead(&mut served.guest(), foreign);
}

#[test]
fn reserved_handles_cannot_be_opened_or_used() {
    let (_served, mut guest, _) = open("/dev/zero");
    for handle in [HANDLE_CLOSED, HANDLE_FOREIGN] {
        let answer = guest.open_as(handle, 0, READ_WRITE).unwrap();
        assert_eq!(answer, Answer::error(libc::EPROTO));
        assert_is_dead(&mut guest, handle);
    }
}

#[test]
fn region_belongs_to_the_file_that_kept_it() {
    let (_served, mut guest, owner) = open("/dev/zero");
    let other = guest.open(0, READ_WRITE).unwrap();
    let keep = Keep {
        region: 1,
        len: 8,
        ..Keep::default()
    };
    let kept = guest.call(OP_KEEP, owner, &[keep.as_bytes()], 0);
    assert_eq!(kept.unwrap().result, 0);
    let part = Region {
        region: 1,
        len: 8,
        ..Region::default()
    };
    let body = [part.as_bytes(), &[1; 8]];
    for op in [OP_STORE, OP_FETCH, OP_UNKEEP] {
        let mut result = |file| guest.call(op, file, &body, 8).unwrap().result;
        assert_eq!([result(other), result(owner)], [error(libc::ENOENT), 0]);
    }
}
