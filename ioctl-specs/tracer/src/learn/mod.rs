// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Drafts a spec from traces.
//!
//! `buffer_tree` finds the buffers of each call, `ioctl` derives one rule from all the calls with
//! the same number, and `emit` writes the rules into spec files. Whatever the traces leave
//! uncertain is refused, or marked with a `# CHECK` comment.

mod buffer_tree;
mod emit;
mod ioctl;
mod length;
mod structs;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use devfile_table::format::is_name;
use itertools::Itertools;

use crate::trace::{Call, FileId, Node, Operation, Record};
use emit::DraftWriter;

/// A file to write.
pub struct Draft {
    pub path: PathBuf,
    pub text: String,
    pub summary: String,
}

/// The traced operations on the files that one spec describes.
#[derive(Default)]
struct Usage {
    operations: BTreeSet<Operation>,
    calls: BTreeMap<u32, Vec<Call>>,
    /// For each ioctl that creates descriptors, the index in `Learner::usages` for those
    /// descriptors.
    makes: BTreeMap<u32, usize>,
}

#[derive(Default)]
pub struct Learner {
    wanted: Option<String>,
    /// The nodes by name, each with its index in `usages`.
    nodes: BTreeMap<String, (Node, usize)>,
    files: HashMap<FileId, usize>,
    usages: Vec<Usage>,
    lost: u64,
}

impl Learner {
    /// `wanted` is the kernel's name for the node.
    pub fn new(wanted: Option<String>) -> Self {
        Self {
            wanted,
            ..Self::default()
        }
    }

    pub fn take(&mut self, record: Record) {
        let next = self.usages.len();
        match record {
            Record::Open(file, node) => {
                let entry = self.nodes.entry(node.name.clone());
                let usage = entry.or_insert((node, next)).1;
                self.assign(file, usage);
            }
            Record::Use(file, operation) => {
                if let Some(&usage) = self.files.get(&file) {
                    self.usages[usage].operations.insert(operation);
                }
            }
            // Learn only the 64-bit ABI. A guest's 32-bit callers may use only calls with the same
            // layout.
            Record::Ioctl(call) if call.compat => {}
            Record::Ioctl(call) => {
                let Some(&usage) = self.files.get(&call.file) else {
                    return;
                };
                for (_, file) in &call.made {
                    let made = *self.usages[usage].makes.entry(call.cmd).or_insert(next);
                    self.assign(*file, made);
                }
                let calls = &mut self.usages[usage].calls;
                calls.entry(call.cmd).or_default().push(call);
            }
            Record::End { lost, .. } => {
                self.lost += lost;
                self.files.clear();
            }
        }
    }

    fn assign(&mut self, file: FileId, usage: usize) {
        self.usages
            .resize_with(self.usages.len().max(usage + 1), Usage::default);
        self.files.insert(file, usage);
    }

    /// Returns the spec for `output`, a spec for each kind of descriptor that its ioctls create,
    /// and a header for the numbers and structs that `includes` do not define.
    pub fn draft(&self, includes: &[String], output: &Path) -> Result<Vec<Draft>> {
        ensure!(
            self.lost == 0,
            "the tracer lost events: trace the program again"
        );
        let name = output
            .file_stem()
            .and_then(|stem| stem.to_str())
            .filter(|stem| is_name(stem));
        let name = name.with_context(|| {
            format!(
                "{}: the spec takes its file's name: use up to 31 letters, digits, `_` and `-`",
                output.display()
            )
        })?;
        let (node, usage) = self.node()?;
        DraftWriter::new(&self.usages, includes, output, name)?.write(node, *usage)
    }

    fn node(&self) -> Result<&(Node, usize)> {
        let names = self.nodes.keys().join(", ");
        ensure!(
            !self.nodes.is_empty(),
            "the program used no node while it was traced: check --device"
        );
        if let Some(wanted) = &self.wanted {
            let found = self.nodes.get(wanted);
            return found.with_context(|| format!("the traces have no node {wanted}, but {names}"));
        }
        let shipped = devfile_spec::builtin();
        let is_wanted =
            |(it, _): &&(Node, usize)| it.named || !shipped.iter().any(|spec| it.matches(spec));
        match self.nodes.values().filter(is_wanted).collect_vec()[..] {
            [only] => Ok(only),
            _ => bail!("name one of the traces' nodes with --device: {names}"),
        }
    }
}
