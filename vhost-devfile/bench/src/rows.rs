// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The benchmark's rows: what each measures, and the baseline that it is compared with.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use devfile_report::Target::{AtLeast, AtMost};
use devfile_report::{Row, Sample, Target};
use devfile_testkit::{Runner, Workload, cpu_time};
use nix::unistd::gettid;

use crate::floor::{self, PingPong};
use crate::measure::{self, Cpus, measure_mean, with_all_cpus_busy};
use crate::sharing;

type Measure = fn(&Bench, &str) -> Result<Row>;

#[rustfmt::skip]
pub const ALL: &[(&str, Measure)] = &[
    ("poll", poll),
    ("interrupt", interrupt),
    ("nested-ioctl", nested_ioctl),
    ("urandom-1m", |bench, name| megabyte(bench, name, "/dev/urandom", false)),
    ("urandom-1m-scattered", |bench, name| megabyte(bench, name, "/dev/urandom", true)),
    ("zero-1m", |bench, name| megabyte(bench, name, "/dev/zero", false)),
    ("zero-1m-scattered", |bench, name| megabyte(bench, name, "/dev/zero", true)),
    ("relay", relay),
    ("crowded", crowded),
    ("adaptive", |bench, name| adaptive(bench, name, Load::Free)),
    ("adaptive-busy", |bench, name| adaptive(bench, name, Load::Busy)),
    ("adaptive-one-cpu", |bench, name| adaptive(bench, name, Load::OneCpu)),
    ("idle-interrupt", |bench, name| idle(bench, name, "interrupt")),
    ("idle-poll", |bench, name| idle(bench, name, "poll")),
    ("idle-adaptive", |bench, name| idle(bench, name, "adaptive")),
    ("shared-2", |bench, name| sharing::throughput(bench, name, 2)),
    ("shared-4", |bench, name| sharing::throughput(bench, name, 4)),
    ("shared-8", |bench, name| sharing::throughput(bench, name, 8)),
    ("shared-32", |bench, name| sharing::throughput(bench, name, 32)),
    ("shared-memory-2", |bench, name| sharing::memory(bench, name, 2)),
    ("shared-memory-4", |bench, name| sharing::memory(bench, name, 4)),
    ("shared-memory-8", |bench, name| sharing::memory(bench, name, 8)),
    ("shared-memory-32", |bench, name| sharing::memory(bench, name, 32)),
    ("shared-fair", |bench, name| sharing::fairness(bench, name, "/dev/zero", 1, 1)),
    ("shared-fair-slow", |bench, name| sharing::fairness(bench, name, "/dev/urandom", 1 << 16, 1)),
    ("shared-fair-weight-3", |bench, name| sharing::fairness(bench, name, "/dev/zero", 1, 3)),
    ("shared-handoff-tty", sharing::handoff),
];

/// The wait before idle time is measured. It is far longer than the daemon ever spins.
const SETTLE: Duration = Duration::from_millis(200);
const IDLE: Duration = Duration::from_secs(1);
const COUNTED_CALLS: u32 = 200;

pub struct Bench {
    pub daemon: PathBuf,
    pub runs: u16,
    allowed: Vec<usize>,
    cpus: Cpus,
}

impl Bench {
    pub fn new(daemon: PathBuf, runs: u16) -> Result<Self> {
        let allowed = measure::allowed_cpus()?;
        Ok(Self {
            daemon,
            runs,
            cpus: Cpus::choose(&allowed)?,
            allowed,
        })
    }

