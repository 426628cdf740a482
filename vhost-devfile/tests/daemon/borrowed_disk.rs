// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What differs under `vhost-user-blk-pci`, the device that an unpatched QEMU lends us.

use std::io::Read;

use devfile_protocol::link::{self, RAM_ARENA_RUNS, RAM_ARENA_SIZE, Run};
use devfile_protocol::*;
use devfile_testkit::driver_vm::{DriverVm, zero_named};
use devfile_testkit::{Answer, Device, Guest, READ_WRITE, Role, TIMEOUT, connect};
use nix::sys::signal::{Signal, kill};

use crate::mappings::{mapped_pages, writable};
use crate::support::{
    Pty, QUIET_PERIOD, Served, assert_answer, assert_errno, assert_pending, error, eventually,
};

/// The offset of `blk_size` in a disk's config space, and its feature bit.
const BLOCK_SIZE: usize = 20;
const F_BLOCK_SIZE: u32 = 6;

fn open(node: &str) -> (Served, Guest, u32) {
    let served = Served::start(["--device", node]);
    let device = Device::new(connect(&served.socket).unwrap(), Role::BorrowedGuest);
    let mut guest = Guest::on(device.unwrap()).unwrap();
    let file = guest.open(0, READ_WRITE).unwrap();
    (served, guest, file)
}

#[track_caller]
fn assert_told_to_start_over(guest: &mut Guest) {
    let event = guest.next_event(TIMEOUT).unwrap().unwrap();
    assert_eq!(event.kind, EVENT_START_OVER);
}

/// Has the guest start over, and checks that the pty gets no byte before the next one.
#[track_caller]
fn assert_nothing_was_repeated(guest: &mut Guest, pty: &Pty) {
    guest.device.renew_rings().unwrap();
    guest.probe().unwrap();
    let file = guest.open(0, READ_WRITE).unwrap();
    assert_eq!(guest.write(file, b"!").unwrap(), 1);
    assert_eq!(pty.receive(1), b"!");
}

#[test]
fn the_disk_has_no_sectors_and_our_magic_as_its_block_size() {
    let (_served, mut guest, _) = open("/dev/zero");
    let mut expected = vec![0; 60];
    expected[BLOCK_SIZE..][..4].copy_from_slice(&MAGIC.to_le_bytes());
    assert_eq!(guest.device.read_config(60).unwrap(), expected);
}

#[test]
fn a_device_of_another_type_is_told_what_to_use() {
    let (served, mut guest, _) = open("/dev/zero");
    guest.device.ask_for_windows().unwrap_err();
    served.expect_log("use vhost-user-blk-pci or virtio-devfile");
}

#[test]
fn a_pause_disturbs_nothing() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let read = guest.start_read(file, 1).unwrap();
    for _ in 0..3 {
        guest.device.stop().unwrap();
        guest.device.start().unwrap();
    }
    pty.send(b"x");
    assert_answer(&mut guest, read, Answer::bytes(b"x"));
}

#[test]
fn new_rings_are_a_reset() {
    let pty = Pty::new();
    let (_served, mut guest, _) = open(&pty.path);
    guest.device.stop().unwrap();
    assert!(!pty.is_hung_up());
    guest.device.renew_rings().unwrap();
    eventually("the pty to be closed", || pty.is_hung_up());
    assert_nothing_was_repeated(&mut guest, &pty);
}

#[test]
fn a_disk_driver_frees_the_device_and_is_not_served() {
    let pty = Pty::new();
    let (_served, mut guest, _) = open(&pty.path);
    guest.device.features |= 1 << F_BLOCK_SIZE;
    guest.device.renew_rings().unwrap();
    eventually("the pty to be closed", || pty.is_hung_up());
    let nodes = guest.start(OP_NODES, 0, &[], 4096).unwrap();
    assert_pending(&mut guest, nodes);
}

#[test]
fn rewound_rings_run_no_call_twice() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    let _keeps_the_pty_open = pty.open_slave();
    guest.device.stop().unwrap();
    let write = guest.start_write(file, b"1").unwrap();
    let ram = guest.device.memory.clone();
    let snapshot = ram.bytes(0, ram.allocate(0).try_into().unwrap());
    guest.device.start().unwrap();
    assert_eq!(pty.receive(1), b"1");

    guest.device.stop().unwrap();
    ram.write(0, &snapshot[..]);
    guest.device.rewind();
    guest.device.start().unwrap();
    assert_told_to_start_over(&mut guest);
    assert_pending(&mut guest, write);
    assert_nothing_was_repeated(&mut guest, &pty);
}

