// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The log: one line for each record on standard error. It is rate-limited, so that a hostile VM
//! cannot flood it.

use std::io::Write;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::sys::Locked;

const PERIOD: Duration = Duration::from_secs(5);
const LINES_PER_PERIOD: u32 = 50;

#[derive(Default)]
struct Rate {
    since: Option<Instant>,
    lines: u32,
    dropped: u64,
}

impl Rate {
    /// If a line may be written now, returns how many were dropped before it.
    fn admit(&mut self, now: Instant) -> Option<u64> {
        if self.since.is_none_or(|since| now - since >= PERIOD) {
            self.since = Some(now);
            self.lines = 0;
        }
        if self.lines == LINES_PER_PERIOD {
            self.dropped += 1;
            return None;
        }
        self.lines += 1;
        Some(std::mem::take(&mut self.dropped))
    }
}

#[derive(Default)]
struct Logger(Mutex<Rate>);

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        // Debug lines are not rate-limited: a user who turns them on needs all of them.
        if record.level() < Level::Debug {
            let Some(dropped) = self.0.locked().admit(Instant::now()) else {
                return;
            };
            if dropped > 0 {
                line(format_args!("{dropped} log lines dropped"));
            }
        }
        line(*record.args());
    }

    fn flush(&self) {}
}

static LABEL: OnceLock<String> = OnceLock::new();

/// Sets the prefix of every line that this process logs.
pub fn set_label(label: String) {
    LABEL.get_or_init(|| label);
}

pub fn label() -> &'static str {
    LABEL.get().map_or("", String::as_str)
}

/// Writes a line in one piece, since several processes share the log.
pub fn line(text: std::fmt::Arguments) {
    // The daemon keeps serving even if its standard error has been closed.
    let _ = std::io::stderr().write_all(format!("vhost-devfile: {}{text}\n", label()).as_bytes());
}

pub fn init(level: LevelFilter) {
    if log::set_boxed_logger(Box::<Logger>::default()).is_ok() {
        log::set_max_level(level);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_counted() {
        let mut rate = Rate::default();
        let start = Instant::now();
        let written = (0..80).filter_map(|_| rate.admit(start)).count();
        assert_eq!(written, 50);
        assert_eq!(rate.admit(start + PERIOD), Some(30));
        assert_eq!(rate.admit(start + PERIOD), Some(0));
    }
}
