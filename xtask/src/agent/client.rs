// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! xtask's end of the connection to an agent.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::process::{Deadline, Output, Process, Progress};
use super::wire::{self, Kind};

/// The running executable. This path works even after a build has replaced the file.
pub const SELF: &str = "/proc/self/exe";

const OUTPUT_TIMEOUT: Duration = Duration::from_secs(60);
const STRICT: &str = include_str!("../../scripts/strict.sh");

/// Makes `script` end at its first failure. The result is for bash, as Debian 12's sh has no
/// `pipefail`.
pub fn strict(script: &str) -> String {
    format!("{STRICT}{script}")
}

/// Where a process's output goes as it arrives.
#[derive(Clone, Default)]
pub enum Sink {
    /// Only to the `Process`.
    #[default]
    Memory,
    /// To the `Process`, and to the end of this file.
    File(PathBuf),
    /// Only to xtask's own standard output.
    Stdout,
    /// Only to xtask's own standard error.
    Stderr,
}

/// A command to run.
#[derive(Clone, Default)]
pub struct Job {
    argv: Vec<OsString>,
    /// For error messages, in place of `argv`.
    name: Option<String>,
    env: Vec<OsString>,
    keep_stdin: bool,
    stdout: Sink,
    stderr: Sink,
}

impl Job {
    pub fn new(argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self::default().args(argv)
    }

    /// A script in which every command must succeed.
    pub fn shell(script: &str) -> Self {
        Self::new(["bash", "-c", &strict(script)]).named(script.trim_start())
    }

    pub fn named(mut self, name: &str) -> Self {
        self.name = Some(name.to_owned());
        self
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.argv
            .extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env
            .push([name.as_ref(), value.as_ref()].join(OsStr::new("=")));
        self
    }

    /// Leaves standard input open for `Process::write`. Otherwise it is empty.
    pub fn keep_stdin(mut self) -> Self {
        self.keep_stdin = true;
        self
    }

    pub fn output(mut self, stdout: Sink, stderr: Sink) -> Self {
        (self.stdout, self.stderr) = (stdout, stderr);
        self
    }
}

/// A connection to the agent on one machine, through which commands are run there.
pub struct Agent {
    channel: Arc<Channel>,
    /// Set in every command's environment, unless the command sets the same name.
    env: Vec<OsString>,
    deadline: Deadline,
    child: Option<Child>,
}

pub(super) struct Channel {
    /// The machine's name, for error messages.
    pub machine: String,
    socket: Mutex<UnixStream>,
    ready: AtomicBool,
    /// Indexed by the processes' ids in the protocol. `None` once the connection is lost.
    processes: Mutex<Option<Vec<Arc<Destination>>>>,
}

struct Destination {
    progress: Arc<Progress>,
    stdout: OpenSink,
    stderr: OpenSink,
}

struct OpenSink {
    keep: bool,
    copy: Option<Mutex<Box<dyn Write + Send>>>,
}

