// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Parses the suites in ci/system/suites, and expands them into runs. docs/internals/testing.md
//! describes each key.

use std::collections::BTreeSet;
use std::fs;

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
    pub qemu_args: Vec<String>,
    #[serde(default)]
    pub daemon_args: Vec<String>,
    #[serde(default)]
    kernels: Vec<Versions>,
    #[serde(default)]
    slow_kernels: Vec<Versions>,
    #[serde(default)]
    qemus: Vec<StockQemu>,
    #[serde(default)]
    slow_qemus: Vec<StockQemu>,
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
    #[serde(default = "default_notify")]
    notify: Vec<Notify>,
    #[serde(default)]
    slow: bool,
    /// In seconds.
    #[serde(default = "default_limit")]
    pub limit: u64,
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
            for mode in modes {
                suite.machines(*mode).check()?;
            }
        }
        Ok(suite)
    }

    /// Returns a rig configuration with the suite's mode, outer kernel, CPUs and memory.
    pub fn machines(&self, mode: Mode) -> Config {
        let usual = Config::default();
        Config {
            mode,
            outer_kernel: self.outer_kernel.filter(|_| mode.is_nested()),
            cpus: self.cpus,
            memory_mib: self.memory.unwrap_or(usual.memory_mib),
            ..usual
        }
    }

    fn modes_of<'a>(&'a self, test: &'a Test) -> &'a [Mode] {
        test.modes.as_ref().unwrap_or(&self.modes)
    }

    /// Whether the default run has `test` in `mode`, unless the test is slow.
    fn is_default(&self, test: &Test, mode: Mode) -> bool {
        let listed = test.by_default.as_ref().or(self.by_default.as_ref());
        listed.map_or(!mode.is_nested(), |modes| modes.contains(&mode))
    }

    /// Returns a group for each mode, on each of the suite's pairs of kernels and on each of its
    /// unpatched QEMUs. Versions `chosen` on the command line replace the suite's own.
    pub fn groups(&self, chosen: Versions) -> impl Iterator<Item = Group<'_>> {
        let has_choice = chosen != Versions::default();
        let kernels = self.kernels.iter().chain(&self.slow_kernels).copied();
        let qemus = self.qemus.iter().chain(&self.slow_qemus);
        let qemus = qemus.map(|qemu| Versions {
            qemu: Some(*qemu),
            ..Versions::default()
        });
        let usual = (has_choice || kernels.clone().next().is_none()).then_some(None);
        let own = kernels.chain(qemus).filter(move |_| !has_choice);
        usual
            .into_iter()
            .chain(own.map(Some))
            .flat_map(|it| self.groups_on(it))
    }

    fn groups_on(&self, versions: Option<Versions>) -> impl Iterator<Item = Group<'_>> {
        let qemu = versions.and_then(|it| it.qemu);
        let suite = match (versions, qemu) {
            (_, Some(qemu)) => format!("{}/{qemu}", self.name),
            (
                Some(Versions {
                    guest, driver_vm, ..
                }),
                None,
            ) => {
                format!("{}/{}-with-{}", self.name, guest.name(), driver_vm.name())
            }
            (None, None) => self.name.clone(),
        };
        let mut modes = vec![Mode::DriverVm, Mode::Host, Mode::Kvm, Mode::NestedHost];
        modes.retain(|mode| qemu.is_none() || !mode.is_nested());
        let is_slow = versions.is_some_and(|it| self.slow_kernels.contains(&it))
            || qemu.is_some_and(|it| self.slow_qemus.contains(&it));
        modes.into_iter().map(move |mode| {
            // Order the runs by `--notify` first, because changing it restarts the daemon.
            let mut runs = Vec::new();
            for notify in [Notify::Adaptive, Notify::Interrupt, Notify::Poll] {
                for test in &self.tests {
                    if test.notify.contains(&notify) && self.modes_of(test).contains(&mode) {
                        let is_extra = !self.is_default(test, mode);
                        runs.push(Run {
                            needs_slow: is_slow || test.slow || (is_extra && !mode.is_nested()),
                            needs_nested: is_extra && mode.is_nested(),
                            name: format!("system/{suite}/{}/{mode}/{notify}", test.name),
                            test,
                            notify,
                        });
                    }
                }
            }
            Group {
                suite: self,
                mode,
                versions,
                runs,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let runs = suite.groups(Versions::default()).flat_map(|it| it.runs);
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
        let runs = suite.groups(Versions::default());
        let runs = runs.flat_map(|group| group.runs);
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