    /// Measures a row in a new thread. A row pins its thread, and the next row's daemons must not
    /// inherit that affinity.
    pub fn row(&self, name: &str, measure: Measure) -> Result<Row> {
        let row = std::thread::scope(|scope| scope.spawn(|| measure(self, name)).join());
        row.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn start(&self, mode: &str, workload: Workload) -> Result<Runner> {
        Runner::start(&self.daemon, mode, workload)
    }

    /// Pins the daemon to the back end's CPU and any fake engine to the front end's, so that every
    /// hop crosses CPUs.
    fn pin_threads(&self, runner: &Runner) -> Result<()> {
        for thread in runner.daemon.threads() {
            self.cpus.pin_back_end(thread)?;
        }
        let mut fake_engine = runner.fake_engine().into_iter();
        fake_engine.try_for_each(|thread| self.cpus.pin_front_end(thread))
    }

    fn time(&self, runner: &mut Runner) -> Result<Sample> {
        self.pin_threads(runner)?;
        measure::measure(&runner.daemon.processes(), || runner.run())
    }

    /// Calls `run` repeatedly. Each call measures both the operation and its baseline, so that they
    /// meet the machine in the same state.
    fn interleave(
        &self,
        (name, beside, target): (&str, &str, Target),
        mut run: impl FnMut() -> Result<(Sample, f64)>,
    ) -> Result<Row> {
        self.cpus.pin_front_end(gettid())?;
        let runs: Result<Vec<_>> = (0..self.runs).map(|_| run()).collect();
        Ok(Row::compare(name, beside, target, &runs?))
    }

    /// Like [`Self::interleave`], and then adds the operation counts of `ours` to the row.
    fn compare(
        &self,
        row: (&str, &str, Target),
        mut ours: Runner,
        mut run: impl FnMut(&mut Runner) -> Result<(Sample, f64)>,
    ) -> Result<Row> {
        let mut row = self.interleave(row, || run(&mut ours))?;
        // The ptrace thread inherits this affinity. It must not compete with the spinning front
        // end.
        self.cpus.pin_back_end(gettid())?;
        let mut counter = ours.into_counter()?;
        self.cpus.pin_front_end(gettid())?;
        row.counts = Some(counter.count(COUNTED_CALLS)?);
        Ok(row)
    }
}

fn poll(bench: &Bench, name: &str) -> Result<Row> {
    let row = (name, "cache-line ping-pong and the read", AtMost(3.0));
    bench.compare(row, bench.start("poll", Workload::Byte)?, |ours| {
        let read = floor::direct_read(Workload::Byte.node(), 1)?;
        let ping_pong = floor::ping_pong(PingPong::CacheLine, bench.cpus)?;
        Ok((bench.time(ours)?, read.time + ping_pong.time))
    })
}

fn interrupt(bench: &Bench, name: &str) -> Result<Row> {
    let row = (name, "eventfd ping-pong", AtMost(1.2));
    bench.compare(row, bench.start("interrupt", Workload::Byte)?, |ours| {
        let ping_pong = floor::ping_pong(PingPong::Eventfd, bench.cpus)?;
        Ok((bench.time(ours)?, ping_pong.time))
    })
}

fn nested_ioctl(bench: &Bench, name: &str) -> Result<Row> {
    let mut flat = bench.start("poll", Workload::FlatIoctl)?;
    let row = (name, "a flat ioctl", AtMost(1.3));
    bench.compare(row, bench.start("poll", Workload::NestedIoctl)?, |nested| {
        let driver = floor::direct_ioctl()?.time;
        let (flat, mut nested) = (bench.time(&mut flat)?, bench.time(nested)?);
        nested.time -= driver;
        Ok((nested, flat.time - driver))
    })
}

fn megabyte(bench: &Bench, name: &str, node: &'static str, scattered: bool) -> Result<Row> {
    let ours = bench.start("poll", Workload::Megabyte { node, scattered })?;
    bench.compare((name, "the direct read", AtLeast(0.9)), ours, |ours| {
        // Read on the daemon's CPU, because one CPU may be faster than the other.
        bench.cpus.pin_back_end(gettid())?;
        let direct = floor::direct_read(node, 1 << 20)?;
        bench.cpus.pin_front_end(gettid())?;
        Ok((bench.time(ours)?, direct.time))
    })
}

fn relay(bench: &Bench, name: &str) -> Result<Row> {
    let mut host = bench.start("interrupt", Workload::Byte)?;
    let relayed = Runner::relayed(&bench.daemon, "interrupt")?;
    bench.compare((name, "host placement", AtMost(2.2)), relayed, |relayed| {
        Ok((bench.time(relayed)?, bench.time(&mut host)?.time))
    })
}

fn crowded(bench: &Bench, name: &str) -> Result<Row> {
    let mut alone = bench.start("poll", Workload::Byte)?;
    let crowded = Runner::crowded(&bench.daemon, "poll", 1000, 50)?;
    bench.compare((name, "no other file", AtMost(1.1)), crowded, |crowded| {
        Ok((bench.time(crowded)?, bench.time(&mut alone)?.time))
    })
}

#[derive(Clone, Copy)]
enum Load {
    Free,
    /// Each end has a CPU of its own, and shares it with a thread that never sleeps.
    Busy,
    /// The two ends share a CPU, so an end that spins only keeps the other from answering.
    OneCpu,
}

fn adaptive(bench: &Bench, name: &str, load: Load) -> Result<Row> {
    let time = |runner: &mut Runner| match load {
        Load::Free => bench.time(runner),
        Load::Busy => {
            bench.pin_threads(runner)?;
            with_all_cpus_busy(&bench.allowed, || measure_mean(|| runner.run()))
        }
        Load::OneCpu => {
            for thread in runner.daemon.threads() {
                bench.cpus.pin_front_end(thread)?;
            }
            measure_mean(|| runner.run())
        }
    };
    let mut poll = bench.start("poll", Workload::Byte)?;
    let mut interrupt = bench.start("interrupt", Workload::Byte)?;
    let row = (name, "the better of poll and interrupt", AtMost(1.1));
    let mut adaptive = bench.start("adaptive", Workload::Byte)?;
    // This row has no counts, because the adaptive mode would adapt to the slowdown from ptrace.
    bench.interleave(row, || {
        let better = time(&mut interrupt)?.time.min(time(&mut poll)?.time);
        Ok((time(&mut adaptive)?, better))
    })
}

/// The fraction of a CPU that the daemon uses after a burst of reads, with the file still open.
fn idle(bench: &Bench, name: &str, mode: &str) -> Result<Row> {
    let mut runner = bench.start(mode, Workload::Byte)?;
    let processes = runner.daemon.processes();
    (0..1000).try_for_each(|_| runner.run())?;
    sleep(SETTLE);
    let (before, start) = (cpu_time(&processes)?, Instant::now());
    sleep(IDLE);
    let share = (cpu_time(&processes)? - before).div_duration_f64(start.elapsed());
    Ok(Row::new(name, share, AtMost(0.0)))
}
