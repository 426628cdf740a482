// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs the README's commands as it has them, with Debian's libvirt and QEMU.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::{Context, Result};
use devfile_harness::Harness;
use xtask::checkout;
use xtask::package::{APT_INSTALL, Packages};
use xtask::setup::layers::Layers;
use xtask::setup::modules;

use super::container::Container;
use super::host::{BOOT, Host};
use super::libvirt::set_speed;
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

/// Runs `script` in the VMs' root, and returns a tree of the added files. It runs in a container on
/// this machine, which is much faster than a guest. So `sudo` and `ssh` only run their command, and
/// `uname` gives the guest's kernel release.
fn in_guest(harness: &Harness, layers: &Layers, script: &str) -> Result<PathBuf> {
    let system = Container::start(harness, "guest", layers, &[], &[])?;
    system.sh(&format!(
        r#"mkdir /tmp/bin; cd /tmp/bin
        printf '#!/bin/sh\nexec "$@"\n' >sudo
        printf '#!/bin/sh\nshift; cd; exec sh -c "$*"\n' >ssh
        printf '#!/bin/sh\n[ "$1" = -r ] && echo {} || exec /bin/uname "$@"\n' >uname
        chmod +x *; PATH=$PWD:$PATH; export MAKEFLAGS=-j$(nproc)
        cd /srv
        {script}"#,
        harness.artifacts.root.release,
    ))?;
    system.stop()
}

/// The commands that lead from a clone to a serial port in a running guest.
pub fn three_commands(harness: &Harness) -> Result<()> {
    // `cargo xtask install` builds on this machine, and installs in the host's container.
    let built = Packages::build(&harness.work.join("guest/upper/srv/target/debian"))?;
    let daemon = harness.work.join("host/upper/root/daemon.deb");
    checkout::copy(&built.daemon, &daemon)?;
    let cargo = format!(
        "cargo() {{ test \"$*\" = 'xtask install'; {} /root/daemon.deb; }}",
        APT_INSTALL.join(" ")
    );
    let install = format!("{cargo}\n{}", command("cargo xtask install")?);
    let attach = command("sudo vhost-devfile libvirt attach")?.replace(" work ", " guest ");

    // The guest's command comes first here, as its disk is made from the result.
    let layers =
        Layers::of_vms(&harness.artifacts.root)?.with(&[], &[&built.driver, &built.daemon])?;
    let host = Host {
        payload: Some(in_guest(harness, &layers, &command("ssh ")?)?),
        debs: Vec::new(),
        ..Host::usual(&built.daemon)?
    };
    host.run(harness, |host, guest| {
        host.sh(BOOT)?;
        host.sh(&install)?;
        // The package has systemd do this, which the container lacks.
        host.sh("kill -HUP $(cat /run/libvirtd.pid)")?;
        let attach = format!("sudo() {{ \"$@\"; }}\n{attach}");
        host.expect(&attach, "guest: changed, and started again")?;
        guest.opened()?;
        guest.expect("modinfo -n virtio_devfile | grep -c /updates/dkms/", "1")?;
        set_speed(host, guest, 57600)
    })
}

/// The commands for a QEMU that the user starts.
pub fn by_hand(harness: &Harness) -> Result<()> {
    modules::source()?.write_to(&harness.work.join("guest/upper/srv/guest-driver"))?;
    let layers = Layers::of_vms(&harness.artifacts.root)?;
    let payload = in_guest(harness, &layers, &command("make -C guest-driver")?)?;
    symlink("port-shell", payload.join("init"))?;
    let (guest, binds) = Port::prepare(harness, &payload)?;

    let built = Packages::build(&harness.work)?;
    let Host { layers, debs, .. } = Host::usual(&built.daemon)?;
    let host = Container::start(harness, "host", &layers, &debs, &binds)?;
    let daemon = command("vhost-devfile --socket-path")?;
    let qemu = command("qemu-system-x86_64")?
        .replace("-accel kvm", "-accel tcg,thread=multi")
        .replace("...", &format!("{REST_OF_QEMU} '{KERNEL_ARGS}'"));
    let result = (|| {
        host.spawn(&format!("{daemon} 2>/tmp/daemon.log"))?;
        host.spawn(&format!("{qemu} 2>/tmp/qemu.log"))?;
        // Only udev loads the driver, so this also checks that `make install` has run depmod.
        guest.opened()?;
        set_speed(&host, &guest, 57600)
    })();
    host.conclude("/tmp/*.log", result)
}
