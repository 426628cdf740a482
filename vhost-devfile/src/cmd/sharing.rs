// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The options that say how guests share nodes.

use std::path::PathBuf;
use std::time::Duration;

use devfile_class::evdev::Chord;
use devfile_control::sharing_choices::SharingChoices;
use devfile_ipc::arbiter::MAX_WEIGHT;
use devfile_table::model::Sharing;

use super::args::seconds;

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

impl From<&Options> for SharingChoices {
    fn from(options: &Options) -> Self {
        Self {
            policies: options.sharing.clone(),
            chord: options.switch_chord.0.clone(),
            handoff_timeout: options.handoff_timeout,
            reattach: options.reattach.then_some(options.reattach_timeout),
        }
    }
}
