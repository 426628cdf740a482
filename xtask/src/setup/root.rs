// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The Debian system that the VMs boot, and in which their code is compiled.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::unistd::geteuid;

use super::kernel::Kernel;
use super::{apt, packages};
use crate::cache::{CacheDir, Key};
use crate::cmd::Run;
use crate::command;

const PACKAGES: &[&str] = &[
    // To boot.
    "busybox-static,erofs-utils,kmod,linux-image-amd64,udev,zstd",
    // To build modules and test programs.
    "gcc,gcc-multilib,libc6-dev,linux-headers-amd64,make,sparse",
    // To use and debug devices.
    "libelf1t64,procps,python3,python3-evdev,python3-serial,strace,util-linux-extra",
    "alsa-utils,evtest,gpiod,i2c-tools,libdrm-tests,libinput-tools,python3-hid",
    "ffmpeg,gstreamer1.0-plugins-good,gstreamer1.0-tools,v4l-utils",
    "kmscube,libgl1-mesa-dri,sg3-utils,smartmontools,spi-tools",
    "e2fsprogs,fdisk,fio",
    "ethtool,iperf3,iproute2,iputils-ping",
    "ibverbs-providers,ibverbs-utils,perftest,rdmacm-utils",
];

/// A smaller system, which is quicker to make.
const DEMO_PACKAGES: &[&str] = &[
    PACKAGES[0],
    "gcc,libc6-dev,linux-headers-amd64,make",
    "evtest,python3-evdev,v4l-utils",
];

const OPTIONS: &[&str] = &[
    "--variant=apt",
    "--architectures=amd64",
    "--format=tar",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=force-unsafe-io",
    // Debian's initramfs is slow to make, and we boot our own.
    "--essential-hook=chroot \"$1\" dpkg-divert --local --no-rename /usr/sbin/update-initramfs",
    "--essential-hook=ln -s /bin/true \"$1/usr/sbin/update-initramfs\"",
];

pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// When building for another kernel, these of its directories are mounted over the root's own.
const KERNEL_DIRS: [&str; 3] = ["boot", "usr/lib/modules", "usr/src"];
const MODULES_IMAGE: &str = "modules.img";

pub struct Root {
    /// The unpacked system, with every file owned by this user.
    pub tree: PathBuf,
    /// The system as an EROFS image, in which the files have their real owners.
    pub image: PathBuf,
    /// The kernel's `uname -r`.
    pub release: String,
    /// The start of the cache key of whatever is built in this root.
    pub key: Key,
    /// As `key`, but the same for every kernel.
    pub packages_key: Key,
    pub kernel: Kernel,
    /// Where the kernel is unpacked, or `None` for the root's own kernel.
    kernel_dir: Option<PathBuf>,
}

impl Root {
    pub fn get() -> Result<Self> {
        Self::with(PACKAGES, "making the VMs' Debian system (about 5 minutes)")
    }

    pub fn for_demo() -> Result<Self> {
        Self::with(
            DEMO_PACKAGES,
            "making the VMs' Debian system (about 2 minutes)",
        )
    }

    fn with(list: &[&str], doing: &str) -> Result<Self> {
        let list = list.join(",");
        packages::install(packages::ROOT)?;
        let key = Key::of(apt::SUITE).with(&list).with(OPTIONS.join(" "));
        let dir = CacheDir::open("root")?.get(&key, doing, |dir| build(dir, &list))?;
        Self::in_dir(&dir, key)
    }

    /// The system whose tree and image are in `dir`.
    pub(super) fn in_dir(dir: &Path, key: Key) -> Result<Self> {
        let tree = dir.join("tree");
        let release = release(&tree)?;
        Ok(Self {
            image: dir.join("root.img"),
            packages_key: key.clone().with(&release),
            key: key.with(&release),
            kernel: Kernel::default(),
            kernel_dir: None,
            release,
            tree,
        })
    }

