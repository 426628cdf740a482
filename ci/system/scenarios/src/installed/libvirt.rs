// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests a domain's life cycle under a real libvirtd.

use anyhow::{Context, Result, ensure};
use devfile_harness::Harness;
use xtask::package::Packages;
use xtask::setup::layers::Layers;

use super::container::Container;
use super::host::{self, BOOT, DEFINITION, Host, USUAL_HOST};
use super::port::Port;

/// A domain to which the first release has attached devices with `--unpatched-qemu`.
const RELEASED: &str =
    include_str!("../../../../../vhost-devfile/tests/daemon/released/unpatched-qemu.xml");

/// The packages of a host with the newest libvirt and QEMU that Debian has.
const NEWEST_HOST: &[&str] = &[
    "libvirt-clients",
    "libvirt-daemon",
    "libvirt-daemon-driver-qemu",
    "qemu-system-common/trixie-backports",
    "qemu-system-data/trixie-backports",
    "qemu-system-x86/trixie-backports",
    "seabios/trixie-backports",
];

/// The packages of a host with Debian 13's own libvirt and QEMU.
const TRIXIE_HOST: &[&str] = &[
    // Our QEMU needs this if it was linked on Debian 12.
    "libaio1/bookworm",
    "libvirt-clients",
    "libvirt-daemon",
    "libvirt-daemon-driver-qemu",
    "qemu-system-x86",
];

const ATTACH: &str = "vhost-devfile libvirt attach guest --device /dev/ttyUSB0 --device /dev/zero";
const DETACH: &str = "vhost-devfile libvirt detach guest";

const EMULATOR: &str = "readlink /proc/$(cat /run/libvirt/qemu/guest.pid)/exe";

const SHARED_MEMORY: &str =
    "<memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>";

/// An internal snapshot needs a qcow2 disk to store the memory in.
const SNAPSHOT_DISK: &str = "<disk type='file'><driver name='qemu' type='qcow2'/>\
    <source file='/var/lib/libvirt/images/disk'/><target dev='vdc' bus='virtio'/></disk>";

/// Succeeds once the guest's driver is connected to a daemon that offers it nothing.
const AWAIT_NO_NODES: &str = "until vhost-devfile status --interval 0.1 /run/virtio-devfile |
    grep 'offered no node'; do sleep 0.2; done";

const MAP_ZERO: &str = "until test -e /dev/devfile/zero; do sleep 0.1; done; { python3 -c \
    'import mmap; print(mmap.mmap(3, 4096)[0])' 3<>/dev/devfile/zero 2>&1 || true; } | tail -n 1";

/// Checks that `attach` keeps a VNC password. libvirt leaves passwords out of the XML unless asked
/// for them, so dumping and redefining a domain can lose them.
const KEEP_PASSWORD: &str = "
sed -e s/guest/other/ -e \"s/type='vnc'/& passwd='secret'/\" /domain.xml | virsh -q define /dev/stdin
vhost-devfile libvirt attach other --device /dev/null
virsh dumpxml --security-info other | grep passwd=
virsh undefine other";

/// Compiles a domain's profile as libvirt would write it, without loading it, and counts the rules
/// for our sockets.
const PARSE_APPARMOR: &str = "
cd /etc/apparmor.d
apparmor_parser --preprocess libvirt/TEMPLATE.qemu | grep -c /run/virtio-devfile/
apparmor_parser --skip-kernel-load --skip-cache libvirt/TEMPLATE.qemu";

/// Connects to the domain's socket from another process of the user that every QEMU runs as, and
/// prints what arrives before the connection is closed.
const CONNECT_AS_ANOTHER_PROCESS: &str = r#"setpriv --reuid libvirt-qemu python3 -c '
import glob, socket
peer = socket.socket(socket.AF_UNIX)
peer.settimeout(60)
peer.connect(*glob.glob("/run/virtio-devfile/*.sock"))
print(peer.recv(1))'"#;

/// Checks that an ioctl reaches the real port.
pub fn set_speed(host: &Container, guest: &Port, speed: u32) -> Result<()> {
    guest.expect(&format!("stty -F /dev/devfile/ttyUSB0 {speed}"), "")?;
    host.expect("stty -F /dev/ttyUSB0 speed", &speed.to_string())
}

