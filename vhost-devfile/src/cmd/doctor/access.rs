// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks that a daemon run by this user could open its nodes and create its socket.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::slice;

use devfile_control::spec_registry::SpecRegistry;
use devfile_node::Node;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, eaccess};

use super::{Check, Finding};
use crate::cmd::list;
use crate::cmd::list::{Access, ListedNode};
use crate::supervisor::inventory::{Devices, Records};
use crate::supervisor::specs;

const SPECS: Check = Check("specs");
const NODES: Check = Check("nodes");
const SOCKET: Check = Check("socket");

/// How many nodes a warning names, when many have the same problem.
const EXAMPLES: usize = 3;

/// Splits an error of the daemon's usual form, `thing: cause: fix`, before the fix.
fn finding_and_fix(error: impl Display) -> (String, String) {
    let error = format!("{error:#}");
    match error.match_indices(": ").nth(1) {
        Some((at, colon)) => (error[..at].into(), error[at + colon.len()..].into()),
        None => (error, "correct the option".into()),
    }
}

fn failure(check: Check, error: impl Display) -> Finding {
    let (found, fix) = finding_and_fix(error);
    check.failure(found, fix)
}

pub fn check_nodes(devices: &[PathBuf], specs: &[String]) -> Vec<Finding> {
    let spec_registry = match specs::load(specs, &[]) {
        Ok(spec_registry) => spec_registry,
        Err(error) => return vec![failure(SPECS, error)],
    };
    let mut covered = match list::nodes(&spec_registry) {
        Ok(nodes) => nodes,
        Err(error) => return vec![failure(NODES, error)],
    };
    covered.retain(|node| node.spec.is_some());
    if devices.is_empty() {
        return check_all(&covered);
    }
    let check = |device| check_device(device, &spec_registry, &covered);
    devices.iter().flat_map(check).collect()
}

/// Checks all nodes that a spec covers. The user did not name them, so a problem is only a warning.
fn check_all(covered: &[ListedNode]) -> Vec<Finding> {
    let mut by_fix: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for node in covered.iter().filter(|node| node.access == Access::Denied) {
        if let Err(error) =
            devfile_class::find(&node.path).and_then(|node| devfile_class::check_access(&node))
        {
            let paths = by_fix.entry(finding_and_fix(error).1).or_default();
            paths.push(node.path.display().to_string());
        }
    }
    let is_usable = |node: &&ListedNode| !matches!(node.access, Access::Denied | Access::Absent);
    let usable = covered.iter().filter(is_usable).count();
    let summary = NODES.ok(format!(
        "this user may open {usable} of the {} that a spec covers",
        covered.len()
    ));
    let warnings = by_fix.into_iter().map(|(fix, mut paths)| {
        if paths.len() > EXAMPLES + 1 {
            let more = paths.split_off(EXAMPLES).len();
            paths.push(format!("{more} more"));
        }
        NODES.warning(format!("{}: permission denied", paths.join(", ")), fix)
    });
    std::iter::once(summary).chain(warnings).collect()
}

fn check_device(
    device: &PathBuf,
    spec_registry: &SpecRegistry,
    covered: &[ListedNode],
) -> Vec<Finding> {
    let node = match Devices::check(slice::from_ref(device), false, Records::default()) {
        Ok((_, mut nodes)) => nodes.pop(),
        Err(error) => return vec![failure(NODES, error)],
    };
    if let Some(node) = node {
        return vec![check_node(&node, spec_registry)];
    }
    // Only a `usb:` selector passes the check above without returning a node.
    let usb = device.to_string_lossy();
    let nodes = covered.iter().filter(|node| node.belongs_to(&usb));
    let findings: Vec<_> = nodes
        .flat_map(|node| check_device(&node.path, spec_registry, &[]))
        .collect();
    if findings.is_empty() {
        let found = format!("{usb}: no node that a spec covers has these ids");
        let fix = "plug the device in and load its driver; `vhost-devfile list` shows the ids";
        return vec![NODES.failure(found, fix)];
    }
    findings
}

fn check_node(node: &Node, spec_registry: &SpecRegistry) -> Finding {
    let path = node.description.path.display();
    let spec = match spec_registry.choose(&node.description) {
        Ok((_, spec)) => spec.table().name(),
        Err(error) => return failure(NODES, error),
    };
    let only = match Access::of(&node.description) {
        Access::Read => "read",
        Access::Write => "write",
        _ => {
            return NODES.ok(format!(
                "{path} has the spec \"{spec}\", and this user may open it"
            ));
        }
    };
    NODES.warning(
        format!("{path}: this user may only {only} it"),
        "give this user full access, for instance with a udev rule",
    )
}

pub fn check_socket(path: &Path) -> Finding {
    let name = path.display();
    let failure = |why, fix| SOCKET.failure(format!("{name}: {why}"), fix);
    if SocketAddr::from_pathname(path).is_err() {
        return failure(
            "too long for a socket",
            "choose a path of at most 100 bytes",
        );
    }
    let existing = path.symlink_metadata();
    if existing.is_ok_and(|existing| !existing.file_type().is_socket()) {
        return failure(
            "exists and is not a socket",
            "remove it, or choose another path",
        );
    }
    // The daemon makes the directories that are missing.
    let mut above = path.ancestors().skip(1).map(|it| it.join("."));
    let is_missing = |it: &PathBuf| eaccess(it, AccessFlags::F_OK) == Err(Errno::ENOENT);
    let directory = above.find(|it| !is_missing(it)).unwrap_or_default();
    match eaccess(&directory, AccessFlags::W_OK | AccessFlags::X_OK) {
        Ok(()) => SOCKET.ok(format!("this user may create {name}")),
        Err(Errno::ENOTDIR) => failure("a file is in the way", "choose another path"),
        Err(_) => failure(
            "this user may not write to its directory",
            "choose another, such as $XDG_RUNTIME_DIR",
        ),
    }
}
