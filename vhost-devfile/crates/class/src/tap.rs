// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Network interfaces, which the user names as `tap:NAME`.
//!
//! A path would not do. The number in a macvtap's node changes, and all plain taps share
//! `/dev/net/tun`, on which the guest must not be able to choose the interface.

use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Once;

use devfile_base::sandbox;
use devfile_base::sys::{errno_in, negated};
use devfile_node::{Error, Node, is_valid_name};
use nix::errno::Errno;
use nix::fcntl::OFlag;

use crate::{Class, Properties, Selector};

pub const PREFIX: &str = "tap:";
const SUBSYSTEM: &str = "net";

pub(crate) struct Tap;

impl Class for Tap {
    fn properties(&self) -> Properties {
        Properties {
            subsystems: &[SUBSYSTEM],
            // A worker that was allowed to attach to one interface could attach to any.
            is_opened_by_supervisor: true,
            uevent_subsystem: Some(SUBSYSTEM),
            selector: Some(Selector {
                prefix: PREFIX,
                check,
                find,
            }),
            ..Properties::default()
        }
    }

    /// Opens the node without capabilities, so that `TUNSETIFF` can attach to an existing tap but
    /// cannot create one.
    fn open(&self, node: &Node, flags: OFlag) -> Result<OwnedFd, i64> {
        let open = || {
            let opened = node.open_plainly(flags & (OFlag::O_ACCMODE | OFlag::O_NONBLOCK));
            let file = opened.map_err(errno_in)?;
            attach(file.as_fd(), &node.description.name).map(|()| file)
        };
        sandbox::without_capabilities(open).map_err(negated)
    }
}

fn check(name: &str) -> Result<(), &'static str> {
    is_interface_name(name)
        .then_some(())
        .ok_or("not an interface's name: write tap:NAME, with up to 15 letters, digits and _.-")
}

pub fn is_interface_name(name: &str) -> bool {
    is_valid_name(name) && name.len() < libc::IFNAMSIZ
}

pub fn sysfs_link(name: &str) -> PathBuf {
    Path::new("/sys/class/net").join(name)
}

fn is_plain_tap(directory: &Path) -> bool {
    let text = fs::read_to_string(directory.join("tun_flags")).unwrap_or_default();
    let flags = i32::from_str_radix(text.trim().trim_start_matches("0x"), 16).unwrap_or(0);
    flags & (libc::IFF_TAP | libc::IFF_MULTI_QUEUE) == libc::IFF_TAP
}

fn find(name: &str) -> Result<Node, Error> {
    let text = PathBuf::from(format!("{PREFIX}{name}"));
    let missing = || Error::Missing(text.clone());
    let directory = fs::canonicalize(sysfs_link(name)).map_err(|_| missing())?;
    let device = fs::metadata(&directory).map_err(|_| missing())?.ino();
    let mut macvtap = fs::read_dir(directory.join("macvtap"))
        .into_iter()
        .flatten();
    let mut node = if let Some(Ok(entry)) = macvtap.next() {
        crate::find(&Path::new("/dev").join(entry.file_name()))?
    } else if is_plain_tap(&directory) {
        let mut node = Node::look_up("/dev/net/tun".as_ref())?;
        node.description.subsystem = SUBSYSTEM.into();
        node.set_device(sysfs_link(name), directory, device);
        node
    } else {
        let why =
            "neither a macvtap nor a tap with one queue: make one with `ip link` or `ip tuntap`";
        return Err(Error::Unsuitable(text, why));
    };
    node.description.path = text;
    node.description.name = name.into();
    Ok(node)
}

/// Attaches `fd` to the interface `name`, with the frame format that a macvtap has by default.
fn attach(fd: BorrowedFd, name: &str) -> nix::Result<()> {
    let ifru_flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    // SAFETY: the struct has only integers and a pointer, for which zeroes are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_ifru.ifru_flags = ifru_flags.try_into().map_err(|_| Errno::EINVAL)?;
    let places = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
    (places.zip(name.bytes()))
        .for_each(|(place, byte)| *place = libc::c_char::from_ne_bytes([byte]));
    // SAFETY: the call reads and writes one `ifreq`.
    let result =
        Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), libc::TUNSETIFF, &raw mut request) });
    if result == Err(Errno::EPERM) {
        // Warn only once, because the guest keeps retrying.
        static TOLD: Once = Once::new();
        TOLD.call_once(|| {
            log::warn!(
                "{PREFIX}{name}: permission denied: make it with `ip tuntap add {name} mode tap \
                 user USER`, for the daemon's user"
            );
        });
    }
    result.map(drop)
}
