// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The benchmark's rows that are measured from a guest.

mod disks;
mod network;
mod rdma;

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Prerequisites};
use devfile_report::Target::{AtLeast, AtMost};
use devfile_report::{Row, Sample, Target};
use devfile_scenarios::{self as scenarios, sharing};
use xtask::agent::{Agent, Job};
use xtask::rig::{Config, Mode, Rig, option_value};
use xtask::setup::versions::Versions;
use xtask::setup::virtiofsd;

/// The time limit for a boot, or for one run of one row.
const STEP_LIMIT: Duration = Duration::from_secs(600);

struct Comparison {
    name: &'static str,
    beside: &'static str,
    target: Target,
    /// Makes one run, and returns our time and the baseline's, in microseconds.
    run: fn(&Rig) -> Result<[f64; 2]>,
}

/// The guest's `$DEVICES` are /dev/zero and a pty.
const ON_HOST: &[Comparison] = &[
    Comparison {
        name: "guest-smallest",
        beside: "virtiofsd's faster of read and fstat",
        target: AtMost(1.0),
        run: |rig| {
            let on_file = |work| time_calls(rig.guest(), work, "/tmp/fs/byte");
            let peer = on_file("read")?.min(on_file("fstat")?);
            Ok([time_calls(rig.guest(), "read", "$1")?, peer])
        },
    },
    Comparison {
        name: "guest-serial-echo",
        beside: "virtio-serial",
        target: AtMost(1.5),
        run: |rig| on_both_ports(rig, "echo"),
    },
    Comparison {
        name: "guest-serial-bulk",
        beside: "virtio-serial",
        target: AtMost(1.0),
        run: |rig| on_both_ports(rig, "bulk"),
    },
];

/// `$DEVICES` are /dev/zero and a camera.
const IN_DRIVER_VM: &[Comparison] = &[
    Comparison {
        name: "guest-capture",
        beside: "a native run",
        target: AtLeast(0.98),
        run: |rig| {
            let native = time_calls(rig.driver(), "capture", "$2")?;
            Ok([time_calls(rig.guest(), "capture", "$2")?, native])
        },
    },
    Comparison {
        name: "guest-map",
        beside: "a tenth of the size",
        target: AtMost(11.0),
        run: |rig| {
            let tenth = time_calls(rig.guest(), "map-tenth", "$1")?;
            Ok([time_calls(rig.guest(), "map", "$1")?, tenth])
        },
    },
    // This row comes last, because v4l2-compliance leaves the camera's controls changed.
    Comparison {
        name: "guest-compliance",
        beside: "a native run",
        target: AtMost(1.5),
        run: |rig| {
            let ((native, expected), (ours, seen)) =
                (compliance(rig.driver())?, compliance(rig.guest())?);
            ensure!(seen == expected, "natively {expected}, but {seen}");
            Ok([ours, native])
        },
    },
];

/// Two guests take turns.
const SHARED: &[Comparison] = &[
    Comparison {
        name: "guest-handoff-camera",
        beside: "the holder's call",
        target: Target::None,
        run: |rig| sharing::switch_and_stay(rig, "camera"),
    },
    Comparison {
        name: "guest-handoff-pcm",
        beside: "the holder's call",
        target: Target::None,
        run: |rig| sharing::switch_and_stay(rig, "pcm"),
    },
];

fn time_calls(machine: &Agent, work: &str, path: &str) -> Result<f64> {
    let script = format!("set -- $DEVICES; exec $PROGRAMS/bench_calls {work} {path}");
    Ok(machine.sh(&script)?.parse()?)
}

fn on_both_ports(rig: &Rig, work: &str) -> Result<[f64; 2]> {
    let peer = time_calls(rig.guest(), work, "/dev/virtio-ports/peer")?;
    Ok([time_calls(rig.guest(), work, "$2")?, peer])
}

/// Returns v4l2-compliance's time in microseconds, and its totals. Its exit status is ignored,
/// because some of its tests fail natively too.
fn compliance(machine: &Agent) -> Result<(f64, String)> {
    let script = "set -- $DEVICES
    { v4l2-compliance -d $2 -s3 || true; } | grep '^Total for' | cut -d: -f2-";
    let start = Instant::now();
    let totals = machine.sh(script)?;
    ensure!(!totals.is_empty(), "v4l2-compliance did not finish");
    Ok((start.elapsed().as_secs_f64() * 1e6, totals))
}

