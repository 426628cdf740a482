// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Landlock. Its rules bind to inodes and cannot be widened later, so they name the directories
//! in which a node may come back. Which nodes in there can be opened is up to `calls`.

use std::path::PathBuf;

use anyhow::ensure;
use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus, Scope, path_beneath_rules,
};

/// An older kernel applies as much of it as it knows.
const NEWEST: ABI = ABI::V6;

pub(crate) fn is_available() -> bool {
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V1))
        .and_then(Ruleset::create)
        .is_ok()
}

/// Directories that do not exist are left out.
pub(crate) fn restrict(directories: &[PathBuf], writable: bool) -> anyhow::Result<()> {
    let mut access = AccessFs::ReadFile | AccessFs::IoctlDev;
    access.set(AccessFs::WriteFile, writable);
    let status = Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .handle_access(AccessNet::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?
        .add_rules(path_beneath_rules(directories, access))?
        .restrict_self()?;
    ensure!(
        status.ruleset != RulesetStatus::NotEnforced,
        "the kernel lacks it"
    );
    Ok(())
}
