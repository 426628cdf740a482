// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What each row measures, and beside what.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use devfile_report::Target::{AtLeast, AtMost};
use devfile_report::{Row, Sample, Target};
use devfile_testkit::{Forwarded, Work, cpu_time};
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

/// Far longer than any spin.
const SETTLE: Duration = Duration::from_millis(200);
const IDLE: Duration = Duration::from_secs(1);
const COUNTED: u32 = 200;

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

    /// Each row has a thread of its own, so that its daemons start with all the CPUs allowed.
    pub fn row(&self, name: &str, measure: Measure) -> Result<Row> {
        let row = std::thread::scope(|scope| scope.spawn(|| measure(self, name)).join());
        row.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn start(&self, mode: &str, work: Work) -> Result<Forwarded> {
        Forwarded::start(&self.daemon, mode, work)
    }

    /// Every hop goes to the other CPU.
    fn place(&self, forwarded: &Forwarded) -> Result<()> {
        for thread in forwarded.daemon.threads() {
            self.cpus.pin_far_end(thread)?;
        }
        let mut stand_in = forwarded.stand_in().into_iter();
        stand_in.try_for_each(|thread| self.cpus.pin_near_end(thread))
    }

    fn time(&self, forwarded: &mut Forwarded) -> Result<Sample> {
        self.place(forwarded)?;
        measure::measure(&forwarded.daemon.processes(), || forwarded.run())
    }

    /// Each `run` measures both sides in turn, so that they meet the machine in the same state.
    fn interleave(
        &self,
        (name, beside, target): (&str, &str, Target),
        mut run: impl FnMut() -> Result<(Sample, f64)>,
    ) -> Result<Row> {
        self.cpus.pin_near_end(gettid())?;
        let runs: Result<Vec<_>> = (0..self.runs).map(|_| run()).collect();
        Ok(Row::compare(name, beside, target, &runs?))
    }

    /// The same, and then counts what `ours` does.
    fn compare(
        &self,
        row: (&str, &str, Target),
        mut ours: Forwarded,
        mut run: impl FnMut(&mut Forwarded) -> Result<(Sample, f64)>,
    ) -> Result<Row> {
        let mut row = self.interleave(row, || run(&mut ours))?;
        // The tracer's thread, which must not wait behind the front end's spinning.
        self.cpus.pin_far_end(gettid())?;
        let mut counter = ours.into_counter()?;
        self.cpus.pin_near_end(gettid())?;
        row.counts = Some(counter.count(COUNTED)?);
        Ok(row)
    }
}

fn poll(bench: &Bench, name: &str) -> Result<Row> {
    let row = (name, "cache-line ping-pong and the read", AtMost(3.0));
    bench.compare(row, bench.start("poll", Work::Byte)?, |ours| {
        let read = floor::direct_read(Work::Byte.node(), 1)?;
        let ping_pong = floor::ping_pong(PingPong::CacheLine, bench.cpus)?;
        Ok((bench.time(ours)?, read.time + ping_pong.time))
    })
}

fn interrupt(bench: &Bench, name: &str) -> Result<Row> {
    let row = (name, "eventfd ping-pong", AtMost(1.2));
    bench.compare(row, bench.start("interrupt", Work::Byte)?, |ours| {
        let ping_pong = floor::ping_pong(PingPong::Eventfd, bench.cpus)?;
        Ok((bench.time(ours)?, ping_pong.time))
    })
}

fn nested_ioctl(bench: &Bench, name: &str) -> Result<Row> {
    let mut flat = bench.start("poll", Work::FlatIoctl)?;
    let row = (name, "a flat ioctl", AtMost(1.3));
    bench.compare(row, bench.start("poll", Work::NestedIoctl)?, |nested| {
        let driver = floor::direct_ioctl()?.time;
        let (flat, mut nested) = (bench.time(&mut flat)?, bench.time(nested)?);
        nested.time -= driver;
        Ok((nested, flat.time - driver))
    })
}

fn megabyte(bench: &Bench, name: &str, node: &'static str, scattered: bool) -> Result<Row> {
    let ours = bench.start("poll", Work::Megabyte { node, scattered })?;
    bench.compare((name, "the direct read", AtLeast(0.9)), ours, |ours| {
        // Where the daemon runs: one CPU may be faster than the other.
        bench.cpus.pin_far_end(gettid())?;
        let direct = floor::direct_read(node, 1 << 20)?;
        bench.cpus.pin_near_end(gettid())?;
        Ok((bench.time(ours)?, direct.time))
    })
}

fn relay(bench: &Bench, name: &str) -> Result<Row> {
    let mut host = bench.start("interrupt", Work::Byte)?;
    let relayed = Forwarded::relayed(&bench.daemon, "interrupt")?;
    bench.compare((name, "host placement", AtMost(2.2)), relayed, |relayed| {
        Ok((bench.time(relayed)?, bench.time(&mut host)?.time))
    })
}

fn crowded(bench: &Bench, name: &str) -> Result<Row> {
    let mut alone = bench.start("poll", Work::Byte)?;
    let crowded = Forwarded::crowded(&bench.daemon, "poll", 1000, 50)?;
    bench.compare((name, "no other file", AtMost(1.1)), crowded, |crowded| {
        Ok((bench.time(crowded)?, bench.time(&mut alone)?.time))
    })
}

#[derive(Clone, Copy)]
enum Load {
    Free,
    /// Each end has a CPU of its own, and shares it with a thread that never sleeps.
    Busy,
    /// The two ends share a CPU, so spinning only keeps the other from answering.
    OneCpu,
}

fn adaptive(bench: &Bench, name: &str, load: Load) -> Result<Row> {
    let time = |forwarded: &mut Forwarded| match load {
        Load::Free => bench.time(forwarded),
        Load::Busy => {
            bench.place(forwarded)?;
            with_all_cpus_busy(&bench.allowed, || measure_mean(|| forwarded.run()))
        }
        Load::OneCpu => {
            for thread in forwarded.daemon.threads() {
                bench.cpus.pin_near_end(thread)?;
            }
            measure_mean(|| forwarded.run())
        }
    };
    let mut poll = bench.start("poll", Work::Byte)?;
    let mut interrupt = bench.start("interrupt", Work::Byte)?;
    let row = (name, "the better of poll and interrupt", AtMost(1.1));
    let mut adaptive = bench.start("adaptive", Work::Byte)?;
    // It gets no counts, since it would adapt to the tracing.
    bench.interleave(row, || {
        let better = time(&mut interrupt)?.time.min(time(&mut poll)?.time);
        Ok((time(&mut adaptive)?, better))
    })
}

/// The share of a CPU that the daemon uses after a burst of reads, with the file still open.
fn idle(bench: &Bench, name: &str, mode: &str) -> Result<Row> {
    let mut forwarded = bench.start(mode, Work::Byte)?;
    let processes = forwarded.daemon.processes();
    (0..1000).try_for_each(|_| forwarded.run())?;
    sleep(SETTLE);
    let (before, start) = (cpu_time(&processes)?, Instant::now());
    sleep(IDLE);
    let share = (cpu_time(&processes)? - before).div_duration_f64(start.elapsed());
    Ok(Row::new(name, share, AtMost(0.0)))
}
