// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Formats a snapshot as text.

use std::io::{self, Write};

use crate::cmd::output::{LEFT, RIGHT, write_table};
use crate::supervisor::status::snapshot::{Guest, Operation, Role, Snapshot, State};

fn time(microseconds: f64) -> String {
    match microseconds {
        ..1e3 => format!("{microseconds:.1}us"),
        ..1e6 => format!("{:.1}ms", microseconds / 1e3),
        _ => format!("{:.1}s", microseconds / 1e6),
    }
}

fn uptime(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.0} h", seconds / 3600.0),
    }
}

fn or_dash(text: Option<String>) -> String {
    text.filter(|text| !text.is_empty()).unwrap_or("-".into())
}

pub fn write(out: &mut dyn Write, snapshot: &Snapshot) -> io::Result<()> {
    let role = match snapshot.role {
        Role::Host => "host placement",
        Role::Relay => "relay",
    };
    let (socket, pid) = (snapshot.socket.display(), snapshot.pid);
    let uptime = uptime(snapshot.uptime_seconds);
    writeln!(out, "{socket}: {role}, process {pid}, up {uptime}")?;
    if snapshot.worker_failures > 0 {
        let failures = snapshot.worker_failures;
        writeln!(out, "Worker failures: {failures} (the log says why)")?;
    }
    match snapshot.driver_vm_connected {
        Some(true) => writeln!(out, "Driver VM: connected")?,
        Some(false) => writeln!(out, "Driver VM: no QEMU is connected")?,
        None => {}
    }
    if snapshot.seats.len() > 1 {
        write_summaries(out, snapshot)?;
    } else if snapshot.guests.is_empty() {
        writeln!(out, "Guest: no QEMU is connected")?;
    }
    for guest in &snapshot.guests {
        match snapshot.seats.len() {
            ..=1 => write!(out, "Guest: ")?,
            _ => write!(out, "\nGuest {}: ", guest.socket)?,
        }
        write_guest(out, guest)?;
    }
    write_operations(out, &snapshot.operations)?;
    write_refusals(out, snapshot)
}

fn write_summaries(out: &mut dyn Write, snapshot: &Snapshot) -> io::Result<()> {
    let columns = [
        ("GUEST", LEFT),
        ("CONNECTED", LEFT),
        ("FOREGROUND", LEFT),
        ("WEIGHT", RIGHT),
        ("CALLS", RIGHT),
        ("HOLDS", LEFT),
    ];
    let word = |holds| if holds { "yes" } else { "no" }.to_owned();
    let rows = snapshot.seats.iter().map(|guest| {
        [
            or_dash(Some(guest.socket.clone())),
            word(guest.connected),
            word(guest.foreground),
            guest.weight.to_string(),
            guest.calls.to_string(),
            or_dash(Some(guest.holds.join(", "))),
        ]
    });
    writeln!(out)?;
    write_table(out, columns, rows)
}

fn write_guest(out: &mut dyn Write, guest: &Guest) -> io::Result<()> {
    let kib = guest.mapped_bytes.div_ceil(1024);
    let mappings = format!("mappings: {} ({kib} KiB)", guest.mappings);
    let state = match (guest.state, &guest.kvm) {
        (State::NoDriver, _) => "connected, but its driver has not started the device".into(),
        (State::NoEngine, _) => "waiting for an engine in the driver VM".into(),
        (State::Running, _) if guest.nodes.is_empty() && guest.open_files == 0 => {
            "running, and offered no node".into()
        }
        (State::Running, Some(kvm)) => format!(
            "running through KVM; requests: {}; hypercalls: {}; {mappings}",
            kvm.requests, kvm.hypercalls
        ),
        (State::Running, None) => format!("running; open files: {}; {mappings}", guest.open_files),
    };
    writeln!(out, "{state}")?;
    if guest.nodes.is_empty() {
        return Ok(());
    }
    let rows = guest.nodes.iter().map(|node| {
        let files = or_dash(guest.kvm.is_none().then(|| node.open_files.to_string()));
        [
            node.name.clone(),
            node.spec.clone(),
            files,
            node.sharing.clone(),
        ]
    });
    let columns = [
        ("NODE", LEFT),
        ("SPEC", LEFT),
        ("FILES", RIGHT),
        ("SHARING", LEFT),
    ];
    writeln!(out)?;
    write_table(out, columns, rows)
}

