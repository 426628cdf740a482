// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! What happens to devices in ordinary use: a stalled engine, a board that resets, a camera that
//! is replugged, and a guest's user who is too quick or unloads a module. They share one boot.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::Harness;
use nix::sys::signal::Signal;
use serde_json::json;
use xtask::agent::{Job, Process};
use xtask::cmd::words;
use xtask::rig::{Config, Rig};

use super::TIMEOUT;

/// How long the engine stays stalled. A poll that can be woken later stops waiting for the engine
/// sooner than this, and any other poll waits longer.
const STALL: Duration = Duration::from_millis(300);

const DAEMON_ARGS: &str = "--heartbeat-timeout=600 --hotplug --device /dev/ttyUSB0 \
    --device /dev/video0 --device /dev/i2c-0 --device /dev/snd/controlC0";

const NODES: &str = "cat /sys/class/devfile/*/source 2>/dev/null || true";

fn python(arguments: &str, device: &str) -> Job {
    Job::shell(&format!("exec python3 $PROGRAMS/{arguments}")).env("DEVICES", device)
}

/// Waits for the node that has this name in the driver VM, and returns its path in the guest.
fn await_node(rig: &Rig, name: &str) -> Result<String> {
    let link = format!("/dev/devfile/{name}");
    rig.guest().await_true(&format!("[ -e {link} ]"), TIMEOUT)?;
    rig.guest().sh(&format!("realpath {link}"))
}

pub fn run(harness: &Harness) -> Result<()> {
    let config = Config::default()
        .setup(
            "modprobe i2c-stub chip_addr=0x50
            modprobe snd-aloop pcm_substreams=1
            modprobe -a i2c-dev xhci_pci ftdi_sio vhci-hcd uvcvideo",
        )
        .qemu_args(words(
            "-device qemu-xhci -chardev ringbuf,id=ours -chardev null,id=twin",
        ))
        .daemon_args(words(DAEMON_ARGS));
    harness.with_rig(config, |rig| {
        plug(rig, "ours", 1)?;
        stalled_engine(rig).context("a stalled engine")?;
        board_resets(harness, rig).context("a board that resets")?;
        subsystem_stays(rig).context("unloading a subsystem")?;
        early_opens(rig).context("nodes that are opened early")?;
        vendor_controls(rig).context("a camera's vendor controls")?;
        inactive_controls(rig).context("a camera's inactive controls")?;
        rig.stop_daemon()?;
        rig.guest_mut().power_off()
    })
}

/// Plugs in a USB serial board. All boards have the same serial number, as cheap ones do.
fn plug(rig: &Rig, board: &str, port: u32) -> Result<()> {
    let device = json!({
        "driver": "usb-serial", "id": board, "chardev": board, "port": port.to_string(),
        "serial": "0001", "always-plugged": true,
    });
    rig.driver().qmp("device_add", device).map(drop)
}

fn stalled_engine(rig: &Rig) -> Result<()> {
    let port = await_node(rig, "ttyUSB0")?;
    let program = rig
        .guest()
        .spawn(python("hotplug_calls.py polls", &port).keep_stdin())?;

    let expect_writable = || {
        std::thread::sleep(STALL);
        rig.driver().resume()?;
        program.expect_line("[4]")
    };
    program.line()?;
    rig.driver().pause()?;
    program.expect("", "[] [] []")?;
    program.expect("", "waiting")?;
    expect_writable().context("epoll")?;
    rig.driver().pause()?;
    program.expect("", "asking")?;
    expect_writable().context("poll without a timeout")?;
    program.finish()
}

fn board_resets(harness: &Harness, rig: &Rig) -> Result<()> {
    let hold = Job::shell("exec 3</dev/ttyUSB0; echo open; exec sleep infinity");
    let holder = rig.guest().spawn(hold)?;
    holder.line()?;
    plug(rig, "twin", 2)?;
    rig.driver().await_true("[ -e /dev/ttyUSB1 ]", TIMEOUT)?;
    rig.driver().sh("udevadm settle")?;
    rig.driver().qmp("device_del", json!({ "id": "ours" }))?;
    rig.guest().await_true("[ ! -e /dev/ttyUSB0 ]", TIMEOUT)?;

    plug(rig, "ours", 1)?;
    rig.guest()
        .await_true("grep -q ttyUSB2 /sys/class/devfile/*/source", TIMEOUT)?;
    let port = await_node(rig, "ttyUSB0")?;
    let nodes = rig.guest().sh(NODES)?;
    ensure!(!nodes.contains("ttyUSB1"), "the guest has the other board");
    rig.guest().sh(&format!("printf x >{port}"))?;
    harness.deadline.until("the port's output", TIMEOUT, || {
        let arguments = json!({ "device": "ours", "size": 16 });
        Ok(rig.driver().qmp("ringbuf-read", arguments)? == "x")
    })?;
    end(holder)
}

