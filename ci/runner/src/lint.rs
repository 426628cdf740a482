// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The lints of `cargo xtask test`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use xtask::checkout;
use xtask::cmd::Run;
use xtask::command;
use xtask::setup::root::Root;
use xtask::setup::{kvm, linux, modules, packages, qemu, test_modules, tools};
use xtask::spec_abi;

use crate::runner::Runner;

type Lint = fn() -> Result<()>;

const LINTS: &[(&str, Lint)] = &[
    ("lint/rustfmt", rustfmt),
    ("lint/clippy", clippy),
    ("lint/kernel-checkpatch", kernel_checkpatch),
    ("lint/kernel-w1-sparse", kernel_w1_sparse),
    ("lint/kvm-checkpatch", kvm_checkpatch),
    ("lint/qemu-checkpatch", qemu_checkpatch),
    ("lint/spec-abi", spec_abi::check),
    ("lint/shellcheck", shellcheck),
    ("lint/ruff", ruff),
    ("lint/mypy", mypy),
];

pub fn run(runner: &mut Runner) {
    for (name, lint) in LINTS {
        if runner.select(name, None) {
            let test = || packages::install(packages::TESTS).and_then(|()| lint());
            runner.add(name, false, test);
        }
    }
    runner.run_queue();
}

/// Runs the kernel's or QEMU's checkpatch.pl, so that it prints only its findings.
fn checkpatch(script: &Path) -> Command {
    let mut perl = command!("perl {script} --no-tree --quiet --terse --no-summary");
    perl.current_dir(checkout::top());
    perl
}

fn rustfmt() -> Result<()> {
    tools::cargo_component("fmt", "rustfmt")?
        .args(["--all", "--check"])
        .run()
}

fn clippy() -> Result<()> {
    packages::install(packages::WORKSPACE)?;
    let args = ["--workspace", "--all-targets", "--", "--deny=warnings"];
    tools::cargo_component("clippy", "clippy")?.args(args).run()
}

fn kernel_checkpatch() -> Result<()> {
    checkpatch(&linux::checkpatch(&Root::get()?)?)
        .args(["--show-types", "--file"])
        .args(files("guest-driver", &["c", "h"])?)
        .args(files("ci/modules", &["c", "h"])?)
        .run()
}

fn kernel_w1_sparse() -> Result<()> {
    Command::new(checkout::top().join("guest-driver/check-layers.sh")).run()?;
    let root = Root::get()?;
    modules::check(&root, &modules::source()?)?;
    modules::check(&root, &test_modules::source()?)
}

fn kvm_checkpatch() -> Result<()> {
    let (root, series) = (Root::get()?, tempfile::tempdir()?);
    checkpatch(&linux::checkpatch(&root)?)
        .arg("--show-types")
        // Whoever submits the series signs it, and MAINTAINERS covers its new files by patterns.
        .args(["--no-signoff", "--ignore=FILE_PATH_CHANGES"])
        .args(kvm::export(&root, series.path())?)
        .run()
}

fn qemu_checkpatch() -> Result<()> {
    let script = qemu::Source::get()?.tree.join("scripts/checkpatch.pl");

    checkpatch(&script)
        .args(["--no-signoff", "--file"])
        .args(files("qemu-device", &["c", "h"])?)
        .run()?;
    checkpatch(&script)
        .args(["--no-signoff", "--patch"])
        .args(files("qemu-device", &["patch"])?)
        .run()
}

fn shellcheck() -> Result<()> {
    command!("shellcheck --external-sources .ci/run ci/packaging/debian/vhost-devfile.postinst")
        .current_dir(checkout::top())
        .args(files("", &["sh"])?)
        .run()
}

fn ruff() -> Result<()> {
    tools::python_linter("ruff")?
        .current_dir(checkout::top())
        .args(["check", "--quiet", "--no-cache", "--config=ci/ruff.toml"])
        .args(files("", &["py"])?)
        .run()
}

fn mypy() -> Result<()> {
    let is_test =
        |path: &PathBuf| path.starts_with("ci/system") || path.iter().any(|part| part == "tests");
    tools::python_linter("mypy")?
        .current_dir(checkout::top())
        .args(["--config-file=ci/mypy.ini", "--no-error-summary"])
        .args(
            files("", &["py"])?
                .into_iter()
                .filter(|path| !is_test(path)),
        )
        .run()
}

/// The files below `dir` that have one of the `extensions`, relative to the checkout.
fn files(dir: &str, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let wanted = |path: &PathBuf| {
        path.extension()
            .is_some_and(|e| extensions.iter().any(|x| e == *x))
    };
    let all = checkout::sources(&checkout::top().join(dir))?;
    let files: Vec<_> = all
        .into_iter()
        .filter(wanted)
        .map(|path| Path::new(dir).join(path))
        .collect();
    ensure!(
        !files.is_empty(),
        "no {extensions:?} files to check in ./{dir}"
    );
    Ok(files)
}
