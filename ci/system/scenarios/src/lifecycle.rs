// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The daemon and the nodes survive a pause, a reload of the guest's module, and a reboot.

use anyhow::{Context, Result, ensure};
use devfile_harness::process_tree::ProcessTree;
use devfile_harness::{Harness, Scenario};
use xtask::agent::Job;
use xtask::cmd::words;
use xtask::rig::{Config, Mode, Rig};

pub const ALL: &[Scenario] = &[
    Scenario::new("lifecycle/host", 400, |harness| {
        live(harness, Config::new(Mode::Host))
    }),
    Scenario::new("lifecycle/private-ram-is-refused", 400, private_ram),
];

pub const SLOW: &[Scenario] = &[Scenario::new("lifecycle/driver-vm", 400, |harness| {
    live(harness, Config::new(Mode::DriverVm))
})];

const READ_ONE_BYTE: &str =
    "set -- $DEVICES; exec 3<$1; echo open; exec dd bs=1 count=1 status=none <&3";

/// Has device_peer.py send an `x` on its data pty.
const SEND: &str = "set -- $DEVICES; echo send 78 >$2; head -n 1 $2";

pub fn live(harness: &Harness, config: Config) -> Result<()> {
    let mode = config.mode;
    let far = match mode {
        Mode::Host => harness.work.join("far").display().to_string(),
        _ => "/tmp/far".into(),
    };
    let config = config
        .setup(format!("python3 $PROGRAMS/device_peer.py {far}"))
        .devices([format!("{far}/data"), format!("{far}/control")]);
    harness.with_rig(config, |rig| {
        let send = SEND.replace("$DEVICES", &format!("{far}/data {far}/control"));
        read_survives(rig, &send, true).context("across a pause")?;

        let shims = "$(ls /sys/module/virtio_devfile/holders)";
        rig.guest().sh(&format!(
            "udevadm settle; rmmod {shims} virtio_devfile; modprobe virtio_devfile"
        ))?;
        rig.wait_for_nodes()?;
        read_survives(rig, &send, false).context("after reloading the module")?;

        // A read left over from the last boot would take the byte.
        let reader = rig.guest().spawn(Job::shell(READ_ONE_BYTE))?;
        reader.line()?;
        rig.guest_mut().reset()?;
        rig.wait_for_nodes()?;
        read_survives(rig, &send, false).context("after a reset")?;

        if mode == Mode::DriverVm {
            rig.take_engine()?;
            rig.driver_mut().reset()?;
            rig.set_up_driver_vm()?;
            rig.start_engine()?;
            rig.wait_for_nodes()?;
            read_survives(rig, &send, false).context("after a reset of the driver VM")?;
        }
        let workers = |rig: &Rig| ProcessTree::of(rig.host(), rig.daemon()?)?.workers();
        let before = workers(rig)?;
        rig.guest_mut().power_off()?;
        ensure!(
            mode == Mode::Host || workers(rig)? == before,
            "the guest's going has ended the relay"
        );
        rig.check_running()
    })
}

fn read_survives(rig: &Rig, send: &str, pause: bool) -> Result<()> {
    let reader = rig.guest().spawn(Job::shell(READ_ONE_BYTE))?;
    reader.line()?;
    if pause {
        rig.guest()
            .sh("until grep -qs '^0 ' /proc/$(pgrep -x dd)/syscall; do sleep 0.1; done")?;
        rig.guest().pause()?;
    }
    rig.device_side().sh(send)?;
    if pause {
        rig.guest().resume()?;
    }
    let output = reader.wait()?.success()?;
    ensure!(output == b"x", "read {}", output.escape_ascii());
    Ok(())
}

fn private_ram(harness: &Harness) -> Result<()> {
    let socket = harness.work.join("socket");
    let chardev = format!("socket,id=c,path={},reconnect-ms=500", socket.display());
    let job = Job::new([&harness.artifacts.qemu])
        .args(words("-nodefaults -display none -accel tcg -m 128M"))
        .args(["-chardev", &chardev, "-device", "virtio-devfile,chardev=c"]);
    let output = harness.host.run(job)?;
    let error = String::from_utf8_lossy(&output.stderr);
    let says_how = [
        "-object memory-backend-memfd,",
        "size=128M,share=on",
        "memory-backend=",
    ];
    ensure!(
        output.status == 1 && says_how.iter().all(|words| error.contains(words)),
        "QEMU ended with {} and said: {error}",
        output.status
    );
    Ok(())
}
