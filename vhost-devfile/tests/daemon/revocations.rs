// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A driver in a mock driver VM takes back the pages of a mapping.

use devfile_protocol::link::{Held, QUEUE_SESSION, Rehold, Run};
use devfile_protocol::*;
use devfile_testkit::driver_vm::HOLD;
use devfile_testkit::{Answer, Call, Ticket};
use zerocopy::{FromBytes, IntoBytes};

use crate::mappings::{mapped_pages, writable};
use crate::relay::{FILE, Relayed};
use crate::support::QUIET_PERIOD;

const FIRST_PAGE: Munmap = Munmap {
    window_offset: 0,
    window: WINDOW_RW,
    reserved: 0,
};

impl Relayed {
    fn start_revocable(&mut self, flags: u32) -> Call {
        let mut mmap = writable(0, 1);
        mmap.flags |= flags;
        self.guest.start_mmap(FILE, mmap).unwrap()
    }

    /// Answers a `HOLD` or a `REHOLD` with a page that contains `value`, and returns the request's
    /// token. `meanwhile` runs before the answer.
    fn answer_hold(&mut self, op: u16, value: u64, meanwhile: impl FnOnce(&mut Self, u32)) -> u32 {
        let chain = self.vm.expect(op);
        let (_, token) = u32::read_from_suffix(chain.request().1).unwrap();
        if op == link::OP_REHOLD {
            assert_eq!(chain.request().1, Rehold { id: HOLD, token }.as_bytes());
        }
        meanwhile(self, token);
        let (len, ram) = (PAGE_SIZE, &self.vm.device.memory);
        let address = ram.allocate(len);
        ram.write(address, &value);
        let held = Held {
            id: HOLD,
            nr_runs: 1,
            ..Held::default()
        };
        let reply = [held.as_bytes(), Run { address, len }.as_bytes()].concat();
        self.vm.answer(&chain, 0, &reply);
        token
    }

    fn map_revocable(&mut self, flags: u32) -> u32 {
        let call = self.start_revocable(flags);
        let token = self.answer_hold(link::OP_HOLD, 1, |_, _| {});
        assert_eq!(self.guest.finish(call).unwrap().result, 0);
        token
    }

    fn revoke(&mut self, token: u32) -> Ticket {
        let request = Request {
            id: 1,
            op: link::OP_REVOKE,
            ..Request::default()
        };
        let queue = &mut self.vm.device.queues[QUEUE_SESSION];
        let parts = [request.as_bytes(), token.as_bytes()];
        queue.send(&parts, size_of::<Reply>()).unwrap()
    }

    fn ask_for_revoked(&mut self) -> Call {
        let room = MAX_REVOKED * size_of::<Munmap>();
        self.guest.start(OP_REVOKED, 0, &[], room).unwrap()
    }

    fn refill(&mut self, value: u64) {
        let call = self.guest.start(OP_REFILL, 0, &[FIRST_PAGE.as_bytes()], 0);
        self.answer_hold(link::OP_REHOLD, value, |_, _| {});
        assert_eq!(self.guest.finish(call.unwrap()).unwrap().result, 0);
    }

    fn window_value(&self) -> u64 {
        self.guest.device.window(WINDOW_RW).memory.read(0)
    }
}

#[test]
fn the_driver_waits_until_the_guest_has_let_go_and_a_refill_shows_the_new_page() {
    let mut relayed = Relayed::new();
    let token = relayed.map_revocable(MAP_REVOCABLE);
    let (revoked, revoke) = (relayed.ask_for_revoked(), relayed.revoke(token));
    let listed = relayed.guest.finish(revoked).unwrap();
    assert_eq!(
        (listed.result, &listed.data[..]),
        (0, FIRST_PAGE.as_bytes())
    );
    let early = relayed.vm.device.queues[QUEUE_SESSION].wait_at_most(revoke, QUIET_PERIOD);
    assert_eq!((early.unwrap(), relayed.window_value()), (None, 1));

    relayed.ask_for_revoked();
    assert_eq!(relayed.vm.finish(revoke), 0);
    assert_eq!(mapped_pages(&relayed.guest), [0, 0]);
    relayed.refill(2);
    assert_eq!(relayed.window_value(), 2);

    let stale = relayed.revoke(token);
    assert_eq!((relayed.vm.finish(stale), relayed.window_value()), (0, 2));
}

#[test]
fn pages_that_are_revoked_before_their_list_arrives_are_never_shown() {
    let mut relayed = Relayed::new();
    let call = relayed.start_revocable(MAP_REVOCABLE);
    relayed.answer_hold(link::OP_HOLD, 1, |relayed, token| {
        let revoke = relayed.revoke(token);
        assert_eq!(relayed.vm.finish(revoke), 0);
    });
    relayed.answer_hold(link::OP_REHOLD, 2, |relayed, _| {
        assert_eq!(mapped_pages(&relayed.guest), [0, 0]);
    });
    assert_eq!(relayed.guest.finish(call).unwrap().result, 0);
    assert_eq!(relayed.window_value(), 2);
}

#[test]
fn a_guest_that_never_lets_go_cannot_keep_the_page_or_hold_the_driver_up() {
    let mut relayed = Relayed::new();
    let token = relayed.map_revocable(MAP_REVOCABLE);
    let revoke = relayed.revoke(token);
    assert_eq!(relayed.vm.finish(revoke), 0);
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let window = relayed.guest.device.window(WINDOW_RW).memory.as_ptr();
    let start = format!("{:x}-", window as usize);
    let mapped = maps.lines().find(|line| line.starts_with(&start)).unwrap();
    assert!(mapped.contains("memfd:revoked"), "{mapped}");

    let revoked = relayed.ask_for_revoked();
    let listed = relayed.guest.finish(revoked).unwrap();
    assert_eq!(listed.data, FIRST_PAGE.as_bytes());
    relayed.refill(2);
    assert_eq!(relayed.window_value(), 2);
}

#[test]
fn a_guest_that_cannot_follow_a_move_sees_a_replug_and_no_stale_page() {
    let mut relayed = Relayed::new();
    let token = relayed.map_revocable(0);
    let revoke = relayed.revoke(token);
    assert_eq!(relayed.vm.finish(revoke), 0);
    assert_eq!(mapped_pages(&relayed.guest), [0, 0]);
    relayed.expect_end_of_epoch();
}

#[test]
fn only_a_mapping_can_be_evicted_or_refilled() {
    let mut relayed = Relayed::new();
    for op in [OP_EVICT, OP_REFILL] {
        let answer = relayed.guest.call(op, 0, &[FIRST_PAGE.as_bytes()], 0);
        assert_eq!(answer.unwrap(), Answer::error(libc::ENOENT));
    }
}
