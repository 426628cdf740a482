// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The checks that no table can express. A spec asks for one by name.

use std::os::fd::{AsRawFd, BorrowedFd};

use devfile_protocol::ERESTART;
use devfile_table::Buffer;
use devfile_table::format::Escape;
use nix::Result;
use nix::errno::Errno;

use super::Scratch;
use super::share::Owned;
use crate::sys::file::fd_arg;
use crate::sys::interrupt::syscall;

/// Runs over the copies that the driver is about to get. `names` are the guest's, if others use
/// the device at the same time.
pub fn check(
    escape: Escape,
    fd: BorrowedFd,
    names: Option<&Owned>,
    cmd: u32,
    buffers: &[Buffer],
    scratch: &Scratch,
) -> Result<()> {
    match escape {
        Escape::DrmProperties => drm_properties(fd, names, cmd, buffers, scratch),
        Escape::V4l2Payloads => v4l2_payloads(fd, buffers, scratch),
        Escape::UverbsRxe => uverbs_rxe(fd),
    }
}

/// `struct drm_mode_get_property`.
#[repr(C)]
#[derive(Default)]
struct GetProperty {
    values_ptr: u64,
    enum_blob_ptr: u64,
    prop_id: u32,
    flags: u32,
    name: [u8; 32],
    count_values: u32,
    count_enum_blobs: u32,
}

const DRM_IOCTL_MODE_GETPROPERTY: u64 = 0xc040_64aa;
const DRM_NR_MODE_ATOMIC: u32 = 0xbc;

// Offsets in `struct drm_mode_atomic`.
const PROPS_PTR: u32 = 24;
const PROP_VALUES_PTR: u32 = 32;

/// What a property's value is depends on its id, which is assigned at run time. Only its name
/// tells: `OUT_FENCE_PTR`, `WRITEBACK_OUT_FENCE_PTR` and `IN_FENCE_FD` in `drm_atomic_uapi.c`.
fn drm_properties(
    fd: BorrowedFd,
    names: Option<&Owned>,
    cmd: u32,
    buffers: &[Buffer],
    scratch: &Scratch,
) -> Result<()> {
    let bytes = |parent, slot| {
        let index = buffers
            .iter()
            .position(|buffer| (buffer.parent, buffer.slot) == (parent, slot));
        index.map_or(&[][..], |index| scratch.bytes(index))
    };
    if cmd & 0xff == DRM_NR_MODE_ATOMIC {
        // The driver faults on the first id or value that is not wholly valid.
        let ids = bytes(Some(0), PROPS_PTR).as_chunks().0;
        let values = bytes(Some(0), PROP_VALUES_PTR).as_chunks().0;
        return ids
            .iter()
            .zip(values)
            .try_for_each(|(id, value)| check_property(fd, names, *id, *value));
    }
    // Both structs that set one property begin with its value and its id. The driver extends a
    // short struct with zeros.
    let mut start = [0; 12];
    start
        .iter_mut()
        .zip(bytes(None, 0))
        .for_each(|(to, from)| *to = *from);
    let [value @ .., a, b, c, d] = start;
    match buffers.first() {
        Some(argument) if argument.len as usize > bytes(None, 0).len() => Err(Errno::EFAULT),
        _ => check_property(fd, names, [a, b, c, d], value),
    }
}

fn check_property(
    fd: BorrowedFd,
    names: Option<&Owned>,
    id: [u8; 4],
    value: [u8; 8],
) -> Result<()> {
    let mut property = GetProperty {
        prop_id: u32::from_ne_bytes(id),
        ..GetProperty::default()
    };
    // SAFETY: with both counts 0, the driver writes to the struct alone.
    Errno::result(unsafe {
        libc::ioctl(
            fd.as_raw_fd(),
            DRM_IOCTL_MODE_GETPROPERTY,
            &raw mut property,
        )
    })?;
    let name = devfile_protocol::text(&property.name).ok_or(Errno::EINVAL)?;
    let value = i64::from_ne_bytes(value);
    if name.ends_with("_PTR") && value != 0 || name.ends_with("_FD") && value != -1 {
        return Err(Errno::EINVAL);
    }
    match names.filter(|_| name.ends_with("FB_ID")) {
        Some(names) => names.check("framebuffer", value.cast_unsigned()),
        None => Ok(()),
    }
}

