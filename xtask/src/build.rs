// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask build`: builds QEMU, the modules and the daemon, and prints their paths.

use anyhow::{Context, Result};
use xtask::setup::Artifacts;

pub fn run() -> Result<()> {
    let Artifacts {
        root,
        boot,
        qemu,
        product,
        ..
    } = Artifacts::all()?;
    let product = product.context("the product has not been built")?;
    let modules = product
        .modules
        .join("usr/lib/modules")
        .join(root.release)
        .join("updates");
    for (name, path) in [
        ("qemu", qemu),
        ("daemon", product.daemon),
        ("modules", modules),
        ("kernel", boot.kernel),
    ] {
        println!("{name:8}{}", path.display());
    }
    Ok(())
}
