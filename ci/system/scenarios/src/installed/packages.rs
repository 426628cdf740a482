// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Installs and uses the three Debian packages, in systems that have nothing else of ours.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::Result;
use devfile_harness::Harness;
use xtask::checkout;
use xtask::package::Packages;
use xtask::setup::layers::Layers;

use super::container::Container;
use super::port::{KERNEL_ARGS, Port};

/// The guest boots with systemd, so that the driver is loaded as it would be on Debian.
const SYSTEMD_ARGS: &str = "systemd.unit=port-shell.service systemd.condition_first_boot=0 \
                            systemd.condition_needs_update=0 systemd.show_status=0";
const PORT_SHELL_UNIT: &str = "[Service]\nExecStart=/port-shell\n";

/// Starts the daemon, and QEMU with the features that an ordinary domain uses. A tap is left out,
/// because the container has no network.
const QEMU: &str = "
vhost-devfile --socket-path /run/devfile.sock --device /dev/ttyUSB0 2>/tmp/daemon.log &
exec qemu-system-devfile -nodefaults -display none -accel tcg,thread=multi -smp 1,maxcpus=2 \
    -m 768M -object memory-backend-memfd,id=mem,size=768M,share=on -M q35,memory-backend=mem \
    -sandbox on -vnc unix:/run/vnc,password=on \
    -spice unix=on,addr=/run/spice,disable-ticketing=on \
    -vga qxl -nic user,model=virtio -serial file:/tmp/console.log \
    -drive if=virtio,format=raw,readonly=on,file=/srv/root.img \
    -drive if=virtio,format=raw,readonly=on,file=/srv/payload.img \
    -chardev socket,id=c,path=/run/devfile.sock,reconnect-ms=500 -device virtio-devfile,chardev=c \
    -kernel /srv/kernel -initrd /srv/initramfs -append";

const DOCUMENTS: &str = "
zgrep -q 'socket.-path' /usr/share/man/man1/vhost-devfile.1.gz
zgrep -q 'unpatched' /usr/share/man/man1/vhost-devfile-libvirt-attach.1.gz
test -s /usr/share/zsh/vendor-completions/_vhost-devfile
bash -c '. /usr/share/bash-completion/completions/vhost-devfile
    COMP_WORDS=(vhost-devfile libv) COMP_CWORD=1
    $(complete -p vhost-devfile | grep -o \"_vhost[^ ]*\") vhost-devfile libv vhost-devfile
    echo $COMPREPLY'";

/// Sends a vhost-user `GET_FEATURES` to a socket unit, so that systemd starts a daemon, and prints
/// the length of the answer.
const ACTIVATE: &str = "echo 'device = [\"/dev/null\"]' >/etc/vhost-devfile/t.toml; \
    systemctl start vhost-devfile@t.socket; python3 -c 'import socket, struct; \
    peer = socket.socket(socket.AF_UNIX); peer.settimeout(100); \
    peer.connect(\"/run/virtio-devfile/t.sock\"); peer.send(struct.pack(\"III\", 1, 1, 0)); \
    print(len(peer.recv(20, socket.MSG_WAITALL)))'";

pub fn run(harness: &Harness) -> Result<()> {
    let (built, qemu) = Packages::build_with_qemu(&harness.work)?;
    let debs = [built.daemon.as_path(), &qemu];
    let layers = Layers::minimal()?.with(&[], &debs)?;
    let payload = install_in_guest(harness, &built)?;
    let (guest, binds) = Port::prepare(harness, &payload)?;

    let host = Container::start(harness, "host", &layers, &debs, &binds)?;
    let result = (|| {
        host.expect(DOCUMENTS, "libvirt")?;
        host.sh("qemu-system-devfile -netdev help | grep -x tap")?;
        host.sh("qemu-system-devfile -device help | grep usb-host")?;
        host.sh("qemu-system-devfile -device help | grep usb-redir")?;
        host.spawn(&format!(
            "{QEMU} '{KERNEL_ARGS} {SYSTEMD_ARGS}' 2>/tmp/qemu.log"
        ))?;

        guest.opened()?;
        guest.expect("stty -F /dev/devfile/ttyUSB0 57600", "")?;
        host.expect("stty -F /dev/ttyUSB0 speed", "57600")?;
        guest.expect(
            "modinfo -n virtio_devfile devfile_tty | grep -c /updates/dkms/",
            "2",
        )?;
        guest.expect(ACTIVATE, "20")?;
        let stop = "systemctl stop vhost-devfile@t.socket vhost-devfile@t; \
                    systemctl show --value -p Result vhost-devfile@t";
        guest.expect(stop, "success")?;

        host.sh("dpkg --remove vhost-devfile virtio-devfile-qemu")?;
        // The hook stays until the package is purged, and must succeed without the daemon.
        host.expect(
            "/etc/libvirt/hooks/qemu.d/virtio-devfile d start begin -",
            "",
        )
    })();
    host.conclude("/tmp/*.log", result)
}

/// Installs the driver's package in the VMs' root, and also the daemon's, to test its systemd
/// units. Returns a tree of the added files. DKMS runs in a container on this machine, because it
/// would take a quarter of an hour in an emulated guest.
fn install_in_guest(harness: &Harness, built: &Packages) -> Result<PathBuf> {
    let debs = [built.driver.as_path(), &built.daemon];
    let layers = Layers::of_vms(&harness.artifacts.root)?.with(&[], &debs)?;
    let system = Container::start(harness, "guest", &layers, &debs, &[])?;
    system.sh("dkms status | grep ': installed'")?;
    let tree = system.stop()?;
    symlink("usr/lib/systemd/systemd", tree.join("init"))?;
    checkout::write(
        &tree.join("etc/systemd/system/port-shell.service"),
        PORT_SHELL_UNIT,
    )?;
    Ok(tree)
}
