// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest's context: the list of ioctls that restores its settings on a device.

use devfile_base::limits::MAX_CONTEXT;
use devfile_ipc::arbiter::SavedIoctl;

/// The serial number of the file that a call applies to, or `None` for a setting of the device,
/// which outlives files.
type Owner = Option<u64>;

#[derive(Default)]
pub(super) struct Context(Vec<(Owner, SavedIoctl)>);

impl Context {
    pub(super) fn has(&self, owner: Owner, call: &SavedIoctl) -> bool {
        let mut calls = self.0.iter();
        calls.any(|(other, known)| *other == owner && known.replaces(call))
    }

    pub(super) fn has_room(&self, owner: Owner, call: &SavedIoctl) -> bool {
        let others = self
            .0
            .iter()
            .filter(|it| it.0 != owner || !it.1.replaces(call));
        others.map(|it| it.1.cost()).sum::<usize>() + call.cost() <= MAX_CONTEXT
    }

    pub(super) fn set(&mut self, owner: Owner, call: SavedIoctl) {
        // Check again: concurrent calls may each have seen room that is not enough for all of them.
        if self.has_room(owner, &call) {
            self.forget(owner, call.cmd, Some(&call.key));
            self.0.push((owner, call));
        }
    }

    /// Removes the calls with the number `cmd` and this key or, without a key, all with that
    /// number.
    pub(super) fn forget(&mut self, owner: Owner, cmd: u32, key: Option<&[u64]>) {
        self.0.retain(|(other, call)| {
            *other != owner || call.cmd != cmd || key.is_some_and(|key| key != call.key)
        });
    }

    pub(super) fn close(&mut self, file: u64) {
        self.0.retain(|(owner, _)| *owner != Some(file));
    }

    pub(super) fn clear_settings(&mut self) {
        self.0.retain(|(owner, _)| owner.is_some());
    }

    /// The calls of `owner` in replay order: by their line in the state model, and then by age.
    pub(super) fn of(&self, owner: Owner) -> Vec<SavedIoctl> {
        let owned = self.0.iter().filter(|(other, _)| *other == owner);
        let mut calls = Vec::from_iter(owned.map(|(_, call)| call.clone()));
        calls.sort_by_key(|call| call.order);
        calls
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(order: u32, key: u64, bytes: usize) -> SavedIoctl {
        SavedIoctl {
            cmd: order,
            order,
            key: vec![key],
            buffers: vec![vec![0; bytes]],
            arg: 1,
        }
    }

    #[test]
    fn the_last_call_with_a_key_stands_for_the_others() {
        let mut context = Context::default();
        for call in [call(2, 1, 1), call(2, 2, 1), call(1, 1, 1), call(2, 1, 9)] {
            context.set(None, call);
        }
        context.set(Some(7), call(1, 1, 5));
        assert_eq!(
            context.of(None),
            [call(1, 1, 1), call(2, 2, 1), call(2, 1, 9)]
        );
    }

    #[test]
    fn all_files_share_one_limit() {
        let (mut context, large) = (Context::default(), call(1, 1, MAX_CONTEXT / 2));
        context.set(Some(1), large.clone());
        assert!(context.has_room(Some(1), &large));
        assert!(!context.has_room(Some(2), &large));
        context.close(1);
        assert!(context.has_room(Some(2), &large));
    }
}
