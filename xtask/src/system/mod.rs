// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The system tests: comparisons declared in ci/system/, and scenarios written in Rust.

mod compare;
mod harness;
mod programs;
mod recovery;
mod scenarios;
mod self_test;
pub mod soak;
pub mod speed;
mod suite;

use std::time::Duration;

use anyhow::Result;
use nix::unistd::geteuid;

use crate::report::Report;
use crate::setup::kernel::{Kernel, Kernels};
use harness::{Harness, Shared};

/// A test that is more than one program's output.
pub struct Scenario {
    /// Reported as `system/NAME`.
    pub name: &'static str,
    /// For all of it, boots included.
    pub limit: Duration,
    /// Fails by returning an error. A panic would end the whole run.
    pub run: fn(&Harness) -> Result<()>,
}

impl Scenario {
    fn is_in(&self, lists: &[&[Self]]) -> bool {
        let mut all = lists.iter().copied().flatten();
        all.any(|other| other.name == self.name)
    }
}

/// A scenario, by its full name.
type Named = (String, &'static Scenario);

const OTHER_KERNEL: &str = "it needs the default kernel";

pub fn run(report: &mut Report, kernels: Kernels) -> Result<()> {
    // The debug kernel is then the outer VM's.
    let can_nest = kernels == Kernels::default() || kernels.guest == Kernel::Debug;
    let suites = suite::load_all()?;
    let mut groups = Vec::from_iter(suites.iter().flat_map(|suite| suite.groups(kernels)));
    for group in &mut groups {
        let can_run = can_nest || !group.mode.is_nested();
        group.runs.retain(|run| {
            report.wants(&run.name)
                && (!run.needs_slow || report.wants_slow(&run.name))
                && (!run.needs_nested || report.wants_nested(&run.name))
                && (can_run || report.skip(&run.name, OTHER_KERNEL))
                && !report.resume(&run.name)
        });
    }
    groups.retain(|group| !group.runs.is_empty());
    let (nested_groups, groups): (Vec<_>, Vec<_>) =
        groups.into_iter().partition(|group| group.mode.is_nested());

    let mut scenarios = wanted(report, &[self_test::ALL]);
    if kernels.driver_vm == Kernel::Debug {
        scenarios.extend(wanted(report, &[self_test::ON_DEBUG_KERNEL]));
    }
    scenarios.extend(wanted(report, scenarios::ALL));
    let slow = [
        wanted(report, &[self_test::SLOW]),
        wanted(report, scenarios::SLOW),
    ]
    .concat();
    scenarios.extend(slow.into_iter().filter(|(name, _)| report.wants_slow(name)));
    scenarios.retain(|(name, scenario)| {
        let is_bound = scenario.is_in(scenarios::DEFAULT_KERNEL_ONLY);
        let needs_root = scenario.is_in(scenarios::ROOT_ONLY);
        (!is_bound || kernels == Kernels::default() || report.skip(name, OTHER_KERNEL))
            && (!needs_root || geteuid().is_root() || report.skip(name, "it needs root"))
            && !report.resume(name)
    });

    let mut nested = wanted(report, scenarios::NESTED);
    nested.retain(|(name, scenario)| {
        (scenario.is_in(&[scenarios::NESTED_BY_DEFAULT]) || report.wants_nested(name))
            && (can_nest || report.skip(name, OTHER_KERNEL))
            && !report.resume(name)
    });

    run_on(report, || Shared::get(kernels), &groups, scenarios)?;
    run_on(report, || Shared::nested(kernels), &nested_groups, nested)
}

fn wanted(report: &Report, lists: &[&'static [Scenario]]) -> Vec<Named> {
    let all = lists.iter().copied().flatten();
    all.map(|scenario| (format!("system/{}", scenario.name), scenario))
        .filter(|(name, _)| report.wants(name))
        .collect()
}

fn run_on(
    report: &mut Report,
    shared: impl FnOnce() -> Result<Shared>,
    groups: &[suite::Group],
    scenarios: Vec<Named>,
) -> Result<()> {
    if groups.is_empty() && scenarios.is_empty() {
        return Ok(());
    }

    let shared = shared()?;
    for group in groups {
        match group.kernels.map(Shared::get) {
            None => compare::run(report, &shared, group),
            Some(Ok(own)) => compare::run(report, &own, group),
            Some(Err(error)) => report.run(&group.runs[0].name, || Err(error)),
        }
    }
    for (name, scenario) in scenarios {
        report.run(&name, || {
            let harness = Harness::new(&shared, &name)?;
            let result = harness.within(scenario.limit, || (scenario.run)(&harness));
            harness.conclude(result)
        });
    }
    Ok(())
}
