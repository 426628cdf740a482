// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs the guest driver and the daemon in emulated arm64 VMs.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::compare::{compare, with_input_inhibited};
use devfile_harness::{Harness, Scenario, VM_WORK};
use serde_json::Value;
use xtask::agent::{Agent, Job};
use xtask::checkout::{self, Snapshot};
use xtask::cmd::{self, Run};
use xtask::rig::{Config, Mode};
use xtask::setup::{Artifacts, arm64};
use xtask::spec_abi;

/// A first run must fetch the system and build for it.
const LIMIT: u64 = 1800;

pub const SLOW: &[Scenario] = &[
    Scenario::new("arm64/specs", LIMIT, specs),
    Scenario::new("arm64/host", LIMIT, host),
    Scenario::new("arm64/daemon", LIMIT, daemon),
    Scenario::new("arm64/driver-vm", LIMIT, driver_vm),
];

const ON_A_PTY: &[&str] = &[
    "python3 $PROGRAMS/serial_port.py all_byte_values",
    "python3 $PROGRAMS/serial_port.py odd_rates",
    "python3 $PROGRAMS/file_operations.py eintr_and_restart",
];
const ON_MEMORY_DEVICES: &str =
    r#"set -- $DEVICES; DEVICES="$3 $4 $5" python3 $PROGRAMS/memory_devices.py sizes"#;
/// How much of a partly valid buffer a driver fills depends on its machine's architecture.
const WITH_AN_ARM64_DRIVER: &[&str] = &[
    "python3 $PROGRAMS/file_operations.py bad_addresses",
    "python3 $PROGRAMS/file_operations.py signal_storm",
    "python3 $PROGRAMS/input_device.py by_read",
    "python3 $PROGRAMS/input_device.py ioctls",
    "$PROGRAMS/compat_caller-32",
    "set -- $DEVICES; v4l2-ctl -d $4 --list-formats --get-fmt-video --get-ctrl brightness",
    "set -- $DEVICES; v4l2-ctl -d $4 --set-ctrl osd_text_mode=2 --set-fmt-video width=320,height=180
     v4l2-ctl -d $4 --stream-user --stream-count 2 --stream-to - 2>/dev/null | cksum",
];

/// The tests of each target that run in the VM. The others need gcc, or a faster machine.
const UNIT_TESTS: [(&str, &str); 2] = [
    ("devfile_base", ""),
    ("daemon", "sandbox:: blocking:: files::"),
];

fn specs(_: &Harness) -> Result<()> {
    spec_abi::check_on_arm64()
}

/// An arm64 guest uses this machine's devices, but not through a spec from this machine's headers.
fn host(harness: &Harness) -> Result<()> {
    let devices = |work: &str| {
        let pty = ["data", "control"].map(|name| format!("{work}/far/{name}"));
        let memory = ["/dev/zero", "/dev/null", "/dev/urandom"].map(String::from);
        [&pty[..], &memory].concat()
    };
    let work = harness.work.to_string_lossy();
    fs::write(harness.work.join("own.spec"), "spec own\nallow read\n")?;
    let config = Config::new(Mode::Host)
        .setup("python3 $PROGRAMS/device_peer.py $WORK/far; python3 $PROGRAMS/device_peer.py $WORK/other")
        .devices(devices(&work))
        .daemon_args([
            format!("--device={work}/other/data"),
            format!("--spec={work}/other/data={work}/own.spec"),
        ]);
    harness.with_rig_of(&Artifacts::for_arm64()?, config, |rig| {
        let (guest, own) = (rig.guest(), devices(VM_WORK));
        guest.expect("uname -m", "aarch64")?;
        guest.sh("test -d /sys/module/devfile_tty")?;
        rig.run_setup(guest, &own)?;
        for script in ON_A_PTY.iter().chain(&[ON_MEMORY_DEVICES]) {
            let native = Job::shell(script).env("DEVICES", own.join(" "));
            compare_runs(guest, native, guest, script)?;
        }
        let refused = "dmesg | grep 'its spec was compiled for another architecture'";
        guest.await_true(refused, Duration::from_secs(60))?;
        guest.expect("ls /sys/class/devfile | wc -l", "5")
    })
}

