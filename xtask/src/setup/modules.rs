// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Builds guest-driver/ for the VMs' kernel.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::overlay;
use super::root::Root;
use crate::cache::CacheDir;
use crate::checkout::{self, Snapshot};
use crate::cmd::{self, Run};
use crate::command;

const INDEX_MODULES: &str = include_str!("../../scripts/index-modules.sh");
const UDEV_RULES: [&str; 2] = ["10-virtio-devfile.rules", "99-virtio-devfile.rules"];

pub fn source() -> Result<Snapshot> {
    Snapshot::take(&checkout::top().join("guest-driver"), |_| true)
}

/// What the guest driver adds to systemd's units.
pub fn drop_ins() -> Result<Snapshot> {
    Snapshot::take(&checkout::top().join("guest-driver/systemd"), |_| true)
}

/// Builds a copy of `source` in `dir`, and returns what the build printed.
pub fn make(root: &Root, source: &Snapshot, dir: &Path, options: &[&str]) -> Result<String> {
    let nothing = tempfile::tempdir()?;
    overlay::apply(source, nothing.path(), dir, &dir.join(".journal"))?;
    let log = dir.join(".log");
    root.command(dir, "make")
        .args(["--silent", "--keep-going", "M=/mnt", "modules"])
        .arg(format!("--directory=/lib/modules/{}/build", root.release))
        .arg(format!("--jobs={}", cmd::jobs()))
        // Nothing reads the modules' BTF, and it takes longer to make than their code.
        .arg("CONFIG_DEBUG_INFO_BTF_MODULES=")
        .args(options)
        .run_logged(&log)?;
    Ok(fs::read_to_string(log)?)
}

/// Fails if the compiler with `W=1`, or sparse, prints any warning.
pub fn check(root: &Root, source: &Snapshot) -> Result<()> {
    const OPTIONS: [&str; 2] = ["W=1", "C=1"];
    let key = root
        .key
        .clone()
        .with(OPTIONS.join(" "))
        .with(source.key().name());
    // The cache entry is empty. Its existence records that these sources had no warnings.
    let clean = CacheDir::open("clean-modules")?.get(&key, "checking the kernel modules", |_| {
        let dir = tempfile::tempdir()?;
        let output = make(root, source, dir.path(), &OPTIONS)?;
        ensure!(output.is_empty(), "`make W=1 C=1` has warnings:\n{output}");
        Ok(())
    });
    clean.map(drop)
}

/// Returns a tree to lay over the root, in which modprobe finds our modules beside Debian's, and
/// udev our rules.
pub fn installed(root: &Root) -> Result<PathBuf> {
    let source = source()?;
    let key = root
        .key
        .clone()
        .with(INDEX_MODULES)
        .with(UDEV_RULES.join(" "))
        .with(source.key().name());
    CacheDir::open("modules")?.get(&key, "building the kernel modules", |out| {
        // Each checkout keeps its build tree, so that an edit rebuilds only what it affects.
        let tree_key = root
            .key
            .clone()
            .with(checkout::top().as_os_str().as_bytes());
        let (build, _lock) = CacheDir::open("modules-build")?.workspace(&tree_key)?;
        eprint!("{}", make(root, &source, &build, &[])?);

        let modules = out.join("usr/lib/modules").join(&root.release);
        let updates = modules.join("updates");
        for object in fs::read_to_string(build.join("modules.order"))?.lines() {
            let module = Path::new(object.trim_start_matches("/mnt/")).with_extension("ko");
            checkout::copy(&build.join(&module), &updates.join(&module))?;
        }
        for file in fs::read_dir(index(root, &updates)?)? {
            let file = file?;
            checkout::copy(&file.path(), &modules.join(file.file_name()))?;
        }
        drop_ins()?.write_to(&out.join("usr/lib/systemd/system"))?;
        let rules = out.join("usr/lib/udev/rules.d");
        let copy = |name: &&str| checkout::copy(&build.join(name), &rules.join(name));
        UDEV_RULES.iter().try_for_each(copy)
    })
}

/// Runs depmod, which is slow because it unpacks all of Debian's modules. So the result is cached
/// for as long as our modules' names, aliases and dependencies stay the same.
fn index(root: &Root, updates: &Path) -> Result<PathBuf> {
    let facts = "find . -name '*.ko' | sort | xargs modinfo | grep -E '^(filename|alias|.*dep.*):'";
    let facts = root
        .command(updates, "bash")
        .args(["-o", "pipefail", "-c", facts])
        .read()?;
    let key = root.key.clone().with(INDEX_MODULES).with(facts);
    CacheDir::open("module-index")?.get(&key, "indexing the kernel modules", |out| {
        let copy = out.join("updates");
        command!("cp -r {updates} {copy}").run()?;
        root.command(out, "sh")
            .args(["-c", INDEX_MODULES, "sh", &root.release])
            .run()?;
        Ok(fs::remove_dir_all(copy)?)
    })
}
