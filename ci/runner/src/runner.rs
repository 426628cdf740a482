// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs tests with libtest-mimic, and adds what that lacks: several filters, each test's duration,
//! resuming from the record, and totals over the whole run.
//!
//! Tests are queued and then run in batches. libtest-mimic prints the reasons for failures at the
//! end of a batch, so small batches show them early in a run that takes hours.

use std::mem::take;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use anyhow::Result;
use libtest_mimic::{Arguments, Completion, Trial};

use crate::record::{Recalled, Record};

/// Which tests to run.
#[derive(Default, clap::Args)]
pub struct Selection {
    /// Run only the tests whose names contain one of these, such as lint/clippy, unit/ or system/pty
    #[arg(value_name = "FILTER")]
    pub filters: Vec<String>,
    /// Leave out the tests whose names contain this
    #[arg(long = "skip", value_name = "FILTER")]
    pub skips: Vec<String>,
    /// Also run the system tests that are marked as slow
    #[arg(long)]
    pub slow: bool,
    /// Also run all the system tests that need VMs within a VM
    #[arg(long)]
    pub nested: bool,
    /// As --slow and --nested, but leave out what has already passed on these sources
    #[arg(long)]
    pub all: bool,
    /// With --all, also leave out what has passed on other sources; it does not count as passed
    #[arg(long, requires = "all")]
    skip_stale: bool,
}

pub struct Runner {
    pub selection: Selection,
    pub passed: u64,
    pub skipped: u64,
    /// How many of `passed` come from the record.
    resumed: u64,
    stale: u64,
    queue: Vec<Trial>,
    results: Arc<Mutex<Results>>,
}

/// What the trials write to as they run.
pub struct Results {
    record: Record,
    pub failed: Vec<String>,
    /// Tests that have passed, but whose VMs have yet to shut down cleanly, with their seconds.
    unconfirmed: Vec<(String, f32)>,
}

impl Results {
    /// If a test `leaves_vms` to the next, what it has broken may show only later. Its pass is then
    /// recorded once all tests have passed up to one that shuts the VMs down.
    fn add(&mut self, name: String, seconds: f32, passed: bool, leaves_vms: bool) {
        if !passed {
            self.unconfirmed.clear();
            self.remember(&name, 0, seconds);
            return self.failed.push(name);
        }
        self.unconfirmed.push((name, seconds));
        if !leaves_vms {
            for (name, seconds) in take(&mut self.unconfirmed) {
                self.remember(&name, 1, seconds);
            }
        }
    }

    /// Tells later runs that `passed` tests have passed under this name, or with 0 that one failed.
    pub fn remember(&self, name: &str, passed: u64, seconds: f32) {
        if let Err(error) = self.record.add(name, passed, seconds) {
            eprintln!("xtask: {error:#}");
        }
    }
}

impl Runner {
    pub fn new(selection: Selection, record: Record) -> Self {
        let results = Results {
            record,
            failed: Vec::new(),
            unconfirmed: Vec::new(),
        };
        Self {
            selection,
            passed: 0,
            skipped: 0,
            resumed: 0,
            stale: 0,
            queue: Vec::new(),
            results: Arc::new(Mutex::new(results)),
        }
    }

