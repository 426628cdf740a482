// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checkpoints: all that the next engine needs to restore a guest's files after the driver VM has
//! crashed.
//!
//! The relay stores a checkpoint without parsing it. The next engine trusts a checkpoint no more
//! than it trusts a guest.

use std::sync::Arc;

use devfile_base::sys::Locked;
use devfile_ipc::arbiter::SavedIoctl;
use devfile_node::Medium;
use devfile_protocol as wire;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};

use super::state::{Attachment, FileState};
use super::{ClaimRef, Share, ShareHandle};
use crate::{Engine, File, file};

#[derive(Default, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The guest's settings of each device, by node id.
    settings: Vec<(u32, Vec<SavedIoctl>)>,
    files: Vec<OpenFile>,
    /// The medium that each node had, by node id.
    #[serde(default)]
    media: Vec<(u32, Medium)>,
}

#[derive(Serialize, Deserialize)]
struct OpenFile {
    handle: u32,
    node: u32,
    flags: i32,
    abilities: u32,
    signals: bool,
    #[serde(default)]
    lock: u32,
    context: Vec<SavedIoctl>,
}

fn describe(handle: u32, file: &File) -> Option<OpenFile> {
    let share_handle = file
        .share_handle
        .as_ref()
        .filter(|it| it.needs_admission())?;
    let (share, signals, lock) = (share_handle.share(), file.signals(), file.lock());
    let state = share.state.locked();
    let file_state = state.files.get(&share_handle.serial)?;
    let is_restorable = share.policy.reattach.is_some()
        && !state.has_ended
        && file_state.attachment != Attachment::Dead
        && file_state.reusable_at(&share.policy.model).is_some();
    is_restorable.then(|| OpenFile {
        handle,
        node: share.id,
        flags: file_state.flags.bits(),
        abilities: file.abilities(),
        signals,
        lock,
        context: state.context.of(Some(share_handle.serial)),
    })
}

impl Engine {
    /// Returns `None` while the guest has a file or a mapping that could not be restored.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        if self.notifier.has_turn_guards() {
            return None;
        }
        let shares = Vec::from_iter(self.shares.locked().values().cloned());
        let settings = shares
            .iter()
            .map(|it| (it.id, it.state.locked().context.of(None)));
        let files = self.files.all();
        let files = files.iter().map(|(handle, file)| describe(*handle, file));
        let medium = |share: &Arc<Share>| Some((share.id, share.state.locked().medium.clone()?));
        Some(Checkpoint {
            media: shares.iter().filter_map(medium).collect(),
            settings: settings.filter(|it| !it.1.is_empty()).collect(),
            files: files.collect::<Option<_>>()?,
        })
    }

    /// Recreates the guest's files and contexts. The nodes must have been added, but not yet
    /// attached.
    pub fn restore(&self, checkpoint: Checkpoint) -> Result<()> {
        for (node, settings) in checkpoint.settings {
            // A node that had no open file may have been withdrawn since the checkpoint.
            if let Ok(share) = self.share(node) {
                let mut state = share.state.locked();
                settings
                    .into_iter()
                    .for_each(|it| state.context.set(None, it));
                state.needs_restore = true;
            }
        }
        for (node, medium) in checkpoint.media {
            if let Ok(share) = self.share(node) {
                share.state.locked().medium = Some(medium);
            }
        }
        for saved in checkpoint.files {
            let share = self.share(saved.node)?;
            let flags = OFlag::from_bits_retain(saved.flags) & file::OPEN_FLAGS;
            if share.policy.reattach.is_none() || !share.bound_spec.allows(flags) {
                return Err(Errno::EINVAL);
            }
            let share_handle =
                ShareHandle::new(ClaimRef::new(&share)?, share.quota.charge()?, flags, None);
            let (serial, bound_spec) = (share_handle.serial, share.bound_spec.clone());
            let mut file =
                File::closed(saved.handle, bound_spec, &self.readiness, saved.abilities)?;
            file.fasync(&wire::Fasync {
                on: saved.signals.into(),
                reserved: 0,
            })?;
            file.restore_lock(saved.lock)?;
            file.share_handle = Some(share_handle);
            let file = Arc::new(file);
            if let Some(interposer) = share.interposer() {
                interposer.add_file(serial, flags, None);
            }
            let mut state = share.state.locked();
            let file_state = FileState::new(&file, flags, Attachment::Closed);
            state.files.insert(serial, file_state);
            for call in saved.context {
                state.context.set(Some(serial), call);
            }
            drop(state);
            self.files.insert(saved.handle, file)?;
        }
        Ok(())
    }
}