fn write_operations(out: &mut dyn Write, operations: &[Operation]) -> io::Result<()> {
    if operations.is_empty() {
        return Ok(());
    }
    let columns = [
        ("OPERATION", LEFT),
        ("CALLS", RIGHT),
        ("PER SECOND", RIGHT),
        ("IN FLIGHT", RIGHT),
        ("FAILED", RIGHT),
        ("BYTES", RIGHT),
        ("P50", RIGHT),
        ("P90", RIGHT),
        ("P99", RIGHT),
    ];
    let rows = operations.iter().map(|operation| {
        let latency = operation.latency_us.as_ref();
        [
            operation.name.clone(),
            operation.calls.to_string(),
            or_dash(operation.per_second.map(|rate| format!("{rate:.0}"))),
            operation.in_flight.to_string(),
            operation.failed.to_string(),
            or_dash((operation.bytes > 0).then(|| operation.bytes.to_string())),
            or_dash(latency.map(|latency| time(latency.p50))),
            or_dash(latency.map(|latency| time(latency.p90))),
            or_dash(latency.map(|latency| time(latency.p99))),
        ]
    });
    writeln!(out)?;
    write_table(out, columns, rows)
}

fn write_refusals(out: &mut dyn Write, snapshot: &Snapshot) -> io::Result<()> {
    writeln!(out, "\nRefused calls: {}", snapshot.refused)?;
    if snapshot.refusals.is_empty() {
        return Ok(());
    }
    let columns = [
        ("NODE", LEFT),
        ("CALL", LEFT),
        ("ERROR", LEFT),
        ("COUNT", RIGHT),
    ];
    let rows = snapshot.refusals.iter().map(|refusal| {
        [
            or_dash(Some(refusal.node.clone())),
            refusal.call.clone(),
            refusal.error.clone(),
            refusal.count.to_string(),
        ]
    });
    write_table(out, columns, rows)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::time::Duration;

    use devfile_control::monitor::shared_stats::{self, SharedStats};
    use devfile_ipc::arbiter::GuestPriority;

    use super::*;
    use crate::supervisor::status::snapshot::GuestSource;

    #[test]
    fn whatever_a_worker_writes_is_shown_in_printable_text() {
        let (shared_stats, file) = shared_stats::MappedStats::create().unwrap();
        let priority = GuestPriority {
            guest: 0,
            weight: 1,
            foreground: true,
        };
        let mut random = vec![0; size_of::<SharedStats>()];
        fastrand::Rng::with_seed(1).fill(&mut random);
        let filled = [0xff, 0x1b, b'\n'].map(|byte| vec![byte; random.len()]);
        for bytes in filled.into_iter().chain([random]) {
            file.write_all_at(&bytes, 0).unwrap();
            let guest = GuestSource {
                socket: None,
                priority,
                shared_stats: &shared_stats,
            };
            let snapshot = Snapshot::read(&[guest], Role::Relay, Duration::ZERO, 0);
            let snapshot = serde_json::from_slice(&serde_json::to_vec(&snapshot).unwrap());
            let mut text = Vec::new();
            write(&mut text, &snapshot.unwrap()).unwrap();
            let lines = Vec::from_iter(text.split(|&byte| byte == b'\n'));
            assert!((100..140).contains(&lines.len()), "{}", lines.len());
            assert!(
                lines
                    .concat()
                    .iter()
                    .all(|byte| matches!(byte, b' '..=b'~'))
            );
        }
    }
}
