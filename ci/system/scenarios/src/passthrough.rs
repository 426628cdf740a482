// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `driver-vm run --pci` and `--usb`. The host is a VM with an IOMMU, nested virtualization and
//! devices to spare, and the user there is not root.

use anyhow::{Result, ensure};
use devfile_harness::launcher::{self, Launcher};
use devfile_harness::{Harness, Scenario};
use xtask::agent::Job;
use xtask::rig::{Config, Mode, Vm, nesting};

pub const SLOW: &[Scenario] = &[Scenario::new(
    "driver-vm/vfio-and-usb-host",
    900,
    passthrough,
)];

/// The USB controller that VFIO passes through. Its keyboard appears only if DMA and interrupts
/// work.
const CONTROLLER: &str = "0000:00:10.0";

const DEVICES: &[&str] = &[
    "intel-iommu,intremap=on,caching-mode=on",
    "qemu-xhci,id=given,addr=10.0",
    "usb-kbd,bus=given.0",
    "qemu-xhci,id=kept,addr=11.0",
    "usb-serial,bus=kept.0,chardev=line,always-plugged=on",
];

const SET_UP: &str = r#"ln -s /usr/bin/busybox /usr/local/bin/xz
modprobe vfio-pci
until [ -e /dev/ttyUSB0 ]; do sleep 0.1; done
udevadm settle
chown nobody /dev/kvm"#;

const BIND: &str = r#"cd /sys/bus/pci/devices/0000:00:10.0
echo vfio-pci >driver_override
echo 0000:00:10.0 >driver/unbind
echo 0000:00:10.0 >/sys/bus/pci/drivers_probe
udevadm settle"#;

fn driver_vm_as_nobody(memlock_mib: u32) -> Job {
    let script = format!(
        "ulimit -l {}; exec setpriv --reuid=nobody --regid=nogroup --clear-groups \
         vhost-devfile driver-vm \"$@\" 2>&1",
        memlock_mib << 10
    );
    Job::shell(&script).args(["sh"])
}

fn run_job(memlock_mib: u32) -> Job {
    driver_vm_as_nobody(memlock_mib)
        .args(["run", "/tmp/image", "--socket-path=/tmp/socket"])
        .args(["--pci", CONTROLLER, "--usb", "0403:6001"])
        .args([launcher::SERIAL, launcher::KEYBOARD])
        .args(["--boot-timeout=400", "--hang-timeout=120"])
        // The engine names the nodes that it finds at its start only when debugging.
        .args(["--engine-arg=--log-level=debug"])
        // Probing absent buses is very slow when nested.
        .args(["--kernel-arg=pci=noearly,lastbus=0"])
        .args(["--", "-monitor", "unix:/tmp/monitor,server=on,wait=off"])
}

/// Resets the driver VM, as its kernel does after a panic.
const RESET: &str = r#"python3 -c 'import socket
monitor = socket.socket(socket.AF_UNIX)
monitor.connect("/tmp/monitor")
monitor.sendall(b"system_reset\n")
monitor.makefile("rb").read()' || true"#;

/// Counts how often the host's own driver has bound to the serial port.
const BINDINGS: &str = "dmesg | grep -c 'converter now attached'";

fn check_refused(host: &Vm, memlock_mib: u32, advice: &str) -> Result<()> {
    let output = host.run(run_job(memlock_mib))?;
    let text = String::from_utf8_lossy(&output.stdout);
    ensure!(
        output.status == 1 && text.contains(advice),
        "wanted \"{advice}\": {}",
        output.describe("driver-vm run")
    );
    Ok(())
}

fn passthrough(harness: &Harness) -> Result<()> {
    let nesting_args = nesting::make(harness.artifacts, &harness.work, &[])?;
    let mut args = vec!["-machine", "kernel-irqchip=split"];
    args.extend(["-chardev", "null,id=line"]);
    args.extend(DEVICES.iter().flat_map(|device| ["-device", device]));
    let config =
        Config::new(Mode::Native).qemu_args(args.into_iter().map(String::from).chain(nesting_args));
    harness.with_rig(config, |rig| {
        let host = rig.driver();
        for script in [nesting::INSTALL, nesting::LOAD_STOCK_KVM, SET_UP] {
            host.sh(script)?;
        }
        // Build the image from the running system, as an installed daemon does.
        let build = driver_vm_as_nobody(8)
            .args(["build", "/tmp/image"])
            .args(launcher::SERIAL_MODULES)
            .args(launcher::KEYBOARD_MODULES);
        host.run(build)?.success()?;

        check_refused(host, 256, "bound to xhci_hcd")?;
        host.sh(BIND)?;
        check_refused(host, 256, "chown USER /dev/vfio/")?;
        host.sh("chown nobody /dev/vfio/[0-9]*")?;
        check_refused(host, 8, "LimitMEMLOCK=144M")?;
        check_refused(host, 144, "udev rule")?;
        host.sh("chown nobody /dev/bus/usb/*/*")?;

        let mut launcher = Launcher::start(host, run_job(144))?;
        for last in [false, true] {
            let wanted = ["is up", "ttyUSB0 has come", "usb:0627:0001: event"];
            let start = launcher.log.len();
            while !wanted.iter().all(|w| launcher.log[start..].contains(w)) {
                launcher.expect("")?;
            }
            host.sh("test ! -e /dev/ttyUSB0")?;
            if !last {
                host.sh(RESET)?;
                launcher.fails("it has shut down")?;
            }
        }
        let bindings = host.sh(BINDINGS)?;
        ensure!(bindings == "1", "the host has had the port between two VMs");
        launcher.stop()?;
        host.await_output(BINDINGS, "2")
    })
}
