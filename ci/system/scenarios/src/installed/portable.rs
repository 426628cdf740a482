// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Uses the static daemon and the guest driver's tarball, in systems that have nothing else of ours.

use std::time::Duration;

use anyhow::{Result, ensure};
use devfile_harness::Harness;
use nix::unistd::getegid;
use xtask::agent::Job;
use xtask::rig::{Config, Mode, option_value};
use xtask::setup::layers::Layers;
use xtask::setup::{Artifacts, Product};
use xtask::{checkout, portable};

use super::container::Container;

const TIMEOUT: Duration = Duration::from_secs(60);

/// A root with no libraries, no programs and no headers.
const EMPTY_SYSTEM: &str = "bwrap --die-with-parent --clearenv --dev-bind /dev /dev --bind /proc /proc --ro-bind /sys /sys";

/// The command of docs/user/installing.md.
const INSTALL: &str = "tar xf virtio-devfile-driver-*.tar.gz && virtio-devfile-driver-*/install.sh";

/// Installs, as `$version`, a copy of the tarball's tree that builds one small module with `$code`.
const INSTALL_VARIANT: &str = r#"
rm -rf /tmp/variant; cp -r /root/virtio-devfile-driver-*/ /tmp/variant; cd /tmp/variant
sed -i "s/^PACKAGE_VERSION=.*/PACKAGE_VERSION=\"$version\"/" dkms.conf
echo 'obj-m := variant.o' >Kbuild
printf '#include <linux/module.h>\n%s\nMODULE_LICENSE("GPL");\n' "$code" >variant.c
./install.sh 2>&1"#;

const VERSIONS: &str = "dkms status | sed 's/,.*:/:/'; ls -d /usr/src/virtio-devfile-* | wc -l";

pub fn static_daemon(harness: &Harness) -> Result<()> {
    let work = &harness.work;
    let daemon = portable::static_daemon(work)?;
    // The daemon must find the group in /etc, and not ask for the module.
    checkout::write(&work.join("etc/nsswitch.conf"), "group: sss\n")?;
    checkout::write(&work.join("etc/group"), format!("vms:x:{}:\n", getegid()))?;
    let socket = work.join("socket");
    let job = Job::new(EMPTY_SYSTEM.split(' '))
        .args(["--bind".as_ref(), work.as_path(), work])
        .args(["--ro-bind".as_ref(), &*work.join("etc"), "/etc".as_ref()])
        .args([&daemon])
        .args(["--device=/dev/zero", "--socket-group=vms", "--socket-path"])
        .args([&socket]);
    let daemon = harness.host.spawn(job)?;
    harness.deadline.until("the socket", TIMEOUT, || {
        daemon.check_running("the static daemon")?;
        Ok(socket.exists())
    })?;

    let chardev = format!("socket,id=static,path={}", option_value(&socket));
    let device = "virtio-devfile,chardev=static";
    let config = Config::new(Mode::Host).devices(["/dev/null"]);
    let config = config.guest_qemu_args(["-chardev", &chardev, "-device", device]);
    harness.with_rig(config, |rig| {
        rig.guest()
            .await_true("test -e /dev/devfile/zero", TIMEOUT)?;
        let read = "head -c 3000000 /dev/devfile/zero | cksum";
        rig.guest()
            .expect(read, &rig.guest().sh("head -c 3000000 /dev/zero | cksum")?)?;
        daemon.check_running("the static daemon")
    })
}

pub fn driver_tarball(harness: &Harness) -> Result<()> {
    let tarball = portable::driver_tarball(&harness.work)?;
    let name = tarball.file_name().unwrap_or_default().display();
    let binds = [(tarball.clone(), format!("/root/{name}"))];
    let without_dkms = Layers::of_vms(&harness.artifacts.root)?;
    let system = Container::start(harness, "bare", &without_dkms, &[], &binds)?;
    let refusal = system.sh(&format!("cd /root; ! {{ {INSTALL}; }} 2>&1"))?;
    ensure!(refusal.contains("run: apt-get install dkms "), refusal);
    system.stop()?;

    // DKMS runs in a container, because it would take a quarter of an hour in an emulated guest.
    let layers = without_dkms.with(&["dkms"], &[])?;
    let system = Container::start(harness, "guest", &layers, &[], &binds)?;
    system.sh(&format!("cd /root; {INSTALL}"))?;
    system.sh("cmp {/root/*,/etc/udev/rules.d}/10-virtio-devfile.rules")?;
    system.sh("cmp {/root/*,/etc/udev/rules.d}/99-virtio-devfile.rules")?;
    let installed = system.sh(VERSIONS)?;
    ensure!(installed.ends_with(": installed\n1"), installed);
    boot_with(harness, &system)?;

    system.sh(&format!("cd /root; {INSTALL}"))?;
    system.expect(VERSIONS, &installed)?;

    let broken = format!("version=2 code='#error no fit'; ! ({INSTALL_VARIANT})");
    let failure = system.sh(&broken)?;
    ensure!(failure.contains("error: #error no fit"), failure);
    system.expect(VERSIONS, &installed)?;

    // The kernel's headers have gone, and only another kernel's are there.
    let headers = format!("/lib/modules/{}/build", harness.artifacts.root.release);
    system.sh(&format!(
        "mkdir /lib/modules/6.99; mv {headers} /lib/modules/6.99"
    ))?;
    let failure = system.sh(&format!("version=2 code=; ! ({INSTALL_VARIANT})"))?;
    ensure!(failure.contains("would lose its driver"), failure);
    system.sh(&format!(
        "mv /lib/modules/6.99/build {headers}; rm -r /lib/modules/6.99"
    ))?;
    system.expect(VERSIONS, &installed)?;

    system.sh(&format!("version=3 code={INSTALL_VARIANT}"))?;
    system.expect(VERSIONS, "virtio-devfile/3: installed\n1")?;

    system.sh("/usr/src/virtio-devfile-3/install.sh --uninstall")?;
    let left =
        "dkms status; find /etc /usr/src /usr/lib/modules -name '*devfile*' -o -name 'variant.*'";
    system.expect(left, "")
}

/// Serves a pty to a guest whose modules are those that DKMS has installed in `system`.
fn boot_with(harness: &Harness, system: &Container) -> Result<()> {
    let mut artifacts = Artifacts::native(harness.artifacts.root.kernel)?;
    artifacts.product = Some(Product {
        modules: system.upper.clone(),
        daemon: harness.artifacts.product()?.daemon.clone(),
    });
    let config = Config::new(Mode::Host)
        .setup("python3 $PROGRAMS/device_peer.py $WORK/far")
        .devices([harness.work.join("far/data").to_string_lossy()]);
    harness.with_rig_of(&artifacts, config, |rig| {
        let from_dkms = "modinfo -n virtio_devfile devfile_tty | grep -c /updates/dkms/";
        rig.guest().expect(from_dkms, "2")?;
        rig.guest().sh("stty -F $DEVICES 57600")?;
        rig.host().expect("stty -F $DEVICES speed", "57600")
    })
}
