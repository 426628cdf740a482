// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Parses the suites in ci/system/suites, and expands them into runs. docs/internals/testing.md
//! describes each key.

use std::collections::BTreeSet;
use std::{fs, iter};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use xtask::checkout;
use xtask::rig::{Config, Mode};
use xtask::setup::kernel::Kernel;
use xtask::setup::stock_qemu::StockQemu;
use xtask::setup::versions::Versions;

/// Tests that have the same set-up, and so can share their VMs.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Suite {
    #[serde(skip)]
    pub name: String,
    pub setup: Option<String>,
    pub devices: Vec<String>,
    #[serde(default = "default_modes")]
    modes: Vec<Mode>,
    by_default: Option<Vec<Mode>>,
    #[serde(default)]
    pub native_in_guest: bool,
    #[serde(default)]
    packages: Vec<String>,
    #[serde(default)]
    pub qemu_args: Vec<String>,
    #[serde(default)]
    pub daemon_args: Vec<String>,
    #[serde(default)]
    kernels: Vec<Versions>,
    #[serde(default)]
    slow_kernels: Vec<Versions>,
    needs_our_qemu: Option<String>,
    outer_kernel: Option<Kernel>,
    cpus: Option<u32>,
    /// In MiB.
    memory: Option<u32>,
    #[serde(rename = "test")]
    pub tests: Vec<Test>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Test {
    pub name: String,
    pub run: String,
    pub before: Option<String>,
    pub peer: Option<String>,
    modes: Option<Vec<Mode>>,
    by_default: Option<Vec<Mode>>,
    #[serde(default)]
    by_default_on: Vec<StockRig>,
    /// Why the test cannot run on an unpatched QEMU.
    needs_our_qemu: Option<String>,
    #[serde(default = "default_notify")]
    notify: Vec<Notify>,
    #[serde(default)]
    slow: bool,
    /// In seconds.
    #[serde(default = "default_limit")]
    pub limit: u64,
}

/// A mode on an unpatched QEMU.
#[derive(PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct StockRig {
    qemu: StockQemu,
    mode: Mode,
}

#[derive(Clone, Copy, PartialEq, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Notify {
    Adaptive,
    Interrupt,
    Poll,
}

fn default_modes() -> Vec<Mode> {
    vec![Mode::DriverVm]
}

fn default_notify() -> Vec<Notify> {
    vec![Notify::Adaptive]
}

fn default_limit() -> u64 {
    120
}

/// The runs of one suite that share a rig, in order.
pub struct Group<'a> {
    pub suite: &'a Suite,
    pub mode: Mode,
    /// The kernels and the QEMU that the suite asks for, or `None` for those of the command line.
    pub versions: Option<Versions>,
    pub runs: Vec<Run<'a>>,
}

/// One test in one mode, with one value of `--notify`.
pub struct Run<'a> {
    pub name: String,
    pub test: &'a Test,
    pub notify: Notify,
    pub needs_slow: bool,
    pub needs_nested: bool,
    /// Why the test cannot run on the group's QEMU.
    pub impossible: Option<&'a str>,
}

pub fn load_all() -> Result<Vec<Suite>> {
    let dir = checkout::top().join("ci/system/suites");
    let mut files = checkout::sources(&dir)?;
    files.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == "toml")
    });
    let load = |file: &std::path::PathBuf| {
        let name = file.with_extension("").display().to_string();
        Suite::parse(name, &fs::read_to_string(dir.join(file))?)
            .with_context(|| format!("ci/system/suites/{}", file.display()))
    };
    files.iter().map(load).collect()
}

impl Suite {
    fn parse(name: String, text: &str) -> Result<Self> {
        let suite = Self {
            name,
            ..toml::from_str(text)?
        };
        let mut names = BTreeSet::new();
        for test in &suite.tests {
            let (name, modes) = (&test.name, suite.modes_of(test));
            ensure!(names.insert(name), "two tests are called {name}");
            ensure!(
                !modes.is_empty() && !test.notify.is_empty(),
                "{name} would never run"
            );
            ensure!(
                !modes.contains(&Mode::Native),
                "{name}: leave out \"native\", which is always run"
            );
            ensure!(
                !modes.iter().all(|it| it.is_nested()) || suite.needs_our_qemu(test).is_some(),
                "{name}: the nested modes have only our QEMU, so add a mode or needs-our-qemu"
            );
            let runs_in = |mode: Mode| modes.contains(&mode) && !mode.is_nested();
            ensure!(
                test.by_default_on.iter().all(|it| runs_in(it.mode)),
                "{name}: by-default-on takes only the test's own modes that are not nested"
            );
            for mode in modes {
                suite.machines(*mode).check()?;
            }
        }
        Ok(suite)
    }

