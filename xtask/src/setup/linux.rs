// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Fetches the kernel's source: all of it, or only the files that the tests need.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::apt::{self, Apt};
use super::root::Root;
use crate::cache::{CacheDir, Key};
use crate::checkout::Snapshot;
use crate::cmd::Run;
use crate::command;

const CHECKPATCH: [&str; 3] = [
    "scripts/checkpatch.pl",
    "scripts/spelling.txt",
    "scripts/const_structs.checkpatch",
];
/// What kvm-patches/ changes, and what KVM's modules and selftests are built from.
const KVM: &[&str] = &[
    "Documentation/virt/kvm",
    "arch/x86/kvm",
    "include/linux/kvm_host.h",
    "include/linux/kvm_para.h",
    "include/uapi/linux/kvm.h",
    "include/uapi/linux/kvm_para.h",
    "scripts/subarch.include",
    "tools/arch/x86",
    "tools/build/Build.include",
    "tools/include",
    "tools/lib/rbtree.c",
    "tools/testing/selftests/kselftest.h",
    "tools/testing/selftests/kselftest_harness.h",
    "tools/testing/selftests/kvm",
    "tools/testing/selftests/lib.mk",
    "virt/kvm",
];
const DRIVERS: &str = include_str!("../../../ci/modules/upstream.txt");

/// The kernel's checkpatch.pl.
pub fn checkpatch(root: &Root) -> Result<PathBuf> {
    Ok(tree(root)?.join(CHECKPATCH[0]))
}

/// The sources of the drivers that ci/modules/upstream.txt lists.
pub fn drivers(root: &Root) -> Result<Snapshot> {
    Snapshot::take(&tree(root)?, |path| {
        driver_paths().any(|listed| path.starts_with(listed))
    })
}

/// Returns the whole source tree.
pub fn source(root: &Root) -> Result<PathBuf> {
    let key = Key::of(&root.release);
    CacheDir::open("linux-tree")?.get(&key, "unpacking the kernel's source", |dir| {
        fetch(root, &[], dir)
    })
}

fn package(root: &Root) -> Result<String> {
    let (major, rest) = root.release.split_once('.').context("odd kernel release")?;
    let minor = rest.split('.').next().unwrap_or(rest);
    Ok(format!("linux-source-{major}.{minor}"))
}

fn driver_paths() -> impl Iterator<Item = &'static str> {
    DRIVERS
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// Returns a tree with checkpatch, the listed drivers and KVM. They are fetched together, because
/// the source package is large and slow to unpack.
pub(super) fn tree(root: &Root) -> Result<PathBuf> {
    let package = package(root)?;
    let paths = CHECKPATCH
        .into_iter()
        .chain(driver_paths())
        .chain(KVM.iter().copied());
    let members: Vec<_> = paths.map(|path| format!("{package}/{path}")).collect();
    let key = Key::of(&root.release).with(members.join(" "));
    CacheDir::open("linux-source")?.get(&key, "fetching the kernel's source", |dir| {
        fetch(root, &members, dir)
    })
}

/// Unpacks `members` of the source's archive into `dir`, or with none all of it.
pub fn fetch(root: &Root, members: &[String], dir: &Path) -> Result<()> {
    let package = &package(root)?;
    let download = tempfile::tempdir_in(dir)?;
    let apt = Apt::new("deb", apt::SUITE)?;
    apt.get(download.path()).args(["download", package]).run()?;
    Command::new("sh")
        .args(["-c", "dpkg-deb --extract ./*.deb ."])
        .current_dir(&download)
        .run()?;
    let download = download.path();
    command!("tar --strip-components=1 -xf {download}/usr/src/{package}.tar.xz {members...}")
        .current_dir(dir)
        .run()
}
