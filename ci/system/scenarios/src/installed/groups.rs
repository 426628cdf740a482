// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Two libvirt domains share a driver VM, and each also has devices of its own.

use anyhow::{Result, ensure};
use devfile_harness::{Harness, launcher};
use xtask::package::Packages;

use super::host::Host;

/// The second domain is never booted. Paused, it still has a QEMU that connects to the group.
const DEFINE_OTHER: &str = "
sed -e s/guest/other/ -e s/console.log/other-console/ /domain.xml | virsh -q define /dev/stdin";

/// The timeouts are long because an emulated VM on a busy machine can be silent for many seconds.
const ATTACH: &str = "chown -R nobody /opt/zero-vm
vhost-devfile libvirt attach guest --device /dev/ttyUSB0
vhost-devfile libvirt attach guest --driver-vm /opt/zero-vm --device /dev/zero \
    --daemon-arg=--hang-timeout=60 --daemon-arg=--relay-arg=--heartbeat-timeout=60 \
    --daemon-arg=--allow-class=mem --user nobody
vhost-devfile libvirt attach other --group zero-vm";

const READ_ZERO: &str = "until test -e /dev/devfile/zero; do sleep 0.1; done; \
    head -c 100000 /dev/devfile/zero | wc -c";

/// Prints the user and the process id of each driver VM's QEMU.
const DRIVER_VMS: &str = "ps -e -o user=,pid=,args= | awk '/-name driver[-]vm/ { print $1, $2 }'";

pub fn run(harness: &Harness) -> Result<()> {
    let built = Packages::build(&harness.work)?;
    let image = harness.work.join("host/upper/opt/zero-vm");
    launcher::build(&harness.host, harness.artifacts, &image, &[])?;
    Host::usual(&built.daemon)?.run(harness, |host, guest| {
        host.sh(DEFINE_OTHER)?;
        host.sh(ATTACH)?;
        host.sh("virsh start --paused other; virsh start guest")?;
        guest.opened()?;
        guest.expect(READ_ZERO, "100000")?;
        let driver_vm = host.sh(DRIVER_VMS)?;
        ensure!(
            driver_vm.starts_with("nobody ") && driver_vm.lines().count() == 1,
            "the driver VMs are: {driver_vm}"
        );

        host.sh("vhost-devfile libvirt detach other --group zero-vm; virsh destroy other")?;
        guest.expect(READ_ZERO, "100000")?;
        host.expect(DRIVER_VMS, &driver_vm)?;

        host.expect(
            "vhost-devfile libvirt detach guest --group zero-vm",
            "guest: changed",
        )?;
        guest.expect("while test -e /dev/devfile/zero; do sleep 0.1; done", "")?;
        host.expect(DRIVER_VMS, "")
    })
}
