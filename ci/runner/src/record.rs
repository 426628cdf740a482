// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Remembers which tests have passed, and on which sources, so that a long run can resume.

use std::env;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use xtask::cache::Key;
use xtask::checkout::{self, Snapshot};

/// Prefixes of the tests that read Markdown files. Editing the docs invalidates only these tests'
/// results.
const READ_THE_MANUAL: [&str; 3] = [
    "unit/",
    "system/installed/readme",
    "system/spec-tools/adding-a-device",
];

/// Prefixes of the environment variables that change what is built.
const BUILD_VARIABLES: [&str; 3] = ["CARGO_PROFILE_", "RUSTFLAGS", "DEVFILE_QEMU_SOURCE"];

/// One line of the record.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    /// How many tests passed under this name. It is 0 for a failure, which cancels an earlier pass.
    pub passed: u64,
    pub seconds: f32,
    /// A hash of the sources and the settings.
    key: String,
}

pub enum Recalled {
    Current(Entry),
    /// The test has passed, but on other sources or with other settings.
    Stale(Entry),
}

/// The file of results. Lines are only ever appended, each in one write, so several runs can share
/// it.
pub struct Record {
    path: PathBuf,
    earlier: Vec<Entry>,
    top: PathBuf,
    stamps: Stamps,
    code_key: String,
    manual_key: String,
}

/// The sources' modification times. They detect an edit during the run more cheaply than a hash.
type Stamps = Vec<(PathBuf, SystemTime)>;

fn stamps(top: &Path) -> Result<Stamps> {
    let stamp = |file: PathBuf| Ok((file.clone(), fs::metadata(top.join(file))?.modified()?));
    checkout::sources(top)?.into_iter().map(stamp).collect()
}

impl Record {
    /// Hashes the sources below `top`, and reads the earlier results. `settings` describes anything
    /// else that a result depends on.
    pub fn open(path: PathBuf, top: &Path, settings: &str) -> Result<Self> {
        let stamps = stamps(top)?;
        let is_manual = |file: &Path| file.extension().is_some_and(|it| it == "md");
        let code = Snapshot::take(top, |file| !is_manual(file))?;
        let manual = Snapshot::take(top, is_manual)?;
        let variables = env::vars_os().map(|(name, value)| format!("{}={value:?}", name.display()));
        let matters = |line: &String| BUILD_VARIABLES.iter().any(|it| line.starts_with(it));
        let mut variables = Vec::from_iter(variables.filter(matters));
        variables.sort();
        let key: Key = code.key().with(settings).with(variables.join(" "));

        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            other => other.with_context(|| path.display().to_string())?,
        };
        Ok(Self {
            // A line that an interruption has cut short does not parse, and is ignored.
            earlier: text.lines().flat_map(serde_json::from_str).collect(),
            code_key: key.name(),
            manual_key: key.with(manual.key().name()).name(),
            top: top.to_owned(),
            path,
            stamps,
        })
    }

    fn key(&self, name: &str) -> &str {
        match READ_THE_MANUAL.iter().any(|start| name.starts_with(start)) {
            true => &self.manual_key,
            false => &self.code_key,
        }
    }

    /// The test's last result, if that was a pass.
    pub fn recall(&self, name: &str) -> Option<Recalled> {
        let results = self.earlier.iter().rev().filter(|it| it.name == name);
        let current = results.clone().find(|it| it.key == self.key(name));
        let last = current.or(results.clone().next())?.clone();
        (last.passed > 0).then_some(match current {
            Some(_) => Recalled::Current(last),
            None => Recalled::Stale(last),
        })
    }

    pub fn add(&self, name: &str, passed: u64, seconds: f32) -> Result<()> {
        // After an edit, the test may have been built from either version of the sources, so a pass
        // counts for neither.
        let key = match stamps(&self.top).is_ok_and(|now| now == self.stamps) {
            true => self.key(name),
            false if passed == 0 => self.key(name),
            false => "edited during the run",
        };
        let entry = Entry {
            name: name.to_owned(),
            key: key.to_owned(),
            passed,
            seconds,
        };
        let line = serde_json::to_string(&entry)? + "\n";
        let file = File::options().create(true).append(true).open(&self.path);
        file.and_then(|mut file| file.write_all(line.as_bytes()))
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Checkout(tempfile::TempDir);

    impl Checkout {
        fn new() -> Self {
            let checkout = Self(tempfile::tempdir().unwrap());
            checkout.write("code.c", "one");
            checkout
        }

        fn write(&self, file: &str, text: &str) {
            fs::write(self.0.path().join(file), text).unwrap();
        }

        fn record(&self, settings: &str) -> Record {
            Record::open(self.0.path().join(".record"), self.0.path(), settings).unwrap()
        }

        fn recall(&self, settings: &str, name: &str) -> &'static str {
            match self.record(settings).recall(name) {
                Some(Recalled::Current(_)) => "current",
                Some(Recalled::Stale(_)) => "stale",
                None => "unknown",
            }
        }
    }

    #[test]
    fn a_pass_counts_only_for_the_same_code_and_settings() {
        let checkout = Checkout::new();
        checkout.record("").add("a", 1, 0.0).unwrap();
        assert_eq!(checkout.recall("", "a"), "current");
        assert_eq!(checkout.recall("", "b"), "unknown");
        assert_eq!(checkout.recall("another kernel", "a"), "stale");
        checkout.write("code.c", "two");
        assert_eq!(checkout.recall("", "a"), "stale");
    }

    #[test]
    fn an_edit_of_the_manual_affects_only_its_readers() {
        let checkout = Checkout::new();
        for name in ["a", "unit/"] {
            checkout.record("").add(name, 1, 0.0).unwrap();
        }
        checkout.write("page.md", "text");
        assert_eq!(checkout.recall("", "a"), "current");
        assert_eq!(checkout.recall("", "unit/"), "stale");
    }

    #[test]
    fn a_failure_cancels_a_pass() {
        let checkout = Checkout::new();
        for passed in [1, 0] {
            checkout.record("").add("a", passed, 0.0).unwrap();
        }
        assert_eq!(checkout.recall("", "a"), "unknown");
    }

    #[test]
    fn a_pass_after_an_edit_is_not_one_of_the_sources_before_it() {
        let checkout = Checkout::new();
        let record = checkout.record("");
        checkout.write("new.c", "");
        record.add("a", 1, 0.0).unwrap();
        fs::remove_file(checkout.0.path().join("new.c")).unwrap();
        assert_eq!(checkout.recall("", "a"), "stale");
    }

    #[test]
    fn two_runs_share_it() {
        let checkout = Checkout::new();
        let runs = [checkout.record(""), checkout.record("")];
        runs[0].add("a", 1, 0.0).unwrap();
        runs[1].add("b", 1, 0.0).unwrap();
        assert_eq!(["a", "b"].map(|it| checkout.recall("", it)), ["current"; 2]);
    }
}
