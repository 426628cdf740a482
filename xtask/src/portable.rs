// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Builds what suits any distribution: a static daemon, and a tarball of the guest driver.

use std::env::consts::ARCH;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::checkout::{self, Snapshot};
use crate::cmd::Run;
use crate::command;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The Debian package's, whose version debhelper fills in.
const DKMS_CONF: &str = "ci/packaging/debian/virtio-devfile-dkms.dkms";

/// The first part of `cargo xtask package`.
pub fn run() -> Result<()> {
    let out = checkout::target_dir()?.join("portable");
    for path in [static_daemon(&out)?, driver_tarball(&out)?] {
        println!("{}", path.display());
    }
    Ok(())
}

/// Links the daemon statically for this machine's architecture, and puts it in the directory `out`.
pub fn static_daemon(out: &Path) -> Result<PathBuf> {
    let daemon = out.join(format!("vhost-devfile-{VERSION}-{ARCH}"));
    ensure!(
        !out.to_string_lossy().contains(','),
        "rustc cannot write to {}: use a directory without a comma in its path",
        out.display()
    );
    fs::create_dir_all(out)?;
    // Only the last step differs from an ordinary build, so the libraries are shared with that.
    // `--emit` keeps the result from replacing the ordinary binary.
    checkout::cargo()
        .args(["rustc", "--release", "--package=vhost-devfile"])
        .args(["--bin=vhost-devfile", "--"])
        .args(["-Ctarget-feature=+crt-static", "-Cstrip=symbols"])
        .arg(OsString::from_iter([
            "--emit=link=".as_ref(),
            daemon.as_os_str(),
        ]))
        .run()?;
    Ok(daemon)
}

/// Packs the guest driver's source with its installer, and puts that in the directory `out`.
pub fn driver_tarball(out: &Path) -> Result<PathBuf> {
    let name = format!("virtio-devfile-driver-{VERSION}");
    let (top, work) = (checkout::top(), tempfile::tempdir()?);
    let (work, driver) = (work.path(), top.join("guest-driver"));
    let tree = work.join(&name);
    for file in checkout::sources(&driver)? {
        checkout::copy(&driver.join(&file), &tree.join(&file))?;
    }
    for (from, to) in [
        ("ci/packaging/tarball/install.sh", "install.sh"),
        (DKMS_CONF, "dkms.conf"),
        ("LICENSE-APACHE", "LICENSE-APACHE"),
        ("LICENSE-BSD-3-Clause", "LICENSE-BSD-3-Clause"),
        ("LICENSE-GPL-2.0", "LICENSE-GPL-2.0"),
    ] {
        checkout::copy(&top.join(from), &tree.join(to))?;
    }
    // DKMS would not rebuild a version that it knows, so other sources must have another.
    let hash = Snapshot::take(&tree, |_| true)?.key().name();
    let (conf, version) = (tree.join("dkms.conf"), format!("{VERSION}+{hash:.8}"));
    let text = fs::read_to_string(&conf)?.replace("#MODULE_VERSION#", &version);
    fs::write(conf, text)?;

    fs::create_dir_all(out)?;
    let tarball = out.join(format!("{name}.tar.gz"));
    command!(
        "tar --create --gzip --file {tarball} --directory {work}
            --sort=name --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX {name}"
    )
    .run()?;
    Ok(tarball)
}
