// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs our libvirt hook and our QEMU under libvirt's own AppArmor profiles. The kernel of an outer
//! VM enforces the profiles.

use anyhow::{Result, ensure};
use devfile_harness::Harness;
use xtask::agent::{Agent, Job};
use xtask::package::Packages;
use xtask::rig::{Config, Mode};
use xtask::setup::layers::Layers;

use super::container::Container;
use super::host::USUAL_HOST;

const EXPORT: &str = "mkdir /kit
cp -rL /etc/apparmor.d /sbin/apparmor_parser /etc/libvirt/hooks/qemu.d/virtio-devfile /kit";

/// Loads the profiles. QEMU's has the rules that libvirt gives every domain, and allows the rig's
/// files in place of the files that libvirt would add for one domain. The daemon needs a profile
/// too, because the kernel lets QEMU use any file that an unconfined process has opened.
const ENFORCE: &str = r#"mount -t securityfs none /sys/kernel/security
cp -r /srv/kit/apparmor.d /etc
cp /srv/kit/apparmor_parser /usr/sbin
install -D -t /etc/libvirt/hooks/qemu.d /srv/kit/virtio-devfile
cat >/etc/apparmor.d/domain <<END
include <tunables/global>
profile domain flags=(attach_disconnected) {
  include <abstractions/libvirt-qemu>
  include <abstractions/libvirt-qemu.d>
  /srv/** rmix,
  /dev/vport* rw,
  /dev/vd* rk,
  /{run,tmp}/** rwk,
  /proc/** r,
  /sys/** r,
}
profile daemon /**/vhost-devfile flags=(attach_disconnected) {
  capability, file, mount, network, pivot_root, ptrace, signal, umount, unix,
}
END
apparmor_parser --skip-cache --replace /etc/apparmor.d/{domain,usr.sbin.libvirtd}
sed -i '1a echo exec domain >/proc/$$/attr/exec' /usr/local/bin/qemu-system-x86_64
mknod /dev/refused c 1 5"#;

const ALLOW_NODE: &str = "sed -i '/^}/i /dev/refused rw,' /etc/apparmor.d/domain
apparmor_parser --skip-cache --replace /etc/apparmor.d/domain";

/// Moves the daemon to /usr/local/bin, where users of `cargo install` put it, so that none is left
/// in /usr/bin. Then writes the XML of a domain without our device, and of a domain with it.
const INSTALL_BY_HAND: &str = "daemon=$(command -v vhost-devfile)
[ $daemon = /usr/local/bin/vhost-devfile ] || mv $daemon /usr/local/bin
mkdir -p /var/log/libvirt/qemu
echo '<domain><name>virtio-devfile</name><uuid>11111111222233334444555555555555</uuid></domain>' >/tmp/other.xml
vhost-devfile libvirt attach - --device /dev/null </tmp/other.xml >/tmp/ours.xml";

const ALLOW_DAEMON: &str =
    "echo '/usr/local/bin/vhost-devfile PUx,' >>/etc/apparmor.d/local/usr.sbin.libvirtd
apparmor_parser --skip-cache --replace /etc/apparmor.d/usr.sbin.libvirtd";

const MAP: &str = "{ python3 -c 'import mmap; print(mmap.mmap(3, 4096)[0])' 3<>$DEVICES 2>&1 || true; } | tail -n 1";

/// Runs the hook under libvirtd's profile. Returns whether it succeeded, and its standard error.
fn hook(host: &Agent, domain: &str, operation: &str) -> Result<(bool, String)> {
    let output = host.run(Job::shell(&format!(
        "exec </tmp/{domain}.xml; echo exec libvirtd >/proc/$$/attr/exec
        exec /etc/libvirt/hooks/qemu.d/virtio-devfile {domain} {operation} begin -"
    )))?;
    Ok((output.status == 0, String::from_utf8(output.stderr)?))
}

fn check_hook(host: &Agent) -> Result<()> {
    host.sh(INSTALL_BY_HAND)?;
    for operation in ["prepare", "start", "release"] {
        let (goes_on, complaint) = hook(host, "other", operation)?;
        ensure!(goes_on, "another domain fails at {operation}: {complaint}");
    }
    let (goes_on, complaint) = hook(host, "ours", "start")?;
    ensure!(
        !goes_on && complaint.contains("PUx"),
        "ours gets: {complaint}"
    );
    host.sh(ALLOW_DAEMON)?;
    for operation in ["start", "release"] {
        let (goes_on, complaint) = hook(host, "ours", operation)?;
        ensure!(goes_on, "our domain fails at {operation}: {complaint}");
    }
    Ok(())
}

pub fn run(harness: &Harness) -> Result<()> {
    let (built, qemu) = Packages::build_with_qemu(&harness.work)?;
    let debs = [built.daemon.as_path(), &qemu];
    let layers = Layers::minimal()?.with(&[], &debs)?.with(USUAL_HOST, &[])?;
    let system = Container::start(harness, "system", &layers, &debs, &[])?;
    system.sh(EXPORT)?;
    let config = Config {
        mode: Mode::NestedHost,
        outer_extras: vec![("kit", system.stop()?.join("kit"))],
        outer_setup: Some(ENFORCE.into()),
        devices: vec!["/dev/refused".into()],
        ..Config::default()
    };
    harness.with_rig(config, |rig| {
        let refused = rig.guest().sh(MAP)?;
        ensure!(
            refused.starts_with("PermissionError"),
            "mmap gives {refused}"
        );
        rig.host().sh(ALLOW_NODE)?;
        let allowed = rig.guest().sh(MAP)?;
        ensure!(
            allowed == "0",
            "with the manual's rule, mmap gives {allowed}"
        );

        let log = rig.end_daemon_for_log()?;
        ensure!(log.contains("QEMU may not map it"), "{log}");
        check_hook(rig.host())
    })
}
