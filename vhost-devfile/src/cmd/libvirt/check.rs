// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks during `attach` for problems that would otherwise show only when the domain starts.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use nix::unistd::{User, geteuid};

use super::group::Group;
use super::metadata::Entry;
use super::setting::Setting;
use super::xml::Xml;
use super::{acceptor, command_line, metadata};
use crate::cmd::args::Args;
use crate::cmd::driver_vm::image::Image;
use crate::cmd::qemu::{self, FrontEnd, Qemu};

const HOOK: &str = "/etc/libvirt/hooks/qemu.d/virtio-devfile";

/// The users as whom distributions have libvirt run QEMU, and a last resort.
const QEMU_USERS: [&str; 3] = ["libvirt-qemu", "qemu", "nobody"];

/// Root must not run an emulator that another user can replace. libvirt does not either.
fn user_for(emulator: &Path) -> Result<Option<User>> {
    let is_roots = |it: &Path| {
        it.metadata()
            .is_ok_and(|it| it.uid() == 0 && it.mode() & 0o022 == 0)
    };
    let real = emulator.canonicalize().unwrap_or_default();
    if !geteuid().is_root() || emulator.ancestors().chain(real.ancestors()).all(is_roots) {
        return Ok(None);
    }
    let user = QEMU_USERS.iter().find_map(|it| User::from_name(it).ok()?);
    user.map(Some)
        .context("there is no user but root to run the emulator as")
}

/// Checks the domain's emulator, and returns the device that it can use.
pub fn emulator(xml: &Xml) -> Result<FrontEnd> {
    let path = PathBuf::from(
        Setting::Emulator
            .get(xml)?
            .unwrap_or_else(qemu::system_program),
    );
    let qemu = Qemu::probe_as(&path, user_for(&path)?)?;
    if let Some(machine) = command_line::machine(xml)? {
        ensure!(
            qemu.list("-machine")?.contains(&machine),
            "{} lacks the machine type {machine}: with `virsh edit`, choose one that its \
             `-machine help` lists",
            path.display()
        );
    }
    qemu.front_end()
}

pub fn daemons(xml: &Xml) -> Result<()> {
    let entries = metadata::read(xml)?;
    if entries.iter().any(Entry::is_device) {
        on_host(&entries)?;
    }
    for group in metadata::groups(&entries) {
        match &group.driver_vm {
            Some(driver_vm) => with_driver_vm(group, driver_vm.image.as_ref())?,
            None => on_host(&group.entries)?,
        }
    }
    // Only root may look into the hook's directory, so warn only if the hook is known to be
    // missing.
    if Path::new(HOOK).try_exists().is_ok_and(|exists| !exists) {
        log::warn!("nothing will start the daemon: install {HOOK}, and restart libvirtd");
    }
    Ok(())
}

fn on_host(entries: &[Entry]) -> Result<()> {
    acceptor::check_daemon_args(&metadata::daemon_args(entries))?;
    for entry in entries {
        if let Entry::Device { path, .. } = entry
            && path.starts_with('/')
            && !Path::new(path).exists()
        {
            log::warn!("{path} is not there now: the guest gets it when it comes");
        }
    }
    Ok(())
}

fn with_driver_vm(group: &Group, image: &Path) -> Result<()> {
    Image::open(image)?;
    let args = group.daemon_args();
    let args = args.iter().map(String::as_str);
    let line = ["vhost-devfile"]
        .into_iter()
        .chain(args)
        .chain(["--socket-path=socket"]);
    Args::try_parse_from(line).map(drop).map_err(|error| {
        let text = error.to_string();
        let why = text
            .lines()
            .next()
            .unwrap_or_default()
            .trim_start_matches("error: ");
        anyhow!("`driver-vm run` would not start: {why}")
    })
}
