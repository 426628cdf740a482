// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `list` subcommand, on this machine's sysfs.

use serde_json::{Value, json};

use crate::support::command;

fn list(arguments: &[&str]) -> Vec<Value> {
    let output = command().args(["list", "--json"]).args(arguments).output();
    serde_json::from_slice(&output.unwrap().stdout).unwrap()
}

fn find<'a>(nodes: &'a [Value], path: &str) -> Option<&'a Value> {
    nodes.iter().find(|node| node["path"] == path)
}

#[test]
fn nodes_have_their_class_and_their_spec_if_any() {
    let nodes = list(&[]);
    let zero = json!({
        "path": "/dev/zero", "class": "mem", "spec": "mem", "access": "read-write",
        "major": 1, "minor": 5, "usb": null, "label": null, "in_use": false,
    });
    assert_eq!(find(&nodes, "/dev/zero"), Some(&zero));
    let ptmx = find(&nodes, "/dev/ptmx").unwrap();
    assert_eq!(
        [&ptmx["class"], &ptmx["spec"]],
        [&json!("tty"), &Value::Null]
    );
}

#[test]
fn only_covered_nodes_can_be_asked_for() {
    let nodes = list(&["--covered"]);
    assert!(find(&nodes, "/dev/zero").is_some());
    assert_eq!(find(&nodes, "/dev/ptmx"), None);
    let nodes = list(&["--covered", "--spec=/dev/ptmx=stream"]);
    assert_eq!(find(&nodes, "/dev/ptmx").unwrap()["spec"], "stream");
}
