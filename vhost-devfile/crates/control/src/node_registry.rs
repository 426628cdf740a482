// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The host's decision on which nodes a guest gets, under which id and with which spec.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use devfile_ipc::SharePolicy;
use devfile_node::{Description, NodeKey, Origin, identity};
use devfile_protocol as wire;
use devfile_table::{Spec, Table};
use nix::Result;
use nix::errno::Errno;

use crate::offer::{Offer, OfferedNode};
use crate::spec_registry::SpecRegistry;

/// How often one update asks for the nodes that new ones bring along. Any left come next time.
const MAX_ROUNDS: usize = 4;

/// The rest after each update, so that a driver VM cannot keep the relay or the guest busy.
const PAUSE: Duration = Duration::from_millis(100);

/// What a site needs of a node's spec.
pub struct Binding<'a> {
    pub table: &'a Table,
    pub attributes: &'a [String],
    pub related: &'a [String],
    pub sharing: &'a SharePolicy,
    /// Set for a node that an earlier site had, with how long it may take to come back.
    pub away: Option<(Description, Duration)>,
}

/// Where the nodes are: this machine, or a driver VM, whose answers may be anything.
pub trait NodeProvider {
    /// Whether it is a driver VM.
    const IS_REMOTE: bool = false;

    /// The nodes that are there now: at most `MAX_NODES`.
    fn list(&self) -> Result<Vec<(NodeKey, Description)>>;

    /// Gives the spec for a kind of descriptor.
    fn add_kind(&self, table: &Table) -> Result<()>;

    /// Lets the guest open a node as `id`, and has its related nodes listed from now on.
    /// Returns its identity, or `ENOENT` if it has gone, or `EMFILE` if it must wait.
    fn bind(&self, key: NodeKey, id: u32, binding: &Binding) -> Result<Vec<u8>>;

    /// Returns once the last list is out of date. Fails with `ENODEV` when the session is over.
    fn watch(&self) -> Result<()>;
}

impl<'a> Binding<'a> {
    fn new(node: &Description, spec: &'a Spec, sharing: &'a SharePolicy) -> Self {
        Self {
            table: spec.table(),
            attributes: spec.attributes(),
            // Or a speaker would bring its card's mixer, and that the microphone.
            related: match node.origin {
                Origin::Related => &[],
                Origin::Path | Origin::Usb => spec.related(),
            },
            sharing,
            away: None,
        }
    }
}

#[derive(Clone)]
struct BoundNode {
    offered: OfferedNode,
    description: Description,
    sharing: SharePolicy,
}

/// Lasts from one reset of the guest to the next.
#[derive(Clone)]
pub struct NodeRegistry {
    spec_registry: Arc<SpecRegistry>,
    /// The site's last list; `None` for a node that has been refused.
    nodes: BTreeMap<NodeKey, Option<BoundNode>>,
    /// The specs that the site has as kinds.
    kinds: BTreeSet<usize>,
    next_id: u32,
}

impl NodeRegistry {
    pub fn new(spec_registry: Arc<SpecRegistry>) -> Self {
        Self {
            spec_registry,
            nodes: BTreeMap::new(),
            kinds: BTreeSet::new(),
            next_id: 0,
        }
    }

