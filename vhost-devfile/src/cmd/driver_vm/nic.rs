// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `--nic`: a driver VM has no `ip`, so its init puts a macvtap on each NIC that is to be forwarded.

use std::fs;
use std::os::fd::AsRawFd;
use std::time::Duration;

use devfile_class::tap;
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The prefix of the argument by which `driver-vm run` names a NIC to init.
pub const OPTION: &str = "--nic=";

/// How often to look for the NIC. A USB adapter appears late, and may be replugged.
const PERIOD: Duration = Duration::from_secs(1);

/// The `libc` crate lacks these two. In passthru mode the guest gets the NIC's address, and all of
/// its frames.
const IFLA_MACVLAN_MODE: u16 = 1;
const MACVLAN_MODE_PASSTHRU: u32 = 8;

/// A `nlmsghdr` and an `ifinfomsg`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct LinkRequest {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
    family_and_type: u32,
    index: u32,
    link_flags: u32,
    changed_flags: u32,
}

pub fn tap_name(nic: &str) -> String {
    format!("{nic}-tap")
}

pub fn parse(nic: &str) -> Result<String, &'static str> {
    match !nic.is_empty() && tap::is_interface_name(&tap_name(nic)) {
        true => Ok(nic.into()),
        false => Err("give the name that the VM's kernel has for it, such as eth0"),
    }
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = u16::try_from(4 + value.len()).unwrap_or(u16::MAX);
    let mut bytes = [[len, kind].as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// Sets an interface up. With an `index` of 0, first creates it from `attributes`.
fn bring_up(index: u32, attributes: &[u8]) -> nix::Result<()> {
    let flags = libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE;
    let len = size_of::<LinkRequest>() + attributes.len();
    let request = LinkRequest {
        len: len.try_into().map_err(|_| Errno::E2BIG)?,
        kind: libc::RTM_NEWLINK,
        flags: flags.try_into().map_err(|_| Errno::EINVAL)?,
        index,
        link_flags: libc::IFF_UP.cast_unsigned(),
        changed_flags: libc::IFF_UP.cast_unsigned(),
        ..LinkRequest::default()
    };
    let (family, route) = (AddressFamily::Netlink, SockProtocol::NetlinkRoute);
    let fd = socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, route)?;
    let message = [request.as_bytes(), attributes].concat();
    send(fd.as_raw_fd(), &message, MsgFlags::empty())?;
    let mut answer = [0; size_of::<libc::nlmsghdr>() + size_of::<i32>()];
    recv(fd.as_raw_fd(), &mut answer, MsgFlags::empty())?;
    match i32::read_from_suffix(&answer).map_err(|_| Errno::EPROTO)?.1 {
        0 => Ok(()),
        error => Err(Errno::from_raw(-error)),
    }
}

fn add_tap(nic: &str) -> nix::Result<()> {
    let name = tap_name(nic);
    let index = fs::read_to_string(tap::sysfs_link(nic).join("ifindex")).unwrap_or_default();
    let index: u32 = index.trim().parse().map_err(|_| Errno::ENODEV)?;
    if tap::sysfs_link(&name).exists() {
        return Ok(());
    }
    let mode = attribute(IFLA_MACVLAN_MODE, MACVLAN_MODE_PASSTHRU.as_bytes());
    let info = [
        attribute(libc::IFLA_INFO_KIND, b"macvtap"),
        attribute(libc::IFLA_INFO_DATA, &mode),
    ];
    let attributes = [
        attribute(libc::IFLA_IFNAME, name.as_bytes()),
        attribute(libc::IFLA_LINK, index.as_bytes()),
        attribute(libc::IFLA_LINKINFO, &info.concat()),
    ];
    bring_up(index, &[])?;
    bring_up(0, &attributes.concat())
}

pub fn serve(nic: &str) -> ! {
    // With IPv6 on, this VM would claim the link-local address that belongs to the guest.
    let _ = fs::write("/proc/sys/net/ipv6/conf/all/disable_ipv6", "1");
    let mut last = Ok(());
    loop {
        let result = add_tap(nic);
        match result {
            Err(_) if result == last => {}
            Err(Errno::ENODEV) => log::info!("{nic}: waiting for this NIC"),
            Err(Errno::EOPNOTSUPP) => log::warn!("{nic}: build the image with the module macvtap"),
            Err(errno) => log::warn!("{nic}: cannot put a macvtap on it: {errno}"),
            Ok(()) => {}
        }
        last = result;
        std::thread::sleep(PERIOD);
    }
}
