// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Makes and checks ioctl-specs/specs/abi/, from which the built-in specs get their constants and
//! layouts. The headers are those of the VMs' Debian release.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::checkout::{self, Snapshot};
use crate::cmd::Run;
use crate::command;
use crate::setup::arm64;
use crate::setup::root::Root;

const GENERATOR: &str = "devfile-spec-abi";
const ABI: &str = "abi";
/// The line from which on a file is about i386 programs.
const I386: &[u8] = b"abi i386\n";

fn specs_dir() -> PathBuf {
    checkout::top().join("ioctl-specs/specs")
}

/// `cargo xtask specs`.
pub fn update() -> Result<()> {
    let (fresh, dir) = (for_x86_64()?, specs_dir().join(ABI));
    if dir.exists() {
        fs::remove_dir_all(&dir)?;
    }
    fresh.write_to(&dir)
}

/// Fails unless the stored files are what `update` would write.
pub fn check() -> Result<()> {
    compare(
        for_x86_64()?,
        stored()?,
        "are out of date: run `cargo xtask specs`",
    )
}

/// Fails unless the stored files are also true of arm64.
pub fn check_on_arm64() -> Result<()> {
    // The cross compiler's own kernel headers are of an older release than the VMs'.
    let (work, include) = (tempfile::tempdir()?, Root::get()?.tree.join("usr/include"));
    let headers = work.path().join("include");
    fs::create_dir(&headers)?;
    command!("cp -rL aarch64-linux-gnu/asm asm-generic drm linux rdma sound {headers}")
        .current_dir(include)
        .run()?;
    let fresh = generate(
        &arm64::root()?,
        "aarch64-linux-gnu-gcc -Iinclude",
        work.path(),
    )?;
    let mut stored = stored()?;
    for text in stored.0.values_mut() {
        let i386 = text.windows(I386.len()).position(|line| line == I386);
        text.truncate(i386.unwrap_or(text.len()));
    }
    compare(fresh, stored, "differ on arm64")
}

fn stored() -> Result<Snapshot> {
    Snapshot::take(&specs_dir().join(ABI), |_| true)
}

fn for_x86_64() -> Result<Snapshot> {
    generate(&Root::get()?, "gcc", tempfile::tempdir()?.path())
}

fn compare(Snapshot(fresh): Snapshot, Snapshot(stored): Snapshot, complaint: &str) -> Result<()> {
    let mut names = BTreeSet::from_iter(fresh.keys().chain(stored.keys()));
    names.retain(|name| fresh.get(*name) != stored.get(*name));
    ensure!(
        names.is_empty(),
        "{names:?} in ioctl-specs/specs/{ABI} {complaint}"
    );
    Ok(())
}

fn generate(root: &Root, compiler: &str, work: &Path) -> Result<Snapshot> {
    checkout::cargo()
        .args(["build", "--quiet", "--package=devfile-spec-compiler"])
        .run()?;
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
