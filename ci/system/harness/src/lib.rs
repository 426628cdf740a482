// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The harness of the system tests. It gives each test rigs, an agent on this machine, a time limit
//! and a directory for logs.
//!
//! A test is either a comparison, which ci/system/suites declares and [`compare`] runs, or a
//! [`Scenario`] in ci/system/scenarios.

pub mod compare;
pub mod launcher;
pub mod process_tree;
mod programs;
pub mod recovery;
pub mod suite;

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, fs, process, thread};

use anyhow::{Result, anyhow};
use xtask::agent::{Agent, Deadline};
use xtask::checkout;
use xtask::rig::{self, Config, Rig};
use xtask::setup::versions::Versions;
use xtask::setup::{Artifacts, packages};

/// `$WORK` in a VM.
pub const VM_WORK: &str = "/tmp";
pub const VM_PROGRAMS: &str = "/mnt";
/// How long past its limit a test may take to notice. One QMP command can take this long.
const OVERTIME: Duration = Duration::from_secs(150);

/// A system test that is written in Rust, because comparing one program's output cannot express it.
pub struct Scenario {
    /// Reported as `system/NAME`.
    pub name: &'static str,
    /// The time limit for the whole scenario, boots included.
    pub limit: Duration,
    /// Fails by returning an error. A panic would end the whole run.
    pub run: fn(&Harness) -> Result<()>,
}

impl Scenario {
    pub const fn new(name: &'static str, seconds: u64, run: fn(&Harness) -> Result<()>) -> Self {
        let limit = Duration::from_secs(seconds);
        Self { name, limit, run }
    }

    pub fn is_in(&self, lists: &[&[Self]]) -> bool {
        let mut all = lists.iter().copied().flatten();
        all.any(|other| other.name == self.name)
    }
}

/// What must be built before any system test can run.
pub struct Prerequisites {
    artifacts: Artifacts,
    programs: PathBuf,
    logs: PathBuf,
}

impl Prerequisites {
    pub fn get(versions: Versions) -> Result<Self> {
        Self::of(Artifacts::with_versions(versions)?)
    }

    pub fn nested(versions: Versions) -> Result<Self> {
        let artifacts = Artifacts::nested(versions)?;
        // Now, as no test's time limit allows for it.
        rig::kvm_modules(&artifacts)?;
        Self::of(artifacts)
    }

    fn of(artifacts: Artifacts) -> Result<Self> {
        packages::install(packages::TESTS)?;
        Ok(Self {
            programs: programs::get(&artifacts.of_driver_vm().root)?,
            logs: checkout::target_dir()?.join("test-logs"),
            artifacts,
        })
    }
}

pub struct Harness<'a> {
    pub artifacts: &'a Artifacts,
    /// This machine, for commands that need no rig.
    pub host: Agent,
    pub deadline: Deadline,
    /// `$WORK` on this machine. The path is short enough for sockets, and the directory is removed
    /// when the test ends.
    pub work: PathBuf,
    name: String,
    /// `$PROGRAMS` on this machine.
    pub programs: &'a Path,
    logs: PathBuf,
    rigs: Cell<u32>,
}

impl<'a> Harness<'a> {
    pub fn new(built: &'a Prerequisites, name: &str) -> Result<Self> {
        let logs = built.logs.join(name.replace('/', "."));
        if logs.exists() {
            fs::remove_dir_all(&logs)?;
        }
        fs::create_dir_all(&logs)?;
        let deadline = built.artifacts.deadline();
        let (host, work) = rig::scratch_agent(deadline.clone())?;
        let mut harness = Self {
            artifacts: &built.artifacts,
            programs: &built.programs,
            name: name.to_owned(),
            rigs: Cell::new(0),
            host,
            deadline,
            work,
            logs,
        };
        for (name, value) in harness.host_env() {
            harness.host.set_env(&name, value);
        }
        Ok(harness)
    }

    /// Boots a rig, runs `body`, and checks that no kernel complained and nothing died unasked.
    pub fn with_rig(
        &self,
        config: Config,
        body: impl FnOnce(&mut Rig) -> Result<()>,
    ) -> Result<()> {
        self.with_rig_of(self.artifacts, config, body)
    }

    /// As [`Self::with_rig`], with artifacts of the test's own.
    pub fn with_rig_of(
        &self,
        artifacts: &Artifacts,
        config: Config,
        body: impl FnOnce(&mut Rig) -> Result<()>,
    ) -> Result<()> {
        let mut rig = self.boot(artifacts, config)?;
        let result = body(&mut rig).and_then(|()| rig.scan_for_leaks());
        verdict(&rig, result)
    }

    fn boot<'b>(&self, artifacts: &'b Artifacts, mut config: Config) -> Result<Rig<'b>> {
        self.rigs.set(self.rigs.get() + 1);
        config.logs = Some(self.logs.join(format!("rig-{}", self.rigs.get())));
        config.share.get_or_insert_with(|| self.programs.to_owned());
        config.host_env.extend(self.host_env());
        let vm_env = [("PROGRAMS", VM_PROGRAMS), ("WORK", VM_WORK)];
        config
            .vm_env
            .extend(vm_env.map(|(name, value)| (name.into(), value.into())));
        Rig::boot(artifacts, config, self.deadline.clone())
    }

    fn host_env(&self) -> [(String, String); 5] {
        [
            ("PROGRAMS", self.programs.display().to_string()),
            ("WORK", self.work.display().to_string()),
            // The system's Python is the one that has pyserial.
            (
                "PATH",
                format!("/usr/bin:{}", env::var("PATH").unwrap_or_default()),
            ),
            ("PYTHONDONTWRITEBYTECODE", "1".into()),
            ("LC_ALL", "C.UTF-8".into()),
        ]
        .map(|(name, value)| (name.into(), value))
    }

    /// Runs `body` with a time limit, which every wait on a rig obeys. If `body` is stuck anywhere
    /// else, a watchdog thread ends the whole run.
    pub fn within<T>(&self, limit: Duration, body: impl FnOnce() -> T) -> T {
        self.deadline.set(limit);
        let stuck = self.deadline.stretch(limit) + OVERTIME;
        let (_running, finished) = mpsc::channel::<()>();
        let (name, logs) = (self.name.clone(), self.logs.clone());
        thread::spawn(move || {
            if finished.recv_timeout(stuck) == Err(RecvTimeoutError::Timeout) {
                eprintln!(
                    "xtask: {name} is stuck past its time limit; logs: {}",
                    logs.display()
                );
                process::exit(1);
            }
        });
        body()
    }

    /// Adds a file to the logs.
    pub fn log(&self, name: &str, content: &[u8]) -> Result<()> {
        checkout::write(&self.logs.join(name), content)
    }

    /// Removes the logs if the test has passed. Otherwise keeps them, and adds their path to the
    /// error.
    pub fn conclude(&self, result: Result<()>) -> Result<()> {
        let Err(error) = result else {
            return Ok(fs::remove_dir_all(&self.logs)?);
        };
        self.log("error.txt", format!("{error:#}\n").as_bytes())?;
        Err(anyhow!("{error:#}\n  logs: {}", self.logs.display()))
    }
}

/// Fails a test whose VMs or daemons have died, or whose kernels have complained, and adds the
/// consoles to any error.
fn verdict(rig: &Rig, result: Result<()>) -> Result<()> {
    result
        .and_then(|()| rig.check_running())
        .map_err(|error| rig.explain(error))?;
    rig.check_kernels()
}
