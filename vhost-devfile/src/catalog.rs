// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The specs that the host trusts, and the choice of one for each node.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};

use devfile_spec::Spec;
use devfile_table::Table;
use serde::{Deserialize, Serialize};

use crate::node::{Description, Origin};
use crate::policy::{self, Policy};
use crate::sharing::Choices;

/// As a value of `--allow-class`.
const ANY_CLASS: &str = "*";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Spec(String),
    #[error("{0}: neither a file nor a built-in spec ({1})")]
    NoSuchSpec(String, String),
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
pub struct Catalog {
    /// Built-in ones first. A spec's index is its id on the wire.
    specs: Vec<Spec>,
    /// From `--spec PATH=SPEC`.
    pinned: Vec<(PathBuf, usize)>,
    /// From `--spec SPEC`.
    named: Vec<usize>,
    builtin: usize,
    /// `None` allows all.
    allowed: Option<Vec<String>>,
    pub sharing: Choices,
}

impl Catalog {
    /// Takes the values of `--spec` and `--allow-class`.
    pub fn load(options: &[String], allowed: &[String]) -> Result<Self, Error> {
        let specs = devfile_spec::builtin();
        let mut catalog = Self {
            builtin: specs.len(),
            specs,
            pinned: Vec::new(),
            named: Vec::new(),
            allowed: Some(allowed.to_vec())
                .filter(|it| !it.is_empty() && !it.iter().any(|class| class == ANY_CLASS)),
            sharing: Choices::default(),
        };
        // A file is compiled once, however many nodes it is named for.
        let mut ids = BTreeMap::new();
        for option in options {
            let pin = (option.split_once('=')).filter(|_| !Path::new(option).is_file());
            let spec = pin.map_or(option.as_str(), |(_, spec)| spec);
            let id = match ids.entry(spec) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => *new.insert(catalog.add(spec)?),
            };
            match pin {
                Some((node, _)) => catalog.pinned.push((node.into(), id)),
                None => catalog.named.push(id),
            }
        }
        if let Some(class) = allowed
            .iter()
            .find(|class| *class != ANY_CLASS && catalog.names().all(|name| name != *class))
        {
            let names = catalog.names().collect::<Vec<_>>().join(", ");
            return Err(Error::NoSuchClass(class.clone(), names));
        }
        for table in catalog.specs.iter().map(Spec::table) {
            if let Some(kind) = table.kinds().find(|kind| catalog.kind(kind).is_none()) {
                return Err(Error::NoSuchKind(table.name().into(), kind.into()));
            }
        }
        Ok(catalog)
    }

    /// Allows only `classes`, and the specs that the user has named. Returns all of those.
    pub fn allow_only(&mut self, classes: &[String]) -> &[String] {
        let named = self.pinned.iter().map(|pin| &pin.1).chain(&self.named);
        let named = named.map(|id| self.specs[*id].table().name().to_owned());
        self.allowed.insert(named.chain(classes.to_vec()).collect())
    }

    pub fn restrict(&mut self, policy: &Policy) -> Result<(), policy::Error> {
        policy.apply(&mut self.specs)
    }

    /// Returns the spec of this name and its id, the user's before a built-in one.
    pub fn kind(&self, name: &str) -> Option<(usize, &Spec)> {
        let mut specs = self.specs.iter().enumerate();
        specs.rfind(|(_, spec)| spec.table().name() == name)
    }

    /// The specs, by id, of all descriptors that a node with `spec` can lead to.
    pub fn kinds_of<'a>(&'a self, spec: &'a Spec) -> BTreeMap<usize, &'a Spec> {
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

    /// The one spec that the user named, not counting those for other specs' descriptors.
    fn only_named(&self) -> Option<usize> {
        let is_kind = |id: &usize| {
            let others = self.specs.iter().enumerate().filter(|other| other.0 != *id);
            let mut kinds = others.flat_map(|(_, other)| other.table().kinds());
            kinds.any(|kind| kind == self.specs[*id].table().name())
        };
        let mut named = self.named.iter().copied().filter(|id| !is_kind(id));
        named.next().filter(|_| named.next().is_none())
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.specs.iter().map(|spec| spec.table().name())
    }

    fn add(&mut self, name_or_file: &str) -> Result<usize, Error> {
        let builtin: Vec<_> = self.names().take(self.builtin).collect();
        if let Some(index) = builtin.iter().position(|name| *name == name_or_file) {
            return Ok(index);
        }
        let path = Path::new(name_or_file);
        if !path.exists() {
            return Err(Error::NoSuchSpec(name_or_file.into(), builtin.join(", ")));
        }
        self.specs
            .push(devfile_spec::load(path).map_err(|error| Error::Spec(error.to_string()))?);
        Ok(self.specs.len() - 1)
    }

    /// The nodes that `--spec` names.
    pub fn pinned_paths(&self) -> impl Iterator<Item = &Path> {
        self.pinned.iter().map(|(path, _)| path.as_path())
    }

    /// By id.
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
        // An older driver VM lists them.
        if node.is_storage() && node.origin != Origin::Path {
            return Err(Error::Storage(path(), node.name.clone()));
        }
        let id = (self.fitting(node))
            .or_else(|| self.only_named().filter(|_| node.origin == Origin::Path))
            .ok_or_else(|| match node.origin {
                Origin::Path => Error::UnknownClass(path()),
                Origin::Usb | Origin::Related => Error::Unmatched(path(), node.name.clone()),
            })?;
        // Without its event node, nothing would keep a keyboard's keys from this machine.
        let needed = [
            Some(self.specs[id].table().name()),
            node.is_raw_keyboard.then_some("evdev"),
        ];
        for class in needed.into_iter().flatten() {
            let lacks_it = |allowed: &Vec<String>| !allowed.iter().any(|it| it == class);
            if self.allowed.as_ref().is_some_and(lacks_it) {
                return Err(Error::NotAllowed(path(), class.into()));
            }
        }
        Ok((id, &self.specs[id]))
    }

    /// The same for a node of a driver VM's.
    pub fn choose_remote(&self, node: &Description) -> Result<(usize, &Spec), Error> {
        let (id, spec) = self.choose(node)?;
        match spec.host_only() {
            Some(reason) => Err(Error::HostOnly(printable_path(node), reason.into())),
            None => Ok((id, spec)),
        }
    }
}

