// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tracks a guest's nodes, open files and mappings, and publishes each change in [`SharedStats`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use devfile_base::limits::{MAX_DESCRIPTORS, MAX_RUNS};
use devfile_protocol as wire;
use devfile_table::format::Op;
use devfile_table::model::{Call, Effect, Sharing};
use devfile_table::{Spec, Table};

use super::call_bytes::Target;
use super::names::{Ioctl, describes, operation_name};
use super::shared_stats::{SharedStats, text};
use crate::spec_registry::SpecRegistry;

#[derive(Clone, Copy)]
struct File {
    /// A copy, so that the file keeps its node's name after the node has been withdrawn.
    node: wire::Node,
    /// An ioctl has made the file. Its spec is then unknown, as the monitor does not walk ioctls.
    is_made: bool,
}

pub(crate) struct OpenObjects {
    spec_registry: Arc<SpecRegistry>,
    /// `None` once the session is closed, as the statistics then belong to the next session.
    stats: Option<&'static SharedStats>,
    /// The nodes and their numbers of open files, in the order of [`SharedStats::nodes`].
    nodes: Vec<(wire::Node, u64)>,
    held: BTreeSet<u32>,
    files: BTreeMap<u32, File>,
    /// The length of each mapping, by window and offset.
    mappings: BTreeMap<(u32, u64), u64>,
    mapped_bytes: u64,
}

fn name(node: &wire::Node) -> &str {
    wire::text(&node.name).unwrap_or_default()
}

/// Whether the spec lets this ioctl number reach the driver, for at least some arguments.
fn allows_ioctl(table: &Table, op: u16, cmd: u32) -> bool {
    let entry = table.entry(cmd).filter(|entry| describes(entry, op, cmd));
    let first = entry.and_then(|entry| table.code().get(usize::from(entry.start.get())));
    first.is_some_and(|first| first.op() != Some(Op::Refuse))
}

impl OpenObjects {
    pub(crate) fn new(spec_registry: Arc<SpecRegistry>, stats: &'static SharedStats) -> Self {
        stats.started.set(1);
        Self {
            spec_registry,
            stats: Some(stats),
            nodes: Vec::new(),
            held: BTreeSet::new(),
            files: BTreeMap::new(),
            mappings: BTreeMap::new(),
            mapped_bytes: 0,
        }
    }

    pub(crate) fn close(&mut self) {
        if let Some(stats) = self.stats.take() {
            stats.end_session();
        }
    }

    pub(crate) fn set_nodes(&mut self, nodes: impl Iterator<Item = (wire::Node, Sharing)>) {
        let (nodes, policies): (Vec<_>, Vec<_>) = nodes.unzip();
        let nodes = nodes.into_iter();
        let files_of = |id| {
            self.files
                .values()
                .filter(|file| file.node.id == id)
                .count()
        };
        self.nodes = Vec::from_iter(nodes.map(|node| (node, files_of(node.id) as u64)));
        let Some(stats) = self.stats else { return };
        for (index, slot) in stats.nodes.iter().enumerate() {
            let node = self.nodes.get(index).map(|(node, _)| node);
            let table = node.and_then(|node| self.spec_registry.table(node.spec as usize));
            slot.name.set(&text(node.map_or("", name)));
            slot.spec.set(&text(table.map_or("", Table::name)));
            let policy = policies.get(index).map_or("", |policy| policy.name());
            slot.sharing.set(&text(policy));
        }
        self.publish_counts();
        stats.serving.set(1);
    }

    pub(crate) fn set_held(&mut self, nodes: BTreeSet<u32>) {
        self.held = nodes;
        self.publish_counts();
    }

    fn publish_counts(&self) {
        let Some(stats) = self.stats else { return };
        for (slot, (node, files)) in stats.nodes.iter().zip(&self.nodes) {
            slot.held.set(self.held.contains(&node.id).into());
            slot.files.set(*files);
        }
        stats.files.set(self.files.len() as u64);
        stats.mappings.set(self.mappings.len() as u64);
        stats.mapped_bytes.set(self.mapped_bytes);
    }

