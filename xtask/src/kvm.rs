// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask kvm`: exports kvm-patches/ as a series, and builds KVM's modules with it.

use std::fs;

use anyhow::Result;
use xtask::checkout;
use xtask::setup::kvm;
use xtask::setup::root::Root;

pub fn run() -> Result<()> {
    let root = Root::get()?;
    let series = checkout::target_dir()?.join("kvm-series");
    if series.exists() {
        fs::remove_dir_all(&series)?;
    }
    kvm::export(&root, &series)?;
    let modules = kvm::modules(&root, &kvm::source()?)?;
    println!("series   {}", series.display());
    println!("modules  {} (for {})", modules.display(), root.release);
    Ok(())
}
