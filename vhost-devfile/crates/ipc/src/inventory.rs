// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The messages with which a worker gets nodes from its supervisor's inventory.

use devfile_node::{Description, NodeKey, NodeParts};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with a [`Listing`].
    List,
    /// Answered with an `Option<TakenNode>`.
    Take { key: NodeKey, query: SysfsQuery },
    /// Asks for a node's backing node. Answered with an `Option<NodeParts>` and an `O_PATH`
    /// descriptor.
    TakeBacking(NodeKey),
    /// Has the supervisor open a node that a worker may not, with these flags. Answered with a
    /// `Result<(), i32>` and the open file.
    Open(NodeKey, i32),
    /// Likewise, for the file of one of a node's settings.
    OpenSetting(NodeKey, String, i32),
}

/// The `attribute`, `setting` and `related` lines of a node's spec, which the supervisor looks up in
/// sysfs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SysfsQuery {
    pub attributes: Vec<String>,
    pub settings: Vec<String>,
    pub related: Vec<String>,
}

/// The inventory's generation, and its nodes.
pub type Listing = (u64, Vec<(NodeKey, Description)>);

/// A node for a worker to serve. An `O_PATH` descriptor of the node is sent with it.
#[derive(Serialize, Deserialize)]
pub struct TakenNode {
    pub node: NodeParts,
    pub has_backing: bool,
    pub identity: Vec<u8>,
}