impl Agent {
    /// Starts an agent on this machine. When it ends, it removes `scratch`.
    pub fn local(scratch: &Path, deadline: Deadline) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut agent = Self::connect("this machine", ours, deadline)?;
        let mut command = Command::new(SELF);
        command
            .arg0("xtask")
            .args(["agent", "--scratch"])
            .arg(scratch);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        // The agent gets its own process group, so that it survives a Ctrl-C and can clean up.
        agent.child = Some(command.process_group(0).spawn()?);
        Ok(agent)
    }

    pub fn connect(machine: &str, socket: UnixStream, deadline: Deadline) -> Result<Self> {
        // A VM that is paused or hung reads nothing, so a write could otherwise block for ever.
        socket.set_write_timeout(Some(Duration::from_secs(60)))?;
        let messages = BufReader::new(socket.try_clone()?);
        let channel = Arc::new(Channel {
            machine: machine.to_owned(),
            socket: Mutex::new(socket),
            ready: AtomicBool::new(false),
            processes: Mutex::new(Some(Vec::new())),
        });
        let receiver = channel.clone();
        thread::spawn(move || receiver.dispatch(messages));
        Ok(Self {
            channel,
            env: Vec::new(),
            deadline,
            child: None,
        })
    }

    pub fn disconnect(&self) {
        let _ = self.channel.socket.lock().unwrap().shutdown(Shutdown::Both);
    }

    /// Carries on over the connection of `other`, with the same environment.
    pub fn replace_connection(&mut self, mut other: Self) {
        std::mem::swap(&mut self.channel, &mut other.channel);
    }

    pub fn is_ready(&self) -> bool {
        self.channel.ready.load(Ordering::Relaxed)
    }

    /// Sets a variable for all later commands.
    pub fn set_env(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.env.extend(Job::default().env(name, value).env);
    }

    /// Starts a command, in a process group of its own.
    pub fn spawn(&self, job: Job) -> Result<Process> {
        let line = || job.argv.join(OsStr::new(" ")).display().to_string();
        let name = job.name.clone().unwrap_or_else(line);
        let progress = Arc::new(Progress::default());
        let id = self.channel.register(Destination {
            progress: progress.clone(),
            stdout: OpenSink::open(&job.stdout)?,
            stderr: OpenSink::open(&job.stderr)?,
        })?;
        let mut request = Vec::new();
        for word in [&self.env[..], &job.env, &[OsString::new()], &job.argv].concat() {
            request.extend(word.as_bytes());
            request.push(0);
        }
        ensure!(
            request.len() <= wire::MAX_PAYLOAD,
            "the command line is too long"
        );
        self.channel.send(Kind::Spawn, id, &request)?;
        let process = Process::new(
            id,
            &name,
            self.channel.clone(),
            progress,
            self.deadline.clone(),
        );
        if !job.keep_stdin {
            process.close_stdin();
        }
        Ok(process)
    }

    /// Runs a command to its end, whatever its status.
    pub fn run(&self, job: Job) -> Result<Output> {
        self.spawn(job)?.wait()
    }

    /// Runs a script in which every command must succeed, and returns its output less the last newline.
    pub fn sh(&self, script: &str) -> Result<String> {
        let stdout = self.run(Job::shell(script))?.success()?;
        Ok(String::from_utf8_lossy(stdout.strip_suffix(b"\n").unwrap_or(&stdout)).into_owned())
    }

    /// Starts a script in the background, with its standard input left open.
    pub fn start(&self, script: &str) -> Result<Process> {
        self.spawn(Job::shell(script).keep_stdin())
    }

    /// Runs a script, which must succeed and print `expected`.
    pub fn expect(&self, script: &str, expected: &str) -> Result<()> {
        let seen = self.sh(script)?;
        ensure!(
            seen == expected,
            "`{script}` gives {seen:?}, not {expected:?}"
        );
        Ok(())
    }

    /// Runs a script again and again, until it prints `expected`.
    pub fn await_output(&self, script: &str, expected: &str) -> Result<()> {
        let mut last = String::new();
        let what = format!("{expected:?} from: {script}");
        let outcome = self.deadline.until(&what, OUTPUT_TIMEOUT, || {
            last = self.sh(script)?;
            Ok(last == expected)
        });
        outcome.with_context(|| format!("got {last:?}"))
    }

    /// Runs the shell command `condition` again and again, until it exits with 0.
    pub fn await_true(&self, condition: &str, timeout: Duration) -> Result<()> {
        let script = format!("if ({condition}) >/dev/null 2>&1; then echo yes; fi");
        let holds = || Ok(self.sh(&script)? == "yes");
        self.deadline.until(condition, timeout, holds)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.disconnect();
        if let Some(child) = &mut self.child {
            let _ = child.wait();
        }
    }
}

impl Channel {
    pub fn send(&self, kind: Kind, id: u32, payload: &[u8]) -> Result<()> {
        wire::send(&*self.socket.lock().unwrap(), kind, id, payload).with_context(|| self.lost())
    }

    fn lost(&self) -> String {
        format!("lost contact with {}", self.machine)
    }

    fn register(&self, destination: Destination) -> Result<u32> {
        let mut processes = self.processes.lock().unwrap();
        let processes = processes.as_mut().with_context(|| self.lost())?;
        processes.push(Arc::new(destination));
        Ok(u32::try_from(processes.len() - 1)?)
    }

    fn find(&self, id: u32) -> Option<Arc<Destination>> {
        self.processes
            .lock()
            .unwrap()
            .as_ref()?
            .get(id as usize)
            .cloned()
    }

    fn dispatch(&self, mut messages: BufReader<UnixStream>) {
        while let Ok(message) = wire::receive(&mut messages) {
            self.ready.store(true, Ordering::Relaxed);
            let Some(to) = self.find(message.process) else {
                continue;
            };
            let sink = match message.kind {
                Kind::Stdout => Some(&to.stdout),
                Kind::Stderr => Some(&to.stderr),
                _ => None,
            };
            if sink.is_some_and(|sink| sink.copy(&message.payload).is_err()) {
                // Our own output has been closed. Give the process the signal that it would get if
                // it wrote there itself.
                let _ = self.send(Kind::Signal, message.process, &[Signal::SIGPIPE as u8]);
            }
            if sink.is_none_or(|sink| sink.keep) {
                to.progress.record(message);
            }
        }
        for process in self.processes.lock().unwrap().take().unwrap_or_default() {
            process.progress.lose();
        }
    }
}

impl OpenSink {
    fn open(sink: &Sink) -> Result<Self> {
        let copy: Option<Box<dyn Write + Send>> = match sink {
            Sink::Memory => None,
            Sink::File(path) => Some(Box::new(
                File::options().create(true).append(true).open(path)?,
            )),
            Sink::Stdout => Some(Box::new(io::stdout())),
            Sink::Stderr => Some(Box::new(io::stderr())),
        };
        Ok(Self {
            keep: matches!(sink, Sink::Memory | Sink::File(_)),
            copy: copy.map(Mutex::new),
        })
    }

    fn copy(&self, bytes: &[u8]) -> io::Result<()> {
        let Some(copy) = &self.copy else {
            return Ok(());
        };
        let mut copy = copy.lock().unwrap();
        copy.write_all(bytes).and_then(|()| copy.flush())
    }
}
