// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Makes and checks ioctl-specs/specs/abi/, from which the built-in specs get their constants and
//! layouts. The headers are those of the VMs' Debian release.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::checkout::{self, Snapshot};
use crate::cmd::Run;
use crate::setup::root::Root;

const GENERATOR: &str = "devfile-spec-abi";
const ABI: &str = "abi";

fn specs_dir() -> PathBuf {
    checkout::top().join("ioctl-specs/specs")
}

/// `cargo xtask specs`.
pub fn update() -> Result<()> {
    let (fresh, dir) = (generate(&Root::get()?, "gcc")?, specs_dir().join(ABI));
    if dir.exists() {
        fs::remove_dir_all(&dir)?;
    }
    fresh.write_to(&dir)
}

/// Fails unless the stored files are what `compiler` gives, with the headers in `root`.
pub fn check(root: &Root, compiler: &str) -> Result<()> {
    let fresh = generate(root, compiler)?.0;
    let stored = Snapshot::take(&specs_dir().join(ABI), |_| true)?.0;
    let mut names = BTreeSet::from_iter(fresh.keys().chain(stored.keys()));
    names.retain(|name| fresh.get(*name) != stored.get(*name));
    ensure!(
        names.is_empty(),
        "{compiler} disagrees with {names:?} in ioctl-specs/specs/{ABI}: run `cargo xtask specs`"
    );
    Ok(())
}

fn generate(root: &Root, compiler: &str) -> Result<Snapshot> {
    checkout::cargo()
        .args(["build", "--quiet", "--package=devfile-spec-compiler"])
        .run()?;
    let work = tempfile::tempdir()?;
    let work = work.path();
    let generator = checkout::target_dir()?.join("debug").join(GENERATOR);
    checkout::copy(&generator, &work.join(GENERATOR))?;
    let sources = Snapshot::take(&specs_dir(), |path| !path.starts_with(ABI))?;
    sources.write_to(work)?;
    fs::create_dir(work.join(ABI))?;

    let is_spec = |path: &&PathBuf| path.extension().is_some_and(|it| it == "spec");
    root.command(work, "env")
        .arg(format!("CC={compiler}"))
        .arg(Path::new(".").join(GENERATOR))
        .args(sources.0.keys().filter(is_spec))
        .run()?;
    Snapshot::take(&work.join(ABI), |_| true)
}
