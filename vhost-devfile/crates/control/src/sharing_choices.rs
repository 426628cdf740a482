// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The user's choices about sharing, and the policy that follows from them for each node.

use std::path::{Path, PathBuf};
use std::time::Duration;

use devfile_ipc::SharePolicy;
use devfile_node::{Description, Origin};
use devfile_table::Spec;
use devfile_table::model::Sharing;
use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: the spec \"{1}\" has no state model for {2}: choose another --sharing")]
    Unsuited(String, String, Sharing),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SharingChoices {
    /// The values of `--sharing`, each with the path that it applies to, if it names one.
    pub policies: Vec<(Option<PathBuf>, Sharing)>,
    /// The codes of the keys that switch the foreground.
    pub chord: Vec<u16>,
    pub handoff_timeout: Duration,
    /// From `--reattach`: how long a device may be away before its node is withdrawn.
    pub reattach: Option<Duration>,
}

impl SharingChoices {
    pub fn pinned_paths(&self) -> impl Iterator<Item = &Path> {
        self.policies.iter().filter_map(|(path, _)| path.as_deref())
    }

    /// The policy for the nodes that `--sharing` does not name.
    pub fn general(&self) -> Option<Sharing> {
        let general = self.policies.iter().rfind(|(path, _)| path.is_none());
        general.map(|choice| choice.1)
    }

    /// Whether the user has asked for anything that an older engine would ignore.
    pub fn any(&self) -> bool {
        !self.policies.is_empty() || self.reattach.is_some()
    }

    pub fn policy_for(&self, node: &Description, spec: &Spec) -> Result<SharePolicy, Error> {
        let model = spec.model();
        let is_pinned = |path: &PathBuf| *path == node.path && node.origin != Origin::Related;
        let mut policies = self.policies.iter();
        let pinned = policies.rfind(|(path, _)| path.as_ref().is_some_and(is_pinned));
        let chosen = pinned.map(|choice| choice.1).or(self.general());
        let follows_its_keys = node.is_raw_input
            && matches!(chosen, None | Some(Sharing::Handoff))
            && model.allows(Sharing::Foreground);
        let sharing = match (pinned, self.general()) {
            _ if follows_its_keys => Sharing::Foreground,
            (Some(&(_, sharing)), _) | (None, Some(sharing)) if model.allows(sharing) => sharing,
            // An unsuitable policy is an error only for a node named by its path. The nodes of a
            // USB device fall back to their specs' defaults.
            (Some(&(_, sharing)), _) if node.origin == Origin::Path => {
                let path = node.path.to_string_lossy().escape_debug().to_string();
                return Err(Error::Unsuited(path, spec.table().name().into(), sharing));
            }
            _ => spec.sharing(&node.subsystem, &node.name, node.major, node.minor),
        };
        Ok(SharePolicy {
            sharing,
            model: model.clone(),
            chord: self.chord.clone(),
            handoff_timeout: self.handoff_timeout,
            reattach: self.reattach.filter(|_| !model.states.is_empty()),
        })
    }
}
