// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Guests and driver VMs on an unpatched QEMU, whose disk device we borrow.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::compare::with_input_inhibited;
use devfile_harness::{Harness, Scenario};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use xtask::agent::{Job, Sink};
use xtask::cmd::words;
use xtask::rig::{Config, Mode, Rig, option_value};
use xtask::setup::Artifacts;
use xtask::setup::kernel::Kernel;
use xtask::setup::stock_qemu::DEVICE;
use xtask::setup::stock_qemu::StockQemu::{self, Bookworm, Trixie};
use xtask::setup::versions::Versions;

use super::lifecycle;

const TIMEOUT: Duration = Duration::from_secs(60);

pub const ALL: &[Scenario] = &[
    Scenario::new("stock-qemu/debian-12/restarts/driver-vm", 400, |it| {
        restarts(it, Bookworm)
    }),
    Scenario::new("stock-qemu/debian-12/firmware", 120, |it| {
        firmware(it, Bookworm)
    }),
];

pub const SLOW: &[Scenario] = &[
    Scenario::new("stock-qemu/debian-12/hot-plug", 400, |it| {
        hot_plug(it, Bookworm)
    }),
    Scenario::new("stock-qemu/debian-12/lifecycle/driver-vm", 400, |it| {
        lifecycle::live(it, on(Bookworm, Mode::DriverVm))
    }),
    Scenario::new("stock-qemu/debian-12/reset", 400, |it| reset(it, Bookworm)),
    Scenario::new("stock-qemu/debian-12/restart-in-a-pause", 400, |it| {
        restart_in_a_pause(it, Bookworm)
    }),
    Scenario::new(
        "stock-qemu/debian-13/camera-for-our-device",
        400,
        camera_for_our_device,
    ),
    Scenario::new("stock-qemu/debian-13/firmware", 120, |it| {
        firmware(it, Trixie)
    }),
    Scenario::new("stock-qemu/debian-13/hot-plug", 400, |it| {
        hot_plug(it, Trixie)
    }),
    Scenario::new("stock-qemu/debian-13/lifecycle/host", 400, |it| {
        lifecycle::live(it, on(Trixie, Mode::Host))
    }),
    Scenario::new("stock-qemu/debian-13/other-kernels", 900, other_kernels),
    Scenario::new("stock-qemu/debian-13/reset", 400, |it| reset(it, Trixie)),
    Scenario::new("stock-qemu/debian-13/restart-in-a-pause", 400, |it| {
        restart_in_a_pause(it, Trixie)
    }),
    Scenario::new("stock-qemu/debian-13/restarts/driver-vm", 400, |it| {
        restarts(it, Trixie)
    }),
];

pub const NESTED: &[Scenario] = &[Scenario::new(
    "stock-qemu/input-and-hidraw/nested-host",
    300,
    input_and_hidraw,
)];

pub(super) fn on(qemu: StockQemu, mode: Mode) -> Config {
    Config {
        stock_qemu: Some(qemu),
        driver_vm_stock_qemu: Some(qemu),
        ..Config::new(mode)
    }
}

const READ_ZEROS: &str = "head -c 4M $DEVICES | cmp -n 4M - /dev/zero";

/// Holds the node open, and for each line of input says how a read goes.
const READER: &str = r#"exec 3<$DEVICES
while read -r _; do head -c 1 <&3 2>&1 >/dev/null | sed 's/.*: //' | grep . || echo ok; done"#;

fn restarts(harness: &Harness, qemu: StockQemu) -> Result<()> {
    harness.with_rig(on(qemu, Mode::DriverVm).devices(["/dev/zero"]), |rig| {
        for signal in [Signal::SIGKILL, Signal::SIGTERM] {
            let reader = rig.guest().start(READER)?;
            reader.expect("read", "ok")?;
            for vm in [rig.guest(), rig.driver()] {
                vm.pause()?;
                vm.resume()?;
            }
            reader.expect("read", "ok").context("after a pause")?;

            rig.take_daemon()?.end_with(signal)?;
            for vm in [rig.guest(), rig.driver()] {
                vm.qmp("query-status", json!({}))?;
            }
            rig.start_daemon(&[])?;
            reader.expect("read", "No such device")?;
            reader.finish()?;
            rig.guest().sh(READ_ZEROS)?;
        }
        rig.guest_mut().power_off()
    })
}

