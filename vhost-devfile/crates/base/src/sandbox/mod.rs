// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Confines a worker, in case a guest or a driver VM takes it over; see
//! `docs/reference/security.md`.
//!
//! Before it starts any thread, a worker calls [`drop_privileges`], opens whatever its role needs,
//! and then calls [`Sandbox::enter`].

mod landlock;
mod privileges;
mod seccomp;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};

pub use self::privileges::{drop_privileges, without_capabilities};

/// A kernel feature that the sandbox relies on.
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

    /// Advice for a user whose kernel lacks the mechanism.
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
    /// The mechanisms that the kernel lacks, and that `--allow-weak-sandbox` lets the worker run
    /// without.
    waived: Vec<Mechanism>,
    /// The worker may reopen a descriptor only if its file is below one of these directories.
    directories: Vec<PathBuf>,
    writable: bool,
}

impl Sandbox {
    /// Checks the kernel's mechanisms. Fails if one is missing, unless `may_be_weak` is set.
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

    /// The sandbox of an engine whose nodes are in `directories`.
    pub fn for_nodes(self, directories: Vec<PathBuf>, writable: bool) -> Self {
        Self {
            directories,
            writable,
            ..self
        }
    }

    /// The sandbox of a relay, which reopens the driver VM's memory file in order to lock it and
    /// have the guest map it. Landlock needs no rule if that file is a memfd.
    pub fn for_relay(self) -> Self {
        self.for_nodes(vec!["/dev/shm".into(), "/dev/hugepages".into()], true)
    }

    /// Confines the calling thread, and every thread that it starts later.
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
