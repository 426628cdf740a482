// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Selects and runs the system tests: the comparisons of ci/system/suites, and the scenarios of
//! ci/system/scenarios.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use devfile_harness::compare::SharedRig;
use devfile_harness::suite::{self, Group};
use devfile_harness::{Harness, Prerequisites, Scenario};
use devfile_scenarios::{self as scenarios, self_test};
use nix::unistd::geteuid;
use xtask::setup::kernel::Kernel;
use xtask::setup::versions::Versions;

use crate::runner::Runner;

const OTHER_KERNEL: &str = "it needs the default kernel";

/// Returns the reason beside the first condition that holds.
fn first_reason(reasons: &[(bool, &'static str)]) -> Option<&'static str> {
    reasons
        .iter()
        .find_map(|&(holds, why)| holds.then_some(why))
}

fn full_name(scenario: &Scenario) -> String {
    format!("system/{}", scenario.name)
}

// libtest-mimic takes only tests that are 'static, so what they borrow is leaked.
pub fn run(runner: &mut Runner, versions: Versions) -> Result<()> {
    let no_slow = !(runner.selection.all || runner.selection.slow);
    let no_nested = !(runner.selection.all || runner.selection.nested);
    let other_kernel = versions != Versions::default();
    // In the nested modes, only the outer VM has the debug kernel.
    let cannot_nest = other_kernel && versions.guest != Kernel::Debug;

    let suites = suite::load_all()?.leak();
    let mut groups = Vec::from_iter(suites.iter().flat_map(|suite| suite.groups(versions)));
    for group in &mut groups {
        group.runs.retain(|run| {
            let reason = first_reason(&[
                (run.needs_slow && no_slow, "give --slow"),
                (run.needs_nested && no_nested, "give --nested"),
                (group.mode.is_nested() && cannot_nest, OTHER_KERNEL),
            ]);
            runner.select(&run.name, run.impossible.or(reason))
        });
    }
    groups.retain(|group| !group.runs.is_empty());
    let (nested_groups, groups): (Vec<_>, Vec<_>) =
        groups.into_iter().partition(|group| group.mode.is_nested());

    let on_debug_kernel = match versions.driver_vm {
        Kernel::Debug => self_test::ON_DEBUG_KERNEL,
        _ => &[],
    };
    let quick = [&[self_test::ALL, on_debug_kernel], scenarios::ALL].concat();
    let slow = [&[self_test::SLOW], scenarios::SLOW].concat();
    let mut plain = Vec::from_iter(quick.iter().chain(&slow).copied().flatten());
    plain.retain(|it| {
        let reason = first_reason(&[
            (it.is_in(&slow) && no_slow, "give --slow"),
            (
                it.is_in(scenarios::DEFAULT_KERNEL_ONLY) && other_kernel,
                OTHER_KERNEL,
            ),
            (
                it.is_in(scenarios::ROOT_ONLY) && !geteuid().is_root(),
                "it needs root",
            ),
        ]);
        runner.select(&full_name(it), reason)
    });
    let mut nested = Vec::from_iter(scenarios::NESTED.iter().copied().flatten());
    nested.retain(|it| {
        let is_default = it.is_in(&[scenarios::NESTED_BY_DEFAULT]);
        let reason = first_reason(&[
            (!is_default && no_nested, "give --nested"),
            (cannot_nest, OTHER_KERNEL),
        ]);
        runner.select(&full_name(it), reason)
    });
    // Reports the skipped tests.
    runner.run_queue();

    run_on(runner, || Prerequisites::get(versions), groups, &plain)?;
    run_on(
        runner,
        || Prerequisites::nested(versions),
        nested_groups,
        &nested,
    )
}

/// Runs tests that have the same prerequisites, which are built only if there is a test to run.
fn run_on(
    runner: &mut Runner,
    build: impl FnOnce() -> Result<Prerequisites>,
    groups: Vec<Group<'static>>,
    scenarios: &[&'static Scenario],
) -> Result<()> {
    if groups.is_empty() && scenarios.is_empty() {
        return Ok(());
    }
    let built = &*Box::leak(Box::new(build()?));
    for group in &*groups.leak() {
        match group.versions.map(Prerequisites::get) {
            None => add_group(runner, built, group),
            Some(Ok(own)) => add_group(runner, Box::leak(Box::new(own)), group),
            Some(Err(error)) => runner.add(&group.runs[0].name, false, || Err(error)),
        }
        runner.run_queue();
    }
    let topic = |scenario: &Scenario| scenario.name.split('/').next();
    for batch in scenarios.chunk_by(|a, b| topic(a) == topic(b)) {
        for &scenario in batch {
            runner.add(&full_name(scenario), false, move || {
                let harness = Harness::new(built, &full_name(scenario))?;
                let result = harness.within(scenario.limit, || (scenario.run)(&harness));
                harness.conclude(result)
            });
        }
        runner.run_queue();
    }
    Ok(())
}

/// What one comparison leaves to the next of its group.
#[derive(Default)]
struct Leftover {
    rig: Option<SharedRig<'static>>,
    boot_failed: bool,
}

thread_local! {
    // A test must be `Send`, which a rig is not. All tests run on the main thread.
    static LEFTOVER: RefCell<Leftover> = RefCell::default();
}

/// Queues a group's tests, which share a rig. After a failure the next test boots a new rig.
fn add_group(runner: &mut Runner, built: &'static Prerequisites, group: &'static Group<'static>) {
    LEFTOVER.take();
    for (index, run) in group.runs.iter().enumerate() {
        let last = index + 1 == group.runs.len();
        let test = move |left: &mut Leftover| {
            ensure!(!left.boot_failed, "its rig does not start; see above");
            let boot = || SharedRig::boot(built, group, run);
            let rig = left.rig.take().map_or_else(boot, Ok);
            left.boot_failed = rig.is_err();
            left.rig = rig?.run(run, last)?;
            Ok(())
        };
        runner.add(&run.name, !last, move || LEFTOVER.with_borrow_mut(test));
    }
}
