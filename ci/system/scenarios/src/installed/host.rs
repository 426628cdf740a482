// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A container with a real libvirtd as the system instance, and a domain called `guest`.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use devfile_harness::Harness;
use xtask::checkout;
use xtask::cmd::Run;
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

/// Starts libvirtd and defines the domain. The kernel and initramfs are copied because libvirt
/// changes their owner to QEMU's user.
const START_LIBVIRT: &str = "
mkdir -p /var/lib/libvirt/boot
cp /srv/kernel /srv/initramfs /var/lib/libvirt/boot
printf 'namespaces = []\ncgroup_controllers = []\nremember_owner = 0\n' >>/etc/libvirt/qemu.conf
virtlogd --daemon
libvirtd --daemon
virsh define /domain.xml";

pub const DEFINITION: &str = "virsh dumpxml --inactive --security-info guest";

/// Starts a domain that has no forwarded port to speak through, and waits until it has booted.
pub const BOOT: &str = "virsh start guest
until grep -q 'port-shell is ready' /var/log/libvirt/qemu/console.log; do sleep 0.2; done";

pub struct Host<'a> {
    pub layers: Layers,
    /// The packages that are installed before libvirtd starts.
    pub debs: Vec<&'a Path>,
    pub domain: String,
    /// A tree with the guest's driver. The default is the modules that the other tests use.
    pub payload: Option<PathBuf>,
}

/// The XML of a domain without forwarded devices.
pub fn domain(machine: &str) -> String {
    let text = DOMAIN.replace("@MACHINE@", machine);
    text.replace("@KERNEL_ARGS@", KERNEL_ARGS)
}

impl<'a> Host<'a> {
    /// Debian's libvirt and QEMU, the daemon's package, and a q35 domain.
    pub fn usual(daemon: &'a Path) -> Result<Self> {
        let packages = [USUAL_HOST, &["qemu-utils"]].concat();
        Ok(Self {
            layers: Layers::minimal()?.with(&packages, &[daemon])?,
            debs: vec![daemon],
            domain: domain("q35"),
            payload: None,
        })
    }

    /// Runs `body`, which must leave the domain running. Then checks that destroying and detaching
    /// leave nothing behind.
    pub fn run(
        self,
        harness: &Harness,
        body: impl FnOnce(&Container, &Port) -> Result<()>,
    ) -> Result<()> {
        let payload = match self.payload {
            Some(tree) => tree,
            None => {
                let (from, to) = (
                    &harness.artifacts.product()?.modules,
                    harness.work.join("payload"),
                );
                Command::new("cp").arg("-r").args([from, &to]).run()?;
                to
            }
        };
        symlink("port-shell", payload.join("init"))?;
        let (guest, mut binds) = Port::prepare(harness, &payload)?;
        let domain = harness.work.join("domain.xml");
        checkout::write(&domain, self.domain)?;
        binds.push((domain, "/domain.xml".into()));

        let host = Container::start(harness, "host", &self.layers, &self.debs, &binds)?;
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
            match original.contains("devfile") {
                true => host.expect(&format!("{DEFINITION} | sed -nE '/devfile|memfd/p'"), ""),
                false => host.expect(DEFINITION, &original),
            }
        })();
        host.conclude("/var/log/libvirt/qemu/*.log", result)
    }
}