#[test]
fn the_next_worker_serves_no_old_ring() {
    let pty = Pty::new();
    let (served, mut guest, file) = open(&pty.path);
    let _keeps_the_pty_open = pty.open_slave();
    guest.device.stop().unwrap();
    let write = guest.start_write(file, b"1").unwrap();
    guest.device.reconnect(&served.socket).unwrap();
    assert_told_to_start_over(&mut guest);
    assert_pending(&mut guest, write);
    assert_nothing_was_repeated(&mut guest, &pty);
}

#[test]
fn a_mapping_never_reaches_qemu() {
    let (_served, mut guest, file) = open("/dev/zero");
    assert_errno(guest.mmap(file, writable(0, 1)), libc::ENODEV);
    assert_eq!(mapped_pages(&guest), [0, 0]);
}

#[test]
fn a_second_qemu_is_not_kept_waiting() {
    let (served, mut guest, file) = open("/dev/zero");
    let mut second = connect(&served.socket).unwrap();
    second.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(second.read(&mut [0]).unwrap(), 0);
    served.expect_log("refusing a second QEMU");
    assert_eq!(guest.read(file, 1).unwrap(), Answer::bytes(&[0]));
}

#[test]
fn a_waiting_qemu_cuts_the_back_off_short() {
    let served = Served::start(["--device", "/dev/zero"]);
    eventually("a long back-off", || {
        let workers = served.daemon.processes().split_off(1);
        workers.iter().for_each(|&it| _ = kill(it, Signal::SIGKILL));
        served.daemon.log().contains("starting another in 3.2s")
    });
    served.guest();
    served.expect_log("a QEMU is waiting");
}

fn relayed() -> (Served, Guest, DriverVm) {
    let (served, socket) = Served::relay_for_mock(&[]);
    let mut guest = served.guest();
    let mut vm = DriverVm::with_arena_in_ram(&socket);
    vm.offer(&[zero_named(b"zero")], 1);
    eventually("nodes", || !guest.nodes().unwrap().1.is_empty());
    (served, guest, vm)
}

#[test]
fn a_stopped_driver_vm_s_ram_is_left_alone() {
    let (_served, mut guest, mut vm) = relayed();
    let before = guest.start_read(1, 1).unwrap();
    let chain = vm.take(QUEUE_REQUEST);
    vm.device.stop().unwrap();
    let arena = vm.arena().bytes(0, RAM_ARENA_SIZE);
    let during = guest.start_read(1, 1).unwrap();
    std::thread::sleep(QUIET_PERIOD);
    assert!(vm.arena().bytes(0, RAM_ARENA_SIZE) == arena);

    vm.device.start().unwrap();
    let next = vm.take(QUEUE_REQUEST);
    vm.answer(&chain, 1, b"a");
    vm.answer(&next, 1, b"b");
    assert_answer(&mut guest, before, Answer::bytes(b"a"));
    assert_answer(&mut guest, during, Answer::bytes(b"b"));
}

#[test]
fn no_page_of_a_borrowed_link_s_vm_enters_a_window() {
    let (_served, mut guest, _vm) = relayed();
    assert_errno(guest.mmap(1, writable(0, 1)), libc::EREMOTE);
}

#[test]
fn an_arena_must_be_whole_pages_of_ram() {
    let (served, _guest, mut vm) = relayed();
    let (size, end) = (RAM_ARENA_SIZE as u64, vm.device.memory.size());
    let bad = [(end - PAGE_SIZE, size), (1, size), (0, size - PAGE_SIZE)];
    for (address, len) in bad {
        let start = vm.send_runs(link::OP_START, &[Run { address, len }]);
        assert_eq!(vm.finish(start), error(libc::EINVAL));
    }
    served.expect_log("refusing an arena: the driver VM has offered pages outside its RAM");
    let start = vm.send_runs(link::OP_START, &[Run::default(); RAM_ARENA_RUNS + 1]);
    assert_eq!(vm.finish(start), error(libc::EPROTO));
}
