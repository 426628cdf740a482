// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Builds a kernel with KASAN, lockdep and kmemleak.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::apt::{self, Apt};
use super::linux;
use super::root::Root;
use crate::cache::CacheDir;
use crate::cmd::{self, Run};

const BUILD: &str = include_str!("../../scripts/build-debug-kernel.sh");
const CONFIG: &str = include_str!("../../scripts/debug-kernel.config");
/// The packages that the kernel's build needs and that the VMs' root lacks.
const TOOLS: &str = "bc bison flex libelf-dev libelf1t64 m4 zlib1g-dev";

/// Returns a directory for `Root::with_kernel`.
pub fn get(root: &Root) -> Result<PathBuf> {
    let key = root.key.clone().with(TOOLS);
    let doing = "building the debug kernel (the first time, about 25 CPU minutes)";
    CacheDir::open("debug-kernel")?.get(&key.clone().with(BUILD).with(CONFIG), doing, |out| {
        // Keep the build tree between builds, so that a new option rebuilds only what it affects.
        let (dir, _lock) = CacheDir::open("debug-kernel-build")?.workspace(&key)?;
        fill_once(&dir.join("source"), |dir| linux::fetch(root, &[], dir))?;
        fill_once(&dir.join("tools"), |dir| fetch_tools(root, dir))?;
        fs::write(dir.join("config"), CONFIG)?;
        root.command(&dir, "sh")
            .args(["-c", BUILD, "sh", &cmd::jobs().to_string()])
            .run_logged(&dir.join("log"))?;
        fs::rename(dir.join("tree"), out.join("tree"))?;
        root.make_modules_image(out)
    })
}

fn fill_once(dir: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if dir.exists() {
        return Ok(());
    }
    let partial = dir.with_extension("partial");
    if partial.exists() {
        fs::remove_dir_all(&partial)?;
    }
    fs::create_dir(&partial)?;
    fill(&partial)?;
    Ok(fs::rename(partial, dir)?)
}

fn fetch_tools(root: &Root, dir: &Path) -> Result<()> {
    let apt = Apt::new("deb", apt::SUITE)?;
    apt.get(dir).arg("download").args(TOOLS.split(' ')).run()?;
    let unpack = r#"for package in *.deb; do dpkg-deb --extract "$package" .; done"#;
    root.command(dir, "sh").args(["-ec", unpack]).run()
}
