// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The packages that this machine needs.

use std::env;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use nix::unistd::geteuid;

use crate::cmd::Run;
use crate::command;

/// A Debian package's name, and how to detect its equivalent on another distribution.
pub struct Package(&'static str, Probe);

enum Probe {
    Program(&'static str),
    /// A name for pkg-config.
    Library(&'static str),
    File(&'static str),
    PythonModule(&'static str),
}
use Probe::{File, Library, Program, PythonModule};

pub const PYTHON: &str = "/usr/bin/python3";
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// For the crates of the workspace.
pub const WORKSPACE: &[Package] = &[
    Package("clang", Program("clang")),
    Package("gcc", Program("gcc")),
    Package("libc6-dev", File("/usr/include/stdio.h")),
    Package("libdrm-dev", File("/usr/include/libdrm/drm.h")),
    Package("libelf-dev", Library("libelf")),
    Package("linux-libc-dev", File("/usr/include/linux/videodev2.h")),
    Package("make", Program("make")),
    Package("pkgconf", Program("pkg-config")),
];

/// To make the VMs' root and to run commands in it.
pub const ROOT: &[Package] = &[
    Package("apt", Program("apt-get")),
    Package("bubblewrap", Program("bwrap")),
    Package("debian-archive-keyring", File(KEYRING)),
    Package("mmdebstrap", Program("mmdebstrap")),
    Package("uidmap", Program("newuidmap")),
];

/// To build and run QEMU.
pub const QEMU: &[Package] = &[
    Package("bzip2", Program("bzip2")),
    Package("dpkg-dev", Program("dpkg-source")),
    Package("gcc", Program("gcc")),
    Package("ipxe-qemu", File("/usr/lib/ipxe/qemu")),
    Package("libaio-dev", File("/usr/include/libaio.h")),
    Package("libfdt-dev", File("/usr/include/libfdt.h")),
    Package("libglib2.0-dev", Library("glib-2.0")),
    Package("libgnutls28-dev", Library("gnutls")),
    Package("libpixman-1-dev", Library("pixman-1")),
    Package("libseccomp-dev", Library("libseccomp")),
    Package("libslirp-dev", Library("slirp")),
    Package("libspice-server-dev", Library("spice-server")),
    Package("libusb-1.0-0-dev", Library("libusb-1.0")),
    Package("libusbredirparser-dev", Library("libusbredirparser-0.5")),
    Package("ninja-build", Program("ninja")),
    Package("patch", Program("patch")),
    Package("pkgconf", Program("pkg-config")),
    Package("python3-venv", PythonModule("ensurepip")),
    Package("qemu-system-data", File("/usr/share/qemu/pvh.bin")),
    Package("seabios", File("/usr/share/seabios/bios-256k.bin")),
    Package("zlib1g-dev", Library("zlib")),
];

/// `devfile-spec analyze` loads libclang at run time.
pub const LIBCLANG: Package = Package(
    "libclang1-19",
    File("/usr/lib/x86_64-linux-gnu/libclang-19.so.19"),
);

/// To export the KVM series.
pub const GIT: Package = Package("git", Program("git"));

/// To make Debian packages.
pub const DEBS: &[Package] = &[
    Package("debhelper", Program("dh")),
    Package("dh-dkms", Program("dh_dkms")),
    Package("dpkg-dev", Program("dpkg-buildpackage")),
];

/// For the lints, and for test programs that run on this machine.
pub const TESTS: &[Package] = &[
    Package("perl", Program("perl")),
    Package("python3-serial", PythonModule("serial")),
    Package("python3-venv", PythonModule("ensurepip")),
    Package("shellcheck", Program("shellcheck")),
    Package("xz-utils", Program("xz")),
];

/// To build libFuzzer, and the guest's C with coverage.
pub const FUZZING: &[Package] = &[
    Package("clang", Program("clang")),
    Package("g++", Program("g++")),
];

/// Installs those of `packages` that are missing, or on another system than Debian lists them.
pub fn install(packages: &[Package]) -> Result<()> {
    let debian = is_supported_debian(&fs::read_to_string("/etc/os-release").unwrap_or_default());
    let missing = if debian {
        not_installed(packages)?
    } else {
        not_found(packages)
    };
    if missing.is_empty() {
        return Ok(());
    }
    let list = missing.join(" ");
    if !debian {
        bail!("this is not Debian 12 or 13: install what these Debian packages hold: {list}");
    }
    eprintln!("xtask: installing {list}");
    let apt_get = || {
        let mut command = as_root("env");
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-q"]);
        command.args(["-o", "DPkg::Lock::Timeout=600"]);
        command
    };
    // The update fails if any of the user's sources is unreachable, but the installation may still
    // work.
    if let Err(error) = apt_get().arg("update").run() {
        eprintln!("xtask: {error:#}");
    }
    let install = ["install", "--yes", "--no-install-recommends"];
    let result = apt_get().args(install).args(missing).run();
    result.with_context(|| format!("as root, run `apt-get install {list}`"))
}

/// A command that runs as root, through sudo if need be.
pub fn as_root(program: &str) -> Command {
    if geteuid().is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}

fn is_supported_debian(os_release: &str) -> bool {
    let has = |line| os_release.lines().any(|l| l == line);
    has("ID=debian") && (has("VERSION_ID=\"12\"") || has("VERSION_ID=\"13\""))
}

fn not_installed(packages: &[Package]) -> Result<Vec<&'static str>> {
    let format = "--showformat=${db:Status-Status} ${Package}\n";
    let list = Command::new("dpkg-query").args(["--show", format]).read()?;
    let installed = |name| {
        list.lines()
            .any(|l| l.strip_prefix("installed ") == Some(name))
    };
    Ok(packages
        .iter()
        .map(|p| p.0)
        .filter(|name| !installed(*name))
        .collect())
}

fn not_found(packages: &[Package]) -> Vec<&'static str> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = |probe: &Probe| match *probe {
        Program(name) => env::split_paths(&path).any(|dir| dir.join(name).exists()),
        Library(name) => Command::new("pkg-config").arg(name).succeeds(),
        File(name) => Path::new(name).exists(),
        PythonModule(name) => command!("{PYTHON} '-cimport '{name}").succeeds(),
    };
    packages
        .iter()
        .filter(|p| !found(&p.1))
        .map(|p| p.0)
        .collect()
}
