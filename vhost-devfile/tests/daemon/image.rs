// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `driver-vm build`, on a fake root file system whose modules have only a `.modinfo` section.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::support::command;

const MODULES: &str = "root/lib/modules/1.0-test";

pub struct FakeSystem(pub TempDir);

impl FakeSystem {
    pub fn new() -> Self {
        let system = Self::without_link();
        system.install("virtio_devfile_link", &[]);
        system
    }

    fn without_link() -> Self {
        let system = Self(TempDir::new().unwrap());
        system.append("root/boot/vmlinuz-1.0-test", "the kernel");
        system.append(&format!("{MODULES}/modules.dep"), "");
        system.append(&format!("{MODULES}/modules.alias"), "");
        system.append(
            &format!("{MODULES}/modules.builtin"),
            "kernel/in-built.ko\n",
        );
        system
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn append(&self, name: &str, text: &str) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let file = fs::File::options().create(true).append(true).open(path);
        file.unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn install(&self, name: &str, info: &[&str]) {
        let path = self.path(&format!("{MODULES}/{name}.ko"));
        assemble(&path, info);
        assert!(Command::new("gzip").arg(path).status().unwrap().success());
        let line = format!("{name}.ko.gz:\n");
        self.append(&format!("{MODULES}/modules.dep"), &line);
    }

    /// Returns the log, as an error if the build failed.
    pub fn build(&self, arguments: &[&str]) -> Result<String, String> {
        let mut build = command();
        build.args(["driver-vm", "build", "--root", "root", "image"]);
        let output = build.args(arguments).current_dir(&self.0).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(self.path("image").exists(), output.status.success());
        output.status.success().then(|| log.clone()).ok_or(log)
    }

    fn load_order(&self, arguments: &[&str]) -> String {
        let log = self.build(arguments).unwrap();
        log.rsplit("modules ").next().unwrap().trim().to_owned()
    }

    fn initramfs_has(&self, text: &str) -> bool {
        let bytes = fs::read(self.path("image/initramfs")).unwrap();
        String::from_utf8_lossy(&bytes).contains(text)
    }
}

fn assemble(path: &Path, info: &[&str]) {
    let mut assembler = Command::new("as");
    let assembler = assembler.arg("-o").arg(path).stdin(Stdio::piped());
    let mut assembler = assembler.spawn().unwrap();
    let strings = info.join("\\0");
    let source = format!(".section .modinfo\n.asciz \"{strings}\"\n");
    let stdin = assembler.stdin.take();
    stdin.unwrap().write_all(source.as_bytes()).unwrap();
    assert!(assembler.wait().unwrap().success());
}

#[track_caller]
fn assert_refused(system: &FakeSystem, arguments: &[&str], words: &str) {
    let log = system.build(arguments).unwrap_err();
    assert!(log.contains(words), "{log}");
}

#[test]
fn modules_follow_what_they_need_or_want() {
    let system = FakeSystem::new();
    let wants = "softdep=pre: by-alias absent post: plug-in";
    system.install("top", &["depends=bus-core,in_built"]);
    system.install("bus-core", &["depends=", wants]);
    system.install("helper", &[]);
    system.install("plug-in", &["depends=top"]);
    system.install("unused", &[]);
    let alias = "alias by_alias helper\n";
    system.append(&format!("{MODULES}/modules.alias"), alias);
    assert_eq!(
        system.load_order(&["top", "in-built", "bus_core"]),
        "helper bus_core top plug_in virtio_devfile_link"
    );
}

#[test]
fn a_usb_driver_brings_the_controller() {
    let system = FakeSystem::new();
    system.install("usbcore", &[]);
    system.install("xhci-pci", &["depends=usbcore"]);
    system.install("gadget", &["depends=usbcore"]);
    let load_order = system.load_order(&["gadget"]);
    assert_eq!(load_order, "usbcore gadget xhci_pci virtio_devfile_link");
}

#[test]
fn parameters_reach_a_module_that_another_brings_in() {
    let system = FakeSystem::new();
    system.install("top", &["depends=core"]);
    system.install("core", &[]);
    system.build(&["top", "core colour=mauve size=2"]).unwrap();
    assert!(system.initramfs_has("colour=mauve size=2"));
}

#[test]
fn firmware_is_taken_if_declared_or_named_and_missed_aloud() {
    let system = FakeSystem::new();
    system.install("top", &["firmware=maker/a.bin", "firmware=maker/gone.bin"]);
    system.append("root/lib/firmware/maker/a.bin.xz", "declared-blob");
    system.append("root/lib/firmware/updates/b-1.bin", "named-blob");
    system.append("root/lib/firmware/maker/c.bin", "other-blob");
    let log = system.build(&["top", "--firmware", "b-*.bin"]).unwrap();
    assert!(log.contains("1 of its 2") && log.contains("maker/gone.bin"));
    assert!(system.initramfs_has("lib/firmware/maker/a.bin.xz\0"));
    assert!(system.initramfs_has("declared-blob"));
    assert!(system.initramfs_has("named-blob"));
    assert!(!system.initramfs_has("other-blob"));
}

#[test]
fn mistakes_are_refused_with_the_way_out() {
    let system = FakeSystem::new();
    system.install("ftdi_sio", &[]);
    system.install("orphan", &["depends=lost"]);
    assemble(&system.path("old.ko"), &["vermagic=0.9 SMP"]);
    system.append("text.ko", "text");
    assert_refused(&system, &["ftdi"], "did you mean ftdi_sio?");
    assert_refused(&system, &["nonesuch"], "1.0-test has no such module");
    assert_refused(&system, &["orphan"], "needed by orphan: lost:");
    assert_refused(&system, &["old.ko"], "built for Linux 0.9");
    assert_refused(&system, &["text.ko"], "not a kernel module");
    assert_refused(&system, &["in_built x=1"], "--kernel-arg in_built.");
    assert_refused(&system, &["--release=2.0"], "with one of 1.0-test");
    assert_refused(&system, &["--kernel=gone"], "gone: cannot read the kernel");
    assert_refused(&system, &["--firmware=gone"], "--firmware gone: no such");
}

#[test]
fn a_missing_link_module_can_be_given_by_path() {
    let system = FakeSystem::without_link();
    assert_refused(&system, &[], "add the path of virtio_devfile_link.ko");
    let file = "virtio_devfile_link.ko";
    assemble(&system.path(file), &["vermagic=1.0-test SMP"]);
    assert_eq!(system.load_order(&[file]), "virtio_devfile_link");
}
