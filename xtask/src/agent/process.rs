// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A command that an agent is running, and the time limit on waiting for it.

use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use smart_default::SmartDefault;

use super::client::Channel;
use super::wire::{Kind, Message};
use crate::cmd;

/// How often a wait checks the conditions that do not wake it, such as the deadline.
const TICK: Duration = Duration::from_millis(50);

/// The time limit that every wait on a rig obeys. Clones share one limit, which is unset at first.
#[derive(Clone, SmartDefault)]
pub struct Deadline {
    limit: Arc<Mutex<Option<(Instant, Duration)>>>,
    #[default(1)]
    factor: u32,
}

impl Deadline {
    /// A deadline that multiplies each limit and timeout by `factor`, for slow kernels and nested
    /// VMs.
    pub fn stretched(factor: u32) -> Self {
        Self {
            limit: Arc::default(),
            factor,
        }
    }

    /// Multiplies `time` by this deadline's factor.
    pub fn stretch(&self, time: Duration) -> Duration {
        time * self.factor
    }

    /// Sets the limit to `limit` from now.
    pub fn set(&self, limit: Duration) {
        *self.limit.lock().unwrap() = Some((Instant::now(), self.stretch(limit)));
    }

    fn check(&self) -> Result<()> {
        if let Some((start, limit)) = *self.limit.lock().unwrap() {
            ensure!(
                start.elapsed() < limit,
                "the time limit of {limit:?} ran out"
            );
        }
        Ok(())
    }

    /// Calls `attempt` until it gives a value or an error, for at most `timeout`.
    pub fn retry<T>(
        &self,
        what: &str,
        timeout: Duration,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let (start, timeout) = (Instant::now(), self.stretch(timeout));
        loop {
            if let Some(value) = attempt()? {
                return Ok(value);
            }
            self.check()
                .with_context(|| format!("waiting for {what}"))?;
            ensure!(
                start.elapsed() < timeout,
                "waited {timeout:?} in vain for {what}"
            );
            thread::sleep(TICK);
        }
    }

    /// Calls `holds` until it gives true or an error, for at most `timeout`.
    pub fn until(
        &self,
        what: &str,
        timeout: Duration,
        mut holds: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        self.retry(what, timeout, || Ok(holds()?.then_some(())))
    }
}

#[derive(Default)]
pub(super) struct Progress {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The output that `Process::line` has not yet consumed.
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    pid: Option<u32>,
    input_taken: bool,
    status: Option<u8>,
    lost: bool,
}

impl Progress {
    pub fn record(&self, message: Message) {
        let mut state = self.state.lock().unwrap();
        match message.kind {
            Kind::Stdout => state.stdout.extend(message.payload),
            Kind::Stderr => state.stderr.extend(message.payload),
            Kind::Started => state.pid = message.payload.try_into().ok().map(u32::from_le_bytes),
            Kind::Taken => state.input_taken = true,
            Kind::Exit => state.status = message.payload.first().copied(),
            _ => {}
        }
        self.changed.notify_all();
    }

    pub fn lose(&self) {
        self.state.lock().unwrap().lost = true;
        self.changed.notify_all();
    }
}

pub struct Output {
    name: String,
    /// The exit code, or 128 plus the signal.
    pub status: u8,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Output {
    /// Returns standard output if the status is 0.
    pub fn success(self) -> Result<Vec<u8>> {
        ensure!(self.status == 0, self.describe(&self.name));
        Ok(self.stdout)
    }

    /// Says how the process ended, and quotes its last output.
    pub fn describe(&self, name: &str) -> String {
        let last = output_tail(&self.stdout, &self.stderr);
        format!("{name} exited with status {}{last}", self.status)
    }
}

fn output_tail(stdout: &[u8], stderr: &[u8]) -> String {
    let streams = [stdout, stderr]
        .into_iter()
        .filter(|output| !output.is_empty());
    streams
        .map(|output| format!("\n{}", cmd::tail(output, 20)))
        .collect()
}

/// A handle on a running command. Dropping the handle leaves the command running until its agent
/// ends.
#[derive(Clone)]
pub struct Process {
    id: u32,
    name: String,
    channel: Arc<Channel>,
    progress: Arc<Progress>,
    deadline: Deadline,
}

impl Process {
    pub(super) fn new(
        id: u32,
        command: &str,
        channel: Arc<Channel>,
        progress: Arc<Progress>,
        deadline: Deadline,
    ) -> Self {
        let short: String = command
            .chars()
            .take_while(|&c| c != '\n')
            .take(100)
            .collect();
        let more = if short == command { "" } else { "..." };
        let name = format!("`{short}{more}` ({})", channel.machine);
        Self {
            id,
            name,
            channel,
            progress,
            deadline,
        }
    }

