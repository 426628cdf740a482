// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Observes a guest's calls, for `status` and `--trace`.
//!
//! The monitor sees only the bytes of requests and replies, so the engine on the host and the relay
//! can both use it. Those bytes may come from a hostile VM. The monitor affects a call in only one
//! way: after an engine has crashed, the relay asks it whether the call may be sent again.

mod call_bytes;
mod format;
pub mod histogram;
mod names;
mod open_objects;
mod service;
pub mod shared_stats;
#[cfg(test)]
mod tests;
mod trace;

use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use devfile_base::limits::MAX_SPOOL;
use devfile_base::sys::{Locked, kvm, negated};
use devfile_protocol as wire;
use devfile_table::model::Sharing;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

pub use self::call_bytes::{CallBytes, Part};
pub use self::names::{OPERATIONS, errno_name};
use self::open_objects::OpenObjects;
pub use self::service::Monitored;
use self::shared_stats::{Operation, SharedStats};
pub use self::trace::TraceLine;
use self::trace::{TracedCall, Tracer};
use crate::spec_registry::SpecRegistry;

/// This many calls of each operation are all timed, so that a rare operation has percentiles too.
const ALWAYS_TIMED: u64 = 1024;

/// After those, one call in `1 << SAMPLE_SHIFT` is timed, because reading the clock twice would
/// measurably slow a polled call.
const SAMPLE_SHIFT: u32 = 5;

/// The monitor's settings, which the supervisor passes to a worker.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Config {
    /// The file of the [`SharedStats`].
    pub stats: RawFd,
    /// If set, calls are traced, with this many bytes of each payload.
    pub trace: Option<usize>,
}

/// These are globals because a process has one of each, as it has one log.
static SHARED_STATS: OnceLock<&SharedStats> = OnceLock::new();
static TRACER: OnceLock<Tracer> = OnceLock::new();

/// Sets up the monitor in a worker, which must be ready to start threads. Without this, calls are
/// counted in private memory that `status` does not see.
pub fn init(config: Option<Config>) -> anyhow::Result<()> {
    let Some(config) = config else { return Ok(()) };
    let stats = SharedStats::adopt(config.stats)?;
    SHARED_STATS.get_or_init(|| stats);
    if let Some(payload) = config.trace {
        TRACER.get_or_init(|| Tracer::new(payload)).start()?;
    }
    Ok(())
}

fn shared_stats() -> &'static SharedStats {
    SHARED_STATS.get_or_init(SharedStats::private)
}

/// Records that a QEMU has connected or disconnected. `feature` is its device's feature bit, which
/// tells the guest from the driver VM.
pub fn set_connected(feature: u32, connected: bool) {
    let gauge = match feature {
        wire::F_LINK => &shared_stats().driver_vm_connected,
        _ => &shared_stats().guest_connected,
    };
    gauge.set(connected.into());
}

pub fn is_tracing() -> bool {
    TRACER.get().is_some()
}

/// Records KVM's counters, or that it no longer carries the guest's calls.
pub fn set_kvm(stats: Option<&kvm::Stats>) {
    let values: [u64; shared_stats::KVM_COUNTERS] =
        zerocopy::transmute!(stats.copied().unwrap_or_default());
    for (counter, value) in shared_stats().kvm.iter().zip(values) {
        counter.set(value);
    }
    shared_stats().through_kvm.set(stats.is_some().into());
}

/// A call's result, and whether it came from the real driver.
#[derive(Clone, Copy)]
pub enum Outcome {
    /// The call reached the driver.
    Replayed(i64),
    /// The call never reached the driver.
    Refused(Errno),
    /// The call may or may not have reached the driver, as with any reply from a driver VM. A
    /// failure counts as a refusal if the spec never allows the call.
    Opaque(i64),
}

/// A call in flight. Dropping it counts the call as ended.
pub struct Call {
    header: wire::Request,
    counters: &'static Operation,
    /// For a call that is timed: when it began, and its weight in the histogram.
    sample: Option<(Instant, u64)>,
    traced: Option<TracedCall>,
}

impl Drop for Call {
    fn drop(&mut self) {
        self.counters.ended.add(1);
    }
}

/// If the call with this sequence number is to be timed, returns how many calls it represents.
fn sample_weight(number: u64) -> Option<u64> {
    // Hash the number: timing every nth call could always pick the same call of a program's loop.
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    if number < ALWAYS_TIMED {
        return Some(1);
    }
    (number.wrapping_mul(GOLDEN_RATIO).leading_zeros() >= SAMPLE_SHIFT).then_some(1 << SAMPLE_SHIFT)
}

/// Watches one guest from one reset to the next.
pub struct Monitor {
    stats: &'static SharedStats,
    tracer: Option<&'static Tracer>,
    open_objects: Mutex<OpenObjects>,
}

