// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests of the harness itself: that its checks can fail, and that `cargo xtask vm` behaves as
//! documented.

use std::env;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use nix::sys::signal::Signal;
use serde_json::json;
use xtask::agent::{Agent, Job, SELF};
use xtask::checkout::{self, Snapshot};
use xtask::rig::{self, Config, Mode, Rig};
use xtask::setup::modules;

const TIMEOUT: Duration = Duration::from_secs(300);

pub const ALL: &[Scenario] = &[
    Scenario::new("harness/scripts-are-strict", 300, |harness| {
        scripts_are_strict(&harness.host)
    }),
    Scenario::new("harness/kernel-warning-fails", 300, kernel_warning_fails),
    Scenario::new("harness/time-limit-fails", 300, time_limit_fails),
    Scenario::new("harness/vm-is-transparent", 300, vm_is_transparent),
];

pub const SLOW: &[Scenario] = &[
    Scenario::new("harness/reset-and-kill", 300, reset_and_kill),
    Scenario::new("harness/vm-reports-a-panic", 300, vm_reports_a_panic),
    Scenario::new("harness/vm-leaves-nothing", 300, vm_leaves_nothing),
    Scenario::new("harness/vm-runs-in-each-guest", 300, vm_runs_in_each_guest),
];

pub const ON_DEBUG_KERNEL: &[Scenario] = &[
    Scenario::new("harness/debug/kernel-faults-fail", 300, kernel_faults_fail),
    Scenario::new("harness/debug/kernel-leak-fails", 300, kernel_leak_fails),
];

fn native() -> Config {
    Config::new(Mode::Native)
}

fn fails_with(result: Result<()>, expected: &str) -> Result<()> {
    let error = format!(
        "{:#}",
        result.err().context("a test that should fail has passed")?
    );
    ensure!(
        error.contains(expected),
        "expected {expected:?} in: {error}"
    );
    Ok(())
}

fn scripts_are_strict(machine: &Agent) -> Result<()> {
    for script in [
        "CHECK; echo done",
        "CHECK | cksum",
        "echo | CHECK | cat",
        "echo $(CHECK)",
        "for word in $(CHECK; echo a); do :; done",
        "check() { CHECK; echo done; }; check",
    ] {
        machine.sh(&script.replace("CHECK", "/bin/true"))?;
        let result = machine.sh(&script.replace("CHECK", "/bin/false"));
        fails_with(result.map(drop), "exited with status").context(script)?;
    }
    // A failure that the script itself tests for does not end it.
    machine.sh("word=$(false) || true; until [ $(echo | grep -c a) = 0 ]; do :; done")?;
    Ok(())
}

/// Builds the module in ci/system/scenarios/modules/`name` for the driver VM, and copies it to /tmp
/// there.
fn install_fixture(harness: &Harness, rig: &Rig, name: &str) -> Result<()> {
    let fixture = checkout::top()
        .join("ci/system/scenarios/modules")
        .join(name);
    let source = Snapshot::take(&fixture, |_| true)?;
    let root = &harness.artifacts.of_driver_vm().root;
    modules::make(root, &source, &harness.work, &[])?;
    let copy = rig.driver().start(&format!("cat >/tmp/{name}.ko"))?;
    copy.write(&fs::read(harness.work.join(format!("{name}.ko")))?)?;
    copy.finish()
}

fn kernel_warning_fails(harness: &Harness) -> Result<()> {
    let result = harness.with_rig(native(), |rig| {
        install_fixture(harness, rig, "warn")?;
        rig.driver().sh("insmod /tmp/warn.ko").map(drop)
    });
    fails_with(result, "the kernel of the driver VM complained")
}

fn kernel_faults_fail(harness: &Harness) -> Result<()> {
    let mut reports = Vec::new();
    let faults = [
        ("lock-inversion", "possible circular locking dependency"),
        ("sleep-in-atomic", "sleeping function called from invalid"),
        ("use-after-free", "KASAN: slab-use-after-free"),
    ];
    let result = harness.with_rig(native(), |rig| {
        install_fixture(harness, rig, "faults")?;
        for (fault, _) in faults {
            let before = rig.driver().console().len();
            let load = format!("insmod /tmp/faults.ko fault={fault} && rmmod faults");
            rig.driver().sh(&load)?;
            reports.push(rig::complaint(&rig.driver().console()[before..]));
        }
        Ok(())
    });
    fails_with(result, "the kernel of the driver VM complained")?;
    for ((fault, expected), report) in faults.into_iter().zip(reports) {
        let report = report.unwrap_or_default();
        ensure!(report.contains(expected), "{fault} gave {report:?}");
    }
    Ok(())
}