/// The arm64 daemon passes its own tests, in which the test plays QEMU and the guest.
fn daemon(harness: &Harness) -> Result<()> {
    let artifacts = Artifacts::for_arm64()?;
    let messages = arm64::cargo("test")?
        .args([
            "--no-run",
            "--lib",
            "--test=daemon",
            "--message-format=json",
        ])
        .read()?;
    let share = harness.work.join("share");
    for message in messages.lines() {
        let message: Value = serde_json::from_str(message)?;
        let (name, file) = (&message["target"]["name"], &message["executable"]);
        if let (Some(name), Some(file)) = (name.as_str(), file.as_str())
            && UNIT_TESTS.iter().any(|test| test.0 == name)
        {
            checkout::copy(file.as_ref(), &share.join(name))?;
        }
    }
    let config = Config {
        share: Some(share),
        ..Config::new(Mode::Native)
    };
    // The tests have the path at which the daemon was built.
    let built = &artifacts.arm64.as_ref().context("no daemon")?.daemon;
    let built = cmd::quote(&built.to_string_lossy());
    harness.with_rig_of(&artifacts, config, |rig| {
        let vm = rig.guest();
        vm.sh(&format!("install -D /usr/local/bin/vhost-devfile {built}"))?;
        for (name, filters) in UNIT_TESTS {
            let output = vm.sh(&format!("$PROGRAMS/{name} {filters} 2>&1"))?;
            ensure!(
                output.contains("test sandbox::"),
                "{name} ran only: {output}"
            );
        }
        Ok(())
    })
}

/// An arm64 guest uses the devices of an arm64 driver VM, through the engine there.
fn driver_vm(harness: &Harness) -> Result<()> {
    let artifacts = Artifacts::for_arm64()?;
    let setup = "modprobe uinput; modprobe vivid node_types=0x1 num_inputs=1 input_types=0
                 python3 $PROGRAMS/device_peer.py $WORK/far --input";
    let nodes = ["data", "control", "event"].map(|name| format!("{VM_WORK}/far/{name}"));
    let config = Config {
        share: Some(programs(harness, &artifacts)?),
        ..Config::default()
    };
    let devices = nodes.into_iter().chain(["/dev/video0".into()]);
    harness.with_rig_of(&artifacts, config.setup(setup).devices(devices), |rig| {
        let sandboxed = "for pid in $(busybox pidof vhost-devfile); do cat /proc/$pid/status; done | grep -c 'Seccomp:.2'";
        rig.driver().expect(sandboxed, "1")?;
        for script in ON_A_PTY.iter().chain(WITH_AN_ARM64_DRIVER) {
            compare_runs(rig.driver(), Job::shell(script), rig.guest(), script)?;
        }
        Ok(())
    })
}

/// The test programs that are in Python, and one for 32-bit Arm.
fn programs(harness: &Harness, artifacts: &Artifacts) -> Result<PathBuf> {
    let dir = harness.work.join("programs");
    Snapshot::take(&checkout::top().join("ci/system/programs"), |_| true)?.write_to(&dir)?;
    let mut gcc = artifacts.root.command(&dir, "arm-linux-gnueabihf-gcc");
    gcc.args(["-static", "compat_caller.c", "-o", "compat_caller-32"])
        .run()?;
    Ok(dir)
}

fn compare_runs(machine: &Agent, native: Job, guest: &Agent, script: &str) -> Result<()> {
    let native = with_input_inhibited(guest, || machine.run(native)?.success());
    let native = native.context("native run")?;
    let forwarded = guest.run(Job::shell(script))?.success()?;
    compare(&native, &forwarded).with_context(|| script.to_owned())
}
