// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The user's choices, and what they mean for each node. The host makes them in every placement.

use std::path::{Path, PathBuf};
use std::time::Duration;

use devfile_spec::Spec;
use devfile_spec::model::{Model, Sharing};
use serde::{Deserialize, Serialize};

use super::keys::Chord;
use crate::cli::seconds;
use crate::node::{Description, Origin};

pub const MAX_WEIGHT: u32 = 1000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: the spec \"{1}\" has no state model for {2}: choose another --sharing")]
    Unsuited(String, String, Sharing),
}

#[derive(clap::Args)]
#[group(id = "shared")]
pub struct Options {
    /// How guests share the node PATH, or else each node whose spec allows it: concurrent,
    /// exclusive, foreground or handoff; may be repeated [default: as the node's spec says]
    #[arg(long, value_name = "[PATH=]POLICY", value_parser = choice, conflicts_with = "link")]
    sharing: Vec<(Option<PathBuf>, Sharing)>,

    /// Give the guest at this --socket-path N times the usual share of a concurrent node; may be
    /// repeated
    #[arg(long, value_name = "SOCKET=N", value_parser = weight, conflicts_with = "link")]
    pub weight: Vec<(PathBuf, u32)>,

    /// The keys that bring the next guest or the host to the foreground, or "none"
    #[arg(long, value_name = "KEY+KEY", default_value = "leftctrl+rightctrl")]
    #[arg(conflicts_with = "link")]
    switch_chord: Chord,

    /// Fail a call with EBUSY when the guest that it waits for has done nothing for this long
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    #[arg(conflicts_with = "link")]
    handoff_timeout: Duration,

    /// Let open files outlast a replug or a driver VM's crash, where their spec says how
    #[arg(long, conflicts_with = "link")]
    pub reattach: bool,

    /// With --reattach, how long calls wait for the device to come back
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    #[arg(conflicts_with = "link")]
    reattach_timeout: Duration,
}

fn choice(text: &str) -> Result<(Option<PathBuf>, Sharing), &'static str> {
    match text.rsplit_once('=') {
        Some((path, policy)) => Ok((Some(path.into()), policy.parse()?)),
        None => Ok((None, text.parse()?)),
    }
}

fn weight(text: &str) -> Result<(PathBuf, u32), String> {
    let parts = text.rsplit_once('=');
    match parts.map(|(socket, weight)| (socket, weight.parse())) {
        Some((socket, Ok(weight @ 1..=MAX_WEIGHT))) => Ok((socket.into(), weight)),
        _ => Err(format!("write SOCKET=N, with N from 1 to {MAX_WEIGHT}")),
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Choices {
    policies: Vec<(Option<PathBuf>, Sharing)>,
    chord: Chord,
    handoff_timeout: Duration,
    /// How long a device may be away.
    pub reattach: Option<Duration>,
}

impl From<&Options> for Choices {
    fn from(options: &Options) -> Self {
        Self {
            policies: options.sharing.clone(),
            chord: options.switch_chord.clone(),
            handoff_timeout: options.handoff_timeout,
            reattach: options.reattach.then_some(options.reattach_timeout),
        }
    }
}

/// How an engine is to share one node.
#[derive(Clone, Serialize, Deserialize)]
pub struct Terms {
    pub sharing: Sharing,
    pub model: Model,
    pub chord: Vec<u16>,
    pub handoff_timeout: Duration,
    /// Set only if the model can restore a file.
    pub reattach: Option<Duration>,
}

/// For a node whose relay says nothing of sharing.
impl Default for Terms {
    fn default() -> Self {
        Self {
            sharing: Sharing::Exclusive,
            model: Model::default(),
            chord: Vec::new(),
            handoff_timeout: Duration::ZERO,
            reattach: None,
        }
    }
}

impl Choices {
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

    pub fn terms(&self, node: &Description, spec: &Spec) -> Result<Terms, Error> {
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
            // A USB device's other nodes keep their own.
            (Some(&(_, sharing)), _) if node.origin == Origin::Path => {
                let path = node.path.to_string_lossy().escape_debug().to_string();
                return Err(Error::Unsuited(path, spec.table().name().into(), sharing));
            }
            _ => spec.sharing(&node.subsystem, &node.name, node.major, node.minor),
        };
        Ok(Terms {
            sharing,
            model: model.clone(),
            chord: self.chord.0.clone(),
            handoff_timeout: self.handoff_timeout,
            reattach: self.reattach.filter(|_| !model.states.is_empty()),
        })
    }
}
