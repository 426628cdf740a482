// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `--pci`: checks that a host device can be given to the VM through VFIO. Nothing here changes the
//! host's configuration.

use std::path::Path;
use std::str::FromStr;
use std::{fmt, fs};

use anyhow::{Result, bail, ensure};
use caps::{CapSet, Capability};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{AccessFlags, eaccess};

const VFIO: &str = "vfio-pci";

/// Drivers that do no DMA of their own, and so may share an IOMMU group with a VM's device.
const HARMLESS_DRIVERS: [&str; 2] = ["pci-stub", "pcieport"];

/// A PCI address, as sysfs spells it.
#[derive(Clone, Debug, PartialEq)]
pub struct Address(String);

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let as_shape = |c: char| if c.is_ascii_hexdigit() { '0' } else { c };
        let text = text.to_ascii_lowercase();
        match text.chars().map(as_shape).collect::<String>().as_str() {
            "0000:00:00.0" => Ok(Self(text)),
            "00:00.0" => Ok(Self(format!("0000:{text}"))),
            _ => Err("expected an address as lspci shows it, such as 03:00.0 or 0000:03:00.0"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn link_name(link: &Path) -> Option<String> {
    let target = fs::read_link(link).ok()?;
    Some(target.file_name()?.to_string_lossy().into_owned())
}

/// Some devices have their own variant of the driver, such as `mlx5_vfio_pci`.
fn is_vfio(driver: &str) -> bool {
    driver.replace('_', "-").ends_with(VFIO)
}

fn how_to_bind(address: &str) -> String {
    format!("as root, run `driverctl set-override {address} {VFIO}`")
}

impl Address {
    /// `root` is the directory that has `sys` and `dev`.
    pub fn check(&self, root: &Path) -> Result<()> {
        let device = root.join("sys/bus/pci/devices").join(&self.0);
        ensure!(
            device.exists(),
            "--pci {self}: no such device: find its address with `lspci -D`"
        );
        let Some(group) = link_name(&device.join("iommu_group")) else {
            bail!(
                "--pci {self}: is in no IOMMU group: turn on VT-d or AMD-Vi in the firmware, and \
                 on Intel boot with intel_iommu=on"
            );
        };
        match link_name(&device.join("driver")) {
            Some(driver) if is_vfio(&driver) => {}
            driver => bail!(
                "--pci {self}: is bound to {}, not {VFIO}: {}",
                driver.as_deref().unwrap_or("no driver"),
                how_to_bind(&self.0)
            ),
        }
        for other in fs::read_dir(device.join("iommu_group/devices"))?.flatten() {
            if let Some(driver) = link_name(&other.path().join("driver"))
                && !is_vfio(&driver)
                && !HARMLESS_DRIVERS.contains(&driver.as_str())
            {
                let other = other.file_name().to_string_lossy().into_owned();
                bail!(
                    "--pci {self}: shares IOMMU group {group} with {other}, which {driver} drives: \
                     move the device to another slot, or give that one up too: {}",
                    how_to_bind(&other)
                );
            }
        }
        for name in [&group, "vfio"] {
            let node = root.join("dev/vfio").join(name);
            let shown = node.display();
            match eaccess(&node, AccessFlags::R_OK | AccessFlags::W_OK) {
                Ok(()) => {}
                Err(Errno::EACCES) => bail!(
                    "--pci {self}: {shown}: permission denied: as root, run `chown USER {shown}`, \
                     or add a udev rule that does"
                ),
                Err(errno) => bail!(
                    "--pci {self}: {shown}: {}: in a container, pass /dev/vfio in",
                    errno.desc()
                ),
            }
        }
        Ok(())
    }
}

/// Checks and raises `RLIMIT_MEMLOCK`, which QEMU inherits. VFIO pins all of the VM's memory, and
/// counts it as locked.
pub fn check_lockable(memory_mib: u32) -> Result<()> {
    if caps::has_cap(None, CapSet::Effective, Capability::CAP_IPC_LOCK)? {
        return Ok(());
    }
    // The firmware's ROMs are pinned too.
    let needed = u64::from(memory_mib) + 16;
    let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    ensure!(
        hard >> 20 >= needed,
        "--pci: VFIO locks {needed} MiB of memory, and this user may lock {}: raise memlock in \
         /etc/security/limits.conf, or set LimitMEMLOCK={needed}M in the service",
        hard >> 20
    );
    Ok(setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use tempfile::TempDir;

    use super::*;

    /// A machine whose devices 03:00.0, 03:00.1 and so on have these drivers, and share a group.
    fn machine(drivers: &[&str]) -> TempDir {
        let root = TempDir::new().unwrap();
        let group = root.path().join("sys/kernel/iommu_groups/7");
        fs::create_dir_all(group.join("devices")).unwrap();
        for (function, driver) in drivers.iter().enumerate() {
            let name = format!("0000:03:00.{function}");
            let device = root.path().join("sys/bus/pci/devices").join(&name);
            fs::create_dir_all(&device).unwrap();
            symlink(format!("../drivers/{driver}"), device.join("driver")).unwrap();
            symlink(&group, device.join("iommu_group")).unwrap();
            symlink(&device, group.join("devices").join(name)).unwrap();
        }
        fs::create_dir_all(root.path().join("dev/vfio")).unwrap();
        fs::write(root.path().join("dev/vfio/7"), "").unwrap();
        fs::write(root.path().join("dev/vfio/vfio"), "").unwrap();
        root
    }

    fn check(root: &TempDir) -> Result<(), String> {
        let address: Address = "03:00.0".parse().unwrap();
        address.check(root.path()).map_err(|e| e.to_string())
    }

    #[test]
    fn an_address_is_spelt_as_in_sysfs() {
        assert_eq!("0A:1f.3".parse(), Ok(Address("0000:0a:1f.3".into())));
        assert!("3:0.0".parse::<Address>().is_err());
        assert!("03:00.0,x=y".parse::<Address>().is_err());
    }

    #[test]
    fn a_group_may_hold_bridges_and_other_vfio_devices() {
        assert_eq!(check(&machine(&[VFIO, "pcieport", "a_vfio_pci"])), Ok(()));
    }

    #[test]
    fn a_device_that_the_host_drives_is_refused() {
        let error = check(&machine(&["e1000e"])).unwrap_err();
        assert!(error.contains("bound to e1000e"), "{error}");
        assert!(error.contains("set-override 0000:03:00.0"), "{error}");
    }

    #[test]
    fn a_group_that_the_host_uses_is_refused() {
        let error = check(&machine(&[VFIO, "ahci"])).unwrap_err();
        assert!(error.contains("group 7 with 0000:03:00.1"), "{error}");
    }

    #[test]
    fn a_missing_iommu_is_named() {
        let root = machine(&[VFIO]);
        let device = root.path().join("sys/bus/pci/devices/0000:03:00.0");
        fs::remove_file(device.join("iommu_group")).unwrap();
        assert!(check(&root).unwrap_err().contains("intel_iommu=on"));
    }
}
