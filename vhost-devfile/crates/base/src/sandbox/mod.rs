// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Confines a worker, in case a guest or a driver VM takes it over; see `docs/reference/security.md`.
//!
//! In order, and before the first thread: [`drop_privileges`], whatever the role must open for
//! itself, then [`Sandbox::enter`].

mod landlock;
mod privileges;
mod seccomp;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};

pub use self::privileges::{drop_privileges, without_capabilities};

/// What a worker's sandbox needs of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mechanism {
    Seccomp,
    Landlock,
}

impl Mechanism {
    pub const ALL: [Self; 2] = [Self::Seccomp, Self::Landlock];

    pub fn name(self) -> &'static str {
        match self {
            Self::Seccomp => "seccomp",
            Self::Landlock => "Landlock",
        }
    }

    pub(crate) fn is_available(self) -> bool {
        match self {
            Self::Seccomp => seccomp::is_available(),
            Self::Landlock => landlock::is_available(),
        }
    }

    /// How to get it.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Seccomp => "use a kernel with CONFIG_SECCOMP_FILTER",
            Self::Landlock => {
                "use Linux 5.13 or later with CONFIG_SECURITY_LANDLOCK, and \"landlock\" in its \
                 lsm= parameter"
            }
        }
    }
}

/// Each mechanism, and whether this kernel has it.
pub fn probe() -> [(Mechanism, bool); 2] {
    Mechanism::ALL.map(|mechanism| (mechanism, mechanism.is_available()))
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sandbox {
    /// What the user has agreed to go without.
    waived: Vec<Mechanism>,
    /// The directories below which the worker's descriptors may be opened anew.
    directories: Vec<PathBuf>,
    writable: bool,
}

impl Sandbox {
    /// Fails if the kernel lacks a mechanism, unless the sandbox `may_be_weak`.
    pub fn plan(may_be_weak: bool) -> anyhow::Result<Self> {
        let mut waived = Vec::new();
        for (mechanism, _) in probe().into_iter().filter(|(_, present)| !present) {
            let (name, remedy) = (mechanism.name(), mechanism.remedy());
            if !may_be_weak {
                bail!(
                    "cannot sandbox a worker, as this kernel lacks {name}: {remedy}, or add \
                     --allow-weak-sandbox to go on without it"
                );
            }
            log::warn!("this kernel lacks {name}: workers run without it");
            waived.push(mechanism);
        }
        Ok(Self {
            waived,
            ..Self::default()
        })
    }

    /// For an engine, whose nodes are in these directories.
    pub fn for_nodes(self, directories: Vec<PathBuf>, writable: bool) -> Self {
        Self {
            directories,
            writable,
            ..self
        }
    }

    /// For a relay, which opens the driver VM's memory file anew, to lock it and to have the guest
    /// map it. A memfd needs no rule.
    pub fn for_relay(self) -> Self {
        self.for_nodes(vec!["/dev/shm".into(), "/dev/hugepages".into()], true)
    }

    /// Applies to this thread, and to those that it starts.
    pub fn enter(&self) -> anyhow::Result<()> {
        if !self.waived.contains(&Mechanism::Landlock) {
            landlock::restrict(&self.directories, self.writable)
                .context("cannot apply Landlock")?;
        }
        if !self.waived.contains(&Mechanism::Seccomp) {
            seccomp::restrict().context("cannot apply the seccomp filter")?;
        }
        Ok(())
    }
}
