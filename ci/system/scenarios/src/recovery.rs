// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Inflicts every fault in each placement. Many faults share one boot.

use anyhow::{Context, Result, ensure};
use devfile_harness::recovery::faults::{self, Fault};
use devfile_harness::recovery::{DEFAULT_HEARTBEAT, Fixture, LONG_HEARTBEAT};
use devfile_harness::{Harness, Scenario};
use xtask::rig::Mode;

pub const ALL: &[Scenario] = &[Scenario::new("recovery/quick/driver-vm", 900, |harness| {
    quick(harness, Mode::DriverVm)
})];

pub const SLOW: &[Scenario] = &[
    Scenario::new("recovery/quick/host", 900, |harness| {
        quick(harness, Mode::Host)
    }),
    Scenario::new("recovery/slow/host", 900, |harness| {
        slow(harness, Mode::Host)
    }),
    Scenario::new("recovery/slow/driver-vm", 900, |harness| {
        slow(harness, Mode::DriverVm)
    }),
    Scenario::new("recovery/hung-driver-vm", 900, hung),
];

const QUICK_FAULTS: &[Fault] = &[
    faults::GUEST_SUSPENDED,
    faults::GUEST_PAUSED,
    faults::DAEMON_STOPPED,
    faults::STOPPED_AND_PAUSED,
    faults::WORKER_KILLED,
    faults::ENGINE_KILLED,
    faults::DAEMON_KILLED,
];

const SLOW_FAULTS: &[Fault] = &[
    faults::MODULE_UNLOADED,
    faults::DRIVER_VM_PAUSED,
    faults::WORKER_KEEPS_FAILING,
    faults::DAEMON_TERMINATED,
    faults::DRIVER_VM_PANICKED,
    faults::GUEST_RESET,
    faults::STOPPED_AND_RESET,
];

const AT_THE_LIMIT: &str = "reads that wait: 300
read of another node: ok
poll: ok
munmap: ok
close: ok
signal: EINTR";

fn inflict_all(fixture: &mut Fixture, faults: &[Fault]) -> Result<()> {
    let mode = fixture.mode;
    let mut faults = faults.iter().filter(|fault| fault.applies_to(mode));
    faults.try_for_each(|fault| fixture.inflict(fault))
}

fn quick(harness: &Harness, mode: Mode) -> Result<()> {
    Fixture::with(harness, mode, LONG_HEARTBEAT, |fixture| {
        inflict_all(fixture, QUICK_FAULTS)?;
        let seen = fixture.rig.guest().sh("$PROGRAMS/call_limit")?;
        ensure!(seen == AT_THE_LIMIT, "at the limit on calls:\n{seen}");
        faults::guest_killed(fixture).context("guest_killed")
    })
}

fn slow(harness: &Harness, mode: Mode) -> Result<()> {
    Fixture::with(harness, mode, LONG_HEARTBEAT, |fixture| {
        inflict_all(fixture, SLOW_FAULTS)?;
        faults::stopped_and_quit(fixture).context("stopped_and_quit")
    })
}

fn hung(harness: &Harness) -> Result<()> {
    Fixture::with(harness, Mode::DriverVm, DEFAULT_HEARTBEAT, |fixture| {
        inflict_all(fixture, &[faults::DRIVER_VM_HUNG, faults::ENGINE_STOPPED])?;
        fixture.rig.guest_mut().power_off()
    })
}
