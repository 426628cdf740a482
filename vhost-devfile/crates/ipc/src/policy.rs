// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! How an engine is to share one node. The host decides this, also for a driver VM's nodes.

use std::time::Duration;

use devfile_table::model::{Model, Sharing};
use serde::{Deserialize, Serialize};

/// A relay sends this to its engine as JSON, so the fields' names are part of the link's protocol.
#[derive(Clone, Serialize, Deserialize)]
pub struct SharePolicy {
    pub sharing: Sharing,
    pub model: Model,
    pub chord: Vec<u16>,
    pub handoff_timeout: Duration,
    /// How long the device may be away. Set only if the state model can restore an open file.
    pub reattach: Option<Duration>,
}

/// The policy for a node whose relay has sent none.
impl Default for SharePolicy {
    fn default() -> Self {
        Self {
            sharing: Sharing::Exclusive,
            model: Model::default(),
            chord: Vec::new(),
            handoff_timeout: Duration::ZERO,
            reattach: None,
        }
    }
}
