// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Checks specs against a trace, and formats the findings.

mod check;
mod walk;

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use devfile_spec::Spec;
use devfile_table::{MMAP, READ, WRITE};

use crate::trace::{Call, FileId, Node, Operation, Record};
use check::FileState;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// The spec is wrong, or lacks what the program needs.
    Error,
    /// A program in a guest may see different results than the traced program did.
    Warning,
    /// The spec differs from the driver on purpose, or the difference is harmless.
    Note,
}

/// Calls with the same `problem` are reported once, with the `detail` of the first.
struct Finding {
    level: Level,
    problem: &'static str,
    detail: String,
}

/// A finding's level, spec, operation and problem.
type FindingKey = (Level, String, String, &'static str);

#[derive(Default)]
pub struct Verifier {
    /// The user's specs, followed by the shipped specs.
    specs: Vec<Spec>,
    /// If the user gave just one spec for nodes, its index. It applies to any node that the user
    /// named and that no spec matches.
    fallback: Option<usize>,
    /// The names of the user's specs for nodes. Verification fails unless the trace has a call for
    /// each.
    wanted: Vec<String>,
    /// Names for ioctls that a spec lacks, by the spec's index and the ioctl number.
    names: HashMap<(usize, u32), String>,
    files: HashMap<FileId, File>,
    findings: BTreeMap<FindingKey, (String, u64)>,
    /// Keyed by the spec's name.
    stats: BTreeMap<String, SpecStats>,
    /// The count of ioctls on each node that has no spec.
    unmatched: BTreeMap<String, u64>,
    lost: u64,
    program_failed: bool,
}

enum File {
    Known(usize, FileState),
    Unmatched(String),
}

#[derive(Default)]
struct SpecStats {
    calls: BTreeMap<u32, u64>,
    accesses: usize,
    descriptors: usize,
}

impl Verifier {
    /// The verifier chooses each node's spec as the daemon does, among `own` and the shipped specs.
    pub fn new(own: Vec<Spec>) -> Self {
        let is_kind = |name: &str| {
            own.iter()
                .any(|spec| spec.table().kinds().any(|kind| kind == name))
        };
        let tops: Vec<_> = (0..own.len())
            .filter(|&id| !is_kind(own[id].table().name()))
            .collect();
        Self {
            fallback: (tops.len() == 1).then(|| tops[0]),
            wanted: tops
                .iter()
                .map(|&id| own[id].table().name().into())
                .collect(),
            specs: [own, devfile_spec::builtin()].concat(),
            ..Self::default()
        }
    }

    /// Records the name of the ioctl `cmd` in the headers of the user's spec at index `spec`, for
    /// use in findings.
    pub fn name(&mut self, spec: usize, cmd: u32, name: String) {
        self.names.entry((spec, cmd)).or_insert(name);
    }

    pub fn take(&mut self, record: &Record) {
        match record {
            Record::Open(id, node) => _ = self.files.insert(*id, self.open(node)),
            Record::Use(id, operation) => self.use_file(*id, *operation),
            Record::Ioctl(call) => self.ioctl(call),
            Record::End { lost, failed } => {
                self.program_failed |= failed;
                self.lost += lost;
                self.files.clear();
            }
        }
    }

    /// Whether there are no errors and the trace is complete. A trace with nothing to verify does
    /// not pass.
    pub fn passed(&self) -> bool {
        let is_whole = self.lost == 0 && !self.program_failed;
        let exercised_all = !self.stats.is_empty() && self.unexercised().next().is_none();
        let has_errors = self.findings.keys().any(|key| key.0 == Level::Error);
        !has_errors && is_whole && exercised_all
    }

    fn unexercised(&self) -> impl Iterator<Item = &String> {
        let wanted = self.wanted.iter();
        wanted.filter(|name| !self.stats.contains_key(*name))
    }

    fn open(&self, node: &Node) -> File {
        let matching = self.specs.iter().position(|spec| node.matches(spec));
        match matching.or(self.fallback.filter(|_| node.named)) {
            Some(spec) => File::Known(spec, FileState::default()),
            None => File::Unmatched(node.name.clone()),
        }
    }

    fn use_file(&mut self, id: FileId, operation: Operation) {
        let Some(&File::Known(spec, _)) = self.files.get(&id) else {
            return;
        };
        let flag = match operation {
            Operation::Read => READ,
            Operation::Write => WRITE,
            Operation::Mmap => MMAP,
        };
        if self.specs[spec].table().flags() & flag == 0 {
            let problem = "the program used it, and the spec does not allow it";
            let finding = Finding {
                level: Level::Warning,
                problem,
                detail: String::new(),
            };
            self.report(spec, operation.name().into(), finding);
        }
    }

    fn ioctl(&mut self, call: &Call) {
        let (id, state) = match self.files.get_mut(&call.file) {
            Some(File::Known(id, state)) => (*id, state),
            Some(File::Unmatched(name)) => {
                return *self.unmatched.entry(name.clone()).or_default() += 1;
            }
            None => return,
        };
        let table = self.specs[id].table().clone();
        let stats = self.stats.entry(table.name().into()).or_default();
        *stats.calls.entry(call.cmd).or_default() += 1;
        stats.accesses += call.accesses.len();
        stats.descriptors += call.taken.len() + call.made.len();

        let outcome = check::check_call(&table, state, call);
        for (file, kind) in outcome.made {
            let is_kind = |spec: &Spec| spec.table().name() == kind;
            let made = match self.specs.iter().position(is_kind) {
                Some(spec) => File::Known(spec, FileState::default()),
                None => File::Unmatched(format!("a descriptor of kind {kind}")),
            };
            self.files.entry(file).or_insert(made);
        }
        for finding in outcome.findings {
            let entry = table.entries().iter().position(|it| it.covers(call.cmd));
            let name = entry.and_then(|entry| self.specs[id].ioctl_names().get(entry));
            let name = name.or(self.names.get(&(id, call.cmd))).cloned();
            let name = name.unwrap_or_else(|| format_ioctl_number(call.cmd));
            self.report(id, name, finding);
        }
    }

    fn report(&mut self, spec: usize, operation: String, finding: Finding) {
        let spec = self.specs[spec].table().name().into();
        let key = (finding.level, spec, operation, finding.problem);
        self.findings.entry(key).or_insert((finding.detail, 0)).1 += 1;
    }
}

/// Formats an ioctl number as the `_IO()` or `_IOC()` expression that a header would use.
pub(crate) fn format_ioctl_number(cmd: u32) -> String {
    let [nr, kind, ..] = cmd.to_le_bytes();
    let kind = match kind {
        letter if letter.is_ascii_alphanumeric() => format!("'{}'", char::from(letter)),
        other => format!("{other:#04x}"),
    };
    let size = devfile_table::format::ioc_size(cmd);
    let dir = [
        "_IOC_NONE",
        "_IOC_WRITE",
        "_IOC_READ",
        "_IOC_READ | _IOC_WRITE",
    ][(cmd >> 30) as usize];
    match cmd >> 16 {
        0 => format!("_IO({kind}, {nr:#04x})"),
        _ => format!("_IOC({dir}, {kind}, {nr:#04x}, {size})"),
    }
}

pub(crate) fn plural(count: impl TryInto<u64>, one: &str, many: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {one}"),
        count => format!("{count} {many}"),
    }
}

