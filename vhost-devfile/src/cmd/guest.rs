// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vhost-devfile guest`: changes the guests of a running daemon.

use std::path::{PathBuf, absolute};

use anyhow::{Result, anyhow};

use super::status;
use crate::supervisor::guest_command::GuestCommand;
use crate::supervisor::status::socket_named;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: GuestCommand,

    /// The daemon's --status-socket, if it was given one
    #[arg(long, value_name = "PATH", global = true)]
    status_socket: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let mut command = args.command;
    let (known, new) = match &mut command {
        GuestCommand::Add {
            beside,
            socket_path,
            link_socket,
            ..
        } => (beside, vec![Some(socket_path), link_socket.as_mut()]),
        GuestCommand::Remove { socket }
        | GuestCommand::Foreground { socket }
        | GuestCommand::Background { socket }
        | GuestCommand::Weight { socket, .. } => (socket, Vec::new()),
    };
    let daemon = socket_named(args.status_socket.as_ref().unwrap_or(known));
    // Send absolute paths, since the daemon has another working directory.
    for path in new.into_iter().flatten().chain([known]) {
        *path = absolute(&path).map_err(|error| anyhow!("{path:?}: {error}"))?;
    }
    status::send_command(&daemon, &command)
}
