// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Finds the checkout, runs cargo in it, and reads its source files.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cache::Key;
use crate::cmd::Run;

/// The checkout's top directory.
pub fn top() -> PathBuf {
    // Cargo's value at run time is right even if the checkout has moved since the build. It names
    // whichever of the workspace's packages is running.
    let package = env::var_os("CARGO_MANIFEST_DIR");
    let package = PathBuf::from(package.unwrap_or(env!("CARGO_MANIFEST_DIR").into()));
    let top = package.ancestors().find(|dir| dir.join("xtask").is_dir());
    top.expect("the package is in the checkout").to_owned()
}

/// Cargo, ready to run in the checkout.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(top());
    // `cargo run` sets these variables to describe the running package. If they were passed on, a
    // build script that watches one would rerun at each switch between xtask and plain cargo.
    let describes_xtask = |name: &OsString| {
        let prefixes: [&[u8]; 2] = [b"CARGO_PKG_", b"CARGO_MANIFEST_"];
        prefixes.iter().any(|p| name.as_bytes().starts_with(p))
    };
    for name in env::vars_os().map(|(name, _)| name).filter(describes_xtask) {
        cargo.env_remove(name);
    }
    cargo
}

/// Cargo's target directory.
pub fn target_dir() -> Result<PathBuf> {
    let args = ["metadata", "--no-deps", "--format-version=1"];
    let metadata: serde_json::Value = serde_json::from_str(&cargo().args(args).read()?)?;
    let path = metadata["target_directory"].as_str();
    Ok(path.context("cargo names no target directory")?.into())
}

/// The source files below `dir`, relative to it and sorted.
pub fn sources(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(relative) = pending.pop() {
        let path = dir.join(&relative);
        for entry in fs::read_dir(&path).with_context(|| path.display().to_string())? {
            let entry = entry?;
            if !is_source(&entry.file_name().to_string_lossy()) {
                continue;
            }
            let list = if entry.path().is_dir() {
                &mut pending
            } else {
                &mut files
            };
            list.push(relative.join(entry.file_name()));
        }
    }
    files.sort();
    Ok(files)
}

fn is_source(name: &str) -> bool {
    const PRODUCTS: [&str; 4] = ["target", "__pycache__", "Module.symvers", "modules.order"];
    const SUFFIXES: [&str; 5] = [".o", ".ko", ".mod", ".mod.c", "~"];
    !name.starts_with('.')
        && !PRODUCTS.contains(&name)
        && !SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// A directory's source files at one moment. A build takes both its key and its input from here,
/// so an edit during the build cannot leave a cache entry under the wrong key.
#[derive(Default)]
pub struct Snapshot(pub BTreeMap<PathBuf, Vec<u8>>);

impl Snapshot {
    /// Reads the files below `dir` for whose relative paths `wanted` holds.
    pub fn take(dir: &Path, wanted: impl Fn(&Path) -> bool) -> Result<Self> {
        let mut files = BTreeMap::new();
        for path in sources(dir)?.into_iter().filter(|path| wanted(path)) {
            let content = fs::read(dir.join(&path)).with_context(|| path.display().to_string())?;
            files.insert(path, content);
        }
        Ok(Self(files))
    }

    pub fn key(&self) -> Key {
        self.0.iter().fold(Key::default(), |key, (path, content)| {
            key.with(path.as_os_str().as_bytes()).with(content)
        })
    }

    pub fn write_to(&self, dir: &Path) -> Result<()> {
        self.0
            .iter()
            .try_for_each(|(path, content)| write(&dir.join(path), content))
    }
}

/// Writes a file, and makes the directories that lead to it.
pub fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, content))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Copies a file, and makes the directories that lead to the copy.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    to.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::copy(from, to).map(drop))
        .with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}
