// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A container, made of cached Debian layers, in which some of our packages are installed.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use devfile_harness::Harness;
use xtask::agent::{Job, Process, strict};
use xtask::setup::layers::{self, Bind, Layers};

/// The container's process 1. The shell reaps orphans while it waits for its input to end, and its
/// exit ends every process in the container.
const INIT: &str = "echo $OUTER_PID; cat; exit";

pub struct Container<'a> {
    harness: &'a Harness<'a>,
    init: Process,
    pid: String,
    /// The overlay's upper directory, which has everything that was written in the container.
    pub upper: PathBuf,
}

impl<'a> Container<'a> {
    pub fn start(
        harness: &'a Harness<'a>,
        name: &str,
        layers: &Layers,
        debs: &[&Path],
        binds: &[Bind],
    ) -> Result<Self> {
        let dir = harness.work.join(name);
        let binds = [binds, &layers::bind_debs(debs)].concat();
        let job = Job::new(layers.enter(&dir, &binds, INIT)).keep_stdin();
        let init = harness.host.spawn(job)?;
        let container = Self {
            pid: init.line()?,
            upper: dir.join("upper"),
            harness,
            init,
        };
        if !debs.is_empty() {
            let log = container.sh("dpkg --install /run/debs/*.deb")?;
            harness.log(&format!("{name}-dpkg.log"), log.as_bytes())?;
        }
        Ok(container)
    }

    pub fn spawn(&self, script: &str) -> Result<Process> {
        let enter = "nsenter --mount --net --ipc --uts --pid --root --wd --target".split(' ');
        let job = Job::new(layers::clean_environment()).args(enter).args([
            &self.pid,
            "bash",
            "-c",
            &strict(script),
        ]);
        self.harness.host.spawn(job.named(script.trim_start()))
    }

    /// Runs a script that must succeed, and returns its output.
    pub fn sh(&self, script: &str) -> Result<String> {
        let output = self.spawn(script)?.wait()?;
        ensure!(output.status == 0, output.describe(&format!("`{script}`")));
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().into())
    }

    pub fn expect(&self, script: &str, expected: &str) -> Result<()> {
        let output = self.sh(script)?;
        ensure!(
            output == expected,
            "`{script}` printed {output:?}, not {expected:?}"
        );
        Ok(())
    }

    /// Saves the logs that match `pattern`, and returns `result`. Also fails if the logs have no
    /// guest's console, or if a guest's kernel has printed a warning there.
    pub fn conclude(&self, pattern: &str, result: Result<()>) -> Result<()> {
        let logs = self.sh(&format!("tail -n +1 {pattern} || true"));
        let logs = logs.unwrap_or_default();
        self.harness.log("container.log", logs.as_bytes())?;
        result?;
        ensure!(logs.contains("Linux version"), "no console has been logged");
        match xtask::rig::complaint(&logs) {
            Some(report) => anyhow::bail!("the guest's kernel complained:\n{report}"),
            None => Ok(()),
        }
    }

    pub fn stop(self) -> Result<PathBuf> {
        self.init.close_stdin();
        self.init.wait()?.success()?;
        Ok(self.upper)
    }
}