/// Runs `script`, after which the guest must open its port again without having rebooted.
fn replug(host: &Container, guest: &Port, boot: &str, script: &str) -> Result<()> {
    host.sh(script)?;
    let now = guest
        .opened()
        .with_context(|| format!("after `{script}`"))?;
    ensure!(now == boot, "the guest has rebooted at `{script}`");
    guest.expect("echo here", "here")
}

pub fn lifecycle(harness: &Harness) -> Result<()> {
    let built = Packages::build(&harness.work)?;
    Host::usual(&built.daemon)?.run(harness, |host, guest| {
        host.sh(KEEP_PASSWORD)?;
        host.expect(ATTACH, "guest: changed, from its next start on")?;
        host.expect(PARSE_APPARMOR, "1")?;
        let attached = host.sh(DEFINITION)?;
        host.expect(ATTACH, "guest: nothing to change")?;
        host.expect(DEFINITION, &attached)?;
        let list = "guest\t/dev/ttyUSB0\nguest\t/dev/zero";
        host.expect("vhost-devfile libvirt list", list)?;

        host.sh("virsh start guest")?;
        let boot = guest.opened()?;
        host.expect(EMULATOR, "/usr/bin/qemu-system-x86_64")?;
        set_speed(host, guest, 57600)?;
        host.expect(ATTACH, "guest: nothing to change")?;

        host.expect(
            "stat -c '%U %a' /run/virtio-devfile/*.sock",
            "libvirt-qemu 600",
        )?;
        host.expect(CONNECT_AS_ANOTHER_PROCESS, "b''")?;
        host.sh("grep \"not the domain's QEMU\" /var/log/libvirt/qemu/guest-devfile.log")?;

        // The pid file names the process that owns the domain's socket, whose only child is the
        // daemon.
        let kill = "kill -KILL $(ps -o pid= --ppid $(cat /run/virtio-devfile/*.pid))";
        replug(host, guest, &boot, kill)?;

        host.sh("virsh reboot guest")?;
        ensure!(guest.opened()? != boot, "the guest has not rebooted");
        set_speed(host, guest, 19200)
    })
}

pub fn own_device(harness: &Harness) -> Result<()> {
    let (built, qemu) = Packages::build_with_qemu(&harness.work)?;
    let debs = vec![built.daemon.as_path(), &qemu];
    let host = Host {
        layers: Layers::minimal()?.with(&[], &debs)?.with(USUAL_HOST, &[])?,
        debs,
        domain: host::domain("q35"),
        payload: None,
    };
    host.run(harness, |host, guest| {
        host.sh(&format!("{ATTACH} --emulator /usr/bin/qemu-system-devfile"))?;
        host.sh("virsh start guest")?;
        let boot = guest.opened()?;
        guest.expect(MAP_ZERO, "0")?;
        host.sh("grep -q '^Seccomp:.2' /proc/$(cat /run/libvirt/qemu/guest.pid)/status")?;
        replug(
            host,
            guest,
            &boot,
            &format!("{DETACH} --device /dev/zero --replug"),
        )
    })
}

/// A domain that starts with devices can be saved in every way, whatever is attached by then.
pub fn snapshots(harness: &Harness) -> Result<()> {
    let built = Packages::build(&harness.work)?;
    let mut host = Host::usual(&built.daemon)?;
    host.domain = (host.domain).replace("</devices>", &format!("{SNAPSHOT_DISK}</devices>"));
    host.run(harness, |host, guest| {
        host.sh("qemu-img create -f qcow2 /var/lib/libvirt/images/disk 1M")?;
        host.sh(&format!("{ATTACH}; virsh start guest"))?;
        let boot = guest.opened()?;
        guest.expect("echo before >/tmp/state", "")?;
        host.sh("virsh snapshot-create-as guest first")?;
        guest.expect("echo after >/tmp/state", "")?;
        replug(host, guest, &boot, "virsh snapshot-revert guest first")?;
        guest.expect("cat /tmp/state", "before")?;

        host.expect(DETACH, "guest: changed")?;
        host.sh(AWAIT_NO_NODES)?;
        host.sh("virsh managedsave guest; virsh start guest")?;
        host.sh(AWAIT_NO_NODES)?;
        replug(host, guest, &boot, ATTACH)?;
        set_speed(host, guest, 57600)
    })
}

