// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Builds the directory that system tests know as `$PROGRAMS`.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use xtask::cache::{CacheDir, Key};
use xtask::checkout::{self, Snapshot};
use xtask::cmd::Run;
use xtask::setup::kernel::Kernel;
use xtask::setup::root::Root;
use xtask::setup::test_modules;

const BUILD: &str = include_str!("build-programs.sh");

/// Returns a copy of ci/system/programs in which each C program has been compiled. The tests'
/// kernel modules are in its modules/, if they can be built for `root`'s kernel.
pub fn get(root: &Root) -> Result<PathBuf> {
    let programs = compiled()?;
    if !matches!(root.kernel, Kernel::Trixie | Kernel::Debug) {
        return Ok(programs);
    }
    let modules = test_modules::get(root)?;
    let key = Key::of(programs.as_os_str().as_bytes()).with(modules.as_os_str().as_bytes());
    CacheDir::open("programs-and-modules")?.get(&key, "gathering the test programs", |dir| {
        let copy = |from: &Path, to: &Path| Command::new("cp").arg("-aT").args([from, to]).run();
        copy(&modules, &dir.join("modules"))?;
        copy(&programs, dir)?;
        Command::new("chmod").args(["-R", "755"]).arg(dir).run()
    })
}

fn compiled() -> Result<PathBuf> {
    let root = Root::get()?;
    let source = Snapshot::take(&checkout::top().join("ci/system/programs"), |_| true)?;
    let key = root.key.clone().with(BUILD).with(source.key().name());
    CacheDir::open("programs")?.get(&key, "building the test programs", |dir| {
        source.write_to(dir)?;
        root.command(dir, "bash").args(["-c", BUILD]).run()
    })
}
