// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What `vhost-devfile guest` asks of a running supervisor, through the status socket.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clap::{Subcommand, value_parser};
use devfile_ipc::arbiter::MAX_WEIGHT;
use serde::{Deserialize, Serialize};

#[derive(Subcommand, Serialize, Deserialize)]
pub enum GuestCommand {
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

/// Whether two paths lead to the same file, however they are spelt.
pub fn is_same_socket(one: &Path, other: &Path) -> bool {
    let place = |path| fs::metadata(path).map(|it| (it.dev(), it.ino())).ok();
    one == other || place(one).is_some_and(|found| Some(found) == place(other))
}
