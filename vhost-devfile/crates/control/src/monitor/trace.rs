// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `--trace`: a line on standard error when a call ends, and one before that if it blocks.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use devfile_base::sys::Locked;
use devfile_base::{logging, sys};

/// A call that has run for this long is shown as unfinished. The check runs at the same interval,
/// so the line can take twice as long to appear.
const BLOCKED: Duration = Duration::from_millis(250);

struct Pending {
    began: Instant,
    /// The time and the thread.
    prefix: String,
    call: String,
    is_shown: bool,
}

#[derive(Default)]
struct Calls {
    last_key: u64,
    pending: BTreeMap<u64, Pending>,
}

pub(crate) struct Tracer {
    /// How many bytes of each payload to show.
    pub payload: usize,
    calls: Mutex<Calls>,
    begun: Condvar,
}

/// A line of the trace that has yet to be printed. Printing may block, so the caller does it once
/// no ring is locked.
#[must_use]
#[derive(Default)]
pub struct TraceLine(Option<String>);

impl TraceLine {
    fn new(text: String) -> Self {
        Self(Some(format!("{}{text}\n", logging::label())))
    }

    pub fn print(self) {
        if let Some(text) = self.0 {
            // The daemon keeps serving even if its standard error has been closed.
            let _ = io::stderr().write_all(text.as_bytes());
        }
    }
}

/// Formats the time in UTC, as the sandbox keeps a worker from reading the time zone.
fn time_of_day(now: SystemTime) -> String {
    let now = now.duration_since(UNIX_EPOCH).unwrap_or_default();
    let (seconds, micros) = (now.as_secs(), now.subsec_micros());
    let (hours, minutes, seconds) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    format!("{hours:02}:{minutes:02}:{seconds:02}.{micros:06}")
}

impl Tracer {
    pub fn new(payload: usize) -> Self {
        Self {
            payload,
            calls: Mutex::default(),
            begun: Condvar::new(),
        }
    }

    pub fn start(&'static self) -> io::Result<()> {
        sys::spawn("trace", || {
            let any_unshown = |calls: &Calls| calls.pending.values().any(|call| !call.is_shown);
            loop {
                drop(self.calls.locked_when(&self.begun, any_unshown));
                std::thread::sleep(BLOCKED);
                self.show_blocked();
            }
        })
    }

    fn show_blocked(&self) {
        // Lock standard error first, so that a call's final line cannot come before its
        // "unfinished" line.
        let _order = io::stderr().lock();
        let mut lines = Vec::new();
        for pending in self.calls.locked().pending.values_mut() {
            if !pending.is_shown && pending.began.elapsed() >= BLOCKED {
                pending.is_shown = true;
                let Pending { prefix, call, .. } = pending;
                lines.push(TraceLine::new(format!("{prefix} {call} <unfinished ...>")));
            }
        }
        lines.into_iter().for_each(TraceLine::print);
    }

    pub fn begin(&'static self, thread: u32, call: String) -> TracedCall {
        let pending = Pending {
            prefix: format!("{} [{thread}]", time_of_day(SystemTime::now())),
            call,
            is_shown: false,
            began: Instant::now(),
        };
        let mut calls = self.calls.locked();
        calls.last_key += 1;
        let key = calls.last_key;
        calls.pending.insert(key, pending);
        self.begun.notify_one();
        TracedCall { tracer: self, key }
    }
}

/// A call that is being traced.
pub(crate) struct TracedCall {
    tracer: &'static Tracer,
    key: u64,
}

impl TracedCall {
    fn take(&self) -> Option<Pending> {
        self.tracer.calls.locked().pending.remove(&self.key)
    }

    /// Returns the call's final line. `describe` formats the call and its result, given the number
    /// of payload bytes to show.
    pub fn end(self, refused: bool, describe: impl FnOnce(usize) -> String) -> TraceLine {
        let Some(Pending { began, prefix, .. }) = self.take() else {
            return TraceLine::default();
        };
        let seconds = began.elapsed().as_secs_f64();
        let call = describe(self.tracer.payload);
        let mark = if refused { " (refused)" } else { "" };
        TraceLine::new(format!("{prefix} {call}{mark} <{seconds:.6}>"))
    }
}

impl Drop for TracedCall {
    /// Prints a call that never ended, as happens when its driver VM has gone.
    fn drop(&mut self) {
        if let Some(Pending { prefix, call, .. }) = self.take() {
            TraceLine::new(format!("{prefix} {call} = ?")).print();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_those_of_the_day() {
        let time = UNIX_EPOCH + Duration::new(1_000_000_000, 5_000);
        assert_eq!(time_of_day(time), "01:46:40.000005");
    }
}
