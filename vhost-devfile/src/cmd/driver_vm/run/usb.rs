// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `--usb`: gives a host device to the VM through QEMU's `usb-host`, which also follows the device
//! across replugs.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use nix::unistd::{AccessFlags, eaccess};

use crate::supervisor::inventory::sysfs::attribute;
use crate::supervisor::inventory::usb_id;

#[derive(Clone, Debug, PartialEq)]
pub enum Choice {
    Ids {
        vendor: u16,
        product: u16,
    },
    /// As sysfs names it: `port` is the path through hubs, such as `2.1`.
    Port {
        bus: u8,
        port: String,
    },
}

impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // QEMU takes 0 for "any", and would seize every device.
        let id = |text| usb_id(text).filter(|id| *id > 0);
        let number = |text: &str| {
            let number = text.parse::<u8>().ok();
            number.filter(|number| *number > 0 && number.to_string() == text)
        };
        let ids = || {
            let (vendor, product) = text.split_once(':')?;
            let (vendor, product) = (id(vendor)?, id(product)?);
            Some(Self::Ids { vendor, product })
        };
        let port = || {
            let (bus, port) = text.split_once('-')?;
            let is_path = port.split('.').all(|step| number(step).is_some());
            let (bus, port) = (number(bus)?, port.into());
            is_path.then_some(Self::Port { bus, port })
        };
        ids().or_else(port).ok_or(
            "expected ids other than 0000 as lsusb shows them, such as 0403:6001, or a port as \
             /sys/bus/usb/devices names it, such as 1-2.3",
        )
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ids { vendor, product } => write!(f, "{vendor:04x}:{product:04x}"),
            Self::Port { bus, port } => write!(f, "{bus}-{port}"),
        }
    }
}

/// A device that is plugged in.
struct Device {
    port: String,
    ids: String,
    node: PathBuf,
}

impl Device {
    fn at(root: &Path, directory: &Path) -> Option<Self> {
        let read = |name| attribute(directory, name);
        let (bus, number) = (read("busnum")?, read("devnum")?);
        Some(Self {
            port: directory.file_name()?.to_str()?.into(),
            ids: format!("{}:{}", read("idVendor")?, read("idProduct")?),
            node: root.join(format!("dev/bus/usb/{bus:0>3}/{number:0>3}")),
        })
    }
}

impl Choice {
    pub fn qemu_properties(&self) -> String {
        match self {
            Self::Ids { vendor, product } => format!("vendorid={vendor:#x},productid={product:#x}"),
            Self::Port { bus, port } => format!("hostbus={bus},hostport={port}"),
        }
    }

    /// Reports problems that QEMU would pass over in silence. `root` is the directory that has
    /// `sys` and `dev`.
    pub fn check(&self, root: &Path) -> Result<()> {
        match &self.devices(root)[..] {
            [] => log::warn!("--usb {self}: not plugged in: the VM gets it when it comes"),
            [Device { node, ids, .. }] => {
                if let Err(errno) = eaccess(node, AccessFlags::R_OK | AccessFlags::W_OK) {
                    let (vendor, product) = ids.split_once(':').unwrap_or_default();
                    bail!(
                        "--usb {self}: {}: {}: give this user access with the udev rule \
                         SUBSYSTEM==\"usb\", ATTR{{idVendor}}==\"{vendor}\", \
                         ATTR{{idProduct}}==\"{product}\", OWNER=\"USER\"",
                        node.display(),
                        errno.desc()
                    );
                }
            }
            several => {
                let ports = several.iter().map(|it| &it.port).join(" or --usb ");
                bail!(
                    "--usb {self}: several devices have these ids: choose by port, with --usb \
                     {ports}"
                );
            }
        }
        Ok(())
    }

    /// The `--device` that forwards all of this device's nodes.
    pub fn selector(&self, root: &Path) -> Result<String> {
        if let Self::Ids { .. } = self {
            return Ok(format!("usb:{self}"));
        }
        let device = self.devices(root).pop().with_context(|| {
            format!("--usb {self}: the port is empty: plug the device in, or give --device")
        })?;
        Ok(format!("usb:{}", device.ids))
    }

    /// The device's directory in sysfs, if exactly one device is meant.
    pub fn directory(&self, root: &Path) -> Option<PathBuf> {
        let device = self.devices(root).into_iter().exactly_one().ok()?;
        Some(root.join("sys/bus/usb/devices").join(device.port))
    }

    fn devices(&self, root: &Path) -> Vec<Device> {
        let name = self.to_string();
        let entries = fs::read_dir(root.join("sys/bus/usb/devices"));
        let mut devices: Vec<_> = (entries.into_iter().flatten().flatten())
            .filter_map(|entry| Device::at(root, &entry.path()))
            .filter(|device| device.ids == name || device.port == name)
            .collect();
        devices.sort_by(|a, b| a.port.cmp(&b.port));
        devices
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn choice(text: &str) -> Choice {
        text.parse().unwrap()
    }

    /// Of the two devices, only the first has a node.
    fn machine_with_twins() -> TempDir {
        let root = TempDir::new().unwrap();
        for (port, number) in [("1-2", "4\n"), ("1-3.1", "5\n")] {
            let device = root.path().join("sys/bus/usb/devices").join(port);
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("idVendor"), "0403\n").unwrap();
            fs::write(device.join("idProduct"), "6001\n").unwrap();
            fs::write(device.join("busnum"), "1\n").unwrap();
            fs::write(device.join("devnum"), number).unwrap();
        }
        fs::create_dir_all(root.path().join("dev/bus/usb/001")).unwrap();
        fs::write(root.path().join("dev/bus/usb/001/004"), "").unwrap();
        root
    }

    #[test]
    fn what_qemu_takes_for_any_device_is_refused() {
        for text in ["0000:0000", "0403:0000", "0-1", "1-", "1-2,x=y", "403:6001"] {
            assert!(text.parse::<Choice>().is_err(), "{text}");
        }
    }

    #[test]
    fn twins_are_told_apart_by_port() {
        let root = machine_with_twins();
        let error = choice("0403:6001").check(root.path()).unwrap_err();
        assert!(error.to_string().ends_with("--usb 1-2 or --usb 1-3.1"));
        choice("1-2").check(root.path()).unwrap();
        let selector = choice("1-2").selector(root.path()).unwrap();
        assert_eq!(selector, "usb:0403:6001");
    }

    #[test]
    fn a_node_that_cannot_be_opened_gets_a_udev_rule() {
        let error = choice("1-3.1").check(machine_with_twins().path());
        let error = error.unwrap_err().to_string();
        assert!(error.contains("usb/001/005"), "{error}");
        assert!(error.contains(r#"ATTR{idProduct}=="6001""#), "{error}");
    }
}
