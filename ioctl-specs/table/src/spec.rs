// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A compiled spec and its file format: the table, followed by the metadata as JSON.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

use crate::Table;
use crate::format::{Header, MAGIC};
use crate::matcher::Matcher;
use crate::model::{Model, Sharing};

/// The parts of a spec that are not in its table, and so never reach a guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Metadata {
    pub matchers: Vec<Matcher>,
    pub ioctl_names: Vec<String>,
    #[serde(default)]
    pub host_only: Option<String>,
    #[serde(default)]
    pub attributes: Vec<String>,
    #[serde(default)]
    pub settings: Vec<String>,
    #[serde(default)]
    pub related: Vec<String>,
    #[serde(default)]
    pub queries: BTreeSet<String>,
    /// The `sharing` lines: default policies, each for the nodes that match, or for all nodes.
    #[serde(default)]
    pub sharing: Vec<(Sharing, Option<Matcher>)>,
    #[serde(default)]
    pub model: Model,
    /// For each operation that i386 programs cannot use: its name, a colon and the reason.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub not_for_i386: Vec<String>,
}

/// Splits an attribute path of the form `CLASS[FILE]/REST`. The node's sysfs file `FILE` holds the
/// name of a device in `CLASS`, and `REST` is a path below that device.
pub fn split_class_path(path: &str) -> Option<[&str; 3]> {
    let (class, rest) = path.split_once('[')?;
    let (file, rest) = rest.split_once("]/")?;
    Some([class, file, rest])
}

/// Whether `path` stays below the sysfs directory that it starts from, apart from following
/// symbolic links. `with_stars` allows `*` in place of the `CLASS[FILE]/` form.
pub fn is_sysfs_path(path: &str, with_stars: bool) -> bool {
    match split_class_path(path).filter(|_| !with_stars) {
        Some(parts) => parts.iter().all(|part| is_plain_path(part, false)),
        None => is_plain_path(path, with_stars),
    }
}

/// Whether `path` can name a setting: a file of the node's own, or after `device/` one of its
/// parent's. It must also fit the protocol's field, and be harmless as a file name in a guest.
pub fn is_setting_path(path: &str) -> bool {
    let name = path.strip_prefix("device/").unwrap_or(path);
    path.len() < 64 && is_plain_path(name, false) && !name.contains(['/', ':'])
}

fn is_plain_path(path: &str, with_stars: bool) -> bool {
    let allowed =
        |c: char| c.is_ascii_alphanumeric() || "_-.:".contains(c) || (with_stars && c == '*');
    let is_name =
        |part: &str| !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed);
    // Symbolic links in sysfs form cycles, so a search with more stars might never end.
    path.split('/').all(is_name) && path.matches('*').count() <= 2 && !path.contains("**")
}

/// A compiled spec. Deserializing one verifies its table.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Vec<u8>", into = "Vec<u8>")]
pub struct Spec {
    table: Table,
    metadata: Metadata,
}

