// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! What happens to devices in ordinary use: a stalled engine, a board that resets, a camera that
//! is replugged, and a guest's user who is too quick or unloads a module. They share one boot.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::Harness;
use nix::sys::signal::Signal;
use serde_json::json;
use xtask::agent::{Agent, Job, Process};
use xtask::rig::{Config, Rig};

use super::{TIMEOUT, words};
use crate::sharing::Repl;

/// How long the engine stays stalled. A poll that can be woken later stops waiting for the engine
/// sooner than this, and any other poll waits longer.
const STALL: Duration = Duration::from_millis(300);

const DAEMON_ARGS: &str = "--heartbeat-timeout=600 --hotplug --device /dev/ttyUSB0 \
    --device /dev/video0 --device /dev/i2c-0 --device /dev/snd/controlC0";

const NODES: &str = "cat /sys/class/devfile/*/source 2>/dev/null || true";

fn python(arguments: &str, device: &str) -> Job {
    Job::shell(&format!("exec python3 $PROGRAMS/{arguments}")).env("DEVICES", device)
}

fn await_true(harness: &Harness, machine: &Agent, script: &str) -> Result<()> {
    let probe = format!("if {script}; then echo yes; fi");
    let holds = || Ok((machine.sh(&probe)? == "yes").then_some(()));
    harness.deadline.retry(script, TIMEOUT, holds)
}

/// Waits for the node that has this name in the driver VM, and returns its path in the guest.
fn await_node(harness: &Harness, rig: &Rig, name: &str) -> Result<String> {
    let link = format!("/dev/devfile/{name}");
    await_true(harness, rig.guest(), &format!("[ -e {link} ]"))?;
    rig.guest().sh(&format!("realpath {link}"))
}

