// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Builds kvm-patches/ for the VMs' kernel, and exports it as a series.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::root::Root;
use super::{linux, overlay, packages};
use crate::cache::{CacheDir, Key};
use crate::checkout::{self, Snapshot};
use crate::cmd::{self, Run};
use crate::command;

const BUILD: &str = include_str!("../../scripts/build-kvm.sh");
const BUILD_SELFTESTS: &str = include_str!("../../scripts/build-kvm-selftests.sh");
pub const MODULES: [&str; 3] = ["kvm.ko", "kvm-amd.ko", "kvm-intel.ko"];

fn top() -> PathBuf {
    checkout::top().join("kvm-patches")
}

/// The new files, and the patches that hook them in.
pub fn source() -> Result<Snapshot> {
    Snapshot::take(&top(), |path| path.parent() != Some(Path::new("")))
}

/// As `source`, with a change to one of its new files or to one of the kernel's own.
pub fn mutated(root: &Root, file: &Path, from: &str, to: &str) -> Result<Snapshot> {
    let mut source = source()?;
    let text = String::from_utf8(match source.0.remove(file) {
        Some(text) => text,
        None => fs::read(linux::tree(root)?.join(file))?,
    })?;
    let name = file.display();
    ensure!(
        text.matches(from).count() == 1,
        "{name} does not have `{from}` once"
    );
    source.0.insert(file.into(), text.replace(from, to).into());
    Ok(source)
}

/// Returns a cache key that covers the patches, and the new files below `dirs`.
fn key(root: &Root, source: &Snapshot, dirs: &[&str]) -> Key {
    let matters = |path: &Path| dirs.iter().chain(&["patches"]).any(|d| path.starts_with(d));
    let files = source.0.iter().filter(|(path, _)| matters(path));
    files.fold(root.key.clone(), |key, (_, content)| key.with(content))
}

/// Runs `build` in a patched tree that is kept between builds, so that builds are incremental.
fn in_tree(root: &Root, source: &Snapshot, build: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let pristine = linux::tree(root)?;
    let key = root.key.clone().with(pristine.to_string_lossy().as_bytes());
    let (dir, _lock) = CacheDir::open("kvm-tree")?.workspace(&key)?;
    let tree = dir.join("tree");
    if !tree.exists() {
        let partial = tempfile::tempdir_in(&dir)?;
        copy_tree(&pristine, partial.path())?;
        fs::rename(partial.keep(), &tree)?;
    }
    overlay::apply(source, &pristine, &tree, &dir.join("journal"))?;
    build(&tree)
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    command!("cp -a {from}/. {to}").run()
}

/// Returns a directory with kvm.ko, kvm-amd.ko and kvm-intel.ko.
pub fn modules(root: &Root, source: &Snapshot) -> Result<PathBuf> {
    let key = key(root, source, &["arch", "include", "virt"]).with(BUILD);
    CacheDir::open("kvm")?.get(&key, "building KVM's modules", |out| {
        in_tree(root, source, |tree| {
            let log = out.join("log");
            root.command(tree, "sh")
                .args(["-c", BUILD, "sh", &root.release, &cmd::jobs().to_string()])
                .run_logged(&log)?;
            let log = fs::read_to_string(log)?;
            ensure!(!log.contains("kvm/link"), "there are warnings:\n{log}");
            let built = tree.join("arch/x86/kvm");
            MODULES
                .iter()
                .try_for_each(|name| checkout::copy(&built.join(name), &out.join(name)))
        })
    })
}

/// Returns a directory with these programs of tools/testing/selftests/kvm.
pub fn selftests(root: &Root, names: &[&str]) -> Result<PathBuf> {
    let source = source()?;
    let key = key(root, &source, &["include", "tools"]);
    let key = key.with(BUILD_SELFTESTS).with(names.join(" "));
    CacheDir::open("kvm-selftests")?.get(&key, "building KVM's selftests", |out| {
        in_tree(root, &source, |tree| {
            root.command(tree, "sh")
                .args(["-c", BUILD_SELFTESTS, "sh", &cmd::jobs().to_string()])
                .args(names)
                .run()?;
            let built = tree.join("tools/testing/selftests/kvm");
            names
                .iter()
                .try_for_each(|name| checkout::copy(&built.join(name), &out.join(name)))
        })
    })
}

/// Writes the series for `git am` to `out`, and returns its files.
pub fn export(root: &Root, out: &Path) -> Result<Vec<PathBuf>> {
    packages::install(&[packages::GIT])?;
    let (source, work) = (source()?, tempfile::tempdir()?);
    let git = |args: &[&str]| {
        let mut git = Command::new("git");
        // The user's own settings could add hooks, signatures or another format.
        git.env("GIT_CONFIG_GLOBAL", "/dev/null");
        git.args(["-c", "user.name=xtask", "-c", "user.email=xtask@localhost"]);
        git.current_dir(work.path()).args(args);
        git
    };
    copy_tree(&linux::tree(root)?, work.path())?;
    git(&["init", "--quiet"]).read()?;
    git(&["add", "--force", "."]).read()?;
    git(&["commit", "--quiet", "--message=Linux"]).read()?;

    let series = fs::read_to_string(top().join("series"))?;
    let lines: Vec<_> = series.lines().filter(|l| !l.starts_with('#')).collect();
    for line in &lines {
        let mut words = line.split(' ');
        let patch = words.next().context("an empty line in the series")?;
        git(&["am"]).arg(top().join("patches").join(patch)).read()?;
        for dir in words {
            for (path, content) in source.0.iter().filter(|(path, _)| path.starts_with(dir)) {
                checkout::write(&work.path().join(path), content)?;
            }
        }
        git(&["add", "--force", "."]).read()?;
        git(&["commit", "--quiet", "--amend", "--no-edit"]).read()?;
    }
    let files = git(&["format-patch", "--zero-commit", "--no-signature"])
        .arg(format!("-{}", lines.len()))
        .arg("--output-directory")
        .arg(std::path::absolute(out)?)
        .read()?;
    Ok(files.lines().map(PathBuf::from).collect())
}
