// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Devices come and go in a driver VM, and the guest gets those that were chosen and no others.

mod mishaps;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use nix::sys::signal::Signal;
use serde_json::json;
use xtask::agent::{Agent, Job, Process};
use xtask::cmd::words;
use xtask::rig::{Config, Rig};

const TIMEOUT: Duration = Duration::from_secs(60);
const GUARANTEED_TIME: Duration = Duration::from_secs(2);

pub const ALL: &[Scenario] = &[
    Scenario::new("hotplug/replug", 600, replug),
    Scenario::new("hotplug/mishaps", 600, mishaps::run),
];

pub const SLOW: &[Scenario] = &[Scenario::new("hotplug/choice", 600, choice)];

/// The serial numbers of two otherwise identical ports. They are also the ports' ids in QEMU.
const OURS: &str = "ours";
const STRANGER: &str = "stranger";

const BY_ID: &str = "/dev/serial/by-id/usb-QEMU_QEMU_USB_SERIAL_ours-if00-port0";

/// A link that the daemon is told to forward. Once its node appears in the guest, the daemon has
/// handled all earlier events.
const MARKER_LINK: &str = "/tmp/witness";

/// Lists the guest's nodes by their names in the driver VM. A node may vanish during the listing.
const SOURCES: &str = r#"for node in /sys/class/devfile/*; do
    [ -z "$(cat "$node/devname")" ] || cat "$node/source" || true
done 2>/dev/null | sort | xargs"#;

/// Counts the engine's descriptors, inotify watches and threads. Pool threads are left out, because
/// their number follows the load. They may also end while grep reads.
const ENGINE_RESOURCES: &str = r#"for pid in $(pidof vhost-devfile); do
    ls /proc/$pid/fd | wc -l
    { grep -hs '^inotify' /proc/$pid/fdinfo/* || true; } | wc -l
    { grep -hsvx pool /proc/$pid/task/*/comm || true; } | wc -l
done"#;

const GUEST_RESOURCES: &str = "udevadm settle
    find /sys/devices /sys/class /sys/dev /dev -ignore_readdir_race ! -path '/dev/pts/*' | sort | cksum
    cut -d ' ' -f 1,3 /proc/modules | grep devfile";

/// Holds an input device with the name in its argument, and prints its node.
const PAD: &str = r#"
import evdev, signal, sys
pad = evdev.UInput({evdev.ecodes.EV_KEY: [evdev.ecodes.BTN_A]}, name=sys.argv[1])
print(pad.device.path, flush=True)
pad.device.close()
signal.pause()
"#;

fn config(daemon_args: &str) -> Config {
    Config::default()
        .setup("modprobe -a xhci_pci ftdi_sio uinput")
        .qemu_args(words(&format!(
            "-device qemu-xhci -chardev ringbuf,id={OURS} -chardev ringbuf,id={STRANGER}"
        )))
        .daemon_args(words(daemon_args))
}

fn plug(rig: &Rig, port: &str) -> Result<()> {
    let device = json!({
        "driver": "usb-serial", "id": port, "chardev": port, "serial": port, "always-plugged": true,
    });
    rig.driver().qmp("device_add", device).map(drop)
}

fn unplug(rig: &Rig, port: &str) -> Result<()> {
    rig.driver()
        .qmp("device_del", json!({ "id": port }))
        .map(drop)
}

/// Waits until the guest's nodes are those that have these names in the driver VM.
fn await_nodes(rig: &Rig, names: &str) -> Result<()> {
    rig.guest().await_output(SOURCES, names)
}

fn await_ports(rig: &Rig, names: &str) -> Result<()> {
    let script = "ls /dev | sed -n /ttyUSB/p | xargs";
    rig.driver().await_output(script, names)
}

fn only_node(rig: &Rig) -> Result<String> {
    rig.guest()
        .sh("echo /dev/$(cat /sys/class/devfile/*/devname)")
}

fn check_leads_to_ours(harness: &Harness, rig: &Rig) -> Result<()> {
    rig.guest().sh(&format!("printf x >{}", only_node(rig)?))?;
    harness.deadline.until("the port's output", TIMEOUT, || {
        let arguments = json!({ "device": OURS, "size": 16 });
        Ok(rig.driver().qmp("ringbuf-read", arguments)? == "x")
    })
}