    /// Returns a rig configuration with the suite's mode, outer kernel, CPUs, memory and packages.
    pub fn machines(&self, mode: Mode) -> Config {
        let usual = Config::default();
        Config {
            mode,
            outer_kernel: self.outer_kernel.filter(|_| mode.is_nested()),
            cpus: self.cpus,
            packages: self.packages.clone(),
            memory_mib: self.memory.unwrap_or(usual.memory_mib),
            ..usual
        }
    }

    fn modes_of<'a>(&'a self, test: &'a Test) -> &'a [Mode] {
        test.modes.as_ref().unwrap_or(&self.modes)
    }

    fn needs_our_qemu<'a>(&'a self, test: &'a Test) -> Option<&'a str> {
        (test.needs_our_qemu.as_deref()).or(self.needs_our_qemu.as_deref())
    }

    /// Whether the default run has `test` in `mode`, unless the test is slow.
    fn is_default(&self, test: &Test, mode: Mode, qemu: Option<StockQemu>) -> bool {
        if let Some(qemu) = qemu {
            return test.by_default_on.contains(&StockRig { qemu, mode });
        }
        let listed = test.by_default.as_ref().or(self.by_default.as_ref());
        listed.map_or(!mode.is_nested(), |modes| modes.contains(&mode))
    }

    /// Whether `test` has a run in `mode`. An unpatched QEMU has no nested modes, but a test that
    /// has no others is listed all the same, so that it counts as skipped.
    fn has_run(&self, test: &Test, mode: Mode, qemu: Option<StockQemu>) -> bool {
        let modes = self.modes_of(test);
        let is_only_nested = modes.iter().all(|it| it.is_nested());
        modes.contains(&mode) && (qemu.is_none() || !mode.is_nested() || is_only_nested)
    }

