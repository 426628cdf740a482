// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `--reattach`: files outlast a replug, and calls outlast a driver VM.

use std::path::{Path, PathBuf};

use devfile_protocol::link::{self, Description, FEATURE_REATTACH, FEATURE_SHARING, Report};
use devfile_protocol::*;
use devfile_testkit::driver_vm::DriverVm;
use devfile_testkit::ring::Used;
use devfile_testkit::{Answer, Guest, READ_WRITE, TIMEOUT, wait_for};
use zerocopy::IntoBytes;

use crate::handoff::PortUser;
use crate::hotplug::{ById, await_ids, ids};
use crate::relay::FILE;
use crate::support::{QUIET_PERIOD, Served, assert_answer, assert_pending, error};

fn serve(by_id: &ById, timeout: &str) -> (Served, PortUser) {
    let link = by_id.link.to_str().unwrap();
    let options = ["--reattach", "--reattach-timeout", timeout];
    let served = Served::start(["--device", link].into_iter().chain(options));
    let user = PortUser::new(served.guest());
    (served, user)
}

#[test]
fn a_file_outlasts_replugs_with_its_settings_and_its_waiting_calls() {
    let by_id = ById::new();
    let mut pty = by_id.plug();
    let (_served, mut user) = serve(&by_id, "600");
    user.set_rate(libc::B4800);
    for _ in 0..5 {
        let read = user.guest.start_read(user.file, 8).unwrap();
        assert_pending(&mut user.guest, read);
        by_id.unplug(pty);
        let write = user.guest.start_write(user.file, b"once").unwrap();
        assert_pending(&mut user.guest, write);

        pty = by_id.plug();
        assert_eq!(user.guest.finish(write).unwrap().result, 4);
        assert_eq!(user.write(b"."), 1);
        assert_eq!(pty.receive(5), b"once.");
        pty.send(b"reply");
        assert_answer(&mut user.guest, read, Answer::bytes(b"reply"));
        assert_eq!((user.rate(), ids(&mut user.guest)), (libc::B4800, vec![0]));
    }
}

#[test]
fn a_poll_sees_no_hang_up_and_is_woken_by_the_new_device() {
    let by_id = ById::new();
    let pty = by_id.plug();
    let (_served, PortUser { mut guest, file }) = serve(&by_id, "600");
    let readable = libc::POLLIN as u32;
    guest.poll(file, readable, Some(1)).unwrap();
    by_id.unplug(pty);
    assert_eq!(guest.poll(file, readable, Some(2)).unwrap(), 0);
    let pty = by_id.plug();
    assert_eq!(guest.write(file, b"x").unwrap(), 1);
    pty.send(b"y");
    while guest.poll(file, readable, Some(3)).unwrap() != i64::from(readable) {
        assert!(guest.next_event(TIMEOUT).unwrap().is_some());
    }
}

#[test]
fn a_file_fails_if_its_device_stays_away() {
    let by_id = ById::new();
    let pty = by_id.plug();
    let (_served, mut user) = serve(&by_id, "0.3");
    by_id.unplug(pty);
    assert_eq!(user.read(), Answer::error(libc::ENODEV));
    await_ids(&mut user.guest, &[]);
    let _pty = by_id.plug();
    await_ids(&mut user.guest, &[1]);
    assert_eq!(user.write(b"x"), error(libc::ENODEV));
}

const CHECKPOINT: &[u8] = b"whatever the engine needs";

/// A relay whose mock engine offers a node, and has reported a checkpoint.
struct Checkpointed {
    guest: Guest,
    vm: DriverVm,
    node: Description,
    socket: PathBuf,
    _served: Served,
}

fn port() -> Description {
    Description {
        major: 188,
        name: field("ttyUSB0").unwrap(),
        subsystem: field("tty").unwrap(),
        ..Description::default()
    }
}

fn disk() -> Description {
    Description {
        major: 8,
        name: field("sda").unwrap(),
        subsystem: field("block").unwrap(),
        ..Description::default()
    }
}

