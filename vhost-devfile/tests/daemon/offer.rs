// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What comes with a node in host placement: related nodes, kinds of descriptors and an identity.

use std::fs;
use std::os::unix::fs::symlink;

use devfile_protocol::*;
use devfile_table::Table;
use devfile_testkit::{Answer, Daemon, Guest, READ_WRITE};
use tempfile::TempDir;
use zerocopy::IntoBytes;

use crate::hotplug::await_ids;
use crate::support::{Served, command};

/// A spec with four related nodes, of which two must not be added: /dev/kmsg has no spec, and
/// /dev/zero is the node itself.
const WITH_RELATED: &str = "spec family
allow read
data bytes
attribute dev
related subsystem/null
related subsystem/ur*
related subsystem/kmsg
related subsystem/zero
";

fn spec_returning_fd(name: &str, kind: &str) -> String {
    format!(
        "spec {name}\ninclude <asm/ioctls.h>\nioctl FIONREAD: inout int {{ self: fd out {kind} }}\n"
    )
}

fn spec_file(directory: &TempDir, name: &str, text: &str) -> String {
    let path = directory.path().join(name);
    fs::write(&path, text).unwrap();
    path.to_str().unwrap().into()
}

/// Serves `node` with the spec [`WITH_RELATED`].
fn serve_with_related(node: &str, options: &[&str]) -> Served {
    let directory = TempDir::new().unwrap();
    let pin = format!("{node}={}", spec_file(&directory, "spec", WITH_RELATED));
    Served::start([&["--device", node, "--spec", &pin], options].concat())
}

fn table_name(answer: &Answer) -> String {
    Table::parse(&answer.data).unwrap().name().into()
}

/// Each node as `ID NAME SPEC`.
fn listing(guest: &mut Guest) -> Vec<String> {
    let nodes = guest.nodes().unwrap().1;
    let describe = |node: Node| {
        let request = SpecRequest {
            spec: node.spec,
            reserved: 0,
        };
        let spec = guest.call(OP_SPEC, 0, &[request.as_bytes()], MAX_SPEC_SIZE);
        let name = text(&node.name).unwrap();
        format!("{} {name} {}", node.id, table_name(&spec.unwrap()))
    };
    nodes.into_iter().map(describe).collect()
}

pub fn kind(guest: &mut Guest, name: &str) -> Result<String, i64> {
    let name = field(name).unwrap();
    let answer = guest.call(OP_KIND, 0, &[Kind { name }.as_bytes()], MAX_SPEC_SIZE);
    match answer.unwrap() {
        Answer { result, .. } if result < 0 => Err(result),
        answer => Ok(table_name(&answer)),
    }
}

pub fn identity(guest: &mut Guest, node: u32) -> Answer {
    let request = Identify { node, reserved: 0 };
    guest
        .call(OP_IDENTITY, 0, &[request.as_bytes()], MAX_IDENTITY_SIZE)
        .unwrap()
}

pub fn features(guest: &mut Guest, wanted: u64) -> u64 {
    let hello = Hello {
        version: VERSION,
        reserved: 0,
        features: wanted,
    };
    let answer = guest.call(OP_HELLO, 0, &[hello.as_bytes()], size_of::<HelloReply>());
    answer.unwrap().parse::<HelloReply>().unwrap().0.features
}

#[test]
fn related_nodes_follow_the_named_ones_once_each_with_their_own_specs() {
    let twice = ["--device", "/dev/urandom", "--device", "/dev/urandom"];
    let served = serve_with_related("/dev/zero", &twice);
    let mut guest = served.guest();
    let expected = ["0 zero family", "1 urandom mem", "2 null mem"];
    assert_eq!(listing(&mut guest), expected);
    let null = guest.open(2, READ_WRITE).unwrap();
    assert_eq!(guest.read(null, 1).unwrap(), Answer::bytes(b""));
    guest.reset().unwrap();
    assert_eq!(listing(&mut guest), expected);
}

#[test]
fn related_node_does_not_get_the_spec_for_unknown_classes() {
    let served = serve_with_related("/dev/zero", &["--spec", "stream"]);
    let expected = ["0 zero family", "1 null mem", "2 urandom mem"];
    assert_eq!(listing(&mut served.guest()), expected);
}

#[test]
fn related_node_of_a_class_that_is_not_allowed_stays_out() {
    let served = serve_with_related("/dev/zero", &["--allow-class", "family"]);
    assert_eq!(listing(&mut served.guest()), ["0 zero family"]);
    served.expect_log("--allow-class mem");
}

#[test]
fn related_nodes_come_and_go_with_their_node() {
    let directory = TempDir::new().unwrap();
    let link = directory.path().join("link");
    let served = serve_with_related(link.to_str().unwrap(), &["--hotplug"]);
    let mut guest = served.guest();
    symlink("/dev/zero", &link).unwrap();
    await_ids(&mut guest, &[0, 1, 2]);
    fs::remove_file(&link).unwrap();
    await_ids(&mut guest, &[]);
}

#[test]
fn identity_has_the_attributes_of_the_nodes_own_spec() {
    let served = serve_with_related("/dev/zero", &[]);
    let mut guest = served.guest();
    let zero = identity(&mut guest, 0);
    assert_eq!(zero, Answer::bytes(&zero.data));
    assert!(zero.data.windows(3).any(|bytes| bytes == b"1:5"));
    assert_eq!(identity(&mut guest, 1), Answer::bytes(b""));
    assert_eq!(identity(&mut guest, 3), Answer::error(libc::ENOENT));
}

#[test]
fn only_kinds_that_an_offered_node_can_lead_to_are_served() {
    let directory = TempDir::new().unwrap();
    let parent = spec_file(&directory, "parent", &spec_returning_fd("parent", "child"));
    let child = &spec_returning_fd("child", "sync_file");
    let child = spec_file(&directory, "child", child);
    let pin = format!("/dev/zero={parent}");
    let served = Served::start(["--device", "/dev/zero", "--spec", &child, "--spec", &pin]);
    let mut guest = served.guest();
    for name in ["child", "sync_file"] {
        assert_eq!(kind(&mut guest, name), Ok(name.into()));
    }
    for name in ["parent", "dmabuf", "tty", ""] {
        assert_eq!(kind(&mut guest, name), Err((-libc::ENOENT).into()));
    }
}

#[test]
fn spec_that_names_a_missing_kind_is_refused_at_start() {
    let directory = TempDir::new().unwrap();
    let spec = spec_file(&directory, "spec", &spec_returning_fd("parent", "orphan"));
    let mut command = command();
    command.args(["--socket-path", "s", "--device", "/dev/zero"]);
    command.args(["--spec", &spec]).current_dir(&directory);
    let mut daemon = Daemon::spawn(&mut command).unwrap();
    assert_eq!(daemon.wait_for_exit().unwrap().code(), Some(1));
    assert!(daemon.log().contains("no spec \"orphan\""));
}

#[test]
fn direct_memory_is_for_a_guest_that_asks() {
    let served = Served::start(["--device", "/dev/zero"]);
    let mut guest = served.guest();
    let offered = FEATURE_DIRECT | FEATURE_REVOKE;
    assert_eq!(features(&mut guest, u64::MAX), offered);
    assert_eq!(features(&mut guest, FEATURE_DIRECT), FEATURE_DIRECT);
    assert_eq!(features(&mut guest, 0), 0);
}
