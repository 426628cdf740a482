// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! What a VM needs to host other VMs: a virtual CPU with SVM, KVM's modules, and a disk that holds
//! QEMU with its libraries and firmware.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::vm::{EMULATED_CPU, has_kvm, option_value};
use crate::checkout;
use crate::cmd::Run;
use crate::command;
use crate::setup::Artifacts;

/// The paths, within the hosting VM, of the kernel and the initramfs for its inner VMs.
pub const KERNEL: &str = "/srv/vmlinux";
pub const INITRAMFS: &str = "/srv/initramfs.cpio";

const FIRMWARE: &[&str] = &[
    "/usr/share/seabios/bios-256k.bin",
    "/usr/share/qemu/kvmvapic.bin",
    "/usr/share/qemu/linuxboot_dma.bin",
    "/usr/share/qemu/pvh.bin",
];

const QEMU_WRAPPER: &str = r#"#!/bin/sh
exec /srv/ld-linux-x86-64.so.2 --library-path /srv /srv/qemu -L /srv "$@"
"#;

/// Mounts the disk at /srv, and installs its QEMU.
pub const INSTALL: &str = r#"mount -t erofs -o ro "/dev/$(ls /sys/bus/pci/devices/0000:00:12.0/virtio*/block)" /srv
install -D /srv/wrapper /usr/local/bin/qemu-system-x86_64"#;

pub const LOAD_STOCK_KVM: &str = "modprobe kvm_amd || modprobe kvm_intel";

/// Returns a script that loads KVM from the modules in `dir`.
pub fn load_kvm(dir: &str) -> String {
    format!(
        r#"if grep -qw svm /proc/cpuinfo; then vendor=amd; else vendor=intel; fi
        for module in {dir}/kvm.ko {dir}/kvm-$vendor.ko; do
            for other in $(modinfo -F depends $module | tr , ' '); do
                [ $other = kvm ] || modprobe $other
            done
            insmod $module
        done"#
    )
}

/// Makes the disk in `work`, with each of the `extras` as a directory of that name. Returns the
/// arguments for the VM's QEMU.
pub fn make(artifacts: &Artifacts, work: &Path, extras: &[(&str, PathBuf)]) -> Result<Vec<String>> {
    let dir = tempfile::tempdir_in(work)?;
    let tree = dir.path();
    checkout::copy(&artifacts.qemu, &tree.join("qemu"))?;
    let libraries = Command::new("ldd").arg(&artifacts.qemu).read()?;
    let libraries = libraries.split_whitespace().filter(|w| w.starts_with('/'));
    let files = libraries.chain(FIRMWARE.iter().copied()).map(Path::new);
    for file in files.chain([&*artifacts.boot.kernel, &*artifacts.boot.initramfs]) {
        fs::copy(file, tree.join(file.file_name().unwrap_or_default()))?;
    }
    for (name, extra) in extras {
        command!("cp -r {extra} {tree}/{name}").run()?;
    }
    fs::write(tree.join("wrapper"), QEMU_WRAPPER)?;
    command!("chmod -R 755 {tree}").run()?;
    let file = option_value(&artifacts.root.make_image(tree, work, "nesting.img")?);

    let mut args = vec![
        "-drive".into(),
        format!("if=none,id=nesting,format=raw,readonly=on,file={file}"),
        "-device".into(),
        "virtio-blk-pci,drive=nesting,addr=12.0".into(),
    ];
    if !has_kvm() {
        args.extend(["-cpu".into(), format!("{EMULATED_CPU},+svm,+npt")]);
    }
    Ok(args)
}