/// QEMU 10.0 takes the next daemon up by itself. 7.2 needs the replug that the daemon asks for.
fn restart_in_a_pause(harness: &Harness, qemu: StockQemu) -> Result<()> {
    const READ: &str = "head -c 1 /dev/devfile/zero";
    let [socket, log] = ["added.sock", "added.log"].map(|name| harness.work.join(name));
    let start_daemon = || {
        let daemon = Job::new([&harness.artifacts.product()?.daemon])
            .args(["--device", "/dev/zero", "--socket-path"])
            .args([&socket]);
        (harness.host).spawn(daemon.output(Sink::Memory, Sink::File(log.clone())))
    };
    let first = start_daemon()?;
    (harness.deadline).until("the socket", TIMEOUT, || Ok(socket.exists()))?;
    let (path, reconnect) = (option_value(&socket), qemu.reconnect_option());
    let device = format!("{DEVICE},id=added,chardev=added,bus=ours");
    let config = on(qemu, Mode::Host)
        .devices(["/dev/null"])
        .guest_qemu_args([
            "-chardev",
            &format!("socket,id=added,path={path},{reconnect}"),
            "-device",
            "pcie-root-port,id=ours,chassis=1",
            "-device",
            &device,
        ]);
    harness.with_rig(config, |rig| {
        let guest = rig.guest();
        let await_socket = |is_connected| {
            harness.deadline.until("QEMU's socket", TIMEOUT, || {
                let chardevs = guest.qmp("query-chardev", json!({}))?;
                let mut chardevs = chardevs.as_array().into_iter().flatten();
                let ours = chardevs.find(|it| it["label"] == "added");
                let name = ours.and_then(|it| it["filename"].as_str());
                Ok(name.context("no chardev")?.starts_with("disconnected") != is_connected)
            })
        };
        guest.await_true(READ, TIMEOUT)?;
        guest.pause()?;
        first.end_with(Signal::SIGTERM)?;
        await_socket(false)?;
        let _next = start_daemon()?;
        await_socket(true)?;
        guest.resume()?;
        if qemu == Bookworm {
            harness.deadline.until("the advice", TIMEOUT, || {
                Ok(std::fs::read_to_string(&log)?.contains("plug it in again"))
            })?;
            guest.qmp("device_del", json!({ "id": "added" }))?;
            guest.await_true("test ! -e /dev/devfile/zero", TIMEOUT)?;
            // QEMU releases the id a moment after the guest has released the device.
            let add = || Ok(add_device(rig).ok());
            harness.deadline.retry("the device", TIMEOUT, add)?;
        }
        guest.await_true(READ, TIMEOUT)?;
        rig.guest_mut().power_off()
    })
}

/// The guest has windows, but no page of this driver VM may enter them, so it must use shadows.
fn camera_for_our_device(harness: &Harness) -> Result<()> {
    const CAPTURE: &str = "for case in frames mappings; do python3 $PROGRAMS/camera.py $case; done";
    let mut config = Config::default()
        .setup("modprobe vivid node_types=0x1 num_inputs=1 input_types=0")
        .devices(["/dev/video0"]);
    config.driver_vm_stock_qemu = Some(Trixie);
    harness.with_rig(config, |rig| compare(rig, CAPTURE))
}

fn compare(rig: &Rig, script: &str) -> Result<()> {
    let native = with_input_inhibited(rig.guest(), || rig.device_side().sh(script))?;
    let forwarded = rig.guest().sh(script)?;
    ensure!(
        !native.is_empty() && native == forwarded,
        "native:\n{native}\nforwarded:\n{forwarded}"
    );
    Ok(())
}

