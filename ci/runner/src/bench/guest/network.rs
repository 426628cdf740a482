// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! iperf3 to a peer VM: from the guest, and from the driver VM over the same NIC.

use anyhow::{Context, Result};
use devfile_harness::Harness;
use devfile_report::{Row, Sample, Target};
use devfile_scenarios::network::{NICS, connect_peer, with_nics};
use serde_json::Value;
use xtask::agent::{Agent, Job};

use super::STEP_LIMIT;

/// A row's name, its NIC and iperf3's option.
fn cases() -> impl Iterator<Item = (String, usize, &'static str)> {
    NICS.iter().enumerate().flat_map(|(index, (model, _))| {
        [("send", ""), ("receive", "--reverse")]
            .map(|(way, option)| (format!("guest-network-{model}-{way}"), index, option))
    })
}

pub fn names() -> Vec<String> {
    cases().map(|case| case.0).collect()
}

/// Microseconds for each megabyte that arrives.
fn iperf(machine: &Agent, nic: usize, option: &str) -> Result<f64> {
    let script = format!("iperf3 --json --client 10.0.{nic}.1 --omit 1 --time 3 {option}");
    let report: Value = serde_json::from_str(&machine.sh(&script)?)?;
    let rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
    Ok(8e12 / rate.filter(|rate| *rate > 0.0).context("no rate")?)
}

pub fn beside_native(harness: &Harness, runs: u16) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    harness.with_rig(with_nics(harness, &[]), |rig| {
        connect_peer(harness, rig)?;
        let server = Job::new(["iperf3", "--server", "--forceflush"]);
        let server = rig.peer().spawn(server)?;
        let measure = |machine, nic, option| {
            // The server listens anew after each test, and refuses clients until then.
            while !server.line()?.contains("listening") {}
            iperf(machine, nic, option)
        };
        for (name, nic, option) in cases() {
            let mut pairs = Vec::new();
            for _ in 0..runs {
                harness.deadline.set(STEP_LIMIT);
                let native = measure(rig.driver(), nic, option)?;
                pairs.push((Sample::of(measure(rig.guest(), nic, option)?), native));
            }
            rows.push(Row::compare(
                &name,
                "the driver VM itself",
                Target::AtLeast(0.92),
                &pairs,
            ));
        }
        Ok(())
    })?;
    Ok(rows)
}
