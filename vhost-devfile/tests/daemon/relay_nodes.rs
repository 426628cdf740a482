// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! How the relay tracks the nodes that a mock driver VM adds and removes.

use std::time::{Duration, Instant};

use devfile_protocol::identity::{Record, SETTING, Setting};
use devfile_protocol::link::{self, Bind, Description};
use devfile_protocol::{FEATURE_DIRECT, field};
use devfile_table::Table;
use devfile_testkit::driver_vm::{DriverVm, zero_named};
use devfile_testkit::{Answer, Guest};
use zerocopy::{FromBytes, IntoBytes};

use crate::hotplug::{await_ids, ids, resources};
use crate::offer::{features, identity, kind};
use crate::support::{Served, error};

fn zero(key: u32) -> Description {
    Description {
        key,
        ..zero_named(b"zero")
    }
}

struct Fixture {
    guest: Guest,
    vm: DriverVm,
    served: Served,
}

impl Fixture {
    /// Starts with no nodes.
    fn start(options: &[&str]) -> Self {
        let (served, socket) = Served::relay_for_mock(options);
        let guest = served.guest();
        let mut vm = DriverVm::connect(&socket);
        vm.offer(&[], 0);
        Self { guest, vm, served }
    }

    fn change_to(&mut self, nodes: &[Description]) {
        self.vm.ack(link::OP_WATCH);
        self.vm.describe(nodes);
    }

    /// Answers a `BIND`, and returns its key and the node's id.
    fn bind(&mut self, result: i64, identity: &[u8]) -> (u32, u32) {
        let chain = self.vm.expect(link::OP_BIND);
        let (bind, _) = Bind::read_from_prefix(chain.request().1).unwrap();
        self.vm.answer(&chain, result, identity);
        (bind.key, bind.node)
    }
}

#[test]
fn key_that_returns_gets_a_new_id_and_nothing_piles_up() {
    let mut fixture = Fixture::start(&[]);
    let replug = |fixture: &mut Fixture, id| {
        fixture.change_to(&[zero(7), zero(7)]);
        assert_eq!(fixture.bind(0, &[]), (7, id));
        await_ids(&mut fixture.guest, &[id]);
        fixture.change_to(&[]);
        await_ids(&mut fixture.guest, &[]);
    };
    replug(&mut fixture, 0);
    let before = resources(&fixture.served.daemon);
    (1..=20).for_each(|id| replug(&mut fixture, id));
    assert_eq!(resources(&fixture.served.daemon), before);
}

#[test]
fn pending_watch_lets_the_relay_sleep() {
    let mut fixture = Fixture::start(&[]);
    let watch = fixture.vm.expect(link::OP_WATCH);
    fixture.served.expect_idle();
    fixture.vm.answer(&watch, 0, &[]);
    fixture.vm.describe(&[]);
}

#[test]
fn engine_that_always_cries_change_is_paced_and_wakes_no_guest() {
    let mut fixture = Fixture::start(&[]);
    let generation = fixture.guest.nodes().unwrap().0;
    let start = Instant::now();
    (0..6).for_each(|_| fixture.change_to(&[]));
    assert!(start.elapsed() >= Duration::from_millis(500));
    assert_eq!(fixture.guest.nodes().unwrap().0, generation);
}

#[test]
fn node_that_goes_before_it_is_bound_keeps_no_other_away() {
    let mut fixture = Fixture::start(&[]);
    fixture.change_to(&[zero(1), zero(2)]);
    fixture.bind(error(libc::ENOENT), &[]);
    let (_, id) = fixture.bind(0, &[]);
    await_ids(&mut fixture.guest, &[id]);
}

#[test]
fn only_a_well_formed_identity_reaches_the_guest() {
    // An empty record of a kind that a later version may have.
    const RECORD: &[u8] = b"\xff\0\0\0\0\0\0\0";
    let mut fixture = Fixture::start(&[]);
    fixture.change_to(&[zero(1), zero(2)]);
    fixture.bind(0, &RECORD[..7]);
    fixture.bind(0, RECORD);
    let guest = &mut fixture.guest;
    await_ids(guest, &[1]);
    assert_eq!(identity(guest, 0), Answer::error(libc::ENOENT));
    assert_eq!(identity(guest, 1), Answer::bytes(RECORD));
    fixture.served.expect_log("identity is malformed");
}

