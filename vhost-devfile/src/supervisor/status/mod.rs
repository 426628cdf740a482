// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The status socket, through which `vhost-devfile status` and `guest` reach a running supervisor.

mod server;
pub mod snapshot;

use std::path::{Path, PathBuf};

pub use self::server::Server;
pub use self::snapshot::Role;

const EXTENSION: &str = "status";

/// The status socket that goes with a vhost-user socket.
pub fn socket_beside(vhost_user: &Path) -> PathBuf {
    let mut path = vhost_user.as_os_str().to_owned();
    path.extend([".", EXTENSION].map(std::ffi::OsStr::new));
    path.into()
}

/// Adds the extension, unless the path has it.
pub fn socket_named(path: &Path) -> PathBuf {
    match is_status_socket(path) {
        true => path.into(),
        false => socket_beside(path),
    }
}

pub fn is_status_socket(path: &Path) -> bool {
    path.extension().is_some_and(|found| found == EXTENSION) && !socket_beside(path).exists()
}
