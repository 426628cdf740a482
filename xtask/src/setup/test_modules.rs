// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Builds the modules that only tests load: ci/modules/, and the upstream drivers that it names.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::root::Root;
use super::{linux, modules};
use crate::cache::CacheDir;
use crate::checkout::{self, Snapshot};

/// The sources in ci/modules/, which also build without the upstream drivers.
pub fn source() -> Result<Snapshot> {
    Snapshot::take(&checkout::top().join("ci/modules"), |_| true)
}

/// Returns a directory with each module's `NAME.ko`. `root` must have a kernel of the default
/// version.
pub fn get(root: &Root) -> Result<PathBuf> {
    let mut source = source()?;
    for (path, content) in linux::drivers(&Root::get()?)?.0 {
        source.0.insert(Path::new("linux").join(path), content);
    }
    let key = root.key.clone().with(source.key().name());
    CacheDir::open("test-modules")?.get(&key, "building the tests' kernel modules", |out| {
        let build = tempfile::tempdir()?;
        eprint!("{}", modules::make(root, &source, build.path(), &[])?);
        for object in fs::read_to_string(build.path().join("modules.order"))?.lines() {
            let module = Path::new(object.trim_start_matches("/mnt/")).with_extension("ko");
            let name = module.file_name().context("odd line in modules.order")?;
            checkout::copy(&build.path().join(&module), &out.join(name))?;
        }
        Ok(())
    })
}