/// `struct v4l2_query_ext_ctrl`, in words: `id` is the first, and `flags` at [`CONTROL_FLAGS`].
type ControlQuery = [u32; 58];

const VIDIOC_QUERY_EXT_CTRL: u64 = 0xc0e8_5667;
const CONTROL_FLAGS: usize = 18;
const V4L2_CTRL_FLAG_HAS_PAYLOAD: u32 = 0x100;
const V4L2_CTRL_ID_MASK: u32 = 0x0fff_ffff;

/// How far `id` lies before `ptr` in `struct v4l2_ext_control`.
const ID_BEFORE_PTR: u32 = 12;

/// The spec goes by a control's `size`, but `user_to_new()` by its type. So a plain control with a
/// size would take our address for its value, and keep it for the guest to read.
fn v4l2_payloads(fd: BorrowedFd, buffers: &[Buffer], scratch: &Scratch) -> Result<()> {
    for payload in buffers {
        // The argument points to the controls, and they to their payloads.
        let Some(controls @ 1..) = payload.parent else {
            continue;
        };
        let at = payload
            .slot
            .checked_sub(ID_BEFORE_PTR)
            .ok_or(Errno::EINVAL)?;
        let id = scratch.bytes(controls as usize).get(at as usize..);
        let id = id.and_then(<[u8]>::first_chunk).ok_or(Errno::EINVAL)?;
        let mut query: ControlQuery = [0; _];
        query[0] = u32::from_ne_bytes(*id) & V4L2_CTRL_ID_MASK;
        let address = query.as_mut_ptr() as u64;
        let arguments = [fd_arg(fd), VIDIOC_QUERY_EXT_CTRL, address, 0, 0];
        // SAFETY: the driver writes to the struct alone.
        match i32::try_from(-unsafe { syscall(libc::SYS_ioctl, arguments) }) {
            Ok(0) if query[CONTROL_FLAGS] & V4L2_CTRL_FLAG_HAS_PAYLOAD != 0 => {}
            Ok(ERESTART) => return Err(Errno::EINTR),
            Ok(errno @ 1..) => return Err(Errno::from_raw(errno)),
            _ => return Err(Errno::EINVAL),
        }
    }
    Ok(())
}

/// `struct ib_uverbs_ioctl_hdr`.
#[repr(C)]
#[derive(Default)]
struct VerbsHeader {
    length: u16,
    object_id: u16,
    method_id: u16,
    num_attrs: u16,
    reserved1: u64,
    driver_id: u32,
    reserved2: u32,
}

const RDMA_VERBS_IOCTL: u64 = 0xc018_1b01;
const RDMA_DRIVER_RXE: u32 = 14;

/// Each driver adds data of its own to commands, and others' hold addresses. Names in sysfs are
/// the administrator's choice, so ask the file: `ib_uverbs_cmd_verbs()` gives `EINVAL` for another
/// driver's id before it finds that the method does not exist.
fn uverbs_rxe(fd: BorrowedFd) -> Result<()> {
    let header = VerbsHeader {
        length: 24,
        object_id: u16::MAX,
        method_id: u16::MAX,
        driver_id: RDMA_DRIVER_RXE,
        ..VerbsHeader::default()
    };
    // SAFETY: with no attributes, the driver only reads the struct.
    let result = unsafe { libc::ioctl(fd.as_raw_fd(), RDMA_VERBS_IOCTL, &raw const header) };
    if Errno::result(result) == Err(Errno::EPROTONOSUPPORT) {
        return Ok(());
    }
    log::warn!("refusing an RDMA device whose driver is not rxe: it needs a spec of its own");
    Err(Errno::EOPNOTSUPP)
}