/// Checks that the driver VM, as it is now, gives the guest no node.
fn check_nothing_offered(rig: &Rig) -> Result<()> {
    rig.driver().sh(&format!("ln -s /dev/null {MARKER_LINK}"))?;
    await_nodes(rig, "null")?;
    rig.driver().sh(&format!("rm {MARKER_LINK}"))?;
    await_nodes(rig, "")
}

fn restart(rig: &mut Rig, arguments: &str) -> Result<()> {
    rig.restart_daemon(&words(arguments))
}

/// Reports a machine's ttys as they come and go.
struct Monitor(Process);

impl Monitor {
    fn start(machine: &Agent) -> Result<Self> {
        let job = Job::new(words("udevadm monitor --kernel --subsystem-match=tty"));
        let monitor = Self(machine.spawn(job)?);
        monitor.wait_for("KERNEL - ")?;
        Ok(monitor)
    }

    fn wait_for(&self, text: &str) -> Result<Instant> {
        while !self.0.line()?.contains(text) {}
        Ok(Instant::now())
    }
}

fn replug(harness: &Harness) -> Result<()> {
    harness.with_rig(config(&format!("--hotplug --device {BY_ID}")), |rig| {
        // Wait for the engine's supervisor and worker, which start without the port and without
        // /dev/serial.
        rig.driver()
            .await_output("{ pidof vhost-devfile || true; } | wc -w", "2")?;
        let native = unplug_under_program(rig, rig.driver(), |_| Ok(BY_ID.into()))?;
        let forwarded = unplug_under_program(rig, rig.guest(), only_node)?;
        ensure!(
            native == forwarded,
            "native:\n{native}\nforwarded:\n{forwarded}"
        );
        twenty_replugs(harness, rig)?;
        rig.stop_daemon()?;
        rig.guest_mut().power_off()
    })
}

fn unplug_under_program(
    rig: &Rig,
    machine: &Agent,
    node: fn(&Rig) -> Result<String>,
) -> Result<String> {
    plug(rig, OURS)?;
    await_nodes(rig, "ttyUSB0")?;
    let job = Job::shell("exec python3 $PROGRAMS/unplug.py").env("DEVICES", node(rig)?);
    let program = machine.spawn(job)?;
    let first = program.line()?;
    unplug(rig, OURS)?;
    let rest = program.wait()?.success()?;
    await_nodes(rig, "")?;
    Ok(format!("{first}\n{}", String::from_utf8_lossy(&rest)))
}

fn twenty_replugs(harness: &Harness, rig: &Rig) -> Result<()> {
    let (driver, guest) = (Monitor::start(rig.driver())?, Monitor::start(rig.guest())?);
    let delay = |action| -> Result<Duration> {
        let happened = driver.wait_for(action)?;
        Ok(guest.wait_for(action)? - happened)
    };
    let mut delays = [Vec::new(), Vec::new()];
    let mut cycle = || -> Result<String> {
        plug(rig, OURS)?;
        delays[0].push(delay(" add ")?);
        await_nodes(rig, "ttyUSB0")?;
        check_leads_to_ours(harness, rig)?;
        let node = rig
            .guest()
            .sh(&format!("stat -c '%n %t:%T' {}", only_node(rig)?))?;
        unplug(rig, OURS)?;
        delays[1].push(delay(" remove ")?);
        Ok(node)
    };
    let settle = || {
        await_nodes(rig, "")?;
        rig.driver().sh("udevadm settle")
    };

    let first = cycle()?;
    settle()?;
    let in_guest = rig.guest().sh(GUEST_RESOURCES)?;
    let in_engine = rig.driver().sh(ENGINE_RESOURCES)?;
    for _ in 0..20 {
        let node = cycle()?;
        ensure!(node == first, "{first} came back as {node}");
    }
    settle()?;
    rig.guest().await_output(GUEST_RESOURCES, &in_guest)?;
    rig.driver().await_output(ENGINE_RESOURCES, &in_engine)?;

    // Check the median, because a busy machine can stall an emulated VM at any time.
    for mut delays in delays {
        delays.sort();
        ensure!(
            delays[delays.len() / 2] < harness.deadline.stretch(GUARANTEED_TIME),
            "the guest lags: {delays:?}"
        );
    }
    Ok(())
}

