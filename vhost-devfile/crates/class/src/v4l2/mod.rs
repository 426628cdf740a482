// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! V4L2: the nodes that make up a camera, and `escape v4l2_payloads`, which checks that a control
//! with a pointer really takes one.

mod graph;

use std::fs;
use std::os::fd::AsFd;
use std::path::PathBuf;

use devfile_base::sys;
use devfile_base::sys::file::fd_arg;
use devfile_base::sys::interrupt::syscall;
use devfile_engine::hooks::{Hooks, IoctlCopies, Target};
use devfile_node::{Error, Node, sysfs};
use devfile_protocol::ERESTART;
use devfile_table::format::Escape;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use self::graph::Graph;
use crate::{Class, Properties};

pub(crate) struct V4l2;

impl Class for V4l2 {
    fn properties(&self) -> Properties {
        Properties {
            subsystems: &["video4linux"],
            ..Properties::default()
        }
    }

    /// Sysfs does not say which nodes belong together: one parent may have several cameras, and a
    /// sensor has a parent of its own. Only the graph behind a media node does.
    fn relatives(&self, node: &Node, found: &Node) -> std::result::Result<Vec<PathBuf>, Error> {
        let mut directories = Vec::from_iter(found.sysfs().map(PathBuf::from));
        if found.description.subsystem != "media" {
            return Ok(directories);
        }
        let own = (node.description.major, node.description.minor);
        let Some(camera) = graph_of(found)?.camera_with(own) else {
            return Ok(Vec::new());
        };
        let link = |(major, minor)| sysfs::numbered_link(false, major, minor);
        directories.extend(camera.into_iter().map(link).flat_map(fs::canonicalize));
        Ok(directories)
    }

    fn hooks(&self, target: &Target) -> Option<Box<dyn Hooks>> {
        target
            .has_escape(Escape::V4l2Payloads)
            .then(|| Box::new(Self) as _)
    }
}

/// Opening a media node has no effect on its device.
fn graph_of(media: &Node) -> std::result::Result<Graph, Error> {
    media.check_permissions()?;
    let file = media.open_plainly(OFlag::O_RDONLY);
    let graph = (file.map_err(sys::errno_in)).and_then(|file| Graph::read(file.as_fd()));
    graph.map_err(|errno| {
        let path = media.description.path.clone();
        match errno {
            // The device is being removed.
            Errno::ENODEV | Errno::ENXIO | Errno::EIO => Error::Missing(path),
            _ => Error::Other(path, errno.into()),
        }
    })
}

impl Hooks for V4l2 {
    fn run_escape(&self, escape: Escape, ioctl: &IoctlCopies) -> Option<Result<()>> {
        (escape == Escape::V4l2Payloads).then(|| check_payloads(ioctl))
    }
}

/// `struct v4l2_query_ext_ctrl` as 32-bit words: `id` is the first, and `flags` is at
/// [`CONTROL_FLAGS`].
type ControlQuery = [u32; 58];

const VIDIOC_QUERY_EXT_CTRL: u64 = 0xc0e8_5667;
const CONTROL_FLAGS: usize = 18;
const V4L2_CTRL_FLAG_HAS_PAYLOAD: u32 = 0x100;
const V4L2_CTRL_ID_MASK: u32 = 0x0fff_ffff;

/// How far `id` lies before `ptr` in `struct v4l2_ext_control`.
const ID_BEFORE_PTR: u32 = 12;

/// Checks that each control that has been given a payload buffer takes one.
///
/// The spec treats a control as a pointer if its `size` is set, but the kernel's `user_to_new()`
/// decides by the control's type. A plain control with a size would therefore store the engine's
/// address as its value, where the guest could read it.
fn check_payloads(ioctl: &IoctlCopies) -> Result<()> {
    for payload in ioctl.buffers {
        // Buffer 0, the argument, points to the array of controls, which points to the payloads.
        let Some(controls @ 1..) = payload.parent else {
            continue;
        };
        let at = payload
            .slot
            .checked_sub(ID_BEFORE_PTR)
            .ok_or(Errno::EINVAL)?;
        let id = ioctl.bytes(controls as usize).get(at as usize..);
        let id = id.and_then(<[u8]>::first_chunk).ok_or(Errno::EINVAL)?;
        let mut query: ControlQuery = [0; _];
        query[0] = u32::from_ne_bytes(*id) & V4L2_CTRL_ID_MASK;
        let address = query.as_mut_ptr() as u64;
        let arguments = [fd_arg(ioctl.fd), VIDIOC_QUERY_EXT_CTRL, address, 0, 0];
        // SAFETY: the driver writes only to the struct.
        match i32::try_from(-unsafe { syscall(libc::SYS_ioctl, arguments) }) {
            Ok(0) if query[CONTROL_FLAGS] & V4L2_CTRL_FLAG_HAS_PAYLOAD != 0 => {}
            Ok(ERESTART) => return Err(Errno::EINTR),
            Ok(errno @ 1..) => return Err(Errno::from_raw(errno)),
            _ => return Err(Errno::EINVAL),
        }
    }
    Ok(())
}
