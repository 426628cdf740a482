// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The KVM extension, between a real guest and a real driver VM.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use xtask::agent::{Job, Process};
use xtask::cmd::words;
use xtask::rig::{Config, Mode, Rig, option_value};

const TIMEOUT: Duration = Duration::from_secs(30);

pub const STOPPED_RELAY: Scenario = Scenario::new("kvm/stopped-relay", 300, stopped_relay);

pub const NESTED: &[Scenario] = &[
    Scenario::new("kvm/lifecycle", 300, lifecycle),
    Scenario::new("kvm/assigned-devices", 300, assigned_devices),
];

pub(super) fn with_pty_and_zero() -> Config {
    Config::new(Mode::Kvm)
        .setup("$PROGRAMS/kvm_calls echo /tmp/pty &")
        .devices(["/tmp/pty", "/dev/zero"])
}

/// KVM's counters, as `vhost-devfile status` has them; null if the calls go through the relay.
pub(super) fn counters(rig: &Rig) -> Result<Value> {
    let status = Job::new(["vhost-devfile", "status", "--json"]).args([rig.socket("guest")]);
    let status: Value = serde_json::from_slice(&rig.host().run(status)?.success()?)?;
    Ok(status[0]["guests"][0]["kvm"].clone())
}

/// Starts ci/system/programs/kvm_calls.c, and waits until it has its files open and one page mapped.
pub(super) fn start_caller(rig: &Rig) -> Result<Process> {
    let caller = rig.guest().start("exec $PROGRAMS/kvm_calls use $DEVICES")?;
    caller.expect_line("open").map(|()| caller)
}

fn make_all_calls(caller: &Process) -> Result<()> {
    let mut orders = ["echo 3", "ioctl 3", "poll 3", "byte 3", "megabyte 1"].iter();
    orders.try_for_each(|order| caller.expect(order, "done"))
}

fn await_mapped_pages(harness: &Harness, rig: &Rig, pages: u64) -> Result<()> {
    let what = format!("KVM to have {pages} pages mapped");
    harness.deadline.until(&what, TIMEOUT, || {
        Ok(counters(rig)?["mapped_pages"] == pages)
    })
}

fn stopped_relay(harness: &Harness) -> Result<()> {
    harness.with_rig(with_pty_and_zero(), |rig| {
        let caller = start_caller(rig)?;
        await_mapped_pages(harness, rig, 1)?;

        // Stop both the supervisor and its worker, which is in a session of its own.
        let relay = format!("{0} $(pgrep -P {0})", rig.daemon()?.pid()?);
        rig.host().sh(&format!("kill -STOP {relay}"))?;
        make_all_calls(&caller)?;
        let states = rig.host().sh(&format!("ps -o state= {relay}"))?;
        ensure!(
            states == "T\nT",
            "the relay has not stayed stopped: {states}"
        );
        rig.host().sh(&format!("kill -CONT {relay}"))?;

        caller.finish()?;
        await_mapped_pages(harness, rig, 0)?;
        let doctor = rig.host().run(Job::new(["vhost-devfile", "doctor"]))?;
        let doctor = String::from_utf8_lossy(&doctor.stdout);
        ensure!(doctor.contains("KVM has it"), "{doctor}");
        Ok(())
    })
}