    fn node(&self, id: u32) -> Option<&wire::Node> {
        let mut nodes = self.nodes.iter().map(|(node, _)| node);
        nodes.find(|node| node.id == id)
    }

    fn count_file(&mut self, file: &File, change: i64) {
        if let Some((_, files)) = self.nodes.iter_mut().find(|node| node.0.id == file.node.id) {
            *files = files.saturating_add_signed(change);
        }
        self.publish_counts();
    }

    /// The number of files is capped, because a hostile driver VM can claim that any number of
    /// opens have succeeded.
    fn add_file(&mut self, handle: u32, file: File) {
        self.release(handle);
        if self.files.len() < MAX_DESCRIPTORS {
            self.files.insert(handle, file);
            self.count_file(&file, 1);
        }
    }

    pub(crate) fn open(&mut self, handle: u32, id: u32) {
        // The node may have been withdrawn while it was being opened.
        let gone = wire::Node {
            id,
            spec: u32::MAX,
            name: text("?"),
        };
        let node = self.node(id).copied().unwrap_or(gone);
        let is_made = false;
        self.add_file(handle, File { node, is_made });
    }

    /// Adds a file that an ioctl on `maker` has made.
    pub(crate) fn add_made_file(&mut self, handle: u32, maker: u32) {
        if let Some(&File { node, .. }) = self.files.get(&maker) {
            let is_made = true;
            self.add_file(handle, File { node, is_made });
        }
    }

    pub(crate) fn release(&mut self, handle: u32) {
        if let Some(file) = self.files.remove(&handle) {
            self.count_file(&file, -1);
        }
    }

    pub(crate) fn map(&mut self, mmap: &wire::Mmap) {
        let place = (mmap.window, mmap.window_offset);
        if self.mappings.len() < MAX_RUNS {
            let old = self.mappings.insert(place, mmap.len).unwrap_or(0);
            self.mapped_bytes = self.mapped_bytes.wrapping_sub(old).wrapping_add(mmap.len);
            self.publish_counts();
        }
    }

    pub(crate) fn unmap(&mut self, munmap: &wire::Munmap) {
        if let Some(len) = self.mappings.remove(&(munmap.window, munmap.window_offset)) {
            self.mapped_bytes = self.mapped_bytes.wrapping_sub(len);
            self.publish_counts();
        }
    }

    pub(crate) fn node_name(&self, id: u32) -> Option<&str> {
        self.node(id).map(name)
    }

    /// The name of the node that a file came from.
    pub(crate) fn file_name(&self, handle: u32) -> Option<&str> {
        self.files.get(&handle).map(|file| name(&file.node))
    }

    /// The specs that the file may have: its node's, or all of them if its spec is unknown.
    fn specs_of(&self, handle: u32) -> impl Iterator<Item = &Spec> {
        let all = self.spec_registry.specs();
        let specs = match self.files.get(&handle) {
            Some(file) if !file.is_made => all.get(file.node.spec as usize),
            _ => None,
        };
        specs.map_or(all, std::slice::from_ref).iter()
    }