fn choice(harness: &Harness) -> Result<()> {
    let arguments = format!("--hotplug --device /dev/ttyUSB0 --device {MARKER_LINK}");
    harness.with_rig(config(&arguments), |rig| {
        bare_path(harness, rig).context("a bare path")?;
        usb_ids(harness, rig).context("a USB device's ids")?;
        virtual_device(rig).context("a virtual device")?;
        camera(rig).context("a camera")?;
        rig.stop_daemon()?;
        rig.guest_mut().power_off()
    })
}

fn bare_path(harness: &Harness, rig: &Rig) -> Result<()> {
    plug(rig, OURS)?;
    await_nodes(rig, "ttyUSB0")?;
    unplug(rig, OURS)?;
    await_ports(rig, "")?;
    plug(rig, STRANGER)?;
    await_ports(rig, "ttyUSB0")?;
    check_nothing_offered(rig)?;

    // Resetting the guest's device ends the engine's worker. The next worker must refuse the other
    // port too.
    rig.guest().sh(
        "cd /sys/bus/virtio/drivers/virtio_devfile; device=$(echo virtio[0-9]*)
        echo $device >unbind && echo $device >bind",
    )?;
    check_nothing_offered(rig)?;

    unplug(rig, STRANGER)?;
    await_ports(rig, "")?;
    plug(rig, OURS)?;
    await_nodes(rig, "ttyUSB0")?;
    check_leads_to_ours(harness, rig)?;
    unplug(rig, OURS)?;
    await_ports(rig, "")
}

fn usb_ids(harness: &Harness, rig: &mut Rig) -> Result<()> {
    // Pin a spec, so that only the rule against raw usbfs nodes keeps that node from being offered.
    let device = format!("usb:0403:6001:{OURS}");
    restart(rig, &format!("--device {device} --spec {device}=tty"))?;
    plug(rig, STRANGER)?;
    await_ports(rig, "ttyUSB0")?;
    for _ in 0..2 {
        plug(rig, OURS)?;
        await_nodes(rig, "ttyUSB1")?;
        check_leads_to_ours(harness, rig)?;
        unplug(rig, OURS)?;
        await_nodes(rig, "")?;
    }
    plug(rig, OURS)?;
    restart(rig, "--device usb:0403:6001")?;
    await_nodes(rig, "ttyUSB0 ttyUSB1")
}

/// A uinput device has no USB ids, and gets a new path in sysfs each time that it is made.
fn virtual_device(rig: &mut Rig) -> Result<()> {
    let make = |rig: &Rig, name| -> Result<(Process, String)> {
        let pad = rig.driver().spawn(Job::new(["python3", "-c", PAD, name]))?;
        let path = pad.line()?;
        Ok((pad, path))
    };
    let (pad, path) = make(rig, OURS)?;
    let name = path.trim_start_matches("/dev/input/");
    let replace = |rig: &Rig, pad: Process, name| -> Result<Process> {
        pad.end_with(Signal::SIGKILL)?;
        rig.driver().sh("udevadm settle")?;
        let (pad, again) = make(rig, name)?;
        ensure!(again == path, "{again} has not taken the place of {path}");
        Ok(pad)
    };
    restart(
        rig,
        &format!("--hotplug --device {path} --device {MARKER_LINK}"),
    )?;
    await_nodes(rig, name)?;
    let pad = replace(rig, pad, STRANGER)?;
    check_nothing_offered(rig)?;
    let _pad = replace(rig, pad, OURS)?;
    await_nodes(rig, name)
}

/// A camera's media node comes and goes with its video node.
fn camera(rig: &mut Rig) -> Result<()> {
    restart(rig, "--hotplug --device /dev/video0")?;
    for _ in 0..2 {
        rig.driver().sh("modprobe vivid node_types=0x1")?;
        await_nodes(rig, "media0 video0")?;
        rig.guest().sh("udevadm settle")?;
        rig.driver()
            .sh("udevadm settle; echo vivid.0 >/sys/bus/platform/drivers/vivid/unbind")?;
        await_nodes(rig, "")?;
        rig.driver().sh("modprobe -r vivid")?;
    }
    Ok(())
}
