// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Debian systems in which packages can be installed and run: cached layers, joined by overlayfs
//! in namespaces of their own, with no network.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use super::apt::{self, Apt};
use super::root::{PATH, Root};
use crate::cache::{CacheDir, Key};
use crate::checkout;
use crate::cmd::Run;
use crate::command;

const ENTER: &str = include_str!("../../scripts/enter-layers.sh");
const INSTALL: &str = "apt-get install --yes --no-install-recommends -o Dpkg::Use-Pty=0 \
                       -o Dpkg::Options::=--force-unsafe-io /run/debs/*.deb";

/// A file on this machine, and the path at which the layered system sees it.
pub type Bind = (PathBuf, String);

pub struct Layers {
    /// The layers' directories, from top to bottom.
    trees: Vec<PathBuf>,
    key: Key,
    suite: String,
}

fn need_root() -> Result<()> {
    let reason = "installing packages in a root of their own needs root: run this test as root";
    ensure!(geteuid().is_root(), reason);
    Ok(())
}

/// Returns binds for `Layers::enter` that put `debs` in /run/debs.
pub fn bind_debs(debs: &[impl AsRef<Path>]) -> Vec<Bind> {
    let place = |(index, deb): (_, &Path)| (deb.to_owned(), format!("/run/debs/{index}.deb"));
    debs.iter()
        .map(AsRef::as_ref)
        .enumerate()
        .map(place)
        .collect()
}

impl Layers {
    /// A system with only the essential packages and apt. It is of this machine's Debian release,
    /// because binaries that were linked here may need libraries that no other release has.
    pub fn minimal() -> Result<Self> {
        need_root()?;
        let release = fs::read_to_string("/etc/os-release")?;
        let suite = release
            .lines()
            .find_map(|l| l.strip_prefix("VERSION_CODENAME="));
        let suite = suite.context("/etc/os-release names no release of Debian")?;
        let key = Key::of(suite);
        let dir =
            CacheDir::open("minimal")?.get(&key, "making a minimal Debian system", |dir| {
                let proxies = apt::proxy_settings()?;
                Command::new("mmdebstrap")
                    .args(["--variant=apt", "--dpkgopt=force-unsafe-io", suite])
                    .args(proxies.iter().map(|proxy| format!("--aptopt={proxy}")))
                    .arg(dir.join("tree"))
                    .arg(apt::source_line("deb", suite)?)
                    .run()
            })?;
        Ok(Self {
            trees: vec![dir.join("tree")],
            suite: suite.into(),
            key,
        })
    }

    pub fn of_vms(root: &Root) -> Result<Self> {
        need_root()?;
        Ok(Self {
            trees: vec![root.tree.clone()],
            key: root.key.clone(),
            suite: apt::SUITE.into(),
        })
    }

    /// Adds a layer with `packages`, each `NAME` or `NAME/SUITE`, and with the dependencies of
    /// `debs`. The `debs` themselves are not installed.
    pub fn with(mut self, packages: &[&str], debs: &[&Path]) -> Result<Self> {
        self.key = self.key.with(packages.join(" "));
        for deb in debs {
            self.key = self.key.with(command!("dpkg-deb -f {deb} Depends").read()?);
        }
        let dir =
            CacheDir::open("layer")?.get(&self.key, "installing packages in a layer", |dir| {
                let downloads = tempfile::tempdir()?;
                let binds = bind_debs(&self.download(downloads.path(), packages, debs)?);
                let line = self.enter(dir, &binds, INSTALL);
                let log = downloads.path().join("log");
                Command::new(&line[0]).args(&line[1..]).run_logged(&log)
            })?;
        self.trees.insert(0, dir.join("upper"));
        Ok(self)
    }

    /// Downloads the packages with this machine's apt, because the layered system has no network.
    fn download(&self, dir: &Path, packages: &[&str], debs: &[&Path]) -> Result<Vec<PathBuf>> {
        let top = self.trees.first().context("there is no layer")?;
        checkout::copy(&top.join("var/lib/dpkg/status"), &dir.join("status"))?;
        fs::create_dir(dir.join("partial"))?;
        let apt = Apt::new("deb", &self.suite)?;
        let suites = packages.iter().filter_map(|name| name.split('/').nth(1));
        for suite in BTreeSet::from_iter(suites) {
            apt.add("deb", suite)?;
        }
        let own = dir.display();
        apt.get(dir)
            .args(["install", "--yes"])
            .args(["--download-only", "--no-install-recommends"])
            .arg(format!("-oDir::State::Status={own}/status"))
            .arg(format!("-oDir::State::extended_states={own}/states"))
            .arg(format!("-oDir::Cache::Archives={own}"))
            .args(packages)
            .args(debs)
            .run_logged(&dir.join("log"))?;
        let files = fs::read_dir(dir)?.flatten().map(|entry| entry.path());
        let is_deb = |path: &PathBuf| path.extension().is_some_and(|e| e == "deb");
        Ok(files.filter(is_deb).collect())
    }

    /// A command line that runs `script` as process 1 of the system. What it writes goes to
    /// `dir`/upper, and `$OUTER_PID` is its id on this machine.
    pub fn enter(&self, dir: &Path, binds: &[Bind], script: &str) -> Vec<OsString> {
        let trees: Vec<_> = self.trees.iter().map(|tree| tree.as_os_str()).collect();
        let mut line = clean_environment();
        let unshare = "unshare --mount --net --ipc --uts --pid --kill-child sh -c";
        line.extend(unshare.split(' ').chain([ENTER, "sh"]).map(Into::into));
        line.extend([dir.into(), trees.join(":".as_ref())]);
        for (file, place) in binds {
            line.extend([file.into(), place.into()]);
        }
        line.extend(["--", "sh", "-c", script].map(Into::into));
        line
    }
}

/// Returns the start of a command line that runs a program with only a fixed environment.
pub fn clean_environment() -> Vec<OsString> {
    let path = format!("PATH={PATH}");
    let rest = [
        "HOME=/root",
        "LC_ALL=C.UTF-8",
        "DEBIAN_FRONTEND=noninteractive",
    ];
    let words = ["env", "-i", &path].into_iter().chain(rest);
    words.map(Into::into).collect()
}
