// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The acceptor is the process that owns a domain's socket. For each connection from that
//! domain's QEMU, it starts a daemon or connects to a group's. It refuses all other connections.
//! The hidden subcommand `libvirt gate` runs it.
//!
//! It checks the peer's process id, because libvirt runs every QEMU as the same user, so the
//! socket's mode cannot tell them apart.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt};

use crate::supervisor::socket_proxy;

fn daemon(program: &Path, connection: UnixStream, args: &[String]) -> Command {
    let mut command = Command::new(program);
    command.arg("--fd=0").args(args);
    command.stdin(OwnedFd::from(connection));
    command
}

/// Checks a daemon's arguments, by running one on a connection that has already been closed.
pub fn check_daemon_args(args: &[String]) -> Result<()> {
    let (connection, _) = UnixStream::pair()?;
    let output = daemon(&env::current_exe()?, connection, args).output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "the daemon would not start: {}",
        stderr.trim().trim_start_matches("vhost-devfile: ")
    );
    Ok(())
}

fn check_peer(connection: &UnixStream, pid_file: &Path) -> Result<()> {
    let peer = getsockopt(connection, sockopt::PeerCredentials)?.pid();
    let qemu = fs::read_to_string(pid_file).with_context(|| pid_file.display().to_string())?;
    ensure!(
        qemu.trim().parse() == Ok(peer),
        "process {peer} is not the domain's QEMU"
    );
    Ok(())
}

fn pass_on(connection: UnixStream, socket: &Path) -> Result<()> {
    let daemon = UnixStream::connect(socket)?;
    // The directory may be the user's who runs a driver VM. A link in it must not lead us to a
    // socket that only root may use.
    let owner = socket.parent().unwrap_or(socket).symlink_metadata()?.uid();
    let user = getsockopt(&daemon, sockopt::PeerCredentials)?.uid();
    ensure!(user == owner, "a process of user {user} listens there");
    socket_proxy::join(connection, daemon)?;
    Ok(())
}

/// Serves the listening socket on standard input, until a signal ends the process group.
pub fn run(pid_file: &Path, group_socket: Option<&Path>, args: &[String]) -> Result<()> {
    // Look the path up now, before an upgrade can replace the file.
    let program = env::current_exe()?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut last: Option<Child> = None;
    loop {
        let (connection, _) = listener.accept().context("cannot accept a connection")?;
        if let Err(error) = check_peer(&connection, pid_file) {
            log::warn!("refusing a connection: {error:#}");
            continue;
        }
        if let Some(socket) = group_socket {
            if let Err(error) = pass_on(connection, socket) {
                log::warn!(
                    "{}: cannot reach the group's daemon: {error:#}",
                    socket.display()
                );
            }
            continue;
        }
        // QEMU reconnects only after it has lost its connection, and the previous daemon exits at
        // that. So this wait is short.
        if let Some(mut last) = last.take() {
            log::warn!("the daemon has ended ({}): starting another", last.wait()?);
        }
        last = daemon(&program, connection, args)
            .spawn()
            .inspect_err(|error| log::warn!("cannot run {}: {error}", program.display()))
            .ok();
    }
}
