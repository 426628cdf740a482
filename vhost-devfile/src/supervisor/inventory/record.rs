// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Records: stored descriptions of the device that each path stood for. After a reboot, `sdb` or
//! `event5` may be another device.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use devfile_node::sysfs::{NAME_ATTRIBUTES, line};
use devfile_node::{Node, identity};
use devfile_spec::input;

use super::fingerprint::{Fingerprint, Unit, node_labels};
use super::sysfs;

/// The prefix of a record's last word, if the device must be in that place.
const PLACE: &str = "at=";
/// The prefix of a record's last word, if the place only decides between devices that are otherwise
/// alike.
const LAST_PLACE: &str = "last-at=";

/// Words that identify a device across reboots: its subsystem, what it is, and where it is. Users
/// store records, so the words for a given device must never change.
#[derive(Clone, Debug, PartialEq)]
pub struct Record(String);

fn one_word(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_graphic(), "_")
}

/// Returns the words that say what the device is, and whether they are unique to it.
fn describe(node: &Node) -> Option<(Vec<String>, bool)> {
    let directory = node.sysfs()?;
    let class_words = devfile_class::of(&node.description).record_words(node);
    let (mut words, is_unique) = match (Fingerprint::of(node).ok()?, class_words) {
        (Fingerprint::Usb { ids, unit, label }, _) => {
            let mut words = vec![format!("usb:{:04x}:{:04x}", ids.0, ids.1)];
            let is_unique = matches!(unit, Unit::Serial(_));
            if let Unit::Serial(serial) = unit {
                words.push(serial);
            }
            ([words, label].concat(), is_unique)
        }
        (_, Some(words)) => words,
        (ref whole @ Fingerprint::Labelled(ref label), None) => {
            (label.clone(), whole.is_distinctive())
        }
        (Fingerprint::Sysfs(_), None) => {
            let files = NAME_ATTRIBUTES
                .iter()
                .chain(&["device/vendor", "device/device"]);
            let mut words = node_labels(directory, &node.description.name);
            words.extend(files.filter_map(|file| line(&directory.join(file))));
            (words, false)
        }
        (Fingerprint::Inode(_), None) => return None,
    };
    words.insert(0, node.description.subsystem.clone());
    Some((words.iter().map(|it| one_word(it)).collect(), is_unique))
}

fn place(node: &Node) -> String {
    let place = node.sysfs().and_then(identity::place);
    one_word(&place.unwrap_or("none".into()))
}

impl Record {
    /// Returns `None` for a path that needs no record or cannot have one: a symbolic link, whose
    /// maker decides what it stands for, a pty, or a fixed node such as `/dev/zero`.
    pub fn of(path: &Path, node: &Node) -> Option<Self> {
        let class = devfile_class::of(&node.description);
        if path.is_symlink() || class.properties().has_fixed_paths {
            return None;
        }
        let (words, is_unique) = describe(node)?;
        // Many cheap serial adapters share one serial number.
        let is_twin =
            |other: &Node| !other.is_alias(node) && describe(other).is_some_and(|it| it.0 == words);
        let all = sysfs::nodes_of_subsystem(&node.description.subsystem);
        let prefix = match is_unique && !all.iter().any(is_twin) {
            true => LAST_PLACE,
            false => PLACE,
        };
        Some(Self(format!("{} {prefix}{}", words.join(" "), place(node))))
    }

    /// Finds the device under whatever name it has now. `named` is the node that the recorded path
    /// leads to now.
    pub fn find(&self, named: Option<&Node>) -> Option<Node> {
        let (what, last) = self.0.rsplit_once(' ')?;
        let mut nodes = sysfs::nodes_of_subsystem(what.split(' ').next()?);
        // /dev may lack the kernel's name for the device, as in a container.
        if let Some(named) = named.filter(|it| !nodes.iter().any(|node| node.is_alias(it))) {
            nodes.extend(devfile_class::find(&named.description.path));
        }
        nodes.retain(|node| describe(node).is_some_and(|it| it.0.join(" ") == what));
        if nodes.len() > 1 || last.starts_with(PLACE) {
            let (_, wanted) = last.split_once('=')?;
            nodes.retain(|node| place(node) == wanted);
        }
        // Several nodes can share a place, such as two ports of one controller. Those keep their
        // order, so the path decides.
        if nodes.len() > 1 {
            nodes.retain(|node| named.is_some_and(|it| it.is_alias(node)));
        }
        nodes.pop()
    }
}