/// A driver VM chooses this text.
fn printable_path(node: &Description) -> String {
    node.path.to_string_lossy().escape_debug().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(specs: &[&str], allowed: &[&str], subsystem: &str, name: &str) -> String {
        let owned = |texts: &[&str]| {
            texts
                .iter()
                .map(|text| text.to_string())
                .collect::<Vec<_>>()
        };
        let node = Description {
            path: format!("/dev/{name}").into(),
            origin: Origin::Path,
            name: name.into(),
            subsystem: subsystem.into(),
            major: 81,
            minor: 0,
            is_raw_input: name.starts_with("hidraw"),
            is_raw_keyboard: name.starts_with("hidraw"),
        };
        let catalog = Catalog::load(&owned(specs), &owned(allowed)).unwrap();
        catalog.choose(&node).map_or_else(
            |error| error.to_string(),
            |found| found.1.table().name().into(),
        )
    }

    #[test]
    fn a_keyboards_hidraw_node_needs_its_event_nodes_class() {
        let with = |allowed| choice(&[], allowed, "hidraw", "hidraw0");
        assert_eq!(with(&["hidraw", "evdev"]), "hidraw");
        assert!(with(&["hidraw"]).contains("--allow-class evdev"));
    }

    #[test]
    fn a_known_class_is_detected_unless_its_path_is_pinned() {
        assert_eq!(choice(&[], &[], "video4linux", "video0"), "v4l2");
        assert_eq!(choice(&["stream"], &[], "video4linux", "video0"), "v4l2");
        assert_eq!(
            choice(&["/dev/video0=stream"], &[], "video4linux", "video0"),
            "stream"
        );
    }

    #[test]
    fn an_unknown_class_needs_one_named_spec() {
        assert!(choice(&[], &[], "misc", "odd").contains("unknown class"));
        assert_eq!(choice(&["stream"], &[], "misc", "odd"), "stream");
        assert!(choice(&["stream", "tty"], &[], "misc", "odd").contains("unknown class"));
        assert!(choice(&["/dev/other=stream"], &[], "misc", "odd").contains("unknown class"));
    }

    #[test]
    fn only_allowed_classes_appear() {
        assert_eq!(choice(&[], &["v4l2"], "video4linux", "video0"), "v4l2");
        assert!(choice(&[], &["tty"], "video4linux", "video0").contains("not allowed"));
    }
}
