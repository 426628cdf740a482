// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! DRM: `escape drm_properties`, which checks the values that a guest gives to KMS properties.

use std::os::fd::{AsRawFd, BorrowedFd};

use devfile_engine::hooks::{Hooks, IoctlCopies, Target};
use devfile_engine::sharing::OwnedNames;
use devfile_table::format::Escape;
use nix::Result;
use nix::errno::Errno;

use crate::Class;

pub(crate) struct Drm;

impl Class for Drm {
    fn hooks(&self, target: &Target) -> Option<Box<dyn Hooks>> {
        target
            .has_escape(Escape::DrmProperties)
            .then(|| Box::new(Self) as _)
    }
}

impl Hooks for Drm {
    fn run_escape(&self, escape: Escape, ioctl: &IoctlCopies) -> Option<Result<()>> {
        (escape == Escape::DrmProperties).then(|| check_properties(ioctl))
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

/// Refuses property values that are pointers or descriptors, and other guests' framebuffers.
///
/// The meaning of a value depends on the property's id, which is assigned at run time, so only the
/// property's name reveals it. See `OUT_FENCE_PTR`, `WRITEBACK_OUT_FENCE_PTR` and `IN_FENCE_FD` in
/// `drm_atomic_uapi.c`.
fn check_properties(ioctl: &IoctlCopies) -> Result<()> {
    let IoctlCopies {
        fd,
        names,
        cmd,
        buffers,
        ..
    } = *ioctl;
    let bytes = |parent, slot| {
        let index = buffers
            .iter()
            .position(|buffer| (buffer.parent, buffer.slot) == (parent, slot));
        index.map_or(&[][..], |index| ioctl.bytes(index))
    };
    if cmd & 0xff == DRM_NR_MODE_ATOMIC {
        // Only complete pairs need a check: the driver faults on the first id or value that is not
        // wholly accessible.
        let ids = bytes(Some(0), PROPS_PTR).as_chunks().0;
        let values = bytes(Some(0), PROP_VALUES_PTR).as_chunks().0;
        return ids
            .iter()
            .zip(values)
            .try_for_each(|(id, value)| check_property(fd, names, *id, *value));
    }
    // Both ioctls that set a single property have a struct that begins with the value and the id.
    // The driver extends a short struct with zeros.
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
    names: Option<&OwnedNames>,
    id: [u8; 4],
    value: [u8; 8],
) -> Result<()> {
    let mut property = GetProperty {
        prop_id: u32::from_ne_bytes(id),
        ..GetProperty::default()
    };
    // SAFETY: with both counts 0, the driver writes only to the struct.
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