fn greet(vm: &mut DriverVm) {
    vm.greet(FEATURE_SHARING | FEATURE_REATTACH);
    vm.ack(link::OP_SEAT);
}

fn take_over(vm: &mut DriverVm, node: Description) {
    greet(vm);
    vm.ack(link::OP_BIND);
    assert_eq!(vm.ack(link::OP_RESTORE).request().1, CHECKPOINT);
    vm.describe(&[node]);
}

impl Checkpointed {
    fn start(timeout: &str, checkpoint: &[u8]) -> Self {
        Self::offering(port(), timeout, checkpoint)
    }

    fn offering(node: Description, timeout: &str, checkpoint: &[u8]) -> Self {
        Self::on(DriverVm::connect, node, timeout, checkpoint)
    }

    fn on(
        connect: fn(&Path) -> DriverVm,
        node: Description,
        timeout: &str,
        checkpoint: &[u8],
    ) -> Self {
        let (served, socket) =
            Served::relay_for_mock(&["--reattach", "--reattach-timeout", timeout]);
        let (mut guest, mut vm) = (served.guest(), connect(&socket));
        greet(&mut vm);
        vm.describe(&[node]);
        vm.ack(link::OP_BIND);
        let report = vm.expect(link::OP_REPORT);
        let reply = [Report::default().as_bytes(), checkpoint].concat();
        vm.answer(&report, 0, &reply);
        // The relay asks for the next report only once it has stored this one.
        vm.expect(link::OP_REPORT);
        wait_for("the node", || guest.nodes().unwrap().1.pop()).unwrap();
        Self {
            guest,
            vm,
            node,
            socket,
            _served: served,
        }
    }

    fn begin_next_call(&mut self) {
        let chain = self.vm.take(QUEUE_REQUEST);
        self.vm.arena().write(chain.writable.address, &0i64);
    }

    fn open(&mut self) {
        let (node, flags) = (0, READ_WRITE);
        let open = Open { node, flags };
        let call = self.guest.start(OP_OPEN, FILE, &[open.as_bytes()], 0);
        let chain = self.vm.take(QUEUE_REQUEST);
        self.vm.answer(&chain, 0, &[]);
        assert_eq!(self.guest.finish(call.unwrap()).unwrap().result, 0);
    }

    fn crash(&mut self) {
        let stop = self.vm.send(link::OP_STOP);
        self.vm.finish(stop);
    }

    fn restart(&mut self) {
        self.vm.start_session();
        take_over(&mut self.vm, self.node);
    }

    fn expect_withdrawal(&mut self) {
        let generation = self.guest.nodes().unwrap().0;
        let watch = self.guest.start_watch(generation).unwrap();
        assert_answer(&mut self.guest, watch, Answer::error(libc::ECONNRESET));
    }
}

#[test]
fn the_next_engine_gets_every_call_in_order_but_a_write_that_had_begun() {
    let mut relayed = Checkpointed::start("600", CHECKPOINT);
    let read = relayed.guest.start_read(FILE, 1).unwrap();
    relayed.begin_next_call();
    let begun = relayed.guest.start_write(FILE, b"perhaps").unwrap();
    relayed.begin_next_call();
    let unbegun = relayed.guest.start_write(FILE, b"not yet").unwrap();
    relayed.vm.take(QUEUE_REQUEST);
    relayed.crash();

    let [cancelled, later] = [(); 2].map(|()| relayed.guest.start_write(FILE, b"later").unwrap());
    assert_pending(&mut relayed.guest, later);
    assert_eq!(relayed.guest.cancel(cancelled).unwrap(), 0);
    assert_answer(&mut relayed.guest, cancelled, Answer::error(ERESTART));

    relayed.restart();
    for call in [read, unbegun, later] {
        let chain = relayed.vm.take(QUEUE_REQUEST);
        assert_eq!(chain.request().0.id, call.id);
        relayed.vm.answer(&chain, 0, &[]);
        assert_eq!(relayed.guest.finish(call).unwrap().result, 0);
    }
    assert_answer(&mut relayed.guest, begun, Answer::error(libc::EIO));
    assert!(relayed.vm.try_take(QUEUE_REQUEST).is_none());
    assert_eq!(ids(&mut relayed.guest), [0]);
}

