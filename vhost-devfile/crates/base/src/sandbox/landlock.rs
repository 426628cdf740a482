// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The Landlock rules. A rule binds to an inode and cannot be widened later, while a replugged node
//! gets a new inode. So the rules name whole directories, and the seccomp filter limits which nodes
//! in them can be opened.

use std::path::PathBuf;

use anyhow::ensure;
use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus, Scope, path_beneath_rules,
};

/// The Landlock version that the rules are written for. An older kernel enforces the part it knows.
const NEWEST: ABI = ABI::V6;

pub(crate) fn is_available() -> bool {
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V1))
        .and_then(Ruleset::create)
        .is_ok()
}

/// Denies access to all files but those below `directories`, ignoring any directory that is
/// missing.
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
