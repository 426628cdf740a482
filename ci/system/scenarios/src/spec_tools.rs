// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `devfile-spec` on real drivers: the shipped specs hold, broken ones do not, and the manual's
//! way to add a device works.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::VM_WORK;
use devfile_harness::{Harness, Scenario, suite};
use xtask::agent::{Job, Output, strict};
use xtask::checkout;
use xtask::cmd::Run;
use xtask::rig::{Config, Mode, option_value};
use xtask::setup::packages;

const RUN_IN_TURN: &str = include_str!("run-in-turn.sh");

/// The limit is long because the first of these scenarios to run compiles libbpf.
const fn scenario(name: &'static str, run: fn(&Harness) -> Result<()>) -> Scenario {
    Scenario::new(name, 1200, run)
}

pub const ALL: &[Scenario] = &[scenario("spec-tools/adding-a-device", adding_a_device)];

/// Each `verify` scenario lists suites whose set-ups can share one VM.
pub const SLOW: &[Scenario] = &[
    scenario(
        "spec-tools/broken-specs-are-caught",
        broken_specs_are_caught,
    ),
    scenario("spec-tools/verify/storage-and-buffers", |harness| {
        verify(
            harness,
            &["i2c", "scsi", "pty", "buffers"],
            &["i2c", "sg", "tty", "v4l2", "dmabuf"],
        )
    }),
    scenario("spec-tools/verify/buses-and-sound", |harness| {
        let specs = [
            "gpio",
            "gpio_lines",
            "spidev",
            "evdev",
            "snd_control",
            "snd_pcm",
            "snd_rawmidi",
        ];
        verify(harness, &["sound", "evdev", "capture", "buses"], &specs)
    }),
    scenario("spec-tools/verify/gpu-and-hid", |harness| {
        verify(harness, &["gpu", "hidraw"], &["drm", "sync_file", "hidraw"])
    }),
    scenario("spec-tools/verify/media-and-input", |harness| {
        verify(harness, &["media", "input"], &["media", "evdev"])
    }),
    scenario("spec-tools/verify/camera-and-serial", |harness| {
        verify(
            harness,
            &["usb-serial", "camera-programs"],
            &["tty", "v4l2", "media_request"],
        )
    }),
];

/// Together, these comparisons use each kind of the tracer's probes.
const QUICK: &[&str] = &[
    "i2c/messages",
    "scsi/sg-io",
    "buffers/userptr-prepared",
    "buffers/dmabuf-frames",
];

/// Each entry has a spec, one of its rules, a wrong rule to replace that with, and what `verify`
/// must then say.
const BREAKAGES: &[[&str; 4]] = &[
    [
        "i2c",
        "buf: in bytes[len]",
        "buf: opaque",
        "I2C_RDWR: the driver read undeclared memory",
    ],
    [
        "i2c",
        "buf: inout bytes[len]",
        "buf: inout bytes[len / 2]",
        "I2C_RDWR: the driver wrote undeclared memory",
    ],
    [
        "i2c",
        "out unsigned long",
        "out __u32",
        "I2C_FUNCS: the driver wrote undeclared memory: 4 bytes at arg + 4",
    ],
    [
        "sg",
        "SG_GET_SG_TABLESIZE,",
        "",
        "SG_GET_SG_TABLESIZE: the spec lacks it",
    ],
    [
        "sg",
        "dxferp: out bytes[dxfer_len]",
        "dxferp: opaque",
        "SG_IO: the driver wrote undeclared memory",
    ],
    [
        "sg",
        "iov_base: in bytes[min(iov_len, dxfer_len)]",
        "iov_base: opaque",
        "SG_IO: the driver read undeclared memory",
    ],
    [
        "v4l2",
        "m.userptr: out bytes[length] kept as (type, index, plane)",
        "m: opaque",
        "the driver pinned undeclared memory",
    ],
    [
        "v4l2",
        "m.fd: fd in as (type, index, plane)",
        "m: opaque",
        "VIDIOC_QBUF: the driver took a descriptor",
    ],
    [
        "v4l2",
        "{ fd: fd out dmabuf }",
        "",
        "VIDIOC_EXPBUF: the driver made a descriptor",
    ],
];

