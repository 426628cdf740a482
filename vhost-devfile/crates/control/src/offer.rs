// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The list of nodes that a guest is offered, which the guest can wait on for changes.

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex};

use devfile_base::sys::Locked;
use devfile_protocol as wire;
use devfile_table::model::Sharing;
use devfile_virtio::message::Message;
use nix::Result;
use nix::errno::Errno;

use crate::monitor::Monitor;
use crate::spec_registry::SpecRegistry;

#[derive(Clone, PartialEq)]
pub(crate) struct OfferedNode {
    pub entry: wire::Node,
    pub identity: Arc<[u8]>,
    pub sharing: Sharing,
}

#[derive(Default)]
struct Offered {
    generation: u32,
    nodes: Vec<OfferedNode>,
    /// The ids of the specs that descriptors returned by the nodes' ioctls may have.
    kinds: BTreeSet<usize>,
    withdrawn: bool,
}

/// The nodes that a guest is offered.
pub struct Offer {
    state: Mutex<Offered>,
    changed: Condvar,
    /// The monitor of the guest's calls on these nodes.
    pub monitor: Arc<Monitor>,
}

impl Offer {
    pub fn new(spec_registry: Arc<SpecRegistry>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            monitor: Monitor::new(spec_registry),
        })
    }

    pub(crate) fn publish(&self, nodes: Vec<OfferedNode>, kinds: BTreeSet<usize>) {
        let entries = nodes.iter().map(|node| (node.entry, node.sharing));
        self.monitor.set_nodes(entries);
        let mut state = self.state.locked();
        state.kinds = kinds;
        if !state.withdrawn && state.nodes != nodes {
            state.nodes = nodes;
            state.generation = state.generation.wrapping_add(1);
            self.changed.notify_all();
        }
    }

    /// Removes all nodes, and fails the guest's `WATCH`, which makes the guest reset the device.
    pub fn withdraw(&self) {
        self.monitor.close();
        let mut state = self.state.locked();
        state.nodes.clear();
        state.withdrawn = true;
        self.changed.notify_all();
    }

    pub(crate) fn list(&self, message: &mut Message) -> Result<i64> {
        let (generation, nodes) = {
            let state = self.state.locked();
            let nodes: Vec<_> = state.nodes.iter().map(|node| node.entry).collect();
            (state.generation, nodes)
        };
        let count = nodes.len().try_into().map_err(|_| Errno::EOVERFLOW)?;
        message.put(&wire::NodesReply { generation, count })?;
        message.put(&nodes[..]).map(|()| 0)
    }

    pub(crate) fn identity(&self, id: u32) -> Option<Arc<[u8]>> {
        let state = self.state.locked();
        let node = state.nodes.iter().find(|node| node.entry.id == id)?;
        Some(node.identity.clone())
    }

    /// Whether a descriptor that the guest can get may have this spec.
    pub(crate) fn has_kind(&self, spec: usize) -> bool {
        self.state.locked().kinds.contains(&spec)
    }

    pub(crate) fn watch(&self, known: u32) -> Result<i64> {
        let state = self.state.locked_when(&self.changed, |state| {
            state.withdrawn || state.generation != known
        });
        if state.withdrawn {
            Err(Errno::ECONNRESET)
        } else {
            Ok(0)
        }
    }
}
