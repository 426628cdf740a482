// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Listens to uevents for changes that leave no trace in `/dev`: network interfaces that come and
//! go, and disks that change.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket,
};

/// The netlink group of the kernel's own events, as opposed to udev's.
const GROUP: u32 = 1;
/// Larger than the kernel's `UEVENT_BUFFER_SIZE` plus a path.
const MAX_SIZE: usize = 8192;

/// An event only triggers a scan. Nodes are never described from its contents.
#[derive(Debug, PartialEq)]
pub enum Uevent {
    /// A device that only a class's own selector can find has come or gone.
    Named,
    /// The device with this sysfs directory has changed, though its node may be the same.
    Changed(PathBuf),
    /// The socket's buffer overflowed, so any event may have been lost.
    Overflow,
}

impl Uevent {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(bytes);
        let value = |key| text.split('\0').find_map(|line| line.strip_prefix(key));
        let subsystem = value("SUBSYSTEM=")?;
        let class =
            devfile_class::properties().find(|it| it.uevent_subsystem == Some(subsystem))?;
        Some(match class.selector {
            Some(_) => Self::Named,
            None => Self::Changed(Path::new("/sys").join(value("DEVPATH=/")?)),
        })
    }
}

pub struct Uevents(OwnedFd);

impl Uevents {
    pub fn open() -> nix::Result<Self> {
        let (kind, protocol) = (SockType::Datagram, SockProtocol::NetlinkKObjectUEvent);
        let (family, flags) = (AddressFamily::Netlink, SockFlag::SOCK_CLOEXEC);
        let fd = socket(family, kind, flags, protocol)?;
        bind(fd.as_raw_fd(), &NetlinkAddr::new(0, GROUP)).map(|()| Self(fd))
    }

    pub fn wait(&self) -> nix::Result<Uevent> {
        let mut bytes = [0; MAX_SIZE];
        loop {
            let event = match recv(self.0.as_raw_fd(), &mut bytes, MsgFlags::empty()) {
                Ok(len) => Uevent::parse(&bytes[..len]),
                Err(Errno::ENOBUFS) => Some(Uevent::Overflow),
                Err(Errno::EINTR) => None,
                Err(errno) => return Err(errno),
            };
            if let Some(event) = event {
                return Ok(event);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_disks_and_interfaces_are_of_interest() {
        let parse = |subsystem| {
            let text = format!("change@/devices/x\0DEVPATH=/devices/x\0SUBSYSTEM={subsystem}\0");
            Uevent::parse(text.as_bytes())
        };
        assert_eq!(
            parse("block"),
            Some(Uevent::Changed("/sys/devices/x".into()))
        );
        assert_eq!(parse("net"), Some(Uevent::Named));
        assert_eq!(parse("tty"), None);
    }
}
