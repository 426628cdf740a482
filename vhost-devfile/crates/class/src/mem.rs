// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `/dev/zero` and the other memory devices, which have no state.

use devfile_node::Node;

use crate::{Class, Properties};

pub(crate) struct Mem;

impl Class for Mem {
    fn properties(&self) -> Properties {
        Properties {
            subsystems: &["mem"],
            has_fixed_paths: true,
            ..Properties::default()
        }
    }

    /// No lock is needed, because the guests of two daemons cannot disturb each other on such a
    /// node.
    fn lock_name(&self, _node: &Node) -> Option<String> {
        None
    }
}
