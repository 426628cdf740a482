// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a worker and its supervisor say about nodes.

use serde::{Deserialize, Serialize};

use crate::node::{Description, Facts};
use crate::roster::Key;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Gets a [`Listing`].
    List,
    /// Gets an `Option<Grant>`.
    Take { key: Key, wishes: Wishes },
    /// For a node that has a disk behind it. Gets that disk's `Option<Facts>`, and its `O_PATH`
    /// descriptor.
    TakeDisk(Key),
    /// With the flags for `open`. Gets a `Result<(), i32>`, and an open file.
    OpenTap(Key, i32),
}

/// What a node's spec asks of sysfs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Wishes {
    pub attributes: Vec<String>,
    pub related: Vec<String>,
}

/// The inventory's generation, and its nodes.
pub type Listing = (u64, Vec<(Key, Description)>);

/// Comes with an `O_PATH` descriptor of the node.
#[derive(Serialize, Deserialize)]
pub struct Grant {
    pub node: Facts,
    pub has_disk: bool,
    pub identity: Vec<u8>,
}
