// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A hostile driver VM that answers too late, misuses the control and event rings, or overwrites
//! the relay's part of the arena. `relay.rs` has the basic cases.

use devfile_protocol::link::{Held, RINGS, Run};
use devfile_protocol::*;
use devfile_testkit::ring::{self, Layout};
use zerocopy::IntoBytes;

use crate::mappings::{mapped_pages, writable};
use crate::ram_checks::{SECRET, Snapshot};
use crate::relay::{FILE, REPLY_ROOM, Relayed, driver_vm_can_find};
use crate::support::error;

#[test]
fn answer_after_the_guests_reset_reaches_nothing() {
    let mut relayed = Relayed::new();
    let (_, chain) = relayed.send_amid_secrets();
    relayed.guest.reset().unwrap();
    let before = Snapshot::of(&relayed.guest);
    relayed.vm.answer(&chain, 8, b"too late");
    relayed.served.expect_idle();
    before.assert_changed_only(&[]);
    relayed.assert_recovers();
}

#[test]
fn answer_after_its_own_stop_reaches_nothing() {
    let mut relayed = Relayed::new();
    let (_, chain) = relayed.send_amid_secrets();
    let stop = relayed.vm.send(link::OP_STOP);
    assert_eq!(relayed.vm.finish(stop), 0);
    relayed.expect_end_of_epoch();
    relayed.assert_changes_only(0..0, |relayed| {
        relayed.vm.answer(&chain, 8, b"too late");
        relayed.served.expect_idle();
    });
    relayed.assert_recovers();
}

#[test]
fn unsolicited_answer_on_any_ring_ends_the_epoch() {
    for ring in [QUEUE_CONTROL, QUEUE_EVENT, QUEUE_REQUEST] {
        let mut relayed = Relayed::new();
        let last_slot = u32::from(RINGS[ring].size) - 2;
        relayed.assert_changes_only(0..0, |relayed| {
            relayed.vm.push_used(ring, last_slot, 8);
            relayed.expect_end_of_epoch();
        });
        relayed.served.expect_log("not in flight");
        relayed.assert_recovers();
    }
}

#[test]
fn oversized_event_or_control_answer_ends_the_epoch() {
    for ring in [QUEUE_CONTROL, QUEUE_EVENT] {
        let mut relayed = Relayed::new();
        let chain = relayed.vm.take(ring);
        relayed.assert_changes_only(0..0, |relayed| {
            relayed
                .vm
                .complete(&chain, &vec![0xee; chain.writable.len as usize + 1]);
            relayed.expect_end_of_epoch();
        });
        relayed.served.expect_log("longer than its grant");
        relayed.assert_recovers();
    }
}

#[test]
fn used_index_that_leaps_completes_no_chain_twice() {
    let mut relayed = Relayed::new();
    let (ticket, _) = relayed.send_amid_secrets();
    relayed.assert_changes_only(0..0, |relayed| {
        let layout = Layout::from(RINGS[QUEUE_REQUEST]);
        relayed.vm.arena().store(layout.used_index(), 0x8000);
        relayed.vm.device.queues[link::QUEUE_DOORBELL + QUEUE_REQUEST]
            .kick()
            .unwrap();
        relayed.expect_end_of_epoch();
    });
    // The wait fails if a chain has come back twice.
    let queue = relayed.guest.request_queue();
    queue
        .wait_at_most(ticket, std::time::Duration::ZERO)
        .unwrap();
    relayed.assert_recovers();
}

#[test]
fn forged_descriptors_widen_no_grant() {
    let mut relayed = Relayed::new();
    let (ticket, chain) = relayed.send_amid_secrets();
    let table = RINGS[QUEUE_REQUEST].descriptors as u64;
    let forged = ring::Descriptor::new(ticket.reply + 64, 4096, ring::WRITE, 0);
    let grant = ticket.reply..ticket.reply + u64::from(REPLY_ROOM);
    relayed.assert_changes_only(grant, |Relayed { guest, vm, .. }| {
        vm.arena().write(table, &[forged; 16]);
        vm.answer(&chain, 8, b"its room");
        assert_eq!(guest.request_queue().wait(ticket).unwrap(), REPLY_ROOM);
    });
    assert_eq!(
        relayed.guest.device.memory.bytes(ticket.reply + 8, 8),
        b"its room"
    );
    assert!(!driver_vm_can_find(&relayed.vm, SECRET));
    relayed.assert_serves();
}

#[test]
fn result_that_is_no_errno_reaches_the_guest_as_eio() {
    let mut relayed = Relayed::new();
    let results = [1, -134, -i64::from(ERESTART), i64::MIN, i64::MAX];
    let replies = results.map(|result| result.as_bytes().to_vec());
    for reply in replies.into_iter().chain([vec![], vec![0; 7]]) {
        let call = relayed.guest.start_mmap(FILE, writable(0, 1)).unwrap();
        let hold = relayed.vm.expect(link::OP_HOLD);
        relayed.vm.complete(&hold, &reply);
        assert_eq!(
            relayed.guest.finish(call).unwrap().result,
            error(libc::EIO),
            "{reply:?}"
        );
    }
    relayed.assert_serves();
}

#[test]
fn malformed_list_of_pages_ends_the_epoch_and_maps_nothing() {
    let run = Run {
        address: PAGE_SIZE,
        len: 2 * PAGE_SIZE,
    };
    let list = |nr_runs, cache| {
        let held = Held {
            nr_runs,
            cache,
            ..Held::default()
        };
        [held.as_bytes(), run.as_bytes()].concat()
    };
    let (whole, uncounted) = (list(1, CACHE_WB), list(0, CACHE_WB));
    let (overcounted, bad_cache) = (list(u32::MAX, CACHE_WB), list(1, CACHE_UC + 1));
    let mut relayed = Relayed::new();
    for reply in [
        &whole[..15],
        &whole[..31],
        &uncounted,
        &overcounted,
        &bad_cache,
    ] {
        let call = relayed.guest.start_mmap(FILE, writable(0, 2)).unwrap();
        let hold = relayed.vm.expect(link::OP_HOLD);
        relayed.vm.answer(&hold, 0, reply);
        assert_eq!(relayed.guest.finish(call).unwrap().result, error(libc::EIO));
        assert_eq!(mapped_pages(&relayed.guest), [0, 0]);
        relayed.expect_end_of_epoch();
        relayed.assert_recovers();
    }
}
