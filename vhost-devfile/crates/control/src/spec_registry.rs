// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The specs that the host trusts, and the choice of one for each node.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use devfile_node::{Description, Origin};
use devfile_table::{Spec, Table};
use serde::{Deserialize, Serialize};

use crate::input_kinds::InputKinds;
use crate::sharing_choices::SharingChoices;

/// The value of `--allow-class` that allows every class.
pub const ANY_CLASS: &str = "*";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--allow-class {0}: no spec has this name ({1})")]
    NoSuchClass(String, String),
    #[error(
        "{0}: unknown class of device: name its spec with --spec {0}=FILE, or with \
         --spec {0}=stream if it moves plain bytes"
    )]
    UnknownClass(String),
    #[error("{0}: class \"{1}\" is not allowed: add --allow-class {1}")]
    NotAllowed(String, String),
    #[error("{0}: {1} is not offered: no spec matches it")]
    Unmatched(String, String),
    #[error("{0}: {1} is not offered, as it leads to storage: name it by its own path")]
    Storage(String, String),
    #[error("{0}: not offered from a driver VM, since {1}: forward it from the host")]
    HostOnly(String, String),
    #[error("spec \"{0}\": no spec \"{1}\" for the descriptors that it makes: add --spec FILE")]
    NoSuchKind(String, String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SpecRegistry {
    /// All specs, the built-in ones first. A spec's index is its id on the wire.
    specs: Vec<Spec>,
    /// From `--spec PATH=SPEC`.
    pinned: Vec<(PathBuf, usize)>,
    /// From `--spec SPEC`.
    named: Vec<usize>,
    builtin: usize,
    /// The names of the allowed classes. `None` allows all.
    allowed: Option<Vec<String>>,
    /// The subsystems whose nodes lead to stored data, and so are offered only by their own paths.
    storage: Vec<String>,
    pub sharing: SharingChoices,
    /// What an input device may be. `None` sets no limit.
    pub input_kinds: Option<InputKinds>,
}

impl SpecRegistry {
    /// A registry that allows every class.
    pub fn new(builtin: Vec<Spec>, storage: Vec<String>) -> Self {
        Self {
            builtin: builtin.len(),
            specs: builtin,
            pinned: Vec::new(),
            named: Vec::new(),
            allowed: None,
            storage,
            sharing: SharingChoices::default(),
            input_kinds: None,
        }
    }

    /// Adds a spec of the user's, and returns its id.
    pub fn add(&mut self, spec: Spec) -> usize {
        self.specs.push(spec);
        self.specs.len() - 1
    }

    /// Chooses this spec for the node at `path`, or with `None` for the nodes that it matches.
    pub fn prefer(&mut self, id: usize, path: Option<PathBuf>) {
        match path {
            Some(path) => self.pinned.push((path, id)),
            None => self.named.push(id),
        }
    }

    /// Takes the values of `--allow-class`. An empty list allows every class.
    pub fn allow(&mut self, classes: &[String]) -> Result<(), Error> {
        let is_unknown =
            |class: &&String| *class != ANY_CLASS && self.names().all(|it| it != *class);
        if let Some(class) = classes.iter().find(is_unknown) {
            let names = self.names().collect::<Vec<_>>().join(", ");
            return Err(Error::NoSuchClass(class.clone(), names));
        }
        self.allowed = Some(classes.to_vec())
            .filter(|it| !it.is_empty() && !it.iter().any(|class| class == ANY_CLASS));
        Ok(())
    }

    /// Fails unless there is a spec for each kind of descriptor that any spec makes.
    pub fn check_kinds(&self) -> Result<(), Error> {
        for table in self.specs.iter().map(Spec::table) {
            if let Some(kind) = table.kinds().find(|kind| self.kind(kind).is_none()) {
                return Err(Error::NoSuchKind(table.name().into(), kind.into()));
            }
        }
        Ok(())
    }

    /// Allows only `classes` and the specs that the user has named. Returns the resulting list.
    pub fn allow_only(&mut self, classes: &[String]) -> &[String] {
        let named = self.pinned.iter().map(|pin| &pin.1).chain(&self.named);
        let named = named.map(|id| self.specs[*id].table().name().to_owned());
        self.allowed.insert(named.chain(classes.to_vec()).collect())
    }

    pub fn specs_mut(&mut self) -> &mut [Spec] {
        &mut self.specs
    }

    /// Returns the spec of this name and its id, the user's before a built-in one.
    pub fn kind(&self, name: &str) -> Option<(usize, &Spec)> {
        let mut specs = self.specs.iter().enumerate();
        specs.rfind(|(_, spec)| spec.table().name() == name)
    }

    /// The specs, by id, of all descriptors that a node with `spec` can lead to.
    pub(crate) fn kinds_of<'a>(&'a self, spec: &'a Spec) -> BTreeMap<usize, &'a Spec> {
        let mut kinds = BTreeMap::new();
        let mut makers = vec![spec];
        while let Some(maker) = makers.pop() {
            for (id, kind) in maker.table().kinds().filter_map(|name| self.kind(name)) {
                if kinds.insert(id, kind).is_none() {
                    makers.push(kind);
                }
            }
        }
        kinds
    }

    /// The spec that the user named with `--spec SPEC`, if there is exactly one. Specs that serve
    /// as another spec's kind of descriptor are not counted.
    fn only_named(&self) -> Option<usize> {
        let is_kind = |id: &usize| {
            let others = self.specs.iter().enumerate().filter(|other| other.0 != *id);
            let mut kinds = others.flat_map(|(_, other)| other.table().kinds());
            kinds.any(|kind| kind == self.specs[*id].table().name())
        };
        let mut named = self.named.iter().copied().filter(|id| !is_kind(id));
        named.next().filter(|_| named.next().is_none())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.specs.iter().map(|spec| spec.table().name())
    }

    /// The nodes that `--spec` names.
    pub fn pinned_paths(&self) -> impl Iterator<Item = &Path> {
        self.pinned.iter().map(|(path, _)| path.as_path())
    }

    /// All specs, indexed by id.
    pub fn specs(&self) -> &[Spec] {
        &self.specs
    }

    pub fn table(&self, id: usize) -> Option<&Table> {
        self.specs.get(id).map(Spec::table)
    }

    /// The id of the spec that is pinned to the node's path, else of the first that matches it,
    /// the user's before the built-in ones.
    pub fn fitting(&self, node: &Description) -> Option<usize> {
        let matches = |&id: &usize| {
            self.specs[id].matches(&node.subsystem, &node.name, node.major, node.minor)
        };
        let is_pinned = |pin: &&(PathBuf, _)| pin.0 == node.path && node.origin != Origin::Related;
        let pinned = self.pinned.iter().rfind(is_pinned).map(|pin| pin.1);
        let mut candidates = self.named.iter().copied().chain(0..self.builtin);
        pinned.or_else(|| candidates.find(matches))
    }

    /// Returns the node's spec and its id: the [fitting](Self::fitting) one, else, for a node that
    /// was named by its path, the only one that the user named.
    pub fn choose(&self, node: &Description) -> Result<(usize, &Spec), Error> {
        let path = || printable_path(node);
        // An up-to-date engine does not list such nodes, but one in an older driver VM does.
        if self.storage.contains(&node.subsystem) && node.origin != Origin::Path {
            return Err(Error::Storage(path(), node.name.clone()));
        }
        let id = (self.fitting(node))
            .or_else(|| self.only_named().filter(|_| node.origin == Origin::Path))
            .ok_or_else(|| match node.origin {
                Origin::Path => Error::UnknownClass(path()),
                Origin::Usb | Origin::Related => Error::Unmatched(path(), node.name.clone()),
            })?;
        let needed = [
            Some(self.specs[id].table().name()),
            node.required_class.as_deref(),
        ];
        for class in needed.into_iter().flatten() {
            let lacks_it = |allowed: &Vec<String>| !allowed.iter().any(|it| it == class);
            if self.allowed.as_ref().is_some_and(lacks_it) {
                return Err(Error::NotAllowed(path(), class.into()));
            }
        }
        Ok((id, &self.specs[id]))
    }

    /// Like [`Self::choose`], for a node in a driver VM: it also refuses specs that work only on
    /// the host.
    pub(crate) fn choose_remote(&self, node: &Description) -> Result<(usize, &Spec), Error> {
        let (id, spec) = self.choose(node)?;
        match spec.host_only() {
            Some(reason) => Err(Error::HostOnly(printable_path(node), reason.into())),
            None => Ok((id, spec)),
        }
    }
}

/// Escapes the node's path for messages, since a driver VM can put any text in it.
fn printable_path(node: &Description) -> String {
    node.path.to_string_lossy().escape_debug().to_string()
}
