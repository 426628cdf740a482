// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks that files from the first release still load. Never change these samples: only add ones
//! from later releases. The tests for libvirt use the samples of a domain.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use devfile_testkit::Daemon;
use tempfile::TempDir;

use crate::support::{Served, command, eventually};

fn sample(name: &str) -> String {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/daemon/released");
    directory.join(name).to_str().unwrap().into()
}

#[test]
fn a_configuration_file_and_a_spec_still_load() {
    let (config, spec) = (sample("work.toml"), sample("snd_rawmidi.spec"));
    let served = Served::start(["--config", &config, "--spec", &spec, "--device=/dev/null"]);
    assert_eq!(served.guest().nodes().unwrap().1.len(), 1);
}

#[test]
fn a_relays_configuration_file_still_loads() {
    let directory = TempDir::new().unwrap();
    let link = format!("--link-socket={}/link", directory.path().display());
    // The systemd unit passes this option to every daemon.
    let records = format!("--record-file={}/records", directory.path().display());
    let served = Served::start(["--config", &sample("relay.toml"), &link, &records]);
    served.expect_log("--allow-class");
    served.guest();
}

#[test]
fn an_image_still_runs_and_gets_the_classes_of_its_modules() {
    let image = TempDir::new().unwrap();
    let file = |name| image.path().join(name);
    fs::copy(sample("manifest.json"), file("manifest.json")).unwrap();
    for name in ["kernel", "initramfs"] {
        fs::write(file(name), "").unwrap();
    }
    let qemu = "#!/bin/sh
case $* in
--version) echo QEMU emulator version 11.1.0 ;;
*help) echo '\"virtio-devfile-pci\"' ;;
*) exec sleep 600 ;;
esac";
    fs::write(file("qemu"), qemu).unwrap();
    fs::set_permissions(file("qemu"), PermissionsExt::from_mode(0o755)).unwrap();
    let mut run = command();
    run.args(["driver-vm", "run", "--device=usb:0403:6001"])
        .arg(image.path());
    run.arg("--qemu")
        .arg(file("qemu"))
        .arg("--socket-path")
        .arg(file("socket"));
    let mut daemon = Daemon::spawn(&mut run).unwrap();
    eventually("the classes", || {
        daemon.log().contains("may offer these classes: tty\n")
    });
    daemon.terminate().unwrap();
}
