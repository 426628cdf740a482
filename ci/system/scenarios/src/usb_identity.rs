// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Forwarded USB devices beside the guest's own USB, and their settings under each policy.

use anyhow::{Context, Result};
use devfile_harness::process_tree::ProcessTree;
use devfile_harness::{Harness, Scenario};
use nix::sys::signal::Signal;
use serde_json::json;
use xtask::agent::Agent;
use xtask::cmd::words;
use xtask::rig::{Config, Rig};

pub const SLOW: &[Scenario] = &[
    Scenario::new("usb-identity/beside-own-usb", 200, beside_own_usb),
    Scenario::new("usb-identity/shared-settings", 300, shared_settings),
];

/// Prints the ids of all devices but hubs, each with the bus that it is on.
const LSUSB: &str = "udevadm settle; lsusb | awk '!/root hub/ { print $2, $6 }' | xargs";
const TABLET: &str = "101 0627:0001";

const COLDPLUG: &str = "udevadm trigger --settle --action=add --subsystem-match='usb*'";
const USB_MODULES: &str = "sed -n '/^usb\\(core\\|hid\\) /s/ .*//p' /proc/modules | sort | xargs";

fn beside_own_usb(harness: &Harness) -> Result<()> {
    let config = Config {
        packages: vec!["usbutils".into()],
        ..Config::default()
    };
    let config = config
        .qemu_args(words("-device qemu-xhci -device usb-tablet"))
        .devices(["/dev/hidraw0"]);
    harness.with_rig(config, |rig| {
        let guest = rig.guest();
        guest.expect(LSUSB, TABLET).context("without usbcore")?;
        let alias = "$(udevadm info -q property --property=MODALIAS --value /sys/class/usb/*-1:*)";
        guest.expect(&format!("modprobe -R {alias}"), "usbhid")?;
        guest.sh(COLDPLUG)?;
        guest.expect(USB_MODULES, "")?;
        let raw = "{ ! cat /dev/bus/usb/101/002; } 2>&1 | sed 's/.*: //'";
        guest.expect(raw, "Permission denied")?;

        guest.sh(&format!("modprobe usbcore; {COLDPLUG}"))?;
        guest.expect(LSUSB, TABLET).context("with usbcore")?;
        guest.expect(USB_MODULES, "usbcore")?;
        let bind = "modprobe usbhid; cd /sys/bus/usb
            if echo 101-1:1.0 >drivers/usbhid/bind; then exit 1; fi
            find drivers/usbhid -name '101-*'";
        guest.expect(bind, "")?;
        guest.sh("udevadm settle; rmmod usbhid usbcore")?;
        guest.expect(LSUSB, TABLET).context("after usbcore")?;

        guest.sh("modprobe dummy_hcd; modprobe g_serial")?;
        let both = format!("001 0525:a4a7 {TABLET}");
        guest.await_output(LSUSB, &both)?;
        guest.sh("lsusb -v -d 0525:a4a7 | grep 'Device Status'")?;

        rig.stop_daemon()?;
        let left = "find /sys/bus/usb/devices /sys/class/usb /dev/bus/usb -name '*101*'";
        rig.guest().expect(left, "")?;
        rig.start_daemon(&[])?;
        let listed = rig.guest().expect(LSUSB, &both);
        listed.context("the guest's own first")
    })
}

const TIMER: &str = "/sys/bus/usb-serial/devices/*/latency_timer";

const PORT: &str = "-device qemu-xhci -chardev ringbuf,id=line \
                    -device usb-serial,id=port,chardev=line,serial=ours,always-plugged=on";

const HOLD: &str = "exec 3<>$DEVICES; echo open; cat";
const KEEP_TALKING: &str = "exec 3<>$DEVICES; echo open
    exec python3 -c 'import os, select