    /// Looks up an ioctl's name. If the file's own spec lacks the number, another class's may have
    /// it.
    pub(crate) fn ioctl(&self, header: &wire::Request, cmd: u32) -> Ioctl<'_> {
        let specs = self
            .specs_of(header.handle)
            .chain(self.spec_registry.specs());
        Ioctl::find(header.op, cmd, specs)
    }

    /// Whether the spec refuses the call, whatever its data.
    pub(crate) fn is_always_refused(&self, header: &wire::Request, target: Target) -> bool {
        let has = |table: &Table, flag| table.flags() & flag != 0;
        if let Target::Open(open) = target {
            let only_reads = open.flags & (wire::OPEN_READ | wire::OPEN_WRITE) == wire::OPEN_READ;
            let spec = self.node(open.node).map(|node| node.spec as usize);
            let table = spec.and_then(|spec| self.spec_registry.table(spec));
            return table.is_none_or(|table| has(table, devfile_table::READ_ONLY) && !only_reads);
        }
        let allows = |table| match (header.op, target) {
            (wire::OP_READ, _) => has(table, devfile_table::READ),
            (wire::OP_WRITE, _) => has(table, devfile_table::WRITE),
            (_, Target::Ioctl(cmd)) => allows_ioctl(table, header.op, cmd),
            (_, Target::Mmap(offset)) => {
                has(table, devfile_table::MMAP) && table.check_mmap(offset).is_ok()
            }
            _ => true,
        };
        !self.specs_of(header.handle).map(Spec::table).any(allows)
    }

    /// Whether the spec says that making the call twice does no harm.
    pub(crate) fn is_repeatable(&self, header: &wire::Request, target: Target) -> bool {
        let call = match (header.op, target) {
            (wire::OP_WRITE, _) => Call::Write,
            (wire::OP_FSYNC, _) => Call::Fsync,
            (wire::OP_IOCTL, Target::Ioctl(cmd)) => Call::Ioctl(cmd),
            _ => return false,
        };
        self.specs_of(header.handle).all(|spec| {
            let mut rules = spec.model().rules_for(call);
            rules.any(|rule| rule.effect == Effect::Repeatable)
        })
    }

    /// Counts a refused call, in the slot of an equal refusal or else in the least recent slot.
    pub(crate) fn refuse(&mut self, header: &wire::Request, target: Target, result: i64) {
        let Some(stats) = self.stats else { return };
        let node = match target {
            Target::Open(open) => self.node_name(open.node),
            _ => self.file_name(header.handle),
        };
        let node = text(node.unwrap_or_default());
        let operation = operation_name(header.op);
        let call = match target {
            Target::Ioctl(cmd) => text(format_args!("{operation} {}", self.ioctl(header, cmd))),
            _ => text(operation),
        };
        let errno = result.unsigned_abs();

        let same = stats.refusals.iter().find(|slot| {
            slot.errno.get() == errno && slot.call.bytes() == call && slot.node.bytes() == node
        });
        let slot = same.or_else(|| {
            let oldest = stats.refusals.iter().min_by_key(|slot| slot.last.get())?;
            oldest.count.set(0);
            oldest.node.set(&node);
            oldest.call.set(&call);
            oldest.errno.set(errno);
            Some(oldest)
        });
        stats.refused.add(1);
        if let Some(slot) = slot {
            slot.count.add(1);
            slot.last.set(stats.refused.get());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open_objects() -> (OpenObjects, &'static SharedStats) {
        let (spec_registry, stats) = (
            SpecRegistry::new(devfile_spec::builtin(), Vec::new()),
            SharedStats::private(),
        );
        (OpenObjects::new(Arc::new(spec_registry), stats), stats)
    }

    #[test]
    fn a_driver_vm_cannot_make_it_grow_without_end() {
        let (mut open_objects, stats) = open_objects();
        (0..100_000).for_each(|handle| open_objects.open(handle, 0));
        assert_eq!(stats.files.get(), MAX_DESCRIPTORS as u64);
    }

    #[test]
    fn a_call_that_outlives_its_session_leaves_the_board_alone() {
        let (mut open_objects, stats) = open_objects();
        open_objects.close();
        open_objects.open(1, 0);
        assert_eq!(stats.files.get(), 0);
    }

    #[test]
    fn a_recurring_refusal_outlasts_a_flood_of_others() {
        let (mut open_objects, stats) = open_objects();
        let ioctl = wire::Request {
            op: wire::OP_IOCTL,
            ..Default::default()
        };
        for cmd in 0xee00..0xef00 {
            open_objects.refuse(&ioctl, Target::Ioctl(libc::TIOCSTI.try_into().unwrap()), -1);
            open_objects.refuse(&ioctl, Target::Ioctl(cmd), -25);
        }
        let count_of = |call| {
            let slot = stats.refusals.iter().find(|slot| slot.call.get() == call);
            slot.map(|slot| slot.count.get())
        };
        assert_eq!(count_of("ioctl TIOCSTI"), Some(256));
        assert_eq!(count_of("ioctl _IOC(_IOC_NONE, 0xee, 0xff, 0x0)"), Some(1));
        assert_eq!(stats.refused.get(), 512);
    }
}
