// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Starts a daemon and a front end that repeat one [`Workload`], and counts what each call costs.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use devfile_protocol::QUEUE_REQUEST;
use devfile_report::Counts;
use nix::unistd::{Pid, ttyname};
use tempfile::TempDir;

use crate::fake_engine::FakeEngine;
use crate::ptrace_counts::{self, ProcessCounts};
use crate::workload::PreparedCall;
use crate::{Daemon, Guest, READ_WRITE, TIMEOUT, WaitMode, Workload, wait_for};

/// Enough calls for the daemon to start its long-lived threads and to grow their buffers.
const WARM_UP: u32 = 32;

pub struct Runner {
    pub guest: Guest,
    call: PreparedCall,
    fake_engine: Option<FakeEngine>,
    pub daemon: Daemon,
    /// Keeps open the pty on which the blocked reads of [`Self::crowded`] wait.
    _pty: Option<OwnedFd>,
    _directory: TempDir,
}

/// The command line and the socket of a daemon that has not started yet.
struct DaemonBuilder {
    command: Command,
    socket: PathBuf,
    directory: TempDir,
}

impl DaemonBuilder {
    fn new(program: &Path, mode: &str) -> Result<Self> {
        let directory = TempDir::new()?;
        let socket = directory.path().join("socket");
        let mut command = Command::new(program);
        command.args(["--notify", mode]);
        command.arg("--socket-path").arg(&socket);
        Ok(Self {
            command,
            socket,
            directory,
        })
    }

    /// Offers `node`, under the spec in the file `spec` if there is one.
    fn device(&mut self, node: &str, spec: Option<PathBuf>) {
        self.command.args(["--device", node]);
        let choice = spec.map(|spec| format!("--spec={node}={}", spec.display()));
        self.command.args(choice);
    }

    /// If there is a `link` socket, a [`FakeEngine`] connects to it.
    fn start(mut self, workload: Workload, link: Option<&Path>) -> Result<Runner> {
        let mut daemon = Daemon::spawn(&mut self.command)?;
        daemon.wait_for_socket(&self.socket)?;
        let mut guest = Guest::connect(&self.socket)?;
        let fake_engine = link.map(|link| {
            daemon.wait_for_socket(link)?;
            FakeEngine::start(link)
        });
        let fake_engine = fake_engine.transpose()?;
        wait_for("a node", || guest.nodes().ok()?.1.pop())?;
        let handle = guest.open(0, READ_WRITE)?;
        Ok(Runner {
            call: PreparedCall::new(workload, &guest, handle)?,
            guest,
            fake_engine,
            daemon,
            _pty: None,
            _directory: self.directory,
        })
    }
}

impl Runner {
    /// Starts `program` in host placement, with this value for `--notify`.
    pub fn start(program: &Path, mode: &str, workload: Workload) -> Result<Self> {
        let mut builder = DaemonBuilder::new(program, mode)?;
        let spec = workload.write_spec(builder.directory.path())?;
        builder.device(workload.node(), spec);
        builder.start(workload, None)
    }

    /// The workload reads a byte from a node under handoff, whose state model names only `write`.
    pub fn with_state_model(program: &Path, mode: &str) -> Result<Self> {
        let mut builder = DaemonBuilder::new(program, mode)?;
        let (node, spec) = (Workload::Byte.node(), builder.directory.path().join("spec"));
        let text = "spec turns\nallow read, write\nsharing handoff
            state idle reusable\nstate busy\non write: enter busy";
        std::fs::write(&spec, text)?;
        builder.device(node, Some(spec));
        builder.start(Workload::Byte, None)
    }

    /// The workload reads a byte through the relay.
    pub fn relayed(program: &Path, mode: &str) -> Result<Self> {
        let mut builder = DaemonBuilder::new(program, mode)?;
        let link = builder.directory.path().join("link");
        builder.command.arg("--link-socket").arg(&link);
        builder.command.arg("--allow-class=mem");
        // The fake engine may answer pings late.
        builder.command.arg("--heartbeat-timeout=600");
        builder.start(Workload::Byte, Some(&link))
    }

    /// The workload reads a byte while `files` other files are open. `blocked` of those are a pty,
    /// and each has a read waiting.
    pub fn crowded(program: &Path, mode: &str, files: u32, blocked: u32) -> Result<Self> {
        let pty = nix::pty::openpty(None, None)?;
        let mut builder = DaemonBuilder::new(program, mode)?;
        builder.device(Workload::Byte.node(), None);
        builder.command.arg("--device").arg(ttyname(&pty.slave)?);
        let mut runner = builder.start(Workload::Byte, None)?;
        runner._pty = Some(pty.master);
        for index in 0..files {
            let handle = runner.guest.open((index < blocked).into(), READ_WRITE)?;
            if index < blocked {
                runner.guest.start_read(handle, 1)?;
            }
        }
        Ok(runner)
    }

    /// Runs the workload once.
    pub fn run(&mut self) -> Result<()> {
        self.call.run(&mut self.guest)
    }

    /// The thread that plays the driver VM, if there is one.
    pub fn fake_engine(&self) -> Option<Pid> {
        Some(self.fake_engine.as_ref()?.thread_id)
    }

    /// Attaches ptrace to the worker, which makes it too slow to be timed afterwards.
    pub fn into_counter(mut self) -> Result<CostCounter> {
        (0..WARM_UP).try_for_each(|_| self.run())?;
        // Under ptrace, a reply takes longer than a guest spins. Spin for longer, so that tracing
        // adds no interrupts to the counts.
        let wait_mode = &mut self.guest.device.queues[QUEUE_REQUEST].wait_mode;
        if !matches!(wait_mode, WaitMode::Sleep) {
            *wait_mode = WaitMode::Spin(TIMEOUT);
        }
        let worker = self.daemon.processes().get(1).copied();
        Ok(CostCounter {
            counts: ptrace_counts::attach_to(worker.context("the daemon has no worker")?)?,
            runner: self,
        })
    }
}

pub struct CostCounter {
    runner: Runner,
    counts: Arc<ProcessCounts>,
}

impl CostCounter {
    /// Returns the mean counts of `times` runs of the workload, which directly follow a warm-up.
    pub fn count(&mut self, times: u32) -> Result<Counts> {
        self.count_of(times, Runner::run)
    }

    pub fn count_of(
        &mut self,
        times: u32,
        mut operation: impl FnMut(&mut Runner) -> Result<()>,
    ) -> Result<Counts> {
        (0..WARM_UP).try_for_each(|_| operation(&mut self.runner))?;
        let before = self.totals();
        (0..times).try_for_each(|_| operation(&mut self.runner))?;
        let after = self.totals();
        let [
            round_trips,
            kicks,
            interrupts,
            system_calls,
            allocations,
            bytes,
        ] = std::array::from_fn(|index| (after[index] - before[index]) as f64 / f64::from(times));
        Ok(Counts {
            round_trips,
            kicks,
            interrupts,
            system_calls,
            allocations,
            bytes,
        })
    }

    fn totals(&mut self) -> [u64; 6] {
        let traffic = self.runner.guest.device.queues[QUEUE_REQUEST].traffic();
        [
            traffic.chains,
            traffic.kicks,
            traffic.interrupts,
            self.counts.system_calls.load(Ordering::SeqCst),
            self.counts.allocations.load(Ordering::SeqCst),
            traffic.bytes,
        ]
    }
}
