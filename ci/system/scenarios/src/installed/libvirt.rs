// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests a domain's life cycle under a real libvirtd, which runs as the system instance in a
//! container.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use devfile_harness::Harness;
use xtask::checkout;
use xtask::cmd::Run;
use xtask::package::Packages;
use xtask::setup::layers::Layers;

use super::container::Container;
use super::port::{KERNEL_ARGS, Port};

const TIMEOUT: Duration = Duration::from_secs(60);
const DOMAIN: &str = include_str!("domain.xml");

/// The packages that a libvirt host has beside ours, from this machine's release of Debian.
pub const USUAL_HOST: &[&str] = &[
    "apparmor",
    "libvirt-daemon-system",
    "procps",
    "python3-minimal",
    "qemu-system-x86",
];
/// The packages of a libvirt host with Debian's own QEMU, from the VMs' release of Debian.
const UNPATCHED_HOST: &[&str] = &[
    "libvirt-clients",
    "libvirt-daemon",
    "libvirt-daemon-driver-qemu",
    "qemu-system-common/trixie-backports",
    "qemu-system-data/trixie-backports",
    "qemu-system-x86/trixie-backports",
    "seabios/trixie-backports",
];

/// Starts libvirtd and defines the domain. The kernel and initramfs are copied because libvirt
/// changes their owner to QEMU's user.
const START_LIBVIRT: &str = "
mkdir -p /var/lib/libvirt/boot
cp /srv/kernel /srv/initramfs /var/lib/libvirt/boot
printf 'namespaces = []\ncgroup_controllers = []\nremember_owner = 0\n' >>/etc/libvirt/qemu.conf
virtlogd --daemon
libvirtd --daemon
virsh define /domain.xml";

const ATTACH: &str = "vhost-devfile libvirt attach guest --device /dev/ttyUSB0 --device /dev/zero";
const DEFINITION: &str = "virsh dumpxml --inactive --security-info guest";

const MAP_ZERO: &str = "until test -e /dev/devfile/zero; do sleep 0.1; done; { python3 -c \
    'import mmap; print(mmap.mmap(3, 4096)[0])' 3<>/dev/devfile/zero 2>&1 || true; } | tail -n 1";

/// Checks that `attach` keeps a VNC password. libvirt leaves passwords out of the XML unless asked
/// for them, so dumping and redefining a domain can lose them.
const KEEP_PASSWORD: &str = "
sed -e s/guest/other/ -e \"s/type='vnc'/& passwd='secret'/\" /domain.xml | virsh -q define /dev/stdin
vhost-devfile libvirt attach other --device /dev/null
virsh dumpxml --security-info other | grep passwd=
virsh undefine other";

/// Compiles a domain's profile as libvirt would write it, without loading it. The `include` line
/// that is added first is the one that the documentation asks of Debian 12's users.
const PARSE_APPARMOR: &str = "
cd /etc/apparmor.d
grep -q 'abstractions/libvirt-qemu.d' abstractions/libvirt-qemu ||
    echo 'include if exists <abstractions/libvirt-qemu.d>' >>local/abstractions/libvirt-qemu
apparmor_parser --preprocess libvirt/TEMPLATE.qemu | grep -c virtio-devfile/bin
apparmor_parser --skip-kernel-load --skip-cache libvirt/TEMPLATE.qemu";

/// Connects to the domain's socket from another process of the user that every QEMU runs as, and
/// prints what arrives before the connection is closed.
const CONNECT_AS_ANOTHER_PROCESS: &str = r#"setpriv --reuid libvirt-qemu python3 -c '
import glob, socket
peer = socket.socket(socket.AF_UNIX)
peer.settimeout(60)
peer.connect(*glob.glob("/run/virtio-devfile/*.sock"))
print(peer.recv(1))'"#;

