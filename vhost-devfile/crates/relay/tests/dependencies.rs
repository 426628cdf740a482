// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The relay is trusted, so what it links must stay small enough to audit.

use std::collections::BTreeSet;
use std::process::Command;

#[test]
fn the_relay_links_no_engine_compiler_or_framework() {
    let tree = Command::new(env!("CARGO"))
        .args(["tree", "--package", "devfile-relay", "--offline"])
        .args(["--edges", "normal", "--prefix", "none"])
        .output()
        .unwrap();
    assert!(tree.status.success(), "{}", tree.stderr.escape_ascii());
    let tree = String::from_utf8(tree.stdout).unwrap();
    let linked = BTreeSet::from_iter(tree.lines().filter_map(|line| line.split(' ').next()));

    // docs/reference/security.md gives the size of exactly these.
    let ours = linked
        .iter()
        .filter_map(|name| name.strip_prefix("devfile-"));
    assert_eq!(
        Vec::from_iter(ours).join(" "),
        "base control ipc node protocol relay table virtio"
    );
    assert!(!linked.contains("clap") && !linked.contains("tokio"));
}
