// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Selects tests by name, and counts and prints their results.

use std::time::Instant;

use anyhow::Result;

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
    slow: bool,
    /// Also run all the system tests that need VMs within a VM
    #[arg(long)]
    nested: bool,
    /// As --slow and --nested, but leave out what has already passed on these sources
    #[arg(long)]
    all: bool,
    /// With --all, also leave out what has passed on other sources; it does not count as passed
    #[arg(long, requires = "all")]
    skip_stale: bool,
}

#[derive(Default)]
pub struct Report {
    pub selection: Selection,
    pub passed: usize,
    pub skipped: usize,
    /// The names of the tests that failed.
    pub failed: Vec<String>,
    /// How many of `passed` an earlier run has made.
    resumed: usize,
    stale: usize,
    record: Option<Record>,
    /// Tests whose VMs have yet to shut down cleanly, with their seconds.
    unconfirmed: Vec<(String, f32)>,
}

impl Report {
    pub fn new(selection: Selection, record: Record) -> Self {
        Self {
            selection,
            record: Some(record),
            ..Self::default()
        }
    }

    pub fn wants(&self, name: &str) -> bool {
        let Selection { filters, skips, .. } = &self.selection;
        let matches = |texts: &[String]| texts.iter().any(|text| name.contains(text));
        (filters.is_empty() || matches(filters)) && !matches(skips)
    }

    /// Counts a slow test as skipped unless those were asked for.
    pub fn wants_slow(&mut self, name: &str) -> bool {
        self.selection.all || self.selection.slow || self.skip(name, "give --slow")
    }

    pub fn wants_nested(&mut self, name: &str) -> bool {
        self.selection.all || self.selection.nested || self.skip(name, "give --nested")
    }

    /// Returns false, as the test is not wanted.
    pub fn skip(&mut self, name: &str, reason: &str) -> bool {
        println!("skipped {name} ({reason})");
        self.skipped += 1;
        false
    }

    /// With `--all`, takes the test's result from an earlier run if it can.
    pub fn resume(&mut self, name: &str) -> bool {
        let record = self.record.as_ref().filter(|_| self.selection.all);
        match record.and_then(|record| record.recall(name)) {
            Some(Recalled::Current(entry)) => {
                println!("ok      {name} ({:.1} s, in an earlier run)", entry.seconds);
                self.passed += entry.passed;
                self.resumed += entry.passed;
            }
            Some(Recalled::Stale(entry)) if self.selection.skip_stale => {
                println!("stale   {name} (not run: it has passed on other sources)");
                self.stale += entry.passed;
            }
            _ => return false,
        }
        true
    }

    /// Tells later runs that `passed` tests have passed under this name, or with 0 that one failed.
    pub fn remember(&self, name: &str, passed: usize, seconds: f32) {
        let added = self.record.as_ref().map(|it| it.add(name, passed, seconds));
        if let Some(Err(error)) = added {
            eprintln!("xtask: {error:#}");
        }
    }

    pub fn run(&mut self, name: &str, test: impl FnOnce() -> Result<()>) {
        self.run_unconfirmed(name, test);
        for (name, seconds) in std::mem::take(&mut self.unconfirmed) {
            self.remember(&name, 1, seconds);
        }
    }

    /// For a test that leaves its VMs to the next. What it has broken may show only later, so it
    /// is remembered once all tests have passed up to one that [`Self::run`] runs.
    pub fn run_unconfirmed(&mut self, name: &str, test: impl FnOnce() -> Result<()>) {
        let start = Instant::now();
        let result = test();
        let seconds = start.elapsed().as_secs_f32();
        match result {
            Ok(()) => {
                println!("ok      {name} ({seconds:.1} s)");
                self.passed += 1;
                self.unconfirmed.push((name.to_owned(), seconds));
            }
            Err(error) => {
                println!("FAILED  {name} ({seconds:.1} s)\n  {error:#}");
                self.failed.push(name.to_owned());
                self.unconfirmed.clear();
                self.remember(name, 0, seconds);
            }
        }
    }

    /// Prints the totals, and returns whether the run has succeeded.
    pub fn finish(self) -> bool {
        let found = self.passed + self.failed.len() + self.stale;
        if found == 0 {
            eprintln!("xtask: no test matches {:?}", self.selection.filters);
        }
        for name in &self.failed {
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
        println!("{} passed, {} failed", self.passed, self.failed.len());
        found > 0 && self.failed.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_resumes_after_the_last_clean_shutdown() {
        let top = tempfile::tempdir().unwrap();
        let report = |all| {
            let record = Record::open(top.path().join(".record"), top.path(), "").unwrap();
            let selection = Selection {
                all,
                ..Selection::default()
            };
            Report::new(selection, record)
        };
        let mut first = report(false);
        first.run_unconfirmed("a", || Ok(()));
        first.run("b", || Ok(()));
        first.run_unconfirmed("c", || Ok(()));
        first.run("d", || anyhow::bail!("its guest does not power off"));
        first.run_unconfirmed("interrupted", || Ok(()));

        let mut second = report(true);
        let resumed = ["a", "b", "c", "d", "interrupted"].map(|name| second.resume(name));
        assert_eq!(resumed, [true, true, false, false, false]);
        assert_eq!(second.passed, 2);
        assert!(!report(false).resume("a"));
    }
}