fn lifecycle(harness: &Harness) -> Result<()> {
    let mut config = with_pty_and_zero();
    config.daemon_args = vec!["--heartbeat-timeout=20".into()];
    harness.with_rig(config, |rig| {
        let caller = start_caller(rig)?;
        for vm in [rig.guest(), rig.driver()] {
            caller.send("echo 300")?;
            for _ in 0..3 {
                vm.pause()?;
                vm.resume()?;
            }
            caller.expect_line("done").context("across pauses")?;
        }
        caller.expect("interrupt 1", "done")?;
        caller.close_stdin();
        caller.wait()?;

        let shims = "$(ls /sys/module/virtio_devfile/holders)";
        let reload =
            format!("udevadm settle; rmmod {shims} virtio_devfile; modprobe virtio_devfile");
        rig.guest().sh(&reload)?;
        rig.wait_for_nodes()?;
        let caller = start_caller(rig)?;
        make_all_calls(&caller).context("after a reset")?;
        await_mapped_pages(harness, rig, 1)?;

        rig.take_daemon()?.end_with(Signal::SIGKILL)?;
        // KVM goes on carrying calls until the worker has died too.
        let failure = harness.deadline.retry("a call to fail", TIMEOUT, || {
            caller.send("ioctl 1")?;
            Ok(Some(caller.line()?).filter(|line| line != "done"))
        })?;
        ensure!(failure == "No such device", "without a relay: {failure}");
        rig.start_daemon(&["--heartbeat-timeout=20".into()])?;
        let caller = start_caller(rig)?;
        make_all_calls(&caller).context("under a new relay")?;
        await_mapped_pages(harness, rig, 1)?;

        // The relay can notice a stopped engine only by its missing heartbeat.
        let engine = format!("$(pgrep -P {})", rig.engine()?.pid()?);
        rig.driver().sh(&format!("kill -STOP {engine}"))?;
        caller
            .expect("ioctl 1", "No such device")
            .context("with a hung engine")?;
        rig.driver().sh(&format!("kill -CONT {engine}"))?;
        rig.wait_for_nodes()?;

        let caller = start_caller(rig)?;
        rig.take_engine()?;
        rig.driver_mut().kill()?;
        caller.expect("ioctl 1", "No such device")?;
        caller.expect("touch 1", "done")?;
        caller.close_stdin();
        caller.wait()?;
        rig.guest_mut().power_off()
    })
}

/// Binds the outer VM's sound card and display to VFIO, so that they can be given to the driver VM.
const ASSIGN: &str = r#"modprobe vfio-pci
for device in 0000:00:10.0 0000:00:11.0; do
    cd /sys/bus/pci/devices/$device
    echo vfio-pci >driver_override
    [ ! -e driver ] || echo $device >driver/unbind
    echo $device >/sys/bus/pci/drivers_probe
done
udevadm settle"#;

const AWAIT_DRIVERS: &str =
    "until [ -e /dev/snd/controlC0 ] && [ -e /dev/dri/card0 ]; do sleep 0.1; done";

fn assigned_devices(harness: &Harness) -> Result<()> {
    let (sound, picture) = (
        harness.work.join("sound.wav"),
        harness.work.join("picture.ppm"),
    );

    let mut outer = words(
        "-machine kernel-irqchip=split -device intel-iommu,intremap=on,caching-mode=on \
         -device intel-hda,addr=10.0 -device hda-output,audiodev=file,mixer=off \
         -device bochs-display,addr=11.0,romfile=,id=screen -audiodev",
    );
    outer.push(format!(
        "wav,id=file,out.frequency=48000,path={}",
        option_value(&sound)
    ));
    let config = Config {
        mode: Mode::Kvm,
        outer_qemu_args: outer,
        outer_setup: Some(ASSIGN.into()),
        qemu_args: words("-device vfio-pci,host=00:10.0 -device vfio-pci,host=00:11.0,addr=11.0"),
        setup: Some(AWAIT_DRIVERS.into()),
        devices: vec!["/dev/dri/card0".into(), "/dev/snd/controlC0".into()],
        ..Config::default()
    };
    harness.with_rig(config, |rig| {
        let script = "set -- $DEVICES; exec $PROGRAMS/drm_paint paint $1";
        let painter = rig.guest().start(script)?;
        painter.line()?;
        let arguments = json!({ "filename": picture, "device": "screen" });
        rig.outer().qmp("screendump", arguments)?;
        ensure!(
            std::fs::read(&picture)? == super::display::painted_picture(),
            "the display shows another picture"
        );
        await_mapped_pages(harness, rig, 640 * 480 * 4 / 4096)?;
        painter.finish()?;

        // Play one second of a constant sample ("a\n"), which neither silence nor noise would give.
        rig.guest()
            .sh("until [ -e /dev/snd/pcmC0D0p ]; do sleep 0.1; done
            seq 96000 | sed 's/.*/a/' | aplay -q -M -D hw:0 -f dat --buffer-size=65536")?;
        let recording = std::fs::read(&sound)?;
        let heard = recording
            .chunks(2)
            .filter(|sample| sample == b"a\n")
            .count();
        ensure!(
            heard > 48_000,
            "only {heard} of 96000 samples have reached the codec"
        );
        Ok(())
    })
}