impl Spec {
    pub fn new(table: Table, metadata: Metadata) -> Spec {
        Spec { table, metadata }
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Whether any `match` line fits the node. `subsystem` is empty for a node that has none.
    pub fn matches(&self, subsystem: &str, name: &str, major: u32, minor: u32) -> bool {
        self.metadata
            .matchers
            .iter()
            .any(|matcher| matcher.matches(subsystem, name, major, minor))
    }

    /// The default sharing policy for a node, which the user may override.
    pub fn sharing(&self, subsystem: &str, name: &str, major: u32, minor: u32) -> Sharing {
        let fits = |nodes: &Matcher| nodes.matches(subsystem, name, major, minor);
        let mut lines = self.metadata.sharing.iter();
        let line = lines.find(|(_, nodes)| nodes.as_ref().is_none_or(fits));
        line.map_or(Sharing::Exclusive, |line| line.0)
    }

    pub fn model(&self) -> &Model {
        &self.metadata.model
    }

    /// The name of each entry of the table, in the same order.
    pub fn ioctl_names(&self) -> &[String] {
        &self.metadata.ioctl_names
    }

    /// Whether a `queries` line names the ioctl, meaning that it changes nothing that another user
    /// of the device would notice.
    pub fn is_query(&self, ioctl: &str) -> bool {
        self.metadata.queries.contains(ioctl)
    }

    /// Like [`Table::restrict`], but selects ioctls by name. An entry without a name is refused.
    pub fn restrict(
        &self,
        flags: u32,
        errno: u32,
        refused: impl Fn(&str) -> bool,
    ) -> Result<Spec, crate::Error> {
        let names = self.ioctl_names();
        let by_index = |index: usize| names.get(index).is_none_or(|name| refused(name));
        Ok(Spec {
            table: self.table.restrict(flags, errno, by_index)?,
            metadata: self.metadata.clone(),
        })
    }

    /// The reason why nodes with this spec cannot come from a driver VM, if the spec gives one.
    pub fn host_only(&self) -> Option<&str> {
        self.metadata.host_only.as_deref()
    }

    /// The operations that i386 programs cannot use, each with the reason.
    pub fn not_for_i386(&self) -> &[String] {
        &self.metadata.not_for_i386
    }

    /// The sysfs files that the shim needs, relative to `/sys/dev/char/M:m/`.
    pub fn attributes(&self) -> &[String] {
        &self.metadata.attributes
    }

    /// The sysfs files that a guest may read and write, relative to `/sys/dev/char/M:m/`.
    pub fn settings(&self) -> &[String] {
        &self.metadata.settings
    }

    /// Patterns for the sysfs directories of the nodes that are forwarded along with this one,
    /// relative to `/sys/dev/char/M:m/`. A `*` stands for any characters within a component.
    pub fn related(&self) -> &[String] {
        &self.metadata.related
    }

    /// Whether both have the same operations and programs, whichever machine they were compiled for.
    /// The i386 layouts do not count, since not every machine can derive them.
    pub fn does_the_same_as(&self, other: &Spec) -> bool {
        let parts = |Spec { table, metadata }: &Spec| {
            let end = table.as_bytes().len() - table.compat().size();
            let metadata = Metadata {
                not_for_i386: Vec::new(),
                ..metadata.clone()
            };
            let programs = table.as_bytes()[size_of::<Header>()..end].to_vec();
            (table.flags(), programs, serde_json::to_vec(&metadata).ok())
        };
        parts(self) == parts(other)
    }

    /// Whether a file starts with the magic number of a compiled spec. Nothing else is checked.
    pub fn is_compiled(file: &[u8]) -> bool {
        file.starts_with(&MAGIC)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut file = self.table.as_bytes().to_vec();
        serde_json::to_writer(&mut file, &self.metadata).expect("the metadata is plain data");
        file
    }

    pub fn from_bytes(file: &[u8]) -> Result<Spec, String> {
        let (table, metadata) = Header::ref_from_prefix(file)
            .ok()
            .and_then(|(header, _)| file.split_at_checked(header.size.get() as usize))
            .unwrap_or((file, &[]));
        let table = Table::parse(table).map_err(|error| error.to_string())?;
        let all_stay_below =
            |paths: &[String], with_stars| paths.iter().all(|path| is_sysfs_path(path, with_stars));
        let metadata = serde_json::from_slice(metadata)
            .ok()
            .filter(|it: &Metadata| {
                all_stay_below(&it.attributes, false)
                    && all_stay_below(&it.related, true)
                    && it.settings.iter().all(|path| is_setting_path(path))
            });
        let metadata = metadata.ok_or("the file's end is damaged")?;
        Ok(Spec { table, metadata })
    }
}

impl TryFrom<Vec<u8>> for Spec {
    type Error = String;

    fn try_from(file: Vec<u8>) -> Result<Spec, String> {
        Spec::from_bytes(&file)
    }
}

impl From<Spec> for Vec<u8> {
    fn from(spec: Spec) -> Vec<u8> {
        spec.to_bytes()
    }
}
