// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! RDMA on rxe, measured from a nested guest and natively from the outer VM that has the device.

use anyhow::Result;
use devfile_report::Target;
use xtask::rig::Rig;

use super::Comparison;

pub(super) const ALL: &[Comparison] = &[
    Comparison {
        name: "guest-rdma-write-latency",
        beside: "a native run",
        target: Target::None,
        run: |rig| beside_native(rig, &perftest("ib_write_lat -s 8 -n 100", "$5")),
    },
    // With one CPU, a client and a server that both spin mostly measure the scheduler. This row
    // uses a single program instead.
    Comparison {
        name: "guest-rdma-write-completion",
        beside: "a native run",
        target: Target::None,
        run: |rig| beside_native(rig, "python3 $PROGRAMS/rdma_calls.py time_write"),
    },
    Comparison {
        name: "guest-rdma-event-latency",
        beside: "a native run",
        target: Target::None,
        run: |rig| beside_native(rig, &perftest("ib_send_lat -e -s 8 -n 200", "$5")),
    },
    // `1 / $5` turns millions of messages a second into microseconds for one message.
    Comparison {
        name: "guest-rdma-send-mebibyte",
        beside: "a native run",
        target: Target::None,
        run: |rig| beside_native(rig, &perftest("ib_send_bw -s 1048576 -n 40", "1 / $5")),
    },
    Comparison {
        name: "guest-rdma-register-page",
        beside: "a native run",
        target: Target::None,
        run: |rig| beside_native(rig, "python3 $PROGRAMS/rdma_calls.py time_page"),
    },
    Comparison {
        name: "guest-rdma-register-mebibyte",
        beside: "a native run",
        target: Target::None,
        run: |rig| beside_native(rig, "python3 $PROGRAMS/rdma_calls.py time_mebibyte"),
    },
];

/// A script that prints `figure`, an expression over the columns of the program's results.
fn perftest(command: &str, figure: &str) -> String {
    let results = format!("awk '$1 ~ /^[0-9]+$/ {{ print {figure} }}'");
    format!("$PROGRAMS/rdma_pair.sh {command} -F -x 1 | {results}")
}

fn beside_native(rig: &Rig, script: &str) -> Result<[f64; 2]> {
    let native = rig.device_side().sh(script)?.parse()?;
    Ok([rig.guest().sh(script)?.parse()?, native])
}
