// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a worker and its supervisor say about nodes.

use devfile_node::{Description, NodeKey, NodeParts};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Gets a [`Listing`].
    List,
    /// Gets an `Option<TakenNode>`.
    Take { key: NodeKey, query: SysfsQuery },
    /// For a node that has a backing node. Gets that node's `Option<NodeParts>`, and its `O_PATH`
    /// descriptor.
    TakeBacking(NodeKey),
    /// For a node that only the supervisor may open, with the flags for `open`. Gets a
    /// `Result<(), i32>`, and an open file.
    Open(NodeKey, i32),
}

/// What a node's spec asks of sysfs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SysfsQuery {
    pub attributes: Vec<String>,
    pub related: Vec<String>,
}

/// The inventory's generation, and its nodes.
pub type Listing = (u64, Vec<(NodeKey, Description)>);

/// Comes with an `O_PATH` descriptor of the node.
#[derive(Serialize, Deserialize)]
pub struct TakenNode {
    pub node: NodeParts,
    pub has_backing: bool,
    pub identity: Vec<u8>,
}