/// A managed save under Debian 13's libvirt, on that release's QEMU and then on ours.
pub fn managed_save(harness: &Harness) -> Result<()> {
    let (built, qemu) = Packages::build_with_qemu(&harness.work)?;
    let debs = vec![built.daemon.as_path(), &qemu];
    let host = Host {
        layers: Layers::of_vms(&harness.artifacts.root)?.with(TRIXIE_HOST, &debs)?,
        debs,
        domain: host::domain("q35"),
        payload: None,
    };
    host.run(harness, |host, guest| {
        for (option, speed) in [
            ("", 57600),
            ("--emulator /usr/bin/qemu-system-devfile", 19200),
        ] {
            host.sh(&format!(
                "if virsh domstate guest | grep running; then virsh destroy guest; fi
                {ATTACH} {option}; virsh start guest"
            ))?;
            let boot = guest.opened()?;
            replug(
                host,
                guest,
                &boot,
                "virsh managedsave guest; virsh start guest",
            )
            .with_context(|| format!("after `attach {option}`"))?;
            set_speed(host, guest, speed)?;
        }
        Ok(())
    })
}

/// Attaches to a running domain, and changes and detaches its devices.
pub fn running(harness: &Harness) -> Result<()> {
    let built = Packages::build(&harness.work)?;
    let mut host = Host::usual(&built.daemon)?;
    host.domain = (host.domain).replace("<os>", &format!("{SHARED_MEMORY}<os>"));
    host.run(harness, |host, guest| {
        host.sh(BOOT)?;
        let said = host.sh(ATTACH)?;
        ensure!(said.contains("Until its next start"), "{said}");
        let boot = guest.opened()?;
        set_speed(host, guest, 57600)?;

        let add = "vhost-devfile libvirt attach guest --device /dev/null";
        let said = host.sh(add)?;
        ensure!(said.contains("give --replug"), "{said}");
        guest.expect("test ! -e /dev/devfile/null", "")?;
        replug(host, guest, &boot, &format!("{add} --replug"))?;

        let save = "virsh save guest /var/lib/libvirt/saved; virsh restore /var/lib/libvirt/saved";
        replug(host, guest, &boot, save)?;
        guest.expect("until test -e /dev/devfile/null; do sleep 0.1; done", "")?;

        host.expect(DETACH, "guest: changed")?;
        host.sh("until ! virsh dumpxml guest | grep vhostuser; do sleep 0.2; done")?;
        replug(host, guest, &boot, ATTACH)
    })
}

/// Installing the package adapts a domain that the first release has stored.
pub fn upgrade(harness: &Harness) -> Result<()> {
    let built = Packages::build(&harness.work)?;
    let debs = vec![built.daemon.as_path()];
    let plain = host::domain("pc");
    let (start, rest) = plain.split_once("<metadata>").context("no <metadata>")?;
    let (_, rest) = rest.split_once("</metadata>").context("no </metadata>")?;
    let (_, added) = RELEASED.split_once("</devices>").context("no <devices>")?;
    let host = Host {
        layers: Layers::of_vms(&harness.artifacts.root)?.with(NEWEST_HOST, &debs)?,
        debs,
        domain: start.to_owned() + &rest.replace("</domain>", added),
        payload: None,
    };
    host.run(harness, |host, guest| {
        host.sh("{ ! virsh start guest 2>&1; } | grep 'libvirt attach guest'")?;
        host.sh(
            "virsh dumpxml guest | sed -e /uuid/d -e s/guest/clone/ | virsh define /dev/stdin",
        )?;
        let install = "dpkg --install /run/debs/*.deb | grep ': changed'";
        host.expect(install, "guest: changed, from its next start on")?;
        host.expect(
            &format!("{ATTACH} --unpatched-qemu"),
            "guest: nothing to change",
        )?;
        host.sh("virsh start guest")?;
        let boot = guest.opened()?;
        set_speed(host, guest, 57600)?;
        guest.expect("head -c 1000000 /dev/devfile/zero | wc -c", "1000000")?;

        host.sh("virsh suspend guest; virsh resume guest")?;
        guest.expect("echo still open", "still open")?;
        host.sh("virsh reset guest")?;
        ensure!(guest.opened()? != boot, "the guest has not rebooted");
        guest.expect("echo no old read took this", "no old read took this")
    })
}
