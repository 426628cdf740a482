// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A daemon's state at one moment, as its status socket sends it and `--json` prints it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use devfile_base::sys::kvm;
use devfile_control::monitor::histogram::Histogram;
use devfile_control::monitor::shared_stats::SharedStats;
use devfile_control::monitor::{OPERATIONS, errno_name, shared_stats};
use devfile_ipc::arbiter::GuestPriority;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub socket: PathBuf,
    pub version: String,
    pub pid: u32,
    pub uptime_seconds: f64,
    pub worker_failures: u64,
    pub role: Role,
    /// Whether any guest's link is connected. `None` unless the daemon is a relay.
    pub driver_vm_connected: Option<bool>,
    /// One entry for each guest, connected or not, in the order in which they were added.
    pub seats: Vec<GuestSummary>,
    /// The guests that are connected.
    pub guests: Vec<Guest>,
    /// The operations that have occurred, summed over all guests.
    pub operations: Vec<Operation>,
    pub refused: u64,
    /// Grouped by guest, and within a guest the most recent first.
    pub refusals: Vec<Refusal>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Host,
    Relay,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    NoDriver,
    NoEngine,
    Running,
}

/// What the supervisor has for one guest, from which a snapshot is read.
pub struct GuestSource<'a> {
    pub socket: Option<&'a Path>,
    pub priority: GuestPriority,
    pub shared_stats: &'a SharedStats,
}

#[derive(Serialize, Deserialize)]
pub struct GuestSummary {
    /// Empty for a socket that has no path.
    pub socket: String,
    pub connected: bool,
    pub weight: u32,
    pub foreground: bool,
    pub calls: u64,
    /// The nodes that no other guest can use now.
    pub holds: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Guest {
    /// The same as [`GuestSummary::socket`].
    pub socket: String,
    pub state: State,
    pub open_files: u64,
    pub mappings: u64,
    pub mapped_bytes: u64,
    pub nodes: Vec<Node>,
    /// Set while the calls go through KVM. The daemon then sees only those that map memory.
    pub kvm: Option<kvm::Stats>,
}

#[derive(Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub spec: String,
    pub sharing: String,
    pub open_files: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Operation {
    pub name: String,
    pub calls: u64,
    /// A rate needs two snapshots, so the daemon sends `None` and the client fills it in.
    pub per_second: Option<f64>,
    pub in_flight: u64,
    pub failed: u64,
    pub bytes: u64,
    pub latency_us: Option<Latency>,
}

#[derive(Serialize, Deserialize)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Refusal {
    pub node: String,
    pub call: String,
    pub error: String,
    pub count: u64,
}

/// Saturates, because a worker can set a counter to any value.
fn total(counts: impl Iterator<Item = u64>) -> u64 {
    counts.fold(0, u64::saturating_add)
}

impl GuestSource<'_> {
    fn name(&self) -> String {
        let name = self.socket.map(|path| path.display().to_string());
        name.unwrap_or_default()
    }

    fn is_connected(&self) -> bool {
        self.shared_stats.guest_connected.get() != 0
    }

    fn report(&self) -> GuestSummary {
        let stats = self.shared_stats;
        let held = stats.nodes.iter().filter(|node| node.held.get() != 0);
        let names = held.map(|node| node.name.get());
        GuestSummary {
            socket: self.name(),
            connected: self.is_connected(),
            weight: self.priority.weight,
            foreground: self.priority.foreground,
            calls: total(stats.operations.iter().map(|it| it.started.get())),
            holds: names.filter(|name| !name.is_empty()).collect(),
        }
    }
}

impl Guest {
    fn read(source: &GuestSource) -> Self {
        let shared_stats = source.shared_stats;
        let node = |node: &shared_stats::Node| Node {
            name: node.name.get(),
            spec: node.spec.get(),
            sharing: node.sharing.get(),
            open_files: node.files.get(),
        };
        let nodes = shared_stats.nodes.iter().map(node);
        Self {
            socket: source.name(),
            state: match (shared_stats.started.get(), shared_stats.serving.get()) {
                (0, _) => State::NoDriver,
                (_, 0) => State::NoEngine,
                _ => State::Running,
            },
            open_files: shared_stats.files.get(),
            mappings: shared_stats.mappings.get(),
            mapped_bytes: shared_stats.mapped_bytes.get(),
            nodes: nodes.filter(|node| !node.name.is_empty()).collect(),
            kvm: (shared_stats.through_kvm.get() != 0).then(|| {
                zerocopy::transmute!(shared_stats.kvm.each_ref().map(shared_stats::Counter::get))
            }),
        }
    }
}