    /// Returns a group for each mode: on each of the suite's pairs of kernels if it has any, and
    /// otherwise on each QEMU. Versions `chosen` on the command line replace all those.
    pub fn groups(&self, chosen: Versions) -> impl Iterator<Item = Group<'_>> {
        let kernels = self.kernels.iter().chain(&self.slow_kernels);
        let on_qemu = |qemu: &StockQemu| {
            Some(Versions {
                qemu: Some(*qemu),
                ..Versions::default()
            })
        };
        let all: Vec<_> = if chosen != Versions::default() {
            vec![None]
        } else if kernels.clone().next().is_some() {
            kernels.copied().map(Some).collect()
        } else {
            let qemus = StockQemu::ALL.iter().map(on_qemu);
            iter::once(None).chain(qemus).collect()
        };
        all.into_iter().flat_map(move |versions| {
            [Mode::DriverVm, Mode::Host, Mode::Kvm, Mode::NestedHost].map(|mode| Group {
                suite: self,
                mode,
                versions,
                runs: self.runs(mode, versions, chosen),
            })
        })
    }

    fn runs(&self, mode: Mode, own: Option<Versions>, chosen: Versions) -> Vec<Run<'_>> {
        let own_qemu = own.and_then(|it| it.qemu);
        let qemu = own_qemu.or(chosen.qemu);
        let suite = match (own, own_qemu) {
            (_, Some(qemu)) => format!("{}/{qemu}", self.name),
            (Some(own), None) => {
                let (guest, driver_vm) = (own.guest.name(), own.driver_vm.name());
                format!("{}/{guest}-with-{driver_vm}", self.name)
            }
            (None, None) => self.name.clone(),
        };
        let is_slow = own.is_some_and(|it| self.slow_kernels.contains(&it));
        // Order the runs by `--notify` first, because changing it restarts the daemon.
        let mut runs = Vec::new();
        for notify in [Notify::Adaptive, Notify::Interrupt, Notify::Poll] {
            for test in &self.tests {
                if test.notify.contains(&notify) && self.has_run(test, mode, qemu) {
                    let is_extra = !self.is_default(test, mode, own_qemu);
                    runs.push(Run {
                        needs_slow: is_slow || test.slow || (is_extra && !mode.is_nested()),
                        needs_nested: is_extra && mode.is_nested(),
                        impossible: qemu.and(self.needs_our_qemu(test)),
                        name: format!("system/{suite}/{}/{mode}/{notify}", test.name),
                        test,
                        notify,
                    });
                }
            }
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs_on_our_qemu(suite: &Suite) -> impl Iterator<Item = Run<'_>> {
        let groups = suite.groups(Versions::default());
        let groups = groups.filter(|group| group.versions.is_none());
        groups.flat_map(|group| group.runs)
    }

    #[test]
    fn each_test_runs_on_each_unpatched_qemu_or_says_why_not() {
        let text = r#"
            devices = []
            modes = ["host", "kvm"]
            test = [
                { name = "a", run = "x", by-default-on = [{ qemu = "debian-13", mode = "host" }] },
                { name = "b", run = "x", modes = ["kvm"], needs-our-qemu = "why" },
            ]"#;
        let suite = Suite::parse("s".into(), text).unwrap();
        let groups = suite.groups(Versions::default());
        let groups = groups.filter(|group| group.versions.is_some());
        let runs = Vec::from_iter(groups.flat_map(|group| group.runs));
        assert_eq!(
            Vec::from_iter(
                runs.iter()
                    .map(|it| (&*it.name, it.needs_slow, it.impossible))
            ),
            [
                ("system/s/debian-12/a/host/adaptive", true, None),
                ("system/s/debian-12/b/kvm/adaptive", false, Some("why")),
                ("system/s/debian-13/a/host/adaptive", false, None),
                ("system/s/debian-13/b/kvm/adaptive", false, Some("why")),
            ]
        );
        assert!(runs_on_our_qemu(&suite).all(|run| run.impossible.is_none()));
        let without_reason = text.replace(r#", needs-our-qemu = "why""#, "");
        assert!(Suite::parse("s".into(), &without_reason).is_err());
    }

    #[test]
    fn a_suite_runs_on_its_own_kernels_unless_others_are_chosen() {
        let text = r#"
            devices = []
            kernels = [{ guest = "6.1", driver-vm = "backports" }]
            test = [{ name = "a", run = "x" }]"#;
        let suite = Suite::parse("s".into(), text).unwrap();
        let names = |chosen| -> Vec<_> {
            let runs = suite.groups(chosen).flat_map(|group| group.runs);
            runs.map(|run| run.name).collect()
        };
        let mut chosen = Versions::default();
        assert_eq!(
            names(chosen),
            ["system/s/6.1-with-backports/a/driver-vm/adaptive"]
        );
        chosen.guest = Kernel::Debug;
        assert_eq!(names(chosen), ["system/s/a/driver-vm/adaptive"]);
    }

    #[test]
    fn the_default_run_has_the_modes_that_are_listed_for_it() {
        let text = r#"
            devices = []
            modes = ["driver-vm", "nested-host"]
            test = [
                { name = "usual", run = "x" },
                { name = "listed", run = "x", by-default = ["nested-host"] },
            ]"#;
        let suite = Suite::parse("s".into(), text).unwrap();
        let runs = runs_on_our_qemu(&suite);
        assert_eq!(
            Vec::from_iter(runs.map(|run| (run.needs_slow, run.needs_nested))),
            [(false, false), (true, false), (false, true), (false, false)]
        );
    }

    #[test]
    fn a_test_runs_in_each_of_its_modes() {
        let text = r#"
            devices = ["/dev/zero"]
            modes = ["driver-vm", "host"]
            test = [
                { name = "a", run = "x", notify = ["poll", "adaptive"], modes = ["host"] },
                { name = "b", run = "x" },
            ]"#;
        let suite = Suite::parse("s".into(), text).unwrap();
        let runs = runs_on_our_qemu(&suite);
        assert_eq!(
            runs.map(|run| run.name).collect::<Vec<_>>(),
            [
                "system/s/b/driver-vm/adaptive",
                "system/s/a/host/adaptive",
                "system/s/b/host/adaptive",
                "system/s/a/host/poll",
            ]
        );
    }
}
