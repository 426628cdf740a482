// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Makes the calls that restore a device's settings.
//!
//! A driver may refuse an optional setting because of another setting, as a camera refuses an
//! exposure time while its exposure is automatic. So refused optional settings are tried again
//! after the others, and are skipped if the driver still refuses them.

use std::collections::BTreeMap;

use devfile_ipc::arbiter::SavedIoctl;
use devfile_table::model::{Effect, Field, Model};
use nix::Result;
use nix::errno::Errno;

/// Enough for a chain of three settings, each of which depends on the next.
const RETRIES: usize = 2;

/// The fields of the setting's key, if it is optional.
fn optional_key<'a>(model: &'a Model, setting: &SavedIoctl) -> Option<&'a [Field]> {
    model.rules.iter().find_map(|rule| match &rule.effect {
        Effect::Save { set, key, .. } if rule.optional && *set == setting.cmd => Some(&key[..]),
        _ => None,
    })
}

/// Splits a call that sets a list into one call for each element, because a driver refuses the
/// whole list if one element is bad. The model does not say where the list's length is stored, so
/// each call repeats its element to fill the original length.
fn split(setting: &SavedIoctl, key: &[Field]) -> Vec<SavedIoctl> {
    let (&[Field::Each { stride, .. }], [argument, list]) = (key, &setting.buffers[..]) else {
        return vec![setting.clone()];
    };
    let elements = list.chunks_exact(stride.max(1) as usize);
    let count = elements.len();
    let last_of_each = BTreeMap::from_iter(setting.key.iter().zip(elements));
    let alone = |(key, element): (&u64, &[u8])| SavedIoctl {
        buffers: vec![argument.clone(), element.repeat(count)],
        key: vec![*key],
        ..setting.clone()
    };
    last_of_each.into_iter().map(alone).collect()
}

/// Applies `settings` through `set`. Stops at the first error of a setting that is not optional, or
/// once the device has gone.
pub(super) fn restore<'a>(
    model: &Model,
    settings: impl IntoIterator<Item = &'a SavedIoctl>,
    mut set: impl FnMut(&SavedIoctl) -> Result<()>,
) -> Result<()> {
    let mut refused: Vec<SavedIoctl> = Vec::new();
    for setting in settings {
        let Some(key) = optional_key(model, setting) else {
            set(setting)?;
            continue;
        };
        // Drop refused earlier values for the same keys, as retrying them would overwrite this
        // setting.
        refused.retain(|it| !matches!(it.key[..], [key] if setting.key.contains(&key)));
        match set(setting) {
            Ok(()) => {}
            Err(Errno::ENODEV) => return Err(Errno::ENODEV),
            Err(_) => refused.extend(
                split(setting, key)
                    .into_iter()
                    .filter(|it| set(it).is_err()),
            ),
        }
    }
    for _ in 0..RETRIES {
        refused.retain(|setting| set(setting).is_err());
    }
    Ok(())
}