    pub fn results(&self) -> MutexGuard<'_, Results> {
        self.results.lock().unwrap()
    }

    /// Returns whether a test is to run. A test that the filters select does not run if it has a
    /// reason to be skipped, or if the record has its result.
    pub fn select(&mut self, name: &str, skip_reason: Option<&'static str>) -> bool {
        let Selection { filters, skips, .. } = &self.selection;
        let matches = |texts: &[String]| texts.iter().any(|text| name.contains(text));
        if !(filters.is_empty() || matches(filters)) || matches(skips) {
            return false;
        }
        let Some(reason) = skip_reason else {
            return !self.resume(name);
        };
        let skip = move || Ok(Completion::ignored_with(reason));
        self.queue.push(Trial::ignorable_test(name, skip));
        false
    }

    /// With `--all`, takes the test's result from an earlier run if it can.
    pub fn resume(&mut self, name: &str) -> bool {
        let recalled = self.results().record.recall(name);
        match recalled.filter(|_| self.selection.all) {
            Some(Recalled::Current(entry)) => {
                println!(
                    "test {name} ... ({:.1} s, in an earlier run) ok",
                    entry.seconds
                );
                self.passed += entry.passed;
                self.resumed += entry.passed;
            }
            Some(Recalled::Stale(entry)) if self.selection.skip_stale => {
                println!("test {name} ... stale (not run: it has passed on other sources)");
                self.stale += entry.passed;
            }
            _ => return false,
        }
        true
    }

    /// Queues a test. `leaves_vms` says that the next test goes on with the same VMs.
    pub fn add(
        &mut self,
        name: &str,
        leaves_vms: bool,
        test: impl FnOnce() -> Result<()> + Send + 'static,
    ) {
        let (name, results) = (name.to_owned(), self.results.clone());
        self.queue.push(Trial::test(name.clone(), move || {
            let start = Instant::now();
            let result = test();
            let seconds = start.elapsed().as_secs_f32();
            print!("({seconds:.1} s) ");
            let mut results = results.lock().unwrap();
            results.add(name, seconds, result.is_ok(), leaves_vms);
            Ok(result.map_err(|error| format!("{error:#}"))?)
        }));
    }

    /// Runs the queued tests in order, on this thread.
    pub fn run_queue(&mut self) {
        if self.queue.is_empty() {
            return;
        }
        let arguments = Arguments {
            test_threads: Some(1),
            ..Arguments::default()
        };
        let conclusion = libtest_mimic::run(&arguments, take(&mut self.queue));
        self.passed += conclusion.num_passed;
        self.skipped += conclusion.num_ignored;
    }

    /// A stage that cannot get as far as its tests counts as one failure.
    pub fn stage(&mut self, name: &str, stage: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = stage(self) {
            println!("test {name} ... FAILED\n  {error:#}");
            self.results().failed.push(name.to_owned());
        }
    }

    /// Prints the totals, and returns whether the run has passed.
    pub fn finish(self) -> bool {
        let failed = &self.results().failed;
        let found = self.passed + self.stale > 0 || !failed.is_empty();
        if !found {
            eprintln!("xtask: no test matches {:?}", self.selection.filters);
        }
        for name in failed {
            println!("failed: {name}");
        }
        for (count, what) in [
            (self.skipped, "skipped"),
            (
                self.stale,
                "not run: they have passed only on other sources",
            ),
            (
                self.resumed,
                "have passed in an earlier run on these sources",
            ),
        ] {
            if count > 0 {
                println!("{count} {what}");
            }
        }
        println!("{} passed, {} failed", self.passed, failed.len());
        found && failed.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_resumes_after_the_last_clean_shutdown() {
        let top = tempfile::tempdir().unwrap();
        let runner = |all| {
            let record = Record::open(top.path().join(".record"), top.path(), "").unwrap();
            let selection = Selection {
                all,
                ..Selection::default()
            };
            Runner::new(selection, record)
        };
        // `run_queue` would print results, which `cargo xtask test` would count as unit tests.
        let first = runner(false);
        for (name, passed, leaves_vms) in [
            ("a", true, true),
            ("b", true, false),
            ("c", true, true),
            ("d", false, false),
            ("interrupted", true, true),
        ] {
            first.results().add(name.into(), 0.0, passed, leaves_vms);
        }

        let mut second = runner(true);
        let resumed = ["a", "b", "c", "d", "interrupted"].map(|name| second.resume(name));
        assert_eq!(resumed, [true, true, false, false, false]);
        assert_eq!(second.passed, 2);
        assert!(!runner(false).resume("a"));
    }
}
