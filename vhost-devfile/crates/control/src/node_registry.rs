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

use crate::input_kinds;
use crate::offer::{Offer, OfferedNode};
use crate::spec_registry::SpecRegistry;

/// How many times one update lists the nodes, since binding a node can reveal related ones. Any
/// that remain are found by the next update.
const MAX_ROUNDS: usize = 4;

/// The pause after each update, so that a driver VM cannot keep the relay or the guest busy.
const PAUSE: Duration = Duration::from_millis(100);

/// What a [`NodeProvider`] needs in order to serve a node: the parts of its spec, and its policy.
pub struct Binding<'a> {
    pub table: &'a Table,
    pub attributes: &'a [String],
    pub settings: &'a [String],
    pub related: &'a [String],
    pub sharing: &'a SharePolicy,
    /// Set for a node that is being reattached: its description under the previous provider, and
    /// how long to wait for it to come back.
    pub away: Option<(Description, Duration)>,
}

/// The machine that has the nodes: the host itself, or a driver VM, whose answers are untrusted.
pub trait NodeProvider {
    /// Whether the provider is a driver VM.
    const IS_REMOTE: bool = false;

    /// The nodes that are there now: at most `MAX_NODES`.
    fn list(&self) -> Result<Vec<(NodeKey, Description)>>;

    /// Gives the provider the spec for a kind of descriptor that an ioctl can return.
    fn add_kind(&self, table: &Table) -> Result<()>;

    /// Lets the guest open a node as `id`, and has its related nodes listed from now on. Returns
    /// the node's identity. Fails with `ENOENT` if the node has gone, and with `EMFILE` if the
    /// provider has no descriptor for it yet.
    fn bind(&self, key: NodeKey, id: u32, binding: &Binding) -> Result<Vec<u8>>;

    /// Returns once the last list is out of date. Fails with `ENODEV` when the session is over.
    fn watch(&self) -> Result<()>;
}

impl<'a> Binding<'a> {
    fn new(node: &Description, spec: &'a Spec, sharing: &'a SharePolicy) -> Self {
        Self {
            table: spec.table(),
            attributes: spec.attributes(),
            settings: spec.settings(),
            // A related node brings no further nodes. Otherwise a speaker would bring its card's
            // mixer, and the mixer would bring the microphone.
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

/// The nodes that one guest has been given, from one reset to the next.
#[derive(Clone)]
pub struct NodeRegistry {
    spec_registry: Arc<SpecRegistry>,
    /// The nodes of the provider's last list. The value is `None` for a node that has been refused.
    nodes: BTreeMap<NodeKey, Option<BoundNode>>,
    /// The ids of the specs that have been given to the provider as kinds.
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

    /// Lists the provider's nodes, forgets those that have gone, and binds the new ones. A node and
    /// its related nodes arrive in the same update.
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

    /// Chooses a spec for a new node and binds the node, or records that it is refused. Returns
    /// whether the node may have related nodes, which need another listing.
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
                        // Use up an id, so that each later path's id is still its position in the
                        // list of paths.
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
            // After `EMFILE`, the provider lists the node again a little later.
            Err(Errno::ENOENT | Errno::EMFILE) => return Ok(false),
            identity => identity?,
        };
        let is_valid =
            identity::check(&identity) && identity::has_only_settings(&identity, spec.settings());
        let is_input = spec.table().shim() == input_kinds::SHIM;
        let identity = match &spec_registry.input_kinds {
            _ if !is_valid => None,
            Some(kinds) if is_input => input_kinds::limit(&node.name, &identity, kinds),
            _ => Some(identity),
        };
        let Some(identity) = identity else {
            log::warn!("{}: not offered: its identity is malformed", node.name);
            self.nodes.insert(key, None);
            return Ok(false);
        };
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

    /// Binds the previous provider's nodes in a new provider, under their old ids. The new provider
    /// lists them, and waits up to `timeout` for their devices to come back.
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

    /// Keeps `offer` up to date until the provider fails, and returns that error.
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
