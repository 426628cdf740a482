// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vhost-devfile status`: asks running daemons how they are.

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
use crate::supervisor::status::snapshot::Snapshot;
use crate::supervisor::status::{is_status_socket, socket_named};

const PATIENCE: Duration = Duration::from_secs(5);

/// Far above any snapshot.
const MAX_ANSWER: u64 = 16 << 20;

const NOT_OURS: &str = "permission denied: run this as the daemon's user, or as root";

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

/// Never a vhost-user socket: its daemon would take us for a guest.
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
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut answer = Vec::new();
    (&stream).take(MAX_ANSWER).read_to_end(&mut answer)?;
    Ok((answer, stream))
}

fn ask(socket: &Path) -> anyhow::Result<(Snapshot, UnixStream)> {
    let fault = |why: &str| anyhow!("{}: {why}", socket.display());
    let (answer, stream) = receive(socket).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            fault("no such socket: start the daemon, or check its --socket-path")
        }
        ErrorKind::ConnectionRefused => fault("its daemon has ended: start it again"),
        ErrorKind::PermissionDenied => fault(NOT_OURS),
        ErrorKind::WouldBlock => fault("no answer: see whether the daemon has been stopped"),
        _ => fault(&error.to_string()),
    })?;
    ensure!(!answer.is_empty(), fault(NOT_OURS));
    let snapshot = serde_json::from_slice(&answer)
        .map_err(|_| fault("cannot read the answer: use the same version as the daemon"))?;
    let socket = socket.into();
    Ok((Snapshot { socket, ..snapshot }, stream))
}

/// Returns once the daemon has carried it out.
pub fn give_order(socket: &Path, order: &GuestCommand) -> anyhow::Result<()> {
    let (_, stream) = ask(socket)?;
    let (reply, theirs) = UnixStream::pair()?;
    reply.set_read_timeout(Some(4 * PATIENCE))?;
    let sent = channel::send(&stream, order, Some(theirs.as_fd()));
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
    // One daemon that is gone does not hide the others.
    let mut complain = |error: anyhow::Error| {
        logging::line(format_args!("{error:#}"));
        code = ExitCode::FAILURE;
    };
    let mut sockets = Vec::new();
    for path in &args.paths {
        sockets.extend(
            status_sockets(path)
                .map_err(&mut complain)
                .unwrap_or_default(),
        );
    }
    // A shell's pattern matches both of a daemon's sockets.
    sockets.sort();
    sockets.dedup();

    let mut ask = |socket: &Path| Some(ask(socket).map_err(&mut complain).ok()?.0);
    let mut earlier: Vec<Snapshot> = Vec::new();
    for snapshot in sockets.iter().filter_map(|socket| ask(socket)) {
        // A daemon answers beside each of its guests' sockets.
        if !earlier
            .iter()
            .any(|other| other.is_of_same_daemon(&snapshot))
        {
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
