// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A small Debian system for emulated arm64 VMs, and the tools that build for it.
//!
//! Its packages are only unpacked, because their scripts cannot run on this machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::apt::{Apt, SUITE};
use super::packages;
use super::root::Root;
use crate::cache::{CacheDir, Key};
use crate::cmd::Run;
use crate::{checkout, command};

const MAKE: &str = include_str!("../../scripts/make-arm64.sh");
const TARGET: &str = "aarch64-unknown-linux-gnu";
/// The Rust that is fetched with micromamba, if the usual one lacks the target.
const CONDA_RUST: &str = "1.94.0";

/// The packages that run on this machine.
const TOOLS: &str = "base-files bash busybox-static coreutils dash diffutils erofs-utils findutils \
                     gcc-aarch64-linux-gnu gcc-arm-linux-gnueabihf grep kmod libc6-dev-arm64-cross \
                     libc6-dev-armhf-cross make mawk python3 qemu-system-arm sed";
/// The packages of the VMs.
const SYSTEM: &str = "alsa-utils base-files base-passwd bash busybox-static coreutils dash \
                      diffutils evtest findutils grep kmod libc-bin mawk procps python3 \
                      python3-evdev python3-serial sed strace udev util-linux v4l-utils";
/// The VMs have these of the kernel's modules, and what they depend on.
const MODULES: &str = "crc32c_generic drm erofs evdev hid_generic i2c_dev ib_uverbs loop overlay \
                       snd_aloop snd_seq_midi_event spidev uhid uinput usbcore vgem virtio_blk \
                       vivid";

/// This checkout's programs that run in an arm64 VM.
pub struct Arm64 {
    pub agent: PathBuf,
    pub daemon: PathBuf,
}

impl Arm64 {
    pub fn build() -> Result<Self> {
        cargo("build")?.run()?;
        let out = target_dir()?.join(TARGET).join("debug");
        Ok(Self {
            agent: out.join("xtask"),
            daemon: out.join("vhost-devfile"),
        })
    }
}

/// The VMs' system. Its commands run among the cross tools.
pub fn root() -> Result<Root> {
    Root::in_dir(&unpacked()?, key())
}

pub fn qemu() -> Result<PathBuf> {
    Ok(unpacked()?.join("qemu-system-aarch64"))
}

/// Runs cargo's `subcommand` for arm64, on the agent and the daemon.
pub fn cargo(subcommand: &str) -> Result<Command> {
    let mut cargo = cargo_with_target()?;
    cargo
        .args([subcommand, "--target", TARGET, "--target-dir"])
        .arg(target_dir()?)
        // The same list each time, as other features would rebuild the libraries.
        .args(["--package=xtask", "--package=vhost-devfile"])
        .arg("--package=devfile-base")
        .env(
            "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER",
            unpacked()?.join("linker"),
        )
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        // Tests always unwind, and can then share the programs' libraries.
        .env("CARGO_PROFILE_DEV_PANIC", "unwind");
    Ok(cargo)
}

fn target_dir() -> Result<PathBuf> {
    Ok(checkout::target_dir()?.join("arm64"))
}

fn cargo_with_target() -> Result<Command> {
    let libraries = command!("rustc --print target-libdir --target {TARGET}").read()?;
    if Path::new(libraries.trim_end()).exists() {
        return Ok(checkout::cargo());
    }
    // Prefer a private copy of Rust to changing the user's.
    if !command!("micromamba --version").succeeds() {
        command!("rustup target add {TARGET}").run()?;
        return Ok(checkout::cargo());
    }
    let doing = "fetching Rust for arm64";
    let dir = CacheDir::open("arm64-rust")?.get(&Key::of(CONDA_RUST), doing, |dir| {
        command!(
            "micromamba create --yes --quiet --no-deps --prefix {dir}/rust --channel conda-forge
                rust={CONDA_RUST} rust-std-x86_64-unknown-linux-gnu={CONDA_RUST}
                rust-std-{TARGET}={CONDA_RUST}"
        )
        .run()
    })?;
    let mut cargo = checkout::cargo();
    cargo.env("RUSTC", dir.join("rust/bin/rustc"));
    Ok(cargo)
}

fn key() -> Key {
    let parts = [TOOLS, SYSTEM, MODULES, MAKE];
    parts.into_iter().fold(Key::of(SUITE), Key::with)
}

fn unpacked() -> Result<PathBuf> {
    packages::install(packages::ROOT)?;
    CacheDir::open("arm64")?.get(&key(), "making the arm64 system (about 2 minutes)", |dir| {
        let (native, arm64) = (Apt::new("deb", SUITE)?, Apt::for_arm64()?);
        let depends = arm64
            .cache()
            .args(["depends", "linux-headers-arm64"])
            .read()?;
        let mut words = depends.split_whitespace().skip(1);
        let abi = words.find_map(|it| it.strip_prefix("linux-headers-")?.strip_suffix("-arm64"));
        let abi = abi.context("Debian has no kernel for arm64")?;

        let tree = dir.join("tree");
        unpack(&tree, |debs| {
            fetch(&native, debs, &format!("{TOOLS} linux-kbuild-{abi}"))?;
            let kernel = ["image-*-arm64", "headers-*-arm64", "headers-*-common"];
            let kernel = kernel.map(|name| format!("linux-{}", name.replace('*', abi)));
            arm64.get(debs).arg("download").args(kernel).run()
        })?;
        unpack(&dir.join("system"), |debs| fetch(&arm64, debs, SYSTEM))?;
        for mount_point in ["mnt", "srv", "usr/local"] {
            fs::create_dir_all(tree.join(mount_point))?;
        }
        let root = Root::in_dir(dir, key())?;
        root.command(dir, "bash")
            .args(["-c", MAKE, "bash", &root.release])
            .args(MODULES.split_whitespace())
            .run()
    })
}

/// Downloads `packages` and all that they depend on.
fn fetch(apt: &Apt, debs: &Path, packages: &str) -> Result<()> {
    fs::create_dir(debs.join("partial"))?;
    apt.get(debs)
        .args(["install", "--yes"])
        .args(["--download-only", "--no-install-recommends"])
        .arg(format!("-oDir::Cache::Archives={}", debs.display()))
        .args(packages.split_whitespace())
        .run_logged(&debs.join("log"))
}

/// Unpacks into `tree` the packages that `download` leaves in a directory.
fn unpack(tree: &Path, download: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let debs = tempfile::tempdir()?;
    download(debs.path())?;
    for entry in fs::read_dir(debs.path())? {
        let deb = entry?.path();
        if deb.extension().is_some_and(|extension| extension == "deb") {
            command!("dpkg-deb --extract {deb} {tree}").run()?;
        }
    }
    Ok(())
}
