// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks during `attach` for problems that would otherwise show only when the domain starts.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::metadata::Entry;
use super::setting::Setting;
use super::xml::Xml;
use super::{acceptor, command_line, metadata};

const HOOK: &str = "/etc/libvirt/hooks/qemu.d/virtio-devfile";

pub fn will_start(xml: &Xml) -> Result<()> {
    let entries = metadata::read(xml)?;
    acceptor::check_daemon_args(&metadata::daemon_args(&entries))?;
    if let Some(emulator) = Setting::Emulator.get(xml)? {
        let unpatched = entries.contains(&Entry::UnpatchedQemu);
        check_emulator(&emulator, unpatched, command_line::machine(xml)?)?;
    }
    for entry in &entries {
        if let Entry::Device { path, .. } = entry
            && path.starts_with('/')
            && !Path::new(path).exists()
        {
            log::warn!("{path} is not there now: the guest gets it when it comes");
        }
    }
    // Only root may look into the hook's directory, so warn only if the hook is known to be
    // missing.
    if Path::new(HOOK).try_exists().is_ok_and(|exists| !exists) {
        log::warn!("nothing will start the daemon: install {HOOK}, and restart libvirtd");
    }
    Ok(())
}

fn check_emulator(path: &str, unpatched: bool, machine: Option<String>) -> Result<()> {
    let (device, fix) = if unpatched {
        (command_line::GENERIC_DEVICE, "upgrade it to 11.1 or later")
    } else {
        let fix = "install the package virtio-devfile-qemu, name another build with --emulator, \
                    or give --unpatched-qemu";
        (command_line::OUR_DEVICE, fix)
    };
    let lists = |option: &str, name: &str| -> Result<bool> {
        let output = Command::new(path).args([option, "help"]).output();
        let output = output.with_context(|| format!("cannot run {path}: {fix}"))?;
        let list = String::from_utf8_lossy(&output.stdout);
        Ok(list.split([' ', '"', '\n']).any(|word| word == name))
    };
    ensure!(
        lists("-device", device)?,
        "{path} lacks the device {device}: {fix}"
    );
    if let Some(machine) = machine {
        ensure!(
            lists("-machine", &machine)?,
            "{path} lacks the machine type {machine}: with `virsh edit`, choose one that its \
             `-machine help` lists"
        );
    }
    Ok(())
}