    /// Returns this system with the kernel in `dir`/tree. `make_modules_image` must have been run
    /// on `dir`.
    pub(super) fn with_kernel(self, kernel: Kernel, dir: PathBuf) -> Result<Self> {
        let release = release(&dir.join("tree"))?;
        Ok(Self {
            key: self.key.with(dir.as_os_str().as_bytes()).with(&release),
            kernel_dir: Some(dir),
            kernel,
            release,
            ..self
        })
    }

    pub(super) fn make_modules_image(&self, kernel_dir: &Path) -> Result<()> {
        let modules = kernel_dir.join("tree/usr/lib/modules");
        self.make_image(&modules, kernel_dir, MODULES_IMAGE)
            .map(drop)
    }

    /// An EROFS image of the chosen kernel's /usr/lib/modules, or `None` if `image` already has
    /// them.
    pub fn modules_image(&self) -> Option<PathBuf> {
        Some(self.kernel_dir.as_ref()?.join(MODULES_IMAGE))
    }

    /// Returns a command that runs `program` in the read-only root. `work` is mounted writable at
    /// /mnt, which is the working directory.
    pub fn command(&self, work: &Path, program: &str) -> Command {
        let mut command = sandbox(&self.tree, work);
        if let Some(kernel) = &self.kernel_dir {
            for dir in KERNEL_DIRS {
                let (from, to) = (kernel.join("tree").join(dir), Path::new("/").join(dir));
                command.arg("--ro-bind").args([from, to]);
            }
        }
        command.arg(program);
        command
    }

    /// Makes an EROFS image of `dir`, in the directory `work`.
    pub fn make_image(&self, dir: &Path, work: &Path, name: &str) -> Result<PathBuf> {
        let mut command = sandbox(&self.tree, work);
        command.arg("--ro-bind").arg(dir).arg("/srv");
        command
            .args(["mkfs.erofs", "--quiet", "--all-root", "-x-1", name, "/srv"])
            .run()?;
        Ok(work.join(name))
    }
}

fn release(tree: &Path) -> Result<String> {
    let kernel = fs::read_dir(tree.join("usr/lib/modules"))?.next();
    let kernel = kernel.with_context(|| format!("{} has no kernel", tree.display()))??;
    Ok(kernel.file_name().to_string_lossy().into_owned())
}

fn sandbox(tree: &Path, work: &Path) -> Command {
    command!(
        "bwrap --die-with-parent --unshare-pid --ro-bind {tree} /
            --dev /dev --proc /proc --tmpfs /tmp --bind {work} /mnt --chdir /mnt
            --clearenv --setenv PATH {PATH}"
    )
}

fn build(dir: &Path, list: &str) -> Result<()> {
    let archive = dir.join("root.tar");
    let mut mmdebstrap = mmdebstrap();
    mmdebstrap.args(OPTIONS).arg(format!("--include={list}"));
    mmdebstrap.args(
        apt::proxy_settings()?
            .iter()
            .map(|s| format!("--aptopt={s}")),
    );
    mmdebstrap.args([apt::SUITE, "-", &apt::source_line("deb", apt::SUITE)?]);
    mmdebstrap
        .stdin(Stdio::null())
        .stdout(File::create(&archive)?)
        .run_as_set()?;

    let tree = dir.join("tree");
    fs::create_dir(&tree)?;
    command!("tar --no-same-owner --no-same-permissions --exclude=./dev/* -xf {archive}")
        .current_dir(&tree)
        .run()?;
    sandbox(&tree, dir)
        .args(["mkfs.erofs", "--quiet", "--tar=f", "root.img", "root.tar"])
        .run()?;
    Ok(fs::remove_file(archive)?)
}

fn mmdebstrap() -> Command {
    if !geteuid().is_root() && command!("unshare --map-auto --map-root-user true").succeeds() {
        command!("mmdebstrap --mode=unshare")
    } else {
        packages::as_root("mmdebstrap")
    }
}
