// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The linters that neither rustup nor a system package brings by default.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::packages::PYTHON;
use crate::cache::{CacheDir, Key};
use crate::checkout;
use crate::cmd::Run;

/// Pinned, so that a new release of a linter cannot fail an old commit.
const PYTHON_LINTERS: &[&str] = &["mypy==1.18.2", "ruff==0.14.0"];

pub fn make_venv(dir: &Path, packages: &[&str]) -> Result<()> {
    Command::new(PYTHON).args(["-m", "venv"]).arg(dir).run()?;
    Command::new(dir.join("bin/python3"))
        .args(["-m", "pip", "install", "--quiet"])
        .args(packages)
        .run()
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
    let mut command = Command::new(venv.join("bin/python3"));
    command.args(["-m", module]);
    Ok(command)
}

/// Runs `cargo SUBCOMMAND`, which comes in rustup's `component`.
pub fn cargo_component(subcommand: &str, component: &str) -> Result<Command> {
    if !checkout::cargo().args([subcommand, "--version"]).succeeds() {
        Command::new("rustup")
            .args(["component", "add", component])
            .run()?;
    }
    let mut cargo = checkout::cargo();
    cargo.arg(subcommand);
    Ok(cargo)
}
