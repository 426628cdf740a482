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

pub fn run(report: &mut Report, kernels: Kernels) -> Result<()> {
    let suites = suite::load_all()?;
    let mut groups: Vec<_> = suites
        .iter()
        .flat_map(|suite| suite.groups(kernels))
        .collect();
    for group in &mut groups {
        group.runs.retain(|run| report.wants(&run.name));
        group
            .runs
            .retain(|run| !run.test.slow || report.wants_slow(&run.name));
        if group.mode.is_nested() {
            group.runs.retain(|run| report.wants_nested(&run.name));
        }
    }
    groups.retain(|group| !group.runs.is_empty());

    let wanted = |lists: &[&'static [Scenario]]| -> Vec<_> {
        let all = lists.iter().copied().flatten();
        all.map(|scenario| (format!("system/{}", scenario.name), scenario))
            .filter(|(name, _)| report.wants(name))
            .collect()
    };
    let mut scenarios = [wanted(&[self_test::ALL]), wanted(scenarios::ALL)].concat();
    if kernels.driver_vm == Kernel::Debug {
        scenarios.splice(..0, wanted(&[self_test::ON_DEBUG_KERNEL]));
    }
    let slow = [wanted(&[self_test::SLOW]), wanted(scenarios::SLOW)].concat();
    let mut nested = wanted(scenarios::NESTED);
    scenarios.extend(slow.into_iter().filter(|(name, _)| report.wants_slow(name)));
    if kernels != Kernels::default() {
        scenarios.retain(|(name, scenario)| {
            let mut bound = scenarios::DEFAULT_KERNEL_ONLY.iter().copied().flatten();
            let is_bound = bound.any(|other| other.name == scenario.name);
            if is_bound {
                println!("skipped {name} (it needs the default kernel)");
                report.skipped += 1;
            }
            !is_bound
        });
    }
    nested.retain(|(name, scenario)| {
        let mut always = scenarios::NESTED_BY_DEFAULT.iter();
        always.any(|other| other.name == scenario.name) || report.wants_nested(name)
    });
    let (mut nested_groups, groups): (Vec<_>, Vec<_>) =
        groups.into_iter().partition(|group| group.mode.is_nested());
    if kernels != Kernels::default() && kernels.guest != Kernel::Debug {
        let runs = nested_groups.drain(..).flat_map(|group| group.runs);
        let names = runs.map(|run| run.name);
        for name in names.chain(nested.drain(..).map(|(name, _)| name)) {
            println!("skipped {name} (it needs the default kernel)");
            report.skipped += 1;
        }
    }

    run_on(report, || Shared::get(kernels), &groups, scenarios)?;
    run_on(report, || Shared::nested(kernels), &nested_groups, nested)
}

fn run_on(
    report: &mut Report,
    shared: impl FnOnce() -> Result<Shared>,
    groups: &[suite::Group],
    scenarios: Vec<(String, &Scenario)>,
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
