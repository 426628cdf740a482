// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Makes the AppArmor rules of our package take effect for libvirt's domains.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::xml::{Xml, plain};
use super::{domain, xml};

const RULES: &str = "/etc/apparmor.d/abstractions/libvirt-qemu.d/virtio-devfile";
const ABSTRACTION: &str = "/etc/apparmor.d/abstractions/libvirt-qemu";
const LOCAL: &str = "/etc/apparmor.d/local/abstractions/libvirt-qemu";
const DIRECTORY: &str = "<abstractions/libvirt-qemu.d>";

/// The libvirt of Debian 12 does not read the directory that has our rules. Without them, QEMU
/// cannot connect to its socket, and waits for ever.
pub fn include_rules() -> Result<()> {
    let Ok(abstraction) = fs::read_to_string(ABSTRACTION) else {
        return Ok(());
    };
    let local = fs::read_to_string(LOCAL).unwrap_or_default();
    if !Path::new(RULES).exists() || [abstraction, local].iter().any(|it| it.contains(DIRECTORY)) {
        return Ok(());
    }
    let line = format!("include if exists {DIRECTORY}");
    let file = File::options().create(true).append(true).open(LOCAL);
    file.and_then(|mut file| writeln!(file, "\n{line}"))
        .with_context(|| format!("as root, add the line `{line}` to {LOCAL}"))?;
    log::info!("added `{line}` to {LOCAL}, so that QEMU may use its socket");
    Ok(())
}

/// Loads a running domain's profile again, which may be older than our rules.
pub fn reload_profile(running: &Xml) -> Result<()> {
    let is_confined = running.read(|top| {
        let mut labels = xml::children(top, plain("seclabel"));
        Ok(labels.any(|it| it.attribute("model") == Some("apparmor")))
    })?;
    let profile = format!("/etc/apparmor.d/libvirt/libvirt-{}", domain::uuid(running)?);
    if !is_confined || !Path::new(&profile).exists() {
        return Ok(());
    }
    let mut parser = Command::new("apparmor_parser");
    let status = parser
        .args(["--skip-cache", "--replace", &profile])
        .status();
    ensure!(
        status.context("cannot run apparmor_parser")?.success(),
        "cannot load {profile}"
    );
    Ok(())
}
