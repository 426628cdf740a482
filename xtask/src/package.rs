// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask package` and `install`: run dpkg-buildpackage on the source package in
//! ci/packaging/debian/.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};

use crate::checkout;
use crate::cmd::Run;
use crate::setup::{self, packages, qemu};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The directories that debhelper reads, and their places in the tree that it works in.
const SOURCES: [(&str, &str); 3] = [
    ("ci/packaging/debian", "debian"),
    ("docs", "docs"),
    ("guest-driver", "guest-driver"),
];

const QEMU: &str = "virtio-devfile-qemu";

/// Leaves the package of our QEMU out.
const NO_QEMU: &str = "--build-profiles=pkg.virtio-devfile.noqemu";

/// Installs the `.deb` that follows. Each build has the same version, which apt would not replace.
pub const APT_INSTALL: [&str; 4] = ["apt-get", "install", "--yes", "--reinstall"];

/// The paths of the two `.deb` files that every user needs.
pub struct Packages {
    pub daemon: PathBuf,
    pub driver: PathBuf,
}

fn directory() -> Result<PathBuf> {
    Ok(checkout::target_dir()?.join("debian"))
}

pub fn run(no_qemu: bool) -> Result<()> {
    let (built, qemu) = match no_qemu {
        true => (Packages::build(&directory()?)?, None),
        false => Packages::build_with_qemu(&directory()?).map(|it| (it.0, Some(it.1)))?,
    };
    for path in [built.daemon, built.driver].into_iter().chain(qemu) {
        println!("{}", path.display());
    }
    Ok(())
}

/// `cargo xtask install`.
pub fn install() -> Result<()> {
    let built = Packages::build(&directory()?)?;
    let [program, options @ ..] = APT_INSTALL;
    let mut apt = packages::as_root(program);
    apt.args(options).arg(&built.daemon).run_as_set()?;
    println!("The guest needs {}", built.driver.display());
    Ok(())
}

fn file_name(package: &str, architecture: &str) -> String {
    format!("{package}_{VERSION}_{architecture}.deb")
}

impl Packages {
    /// Builds the packages, and puts them in the directory `out`.
    pub fn build(out: &Path) -> Result<Self> {
        Self::make(out, None)
    }

    /// Also builds the package of our QEMU, and returns its path.
    pub fn build_with_qemu(out: &Path) -> Result<(Self, PathBuf)> {
        let built = Self::make(out, Some(&qemu::get()?))?;
        Ok((built, out.join(file_name(QEMU, "amd64"))))
    }

    fn make(out: &Path, qemu: Option<&Path>) -> Result<Self> {
        packages::install(packages::DEBS)?;
        // debian/rules would build the daemon too, but cargo's progress would go to the log.
        setup::release_binary("vhost-devfile")?;

        // debhelper writes in the source tree, and dpkg-buildpackage in its parent. A copy keeps
        // the checkout clean, and lets several builds run at once.
        let work = tempfile::tempdir()?;
        let tree = work.path().join("virtio-devfile");
        for (from, to) in SOURCES {
            let from = checkout::top().join(from);
            for file in checkout::sources(&from)? {
                checkout::copy(&from.join(&file), &tree.join(to).join(&file))?;
            }
        }
        dpkg_buildpackage(&tree, qemu)?.run_logged(&work.path().join("log"))?;

        let collect = |package: &str, architecture: &str| {
            let name = file_name(package, architecture);
            checkout::copy(&work.path().join(&name), &out.join(&name))
                .map(|()| out.join(name))
                .with_context(|| format!("does ci/packaging/debian/changelog say {VERSION}?"))
        };
        if qemu.is_some() {
            collect(QEMU, "amd64")?;
        }
        Ok(Self {
            daemon: collect("vhost-devfile", "amd64")?,
            driver: collect("virtio-devfile-dkms", "all")?,
        })
    }
}

/// The command that builds the binary packages of `tree`, with the checkout's cargo build.
fn dpkg_buildpackage(tree: &Path, qemu: Option<&Path>) -> Result<Command> {
    let mut command = Command::new("dpkg-buildpackage");
    command
        .current_dir(tree)
        .args(["--build=binary", "--no-sign", "--no-pre-clean"])
        // `packages::install` has made this check, in a way that also works outside Debian.
        .arg("--no-check-builddeps")
        .env("DEVFILE_CHECKOUT", checkout::top())
        .env("CARGO_TARGET_DIR", checkout::target_dir()?);
    match qemu {
        Some(qemu) => command.env("DEVFILE_QEMU", qemu),
        None => command.arg(NO_QEMU),
    };
    // Cargo would run build scripts again if its environment differed from that of our own calls.
    for (name, _) in checkout::cargo().get_envs().filter(|(_, v)| v.is_none()) {
        command.env_remove(name);
    }
    // The default is the changelog's date, which stays the same when the files change. Caches that
    // compare dates, such as AppArmor's, would then miss an upgrade.
    if env::var_os("SOURCE_DATE_EPOCH").is_none() {
        let now = UNIX_EPOCH.elapsed()?.as_secs();
        command.env("SOURCE_DATE_EPOCH", now.to_string());
    }
    Ok(command)
}
