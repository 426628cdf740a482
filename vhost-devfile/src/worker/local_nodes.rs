// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps an engine's nodes in step with this machine's, on the host and in a driver VM alike.
//!
//! A node that may be reattached stays listed for a while after it has gone. Its successor is then
//! not listed, and takes its place unseen.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use devfile_base::sys::Locked;
use devfile_control::node_registry::{Binding, NodeProvider};
use devfile_engine::Engine;
use devfile_engine::sharing::Share;
use devfile_ipc::inventory::SysfsQuery;
use devfile_node::{Description, NodeKey};
use devfile_protocol::MAX_NODES;
use devfile_table::Table;
use nix::Result;
use nix::errno::Errno;

use super::inventory;

/// How soon a node is offered again if the worker had no descriptor left for it.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Whereabouts {
    /// The inventory's key.
    Here(NodeKey),
    AwayUntil(Instant),
}

/// A node that the engine has.
struct Bound {
    id: u32,
    share: Arc<Share>,
    description: Description,
    query: SysfsQuery,
    patience: Option<Duration>,
    whereabouts: Whereabouts,
}

#[derive(Default)]
struct Known {
    /// The inventory's generation and keys at the last `list`.
    generation: u64,
    seen: BTreeSet<NodeKey>,
    /// By the key that the roster knows.
    bound: BTreeMap<NodeKey, Bound>,
    /// Added to the inventory's keys, which an earlier driver VM has used too.
    key_offset: NodeKey,
    /// Set if a node of the last `list` could not be taken.
    retry_at: Option<Instant>,
}

pub struct LocalNodes {
    pub engine: Arc<Engine>,
    inventory: Arc<inventory::Client>,
    known: Mutex<Known>,
    closed: AtomicBool,
}

/// The inventory has made sure that a path leads to the same device as before.
fn may_succeed(new: &Description, old: &Description) -> bool {
    (&new.path, new.origin, &new.subsystem) == (&old.path, old.origin, &old.subsystem)
}

impl LocalNodes {
    pub fn new(inventory: Arc<inventory::Client>, engine: Arc<Engine>) -> Self {
        Self {
            engine,
            inventory,
            known: Mutex::default(),
            closed: AtomicBool::new(false),
        }
    }

    /// Ends `watch`, and closes the engine.
    pub fn close(&self) {
        self.inventory.give_up(&self.closed);
        self.engine.close();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    /// Returns whether the node stays listed. A successor is taken out of `new`.
    fn follow(
        &self,
        node: &mut Bound,
        present: &BTreeSet<NodeKey>,
        new: &mut Vec<&(NodeKey, Description)>,
    ) -> bool {
        let path = node.description.path.display();
        let deadline = match (node.whereabouts, node.patience) {
            (Whereabouts::Here(key), _) if present.contains(&key) => return true,
            (Whereabouts::Here(_), None) => return false,
            // Without power it has lost writes that the guest's next flush is meant to cover.
            (Whereabouts::Here(_), _) if node.description.is_block() => return false,
            (Whereabouts::Here(_), Some(patience)) => {
                node.share.lose();
                Instant::now() + patience
            }
            (Whereabouts::AwayUntil(deadline), _) => deadline,
        };
        node.whereabouts = Whereabouts::AwayUntil(deadline);
        if let Some(index) = new
            .iter()
            .position(|it| may_succeed(&it.1, &node.description))
        {
            let key = new.remove(index).0;
            let taken = self.inventory.take(key, node.query.clone());
            if taken.and_then(|it| node.share.attach(key, it.0)).is_ok() {
                log::info!("{path}: reattached");
                node.whereabouts = Whereabouts::Here(key);
                return true;
            }
        }
        let may_return = Instant::now() < deadline;
        if !may_return {
            log::warn!("{path}: has not come back in time: its files fail");
        }
        may_return
    }
}

impl NodeProvider for LocalNodes {
    fn list(&self) -> Result<Vec<(NodeKey, Description)>> {
        let known = &mut *self.known.locked();
        let (generation, nodes) = self.inventory.list()?;
        (known.generation, known.retry_at) = (generation, None);
        let present = BTreeSet::from_iter(nodes.iter().map(|(key, _)| *key));
        let mut new = Vec::from_iter(nodes.iter().filter(|it| !known.seen.contains(&it.0)));
        known.bound.retain(|_, node| {
            let stays = self.follow(node, &present, &mut new);
            if !stays {
                self.engine.remove_node(node.id);
            } else if node.description.is_block() {
                self.engine.announce_change(&node.share);
            }
            stays
        });
        known.seen = present;

        let bound = known.bound.values().map(|node| node.whereabouts);
        let is_bound =
            |key| (bound.clone()).any(|it| matches!(it, Whereabouts::Here(own) if own == key));
        let others = nodes.into_iter().filter(|(key, _)| !is_bound(*key));
        let others = others.map(|(key, node)| (key.wrapping_add(known.key_offset), node));
        let own = known
            .bound
            .iter()
            .map(|(key, it)| (*key, it.description.clone()));
        Ok(own.chain(others).take(MAX_NODES).collect())
    }

    fn add_kind(&self, table: &Table) -> Result<()> {
        self.engine.add_kind(table);
        Ok(())
    }

    fn bind(&self, key: NodeKey, id: u32, binding: &Binding) -> Result<Vec<u8>> {
        let query = SysfsQuery {
            attributes: binding.attributes.to_vec(),
            related: binding.related.to_vec(),
        };
        let mut known = self.known.locked();
        let (table, sharing) = (binding.table, binding.sharing.clone());
        let (share, description, whereabouts, identity) = if let Some((node, left)) = &binding.away
        {
            known.key_offset = known.key_offset.max(key);
            let share = self.engine.add_node(id, node, table, sharing)?;
            let deadline = Instant::now().checked_add(*left).ok_or(Errno::EINVAL)?;
            (
                share,
                node.clone(),
                Whereabouts::AwayUntil(deadline),
                Vec::new(),
            )
        } else {
            let own = key.wrapping_sub(known.key_offset);
            let taken = self.inventory.take(own, query.clone());
            if let Err(Errno::EMFILE) = taken {
                log::warn!("no descriptor is left for a new node: raise the limit on open files");
                known.retry_at = Some(Instant::now() + RETRY);
            }
            let (node, identity) = taken?;
            let description = node.description.clone();
            let share = self.engine.add_node(id, &description, table, sharing)?;
            share.attach(own, node)?;
            (share, description, Whereabouts::Here(own), identity)
        };
        let node = Bound {
            id,
            share,
            description,
            query,
            patience: binding.sharing.reattach,
            whereabouts,
        };
        known.bound.insert(key, node);
        Ok(identity)
    }

    fn watch(&self) -> Result<()> {
        let known = self.known.locked();
        let deadlines = known.bound.values().filter_map(|it| match it.whereabouts {
            Whereabouts::AwayUntil(deadline) => Some(deadline),
            Whereabouts::Here(_) => None,
        });
        let (generation, deadline) = (known.generation, deadlines.chain(known.retry_at).min());
        drop(known);
        self.inventory
            .wait_for_change(generation, &self.closed, deadline);
        if self.is_closed() {
            return Err(Errno::ENODEV);
        }
        Ok(())
    }
}
