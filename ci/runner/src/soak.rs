// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask soak`: inflicts many faults on one rig, and checks that nothing leaks.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use devfile_harness::recovery::faults::{self, Fault, Restarts};
use devfile_harness::recovery::{Fixture, resource_snapshot};
use devfile_harness::{Harness, Prerequisites};
use sha2::{Digest, Sha256};
use xtask::rig::Mode;
use xtask::setup::versions::VersionArgs;

/// The heartbeat timeout: short enough to wait out many times, and long enough for a busy machine.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// The time limit for a boot, or for one round.
const STEP_LIMIT: Duration = Duration::from_secs(400);

#[derive(clap::Args)]
pub struct Args {
    /// How many faults to inflict in all
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Decides their order
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Use only this placement, instead of each for half of the rounds
    #[arg(long)]
    mode: Option<Mode>,
    #[command(flatten)]
    versions: VersionArgs,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(
        args.mode != Some(Mode::Native),
        "--mode native forwards nothing: give host or driver-vm"
    );
    let shares = match args.mode {
        Some(mode) => vec![(mode, args.rounds)],
        None => vec![
            (Mode::Host, args.rounds / 2),
            (Mode::DriverVm, args.rounds.div_ceil(2)),
        ],
    };
    let built = Prerequisites::get(args.versions.versions())?;
    // Turn huge pages off for the processes that start here, as `Fixture` does in a driver VM.
    nix::sys::prctl::set_thp_disable(true)?;
    let mut verdict = Ok(());
    for (mode, rounds) in shares.into_iter().filter(|(_, rounds)| *rounds > 0) {
        let harness = Harness::new(&built, &format!("soak/{}", name(mode)))?;
        let plan = plan(mode, rounds.into(), args.seed);
        harness.deadline.set(STEP_LIMIT);
        let result = Fixture::with(&harness, mode, HEARTBEAT, |fixture| soak(fixture, &plan));
        verdict = verdict.and(harness.conclude(result));
    }
    verdict?;
    println!("{} rounds, and all is back at its start", args.rounds);
    Ok(())
}

fn name(mode: Mode) -> &'static str {
    match mode {
        Mode::Host => "host",
        _ => "driver-vm",
    }
}

fn soak(fixture: &mut Fixture, plan: &[&Fault]) -> Result<()> {
    let placement = name(fixture.mode);
    for (round, fault) in (1..).zip(plan) {
        fixture.deadline.set(STEP_LIMIT);
        let began = Instant::now();
        fixture.inflict(fault)?;
        if fault.restarts == Restarts::Vm {
            fixture.count_memory_from_here()?;
        }
        let (rounds, seconds) = (plan.len(), began.elapsed().as_secs_f32());
        println!(
            "{placement} {round}/{rounds} {} ({seconds:.1} s)",
            fault.name
        );
    }
    let verdict = fixture.await_snapshot(|_| true);
    let end = resource_snapshot::take(fixture.rig, fixture.mode)?;
    println!("\n{placement:<42}{:>9}{:>9}{:>9}", "start", "end", "slack");
    for (start, end) in fixture.start.iter().zip(&end) {
        let (name, slack) = (&start.name, start.slack.unwrap_or(0));
        println!("{name:<42}{:>9}{:>9}{slack:>9}", start.value, end.value);
    }
    println!("{} writes, none twice\n", fixture.records);
    verdict
}

/// Orders the faults. Restarting a VM or a daemon hides its leaks. So each fault that reboots a VM
/// comes once, at the beginning, and the second half has only faults that the daemon survives.
fn plan(mode: Mode, rounds: usize, seed: u64) -> Vec<&'static Fault> {
    let pick = |kinds: &[Restarts], count: usize| {
        let wanted = |fault: &&Fault| fault.applies_to(mode) && kinds.contains(&fault.restarts);
        let candidates: Vec<_> = faults::ALL.iter().filter(wanted).collect();
        let count = match kinds {
            [Restarts::Vm] => count.min(candidates.len()),
            _ => count,
        };
        let passes = (0..).flat_map(|pass| shuffled(candidates.clone(), [seed, pass]));
        passes.take(count).collect::<Vec<_>>()
    };
    let mut plan = pick(&[Restarts::Vm], rounds / 10);
    let mixed = rounds.div_ceil(2) - plan.len();
    plan.extend(pick(&[Restarts::Daemon, Restarts::Nothing], mixed));
    plan.extend(pick(&[Restarts::Nothing], rounds / 2));
    plan
}

fn shuffled(mut candidates: Vec<&Fault>, seed: [u64; 2]) -> Vec<&Fault> {
    candidates.sort_by_cached_key(|fault| Sha256::digest(format!("{seed:?}{}", fault.name)));
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(seed: u64) -> Vec<&'static str> {
        let plan = plan(Mode::DriverVm, 50, seed);
        plan.iter().map(|fault| fault.name).collect()
    }

    #[test]
    fn a_plan_has_every_fault_in_the_order_of_its_seed() {
        assert_eq!(names(1).len(), 50);
        assert!(faults::ALL.iter().all(|f| names(1).contains(&f.name)));
        assert_eq!(names(1), names(1));
        assert_ne!(names(1), names(2));
    }
}
