// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The agent: starts processes and carries their input, output and status.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, PipeReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use anyhow::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::{Pid, getpid};

use super::wire::{self, Kind, MAX_PAYLOAD};
use crate::cmd::Run;

#[derive(clap::Args)]
pub struct Args {
    /// The virtio port to serve, in place of the socket on standard input
    #[arg(long)]
    port: Option<PathBuf>,
    /// A directory to remove at the end
    #[arg(long)]
    scratch: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(port) = args.port {
        return Ok(serve(File::options().read(true).write(true).open(port)?)?);
    }
    // Orphans become our children, so not even one that has called setsid is left behind.
    prctl::set_child_subreaper(true)?;
    let result = serve(io::stdin().as_fd().try_clone_to_owned()?.into());
    end_descendants();
    if let Some(scratch) = args.scratch {
        fs::remove_dir_all(scratch)?;
    }
    Ok(result?)
}

struct Server {
    channel: Mutex<File>,
    /// A process is reaped only under this lock, so a pid in this map cannot have been reused.
    running: Mutex<HashMap<u32, Running>>,
}

struct Running {
    pid: Pid,
    input: mpsc::Sender<Vec<u8>>,
}

fn serve(channel: File) -> io::Result<()> {
    let mut requests = BufReader::new(channel.try_clone()?);
    let server = Arc::new(Server {
        channel: Mutex::new(channel),
        running: Mutex::default(),
    });
    server.send(Kind::Ready, 0, &[]);
    while let Ok(message) = wire::receive(&mut requests) {
        if message.kind == Kind::Spawn {
            server.spawn(message.process, &message.payload)?;
        } else if let Some(process) = server.running.lock().unwrap().get(&message.process) {
            // The signal or the input can fail only if the process has just ended.
            if let (Kind::Signal, &[number]) = (message.kind, &message.payload[..]) {
                let _ = killpg(process.pid, Signal::try_from(i32::from(number))?);
            } else {
                let _ = process.input.send(message.payload);
            }
        }
    }
    Ok(())
}

impl Server {
    fn send(&self, kind: Kind, id: u32, payload: &[u8]) {
        // A failure means that the client has gone, which the main thread's next read will notice.
        let _ = wire::send(&*self.channel.lock().unwrap(), kind, id, payload);
    }

    fn spawn(self: &Arc<Self>, id: u32, request: &[u8]) -> io::Result<()> {
        let mut command = parse_command(request).ok_or(ErrorKind::InvalidData)?;
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = match command.process_group(0).die_with_parent().spawn() {
            Ok(child) => child,
            Err(error) => {
                let line = format!("{}: {error}\n", command.get_program().display());
                let status = if error.kind() == ErrorKind::NotFound {
                    127
                } else {
                    126
                };
                self.send(Kind::Stderr, id, line.as_bytes());
                self.send(Kind::Exit, id, &[status]);
                return Ok(());
            }
        };
        let pid = Pid::from_raw(child.id().cast_signed());
        self.send(Kind::Started, id, &child.id().to_le_bytes());
        let (input, chunks) = mpsc::channel();
        self.running
            .lock()
            .unwrap()
            .insert(id, Running { pid, input });

        let (server, mut stdin) = (self.clone(), child.stdin.take().expect("it is piped"));
        thread::spawn(move || {
            for chunk in chunks.iter().take_while(|chunk| !chunk.is_empty()) {
                // A process need not read its input.
                let _ = stdin.write_all(&chunk);
                server.send(Kind::Taken, id, &[]);
            }
        });
        let (ended, hang_up) = io::pipe()?;
        thread::spawn(move || {
            let _ = waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
            drop(hang_up);
        });
        let server = self.clone();
        thread::spawn(move || server.pump(id, child, ended));
        Ok(())
    }

    /// Sends a process's output and exit status. Then goes on sending the output of any children
    /// that still hold its pipes.
    fn pump(&self, id: u32, mut child: Child, ended: PipeReader) -> io::Result<()> {
        // poll() checks the descriptors in this order, so a call that sees the exit also sees all
        // output that was written before the exit.
        let sources: [(Kind, Option<OwnedFd>); 3] = [
            (Kind::Exit, Some(ended.into())),
            (Kind::Stdout, child.stdout.take().map(Into::into)),
            (Kind::Stderr, child.stderr.take().map(Into::into)),
        ];
        let sources = sources
            .into_iter()
            .filter_map(|(kind, fd)| Some((kind, File::from(fd?))));
        let mut sources: Vec<_> = sources.collect();
        let mut buffer = vec![0; MAX_PAYLOAD];
        while !sources.is_empty() {
            for index in readable(&sources)?.into_iter().rev() {
                let (kind, pipe) = &mut sources[index];
                let length = pipe.read(&mut buffer)?;
                if length > 0 {
                    self.send(*kind, id, &buffer[..length]);
                } else if sources.remove(index).0 == Kind::Exit {
                    let status = self.reap(id, &mut child)?;
                    self.send(Kind::Exit, id, &[status]);
                }
            }
        }
        Ok(())
    }

    fn reap(&self, id: u32, child: &mut Child) -> io::Result<u8> {
        let mut running = self.running.lock().unwrap();
        running.remove(&id);
        let status = child.wait()?;
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        Ok(code
            .and_then(|code| code.try_into().ok())
            .unwrap_or(u8::MAX))
    }
}

fn readable(sources: &[(Kind, File)]) -> io::Result<Vec<usize>> {
    let fds = sources
        .iter()
        .map(|(_, pipe)| PollFd::new(pipe.as_fd(), PollFlags::POLLIN));
    let mut fds: Vec<_> = fds.collect();
    match poll(&mut fds, PollTimeout::NONE) {
        Err(Errno::EINTR) => return Ok(Vec::new()),
        other => other?,
    };
    Ok((0..fds.len())
        .filter(|&index| fds[index].any() == Some(true))
        .collect())
}

fn parse_command(request: &[u8]) -> Option<Command> {
    let mut words = request.strip_suffix(&[0])?.split(|&byte| byte == 0);
    let variables: Vec<_> = words.by_ref().take_while(|word| !word.is_empty()).collect();
    let mut command = Command::new(OsStr::from_bytes(words.next()?));
    command.args(words.map(OsStr::from_bytes));
    for variable in variables {
        let mut parts = variable
            .splitn(2, |&byte| byte == b'=')
            .map(OsStr::from_bytes);
        command.env(parts.next()?, parts.next()?);
    }
    Some(command)
}

/// Kills our children, whose own children then become ours, until there are none.
fn end_descendants() {
    loop {
        // A child that has changed its user, through sudo for example, cannot be killed.
        let killed = children().filter(|&pid| kill(pid, Signal::SIGKILL).is_ok());
        if killed.count() == 0 {
            return;
        }
        // Wait for any child, not a given one: process 1 of a PID namespace ends only after the
        // namespace's other processes have been reaped.
        let _ = waitpid(None, None);
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let parent = format!("PPid:\t{}", getpid());
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.filter_map(move |entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let status = fs::read(entry.path().join("status")).ok()?;
        let mut lines = status.split(|&byte| byte == b'\n');
        lines
            .any(|line| line == parent.as_bytes())
            .then(|| Pid::from_raw(pid))
    })
}