fn end(process: Process) -> Result<()> {
    process.end_with(Signal::SIGKILL).map(drop)
}

fn subsystem_stays(rig: &Rig) -> Result<()> {
    await_node(rig, "i2c-0")?;
    let refusal = rig.guest().sh("! rmmod i2c_dev 2>&1")?;
    ensure!(refusal.contains("in use"), "rmmod says: {refusal}");
    Ok(())
}

fn early_opens(rig: &Rig) -> Result<()> {
    let drivers = "/sys/bus/virtio/drivers/virtio_devfile";
    await_node(rig, "pcmC0D1c")?;
    let device = rig
        .guest()
        .sh(&format!("cd {drivers}; echo virtio[0-9]*"))?;
    let unbind = format!(
        "echo {device} >{drivers}/unbind
        udevadm settle
        [ ! -e /dev/i2c-0 ]
        [ ! -e /dev/snd/controlC0 ]"
    );
    let bind = format!("echo {device} >{drivers}/bind");
    rig.guest().sh(&unbind)?;
    let opener = rig
        .guest()
        .spawn(python("hotplug_calls.py open_at_once", ""))?;
    opener.line()?;
    rig.guest().sh(&bind)?;
    await_node(rig, "i2c-0")?;
    await_node(rig, "pcmC0D1c")?;
    end(opener)?;

    let probe = "udevadm settle
        stat -c '%a %G' /dev/i2c-0 /dev/snd/controlC0
        i2cdetect -F 0
        aplay -l
        exec 3</dev/snd/pcmC0D1c";
    let (native, forwarded) = (rig.driver().sh(probe)?, rig.guest().sh(probe)?);
    ensure!(native == forwarded, "{forwarded}\nis not\n{native}");
    // A node that has been replaced must still be removed with its device.
    rig.guest().sh(&format!("{unbind}\n{bind}")).map(drop)
}

fn plug_camera(rig: &Rig) -> Result<Process> {
    let camera = rig.driver().spawn(python("webcam.py", ""))?;
    rig.driver()
        .await_true("[ -e /dev/v4l/by-id/*-index0 ]", TIMEOUT)?;
    Ok(camera)
}

fn unplug_camera(rig: &Rig, camera: Process) -> Result<()> {
    end(camera)?;
    rig.driver()
        .await_true("[ ! -e /dev/v4l/by-id/*-index0 ]", TIMEOUT)
}

fn vendor_controls(rig: &Rig) -> Result<()> {
    let mut outputs = Vec::new();
    for machine in [rig.driver(), rig.guest()] {
        let camera = plug_camera(rig)?;
        let node = await_node(rig, "video0")?;
        let output = machine.run(python("webcam_calls.py vendor_controls", &node))?;
        outputs.push(String::from_utf8(output.success()?)?);
        unplug_camera(rig, camera)?;
        rig.guest().await_true("[ ! -e /dev/video0 ]", TIMEOUT)?;
    }
    ensure!(outputs[0] == outputs[1], "{}", outputs.join("\nis not\n"));
    Ok(())
}

/// A replugged camera comes back with automatic exposure, in which it refuses the saved exposure
/// time.
fn inactive_controls(rig: &mut Rig) -> Result<()> {
    rig.stop_daemon()?;
    let mut camera = plug_camera(rig)?;
    rig.start_daemon(&words(
        "--reattach --reattach-timeout=600 --device /dev/video0",
    ))?;
    let node = await_node(rig, "video0")?;
    let program = rig
        .guest()
        .spawn(python("webcam_calls.py settings", &node).keep_stdin())?;
    program.expect("exposure=300", "EACCES brightness=50 mode=3 exposure=100")?;
    program.say("mode=1")?;
    program.say("exposure=300 brightness=7")?;
    for (mode, restored) in [
        ("mode=3", "ok brightness=7 mode=3 exposure=100"),
        ("mode=1", "ok brightness=7 mode=1 exposure=300"),
    ] {
        program.say(mode)?;
        unplug_camera(rig, camera)?;
        camera = plug_camera(rig)?;
        program.expect("", restored)?;
    }
    program.finish()?;
    end(camera)
}