pub fn lifecycle(harness: &Harness) -> Result<()> {
    let built = Packages::build(&harness.work)?;
    let debs = [built.daemon.as_path(), &built.qemu];
    let layers = Layers::minimal()?.with(&[], &debs)?.with(USUAL_HOST, &[])?;
    with_domain(harness, &layers, &debs, "q35", |host, guest| {
        host.expect(PARSE_APPARMOR, "1")?;
        host.sh(KEEP_PASSWORD)?;
        host.sh(ATTACH)?;
        let attached = host.sh(DEFINITION)?;
        host.expect(ATTACH, "guest: nothing to change")?;
        host.expect(DEFINITION, &attached)?;
        let list = "guest\t/dev/ttyUSB0\nguest\t/dev/zero";
        host.expect("vhost-devfile libvirt list", list)?;

        host.sh("virsh start guest")?;
        let boot = guest.opened()?;
        guest.expect("stty -F /dev/devfile/ttyUSB0 57600", "")?;
        host.expect("stty -F /dev/ttyUSB0 speed", "57600")?;
        guest.expect(MAP_ZERO, "0")?;
        host.sh("grep -q '^Seccomp:.2' /proc/$(cat /run/libvirt/qemu/guest.pid)/status")?;

        host.expect(
            "stat -c '%U %a' /run/virtio-devfile/*.sock",
            "libvirt-qemu 600",
        )?;
        host.expect(CONNECT_AS_ANOTHER_PROCESS, "b''")?;
        host.sh("grep \"not the domain's QEMU\" /var/log/libvirt/qemu/guest-devfile.log")?;

        // The pid file names the process that owns the domain's socket, whose only child is the
        // daemon.
        host.sh("kill -KILL $(ps -o pid= --ppid $(cat /run/virtio-devfile/*.pid))")?;
        ensure!(guest.opened()? == boot, "the guest went with its daemon");

        // `virsh reboot` presses the power button. Once the guest has powered off, libvirt resets
        // it.
        host.sh("virsh reboot guest")?;
        guest.send("busybox poweroff -f")?;
        ensure!(guest.opened()? != boot, "the guest has not rebooted");
        guest.expect(MAP_ZERO, "0")
    })
}

pub fn unpatched_qemu(harness: &Harness) -> Result<()> {
    let built = Packages::build(&harness.work)?;
    let debs = [built.daemon.as_path()];
    let layers = Layers::of_vms(&harness.artifacts.root)?.with(UNPATCHED_HOST, &debs)?;
    with_domain(harness, &layers, &debs, "pc", |host, guest| {
        host.expect("qemu-system-x86_64 -device help | sed -n /devfile/p", "")?;
        host.sh(&format!("{ATTACH} --unpatched-qemu"))?;
        host.sh("virsh start guest")?;
        let qemu = "readlink /proc/$(cat /run/libvirt/qemu/guest.pid)/exe";
        host.expect(qemu, "/usr/bin/qemu-system-x86_64")?;
        let boot = guest.opened()?;
        guest.expect("stty -F /dev/devfile/ttyUSB0 57600", "")?;
        host.expect("stty -F /dev/ttyUSB0 speed", "57600")?;

        guest.expect(MAP_ZERO, "OSError: [Errno 19] No such device")?;
        guest.expect("dmesg | grep -c 'use a QEMU that has the device'", "1")?;
        guest.expect("head -c 1000000 /dev/devfile/zero | wc -c", "1000000")?;

        // With unpatched QEMU's device, a pause and a reset look the same to the daemon.
        host.sh("virsh suspend guest; virsh resume guest")?;
        guest.expect("echo still open", "still open")?;
        host.sh("virsh reset guest")?;
        ensure!(guest.opened()? != boot, "the guest has not rebooted");
        guest.expect("echo no old read took this", "no old read took this")
    })
}

/// Defines a domain, runs `body`, which attaches and starts it, and checks that destroying and
/// detaching leave nothing behind.
fn with_domain(
    harness: &Harness,
    layers: &Layers,
    debs: &[&Path],
    machine: &str,
    body: impl FnOnce(&Container, &Port) -> Result<()>,
) -> Result<()> {
    let product = harness.artifacts.product()?;
    let payload = harness.work.join("payload");
    let mut copy = Command::new("cp");
    copy.arg("-r").args([&product.modules, &payload]).run()?;
    symlink("port-shell", payload.join("init"))?;
    let (guest, mut binds) = Port::prepare(harness, &payload)?;

    let domain = harness.work.join("domain.xml");
    let text = DOMAIN.replace("@MACHINE@", machine);
    checkout::write(&domain, text.replace("@KERNEL_ARGS@", KERNEL_ARGS))?;
    binds.push((domain, "/domain.xml".into()));

    let host = Container::start(harness, "host", layers, debs, &binds)?;
    let result = (|| {
        host.sh(START_LIBVIRT)?;
        let original = host.sh(DEFINITION)?;
        body(&host, &guest)?;

        host.sh("virsh destroy guest")?;
        host.expect("ls /run/virtio-devfile | sed -nE '/sock|pid/p'", "")?;
        harness.deadline.until("the daemon to end", TIMEOUT, || {
            let processes = host.sh("ps -e -o comm=")?;
            Ok(!processes.contains("vhost-devfile"))
        })?;
        host.sh("vhost-devfile libvirt detach guest")?;
        host.expect(DEFINITION, &original)
    })();
    host.conclude("/var/log/libvirt/qemu/*.log", result)
}