#[test]
fn a_driver_vm_cannot_add_a_setting_to_those_of_the_spec() {
    let record = Record {
        kind: SETTING,
        len: size_of::<Setting>().try_into().unwrap(),
    };
    let setting = Setting {
        path: field("device/modalias").unwrap(),
        ..Setting::default()
    };
    let mut fixture = Fixture::start(&[]);
    fixture.change_to(&[zero(1), zero(2)]);
    fixture.bind(0, &[record.as_bytes(), setting.as_bytes()].concat());
    fixture.bind(0, &[]);
    await_ids(&mut fixture.guest, &[1]);
}

#[test]
fn engine_gets_the_kinds_first_and_is_then_asked_for_related_nodes() {
    let mut fixture = Fixture::start(&["--allow-class", "v4l2"]);
    let camera = Description {
        major: 81,
        subsystem: field("video4linux").unwrap(),
        ..zero_named(b"video0")
    };
    fixture.change_to(&[camera]);
    let mut kinds = Vec::from_iter((0..2).map(|_| {
        let chain = fixture.vm.ack(link::OP_KIND);
        let (_, table) = link::Kind::read_from_prefix(chain.request().1).unwrap();
        Table::parse(table).unwrap().name().to_owned()
    }));
    kinds.sort();
    assert_eq!(kinds, ["dmabuf", "sync_file"]);
    let bind = fixture.vm.expect(link::OP_BIND);
    assert!(bind.readable.ends_with(b"device/media*\0"));
    fixture.vm.answer(&bind, 0, &[]);
    assert_eq!(ids(&mut fixture.guest), [0u32; 0]);

    let forbidden = Description {
        origin: link::ORIGIN_RELATED,
        ..zero(1)
    };
    fixture.vm.describe(&[camera, forbidden]);
    await_ids(&mut fixture.guest, &[0]);
    assert_eq!(kind(&mut fixture.guest, "dmabuf"), Ok("dmabuf".into()));
}

#[test]
fn malformed_list_ends_the_epoch() {
    let mut fixture = Fixture::start(&[]);
    let generation = fixture.guest.nodes().unwrap().0;
    let guests_watch = fixture.guest.start_watch(generation).unwrap();
    fixture.vm.ack(link::OP_WATCH);
    let describe = fixture.vm.expect(link::OP_DESCRIBE);
    fixture.vm.answer(&describe, 0, b"short");
    let answer = fixture.guest.finish(guests_watch).unwrap();
    assert_eq!(answer, Answer::error(libc::ECONNRESET));
}

#[test]
fn relay_offers_no_direct_memory() {
    assert_eq!(features(&mut Fixture::start(&[]).guest, FEATURE_DIRECT), 0);
}

#[test]
fn rdma_device_of_a_driver_vm_is_refused_with_the_reason() {
    let mut fixture = Fixture::start(&[]);
    let verbs = Description {
        key: 1,
        subsystem: field("infiniband_verbs").unwrap(),
        major: 231,
        ..zero_named(b"uverbs0")
    };
    fixture.change_to(&[verbs, zero(2)]);
    let (key, id) = fixture.bind(0, &[]);
    assert_eq!(key, 2);
    await_ids(&mut fixture.guest, &[id]);
    let reason = "not offered from a driver VM, since registered memory cannot be bounced";
    fixture.served.expect_log(reason);
}

#[test]
fn a_relay_that_is_told_no_class_offers_none_and_says_how() {
    let (served, socket) = Served::relay(&[]);
    served.expect_log("the driver VM may offer no node");
    let mut guest = served.guest();
    let mut vm = DriverVm::connect(&socket);
    vm.offer(&[zero(0)], 0);
    served.expect_log("add --allow-class mem");
    assert_eq!(guest.nodes().unwrap().1, []);
}

#[test]
fn a_driver_vm_gets_no_storage_in_but_by_its_path() {
    let (served, socket) = Served::relay(&["--allow-class=*"]);
    let (mut guest, mut vm) = (served.guest(), DriverVm::connect(&socket));
    let generic = Description {
        origin: link::ORIGIN_USB,
        subsystem: field("scsi_generic").unwrap(),
        ..zero_named(b"sg0")
    };
    vm.offer(&[generic], 0);
    served.expect_log("sg0 is not offered, as it leads to storage");
    assert_eq!(guest.nodes().unwrap().1, []);
}
