// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A mock driver VM that offers one guest's pages to another.

use devfile_protocol::{PAGE_SIZE, WINDOW_RW, link};
use devfile_testkit::driver_vm::{DriverVm, zero_named};
use devfile_testkit::{Guest, wait_for};
use tempfile::TempDir;

use crate::guests::TwoGuests;
use crate::mappings::{mapped_pages, writable};
use crate::relay::FILE;
use crate::support::{error, eventually};

struct Pair {
    guest: Guest,
    vm: DriverVm,
}

impl Pair {
    fn map(&mut self, first: u64, pages: u64, address: u64) -> i64 {
        let call = self.guest.start_mmap(FILE, writable(first, pages)).unwrap();
        self.vm.hold(&[(address, pages * PAGE_SIZE)]);
        // If the relay refuses the mapping, it drops the hold before it answers the guest.
        let answer = wait_for("an answer", || {
            self.vm.ack_if_pending(link::OP_DROP);
            self.guest.finish_within(call, Default::default()).unwrap()
        });
        answer.unwrap().result
    }
}

fn start() -> (TwoGuests, TempDir, [Pair; 2]) {
    let directory = TempDir::new().unwrap();
    let links = ["a", "b"].map(|name| directory.path().join(name));
    let options = links
        .each_ref()
        .map(|it| format!("--link-socket={}", it.display()));
    let shared = TwoGuests::start(&[
        &options[0],
        &options[1],
        "--heartbeat-timeout=600",
        "--allow-class=mem",
    ]);
    let first = DriverVm::connect(&links[0]);
    let mut vms = [first.with_another_link(&links[1]), first];
    vms.reverse();
    let mut guests = shared.guests().into_iter();
    let pairs = vms.map(|mut vm| {
        let mut guest = guests.next().unwrap();
        vm.offer(&[zero_named(b"zero")], 1);
        wait_for("a node", || guest.nodes().unwrap().1.pop()).unwrap();
        Pair { guest, vm }
    });
    (shared, directory, pairs)
}

#[test]
fn a_page_is_refused_while_it_is_in_another_guests_window() {
    let (shared, _links, [mut first, mut second]) = start();
    let pages = first.vm.device.memory.allocate(3 * PAGE_SIZE);
    assert_eq!(first.map(0, 2, pages), 0);
    assert_eq!(second.map(0, 2, pages + PAGE_SIZE), error(libc::EBUSY));
    assert_eq!(mapped_pages(&second.guest), [0, 0]);
    shared.served.expect_log("another guest's window");
    assert_eq!(second.map(0, 1, pages + 2 * PAGE_SIZE), 0);

    let unmap = first.guest.start_munmap(WINDOW_RW, 0).unwrap();
    let drop = first.vm.expect(link::OP_DROP);
    assert_eq!(second.map(1, 2, pages), 0);
    first.vm.answer(&drop, 0, &[]);
    assert_eq!(first.guest.finish(unmap).unwrap().result, 0);
}

#[test]
fn the_pages_of_a_guest_that_has_gone_are_free() {
    let (_shared, _links, [mut first, mut second]) = start();
    let page = first.vm.device.memory.allocate(PAGE_SIZE);
    assert_eq!(first.map(0, 1, page), 0);
    drop(first.guest);
    eventually("the page", || second.map(0, 1, page) == 0);
}