/// Starts the back ends of the devices that we compare with, virtiofs and virtio-serial. They end
/// with the harness.
fn beside_peers(harness: &Harness) -> Result<Config> {
    let [shared, socket, ours, theirs] =
        ["shared", "fs.sock", "ours", "theirs"].map(|name| harness.work.join(name));
    fs::create_dir(&shared)?;
    fs::write(shared.join("byte"), "x")?;
    let virtiofsd = Job::new(virtiofsd::command(&harness.artifacts.root)?)
        .args(["--cache=never", "--sandbox=none", "--log-level=warn"])
        .args(["--socket-path".as_ref(), socket.as_os_str()])
        .args(["--shared-dir".as_ref(), shared.as_os_str()]);
    harness.host.spawn(virtiofsd)?;
    for link in [&ours, &theirs] {
        let peer = Job::new([harness.programs.join("bench_calls")]);
        harness.host.spawn(peer.args(["peer"]).args([link]))?;
    }
    harness.deadline.until("the peers", STEP_LIMIT / 10, || {
        let ready = [&socket, &ours, &theirs].iter().all(|path| path.exists());
        Ok(ready)
    })?;
    let arguments = [
        "-chardev",
        &format!("socket,id=fs,path={}", option_value(&socket)),
        "-device",
        "vhost-user-fs-pci,chardev=fs,tag=fs",
        "-chardev",
        &format!("serial,id=peer,path={}", option_value(&theirs)),
        "-device",
        "virtio-serial-pci,id=ports",
        "-device",
        "virtserialport,bus=ports.0,chardev=peer,name=peer",
    ];
    Ok(Config::new(Mode::Host)
        .devices(["/dev/zero", &ours.display().to_string()])
        .guest_qemu_args(arguments))
}

fn with_camera(_: &Harness) -> Result<Config> {
    Ok(Config::default()
        .setup("modprobe vivid n_devs=1 node_types=0x1 num_inputs=1 input_types=0")
        .devices(["/dev/zero", "/dev/video0"]))
}

/// Comparisons that share a boot.
struct Group {
    config: fn(&Harness) -> Result<Config>,
    is_nested: bool,
    guest_setup: &'static str,
    comparisons: &'static [Comparison],
}

const GROUPS: [Group; 4] = [
    Group {
        config: beside_peers,
        is_nested: false,
        guest_setup: "mkdir /tmp/fs; mount -t virtiofs fs /tmp/fs
            udevadm trigger --settle --subsystem-match=virtio-ports",
        comparisons: ON_HOST,
    },
    Group {
        config: with_camera,
        is_nested: false,
        guest_setup: "",
        comparisons: IN_DRIVER_VM,
    },
    Group {
        config: |_| Ok(sharing::config(Mode::DriverVm)),
        is_nested: false,
        guest_setup: "",
        comparisons: SHARED,
    },
    Group {
        config: |_| Ok(scenarios::rdma::config()),
        is_nested: true,
        guest_setup: "",
        comparisons: rdma::ALL,
    },
];

fn row(harness: &Harness, rig: &Rig, comparison: &Comparison, runs: u16) -> Result<Row> {
    let Comparison {
        name,
        beside,
        target,
        run,
    } = *comparison;
    eprintln!("measuring {name}");
    let run = |_| {
        harness.deadline.set(STEP_LIMIT);
        run(rig).map(|[ours, other]| (Sample::of(ours), other))
    };
    let runs: Result<Vec<_>> = (0..runs).map(run).collect();
    Ok(Row::compare(name, beside, target, &runs.context(name)?))
}

/// Measures many rows at once, for the given number of runs.
type Sweep = fn(&Harness, u16) -> Result<Vec<Row>>;

pub fn measure(filter: &str, runs: u16) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for group in GROUPS {
        let wanted = group.comparisons.iter();
        let wanted = Vec::from_iter(wanted.filter(|one| one.name.contains(filter)));
        if wanted.is_empty() {
            continue;
        }
        let built = match group.is_nested {
            true => Prerequisites::nested(Versions::default())?,
            false => Prerequisites::get(Versions::default())?,
        };
        let harness = Harness::new(&built, "bench")?;
        harness.deadline.set(STEP_LIMIT);
        let result = harness.with_rig((group.config)(&harness)?, |rig| {
            rig.guest().sh(group.guest_setup)?;
            for comparison in wanted {
                rows.push(row(&harness, rig, comparison, runs)?);
            }
            Ok(())
        });
        harness.conclude(result)?;
    }

    let notified = [disks::names(disks::ADAPTIVE), disks::names(disks::POLL)].concat();
    let sweeps: [(_, Sweep); 3] = [
        (notified, disks::by_notification),
        (disks::names(disks::HOST), disks::beside_virtio_blk),
        (network::names(), network::beside_native),
    ];
    for (names, sweep) in sweeps {
        if names.iter().any(|name| name.contains(filter)) {
            eprintln!("measuring {} and {} more", names[0], names.len() - 1);
            let built = Prerequisites::get(Versions::default())?;
            let harness = Harness::new(&built, "bench")?;
            harness.deadline.set(STEP_LIMIT);
            let result = sweep(&harness, runs).map(|all| {
                rows.extend(all.into_iter().filter(|row| row.name.contains(filter)));
            });
            harness.conclude(result)?;
        }
    }
    Ok(rows)
}