impl Monitor {
    pub fn new(spec_registry: Arc<SpecRegistry>) -> Arc<Self> {
        Arc::new(Self {
            stats: shared_stats(),
            tracer: TRACER.get(),
            open_objects: Mutex::new(OpenObjects::new(spec_registry, shared_stats())),
        })
    }

    /// For the fuzz targets: a monitor that describes each call, whether or not the process traces.
    pub fn tracing(spec_registry: Arc<SpecRegistry>) -> Self {
        static OWN: OnceLock<Tracer> = OnceLock::new();
        Self {
            stats: shared_stats(),
            tracer: Some(OWN.get_or_init(|| Tracer::new(32))),
            open_objects: Mutex::new(OpenObjects::new(spec_registry, shared_stats())),
        }
    }

    pub fn set_nodes(&self, nodes: impl Iterator<Item = (wire::Node, Sharing)>) {
        self.open_objects.locked().set_nodes(nodes);
    }

    /// Records the ids of the nodes that this guest holds, and that no other guest can use now.
    pub fn set_held(&self, nodes: BTreeSet<u32>) {
        self.open_objects.locked().set_held(nodes);
    }

    /// Ends the session: clears the guest's files and mappings from the statistics, and ignores
    /// those of calls that end later.
    pub fn close(&self) {
        self.open_objects.locked().close();
    }

    /// Counts the start of a call. Returns `None` for requests that no program causes, such as the
    /// guest driver's listing of nodes.
    pub fn begin(&self, header: wire::Request, bytes: &mut dyn CallBytes) -> Option<Call> {
        let counters = &self.stats.operations[names::operation_index(header.op)?];
        let number = counters.started.0.fetch_add(1, Relaxed);
        let traced = self.tracer.map(|tracer| {
            let call = format::call(&self.open_objects, &header, bytes, tracer.payload, None);
            tracer.begin(header.thread, call)
        });
        Some(Call {
            header,
            counters,
            sample: sample_weight(number).map(|weight| (Instant::now(), weight)),
            traced,
        })
    }

    /// Counts the end of a call. Call it before the guest gets the reply, so that the monitor sees
    /// this call end before any call that depends on it begins.
    pub fn end(&self, mut call: Call, bytes: &mut dyn CallBytes, outcome: Outcome) -> TraceLine {
        let Call {
            header, counters, ..
        } = call;
        if let Some((began, weight)) = call.sample {
            counters.latency.record(began.elapsed(), weight);
        }
        let (result, refused) = match outcome {
            Outcome::Replayed(result) => (result, false),
            Outcome::Refused(errno) => (negated(errno), true),
            Outcome::Opaque(result) => {
                (result, result < 0 && self.is_always_refused(&header, bytes))
            }
        };
        let line = call.traced.take().map(|traced| {
            traced.end(refused, |payload| {
                format::call(&self.open_objects, &header, bytes, payload, Some(result))
            })
        });
        match u64::try_from(result) {
            Ok(len) if matches!(header.op, wire::OP_READ | wire::OP_WRITE) => {
                counters.bytes.add(len.min(MAX_SPOOL.into()));
            }
            Ok(_) => _ = self.record_success(&header, bytes),
            Err(_) => counters.failed.add(1),
        }
        if refused {
            let target = bytes.target(&header);
            self.open_objects.locked().refuse(&header, target, result);
        }
        line.unwrap_or_default()
    }

    pub fn is_repeatable(&self, header: &wire::Request, bytes: &mut dyn CallBytes) -> bool {
        let target = bytes.target(header);
        self.open_objects.locked().is_repeatable(header, target)
    }

    fn is_always_refused(&self, header: &wire::Request, bytes: &mut dyn CallBytes) -> bool {
        let target = bytes.target(header);
        self.open_objects.locked().is_always_refused(header, target)
    }

    /// Records the files and mappings that a successful call has made or removed. Each arm reads
    /// the peer's memory before it locks `open_objects`, as a read can wait for a paused VM.
    fn record_success(&self, header: &wire::Request, bytes: &mut dyn CallBytes) -> Option<()> {
        match header.op {
            wire::OP_OPEN => {
                let open: wire::Open = bytes.body()?;
                self.open_objects.locked().open(header.handle, open.node);
            }
            wire::OP_RELEASE => self.open_objects.locked().release(header.handle),
            wire::OP_IOCTL | wire::OP_COMMAND => {
                let ioctl: wire::Ioctl = bytes.body()?;
                bytes.for_each_made(&ioctl, |made| {
                    self.open_objects
                        .locked()
                        .add_made_file(made, header.handle);
                });
            }
            wire::OP_MMAP => {
                let mmap = bytes.body()?;
                self.open_objects.locked().map(&mmap);
            }
            wire::OP_MUNMAP => {
                let munmap = bytes.body()?;
                self.open_objects.locked().unmap(&munmap);
            }
            _ => {}
        }
        Some(())
    }
}
