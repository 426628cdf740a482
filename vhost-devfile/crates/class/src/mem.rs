// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `/dev/zero` and its neighbours, which have no state.

use devfile_node::Node;

use crate::{Class, Properties};

pub struct Mem;

impl Class for Mem {
    fn properties(&self) -> Properties {
        Properties {
            subsystems: &["mem"],
            has_fixed_paths: true,
            ..Properties::default()
        }
    }

    /// Two daemons' guests cannot disturb each other on such a node.
    fn lock_name(&self, _node: &Node) -> Option<String> {
        None
    }
}
