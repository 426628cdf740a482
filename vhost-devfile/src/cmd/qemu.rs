// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Asks a QEMU what it has, and words the options that connect it to a daemon.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::User;

const OLDEST: (u32, u32) = (7, 2);

/// The version that added `reconnect-ms`. Later ones have dropped `reconnect`.
const HAS_RECONNECT_MS: (u32, u32) = (9, 2);

pub const OWN_DEVICE: &str = "virtio-devfile-pci";
pub const DISK: &str = "vhost-user-blk-pci";

/// The control queue, the event queue and one request queue.
pub const DISK_QUEUES: usize = devfile_protocol::QUEUE_REQUEST + 1;
pub const DISK_QUEUE_SIZE: usize = 512;

/// The device through which a QEMU reaches the daemon.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FrontEnd {
    Own,
    BorrowedDisk { has_reconnect_ms: bool },
}

impl FrontEnd {
    /// The option of a socket chardev that lets QEMU outlive the daemon.
    pub fn reconnect_option(self) -> &'static str {
        match self {
            Self::BorrowedDisk {
                has_reconnect_ms: false,
            } => "reconnect=1",
            _ => "reconnect-ms=500",
        }
    }

    /// The value of `-device`, without the chardev.
    pub fn device(self) -> String {
        match self {
            Self::Own => OWN_DEVICE.into(),
            Self::BorrowedDisk { .. } => {
                format!("{DISK},num-queues={DISK_QUEUES},queue-size={DISK_QUEUE_SIZE}")
            }
        }
    }
}

/// Escapes a path for a list of QEMU options, in which two commas stand for a literal one.
pub fn option_value(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

/// The name under which distributions install the QEMU for this machine's architecture.
pub fn system_program() -> String {
    format!("qemu-system-{}", std::env::consts::ARCH)
}

fn ask(program: &Path, user: Option<&User>, arguments: &[&str]) -> Result<String> {
    let run = || {
        let mut command = Command::new(program);
        if let Some(user) = user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        let output = command.args(arguments).output()?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            let why = stderr.lines().next().map(str::to_owned);
            return Err(io::Error::other(why.unwrap_or(output.status.to_string())));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into())
    };
    run().with_context(|| format!("cannot run {}", program.display()))
}

/// Returns the version as it is written, and its first two numbers.
fn version_in(banner: &str) -> Option<(&str, (u32, u32))> {
    let rest = banner.strip_prefix("QEMU emulator version ")?;
    let version = rest.split_whitespace().next()?;
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    Some((version, (numbers.next()??, numbers.next()??)))
}

/// A QEMU that is recent enough.
pub struct Qemu<'a> {
    program: &'a Path,
    user: Option<User>,
    pub version: String,
    numbers: (u32, u32),
}

impl<'a> Qemu<'a> {
    pub fn probe(program: &'a Path) -> Result<Self> {
        Self::probe_as(program, None)
    }

    /// Only root can name a `user` to run the program as.
    pub fn probe_as(program: &'a Path, user: Option<User>) -> Result<Self> {
        let name = program.display();
        let banner = ask(program, user.as_ref(), &["--version"])?;
        let (version, numbers) =
            version_in(&banner).with_context(|| format!("{name} is not a QEMU system emulator"))?;
        let (major, minor) = OLDEST;
        ensure!(
            numbers >= OLDEST,
            "{name} is version {version}, and {major}.{minor} or later is needed"
        );
        Ok(Self {
            program,
            user,
            version: version.into(),
            numbers,
        })
    }

    /// The words in the output of `option help`.
    pub fn list(&self, option: &str) -> Result<Vec<String>> {
        let list = ask(self.program, self.user.as_ref(), &[option, "help"])?;
        Ok(list.split([' ', '"', '\n']).map(str::to_owned).collect())
    }

    /// Chooses our own device if this QEMU has it.
    pub fn front_end(&self) -> Result<FrontEnd> {
        let devices = self.list("-device")?;
        let has = |device| devices.iter().any(|word| word == device);
        if has(OWN_DEVICE) {
            return Ok(FrontEnd::Own);
        }
        let name = self.program.display();
        ensure!(has(DISK), "{name} has neither {OWN_DEVICE} nor {DISK}");
        Ok(FrontEnd::BorrowedDisk {
            has_reconnect_ms: self.numbers >= HAS_RECONNECT_MS,
        })
    }
}
