// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A program that answers each line with one.

use anyhow::{Result, ensure};
use xtask::agent::{Agent, Job, Process};

pub struct Puppet(pub Process);

impl Puppet {
    pub fn start(place: &Agent) -> Result<Self> {
        Self::of(place, Job::shell("exec python3 $PROGRAMS/device_repl.py"))
    }

    pub fn of(place: &Agent, job: Job) -> Result<Self> {
        place.spawn(job.keep_stdin()).map(Self)
    }

    pub fn send(&self, line: &str) -> Result<()> {
        self.0.write(format!("{line}\n").as_bytes())
    }

    pub fn answer(&self) -> Result<String> {
        self.0.line()
    }

    pub fn say(&self, line: &str) -> Result<String> {
        self.send(line)?;
        self.answer()
    }

    pub fn expect(&self, line: &str, expected: &str) -> Result<()> {
        let seen = self.say(line)?;
        ensure!(seen == expected, "{line} gives {seen}, not {expected}");
        Ok(())
    }

    pub fn end(self) -> Result<()> {
        self.0.close_stdin();
        self.0.wait()?.success().map(drop)
    }
}
