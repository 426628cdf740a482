// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! KVM's selftests, in a VM that has the patched modules.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use serde::Deserialize;
use xtask::agent::Job;
use xtask::checkout;
use xtask::rig::{Config, Mode, Rig, nesting};
use xtask::setup::kvm;

pub const OURS: Scenario = Scenario::new("kvm/selftests", 300, ours);

pub const NESTED: &[Scenario] = &[
    Scenario::new("kvm/upstream-selftests", 600, upstream),
    Scenario::new("kvm/mutants", 900, mutants),
];

const OUR_TESTS: &[&str] = &["x86_64/link_call_test", "x86_64/link_map_test"];

/// The upstream selftests that exercise what the series changes: hypercalls, irqfds, and creating
/// and destroying VMs.
const UPSTREAM_TESTS: &[&str] = &[
    "coalesced_io_test",
    "kvm_binary_stats_test",
    "x86_64/fix_hypercall_test",
    "x86_64/kvm_pv_test",
    "x86_64/xen_vmcall_test",
    "x86_64/svm_vmcall_test",
];

/// kselftest's status for a test that this machine cannot run.
const SKIPPED: u8 = 4;

const UNLOAD: &str = "rmmod kvm_amd || rmmod kvm_intel; rmmod kvm";

/// Boots a VM with the patched modules. The selftests are in its /srv/tests, and each of `extras`
/// is in /srv too.
fn with_kvm(
    harness: &Harness,
    tests: &[&str],
    extras: &[(&'static str, PathBuf)],
    body: impl FnOnce(&mut Rig) -> Result<()>,
) -> Result<()> {
    let tests = kvm::selftests(&harness.artifacts.root, tests)?;
    let config = Config {
        mode: Mode::Kvm,
        outer_only: true,
        outer_extras: [&[("tests", tests)], extras].concat(),
        ..Config::default()
    };
    harness.with_rig(config, body)
}

fn selftest(name: &str) -> Job {
    Job::shell("exec \"$@\" 2>&1").args(["sh", &format!("/srv/tests/{name}")])
}

fn ours(harness: &Harness) -> Result<()> {
    with_kvm(harness, OUR_TESTS, &[], |rig| {
        for name in OUR_TESTS {
            let output = rig.host().run(selftest(name))?;
            harness.log(name, &output.stdout)?;
            let text = String::from_utf8_lossy(&output.stdout);
            let results = text
                .lines()
                .filter(|line| !line.contains("RUN") && !line.contains("ok"));
            // The debug kernel has no huge pages.
            let may_skip =
                |line: &str| harness.artifacts.has_debug_kernel() && line.contains("huge");
            let mut skipped = text.lines().filter(|line| line.contains("# SKIP"));
            ensure!(
                output.status == 0 && skipped.all(may_skip),
                "{name} has failed or skipped a test:\n{}",
                Vec::from_iter(results).join("\n")
            );
        }
        // Unloading fails if a port, a link or a map has leaked.
        rig.host().sh(UNLOAD).map(drop)
    })
}

fn upstream(harness: &Harness) -> Result<()> {
    with_kvm(harness, UPSTREAM_TESTS, &[], |rig| {
        let statuses = || -> Result<Vec<_>> {
            let run = |name: &&'static str| Ok((*name, rig.host().run(selftest(name))?.status));
            UPSTREAM_TESTS.iter().map(run).collect()
        };
        let patched = statuses()?;
        rig.host().sh(UNLOAD)?;
        rig.host().sh(nesting::LOAD_STOCK_KVM)?;
        let stock = statuses()?;
        for (name, status) in stock.iter().filter(|(_, status)| *status != 0) {
            let why = if *status == SKIPPED {
                "cannot run"
            } else {
                "fails"
            };
            println!("        {name} {why} on the stock modules");
        }
        ensure!(stock.iter().any(|(_, status)| *status == 0), "none passes");
        ensure!(patched == stock, "patched: {patched:?}\n  stock: {stock:?}");
        Ok(())
    })
}

/// An entry of ci/kvm-mutants.toml.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Mutant {
    file: String,
    from: String,
    to: String,
    /// One of our selftest programs, and the test in it that must fail.
    test: (String, String),
}

#[derive(Deserialize)]
struct Mutants {
    mutant: Vec<Mutant>,
}

/// Checks that our selftests catch each mutation of the series. The mutants' modules are loaded one
/// after the other in the same VM.
fn mutants(harness: &Harness) -> Result<()> {
    let list = fs::read_to_string(checkout::top().join("ci/kvm-mutants.toml"))?;
    let mutants = toml::from_str::<Mutants>(&list)?.mutant;
    let root = &harness.artifacts.of_outer_vm().root;
    let all = harness.work.join("mutants");
    for (index, Mutant { file, from, to, .. }) in mutants.iter().enumerate() {
        let modules = kvm::modules(root, &kvm::mutated(root, Path::new(file), from, to)?)?;
        for name in kvm::MODULES {
            checkout::copy(&modules.join(name), &all.join(index.to_string()).join(name))?;
        }
    }
    let mut survivors = Vec::new();
    let mut left = mutants.iter().enumerate().peekable();
    while left.peek().is_some() {
        with_kvm(harness, OUR_TESTS, &[("mutants", all.clone())], |rig| {
            rig.host().sh(UNLOAD)?;
            for (
                index,
                Mutant {
                    file, from, test, ..
                },
            ) in left.by_ref()
            {
                rig.host()
                    .sh(&nesting::load_kvm(&format!("/srv/mutants/{index}")))?;
                let job = selftest(&format!("x86_64/{}", test.0)).args(["-t", &test.1]);
                let output = rig
                    .host()
                    .run(job)
                    .with_context(|| format!("without `{from}`"))?;
                if !String::from_utf8_lossy(&output.stdout).contains("\nnot ok") {
                    survivors.push(format!("{file}: {from}"));
                }
                // A mutant that leaks cannot be unloaded. The rest then get a new VM.
                if rig.host().run(Job::shell(UNLOAD))?.status != 0 {
                    break;
                }
            }
            Ok(())
        })?;
    }
    ensure!(
        survivors.is_empty(),
        "no test fails without:\n  {}",
        survivors.join("\n  ")
    );
    Ok(())
}
