// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! How the relay follows the nodes of a mock driver VM.

use std::time::{Duration, Instant};

use devfile_protocol::link::{self, Bind, Description};
use devfile_protocol::{FEATURE_DIRECT, field};
use devfile_table::Table;
use devfile_testkit::driver_vm::{DriverVm, zero_named};
use devfile_testkit::{Answer, Guest};
use tempfile::TempDir;
use zerocopy::FromBytes;

use crate::hotplug::{await_ids, ids, resources};
use crate::offer::{features, identity, kind};
use crate::support::{Served, any_class, error};

fn zero(key: u32) -> Description {
    Description {
        key,
        ..zero_named(b"zero")
    }
}

struct Followed {
    guest: Guest,
    vm: DriverVm,
    served: Served,
    _directory: TempDir,
}

impl Followed {
    /// Starts with no nodes.
    fn start(options: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let socket = directory.path().join("link");
        let common = [
            "--link-socket",
            socket.to_str().unwrap(),
            "--heartbeat-timeout",
            "600",
        ];
        let mut served = Served::start([&common, options, any_class(options)].concat());
        served.daemon.wait_for_socket(&socket).unwrap();
        let guest = served.guest();
        let mut vm = DriverVm::connect(&socket);
        vm.offer(&[], 0);
        Self {
            guest,
            vm,
            served,
            _directory: directory,
        }
    }

    fn change_to(&mut self, nodes: &[Description]) {
        let watch = self.vm.expect(link::OP_WATCH);
        self.vm.answer(&watch, 0, &[]);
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
    let mut followed = Followed::start(&[]);
    let replug = |followed: &mut Followed, id| {
        followed.change_to(&[zero(7), zero(7)]);
        assert_eq!(followed.bind(0, &[]), (7, id));
        await_ids(&mut followed.guest, &[id]);
        followed.change_to(&[]);
        await_ids(&mut followed.guest, &[]);
    };
    replug(&mut followed, 0);
    let before = resources(&followed.served.daemon);
    (1..=20).for_each(|id| replug(&mut followed, id));
    assert_eq!(resources(&followed.served.daemon), before);
}

#[test]
fn pending_watch_lets_the_relay_sleep() {
    let mut followed = Followed::start(&[]);
    let watch = followed.vm.expect(link::OP_WATCH);
    followed.served.expect_idle();
    followed.vm.answer(&watch, 0, &[]);
    followed.vm.describe(&[]);
}

#[test]
fn engine_that_always_cries_change_is_paced_and_wakes_no_guest() {
    let mut followed = Followed::start(&[]);
    let generation = followed.guest.nodes().unwrap().0;
    let start = Instant::now();
    (0..6).for_each(|_| followed.change_to(&[]));
    assert!(start.elapsed() >= Duration::from_millis(500));
    assert_eq!(followed.guest.nodes().unwrap().0, generation);
}

#[test]
fn node_that_goes_before_it_is_bound_keeps_no_other_away() {
    let mut followed = Followed::start(&[]);
    followed.change_to(&[zero(1), zero(2)]);
    followed.bind(error(libc::ENOENT), &[]);
    let (_, id) = followed.bind(0, &[]);
    await_ids(&mut followed.guest, &[id]);
}

#[test]
fn only_a_well_formed_identity_reaches_the_guest() {
    // An empty record of a kind that a later version may have.
    const RECORD: &[u8] = b"\xff\0\0\0\0\0\0\0";
    let mut followed = Followed::start(&[]);
    followed.change_to(&[zero(1), zero(2)]);
    followed.bind(0, &RECORD[..7]);
    followed.bind(0, RECORD);
    let guest = &mut followed.guest;
    await_ids(guest, &[1]);
    assert_eq!(identity(guest, 0), Answer::error(libc::ENOENT));
    assert_eq!(identity(guest, 1), Answer::bytes(RECORD));
    followed.served.expect_log("identity is malformed");
}

#[test]
fn engine_gets_the_kinds_first_and_is_then_asked_for_related_nodes() {
    let mut followed = Followed::start(&["--allow-class", "v4l2"]);
    let camera = Description {
        major: 81,
        subsystem: field("video4linux").unwrap(),
        ..zero_named(b"video0")
    };
    followed.change_to(&[camera]);
    let mut kinds = Vec::from_iter((0..2).map(|_| {
        let chain = followed.vm.expect(link::OP_KIND);
        followed.vm.answer(&chain, 0, &[]);
        let (_, table) = link::Kind::read_from_prefix(chain.request().1).unwrap();
        Table::parse(table).unwrap().name().to_owned()
    }));
    kinds.sort();
    assert_eq!(kinds, ["dmabuf", "sync_file"]);
    let bind = followed.vm.expect(link::OP_BIND);
    assert!(bind.readable.ends_with(b"device/media*\0"));
    followed.vm.answer(&bind, 0, &[]);
    assert_eq!(ids(&mut followed.guest), [0u32; 0]);

    let forbidden = Description {
        origin: link::ORIGIN_RELATED,
        ..zero(1)
    };
    followed.vm.describe(&[camera, forbidden]);
    await_ids(&mut followed.guest, &[0]);
    assert_eq!(kind(&mut followed.guest, "dmabuf"), Ok("dmabuf".into()));
}

#[test]
fn malformed_list_ends_the_epoch() {
    let mut followed = Followed::start(&[]);
    let generation = followed.guest.nodes().unwrap().0;
    let guests_watch = followed.guest.start_watch(generation).unwrap();
    let watch = followed.vm.expect(link::OP_WATCH);
    followed.vm.answer(&watch, 0, &[]);
    let describe = followed.vm.expect(link::OP_DESCRIBE);
    followed.vm.answer(&describe, 0, b"short");
    let answer = followed.guest.finish(guests_watch).unwrap();
    assert_eq!(answer, Answer::error(libc::ECONNRESET));
}

#[test]
fn relay_offers_no_direct_memory() {
    assert_eq!(features(&mut Followed::start(&[]).guest, FEATURE_DIRECT), 0);
}

#[test]
fn rdma_device_of_a_driver_vm_is_refused_with_the_reason() {
    let mut followed = Followed::start(&[]);
    let verbs = Description {
        key: 1,
        subsystem: field("infiniband_verbs").unwrap(),
        major: 231,
        ..zero_named(b"uverbs0")
    };
    followed.change_to(&[verbs, zero(2)]);
    let (key, id) = followed.bind(0, &[]);
    assert_eq!(key, 2);
    await_ids(&mut followed.guest, &[id]);
    let reason = "not offered from a driver VM, since registered memory cannot be bounced";
    followed.served.expect_log(reason);
}

#[test]
fn a_relay_that_is_told_no_class_offers_none_and_says_how() {
    let directory = TempDir::new().unwrap();
    let socket = directory.path().join("link");
    let mut served = Served::start([format!("--link-socket={}", socket.display())]);
    served.daemon.wait_for_socket(&socket).unwrap();
    served.expect_log("the driver VM may offer no node");
    let mut guest = served.guest();
    let mut vm = DriverVm::connect(&socket);
    vm.offer(&[zero(0)], 0);
    served.expect_log("add --allow-class mem");
    assert_eq!(guest.nodes().unwrap().1, []);
}

#[test]
fn a_driver_vm_gets_no_storage_in_but_by_its_path() {
    let directory = TempDir::new().unwrap();
    let socket = directory.path().join("link");
    let link = format!("--link-socket={}", socket.display());
    let mut served = Served::start([&link, "--allow-class=*"]);
    served.daemon.wait_for_socket(&socket).unwrap();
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
