// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Fetches virtiofsd, which the benchmark compares forwarding with.

use std::path::PathBuf;

use anyhow::Result;

use super::apt::{self, Apt};
use super::root::Root;
use crate::cache::CacheDir;
use crate::cmd::Run;

/// Returns the start of a command line that runs virtiofsd on this machine. The binary is from the
/// VMs' Debian release, so it is given the libraries of the VMs' root.
pub fn command(root: &Root) -> Result<[PathBuf; 4]> {
    let dir = CacheDir::open("virtiofsd")?.get(&root.key, "fetching virtiofsd", |dir| {
        let apt = Apt::new("deb", apt::SUITE)?;
        apt.get(dir).args(["download", "virtiofsd"]).run()?;
        let unpack = "dpkg-deb --extract virtiofsd_*.deb .";
        root.command(dir, "sh").args(["-ec", unpack]).run()
    })?;
    let libraries = root.tree.join("usr/lib/x86_64-linux-gnu");
    Ok([
        libraries.join("ld-linux-x86-64.so.2"),
        "--library-path".into(),
        libraries,
        dir.join("usr/libexec/virtiofsd"),
    ])
}
