// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The options that withhold operations from a guest. The host writes them into the specs' tables,
//! so that both the guest driver and the engine refuse those operations, in every placement.

use anyhow::{Result, anyhow, ensure};
use devfile_table::Spec;
use glob::Pattern;

#[derive(clap::Args, Default)]
pub struct Restrictions {
    /// Let the guest open nodes only for reading, and use only the ioctls that change nothing
    #[arg(long, conflicts_with = "link")]
    pub read_only: bool,

    /// Refuse all ioctls but these; with --read-only, allow these as well. * stands for any
    /// characters; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[arg(conflicts_with = "link")]
    allow_ioctl: Vec<Pattern>,

    /// Refuse these ioctls, even if they are allowed otherwise; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[arg(conflicts_with = "link")]
    deny_ioctl: Vec<Pattern>,
}

impl Restrictions {
    fn allows(&self, spec: &Spec, ioctl: &str) -> bool {
        let is_in = |list: &[Pattern]| list.iter().any(|pattern| pattern.matches(ioctl));
        let by_default = match self.read_only {
            true => spec.is_query(ioctl),
            false => self.allow_ioctl.is_empty(),
        };
        (by_default || is_in(&self.allow_ioctl)) && !is_in(&self.deny_ioctl)
    }

    pub fn apply(&self, specs: &mut [Spec]) -> Result<()> {
        let lists = [
            ("allow-ioctl", &self.allow_ioctl),
            ("deny-ioctl", &self.deny_ioctl),
        ];
        // A misspelt name would deny nothing, and nobody would notice.
        for (flag, list) in lists {
            for pattern in list {
                let mut names = specs.iter().flat_map(Spec::ioctl_names);
                ensure!(
                    names.any(|name| pattern.matches(name)),
                    "--{flag} {pattern}: no spec has such an ioctl: write its name as the kernel's \
                     headers do"
                );
            }
        }
        let flags = match self.read_only {
            true => devfile_table::READ_ONLY,
            false => 0,
        };
        for spec in specs {
            let refused = |ioctl: &str| !self.allows(spec, ioctl);
            if self.read_only || spec.ioctl_names().iter().any(|name| refused(name)) {
                let name = spec.table().name();
                *spec = spec
                    .restrict(flags, libc::EPERM.cast_unsigned(), refused)
                    .map_err(|error| anyhow!("spec \"{name}\": cannot restrict it: {error}"))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use devfile_table::READ_ONLY;

    use super::*;

    #[test]
    fn a_restricted_spec_keeps_all_else() {
        let mut specs = devfile_spec::builtin();
        let restrictions = Restrictions {
            read_only: true,
            ..Restrictions::default()
        };
        restrictions.apply(&mut specs).unwrap();
        for (new, old) in specs.iter().zip(devfile_spec::builtin()) {
            let (table, before) = (new.table(), old.table());
            assert_eq!(table.flags(), before.flags() | READ_ONLY);
            assert!(table.kinds().eq(before.kinds()));
            assert!(table.code().starts_with(before.code()));
            let entries = table.entries().iter().zip(before.entries());
            for ((entry, before), name) in entries.zip(old.ioctl_names()) {
                assert_eq!(entry.start == before.start, old.is_query(name), "{name}");
            }
        }
    }
}