/// The guest's lock on the real node shows whether its file is still open.
fn reset(harness: &Harness, qemu: StockQemu) -> Result<()> {
    let far = harness.work.join("far").display().to_string();
    let config = on(qemu, Mode::Host)
        .setup(format!("python3 $PROGRAMS/device_peer.py {far}"))
        .devices([format!("{far}/data")]);
    harness.with_rig(config, |rig| {
        let holder = rig
            .guest()
            .start("exec flock $DEVICES -c 'echo locked; cat'")?;
        holder.expect_line("locked")?;
        rig.guest().pause()?;
        let is_free = "flock --nonblock $DEVICES true";
        rig.host().sh(&format!("! {is_free}"))?;
        match qemu {
            // This version reports no reset, so the guest's driver must start first.
            Bookworm => rig.guest_mut().reset()?,
            Trixie => {
                rig.guest()
                    .qmp("set-action", json!({ "reboot": "reset" }))?;
                rig.guest().qmp("system_reset", json!({}))?;
            }
        }
        rig.host().await_true(is_free, TIMEOUT)
    })
}

/// Kernels differ in how a driver reads a disk's features, and in what `virtio_blk` does with ours.
fn other_kernels(harness: &Harness) -> Result<()> {
    for (guest, driver_vm) in [
        (Kernel::Backports, Kernel::Bookworm),
        (Kernel::Bookworm, Kernel::Backports),
    ] {
        let qemu = Some(Trixie);
        let artifacts = Artifacts::with_versions(Versions {
            guest,
            driver_vm,
            qemu,
        })?;
        let config = Config::default().devices(["/dev/zero"]);
        let rig = Rig::boot(&artifacts, config, harness.deadline.clone())?;
        rig.guest()
            .sh(READ_ZEROS)
            .map_err(|error| rig.explain(error))?;
        rig.check_kernels()?;
    }
    Ok(())
}

/// With no kernel to boot, the firmware tries each disk.
fn firmware(harness: &Harness, qemu: StockQemu) -> Result<()> {
    let [socket, log] = ["socket", "firmware.log"].map(|name| harness.work.join(name));
    let daemon = Job::new([&harness.artifacts.product()?.daemon])
        .args(["--device", "/dev/zero", "--trace", "--socket-path"])
        .args([&socket]);
    let daemon = harness.host.spawn(daemon)?;
    harness
        .deadline
        .until("the socket", TIMEOUT, || Ok(socket.exists()))?;
    let machine = "-nodefaults -display none -accel tcg -m 128M -machine q35,memory-backend=ram \
                   -object memory-backend-memfd,id=ram,size=128M,share=on \
                   -device isa-debugcon,iobase=0x402,chardev=log";
    let job = Job::new([qemu.get()?])
        .args(words(machine))
        .args([
            "-chardev",
            &format!("file,id=log,path={}", option_value(&log)),
        ])
        .args([
            "-chardev",
            &format!("socket,id=c,path={}", option_value(&socket)),
        ])
        .args(["-device", &format!("{DEVICE},chardev=c")]);
    let qemu = harness.host.spawn(job)?;
    let log = harness.deadline.retry("the firmware", TIMEOUT, || {
        qemu.check_running("QEMU")?;
        let log = std::fs::read_to_string(&log).unwrap_or_default();
        Ok(log.contains("No bootable device").then_some(log))
    })?;
    ensure!(log.contains("is unsupported"), "the firmware said:\n{log}");
    let calls = daemon.end_with(Signal::SIGTERM)?.stderr;
    let calls = String::from_utf8_lossy(&calls).to_lowercase();
    ensure!(!calls.contains("open"), "the daemon said:\n{calls}");
    Ok(())
}

const REAL_DISK: &str = r#"until disk=$(grep -lx real /sys/block/vd*/serial); do sleep 0.1; done
disk=/dev/$(basename "${disk%/serial}")
udevadm settle
head -c 1M /dev/urandom >/tmp/data
dd if=/tmp/data of="$disk" oflag=direct bs=64k status=none
dd if="$disk" iflag=direct bs=64k status=none | cmp - /tmp/data
cat /sys/block/"${disk#/dev/}"/device/features"#;

/// Also keeps udev from loading the module again.
const UNLOAD: &str = "udevadm control --stop-exec-queue; dmesg --clear
rmmod $(ls /sys/module/virtio_devfile/holders) virtio_devfile";

