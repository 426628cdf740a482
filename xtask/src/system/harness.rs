// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! What a system test is given: rigs, this machine, a time limit and a place for logs.

use std::cell::Cell;
use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::programs;
use crate::agent::{Agent, Deadline};
use crate::checkout;
use crate::rig::{self, Config, Rig};
use crate::setup::kernel::Kernels;
use crate::setup::{Parts, packages};

/// `$WORK` in a VM.
pub const VM_WORK: &str = "/tmp";
pub const VM_PROGRAMS: &str = "/mnt";
/// How long past its limit a test may take to notice. One QMP command can take this long.
const OVERTIME: Duration = Duration::from_secs(150);
const PATIENCE: Duration = Duration::from_secs(60);

/// What all system tests use.
pub struct Shared {
    parts: Parts,
    programs: PathBuf,
    logs: PathBuf,
}

impl Shared {
    pub fn get(kernels: Kernels) -> Result<Self> {
        Self::of(Parts::with_kernels(kernels)?)
    }

    pub fn nested(kernels: Kernels) -> Result<Self> {
        let parts = Parts::nested(kernels)?;
        // Now, as no test's time limit allows for it.
        rig::kvm_modules(&parts)?;
        Self::of(parts)
    }

    fn of(parts: Parts) -> Result<Self> {
        packages::install(packages::TESTS)?;
        Ok(Self {
            programs: programs::get(&parts.of_driver_vm().root)?,
            logs: checkout::target_dir()?.join("test-logs"),
            parts,
        })
    }
}

pub struct Harness<'a> {
    pub parts: &'a Parts,
    /// This machine, for commands that need no rig.
    pub host: Agent,
    pub deadline: Deadline,
    /// `$WORK` on this machine: a directory with a short path, which goes with the test.
    pub work: PathBuf,
    name: String,
    /// `$PROGRAMS` on this machine.
    pub programs: &'a Path,
    logs: PathBuf,
    rigs: Cell<u32>,
}

impl<'a> Harness<'a> {
    pub(super) fn new(shared: &'a Shared, name: &str) -> Result<Self> {
        let logs = shared.logs.join(name.replace('/', "."));
        if logs.exists() {
            fs::remove_dir_all(&logs)?;
        }
        fs::create_dir_all(&logs)?;
        let deadline = shared.parts.deadline();
        let (host, work) = rig::scratch_agent(deadline.clone())?;
        let mut harness = Self {
            parts: &shared.parts,
            programs: &shared.programs,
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
        let mut rig = self.boot(config)?;
        let result = body(&mut rig).and_then(|()| rig.scan_for_leaks());
        verdict(&rig, result)
    }

    pub(super) fn boot(&self, mut config: Config) -> Result<Rig<'a>> {
        self.rigs.set(self.rigs.get() + 1);
        config.logs = Some(self.logs.join(format!("rig-{}", self.rigs.get())));
        config.share = Some(self.programs.to_owned());
        config.host_env.extend(self.host_env());
        let vm_env = [("PROGRAMS", VM_PROGRAMS), ("WORK", VM_WORK)];
        config
            .vm_env
            .extend(vm_env.map(|(name, value)| (name.into(), value.into())));
        Rig::boot(self.parts, config, self.deadline.clone())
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

    /// Runs `body` with a time limit. Every wait on a rig obeys it; if `body` is stuck in
    /// something else, the whole run ends.
    pub(super) fn within<T>(&self, limit: Duration, body: impl FnOnce() -> T) -> T {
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

    /// Runs a script again and again, until it prints `expected`.
    pub fn await_output(&self, place: &Agent, script: &str, expected: &str) -> Result<()> {
        let mut last = String::new();
        let what = format!("{expected:?} from: {script}");
        let outcome = self.deadline.retry(&what, PATIENCE, || {
            last = place.sh(script)?;
            Ok((last == expected).then_some(()))
        });
        outcome.with_context(|| format!("got {last:?}"))
    }

    /// Adds a file to the logs.
    pub fn log(&self, name: &str, content: &[u8]) -> Result<()> {
        checkout::write(&self.logs.join(name), content)
    }

    /// Keeps the logs of a failure and says where, or removes those of a success.
    pub(super) fn conclude(&self, result: Result<()>) -> Result<()> {
        let Err(error) = result else {
            return Ok(fs::remove_dir_all(&self.logs)?);
        };
        self.log("error.txt", format!("{error:#}\n").as_bytes())?;
        Err(anyhow!("{error:#}\n  logs: {}", self.logs.display()))
    }
}

/// A test's result, once the rig's health is taken into account.
pub(super) fn verdict(rig: &Rig, result: Result<()>) -> Result<()> {
    result
        .and_then(|()| rig.check_running())
        .map_err(|error| rig.explain(error))?;
    rig.check_kernels()
}