    /// Catches up with the site. A node and those related to it arrive in the same update.
    pub fn update(&mut self, provider: &impl NodeProvider) -> anyhow::Result<()> {
        for _ in 0..MAX_ROUNDS {
            let listed = provider.list().context("cannot list the nodes")?;
            self.nodes
                .retain(|known, _| listed.iter().any(|(key, _)| key == known));
            let mut more = false;
            for (key, node) in &listed {
                if !self.nodes.contains_key(key) {
                    more |= self
                        .bind_new(provider, *key, node)
                        .with_context(|| format!("cannot give {} its spec", node.name))?;
                }
            }
            if !more {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether the node may bring others along.
    fn bind_new<S: NodeProvider>(
        &mut self,
        provider: &S,
        key: NodeKey,
        node: &Description,
    ) -> Result<bool> {
        let spec_registry = self.spec_registry.clone();
        let choose = || {
            let (id, spec) = match S::IS_REMOTE {
                true => spec_registry.choose_remote(node)?,
                false => spec_registry.choose(node)?,
            };
            anyhow::Ok((id, spec, spec_registry.sharing.policy_for(node, spec)?))
        };
        let (spec_id, spec, sharing) = match choose() {
            Ok(choice) => choice,
            Err(error) => {
                match node.origin {
                    Origin::Path => {
                        log::warn!("{error}");
                        // The paths after it keep their places as their ids.
                        self.take_id()?;
                    }
                    Origin::Usb | Origin::Related => log::info!("{error}"),
                }
                self.nodes.insert(key, None);
                return Ok(false);
            }
        };
        self.add_kinds(provider, spec)?;
        let id = self.take_id()?;
        let binding = Binding::new(node, spec, &sharing);
        let brings_others = !binding.related.is_empty();
        let identity = match provider.bind(key, id, &binding) {
            // Out of descriptors, the site lists the node again a little later.
            Err(Errno::ENOENT | Errno::EMFILE) => return Ok(false),
            identity => identity?,
        };
        if !identity::check(&identity) {
            log::warn!("{}: not offered: its identity is malformed", node.name);
            self.nodes.insert(key, None);
            return Ok(false);
        }
        let offered = OfferedNode {
            entry: wire::Node {
                id,
                spec: spec_id.try_into().map_err(|_| Errno::EOVERFLOW)?,
                name: wire::field(&node.name).ok_or(Errno::ENAMETOOLONG)?,
            },
            identity: identity.into(),
            sharing: sharing.sharing,
        };
        let bound = BoundNode {
            offered,
            description: node.clone(),
            sharing,
        };
        self.nodes.insert(key, Some(bound));
        Ok(brings_others)
    }

    fn add_kinds(&mut self, provider: &impl NodeProvider, spec: &Spec) -> Result<()> {
        for (kind_id, kind) in self.spec_registry.kinds_of(spec) {
            if self.kinds.insert(kind_id) {
                provider.add_kind(kind.table())?;
            }
        }
        Ok(())
    }

    /// Keeps only the nodes that can be reattached. `None` if there is none.
    pub fn for_next_provider(mut self) -> Option<Self> {
        let stays = |node: &BoundNode| node.sharing.reattach.is_some();
        self.nodes.retain(|_, it| it.as_ref().is_some_and(stays));
        (!self.nodes.is_empty()).then_some(self)
    }

    /// Has a new site list the nodes of the last, and wait so long for them to come back.
    pub fn expect_back(&mut self, provider: &impl NodeProvider, timeout: Duration) -> Result<()> {
        let spec_registry = self.spec_registry.clone();
        self.kinds.clear();
        for (key, node) in self.nodes.clone() {
            let Some(node) = node else { continue };
            let entry = node.offered.entry;
            let spec = spec_registry.specs().get(entry.spec as usize);
            let spec = spec.ok_or(Errno::EINVAL)?;
            self.add_kinds(provider, spec)?;
            let binding = Binding {
                away: Some((node.description.clone(), timeout)),
                ..Binding::new(&node.description, spec, &node.sharing)
            };
            provider.bind(key, entry.id, &binding)?;
        }
        Ok(())
    }

    fn take_id(&mut self) -> Result<u32> {
        let id = self.next_id;
        self.next_id = id.checked_add(1).ok_or(Errno::EOVERFLOW)?;
        Ok(id)
    }

    pub fn publish(&self, offer: &Offer) {
        let bound = self.nodes.values().flatten();
        let mut nodes = Vec::from_iter(bound.map(|node| node.offered.clone()));
        nodes.sort_by_key(|node| node.entry.id);
        offer.publish(nodes, self.kinds.clone());
    }

    /// Keeps `offer` up to date, and returns why it no longer can.
    pub fn follow(&mut self, provider: &impl NodeProvider, offer: &Offer) -> anyhow::Error {
        loop {
            let changed = provider.watch().context("cannot watch the nodes");
            if let Err(error) = changed.and_then(|()| self.update(provider)) {
                return error;
            }
            self.publish(offer);
            std::thread::sleep(PAUSE);
        }
    }
}
