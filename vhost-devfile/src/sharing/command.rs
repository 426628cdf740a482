// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vhost-devfile guest`: changes the guests of a running daemon.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Result, anyhow};
use clap::{Subcommand, value_parser};
use serde::{Deserialize, Serialize};

use super::MAX_WEIGHT;
use crate::status;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    order: Order,

    /// The daemon's --status-socket, if it was given one
    #[arg(long, value_name = "PATH", global = true)]
    status_socket: Option<PathBuf>,
}

#[derive(Subcommand, Serialize, Deserialize)]
pub enum Order {
    /// Serve another guest
    Add {
        /// The socket of a guest that the daemon has
        #[arg(value_name = "SOCKET")]
        beside: PathBuf,

        /// Create this vhost-user socket for the new guest's QEMU
        #[arg(long, value_name = "PATH")]
        socket_path: PathBuf,

        /// For a relay: create this socket for the new guest's link device in the driver VM
        #[arg(long, value_name = "PATH")]
        link_socket: Option<PathBuf>,

        /// Its share of a concurrent node
        #[arg(long, value_name = "N", default_value = "1", value_parser = weight())]
        weight: u32,
    },
    /// Unplug a guest's nodes, and remove its sockets
    Remove {
        /// The guest's --socket-path
        socket: PathBuf,
    },
    /// Give a guest the input of the foreground nodes
    Foreground {
        /// The guest's --socket-path
        socket: PathBuf,
    },
    /// Take the input of the foreground nodes from all guests, so that the host gets it
    Background {
        /// The socket of a guest that the daemon has
        socket: PathBuf,
    },
    /// Set a guest's share of a concurrent node
    Weight {
        /// The guest's --socket-path
        socket: PathBuf,
        #[arg(value_name = "N", value_parser = weight())]
        weight: u32,
    },
}

fn weight() -> impl clap::builder::TypedValueParser<Value = u32> {
    value_parser!(u32).range(1..=i64::from(MAX_WEIGHT))
}

/// Whether both lead to one file, however they are spelt.
pub fn is_same_socket(one: &Path, other: &Path) -> bool {
    let place = |path| fs::metadata(path).map(|it| (it.dev(), it.ino())).ok();
    one == other || place(one).is_some_and(|found| Some(found) == place(other))
}

pub fn run(args: Args) -> Result<()> {
    let mut order = args.order;
    let (known, new) = match &mut order {
        Order::Add {
            beside,
            socket_path,
            link_socket,
            ..
        } => (beside, vec![Some(socket_path), link_socket.as_mut()]),
        Order::Remove { socket }
        | Order::Foreground { socket }
        | Order::Background { socket }
        | Order::Weight { socket, .. } => (socket, Vec::new()),
    };
    let daemon = status::socket_named(args.status_socket.as_ref().unwrap_or(known));
    // The daemon has another working directory.
    for path in new.into_iter().flatten().chain([known]) {
        *path = absolute(&path).map_err(|error| anyhow!("{path:?}: {error}"))?;
    }
    status::give_order(&daemon, &order)
}
