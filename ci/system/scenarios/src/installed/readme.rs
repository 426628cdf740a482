// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs the README's commands for a guest and for a device on the host, as the README has them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::{Context, Result};
use devfile_harness::Harness;
use xtask::checkout;
use xtask::package::Packages;
use xtask::setup::layers::Layers;
use xtask::setup::modules;

use super::container::Container;
use super::port::{KERNEL_ARGS, Port};

/// The QEMU options that the README abbreviates as `...`.
const REST_OF_QEMU: &str = "-nodefaults -display none -M q35 -smp 1,maxcpus=2 \
    -serial file:/tmp/console.log -kernel /srv/kernel -initrd /srv/initramfs \
    -drive if=virtio,format=raw,readonly=on,file=/srv/root.img \
    -drive if=virtio,format=raw,readonly=on,file=/srv/payload.img -append";

/// The README's first command that starts with `start`.
fn command(start: &str) -> Result<String> {
    let text = fs::read_to_string(checkout::top().join("README.md"))?.replace("\\\n", "");
    let found = text.lines().find(|line| line.starts_with(start));
    Ok(found
        .with_context(|| format!("the README has no `{start}`"))?
        .to_owned())
}

/// Runs the README's `make` in the VMs' root, and returns a tree of the added files. It runs in a
/// container on this machine, which is much faster than a guest, so a fake `uname` gives the
/// guest's kernel release.
fn install_driver(harness: &Harness) -> Result<PathBuf> {
    let root = &harness.artifacts.root;
    modules::source()?.write_to(&harness.work.join("guest/upper/srv/guest-driver"))?;
    let system = Container::start(harness, "guest", &Layers::of_vms(root)?, &[], &[])?;
    system.sh(&format!(
        r#"mkdir /tmp/bin; cd /tmp/bin
        printf '#!/bin/sh\nexec "$@"\n' >sudo
        printf '#!/bin/sh\n[ "$1" = -r ] && echo {} || exec /bin/uname "$@"\n' >uname
        chmod +x *; PATH=$PWD:$PATH; export MAKEFLAGS=-j$(nproc)
        cd /srv
        {}"#,
        root.release,
        command("make -C guest-driver")?
    ))?;
    system.stop()
}

pub fn run(harness: &Harness) -> Result<()> {
    let payload = install_driver(harness)?;
    symlink("port-shell", payload.join("init"))?;
    let (guest, binds) = Port::prepare(harness, &payload)?;

    let built = Packages::build(&harness.work)?;
    let debs = [built.daemon.as_path(), &built.qemu];
    let layers = Layers::minimal()?.with(&[], &debs)?;
    let host = Container::start(harness, "host", &layers, &debs, &binds)?;
    let daemon =
        command("cargo run --release --")?.replace("cargo run --release --", "vhost-devfile");
    let qemu = command("qemu-system-x86_64")?
        .replace("qemu-system-x86_64", "qemu-system-devfile")
        .replace("-accel kvm", "-accel tcg,thread=multi")
        .replace("...", &format!("{REST_OF_QEMU} '{KERNEL_ARGS}'"));
    let result = (|| {
        host.spawn(&format!("{daemon} 2>/tmp/daemon.log"))?;
        host.spawn(&format!("{qemu} 2>/tmp/qemu.log"))?;
        // Only udev loads the driver, so this also checks that `make install` has run depmod.
        guest.opened()?;
        guest.expect("stty -F /dev/devfile/ttyUSB0 57600", "")?;
        host.expect("stty -F /dev/ttyUSB0 speed", "57600")
    })();
    host.conclude("/tmp/*.log", result)
}
