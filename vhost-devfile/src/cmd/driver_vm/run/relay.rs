// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The relay that `--socket-path` asks for. It is the ordinary daemon, in a process of its own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use devfile_control::input_kinds::InputKinds;
use nix::sys::signal::Signal;
use tokio::process::Child;

use super::{Args, child};

const POLL_PERIOD: Duration = Duration::from_millis(10);

/// Tells a file from an earlier one at its path, whose inode number it may have taken.
type InodeStamp = (u64, i64, i64);

fn stamp(path: &Path) -> Option<InodeStamp> {
    let file = fs::metadata(path).ok()?;
    Some((file.ino(), file.ctime(), file.ctime_nsec()))
}

pub struct Relay {
    /// `None` if the user runs the relay separately.
    process: Option<Child>,
    link_socket: PathBuf,
    earlier_socket: Option<InodeStamp>,
}

impl Relay {
    pub fn start(args: &Args, classes: &[&str], seen_input: &InputKinds) -> Result<Self> {
        let links = args.link_sockets();
        // The relay creates its sockets in order, so it is ready once the last one exists.
        let link_socket = links[args.socket_path.len().saturating_sub(1)].clone();
        let earlier_socket = stamp(&link_socket);
        let start = || {
            // Use the program's real path and not /proc/self/exe, so that `ps` shows its name.
            let mut command = child::command(std::env::current_exe()?, Signal::SIGTERM);
            for (guest, link) in args.socket_path.iter().zip(&links) {
                command.arg("--socket-path").arg(guest);
                command.arg("--link-socket").arg(link);
            }
            let group = args.socket_group.iter();
            command
                .args(group.flat_map(|it| ["--socket-group", it]))
                .args(args.allow_class.iter().flat_map(|c| ["--allow-class", c]))
                .args(classes.iter().flat_map(|it| ["--image-class", it]))
                .args(
                    args.allow_input
                        .iter()
                        .map(|it| format!("--allow-input={it}")),
                )
                .args(seen_input.iter().map(|it| format!("--seen-input={it}")))
                .args(&args.relay_arg)
                .spawn()
        };
        let process = (!args.socket_path.is_empty()).then(start).transpose();
        Ok(Self {
            process: process.context("cannot start the relay")?,
            link_socket,
            earlier_socket,
        })
    }

    /// Waits until the relay has created its sockets. The VM starts only afterwards, so if the
    /// relay refuses to start, no VM has taken the devices or connected to some other relay.
    pub async fn wait_until_ready(&mut self) -> Result<()> {
        let (path, earlier) = (self.link_socket.clone(), self.earlier_socket);
        if self.process.is_none() {
            if earlier.is_none() {
                let path = path.display();
                log::warn!("{path}: no relay yet: start one with --link-socket {path}");
            }
            return Ok(());
        }
        while stamp(&path).is_none_or(|now| Some(now) == earlier) {
            if let Ok(error) = tokio::time::timeout(POLL_PERIOD, self.failure()).await {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Resolves when the relay ends. It restarts its own workers, so it ends only if it cannot
    /// start or is killed.
    pub async fn failure(&mut self) -> anyhow::Error {
        let Some(process) = &mut self.process else {
            return std::future::pending().await;
        };
        match process.wait().await {
            Ok(status) => anyhow!("the relay has ended ({status})"),
            Err(error) => error.into(),
        }
    }

    pub async fn stop(&mut self) {
        if let Some(process) = &mut self.process {
            child::end(process).await;
        }
    }
}
