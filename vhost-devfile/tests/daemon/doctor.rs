// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `doctor` subcommand, with scripts that imitate various QEMUs. A system test covers the real
//! QEMU, and nodes that the user may not open.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::command;

const DISK: &str = "vhost-user-blk-pci";

/// Makes a directory with a script `name`, which imitates a QEMU of this version that has `device`.
fn qemu(name: &str, version: &str, device: &str) -> TempDir {
    let directory = TempDir::new().unwrap();
    let script = format!(
        "#!/bin/sh\n[ $1 = --version ] && echo 'QEMU emulator version {version}' || \
         echo 'name \"{device}\", bus PCI'"
    );
    // Have a shell write the script. If this process did, a child forked by another test could
    // inherit the open file, and running the script would fail with `ETXTBSY`.
    let mut write = Command::new("sh");
    write.args([
        "-c",
        "printf '%s\\n' \"$0\" >$1; chmod +x $1",
        &script,
        name,
    ]);
    assert!(write.current_dir(&directory).status().unwrap().success());
    directory
}

fn ours() -> TempDir {
    qemu("qemu-system-devfile", "11.1.4", "virtio-devfile-pci")
}

/// Returns "verdict: found: fix" for the last finding of a check.
fn finding(directory: &TempDir, arguments: &[&str], check: &str) -> String {
    let mut doctor = command();
    doctor.args(["doctor", "--json"]).args(arguments);
    doctor.current_dir(directory).env("PATH", directory.path());
    let output = doctor.output().unwrap();
    let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let failed = findings
        .iter()
        .any(|finding| finding["verdict"] == "failure");
    assert_eq!(output.status.code(), Some(failed.into()));
    let mut findings = findings.iter();
    let found = findings.rfind(|finding| finding["check"].as_str().unwrap().starts_with(check));
    let parts = ["verdict", "found", "fix"].map(|key| found.unwrap()[key].as_str());
    Vec::from_iter(parts.into_iter().flatten()).join(": ")
}

#[track_caller]
fn assert_begins(text: String, start: &str) {
    assert!(text.starts_with(start), "{text}");
}

#[test]
fn qemu_is_judged_by_its_version_and_its_devices() {
    let stock =
        |version, device| finding(&qemu("qemu-system-x86_64", version, device), &[], "QEMU");
    assert_eq!(
        finding(&ours(), &[], "QEMU's device"),
        "ok: it has virtio-devfile"
    );
    assert_begins(
        stock("7.1.94", DISK),
        "failure: qemu-system-x86_64 is version 7.1.94, and 7.2 or later is needed: install",
    );
    assert_begins(
        stock("11.1.0", "e1000"),
        "failure: qemu-system-x86_64 has neither",
    );
    assert_begins(
        stock("", "e1000"),
        "failure: qemu-system-x86_64 is not a QEMU",
    );
    assert_begins(
        finding(&ours(), &["--qemu=./absent"], "QEMU"),
        "failure: cannot run ./absent",
    );
}

#[test]
fn the_options_suit_the_qemu() {
    let options = |version, device, arguments| {
        finding(
            &qemu("qemu-system-x86_64", version, device),
            arguments,
            "QEMU's options",
        )
    };
    let disk = format!("-device {DISK},num-queues=3,queue-size=512,chardev=devfile");
    for (version, reconnect) in [
        ("7.2.22 (Debian 1:7.2)", "reconnect=1"),
        ("9.1.3", "reconnect=1"),
        ("9.2.0", "reconnect-ms=500"),
        ("11.1.0", "reconnect-ms=500"),
    ] {
        let lines = options(version, DISK, &[]);
        assert!(
            lines.ends_with(&format!("=SOCKET,{reconnect} \\\n{disk}")),
            "{lines}"
        );
    }
    let lines = options("11.1.0", "virtio-devfile-pci", &["--socket-path=a, $b"]);
    let end = "path='a,, $b',reconnect-ms=500 \\\n-device virtio-devfile-pci,chardev=devfile";
    assert!(lines.ends_with(end), "{lines}");
}

#[test]
fn a_device_is_judged_as_the_daemon_would() {
    let directory = ours();
    let device = |device: &str| finding(&directory, &["--device", device], "nodes");
    assert_begins(device("/dev/zero"), "ok: /dev/zero has the spec \"mem\"");
    assert_begins(
        device("absent"),
        "failure: absent: no such device node: check",
    );
    assert_begins(
        device("/dev/ptmx"),
        "failure: /dev/ptmx: unknown class of device: name",
    );
    assert_begins(device("usb:0000:0000"), "failure: usb:0000:0000: no node");
    assert_begins(
        finding(&directory, &["--spec=absent"], "specs"),
        "failure: absent",
    );
}

#[test]
fn a_socket_path_is_judged_and_not_created() {
    let directory = ours();
    let socket = |path: &str| finding(&directory, &["--socket-path", path], "socket");
    assert_eq!(socket("s"), "ok: this user may create s");
    assert!(!directory.path().join("s").exists());
    assert_eq!(socket("no/s"), "ok: this user may create no/s");
    assert!(!directory.path().join("no").exists());
    assert!(socket("qemu-system-devfile/s").contains("a file is in the way"));
    assert!(socket("qemu-system-devfile").contains("not a socket"));
    assert!(socket(&"s".repeat(108)).contains("too long"));
}

#[test]
fn the_kvm_extension_is_optional() {
    // Either finding is correct, depending on this machine's KVM. The nested tests cover a KVM with
    // the extension.
    let finding = finding(&ours(), &[], "KVM extension");
    let lacking = finding.starts_with("note:") && finding.contains("calls go through the relay");
    assert!(
        lacking || finding.starts_with("ok: KVM has it"),
        "{finding}"
    );
}