impl fmt::Display for Record {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.escape_debug().fmt(formatter)
    }
}

impl From<Record> for String {
    fn from(record: Record) -> Self {
        record.0
    }
}

#[derive(clap::Args, Default)]
#[group(id = "records")]
pub struct Options {
    /// Note in this file which device each --device is when it is first seen, and from then on
    /// offer only that one, also after a reboot
    #[arg(long, value_name = "FILE")]
    record_file: Option<PathBuf>,

    /// The same for one --device whose record is known, as libvirt's hook gives it; may be repeated
    #[arg(long, value_name = "PATH=RECORD", conflicts_with = "link_socket")]
    record: Vec<String>,
}

/// The known records, by the value of their `--device`.
#[derive(Default)]
pub struct Records {
    given: BTreeMap<PathBuf, String>,
    file: Option<PathBuf>,
    stored: BTreeMap<PathBuf, String>,
}

fn read(file: &Path) -> Result<BTreeMap<PathBuf, String>> {
    match input::read(file, input::MAX_TEXT_SIZE) {
        Err(_) if file.try_exists().is_ok_and(|exists| !exists) => Ok(BTreeMap::new()),
        text => {
            let text = text?;
            let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
            Ok(serde_json::from_slice(text)?)
        }
    }
}

impl Records {
    pub fn load(options: &Options, devices: &[PathBuf]) -> Result<Self> {
        let mut records = Self::default();
        for option in &options.record {
            // Both the path and the record may contain an equals sign, so match against the known
            // paths.
            let fitting = devices.iter().filter_map(|path| {
                let record = option.strip_prefix(path.to_str()?)?.strip_prefix('=')?;
                Some((path.clone(), record.to_owned()))
            });
            let found = fitting.min_by_key(|(_, record)| record.len());
            let (path, record) =
                found.with_context(|| format!("--record {option}: no --device has this path"))?;
            records.given.insert(path, record);
        }
        if let Some(file) = &options.record_file {
            let name = file.display();
            records.stored = read(file).map_err(|error| {
                anyhow!("{name}: cannot read the records ({error}): mend the file, or remove it")
            })?;
            records.file = Some(file.clone());
            let count = records.stored.len();
            let is_needed = |path: &_| devices.contains(path) && !records.given.contains_key(path);
            records.stored.retain(|path, _| is_needed(path));
            if records.stored.len() != count {
                records.save()?;
            }
        }
        Ok(records)
    }

    pub(super) fn get(&self, path: &Path) -> Option<Record> {
        let text = self.given.get(path).or(self.stored.get(path))?;
        Some(Record(text.clone()))
    }

    /// Stores a record for `path` if it has none yet. Does nothing without `--record-file`.
    pub(super) fn note(&mut self, path: &Path, node: &Node) {
        let is_due = self.file.is_some() && self.get(path).is_none();
        let Some(record) = is_due.then(|| Record::of(path, node)).flatten() else {
            return;
        };
        log::info!("{}: recorded as {record}", path.display());
        self.stored.insert(path.into(), record.0);
        if let Err(error) = self.save() {
            log::warn!("{error:#}");
        }
    }

    fn save(&self) -> Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        let write = || -> std::io::Result<()> {
            let file = std::path::absolute(file)?;
            let directory = file.parent().ok_or(ErrorKind::InvalidInput)?;
            std::fs::create_dir_all(directory)?;
            let mut new = tempfile::NamedTempFile::new_in(directory)?;
            writeln!(new, "{}", serde_json::to_string_pretty(&self.stored)?)?;
            new.as_file().sync_all()?;
            Ok(new.persist(&file).map(drop)?)
        };
        write().with_context(|| format!("{}: cannot write the records", file.display()))
    }
}
