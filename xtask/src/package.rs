// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask package`: Debian packages, of what is built here and of packaging/.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::checkout::{self, Snapshot};
use crate::cmd::Run;
use crate::setup::{self, modules, packages, qemu};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const QEMU_PREFIX: &str = "usr/lib/virtio-devfile";

pub struct Packages {
    pub daemon: PathBuf,
    pub driver: PathBuf,
    pub qemu: PathBuf,
}

pub fn run() -> Result<()> {
    let built = Packages::build(&checkout::target_dir()?.join("debian"))?;
    for path in [built.daemon, built.driver, built.qemu] {
        println!("{}", path.display());
    }
    Ok(())
}

impl Packages {
    pub fn build(out: &Path) -> Result<Self> {
        packages::install(packages::DEBS)?;
        fs::create_dir_all(out)?;
        Ok(Self {
            daemon: daemon()?.pack(out)?,
            driver: driver()?.pack(out)?,
            qemu: emulator()?.pack(out)?,
        })
    }
}

fn daemon() -> Result<Package> {
    let mut package = Package::new("vhost-devfile", &["APACHE", "BSD-3-Clause"])?;
    let binary = setup::release_binary("vhost-devfile")?;
    package.add_binary(&binary, "usr/bin/vhost-devfile")?;
    for (from, to) in [
        ("postinst.sh", "DEBIAN/postinst"),
        ("libvirt-hook.sh", "etc/libvirt/hooks/qemu.d/virtio-devfile"),
        (
            "apparmor",
            "etc/apparmor.d/abstractions/libvirt-qemu.d/virtio-devfile",
        ),
    ] {
        package.add(from, to)?;
    }
    for unit in ["vhost-devfile@.service", "vhost-devfile@.socket"] {
        package.add(unit, &format!("usr/lib/systemd/system/{unit}"))?;
    }
    fs::create_dir_all(package.path("etc/vhost-devfile"))?;
    checkout::cargo()
        .args(["run", "--quiet", "--package=devfile-manual", "--"])
        .arg(package.path("usr/share"))
        .run()?;
    Command::new("gzip")
        .args(["--best", "--no-name", "--recursive"])
        .arg(package.path("usr/share/man"))
        .run()?;
    Snapshot::take(&checkout::top().join("docs"), |_| true)?
        .write_to(&package.path("usr/share/doc/vhost-devfile"))?;
    Ok(package)
}

fn driver() -> Result<Package> {
    const RULES: &str = "10-virtio-devfile.rules";
    let package = Package::new("virtio-devfile-dkms", &["GPL-2.0"])?;
    let source = format!("usr/src/virtio-devfile-{VERSION}");
    modules::source()?.write_to(&package.path(&source))?;
    package.add("dkms.conf", &format!("{source}/dkms.conf"))?;
    package.add("postinst.sh", "DEBIAN/postinst")?;
    package.add("prerm.sh", "DEBIAN/prerm")?;
    let rules = package.path("usr/lib/udev/rules.d").join(RULES);
    checkout::copy(&package.path(&source).join(RULES), &rules)?;
    modules::drop_ins()?.write_to(&package.path("usr/lib/systemd/system"))?;
    Ok(package)
}

fn emulator() -> Result<Package> {
    let mut package = Package::new("virtio-devfile-qemu", &["GPL-2.0"])?;
    let binary = format!("{QEMU_PREFIX}/bin/qemu-system-x86_64");
    package.add_binary(&qemu::get()?, &binary)?;
    package.add("qemu-system-devfile.sh", "usr/bin/qemu-system-devfile")?;
    Ok(package)
}

/// A package's files, before they are packed.
struct Package {
    name: &'static str,
    staging: TempDir,
    /// The packages that its binaries are linked against.
    libraries: Vec<String>,
}

impl Package {
    fn new(name: &'static str, licences: &[&str]) -> Result<Self> {
        let package = Self {
            name,
            staging: tempfile::tempdir()?,
            libraries: Vec::new(),
        };
        let read = |name| fs::read_to_string(checkout::top().join(format!("LICENSE-{name}")));
        let texts = licences.iter().map(read).collect::<Result<Vec<_>, _>>()?;
        let copyright = package.path(&format!("usr/share/doc/{name}/copyright"));
        checkout::write(&copyright, texts.join("\nOr, at your choice:\n\n"))?;
        Ok(package)
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.staging.path().join("tree").join(relative)
    }

    fn template(&self, name: &str) -> Result<String> {
        let path = checkout::top().join("packaging").join(self.name).join(name);
        let text = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        Ok(text.replace("@VERSION@", VERSION))
    }

    /// Adds a file from this package's directory in packaging/.
    fn add(&self, from: &str, to: &str) -> Result<()> {
        checkout::write(&self.path(to), self.template(from)?)?;
        let mode = if from.ends_with(".sh") { 0o755 } else { 0o644 };
        Ok(fs::set_permissions(
            self.path(to),
            PermissionsExt::from_mode(mode),
        )?)
    }

    fn add_binary(&mut self, from: &Path, to: &str) -> Result<()> {
        checkout::copy(from, &self.path(to))?;
        Command::new("strip").arg(self.path(to)).run()?;
        // It runs only in what looks like a source package.
        checkout::write(&self.staging.path().join("debian/control"), "")?;
        let output = Command::new("dpkg-shlibdeps")
            .arg("-O")
            .arg(self.path(to))
            .current_dir(self.staging.path())
            .read()?;
        let list = output.trim().strip_prefix("shlibs:Depends=");
        let list = list.context("dpkg-shlibdeps names no library")?;
        self.libraries.push(list.to_owned());
        Ok(())
    }

    fn control(&self) -> Result<String> {
        let template = self.template("control")?;
        let (own, fields): (Vec<_>, Vec<_>) =
            template.lines().partition(|l| l.starts_with("Depends: "));
        let own = own.iter().map(|line| line.replace("Depends: ", ""));
        let depends: Vec<_> = self.libraries.iter().cloned().chain(own).collect();
        let usage = Command::new("du").arg("-sk").arg(self.path("")).read()?;
        Ok(format!(
            "Package: {}\nVersion: {VERSION}\nMaintainer: Locally built <root@localhost>\n\
             Section: otherosfs\nPriority: optional\nInstalled-Size: {}\nDepends: {}\n{}\n",
            self.name,
            usage.split('\t').next().unwrap_or_default(),
            depends.join(", "),
            fields.join("\n")
        ))
    }

    fn pack(self, out: &Path) -> Result<PathBuf> {
        let control = self.control()?;
        checkout::write(&self.path("DEBIAN/control"), &control)?;
        if self.path("etc").exists() {
            let files = checkout::sources(&self.path("etc"))?;
            let line = |file: &PathBuf| format!("/etc/{}\n", file.display());
            let list: String = files.iter().map(line).collect();
            checkout::write(&self.path("DEBIAN/conffiles"), list)?;
        }
        // The user's umask must not show.
        Command::new("chmod")
            .args(["-R", "u=rwX,go=rX"])
            .arg(self.path(""))
            .run()?;
        let architecture = control
            .lines()
            .find_map(|l| l.strip_prefix("Architecture: "));
        let architecture = architecture.context("the control file has no Architecture")?;
        let file = out.join(format!("{}_{VERSION}_{architecture}.deb", self.name));
        Command::new("dpkg-deb")
            .args(["--root-owner-group", "-Zgzip", "-z1", "--build"])
            .args([&self.path(""), &file])
            .read()?;
        Ok(file)
    }
}