/// Builds `devfile-spec`, and gives it to the driver VM on a disk. Returns its path on this
/// machine.
fn install_tool(harness: &Harness, config: &mut Config) -> Result<PathBuf> {
    packages::install(packages::WORKSPACE)?;
    checkout::cargo()
        .args(["build", "--package", "devfile-spec-cli"])
        .run()?;
    let directory = harness.work.join("tool");
    let tool = directory.join("devfile-spec");
    checkout::copy(&checkout::target_dir()?.join("debug/devfile-spec"), &tool)?;
    let image = harness
        .artifacts
        .root
        .make_image(&directory, &harness.work, "tool.img")?;
    config.qemu_args.extend([
        "-drive".into(),
        format!(
            "if=none,id=tool,format=raw,readonly=on,file={}",
            option_value(&image)
        ),
        "-device".into(),
        "virtio-blk-pci,drive=tool,serial=tool,addr=1e".into(),
    ]);
    let mount = "mount -r /dev/$(grep -lx tool /sys/block/*/serial | cut -d/ -f4) /usr/local/sbin";
    config.setup = Some(format!(
        "{mount}\n{}",
        config.setup.take().unwrap_or_default()
    ));
    Ok(tool)
}

/// A VM for the comparisons named `SUITE` or `SUITE/TEST`, and a command that runs them natively.
fn native_runs(harness: &Harness, wanted: &[&str]) -> Result<(Config, Vec<String>)> {
    let suites = suite::load_all()?;
    let mut config = Config::new(Mode::Native);
    let mut command = ["sh", "-c", RUN_IN_TURN, "sh"].map(str::to_owned).to_vec();
    let mut set_up = Vec::new();
    for wanted in wanted {
        let (name, only) = wanted
            .split_once('/')
            .map_or((*wanted, None), |(a, b)| (a, Some(b)));
        let suite = suites.iter().find(|suite| suite.name == name);
        let suite = suite.with_context(|| format!("no suite is called {name}"))?;
        let devices = suite.devices.join(" ").replace("$WORK", VM_WORK);
        if !set_up.contains(&name) {
            set_up.push(name);
            let work = harness.work.to_string_lossy();
            config.qemu_args.extend(
                suite
                    .qemu_args
                    .iter()
                    .map(|arg| arg.replace("$WORK", &work)),
            );
            config.devices.extend(devices.split(' ').map(str::to_owned));
            let script = suite.setup.as_deref().unwrap_or_default();
            *config.setup.get_or_insert_default() += &format!("{script}\n");
        }
        let before = command.len();
        for test in suite
            .tests
            .iter()
            .filter(|test| only.is_none_or(|only| only == test.name))
        {
            let scripts = [test.before.as_ref(), test.peer.as_ref(), Some(&test.run)];
            command.extend([format!("{name}/{}", test.name), devices.clone()]);
            command.extend(scripts.map(|script| script.map(|it| strict(it)).unwrap_or_default()));
        }
        ensure!(command.len() > before, "no test is called {wanted}");
    }
    Ok((config, command))
}

/// Fails unless `verify` has passed, and has checked at least one call against each of `specs`.
fn expect_verified(output: Output, specs: &[&str]) -> Result<()> {
    let report = String::from_utf8_lossy(&output.stdout).into_owned();
    print!("{report}");
    output.success()?;
    for spec in specs {
        let met = report
            .lines()
            .any(|line| line.starts_with(&format!("{spec}: ")));
        ensure!(met, "no call was verified against {spec}");
    }
    Ok(())
}

fn verify(harness: &Harness, suites: &[&str], specs: &[&str]) -> Result<()> {
    let (mut config, command) = native_runs(harness, suites)?;
    install_tool(harness, &mut config)?;
    harness.with_rig(config, |rig| {
        let job = Job::new(["devfile-spec", "verify", "--"]).args(&command);
        expect_verified(rig.driver().run(job)?, specs)
    })
}