while not select.select([0], [], [], 0.02)[0]: os.write(3, b\"x\")'";

const RULE: &str = r#"mkdir -p /run/udev/rules.d
echo 'ACTION=="add", SUBSYSTEM=="usb-serial", DRIVER=="ftdi_sio", ATTR{latency_timer}="9"' \
    >/run/udev/rules.d/60-latency.rules
udevadm control --reload"#;

/// Writes the timer, and expects this error, or none if it is empty.
fn set(machine: &Agent, value: u8, error: &str) -> Result<()> {
    let script = format!("{{ echo {value} >{TIMER} || true; }} 2>&1 | sed 's/.*: //'");
    machine.expect(&script, error)
}

fn expect_real(rig: &Rig, value: &str) -> Result<()> {
    rig.driver().expect(&format!("cat {TIMER}"), value)
}

fn use_port(guest: &Agent) -> Result<()> {
    guest.sh("stty -F $DEVICES").map(drop)
}

fn exclusive(rig: &Rig) -> Result<()> {
    let (first, second) = (&rig.guests()[0], &rig.guests()[1]);
    let holder = first.start(HOLD)?;
    holder.expect_line("open")?;
    set(first, 3, "")?;
    set(second, 4, "Device or resource busy")?;
    second.expect(&format!("cat {TIMER}"), "3")?;
    holder.finish()?;
    second.await_output(&format!("echo 16 >{TIMER} || true; cat {TIMER}"), "16")?;
    expect_real(rig, "16")
}

fn handoff(rig: &Rig) -> Result<()> {
    let (first, second) = (&rig.guests()[0], &rig.guests()[1]);
    set(first, 5, "")?;
    expect_real(rig, "5")?;
    use_port(second)?;
    expect_real(rig, "16").context("the other guest's turn")?;

    let talker = first.start(KEEP_TALKING)?;
    talker.expect_line("open")?;
    set(second, 6, "")?;
    talker.finish()?;
    use_port(second)?;
    expect_real(rig, "6").context("a write out of turn")?;
    use_port(first)?;
    expect_real(rig, "5").context("the first guest's next turn")
}

fn replug(rig: &Rig) -> Result<()> {
    let holder = rig.guest().start(HOLD)?;
    holder.expect_line("open")?;
    set(rig.guest(), 7, "")?;
    let driver = rig.driver();
    driver.qmp("device_del", json!({ "id": "port" }))?;
    driver.await_output("ls /sys/bus/usb-serial/devices", "")?;
    let port = json!({
        "driver": "usb-serial", "id": "port", "chardev": "line", "serial": "ours",
        "always-plugged": true,
    });
    driver.qmp("device_add", port)?;
    driver.await_output(&format!("cat {TIMER} || true"), "7")?;
    holder.finish()
}

fn silent_back_end(rig: &Rig) -> Result<()> {
    let daemon = ProcessTree::of(rig.host(), rig.daemon()?)?;
    let workers = daemon.workers()?;
    daemon.signal(&workers, Signal::SIGSTOP)?;
    let read = format!("{{ ! cat {TIMER}; }} 2>&1 | sed 's/.*: //'");
    let timed_out = rig.guest().expect(&read, "Connection timed out");
    daemon.signal(&workers, Signal::SIGCONT)?;
    timed_out?;
    rig.guest().expect(&format!("cat {TIMER}"), "9")
}

fn shared_settings(harness: &Harness) -> Result<()> {
    let config = Config {
        guests: 2,
        ..Config::default()
    };
    let config = config.qemu_args(words(PORT)).devices(["/dev/ttyUSB0"]);
    harness.with_rig(config, |rig| {
        exclusive(rig).context("an exclusive port")?;
        rig.restart_daemon(&words("--sharing=handoff"))?;
        handoff(rig).context("handoff")?;
        rig.restart_daemon(&words("--reattach"))?;
        replug(rig).context("reattaching")?;

        rig.restart_daemon(&words("--read-only"))?;
        set(rig.guest(), 8, "Permission denied")?;
        rig.guest().expect(&format!("cat {TIMER}"), "7")?;

        rig.guest().sh(RULE)?;
        rig.restart_daemon(&[])?;
        rig.guest().sh("udevadm settle")?;
        expect_real(rig, "9").context("a rule for a port that arrives")?;
        silent_back_end(rig).context("a silent back end")
    })
}