impl Operation {
    fn read(name: &str, guests: &[&shared_stats::Operation]) -> Self {
        let sum = |of: fn(&shared_stats::Operation) -> u64| total(guests.iter().map(|it| of(it)));
        let (calls, ended) = (sum(|it| it.started.get()), sum(|it| it.ended.get()));
        let latencies = Vec::from_iter(guests.iter().map(|it| &it.latency));
        let percentiles = Histogram::percentiles(&latencies, [50, 90, 99]);
        let latency_us = percentiles.map(|times| {
            let [p50, p90, p99] = times.map(|time| time.as_nanos() as f64 / 1000.0);
            Latency { p50, p90, p99 }
        });
        Self {
            name: name.into(),
            calls,
            per_second: None,
            in_flight: calls.saturating_sub(ended),
            failed: sum(|it| it.failed.get()),
            bytes: sum(|it| it.bytes.get()),
            latency_us,
        }
    }
}

fn refusals(shared_stats: &SharedStats) -> Vec<Refusal> {
    // Read each sort key once: a key that changed during the sort could make the sort panic.
    let slots = shared_stats.refusals.iter();
    let mut slots = Vec::from_iter(slots.map(|slot| (slot.last.get(), slot)));
    slots.retain(|(last, _)| *last != 0);
    slots.sort_by_key(|(last, _)| std::cmp::Reverse(*last));
    let read = |(_, slot): (_, &shared_stats::Refusal)| Refusal {
        node: slot.node.get(),
        call: slot.call.get(),
        error: errno_name(slot.errno.get()),
        count: slot.count.get(),
    };
    slots.into_iter().map(read).collect()
}

impl Snapshot {
    /// Workers write the shared statistics, which may therefore hold anything, and change while
    /// they are read.
    pub fn read(
        guests: &[GuestSource],
        role: Role,
        uptime: Duration,
        worker_failures: u64,
    ) -> Self {
        let all_stats = || guests.iter().map(|guest| guest.shared_stats);
        let operations = OPERATIONS.iter().enumerate().map(|(index, (_, name))| {
            let counters = Vec::from_iter(all_stats().map(|it| &it.operations[index]));
            Operation::read(name, &counters)
        });
        let connected = guests.iter().filter(|it| it.is_connected());
        Self {
            socket: PathBuf::new(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: uptime.as_secs_f64(),
            worker_failures,
            role,
            driver_vm_connected: (role == Role::Relay).then(|| {
                all_stats().any(|shared_stats| shared_stats.driver_vm_connected.get() != 0)
            }),
            seats: guests.iter().map(GuestSource::report).collect(),
            guests: connected.map(Guest::read).collect(),
            operations: operations.filter(|operation| operation.calls > 0).collect(),
            refused: total(all_stats().map(|shared_stats| shared_stats.refused.get())),
            refusals: all_stats().flat_map(refusals).collect(),
        }
    }

    /// Compares sockets as well as process ids, since daemons in different containers can have the
    /// same process id.
    pub fn is_of_same_daemon(&self, other: &Self) -> bool {
        let sockets = |it: &Self| Vec::from_iter(it.seats.iter().map(|guest| guest.socket.clone()));
        self.pid == other.pid && self.seats.len() > 1 && sockets(self) == sockets(other)
    }

    pub fn add_rates_since(&mut self, earlier: &Self) {
        let seconds = self.uptime_seconds - earlier.uptime_seconds;
        if self.pid != earlier.pid || seconds <= 0.0 {
            return;
        }
        for operation in &mut self.operations {
            let mut before = earlier.operations.iter();
            let before = before.find(|before| before.name == operation.name);
            let before = before.map_or(0, |before| before.calls);
            let calls = operation.calls.saturating_sub(before);
            operation.per_second = Some(calls as f64 / seconds);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alone(shared_stats: &SharedStats) -> [GuestSource<'_>; 1] {
        let priority = GuestPriority {
            guest: 0,
            weight: 1,
            foreground: true,
        };
        let socket = None;
        [GuestSource {
            socket,
            priority,
            shared_stats,
        }]
    }

    #[test]
    fn a_rate_is_the_calls_between_two_snapshots_over_their_time() {
        let shared_stats = SharedStats::private();
        let read = |seconds| {
            Snapshot::read(
                &alone(shared_stats),
                Role::Host,
                Duration::from_secs(seconds),
                0,
            )
        };
        shared_stats.operations[0].started.set(100);
        let earlier = read(10);
        shared_stats.operations[0].started.set(160);
        shared_stats.operations[1].started.set(5);
        let mut later = read(12);
        later.add_rates_since(&earlier);
        let rates = later
            .operations
            .iter()
            .map(|operation| operation.per_second);
        assert_eq!(Vec::from_iter(rates), [Some(30.0), Some(2.5)]);
    }
}
