// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Times one operation, and pins its front end and back end to CPUs.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use devfile_report::{Detail, Sample};
use devfile_testkit::cpu_time;
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, gettid};

const WARM_UP: Duration = Duration::from_millis(30);
const PASS: Duration = Duration::from_millis(150);
/// The most operations between two readings of the clock. A reading costs a good part of the
/// fastest operation's time.
const MAX_BATCH: u32 = 64;
/// Slow operations get smaller batches, so that a pass has at least this many.
const MIN_BATCHES: usize = 8;
/// A pass that spans many of the scheduler's time slices.
const LONG_PASS: Duration = Duration::from_millis(400);

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

/// Runs batches of `size` operations for `time`, and returns their durations in ascending order.
fn batches(
    size: u32,
    time: Duration,
    operation: &mut impl FnMut() -> Result<()>,
) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    let start = Instant::now();
    let mut last = start;
    while last - start < time {
        (0..size).try_for_each(|_| operation())?;
        let now = Instant::now();
        times.push(now - last);
        last = now;
    }
    times.sort_unstable();
    Ok(times)
}

/// Measures `operation`, which the processes `back_end` serve.
pub fn measure(back_end: &[Pid], mut operation: impl FnMut() -> Result<()>) -> Result<Sample> {
    let front_end = [Pid::this()];
    let warm_up = batches(1, WARM_UP, &mut operation)?.len();
    let batch = u32::try_from(warm_up / MIN_BATCHES)?.clamp(1, MAX_BATCH);

    let (front_end_before, back_end_before) = (cpu_time(&front_end)?, cpu_time(back_end)?);
    let times = batches(batch, PASS, &mut operation)?;
    let front_end_cpu = cpu_time(&front_end)? - front_end_before;
    // The kernel updates a running thread's CPU time only at each tick, so let the back end go to
    // sleep.
    std::thread::sleep(Duration::from_millis(1));
    let back_end_cpu = cpu_time(back_end)? - back_end_before;

    let singles = batches(1, PASS, &mut operation)?;
    let each = |total| micros(total) / f64::from(batch) / times.len() as f64;
    Ok(Sample {
        // Use the median: one preemption would inflate a floor's mean, and make the ratio look
        // better.
        time: micros(times[times.len() / 2]) / f64::from(batch),
        detail: Some(Detail {
            p99_us: micros(singles[singles.len() * 99 / 100]),
            front_end_cpu_us: each(front_end_cpu),
            back_end_cpu_us: each(back_end_cpu),
        }),
    })
}

/// Measures the mean time. This is for a busy machine, where the time lost to other threads is what
/// the row is about.
pub fn measure_mean(mut operation: impl FnMut() -> Result<()>) -> Result<Sample> {
    batches(1, WARM_UP, &mut operation)?;
    let times = batches(MAX_BATCH, LONG_PASS, &mut operation)?;
    let count = f64::from(MAX_BATCH) * times.len() as f64;
    Ok(Sample::of(micros(times.iter().sum()) / count))
}

/// Runs `body` while a spinning thread competes for each of `cpus`.
pub fn with_all_cpus_busy<T>(cpus: &[usize], body: impl FnOnce() -> T) -> T {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for &cpu in cpus {
            let done = &done;
            scope.spawn(move || {
                pin(gettid(), cpu).expect("the CPU is allowed");
                // Avoid `spin_loop`: a hypervisor takes its `pause` instruction as a hint to yield.
                while !black_box(done).load(Ordering::Relaxed) {}
            });
        }
        let result = body();
        done.store(true, Ordering::Relaxed);
        result
    })
}

pub fn allowed_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(Pid::this())?;
    let allowed = (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true));
    Ok(allowed.collect())
}

/// The CPUs of the front end and the back end.
#[derive(Clone, Copy)]
pub struct Cpus {
    front_end: usize,
    back_end: usize,
}

/// Identifies the core to which a CPU belongs, by its list of sibling threads.
fn core_of(cpu: usize) -> Option<String> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    std::fs::read_to_string(path).ok()
}

fn pin(thread: Pid, cpu: usize) -> nix::Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu)?;
    sched_setaffinity(thread, &set)
}

impl Cpus {
    /// Chooses the first allowed CPU, and the next one on another core. Without another core, it
    /// takes the second allowed CPU.
    pub fn choose(allowed: &[usize]) -> Result<Self> {
        let [front_end, next, ..] = allowed[..] else {
            bail!("the benchmark needs two CPUs, and may use only one");
        };
        let apart = allowed
            .iter()
            .copied()
            .find(|&cpu| core_of(cpu) != core_of(front_end));
        Ok(Self {
            front_end,
            back_end: apart.unwrap_or(next),
        })
    }

    pub fn pin_front_end(self, thread: Pid) -> Result<()> {
        Ok(pin(thread, self.front_end)?)
    }

    pub fn pin_back_end(self, thread: Pid) -> Result<()> {
        match pin(thread, self.back_end) {
            Ok(()) | Err(Errno::ESRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
