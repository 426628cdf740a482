// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask build`: builds QEMU, the modules and the daemon, and prints their paths.

use anyhow::Result;
use xtask::setup::Artifacts;

pub fn run() -> Result<()> {
    let artifacts = Artifacts::all()?;
    let product = artifacts.product()?;
    let modules = product.modules.join("usr/lib/modules");
    let modules = modules.join(&artifacts.root.release).join("updates");
    for (name, path) in [
        ("qemu", &artifacts.qemu),
        ("daemon", &product.daemon),
        ("modules", &modules),
        ("kernel", &artifacts.boot.kernel),
    ] {
        println!("{name:8}{}", path.display());
    }
    Ok(())
}
