// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vhost-devfile status`: fetches snapshots from running daemons, and prints them.

mod report;

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use devfile_base::logging;
use devfile_ipc::channel;

use super::output;
use crate::supervisor::guest_command::GuestCommand;
use crate::supervisor::status::snapshot::{Guest, Snapshot};
use crate::supervisor::status::{is_status_socket, socket_named};

const TIMEOUT: Duration = Duration::from_secs(5);

/// Far above the size of any snapshot.
const MAX_ANSWER: u64 = 16 << 20;

const DENIED: &str = "permission denied: run this as the daemon's user, or as root";

#[derive(clap::Args)]
pub struct Args {
    /// A daemon's --socket-path or --status-socket, or a directory that holds such sockets
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,

    /// Count the operations a second over this long
    #[arg(long, value_name = "SECONDS", default_value = "1")]
    #[arg(value_parser = crate::cmd::args::seconds)]
    interval: Duration,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The status sockets that `path` stands for. This never returns a vhost-user socket, whose daemon
/// would mistake us for a guest.
fn status_sockets(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![socket_named(path)]);
    }
    let entries = fs::read_dir(path).with_context(|| path.display().to_string())?;
    let mut sockets: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    sockets.retain(|socket| is_status_socket(socket));
    sockets.sort();
    ensure!(
        !sockets.is_empty(),
        "{}: holds no status socket: start a daemon, or name its --socket-path",
        path.display()
    );
    Ok(sockets)
}

fn receive(socket: &Path) -> io::Result<(Vec<u8>, UnixStream)> {
    let stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut answer = Vec::new();
    (&stream).take(MAX_ANSWER).read_to_end(&mut answer)?;
    Ok((answer, stream))
}

fn ask(socket: &Path) -> anyhow::Result<(Snapshot, UnixStream)> {
    let error_with = |why: &str| anyhow!("{}: {why}", socket.display());
    let (answer, stream) = receive(socket).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            error_with("no such socket: start the daemon, or check its --socket-path")
        }
        ErrorKind::ConnectionRefused => error_with("its daemon has ended: start it again"),
        ErrorKind::PermissionDenied => error_with(DENIED),
        ErrorKind::WouldBlock => error_with("no answer: see whether the daemon has been stopped"),
        _ => error_with(&error.to_string()),
    })?;
    ensure!(!answer.is_empty(), error_with(DENIED));
    let snapshot = serde_json::from_slice(&answer)
        .map_err(|_| error_with("cannot read the answer: use the same version as the daemon"))?;
    let socket = socket.into();
    Ok((Snapshot { socket, ..snapshot }, stream))
}

/// The connected guests of the daemon at this status socket, or none if there is no daemon.
pub fn guests(socket: &Path) -> anyhow::Result<Vec<Guest>> {
    match UnixStream::connect(socket).map_err(|error| error.kind()) {
        Err(ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(Vec::new()),
        _ => Ok(ask(socket)?.0.guests),
    }
}

/// Sends `command` to the daemon, and returns once the daemon has carried it out.
pub fn send_command(socket: &Path, command: &GuestCommand) -> anyhow::Result<()> {
    let (_, stream) = ask(socket)?;
    let (reply, theirs) = UnixStream::pair()?;
    reply.set_read_timeout(Some(4 * TIMEOUT))?;
    let sent = channel::send(&stream, command, Some(theirs.as_fd()));
    drop(theirs);
    match sent.and_then(|()| channel::receive::<Result<(), String>>(&reply)) {
        Ok((outcome, _)) => outcome.map_err(anyhow::Error::msg),
        Err(error) => Err(anyhow!(
            "{}: no answer ({error}): see whether the daemon is stopped, or older than this",
            socket.display()
        )),
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut code = ExitCode::SUCCESS;
    // Report an error and go on, so that one dead daemon does not hide the others.
    let mut report_error = |error: anyhow::Error| {
        logging::line(format_args!("{error:#}"));
        code = ExitCode::FAILURE;
    };
    let mut sockets = Vec::new();
    for path in &args.paths {
        let found = status_sockets(path).map_err(&mut report_error);
        sockets.extend(found.unwrap_or_default());
    }
    // A shell's pattern matches both a vhost-user socket and its status socket, which gives
    // duplicates.
    sockets.sort();
    sockets.dedup();

    let mut ask = |socket: &Path| Some(ask(socket).map_err(&mut report_error).ok()?.0);
    let mut earlier: Vec<Snapshot> = Vec::new();
    for snapshot in sockets.iter().filter_map(|socket| ask(socket)) {
        // A daemon has a status socket for each of its guests, but is shown only once.
        if !earlier.iter().any(|it| it.is_of_same_daemon(&snapshot)) {
            earlier.push(snapshot);
        }
    }
    if !earlier.is_empty() {
        std::thread::sleep(args.interval);
    }
    let snapshots = Vec::from_iter(earlier.iter().filter_map(|earlier| {
        let mut snapshot = ask(&earlier.socket)?;
        snapshot.add_rates_since(earlier);
        Some(snapshot)
    }));

    output::print(|out| {
        if args.json {
            return output::write_json(out, &snapshots);
        }
        for (index, snapshot) in snapshots.iter().enumerate() {
            if index > 0 {
                writeln!(out)?;
            }
            report::write(out, snapshot)?;
        }
        Ok(())
    })?;
    Ok(code)
}
