// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Decides whether a thread spins before it sleeps, and for how long.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use devfile_protocol::{NOTIFY_ADAPTIVE, NOTIFY_INTERRUPT, NOTIFY_POLL};
use serde::{Deserialize, Serialize};

/// The longest spin, as in Paradice: well above a round trip, well below a frame or an audio
/// period.
pub const SPIN_MICROSECONDS: u32 = 200;

/// The longest spin while no CPU is free. Spinning then keeps another thread from running, so it
/// must cost no more than the sleep and wake-up that it saves.
const CROWDED_SPIN_MICROSECONDS: u32 = 10;

/// After repeated spins that found nothing, only one wait in 1,024 spins. That wastes at most 0.2
/// us for each wait.
const MAX_BACKOFF: u32 = 1023;

const LOAD_SAMPLE_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notify {
    /// Sleep until notified
    Interrupt,
    /// Spin for a bounded time, then sleep
    Poll,
    /// Spin only while that has recently paid, and briefly unless a CPU is free
    Adaptive,
}

impl Notify {
    pub fn to_wire(self) -> u32 {
        match self {
            Self::Interrupt => NOTIFY_INTERRUPT,
            Self::Poll => NOTIFY_POLL,
            Self::Adaptive => NOTIFY_ADAPTIVE,
        }
    }

    pub fn from_wire(value: u32) -> Self {
        match value {
            NOTIFY_POLL => Self::Poll,
            NOTIFY_ADAPTIVE => Self::Adaptive,
            _ => Self::Interrupt,
        }
    }
}

struct Machine {
    loadavg: Option<File>,
    cpus: usize,
}

static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN);
    let cpus = cpus.ok().flatten().and_then(|cpus| cpus.try_into().ok());
    Machine {
        loadavg: File::open("/proc/loadavg").ok(),
        cpus: cpus.unwrap_or(1),
    }
});

/// Opens `/proc/loadavg` for [`Spinner`]. Call it before entering the sandbox.
pub fn prepare_spinning() {
    LazyLock::force(&MACHINE);
}

/// Tells whether a spinning thread would keep another from running.
struct Load {
    loadavg: Option<&'static File>,
    cpus: usize,
    sampled: Option<Instant>,
    cpu_free: bool,
}

impl Load {
    fn new() -> Self {
        Self {
            loadavg: MACHINE.loadavg.as_ref(),
            cpus: MACHINE.cpus,
            sampled: None,
            cpu_free: true,
        }
    }

    fn sample(&mut self, now: Instant) {
        if self
            .sampled
            .is_none_or(|sampled| now - sampled >= LOAD_SAMPLE_INTERVAL)
        {
            self.sampled = Some(now);
            self.cpu_free = self.runnable().is_none_or(|runnable| runnable <= self.cpus);
        }
    }

    /// The number of runnable threads on the machine, including this one.
    fn runnable(&self) -> Option<usize> {
        let mut text = [0; 128];
        let len = self.loadavg?.read_at(&mut text, 0).ok()?;
        let field = str::from_utf8(&text[..len]).ok()?.split(' ').nth(3)?;
        field.split_once('/')?.0.parse().ok()
    }
}

pub struct Spinner {
    mode: Notify,
    load: Load,
    /// How many waits will skip spinning after the next spin that finds nothing.
    backoff: u32,
    /// How many more waits skip spinning.
    skip: u32,
}

impl Spinner {
    pub fn new(mode: Notify) -> Self {
        Self {
            mode,
            load: Load::new(),
            backoff: 0,
            skip: 0,
        }
    }

    /// Whether the next wait should begin with [`Self::spin`].
    pub fn wants_to_spin(&mut self) -> bool {
        match self.mode {
            Notify::Interrupt => false,
            Notify::Poll => true,
            Notify::Adaptive if self.skip > 0 => {
                self.skip -= 1;
                false
            }
            Notify::Adaptive => true,
        }
    }

    /// Spins until `done` returns true or the time is up. Returns whether `done` did.
    pub fn spin(&mut self, mut done: impl FnMut() -> bool) -> bool {
        self.spin_by(|start, limit| {
            while start.elapsed() < limit {
                // Reading the clock costs more than one call of `done`.
                for _ in 0..32 {
                    if done() {
                        return true;
                    }
                    std::hint::spin_loop();
                }
            }
            false
        })
    }

    /// Like [`Self::spin`], with the caller's own loop. `spin` gets the start time and the time
    /// limit, and returns whether it found work.
    pub fn spin_by(&mut self, spin: impl FnOnce(Instant, Duration) -> bool) -> bool {
        let start = Instant::now();
        if self.mode == Notify::Adaptive {
            self.load.sample(start);
        }
        let limit = if self.load.cpu_free {
            SPIN_MICROSECONDS
        } else {
            CROWDED_SPIN_MICROSECONDS
        };
        if spin(start, Duration::from_micros(limit.into())) {
            self.backoff /= 2;
            return true;
        }
        self.skip = self.backoff;
        self.backoff = (2 * self.backoff + 1).min(MAX_BACKOFF);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spins_in_100_waits(mode: Notify, cpus: usize, pays: bool) -> usize {
        let mut spinner = Spinner::new(mode);
        spinner.load.cpus = cpus;
        let mut wait = || spinner.wants_to_spin().then(|| spinner.spin(|| pays));
        (0..100).filter_map(|_| wait()).count()
    }

    #[test]
    fn fixed_modes_ignore_the_outcome_and_the_load() {
        assert_eq!(spins_in_100_waits(Notify::Interrupt, usize::MAX, true), 0);
        assert_eq!(spins_in_100_waits(Notify::Poll, 0, false), 100);
    }

    #[test]
    fn adaptive_backs_off_when_spinning_does_not_pay() {
        assert_eq!(spins_in_100_waits(Notify::Adaptive, usize::MAX, false), 7);
    }

    #[test]
    fn only_adaptive_spins_briefly_when_no_cpu_is_free() {
        let limit = |mode, cpus| {
            let (mut spinner, mut seen) = (Spinner::new(mode), 0);
            spinner.load.cpus = cpus;
            spinner.spin_by(|_, limit| {
                seen = limit.as_micros();
                true
            });
            seen
        };
        assert_eq!(limit(Notify::Adaptive, 0), 10);
        assert_eq!(limit(Notify::Adaptive, usize::MAX), 200);
        assert_eq!(limit(Notify::Poll, 0), 200);
        assert_eq!(spins_in_100_waits(Notify::Adaptive, 0, true), 100);
    }
}
