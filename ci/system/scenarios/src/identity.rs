// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Forwarded nodes and the guest's own devices of the same class coexist, whichever appear first.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::VM_WORK;
use devfile_harness::{Harness, Scenario};
use serde_json::json;
use xtask::agent::Job;
use xtask::cmd::words;
use xtask::rig::{Config, Rig};

const TIMEOUT: Duration = Duration::from_secs(60);

pub const ALL: &[Scenario] = &[Scenario::new(
    "identity/beside-own-input-hidraw-and-camera",
    400,
    beside_other_classes,
)];

pub const SLOW: &[Scenario] = &[
    Scenario::new(
        "identity/port-stays-closed-beside-own-usb-serial",
        400,
        beside_own_usb_serial,
    ),
    Scenario::new(
        "identity/port-keeps-its-name-beside-a-new-usb-bus",
        400,
        new_usb_bus,
    ),
];

const WATCH_PORT: &str = r#"modprobe usbmon
until [ -e /dev/ttyUSB0 ]; do sleep 0.1; done
udevadm settle
sleep infinity | python3 $PROGRAMS/usb_serial.py watch >$WORK/requests &
until [ -s $WORK/requests ]; do sleep 0.1; done"#;

/// Holds a port open until its standard input ends, then uses it.
const HOLDER: &str = r#"
import os, sys, termios
fd = os.open("/dev/ttyACM0", os.O_RDWR | os.O_NOCTTY)
print("open", flush=True)
sys.stdin.read()
termios.tcgetattr(fd)
"#;

fn usb_serial(serial: &str) -> Vec<String> {
    words(&format!(
        "-chardev null,id=line -device qemu-xhci \
         -device usb-serial,id=port,chardev=line,always-plugged=on,serial={serial}"
    ))
}

fn acm_port(serial: &str) -> String {
    format!("modprobe dummy_hcd && modprobe g_serial iSerialNumber={serial}")
}

fn check(rig: &Rig, case: &str) -> Result<()> {
    let script = format!("udevadm settle && python3 $PROGRAMS/local_and_forwarded.py {case}");
    rig.guest().sh(&script).map(drop)
}

fn beside_own_usb_serial(harness: &Harness) -> Result<()> {
    let config = Config::default()
        .setup(WATCH_PORT)
        .devices(["/dev/ttyUSB0"])
        .qemu_args(usb_serial("FAR"))
        .guest_qemu_args(words("-chardev null,id=line -device qemu-xhci"));
    harness.with_rig(config, |rig| {
        let port = json!({
            "driver": "usb-serial", "chardev": "line", "always-plugged": true, "serial": "OWN",
            "id": "port"
        });
        rig.guest().qmp("device_add", port.clone())?;
        rig.guest().await_true("test -e /dev/ttyUSB1", TIMEOUT)?;
        check(rig, "ports ttyUSB0=FAR ttyUSB1=OWN").context("the forwarded one first")?;

        // Unloading the shim gives its numbers back. It also shows that an old option does no harm.
        rig.guest().qmp("device_del", json!({ "id": "port" }))?;
        rig.guest().await_true("test ! -e /dev/ttyUSB1", TIMEOUT)?;
        rig.guest().sh("rmmod devfile_tty")?;
        rig.guest().await_true("rmmod devfile_usb_minor", TIMEOUT)?;
        rig.guest().qmp("device_add", port)?;
        rig.guest().await_true("test -e /dev/ttyUSB0", TIMEOUT)?;
        rig.guest().sh("modprobe devfile_tty usb_first=8")?;
        check(rig, "ports ttyUSB0=OWN ttyUSB1=FAR").context("the guest's own first")?;
        rig.restart_daemon(&[])?;
        check(rig, "ports ttyUSB0=OWN ttyUSB1=FAR").context("after a restart")?;

        let requests = || rig.driver().sh("sed 1d $WORK/requests");
        let early = requests()?;
        ensure!(early.is_empty(), "the port has been opened:\n{early}");
        check(rig, "open_ports")?;
        harness
            .deadline
            .until("an open to show", TIMEOUT, || Ok(!requests()?.is_empty()))
    })
}

fn new_usb_bus(harness: &Harness) -> Result<()> {
    let config = Config::default()
        .setup(acm_port("FAR"))
        .devices(["/dev/ttyACM0"]);
    harness.with_rig(config, |rig| {
        check(rig, "ports ttyACM0=FAR")?;
        let holder = Job::new(["python3", "-c", HOLDER]).keep_stdin();
        let holder = rig.guest().spawn(holder)?;
        holder.line()?;

        rig.guest().sh(&acm_port("OWN"))?;
        rig.guest().await_true("test -e /dev/ttyACM1", TIMEOUT)?;
        check(rig, "ports ttyACM0=FAR ttyACM1=OWN")?;
        check(rig, "open_ports")?;
        holder.finish()
    })
}

fn make_devices(name: &str, vivid_nodes: &str) -> String {
    format!(
        "modprobe -a evdev uinput uhid hid_generic
         modprobe vivid node_types={vivid_nodes}
         python3 $PROGRAMS/hid_peer.py $WORK '{name}' >/dev/null 2>&1"
    )
}

fn beside_other_classes(harness: &Harness) -> Result<()> {
    let name = "far \nMODALIAS=loop\nDEVMODE=0666\nREST=";
    let made = ["pad", "token"].map(|link| format!("{VM_WORK}/{link}"));
    let config = Config::default()
        .setup(make_devices(name, "0x101"))
        .devices([made, ["/dev/zero".into(), "/dev/video1".into()]].concat());
    harness.with_rig(config, |rig| {
        rig.guest().await_true("test -e /dev/media0", TIMEOUT)?;
        check(rig, "nothing_injected")?;
        rig.guest().sh(&make_devices("own", "0x1"))?;
        check(rig, "others").context("the forwarded ones first")?;

        rig.stop_daemon()?;
        let left = "find /sys/class/usb /sys/class/platform /sys/class/hid -mindepth 1";
        let left = rig.guest().sh(left)?;
        ensure!(left.is_empty(), "parents outlive their nodes:\n{left}");
        rig.start_daemon(&[])?;
        rig.guest()
            .await_true("test -e /dev/devfile/media0", TIMEOUT)?;
        check(rig, "others").context("the guest's own first")?;

        let shims = "devfile_input devfile_hidraw devfile_v4l2 devfile_media";
        rig.guest().sh(&format!(
            "udevadm settle && rmmod {shims} && modprobe -a {shims}"
        ))?;
        rig.wait_for_nodes()?;
        check(rig, "others").context("after reloading the shims")
    })
}
