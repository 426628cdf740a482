// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The options of `attach` and `detach` that name devices, and their conversion to entries.

use std::env;
use std::path::{self, Path};

use anyhow::{Context, Result, anyhow, ensure};
use devfile_class::tap;
use nix::unistd::{User, geteuid};

use super::group::{self, DriverVm, Group};
use super::metadata::Entry;
use crate::cmd::driver_vm::run::input;
use crate::supervisor::inventory::record::Record;

#[derive(clap::Args)]
pub struct Selection {
    /// A node, or the USB device usb:VVVV:PPPP[:SERIAL]; may be repeated
    #[allow(rustdoc::broken_intra_doc_links, reason = "the brackets are help text")]
    #[arg(long, value_name = "PATH")]
    device: Vec<String>,

    /// One more option for the daemon, or with a driver VM for `driver-vm run`, as --NAME or
    /// --NAME=VALUE; may be repeated
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    daemon_arg: Vec<String>,

    /// Share these devices with all domains in this group; alone, join or leave the group
    #[arg(long, value_name = "NAME", value_parser = group::parse_name)]
    group: Option<String>,

    /// Have the devices in a driver VM of this image, whose name is the default --group
    #[arg(long, value_name = "IMAGE")]
    driver_vm: Option<String>,

    /// Run the driver VM and its relay as this user, who gets access to the domains' memory
    /// [default: you, also under sudo]
    #[arg(long, value_name = "NAME", requires = "driver_vm")]
    user: Option<String>,

    /// A USB device for the driver VM, by its ids or its port; may be repeated
    #[arg(long, value_name = "VVVV:PPPP|BUS-PORT")]
    usb: Vec<String>,

    /// A PCI device for the driver VM; may be repeated
    #[arg(long, value_name = "[DDDD:]BB:DD.F")]
    pci: Vec<String>,
}

/// Stored paths must be absolute, because the daemon will run in another directory.
pub fn absolute(text: &str) -> Result<String> {
    let path = path::absolute(text)?.into_os_string().into_string();
    path.map_err(|path| anyhow!("{}: a domain's XML holds only UTF-8", path.display()))
}

fn input_record<'a>(group: &'a Group, device: &str) -> Option<&'a Entry> {
    let prefix = input::record_prefix(device);
    let is_record = |it: &&Entry| matches!(it, Entry::Argument(text) if text.starts_with(&prefix));
    group.entries.iter().find(is_record)
}

impl Selection {
    pub fn group(&self) -> Result<Option<String>> {
        match (&self.group, &self.driver_vm) {
            (None, Some(image)) => {
                let name = Path::new(image).file_name().unwrap_or_default();
                group::parse_name(&name.to_string_lossy()).map(Some)
            }
            (name, _) => Ok(name.clone()),
        }
    }

    /// Whether it names anything in a group, and not only the group.
    pub fn has_entries(&self) -> bool {
        let lists = [&self.device, &self.daemon_arg, &self.usb, &self.pci];
        lists.iter().any(|list| !list.is_empty())
    }

    /// A driver VM is there because its driver is not trusted, so it should not run as root.
    pub fn driver_vm(&self) -> Result<Option<DriverVm>> {
        let Some(image) = &self.driver_vm else {
            return Ok(None);
        };
        let sudo_user = env::var("SUDO_USER").ok().filter(|_| geteuid().is_root());
        let user = match self.user.clone().or(sudo_user) {
            Some(name) => {
                User::from_name(&name)?.with_context(|| format!("{name}: no such user"))?
            }
            None => User::from_uid(geteuid())?.context("this user has no name: give --user")?,
        };
        if user.uid.is_root() {
            log::warn!("the driver VM will run as root: name another user with --user");
        }
        Ok(Some(DriverVm {
            image: absolute(image)?,
            user: user.name,
        }))
    }

    /// The group's records of what each `--usb` device is: a keyboard, a pointer or a gamepad.
    pub fn input_records(&self, group: Option<&Group>) -> Vec<Entry> {
        let records = self.usb.iter().filter_map(|it| input_record(group?, it));
        records.cloned().collect()
    }

    /// A record for each `--usb` device that has none. One that exists is kept, since the
    /// driver VM may have reprogrammed the device since.
    pub fn new_input_records(&self, group: Option<&Group>) -> Vec<Entry> {
        let is_new = |device: &&String| group.and_then(|it| input_record(it, device)).is_none();
        let new = self.usb.iter().filter(is_new);
        let records = new.filter_map(|device| input::record(Path::new("/"), device));
        records.map(Entry::Argument).collect()
    }

    /// `existing` is the group as it is now, if there is one.
    pub fn entries(&self, spec: Option<&str>, existing: Option<&Group>) -> Result<Vec<Entry>> {
        let in_vm = self.driver_vm.is_some() || existing.is_some_and(|it| it.driver_vm.is_some());
        ensure!(
            in_vm || (self.usb.is_empty() && self.pci.is_empty()),
            "--usb and --pci need --driver-vm: for a device on the host, give --device"
        );
        let spec = match spec {
            Some(file) if Path::new(file).is_file() => Some(absolute(file)?),
            name => name.map(str::to_owned),
        };
        let mut entries = Vec::new();
        for text in &self.device {
            let is_host_path =
                !(in_vm || text.starts_with("usb:") || text.starts_with(tap::PREFIX));
            let path = match is_host_path {
                true => absolute(text)?,
                false => text.clone(),
            };
            let node = devfile_class::find(path.as_ref()).ok();
            let node = node.filter(|_| is_host_path);
            entries.push(Entry::Device {
                record: node.and_then(|it| Record::of(path.as_ref(), &it).map(String::from)),
                spec: spec.clone(),
                path,
            });
        }
        entries.extend(
            self.usb
                .iter()
                .map(|it| Entry::Argument(format!("--usb={it}"))),
        );
        entries.extend(
            self.pci
                .iter()
                .map(|it| Entry::Argument(format!("--pci={it}"))),
        );
        for option in &self.daemon_arg {
            ensure!(
                option.starts_with("--") && option != "--",
                "--daemon-arg {option}: write an option and its value as one word, --NAME=VALUE"
            );
            entries.push(Entry::Argument(option.clone()));
        }
        Ok(entries)
    }
}
