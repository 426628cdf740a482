// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs apt with private sources and state, so that this machine's own are not changed.

use std::env;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::packages::{self, KEYRING};
use crate::cmd::Run;
use crate::command;

/// The release of Debian that the VMs run.
pub const SUITE: &str = "trixie";

/// A line for a list of sources, on the mirror that this machine uses.
pub fn source_line(kind: &str, suite: &str) -> Result<String> {
    Ok(format!(
        "{kind} [signed-by={KEYRING}] {} {suite} main",
        mirror()?
    ))
}

fn mirror() -> Result<String> {
    if let Ok(mirror) = env::var("DEVFILE_MIRROR") {
        return Ok(mirror);
    }
    let targets = Command::new("apt-get")
        .args(["indextargets", "--no-release-info", "--format"])
        .arg("$(RELEASE) $(COMPONENT) $(REPO_URI)")
        .read()?;
    let debian = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        ["bookworm" | "trixie" | "stable" | "oldstable", "main", uri] => Some(uri.to_owned()),
        _ => None,
    };
    // Third-party repositories use Debian's suite names too, so prefer an address that looks like a
    // Debian mirror's.
    let mirrors = targets.lines().filter_map(debian);
    mirrors
        .min_by_key(|uri| !(uri.ends_with("/debian/") && uri.contains("debian.")))
        .context("apt's sources name no Debian mirror: set DEVFILE_MIRROR to the address of one")
}

/// The system's settings for proxies, in the syntax of apt.conf.
pub fn proxy_settings() -> Result<Vec<String>> {
    let dump = command!("apt-config dump Acquire").read()?;
    let proxies = dump.lines().filter(|line| line.contains("::Proxy"));
    Ok(proxies.map(str::to_owned).collect())
}

/// The state directory, and the architectures of the packages, with the native one first.
pub struct Apt(TempDir, &'static [&'static str]);

impl Apt {
    /// Fetches the index of one suite. `kind` is `deb` or `deb-src`.
    pub fn new(kind: &str, suite: &str) -> Result<Self> {
        Self::of_architectures(&["amd64"], kind, suite)
    }

    /// Fetches the index of the VMs' release for arm64.
    pub fn for_arm64() -> Result<Self> {
        Self::of_architectures(&["arm64"], "deb", SUITE)
    }

    /// Fetches the index of the VMs' release, with its 32-bit packages.
    pub fn with_i386() -> Result<Self> {
        Self::of_architectures(&["amd64", "i386"], "deb", SUITE)
    }

    fn of_architectures(names: &'static [&'static str], kind: &str, suite: &str) -> Result<Self> {
        packages::install(packages::ROOT)?;
        let apt = Self(tempfile::tempdir()?, names);
        let dir = apt.0.path();
        fs::create_dir_all(dir.join("lists/partial"))?;
        fs::write(dir.join("status"), "")?;
        apt.add(kind, suite)?;
        Ok(apt)
    }

    /// Fetches the index of one more suite.
    pub fn add(&self, kind: &str, suite: &str) -> Result<()> {
        let dir = self.0.path();
        let list = dir.join("sources.list");
        let lines = fs::read_to_string(&list).unwrap_or_default();
        fs::write(list, lines + &source_line(kind, suite)? + "\n")?;
        self.get(dir).args(["update", "--error-on=any"]).run()
    }

    /// `apt-get`, downloading to `dir`.
    pub fn get(&self, dir: &Path) -> Command {
        let mut command = self.command("apt-get");
        command.current_dir(dir);
        command
    }

    /// `apt-cache`.
    pub fn cache(&self) -> Command {
        self.command("apt-cache")
    }

    fn command(&self, program: &str) -> Command {
        let state = self.0.path().display();
        let mut command = Command::new(program);
        command.arg("-q");
        for option in [
            format!("Dir::Etc::SourceList={state}/sources.list"),
            format!("Dir::State::Lists={state}/lists"),
            format!("Dir::State::Status={state}/status"),
            format!("Dir::Cache={state}"),
            format!("APT::Architecture={}", self.1[0]),
            format!("APT::Architectures={}", self.1.join(",")),
            "Dir::Etc::SourceParts=-".into(),
            "Acquire::Languages=none".into(),
            "Acquire::Retries=3".into(),
            // apt's unprivileged download user cannot enter these private directories.
            "APT::Sandbox::User=root".into(),
        ] {
            command.arg("-o").arg(option);
        }
        command
    }
}
