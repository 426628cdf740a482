// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps an engine's nodes in step with the inventory, both on the host and in a driver VM.
//!
//! A node that may be reattached stays listed for a while after it has been unplugged. If its
//! device returns in that time, the new node silently replaces the old one, and is not listed
//! separately.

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

/// The delay before a node is offered again, if the worker had no descriptor left for it.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Presence {
    /// Holds the node's key in the inventory.
    Present(NodeKey),
    AbsentUntil(Instant),
}

/// A node that has been added to the engine.
struct BoundNode {
    id: u32,
    share: Arc<Share>,
    description: Description,
    query: SysfsQuery,
    reattach_timeout: Option<Duration>,
    presence: Presence,
}

#[derive(Default)]
struct State {
    /// The inventory's generation and keys at the last `list`.
    generation: u64,
    seen: BTreeSet<NodeKey>,
    /// By the key under which the node registry knows the node.
    bound: BTreeMap<NodeKey, BoundNode>,
    /// Added to the inventory's keys, so that they differ from those that an earlier driver VM
    /// used.
    key_offset: NodeKey,
    /// Set if a node of the last `list` could not be taken.
    retry_at: Option<Instant>,
}

pub struct LocalNodes {
    pub engine: Arc<Engine>,
    inventory: Arc<inventory::Client>,
    state: Mutex<State>,
    closed: AtomicBool,
}

/// Whether `new` may replace the unplugged node `old`. Comparing paths is enough, because the
/// inventory ensures that a path leads to the same device as before.
fn may_replace(new: &Description, old: &Description) -> bool {
    (&new.path, new.origin, &new.subsystem) == (&old.path, old.origin, &old.subsystem)
}

impl LocalNodes {
    pub fn new(inventory: Arc<inventory::Client>, engine: Arc<Engine>) -> Self {
        Self {
            engine,
            inventory,
            state: Mutex::default(),
            closed: AtomicBool::new(false),
        }
    }

    /// Ends `watch`, and closes the engine.
    pub fn close(&self) {
        self.inventory.cancel_wait(&self.closed);
        self.engine.close();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    /// Handles an unplug or a replug of `node`, and returns whether it stays listed. A node that
    /// replaces it is removed from `new`.
    fn follow(
        &self,
        node: &mut BoundNode,
        present: &BTreeSet<NodeKey>,
        new: &mut Vec<&(NodeKey, Description)>,
    ) -> bool {
        let path = node.description.path.display();
        let deadline = match (node.presence, node.reattach_timeout) {
            (Presence::Present(key), _) if present.contains(&key) => return true,
            (Presence::Present(_), None) => return false,
            // Never reattach a disk. While unplugged it may have lost cached writes, which the
            // guest's next flush would report as durable.
            (Presence::Present(_), _) if node.description.is_block() => return false,
            (Presence::Present(_), Some(reattach_timeout)) => {
                node.share.lose();
                Instant::now() + reattach_timeout
            }
            (Presence::AbsentUntil(deadline), _) => deadline,
        };
        node.presence = Presence::AbsentUntil(deadline);
        let replaces = |it: &&(_, Description)| may_replace(&it.1, &node.description);
        if let Some(index) = new.iter().position(replaces) {
            let key = new.remove(index).0;
            let taken = self.inventory.take(key, node.query.clone());
            if taken.and_then(|it| node.share.attach(key, it.0)).is_ok() {
                log::info!("{path}: reattached");
                node.presence = Presence::Present(key);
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
        let state = &mut *self.state.locked();
        let (generation, nodes) = self.inventory.list()?;
        (state.generation, state.retry_at) = (generation, None);
        let present = BTreeSet::from_iter(nodes.iter().map(|(key, _)| *key));
        let mut new = Vec::from_iter(nodes.iter().filter(|it| !state.seen.contains(&it.0)));
        state.bound.retain(|_, node| {
            let stays = self.follow(node, &present, &mut new);
            if !stays {
                self.engine.remove_node(node.id);
            } else if node.description.is_block() {
                self.engine.announce_change(&node.share);
            }
            stays
        });
        state.seen = present;

        let bound = state.bound.values().map(|node| node.presence);
        let is_bound =
            |key| (bound.clone()).any(|it| matches!(it, Presence::Present(own) if own == key));
        let others = nodes.into_iter().filter(|(key, _)| !is_bound(*key));
        let others = others.map(|(key, node)| (key.wrapping_add(state.key_offset), node));
        let own = state.bound.iter();
        let own = own.map(|(key, it)| (*key, it.description.clone()));
        Ok(own.chain(others).take(MAX_NODES).collect())
    }

    fn add_kind(&self, table: &Table) -> Result<()> {
        self.engine.add_kind(table);
        Ok(())
    }

    fn bind(&self, key: NodeKey, id: u32, binding: &Binding) -> Result<Vec<u8>> {
        let query = SysfsQuery {
            attributes: binding.attributes.to_vec(),
            settings: binding.settings.to_vec(),
            related: binding.related.to_vec(),
        };
        let mut state = self.state.locked();
        let (table, sharing) = (binding.table, binding.sharing.clone());
        let (share, description, presence, identity) = if let Some((node, left)) = &binding.away {
            state.key_offset = state.key_offset.max(key);
            let share = self.engine.add_node(id, node, table, sharing)?;
            let deadline = Instant::now().checked_add(*left).ok_or(Errno::EINVAL)?;
            let presence = Presence::AbsentUntil(deadline);
            (share, node.clone(), presence, Vec::new())
        } else {
            let own = key.wrapping_sub(state.key_offset);
            let taken = self.inventory.take(own, query.clone());
            if let Err(Errno::EMFILE) = taken {
                log::warn!("no descriptor is left for a new node: raise the limit on open files");
                state.retry_at = Some(Instant::now() + RETRY);
            }
            let (node, identity) = taken?;
            let description = node.description.clone();
            let share = self.engine.add_node(id, &description, table, sharing)?;
            share.attach(own, node)?;
            (share, description, Presence::Present(own), identity)
        };
        let node = BoundNode {
            id,
            share,
            description,
            query,
            reattach_timeout: binding.sharing.reattach,
            presence,
        };
        state.bound.insert(key, node);
        Ok(identity)
    }

    fn watch(&self) -> Result<()> {
        let state = self.state.locked();
        let deadlines = state.bound.values().filter_map(|it| match it.presence {
            Presence::AbsentUntil(deadline) => Some(deadline),
            Presence::Present(_) => None,
        });
        let (generation, deadline) = (state.generation, deadlines.chain(state.retry_at).min());
        drop(state);
        self.inventory
            .wait_for_change(generation, &self.closed, deadline);
        if self.is_closed() {
            return Err(Errno::ENODEV);
        }
        Ok(())
    }
}
