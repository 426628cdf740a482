// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Asks a QEMU for its version and its devices.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::Command;

use super::{Check, Finding};

const VERSION: Check = Check("QEMU");
const DEVICE: Check = Check("QEMU's device");

const OLDEST: (u32, u32) = (11, 1);

const PATCHED: &str = "qemu-system-devfile";
const STOCK: &str = "qemu-system-x86_64";

const GET_PATCHED: &str = "install the QEMU that `cargo xtask package` makes, or give --qemu the \
                        one that `cargo xtask build` prints";

fn ask(qemu: &Path, arguments: &[&str]) -> io::Result<String> {
    let output = Command::new(qemu).args(arguments).output()?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let why = stderr.lines().next().map(str::to_owned);
        return Err(io::Error::other(why.unwrap_or(output.status.to_string())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Returns the version as it is written, and its first two numbers.
fn version_in(banner: &str) -> Option<(&str, (u32, u32))> {
    let rest = banner.strip_prefix("QEMU emulator version ")?;
    let version = rest.split_whitespace().next()?;
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    Some((version, (numbers.next()??, numbers.next()??)))
}

pub fn check(given: Option<&Path>) -> Vec<Finding> {
    let banner_of = |qemu| (qemu, ask(qemu, &["--version"]));
    let (qemu, banner) = match banner_of(given.unwrap_or(PATCHED.as_ref())) {
        (_, Err(error)) if given.is_none() && error.kind() == ErrorKind::NotFound => {
            banner_of(STOCK.as_ref())
        }
        asked => asked,
    };
    let name = qemu.display();
    let failed = |found: String| vec![VERSION.failure(found, GET_PATCHED)];
    match banner.as_deref().map(version_in) {
        Err(error) => failed(format!("cannot run {name}: {error}")),
        Ok(None) => failed(format!("{name} is not a QEMU system emulator")),
        Ok(Some((version, numbers))) if numbers < OLDEST => {
            let (major, minor) = OLDEST;
            failed(format!(
                "{name} is version {version}, and {major}.{minor} or later is needed"
            ))
        }
        Ok(Some((version, _))) => vec![
            VERSION.ok(format!("{name} is version {version}")),
            check_device(qemu),
        ],
    }
}

fn check_device(qemu: &Path) -> Finding {
    let devices = match ask(qemu, &["-device", "help"]) {
        Ok(devices) => devices,
        Err(error) => return DEVICE.failure(format!("cannot list them: {error}"), GET_PATCHED),
    };
    let has = |device| devices.contains(&format!("name \"{device}\""));
    if has("virtio-devfile-pci") {
        DEVICE.ok("it has virtio-devfile")
    } else if has("vhost-user-test-device-pci") {
        DEVICE.warning(
            "it lacks virtio-devfile; vhost-user-test-device-pci can stand in, without mmap or \
             a driver VM",
            GET_PATCHED,
        )
    } else {
        DEVICE.failure("it lacks virtio-devfile", GET_PATCHED)
    }
}