pub fn run(harness: &Harness) -> Result<()> {
    let config = Config {
        setup: Some(
            "modprobe i2c-stub chip_addr=0x50
            modprobe snd-aloop pcm_substreams=1
            modprobe -a i2c-dev xhci_pci ftdi_sio vhci-hcd uvcvideo"
                .into(),
        ),
        qemu_args: words("-device qemu-xhci -chardev ringbuf,id=ours -chardev null,id=twin"),
        daemon_args: words(DAEMON_ARGS),
        ..Config::default()
    };
    harness.with_rig(config, |rig| {
        plug(rig, "ours", 1)?;
        stalled_engine(harness, rig).context("a stalled engine")?;
        board_resets(harness, rig).context("a board that resets")?;
        subsystem_stays(harness, rig).context("unloading a subsystem")?;
        early_opens(harness, rig).context("nodes that are opened early")?;
        vendor_controls(harness, rig).context("a camera's vendor controls")?;
        inactive_controls(harness, rig).context("a camera's inactive controls")?;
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

fn stalled_engine(harness: &Harness, rig: &Rig) -> Result<()> {
    let port = await_node(harness, rig, "ttyUSB0")?;
    let program = Repl::of(rig.guest(), python("hotplug_calls.py polls", &port))?;
    let engine = |command| rig.driver().qmp(command, json!({}));
    let expect_writable = || {
        std::thread::sleep(STALL);
        engine("cont")?;
        let events = program.answer()?;
        ensure!(events == "[4]", "the port is ready for {events}");
        Ok(())
    };
    program.answer()?;
    engine("stop")?;
    program.expect("", "[] [] []")?;
    program.expect("", "waiting")?;
    expect_writable().context("epoll")?;
    engine("stop")?;
    program.expect("", "asking")?;
    expect_writable().context("poll without a timeout")?;
    program.end()
}

fn board_resets(harness: &Harness, rig: &Rig) -> Result<()> {
    let hold = Job::shell("exec 3</dev/ttyUSB0; echo open; exec sleep infinity");
    let holder = rig.guest().spawn(hold)?;
    holder.line()?;
    plug(rig, "twin", 2)?;
    await_true(harness, rig.driver(), "[ -e /dev/ttyUSB1 ]")?;
    rig.driver().sh("udevadm settle")?;
    rig.driver().qmp("device_del", json!({ "id": "ours" }))?;
    await_true(harness, rig.guest(), "[ ! -e /dev/ttyUSB0 ]")?;

    plug(rig, "ours", 1)?;
    await_true(
        harness,
        rig.guest(),
        "grep -q ttyUSB2 /sys/class/devfile/*/source",
    )?;
    let port = await_node(harness, rig, "ttyUSB0")?;
    let nodes = rig.guest().sh(NODES)?;
    ensure!(!nodes.contains("ttyUSB1"), "the guest has the other board");
    rig.guest().sh(&format!("printf x >{port}"))?;
    harness.deadline.retry("the port's output", TIMEOUT, || {
        let arguments = json!({ "device": "ours", "size": 16 });
        Ok((rig.driver().qmp("ringbuf-read", arguments)? == "x").then_some(()))
    })?;
    end(holder)
}

fn end(process: Process) -> Result<()> {
    process.signal(Signal::SIGKILL)?;
    process.wait().map(drop)
}

fn subsystem_stays(harness: &Harness, rig: &Rig) -> Result<()> {
    await_node(harness, rig, "i2c-0")?;
    let refusal = rig.guest().sh("! rmmod i2c_dev 2>&1")?;
    ensure!(refusal.contains("in use"), "rmmod says: {refusal}");
    Ok(())
}

fn early_opens(harness: &Harness, rig: &Rig) -> Result<()> {
    let drivers = "/sys/bus/virtio/drivers/virtio_devfile";
    await_node(harness, rig, "pcmC0D1c")?;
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
    await_node(harness, rig, "i2c-0")?;
    await_node(harness, rig, "pcmC0D1c")?;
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

fn plug_camera(harness: &Harness, rig: &Rig) -> Result<Process> {
    let camera = rig.driver().spawn(python("webcam.py", ""))?;
    await_true(harness, rig.driver(), "[ -e /dev/v4l/by-id/*-index0 ]")?;
    Ok(camera)
}

fn unplug_camera(harness: &Harness, rig: &Rig, camera: Process) -> Result<()> {
    end(camera)?;
    await_true(harness, rig.driver(), "[ ! -e /dev/v4l/by-id/*-index0 ]")
}

fn vendor_controls(harness: &Harness, rig: &Rig) -> Result<()> {
    let mut outputs = Vec::new();
    for machine in [rig.driver(), rig.guest()] {
        let camera = plug_camera(harness, rig)?;
        let node = await_node(harness, rig, "video0")?;
        let output = machine.run(python("webcam_calls.py vendor_controls", &node))?;
        outputs.push(String::from_utf8(output.success()?)?);
        unplug_camera(harness, rig, camera)?;
        await_true(harness, rig.guest(), "[ ! -e /dev/video0 ]")?;
    }
    ensure!(outputs[0] == outputs[1], "{}", outputs.join("\nis not\n"));
    Ok(())
}

/// A replugged camera comes back with automatic exposure, in which it refuses the saved exposure
/// time.
fn inactive_controls(harness: &Harness, rig: &mut Rig) -> Result<()> {
    rig.stop_daemon()?;
    let mut camera = plug_camera(harness, rig)?;
    rig.start_daemon(&words(
        "--reattach --reattach-timeout=600 --device /dev/video0",
    ))?;
    let node = await_node(harness, rig, "video0")?;
    let program = Repl::of(rig.guest(), python("webcam_calls.py settings", &node))?;
    program.expect("exposure=300", "EACCES brightness=50 mode=3 exposure=100")?;
    program.say("mode=1")?;
    program.say("exposure=300 brightness=7")?;
    for (mode, restored) in [
        ("mode=3", "ok brightness=7 mode=3 exposure=100"),
        ("mode=1", "ok brightness=7 mode=1 exposure=300"),
    ] {
        program.say(mode)?;
        unplug_camera(harness, rig, camera)?;
        camera = plug_camera(harness, rig)?;
        program.expect("", restored)?;
    }
    program.end()?;
    end(camera)
}