    /// Waits for the process to end. The output lacks the lines that `line` has consumed.
    pub fn wait(&self) -> Result<Output> {
        self.wait_until(|state| self.output(state))
    }

    /// As `wait`, but gives `None` if the process still runs after `timeout`.
    pub fn wait_for(&self, timeout: Duration) -> Result<Option<Output>> {
        let (start, timeout) = (Instant::now(), self.deadline.stretch(timeout));
        self.wait_until(|state| match self.output(state) {
            None if state.lost || start.elapsed() < timeout => None,
            output => Some(output),
        })
    }

    /// The process's id on the machine where it runs.
    pub fn pid(&self) -> Result<u32> {
        self.wait_until(|state| state.pid)
    }

    /// The outcome, if the process has ended.
    pub fn ended(&self) -> Option<Output> {
        self.output(&self.progress.state.lock().unwrap())
    }

    /// Waits for the next line of standard output, and returns it without its newline.
    pub fn line(&self) -> Result<String> {
        self.wait_until(|state| {
            let end = state.stdout.iter().position(|&byte| byte == b'\n')?;
            let line: Vec<_> = state.stdout.drain(..=end).collect();
            Some(String::from_utf8_lossy(&line[..end]).into_owned())
        })
    }

    /// Writes to standard input, and waits until the pipe has taken it all.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        for chunk in bytes.chunks(64 << 10) {
            self.channel.send(Kind::Input, self.id, chunk)?;
            self.wait_until(|state| std::mem::take(&mut state.input_taken).then_some(()))?;
        }
        Ok(())
    }

    pub fn close_stdin(&self) {
        // If the connection is lost, the next wait reports that.
        let _ = self.channel.send(Kind::Input, self.id, &[]);
    }

    /// Sends a signal to the process's group, unless the process has ended.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.channel.send(Kind::Signal, self.id, &[signal as u8])
    }

    /// Sends a signal, and waits for the process to end.
    pub fn end_with(&self, signal: Signal) -> Result<Output> {
        self.signal(signal)?;
        self.wait()
    }

    /// Closes standard input, and waits for the process to exit with 0.
    pub fn finish(&self) -> Result<()> {
        self.close_stdin();
        self.wait()?.success().map(drop)
    }

    /// Fails if the process, which the error calls `name`, has ended.
    pub fn check_running(&self, name: &str) -> Result<()> {
        self.ended()
            .map_or(Ok(()), |output| bail!(output.describe(name)))
    }

    /// Writes one line to standard input.
    pub fn send(&self, line: &str) -> Result<()> {
        self.write(format!("{line}\n").as_bytes())
    }

    /// Sends a line, and returns the line that answers it.
    pub fn say(&self, line: &str) -> Result<String> {
        self.send(line)?;
        self.line()
    }

    /// Sends a line, and fails unless the answer is `expected`.
    pub fn expect(&self, line: &str, expected: &str) -> Result<()> {
        let seen = self.say(line)?;
        ensure!(seen == expected, "{line} gives {seen}, not {expected}");
        Ok(())
    }

    /// Fails unless the next line of standard output is `expected`.
    pub fn expect_line(&self, expected: &str) -> Result<()> {
        let seen = self.line()?;
        ensure!(seen == expected, "expected {expected:?}, not {seen:?}");
        Ok(())
    }

    fn output(&self, state: &State) -> Option<Output> {
        state.status.map(|status| Output {
            name: self.name.clone(),
            status,
            stdout: state.stdout.clone(),
            stderr: state.stderr.clone(),
        })
    }

    fn wait_until<T>(&self, mut done: impl FnMut(&mut State) -> Option<T>) -> Result<T> {
        let mut state = self.progress.state.lock().unwrap();
        loop {
            if let Some(value) = done(&mut state) {
                return Ok(value);
            }
            if let Some(output) = self.output(&state) {
                bail!("too early, {}", output.describe(&self.name));
            }
            let last = || output_tail(&state.stdout, &state.stderr);
            let (name, machine) = (&self.name, &self.channel.machine);
            ensure!(
                !state.lost,
                "{machine} died before {name} had ended{}",
                last()
            );
            if let Err(error) = self.deadline.check() {
                bail!("{error} while waiting for {name}{}", last());
            }
            state = self.progress.changed.wait_timeout(state, TICK).unwrap().0;
        }
    }
}