fn kernel_leak_fails(harness: &Harness) -> Result<()> {
    let result = harness.with_rig(native(), |rig| {
        install_fixture(harness, rig, "faults")?;
        let load = "insmod /tmp/faults.ko fault=leak";
        rig.driver().sh(load).map(drop)
    });
    // kmemleak's report has a dump of the leaked bytes, which spell "lost".
    fails_with(result, " lost.")
}

fn time_limit_fails(harness: &Harness) -> Result<()> {
    let result = harness.with_rig(native(), |rig| {
        harness.deadline.set(Duration::from_secs(1));
        rig.driver().sh("sleep 100").map(drop)
    });
    let limit = harness.deadline.stretch(Duration::from_secs(1));
    fails_with(result, &format!("the time limit of {limit:?} ran out"))
}

fn reset_and_kill(harness: &Harness) -> Result<()> {
    let config = Config {
        setup: Some("echo once >>/tmp/set-up".into()),
        ..native()
    };
    harness.with_rig(config, |rig| {
        rig.driver_mut().reset()?;
        rig.set_up_driver_vm()?;
        let text = rig.driver().sh("cat $WORK/set-up")?;
        ensure!(text == "once", "the reset has kept the VM's files");
        rig.driver_mut().kill()?;
        fails_with(
            rig.driver().qmp("query-status", json!({})).map(drop),
            "cannot reach",
        )
    })
}

fn xtask_vm(args: &[&str]) -> Job {
    // The harness puts /usr/bin first in PATH, which might lead to another Rust compiler.
    let path = env::var_os("PATH").unwrap_or_default();
    Job::new([SELF, "vm"]).args(args).env("PATH", path)
}

fn vm_is_transparent(harness: &Harness) -> Result<()> {
    let script = r#"printf '[%s]' "$@" "$DEVICES"; cat; echo noise >&2; kill -USR1 $$"#;
    let job = xtask_vm(&[
        "--mode=native",
        "--setup=echo noise",
        "--device=/dev/zero",
        "--",
    ])
    .args(["sh", "-c", script, "sh", "a  b", "", "'$x\n"]);
    let input: Vec<u8> = (0..=u8::MAX).cycle().take(1 << 20).collect();
    let xtask = harness.host.spawn(job.keep_stdin())?;
    xtask.write(&input)?;
    xtask.close_stdin();
    let output = xtask.wait()?;
    ensure!(
        output.status == 128 + Signal::SIGUSR1 as u8,
        output.describe("xtask")
    );
    let expected = [&b"[a  b][]['$x\n][/dev/zero]"[..], &input].concat();
    ensure!(
        output.stdout == expected,
        "standard output is not the command's"
    );
    ensure!(
        output.stderr.ends_with(b"noise\nnoise\n"),
        "standard error is incomplete"
    );
    Ok(())
}

fn vm_reports_a_panic(harness: &Harness) -> Result<()> {
    let job = xtask_vm(&[
        "--mode=native",
        "--",
        "sh",
        "-c",
        "echo c >/proc/sysrq-trigger",
    ]);
    let output = harness.host.run(job)?;
    let explained = String::from_utf8_lossy(&output.stderr).contains("Kernel panic");
    ensure!(output.status == 125 && explained, output.describe("xtask"));
    Ok(())
}

fn vm_leaves_nothing(harness: &Harness) -> Result<()> {
    let job = xtask_vm(&[
        "--mode=host",
        "--setup=setsid sleep 1000 &",
        "--device=/dev/zero",
        "--",
    ])
    .args(["sh", "-c", "echo running; sleep 1000"])
    .env("TMPDIR", &harness.work);
    let xtask = harness.host.spawn(job)?;
    xtask.line()?;
    // xtask, its agent, the set-up's process, the daemon and QEMU.
    ensure!(
        count_inheritors(&harness.work) >= 5,
        "cannot see xtask's processes"
    );
    xtask.signal(Signal::SIGKILL)?;
    harness
        .deadline
        .until("xtask's processes and files to go", TIMEOUT, || {
            let files = fs::read_dir(&harness.work)?.count();
            Ok(count_inheritors(&harness.work) + files == 0)
        })
}

/// Counts the processes that have inherited `tmpdir`.
fn count_inheritors(tmpdir: &Path) -> usize {
    let mark = format!("TMPDIR={}", tmpdir.display());
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let environments = processes.filter_map(|entry| fs::read(entry.path().join("environ")).ok());
    environments
        .filter(|env| env.split(|&byte| byte == 0).any(|v| v == mark.as_bytes()))
        .count()
}

fn vm_runs_in_each_guest(harness: &Harness) -> Result<()> {
    let script = r#"echo "$GUEST $(head -c 3 $DEVICES | wc -c)"; exit $((7 * GUEST))"#;
    let job = xtask_vm(&["--guests=2", "--device=/dev/zero", "--", "sh", "-c", script]);
    let output = harness.host.run(job)?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    ensure!(
        output.status == 7 && lines == ["0 3", "1 3"],
        output.describe("xtask")
    );
    Ok(())
}