impl fmt::Display for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((level, spec, operation, problem), (detail, count)) in &self.findings {
            let level = format!("{level:?}").to_lowercase();
            let colon = if detail.is_empty() { "" } else { ": " };
            let count = plural(*count, "time", "times");
            writeln!(
                f,
                "{level}: {spec}: {operation}: {problem}{colon}{detail} ({count})"
            )?;
        }
        for (name, count) in &self.unmatched {
            let count = plural(*count, "call", "calls");
            writeln!(
                f,
                "note: {name}: no spec matches it, so not verified: {count}"
            )?;
        }
        for (spec, stats) in &self.stats {
            writeln!(
                f,
                "{spec}: {} of {}, with {} and {}",
                plural(stats.calls.values().sum::<u64>(), "call", "calls"),
                plural(stats.calls.len(), "ioctl", "ioctls"),
                plural(stats.accesses, "access", "accesses"),
                plural(stats.descriptors, "descriptor", "descriptors"),
            )?;
        }
        if self.lost != 0 {
            let lost = self.lost;
            writeln!(
                f,
                "error: the tracer lost {lost} events: trace less at a time, on a quiet machine"
            )?;
        }
        if self.stats.is_empty() {
            writeln!(
                f,
                "error: no ioctl was made on a node with a spec: check --device, --spec and its `match` line"
            )?;
        }
        for name in self.unexercised().filter(|_| !self.stats.is_empty()) {
            writeln!(
                f,
                "error: {name}: no ioctl was made on a node with this spec: check --device and its `match` line"
            )?;
        }
        if self.program_failed {
            writeln!(
                f,
                "error: the program failed, so it may have left calls out"
            )?;
        }
        match self.passed() {
            true => writeln!(f, "verified"),
            false => writeln!(f, "not verified"),
        }
    }
}
