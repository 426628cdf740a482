// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Fetches QEMU and builds it. One tree is kept and patched in place, so only the first build is slow.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::apt::{self, Apt};
use super::{overlay, packages, tools};
use crate::cache::{CacheDir, Key};
use crate::checkout::{self, Snapshot};
use crate::cmd::{self, Run};
use crate::command;

const OLDEST: (u32, u32) = (11, 1);
const BINARY: &str = "qemu-system-x86_64";
const PYTHON_PACKAGES: &[&str] = &["meson", "pycotap", "qemu.qmp", "setuptools", "wheel"];
const CONFIGURE: &[&str] = &[
    "--target-list=x86_64-softmmu",
    "--without-default-features",
    "--enable-kvm",
    "--enable-tcg",
    "--enable-vhost-user",
    "--enable-fdt=system",
    // What an ordinary libvirt domain asks for.
    "--enable-pixman",
    "--enable-vnc",
    "--enable-gnutls",
    "--enable-spice",
    "--enable-spice-protocol",
    "--enable-slirp",
    "--enable-vhost-kernel",
    "--enable-vhost-net",
    "--enable-seccomp",
    "--enable-libusb",
    "--enable-usb-redir",
    "--enable-tpm",
    "--enable-linux-aio",
    "--disable-docs",
    "--disable-download",
    "--disable-install-blobs",
    "--disable-debug-info",
    "--disable-werror",
    "--firmwarepath=/usr/share/seabios:/usr/share/qemu:/usr/lib/ipxe/qemu",
];

/// An unpatched tree, which is never written to.
pub struct Source {
    pub tree: PathBuf,
    identity: String,
}

impl Source {
    pub fn get() -> Result<Self> {
        packages::install(packages::QEMU)?;
        let Some(tree) = env::var_os("DEVFILE_QEMU_SOURCE") else {
            return Self::from_debian();
        };
        let tree = std::path::absolute(tree)?;
        check_version(&tree).context("DEVFILE_QEMU_SOURCE")?;
        let listing = "find . -name .git -prune -o -path ./build -prune -o \
                       -type f -printf '%P %s %T@\\n' | sort";
        let identity = Command::new("sh")
            .args(["-c", listing])
            .current_dir(&tree)
            .read()?;
        Ok(Self { tree, identity })
    }

    fn from_debian() -> Result<Self> {
        let suite = format!("{}-backports", apt::SUITE);
        let key = Key::of(&suite).with(format!("{OLDEST:?}"));
        let dir = CacheDir::open("qemu-source")?.get(&key, "fetching QEMU's source", |dir| {
            let apt = Apt::new("deb-src", &suite)?;
            apt.get(dir)
                .args(["source", "--download-only", "--only-source", "qemu"])
                .run()?;
            // Apt has checked the files against the signed index.
            Command::new("dpkg-source")
                .args(["--no-check", "--no-copy", "-x", &description(dir)?, "tree"])
                .current_dir(dir)
                .read()?;
            check_version(&dir.join("tree"))
        })?;
        Ok(Self {
            identity: description(&dir)?,
            tree: dir.join("tree"),
        })
    }
}

/// The name of the source package's .dsc file, which holds its version.
fn description(dir: &Path) -> Result<String> {
    let names = fs::read_dir(dir)?.flatten().map(|entry| entry.file_name());
    let mut names = names.filter_map(|name| name.into_string().ok());
    names
        .find(|name| name.ends_with(".dsc"))
        .context("apt fetched no source package")
}

fn check_version(tree: &Path) -> Result<()> {
    let version = fs::read_to_string(tree.join("VERSION"))
        .with_context(|| format!("{} is not a QEMU tree", tree.display()))?;
    let mut numbers = version.trim().split('.').map(|n| n.parse().unwrap_or(0));
    ensure!(
        (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST,
        "QEMU {} is too old: set DEVFILE_QEMU_SOURCE to a tree of {}.{} or later",
        version.trim(),
        OLDEST.0,
        OLDEST.1
    );
    Ok(())
}

/// Builds QEMU with qemu-device/ applied, and returns the binary.
pub fn get() -> Result<PathBuf> {
    let overlay = Snapshot::take(&checkout::top().join("qemu-device"), |path| {
        let patch = path.starts_with("patches") && path.extension().is_some_and(|e| e == "patch");
        patch || path.starts_with("hw") || path.starts_with("include")
    })?;
    let source = Source::get()?;
    let tree_key = Key::of(&source.identity).with(CONFIGURE.join(" "));
    let key = tree_key.clone().with(overlay.key().name());
    let dir = CacheDir::open("qemu")?.get(&key, "building QEMU", |out| {
        let (dir, _lock) = CacheDir::open("qemu-tree")?.workspace(&tree_key)?;
        let (tree, build) = (dir.join("source"), dir.join("build"));
        let configured = dir.join("configured");
        if !configured.exists() {
            eprintln!("xtask: the first build takes about 10 minutes of CPU time");
            unpack(&source, &dir)?;
        }
        overlay::apply(&overlay, &source.tree, &tree, &dir.join("journal"))?;
        if !configured.exists() {
            Command::new(tree.join("configure"))
                .arg(format!("--python={}/venv/bin/python3", dir.display()))
                .args(CONFIGURE)
                .current_dir(&build)
                .run_logged(&dir.join("configure.log"))?;
            fs::write(configured, "")?;
        }
        let jobs = format!("-j{}", cmd::jobs());
        command!("ninja {jobs} {BINARY}")
            .current_dir(&build)
            .run()?;
        checkout::copy(&build.join(BINARY), &out.join(BINARY))
    })?;
    Ok(dir.join(BINARY))
}

/// Starts `dir` afresh, with a copy of the source and the tools that configure wants.
fn unpack(source: &Source, dir: &Path) -> Result<()> {
    fs::remove_dir_all(dir)?;
    fs::create_dir_all(dir.join("build"))?;
    let tree = &source.tree;
    command!("cp -a {tree}/. {dir}/source").run()?;
    tools::make_venv(&dir.join("venv"), PYTHON_PACKAGES)
}
