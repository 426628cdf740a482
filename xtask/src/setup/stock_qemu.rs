// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Fetches the unpatched QEMU of a Debian release, and makes it runnable on any other release.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde::Deserialize;

use super::apt::Apt;
use crate::cache::{CacheDir, Key};
use crate::cmd::Run;
use crate::command;

const UNPACK: &str = include_str!("../../scripts/unpack-qemu.sh");

/// The `-device` option that docs/user/installing.md gives.
pub const DEVICE: &str = "vhost-user-blk-pci,num-queues=3,queue-size=512";
pub const LINK_DEVICE: &str = "vhost-user-blk-pci,num-queues=6";

/// The MiB of a driver VM's RAM that each link takes.
pub const LINK_MIB: u32 = 66;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Deserialize, strum::Display)]
pub enum StockQemu {
    /// QEMU 7.2
    #[value(name = "debian-12")]
    #[serde(rename = "debian-12")]
    #[strum(serialize = "debian-12")]
    Bookworm,
    /// QEMU 10.0
    #[value(name = "debian-13")]
    #[serde(rename = "debian-13")]
    #[strum(serialize = "debian-13")]
    Trixie,
}

impl StockQemu {
    pub const ALL: [Self; 2] = [Self::Bookworm, Self::Trixie];

    /// The option that makes a socket chardev reconnect. QEMU 9.2 renamed it.
    pub fn reconnect_option(self) -> &'static str {
        match self {
            Self::Bookworm => "reconnect=1",
            Self::Trixie => "reconnect-ms=200",
        }
    }

    /// Returns a script that runs the release's binary, with that release's libraries and firmware.
    pub fn get(self) -> Result<PathBuf> {
        let suite = match self {
            Self::Bookworm => "bookworm",
            Self::Trixie => "trixie",
        };
        let (key, doing) = (
            Key::of(suite).with(UNPACK),
            format!("fetching the QEMU of {suite}"),
        );
        let dir = CacheDir::open(&format!("qemu-{suite}"))?.get(&key, &doing, |dir| {
            fs::create_dir(dir.join("partial"))?;
            Apt::new("deb", suite)?
                .get(dir)
                .args([
                    "install",
                    "--yes",
                    "--download-only",
                    "--no-install-recommends",
                ])
                .arg(format!("-oDir::Cache::Archives={}", dir.display()))
                .arg("qemu-system-x86")
                .run_logged(&dir.join("log"))?;
            command!("sh -c {UNPACK}").current_dir(dir).run()
        })?;
        Ok(dir.join("qemu-system-x86_64"))
    }
}
