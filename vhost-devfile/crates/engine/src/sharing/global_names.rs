// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps a guest from using global names, such as DRM's framebuffer ids, that another guest has
//! made.
//!
//! A driver reuses a name as soon as it is free. So a guest owns a name only while one of its
//! driver handles keeps the name allocated, and no such handle is released while a call that needs
//! the name is running.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::sync::{PoisonError, RwLock};

use devfile_base::limits::MAX_NAMES;
use devfile_table::model::{Call, Effect, Field, Model};
use nix::Result;
use nix::errno::Errno;

use super::Ioctl;
use super::calls::condition_holds;

/// The names that one guest owns, by namespace. Each entry is a name, the serial number of a file,
/// and that file's driver handle for the name.
#[derive(Default)]
pub struct OwnedNames(BTreeMap<String, BTreeSet<(u64, u64, u64)>>);

impl OwnedNames {
    /// Fails with `ENOENT`, as for a name that does not exist, unless the guest owns `name`. The
    /// name 0 means "none", and always passes.
    pub fn check(&self, space: &str, name: u64) -> Result<()> {
        let entries = (name, 0, 0)..=(name, u64::MAX, u64::MAX);
        let names = self.0.get(space);
        match name == 0 || names.is_some_and(|names| names.range(entries).next().is_some()) {
            true => Ok(()),
            false => Err(Errno::ENOENT),
        }
    }
}

/// Keeps one guest's [`OwnedNames`] up to date, and checks its ioctls against them.
#[derive(Default)]
pub(super) struct NameTracker(RwLock<OwnedNames>);

/// The name or handle that the driver has returned in `field`. Returns `None` if the caller's
/// buffer ends within the field, as the value is then incomplete.
fn returned_value(ioctl: &dyn Ioctl, field: Field) -> Option<u64> {
    match ioctl.field(field) {
        (values, true) => values.first().copied().filter(|value| *value != 0),
        (_, false) => None,
    }
}

impl NameTracker {
    pub(super) fn issue(
        &self,
        model: &Model,
        file: u64,
        fd: BorrowedFd,
        ioctl: &mut dyn Ioctl,
    ) -> Result<i64> {
        let rules = model.rules_for(Call::Ioctl(ioctl.cmd()));
        let has_names = || (model.rules.iter()).any(|it| matches!(it.effect, Effect::Own { .. }));
        let (mut reads, mut writes) = (ioctl.has_escape() && has_names(), false);
        for rule in rules.clone() {
            reads |= matches!(rule.effect, Effect::Need { .. });
            writes |= matches!(rule.effect, Effect::Own { .. } | Effect::Disown { .. });
        }
        let check = |owned: &OwnedNames, ioctl: &dyn Ioctl| {
            rules.clone().try_for_each(|rule| match &rule.effect {
                Effect::Need { space, name } if condition_holds(rule, Some(ioctl)) => {
                    let mut names = ioctl.field(*name).0.into_iter();
                    names.try_for_each(|name| owned.check(space, name))
                }
                Effect::Own { space, .. } => match owned.0.get(space).map(BTreeSet::len) {
                    Some(MAX_NAMES..) => Err(Errno::ENOSPC),
                    _ => Ok(()),
                },
                _ => Ok(()),
            })
        };
        if !reads && !writes {
            return ioctl.issue(fd, None);
        }
        if !writes {
            let owned = self.0.read().unwrap_or_else(PoisonError::into_inner);
            check(&owned, ioctl)?;
            return ioctl.issue(fd, Some(&owned));
        }

        let mut owned = self.0.write().unwrap_or_else(PoisonError::into_inner);
        check(&owned, ioctl)?;
        // Disown before the call, whatever its result, because a call can fail after it has taken
        // effect.
        for rule in rules
            .clone()
            .filter(|rule| condition_holds(rule, Some(ioctl)))
        {
            if let Effect::Disown { space, handle } = &rule.effect
                && let Some(names) = owned.0.get_mut(space)
            {
                let handles = ioctl.field(*handle).0;
                names.retain(|(_, owner, handle)| *owner != file || !handles.contains(handle));
            }
        }
        let result = ioctl.issue(fd, Some(&owned))?;
        for rule in rules.filter(|rule| result >= 0 && condition_holds(rule, Some(ioctl))) {
            if let Effect::Own {
                space,
                name,
                handle,
            } = &rule.effect
                && let Some((name, handle)) =
                    returned_value(ioctl, *name).zip(returned_value(ioctl, *handle))
            {
                let names = owned.0.entry(space.clone()).or_default();
                names.insert((name, file, handle));
            }
        }
        Ok(result)
    }

    /// Disowns all names of a file. Called before the file is closed.
    pub(super) fn forget(&self, file: u64) {
        let mut owned = self.0.write().unwrap_or_else(PoisonError::into_inner);
        for names in owned.0.values_mut() {
            names.retain(|(_, owner, _)| *owner != file);
        }
    }
}
