// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A daemon that does one piece of work for the front end, over and over.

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

use crate::stand_in::StandIn;
use crate::tracer::{self, Tally};
use crate::work::Prepared;
use crate::{Daemon, Guest, PATIENCE, READ_WRITE, Waiting, Work, wait_for};

/// Enough to start the threads that a daemon keeps, and to grow all of their lists.
const WARM_UP: u32 = 32;

pub struct Forwarded {
    pub guest: Guest,
    call: Prepared,
    stand_in: Option<StandIn>,
    pub daemon: Daemon,
    /// Keeps the pty on which a crowd's reads wait.
    _pty: Option<OwnedFd>,
    _directory: TempDir,
}

/// A daemon that is about to start.
struct Launch {
    command: Command,
    socket: PathBuf,
    directory: TempDir,
}

impl Launch {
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

    /// With `link`, that socket gets the stand-in.
    fn start(mut self, work: Work, link: Option<&Path>) -> Result<Forwarded> {
        let mut daemon = Daemon::spawn(&mut self.command)?;
        daemon.wait_for_socket(&self.socket)?;
        let mut guest = Guest::connect(&self.socket)?;
        let stand_in = link.map(|link| {
            daemon.wait_for_socket(link)?;
            StandIn::start(link)
        });
        let stand_in = stand_in.transpose()?;
        wait_for("a node", || guest.nodes().ok()?.1.pop())?;
        let handle = guest.open(0, READ_WRITE)?;
        Ok(Forwarded {
            call: Prepared::new(work, &guest, handle)?,
            guest,
            stand_in,
            daemon,
            _pty: None,
            _directory: self.directory,
        })
    }
}

impl Forwarded {
    /// Starts `program` in host placement, with this value for `--notify`.
    pub fn start(program: &Path, mode: &str, work: Work) -> Result<Self> {
        let mut launch = Launch::new(program, mode)?;
        launch.command.args(["--device", work.node()]);
        if let Some(spec) = work.write_spec(launch.directory.path())? {
            let choice = format!("--spec={}={}", work.node(), spec.display());
            launch.command.arg(choice);
        }
        launch.start(work, None)
    }

    /// Reads a byte from a node that is handed over by a state model, which names only `write`.
    pub fn modelled(program: &Path, mode: &str) -> Result<Self> {
        let mut launch = Launch::new(program, mode)?;
        let (node, spec) = (Work::Byte.node(), launch.directory.path().join("spec"));
        let text = "spec turns\nallow read, write\nsharing handoff
            state idle reusable\nstate busy\non write: enter busy";
        std::fs::write(&spec, text)?;
        launch.command.args(["--device", node]);
        launch
            .command
            .arg(format!("--spec={node}={}", spec.display()));
        launch.start(Work::Byte, None)
    }

    /// Reads a byte through the relay.
    pub fn relayed(program: &Path, mode: &str) -> Result<Self> {
        let mut launch = Launch::new(program, mode)?;
        let link = launch.directory.path().join("link");
        launch.command.arg("--link-socket").arg(&link);
        launch.command.arg("--allow-class=mem");
        // The stand-in answers pings only in passing.
        launch.command.arg("--heartbeat-timeout=600");
        launch.start(Work::Byte, Some(&link))
    }

    /// Reads a byte while `files` others are open, and `blocked` reads wait on a pty.
    pub fn crowded(program: &Path, mode: &str, files: u32, blocked: u32) -> Result<Self> {
        let pty = nix::pty::openpty(None, None)?;
        let mut launch = Launch::new(program, mode)?;
        launch.command.args(["--device", Work::Byte.node()]);
        launch.command.arg("--device").arg(ttyname(&pty.slave)?);
        let mut forwarded = launch.start(Work::Byte, None)?;
        forwarded._pty = Some(pty.master);
        for index in 0..files {
            let handle = forwarded.guest.open((index < blocked).into(), READ_WRITE)?;
            if index < blocked {
                forwarded.guest.start_read(handle, 1)?;
            }
        }
        Ok(forwarded)
    }

    /// Does the work once.
    pub fn run(&mut self) -> Result<()> {
        self.call.run(&mut self.guest)
    }

    /// The thread that plays the driver VM, if there is one.
    pub fn stand_in(&self) -> Option<Pid> {
        self.stand_in.as_ref().map(|stand_in| stand_in.thread_id)
    }

    /// Traces the worker, which is too slow to be timed afterwards.
    pub fn into_counter(mut self) -> Result<Counter> {
        (0..WARM_UP).try_for_each(|_| self.run())?;
        // What it waits for takes longer than a guest would spin, but only because of the tracing.
        let waiting = &mut self.guest.device.queues[QUEUE_REQUEST].waiting;
        if !matches!(waiting, Waiting::Sleep) {
            *waiting = Waiting::Spin(PATIENCE);
        }
        let worker = self.daemon.processes().get(1).copied();
        Ok(Counter {
            tally: tracer::trace(worker.context("the daemon has no worker")?)?,
            forwarded: self,
        })
    }
}

pub struct Counter {
    forwarded: Forwarded,
    tally: Arc<Tally>,
}

impl Counter {
    /// The mean over `times` runs of the work, which follow others without a pause.
    pub fn count(&mut self, times: u32) -> Result<Counts> {
        self.count_of(times, Forwarded::run)
    }

    pub fn count_of(
        &mut self,
        times: u32,
        mut operation: impl FnMut(&mut Forwarded) -> Result<()>,
    ) -> Result<Counts> {
        (0..WARM_UP).try_for_each(|_| operation(&mut self.forwarded))?;
        let before = self.totals();
        (0..times).try_for_each(|_| operation(&mut self.forwarded))?;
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
        let traffic = self.forwarded.guest.device.queues[QUEUE_REQUEST].traffic();
        [
            traffic.chains,
            traffic.kicks,
            traffic.interrupts,
            self.tally.system_calls.load(Ordering::SeqCst),
            self.tally.allocations.load(Ordering::SeqCst),
            traffic.bytes,
        ]
    }
}