/// Plugs our device in and out beside a real disk, with and without our module.
fn hot_plug(harness: &Harness, qemu: StockQemu) -> Result<()> {
    let [socket, disk] = ["added.sock", "disk"].map(|name| harness.work.join(name));
    std::fs::File::create(&disk)?.set_len(1 << 20)?;
    let daemon = Job::new([&harness.artifacts.product()?.daemon]);
    let daemon = daemon.args(["--device", "/dev/zero", "--socket-path"]);
    let _daemon = harness.host.spawn(daemon.args([&socket]))?;
    let drive = format!("if=none,id=real,format=raw,file={}", option_value(&disk));
    let slots =
        "-device pcie-root-port,id=ours,chassis=1 -device pcie-root-port,id=other,chassis=2";
    let config = on(qemu, Mode::Host)
        .devices(["/dev/null"])
        .guest_qemu_args(slots.split(' ').chain(["-drive", &drive]));
    harness.with_rig(config, |rig| {
        let guest = rig.guest();
        let real = json!({
            "driver": "virtio-blk-pci", "drive": "real", "serial": "real", "bus": "other",
        });
        guest.qmp("device_add", real)?;
        let (features, disks) = (guest.sh(REAL_DISK)?, guest.sh("ls /sys/block")?);

        let address = json!({ "type": "unix", "data": { "path": socket } });
        let backend = json!({ "type": "socket", "data": { "addr": address, "server": false } });
        for has_module in [true, false] {
            if !has_module {
                guest.sh(UNLOAD)?;
            }
            plug(rig, &backend)?;
            if !has_module {
                guest.await_true("dmesg | grep 'virtio_blk.*probe.*failed'", TIMEOUT)?;
                ensure!(guest.sh("ls /sys/block")? == disks, "a disk has appeared");
                guest.sh("udevadm control --start-exec-queue")?;
            }
            guest.await_true("head -c 1 /dev/devfile/zero", TIMEOUT)?;
            ensure!(
                guest.sh(REAL_DISK)? == features,
                "the real disk has changed"
            );
            guest.qmp("device_del", json!({ "id": "added" }))?;
            guest.await_true("test ! -e /dev/devfile/zero", TIMEOUT)?;
            // QEMU releases the chardev a moment after the guest has released the device.
            let remove = || Ok(guest.qmp("chardev-remove", json!({ "id": "added" })).ok());
            harness.deadline.retry("the chardev", TIMEOUT, remove)?;
        }
        guest.await_true("echo x >/dev/devfile/null", TIMEOUT)?;
        rig.guest_mut().power_off()
    })
}

fn plug(rig: &Rig, backend: &Value) -> Result<()> {
    let chardev = json!({ "id": "added", "backend": backend });
    rig.guest().qmp("chardev-add", chardev)?;
    add_device(rig)
}

fn add_device(rig: &Rig) -> Result<()> {
    let device = json!({
        "driver": "vhost-user-blk-pci", "id": "added", "chardev": "added", "bus": "ours",
        "num-queues": 3, "queue-size": 512,
    });
    rig.guest().qmp("device_add", device).map(drop)
}

const SET_UP: &str = "modprobe -a evdev uinput uhid hid_generic
python3 $PROGRAMS/device_peer.py /tmp/far --input
python3 $PROGRAMS/hid_peer.py /tmp";

const DEVICES: &str = "/tmp/far/data /tmp/far/control /tmp/far/event /tmp/token /tmp/control";

const PROGRAMS: &str = r#"set -- $DEVICES
for case in by_read by_epoll; do python3 $PROGRAMS/input_device.py $case; done
for case in feature_reports one_report_for_each_read; do
    DEVICES="$4 $5 $4" python3 $PROGRAMS/hidapi_program.py $case
done"#;

/// The host is a VM, because this machine may have neither uinput nor uhid. The disk device is the
/// one in our own build of QEMU, which we do not patch.
fn input_and_hidraw(harness: &Harness) -> Result<()> {
    let config = Config {
        mode: Mode::NestedHost,
        guest_device: DEVICE,
        setup: Some(SET_UP.into()),
        devices: DEVICES.split(' ').map(String::from).collect(),
        ..Config::default()
    };
    harness.with_rig(config, |rig| compare(rig, PROGRAMS))
}
