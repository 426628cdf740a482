// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Timing one operation, and placing its two ends.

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
/// Operations between two looks at the clock, which costs a good part of the fastest.
const MAX_BATCH: u32 = 64;
/// Slow operations get smaller batches, so that a pass has at least this many.
const MIN_BATCHES: usize = 8;
/// Many of the scheduler's time slices.
const LONG_PASS: Duration = Duration::from_millis(400);

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

/// Runs batches of `size` operations for `time`, and returns how long each took, in rising order.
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

/// Measures `operation`, whose other end is in the processes `far`.
pub fn measure(far: &[Pid], mut operation: impl FnMut() -> Result<()>) -> Result<Sample> {
    let near = [Pid::this()];
    let warm_up = batches(1, WARM_UP, &mut operation)?.len();
    let batch = u32::try_from(warm_up / MIN_BATCHES)?.clamp(1, MAX_BATCH);

    let (near_before, far_before) = (cpu_time(&near)?, cpu_time(far)?);
    let times = batches(batch, PASS, &mut operation)?;
    let near_cpu = cpu_time(&near)? - near_before;
    // The kernel adds up a running thread's time only at each tick, so let the far end stop.
    std::thread::sleep(Duration::from_millis(1));
    let far_cpu = cpu_time(far)? - far_before;

    let singles = batches(1, PASS, &mut operation)?;
    let each = |total| micros(total) / f64::from(batch) / times.len() as f64;
    Ok(Sample {
        // Not the mean: one preemption would inflate a floor, and so flatter the ratio.
        time: micros(times[times.len() / 2]) / f64::from(batch),
        detail: Some(Detail {
            p99_us: micros(singles[singles.len() * 99 / 100]),
            front_end_cpu_us: each(near_cpu),
            back_end_cpu_us: each(far_cpu),
        }),
    })
}

/// Measures the mean, for a machine so busy that the time lost to others is the point.
pub fn measure_mean(mut operation: impl FnMut() -> Result<()>) -> Result<Sample> {
    batches(1, WARM_UP, &mut operation)?;
    let times = batches(MAX_BATCH, LONG_PASS, &mut operation)?;
    let count = f64::from(MAX_BATCH) * times.len() as f64;
    Ok(Sample::of(micros(times.iter().sum()) / count))
}

/// Runs `body` while another thread wants each CPU all the time.
pub fn with_all_cpus_busy<T>(cpus: &[usize], body: impl FnOnce() -> T) -> T {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for &cpu in cpus {
            let done = &done;
            scope.spawn(move || {
                pin(gettid(), cpu).expect("the CPU is allowed");
                // No `spin_loop`: a hypervisor takes that for a thread that waits.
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

/// A CPU for each end.
#[derive(Clone, Copy)]
pub struct Cpus {
    near: usize,
    far: usize,
}

/// Names the core that a CPU is a thread of.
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
    /// Takes the first CPU that we may use, and the next that is on another core if there is one.
    pub fn choose(allowed: &[usize]) -> Result<Self> {
        let [near, next, ..] = allowed[..] else {
            bail!("the benchmark needs two CPUs, and may use only one");
        };
        let apart = allowed
            .iter()
            .copied()
            .find(|&cpu| core_of(cpu) != core_of(near));
        Ok(Self {
            near,
            far: apart.unwrap_or(next),
        })
    }

    pub fn pin_near_end(self, thread: Pid) -> Result<()> {
        Ok(pin(thread, self.near)?)
    }

    pub fn pin_far_end(self, thread: Pid) -> Result<()> {
        match pin(thread, self.far) {
            Ok(()) | Err(Errno::ESRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