fn broken_specs_are_caught(harness: &Harness) -> Result<()> {
    let (mut config, command) = native_runs(harness, QUICK)?;
    let tool = install_tool(harness, &mut config)?;
    let trace = harness.work.join("trace");
    harness.with_rig(config, |rig| {
        let vm = rig.driver();
        vm.run(Job::new(["devfile-spec", "trace", "-o", "/tmp/trace", "--"]).args(&command))?
            .success()?;
        let recorded = vm.sh("cat /tmp/trace")?;
        harness.log("trace", recorded.as_bytes())?;
        fs::write(&trace, recorded)?;
        let verified = vm.run(Job::shell("devfile-spec verify /tmp/trace"))?;
        expect_verified(verified, &["i2c", "sg", "v4l2", "dmabuf"])?;
        let left = vm.sh(
            "cd /sys/kernel; mountpoint -q tracing || mount -t tracefs none tracing
            cat tracing/kprobe_events",
        )?;
        ensure!(left.is_empty(), "the tracer has left kprobes behind");
        Ok(())
    })?;

    let specs = checkout::top().join("ioctl-specs/specs");
    fs::copy(specs.join("recent.h"), harness.work.join("recent.h"))?;
    let devfile_spec = |args: &[&str]| {
        let mut command = Command::new(&tool);
        command.current_dir(&harness.work).args(args).arg(&trace);
        command
    };
    for [spec, rule, wrong, complaint] in BREAKAGES {
        let text = fs::read_to_string(specs.join(spec).with_extension("spec"))?;
        ensure!(text.contains(rule), "{spec}.spec no longer has `{rule}`");
        fs::write(harness.work.join("broken.spec"), text.replace(rule, wrong))?;
        let output = devfile_spec(&["verify", "--spec", "broken.spec"]).output()?;
        let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let complains = |line: &str| line.starts_with("error: ") && line.contains(complaint);
        ensure!(
            !output.status.success() && report.lines().any(complains),
            "{spec}.spec with `{wrong}` for `{rule}` is not caught:\n{report}"
        );
    }

    // No header ties I2C_RDWR's number to its structs, so `learn` must infer them from the trace
    // alone.
    let recorded = fs::read_to_string(&trace)?;
    let bus = recorded
        .split('"')
        .find(|word| word.starts_with("i2c-") && *word != "i2c-dev");
    let bus = bus.context("the trace has no I2C bus")?;
    devfile_spec(&[
        "learn",
        "--device",
        bus,
        "--include",
        "linux/i2c-dev.h",
        "-o",
        "bus.spec",
    ])
    .run()?;
    let draft = fs::read_to_string(harness.work.join("bus.spec"))?;
    for rule in ["[field0_at_8] {", "pointer1_at_8: inout bytes[field1_at_4]"] {
        ensure!(draft.contains(rule), "the draft lacks `{rule}`:\n{draft}");
    }
    devfile_spec(&["verify", "--spec", "bus.spec"]).run()
}

/// The page's blocks of commands that begin with this comment.
fn blocks<'a>(page: &'a str, comment: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .filter_map(move |block| block.strip_prefix("sh\n")?.strip_prefix(comment))
}

fn adding_a_device(harness: &Harness) -> Result<()> {
    let page = fs::read_to_string(checkout::top().join("docs/user/adding-a-device.md"))?;
    let script = |comment| format!("cd {VM_WORK}{}", blocks(&page, comment).collect::<String>());
    // A date that the guest's own clock cannot have.
    let mut config = Config::default().qemu_args(["-rtc", "base=2001-02-03T04:00:00"]);
    install_tool(harness, &mut config)?;
    harness.with_rig(config, |rig| {
        let said = rig.driver().sh(&script("# Where the device is"))?;
        let hour = |output: &str| {
            output
                .lines()
                .next()
                .unwrap_or_default()
                .split(':')
                .next()
                .map(str::to_owned)
        };
        ensure!(
            hour(&said).as_deref() == Some("2001-02-03 04"),
            "natively: {said}"
        );
        let quoted = page
            .split("```")
            .filter_map(|block| block.strip_prefix("text\n"))
            .flat_map(str::lines);
        let spec = rig.driver().sh(&format!("cat {VM_WORK}/rtc.spec"))?;
        for line in quoted.filter(|line| !line.starts_with('/') && *line != "...") {
            ensure!(
                said.contains(line) || spec.contains(line),
                "the page quotes `{line}`, but:\n{said}\n{spec}"
            );
        }

        let path = harness.work.join("rtc.spec");
        fs::write(&path, spec)?;
        let daemon = blocks(&page, "# On the host")
            .next()
            .context("the page starts no daemon")?;
        let args = daemon
            .split_whitespace()
            .skip_while(|word| *word != "--device");
        let args: Vec<_> = args
            .map(|word| word.replace("./rtc.spec", &path.to_string_lossy()))
            .collect();
        rig.restart_daemon(&args)?;
        let guest = rig.guest();
        guest.await_true("test -e /dev/devfile/rtc0", Duration::from_secs(60))?;
        let forwarded = guest.sh(&script("# In the guest"))?;
        ensure!(
            hour(&forwarded) == hour(&said),
            "natively {said}, but forwarded {forwarded}"
        );

        let set = guest.run(Job::shell(
            "hwclock --rtc /dev/devfile/rtc0 --noadjfile --utc --systohc",
        ))?;
        let refused = String::from_utf8_lossy(&set.stderr).contains("Operation not permitted");
        ensure!(refused, set.describe("setting the clock"));
        Ok(())
    })
}
