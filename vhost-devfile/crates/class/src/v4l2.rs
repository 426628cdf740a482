// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! V4L2: `escape v4l2_payloads`, which checks that a control with a pointer really takes one.

use devfile_base::sys::file::fd_arg;
use devfile_base::sys::interrupt::syscall;
use devfile_engine::hooks::{Hooks, IoctlCopies, Target};
use devfile_protocol::ERESTART;
use devfile_table::format::Escape;
use nix::Result;
use nix::errno::Errno;

use crate::Class;

pub(crate) struct V4l2;

impl Class for V4l2 {
    fn hooks(&self, target: &Target) -> Option<Box<dyn Hooks>> {
        target
            .has_escape(Escape::V4l2Payloads)
            .then(|| Box::new(Self) as _)
    }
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
