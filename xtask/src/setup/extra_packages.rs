// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Unpacks Debian packages that only some tests need, as a layer over the VMs' system.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::apt::{self, Apt};
use super::root::Root;
use crate::cache::CacheDir;
use crate::cmd::Run;
use crate::command;

const IMAGE: &str = "packages.img";
const UNPACK: &str = r#"
mkdir tree
for deb in *.deb; do
    [ ! -e "$deb" ] || dpkg-deb --extract "$deb" tree
done
rm -rf ./*.deb tree/usr/share/doc tree/usr/share/locale tree/usr/share/man
"#;

/// Returns an image of `packages` and of all that they need beyond `root`. Their maintainer scripts
/// are not run. The programs of a package `NAME:i386` take the place of the 64-bit ones.
pub fn image(root: &Root, packages: &[String]) -> Result<PathBuf> {
    let list = packages.join(" ");
    let key = root.packages_key.clone().with(&list).with(UNPACK);
    let doing = format!("fetching {list}");
    let dir = CacheDir::open("extra-packages")?.get(&key, &doing, |dir| {
        fs::create_dir(dir.join("partial"))?;
        let apt = if list.contains(":i386") {
            Apt::with_i386()?
        } else {
            Apt::new("deb", apt::SUITE)?
        };
        let status = root.tree.join("var/lib/dpkg/status");
        apt.get(dir)
            .args(["install", "--yes", "--download-only"])
            .args(["--no-install-recommends", "-oDebug::NoLocking=1"])
            .arg(format!("-oDir::Cache::Archives={}", dir.display()))
            .arg(format!("-oDir::State::Status={}", status.display()))
            .arg("--")
            .args(packages)
            .run_logged(&dir.join("log"))?;
        command!("sh -ec {UNPACK}").current_dir(dir).run()?;
        root.make_image(&dir.join("tree"), dir, IMAGE)?;
        Ok(fs::remove_dir_all(dir.join("tree"))?)
    })?;
    Ok(dir.join(IMAGE))
}
