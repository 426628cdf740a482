// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Finds and signals a daemon's supervisor and workers, on the host or in a driver VM.

use anyhow::Result;
use nix::sys::signal::Signal;
use xtask::agent::{Agent, Process};

pub struct ProcessTree<'a> {
    machine: &'a Agent,
    supervisor: u32,
}

impl<'a> ProcessTree<'a> {
    pub fn of(machine: &'a Agent, supervisor: &Process) -> Result<Self> {
        Ok(Self {
            machine,
            supervisor: supervisor.pid()?,
        })
    }

    /// The workers' pids. The list is empty while the supervisor waits to restart a failed worker.
    pub fn workers(&self) -> Result<Vec<u32>> {
        let list = self.machine.sh(&format!(
            "cd /proc; grep -lsx 'PPid:.{}' [0-9]*/status || :",
            self.supervisor
        ))?;
        let pids = list.lines().map(|path| path.trim_end_matches("/status"));
        Ok(pids.map(str::parse).collect::<Result<_, _>>()?)
    }

    pub fn all(&self) -> Result<Vec<u32>> {
        Ok([vec![self.supervisor], self.workers()?].concat())
    }

    /// A worker has a session of its own, so a signal to the supervisor's group misses it.
    pub fn signal(&self, pids: &[u32], signal: Signal) -> Result<()> {
        let name = signal.as_str().trim_start_matches("SIG");
        self.machine
            .sh(&format!("kill -s {name} {}", words(pids)))
            .map(drop)
    }
}

pub fn words(pids: &[u32]) -> String {
    let words: Vec<_> = pids.iter().map(u32::to_string).collect();
    words.join(" ")
}
