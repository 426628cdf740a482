// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Why a node cannot be offered to a guest.

use std::io;
use std::path::PathBuf;

use devfile_protocol::MAX_NODES;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: no such device node: check the path, or add --hotplug to wait for the device")]
    Missing(PathBuf),
    #[error("{0}: not a device node: name one, such as /dev/ttyUSB0")]
    NotADevice(PathBuf),
    /// The node's class cannot use this node, for the reason given.
    #[error("{0}: {1}")]
    Unsuitable(PathBuf, &'static str),
    #[error("{0}: permission denied: add this user to the group \"{1}\"")]
    NotInGroup(PathBuf, String),
    #[error("{0}: permission denied: give this user access, for instance with a udev rule")]
    Denied(PathBuf),
    /// The node's class needs access to a second node, as the text says.
    #[error("{0}: not offered: {1}")]
    NeedsOtherNode(PathBuf, String),
    #[error("{0}: not offered: {1}: restart the daemon if this is the one to forward")]
    OtherDevice(PathBuf, String),
    #[error(
        "{0}: not offered: it is not the device on record, `{1}`: if this is the one to forward, \
         attach it again, or remove its line from the record file"
    )]
    NotAsRecorded(PathBuf, String),
    #[error("{0}: not offered: one daemon serves at most {MAX_NODES} nodes")]
    TooMany(PathBuf),
    #[error("{0}: {1}")]
    Other(PathBuf, io::Error),
}

pub fn is_missing<T>(found: &Result<T, Error>) -> bool {
    matches!(found, Err(Error::Missing(_)))
}
