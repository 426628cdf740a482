// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The linters that neither rustup nor a system package brings by default.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::packages::PYTHON;
use crate::cache::{CacheDir, Key};
use crate::checkout;
use crate::cmd::Run;
use crate::command;

/// Pinned, so that a new release of a linter cannot fail an old commit.
const PYTHON_LINTERS: &[&str] = &["mypy==1.18.2", "ruff==0.14.0"];

pub fn make_venv(dir: &Path, packages: &[&str]) -> Result<()> {
    command!("{PYTHON} -m venv {dir}").run()?;
    command!("{dir}/bin/python3 -m pip install --quiet {packages...}").run()
}

/// Runs ruff or mypy.
pub fn python_linter(module: &str) -> Result<Command> {
    let version = Command::new(PYTHON).arg("--version").read()?;
    let key = Key::of(version).with(PYTHON_LINTERS.join(" "));
    let venv = CacheDir::open("python")?.get(&key, "installing ruff and mypy", |dir| {
        make_venv(dir, PYTHON_LINTERS)
    })?;
    // The cache renames the venv after building it, which breaks its scripts but not its
    // interpreter.
    Ok(command!("{venv}/bin/python3 -m {module}"))
}

/// Runs `cargo SUBCOMMAND`, which comes in rustup's `component`.
pub fn cargo_component(subcommand: &str, component: &str) -> Result<Command> {
    if !checkout::cargo().args([subcommand, "--version"]).succeeds() {
        command!("rustup component add {component}").run()?;
    }
    let mut cargo = checkout::cargo();
    cargo.arg(subcommand);
    Ok(cargo)
}
