// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Drives a program that answers each line of input with one line of output.

use anyhow::{Result, ensure};
use xtask::agent::{Agent, Job, Process};

pub struct Repl(pub Process);

impl Repl {
    pub fn start(machine: &Agent) -> Result<Self> {
        Self::of(machine, Job::shell("exec python3 $PROGRAMS/device_repl.py"))
    }

    pub fn of(machine: &Agent, job: Job) -> Result<Self> {
        machine.spawn(job.keep_stdin()).map(Self)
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