#[test]
fn a_write_that_begins_after_the_link_has_dropped_is_not_sent_again() {
    let Checkpointed {
        mut guest,
        mut vm,
        node,
        socket,
        _served,
    } = Checkpointed::on(DriverVm::with_arena_in_ram, port(), "600", CHECKPOINT);
    let [begun, unbegun] = [(); 2].map(|()| guest.start_write(FILE, b"once").unwrap());
    let [first, _] = [(); 2].map(|()| vm.take(QUEUE_REQUEST));
    // The relay has made its copy of the arena by the time that the rings have stopped.
    vm.device.stop().unwrap();
    let arena = vm.disconnect().unwrap();
    arena.write(first.writable.address, &0i64);

    let mut vm = DriverVm::with_arena_in_ram(&socket);
    take_over(&mut vm, node);
    let chain = vm.take(QUEUE_REQUEST);
    assert_eq!(chain.request().0.id, unbegun.id);
    assert_answer(&mut guest, begun, Answer::error(libc::EIO));
}

#[test]
fn an_answer_arrives_though_the_engine_crashes_before_it_has_rung() {
    // Without a checkpoint the nodes are withdrawn, but the answer must still arrive.
    for checkpoint in [CHECKPOINT, &[]] {
        let mut relayed = Checkpointed::start("600", checkpoint);
        let write = relayed.guest.start_write(FILE, b"done").unwrap();
        let chain = relayed.vm.take(QUEUE_REQUEST);
        // This wait also lets the relay go to sleep.
        assert_pending(&mut relayed.guest, write);
        let reply = Reply { result: 4 };
        relayed.vm.arena().write(chain.writable.address, &reply);
        let used = Used {
            id: chain.head,
            len: size_of::<Reply>().try_into().unwrap(),
        };
        relayed.vm.push_used_silently(QUEUE_REQUEST, used);
        relayed.crash();
        assert_eq!(relayed.guest.finish(write).unwrap().result, 4);
    }
}

#[test]
fn a_write_whose_chain_never_came_back_is_repeated_only_on_a_disk() {
    for (node, expected) in [(disk(), 4), (port(), error(libc::EIO))] {
        let mut relayed = Checkpointed::offering(node, "600", CHECKPOINT);
        relayed.open();
        let write = relayed.guest.start_write(FILE, b"data").unwrap();
        let chain = relayed.vm.take(QUEUE_REQUEST);
        let reply = Reply { result: 4 };
        relayed.vm.arena().write(chain.writable.address, &reply);
        relayed.crash();

        relayed.restart();
        let answer = wait_for("the write's answer", || {
            if let Some(chain) = relayed.vm.try_take(QUEUE_REQUEST) {
                relayed.vm.answer(&chain, reply.result, &[]);
            }
            relayed.guest.finish_within(write, QUIET_PERIOD).unwrap()
        });
        assert_eq!(answer.unwrap().result, expected);
    }
}

#[test]
fn the_epoch_ends_if_the_state_cannot_be_restored_or_no_engine_comes() {
    for (timeout, checkpoint) in [("600", &[][..]), ("0.2", CHECKPOINT)] {
        let mut relayed = Checkpointed::start(timeout, checkpoint);
        relayed.crash();
        relayed.expect_withdrawal();
    }
}

#[test]
fn a_malformed_report_ends_the_engines_session() {
    let mut relayed = Checkpointed::start("600", CHECKPOINT);
    relayed.crash();
    relayed.restart();
    let report = relayed.vm.expect(link::OP_REPORT);
    let wait = relayed.vm.send(link::OP_WAIT);
    let overlong = Report {
        nr_held: u32::MAX,
        ..Report::default()
    };
    relayed.vm.answer(&report, 0, overlong.as_bytes());
    assert_eq!(relayed.vm.finish(wait), 0);
    relayed.restart();
}
