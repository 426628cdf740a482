// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Chooses the VMs' kernels, and fetches those of Debian's other releases.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::apt::Apt;
use super::debug_kernel;
use super::root::Root;
use crate::cache::{CacheDir, Key};
use crate::cmd::Run;

const UNPACK: &str = include_str!("../../scripts/unpack-kernel.sh");

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kernel {
    /// Debian 12's
    #[value(name = "6.1")]
    #[serde(rename = "6.1")]
    Bookworm,
    /// Debian 13's
    #[default]
    #[value(name = "6.12")]
    #[serde(rename = "6.12")]
    Trixie,
    /// The newest in trixie-backports
    Backports,
    /// 6.12 with KASAN, lockdep and kmemleak, built from source
    Debug,
}

impl Kernel {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bookworm => "6.1",
            Self::Trixie => "6.12",
            Self::Backports => "backports",
            Self::Debug => "debug",
        }
    }

    /// The VMs' system, with this kernel.
    pub fn root(self) -> Result<Root> {
        let root = Root::get()?;
        let dir = match self {
            Self::Trixie => return Ok(root),
            Self::Bookworm => fetch(&root, "bookworm")?,
            Self::Backports => fetch(&root, "trixie-backports")?,
            Self::Debug => debug_kernel::get(&root)?,
        };
        root.with_kernel(self, dir)
    }
}

fn fetch(root: &Root, suite: &str) -> Result<PathBuf> {
    let doing = format!("fetching the kernel of {suite}");
    CacheDir::open("kernel")?.get(&Key::of(suite).with(UNPACK), &doing, |dir| {
        let apt = Apt::new("deb", suite)?;
        let depends = apt
            .cache()
            .args(["depends", "--recurse", "--important"])
            .args(["linux-image-amd64", "linux-headers-amd64"])
            .read()?;
        let packages: BTreeSet<_> = depends.lines().filter(|l| is_of_one_kernel(l)).collect();
        ensure!(!packages.is_empty(), "{suite} has no kernel for amd64");
        apt.get(dir).arg("download").args(packages).run()?;
        root.command(dir, "sh").args(["-c", UNPACK]).run()?;
        root.make_modules_image(dir)
    })
}

/// Whether `package` belongs to one kernel version, as opposed to being a metapackage or a tool.
/// Debian's releases split a kernel differently, but always name the packages `linux-PART-VERSION`.
fn is_of_one_kernel(package: &str) -> bool {
    let mut words = package.split('-');
    words.next() == Some("linux")
        && words
            .nth(1)
            .is_some_and(|word| word.starts_with(|c: char| c.is_ascii_digit()))
}
