// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest's changes to a node's settings in sysfs. They obey the node's policy as ioctls do, and
//! are kept in the guest's context along with those.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;

use devfile_base::sys::{Locked, errno_in, errno_of, negated};
use devfile_ipc::arbiter::{Request, SavedIoctl};
use devfile_node::identity::digest;
use devfile_protocol::MAX_SETTING_SIZE;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::admission::{RESTART, Waiter};
use super::{ClaimRef, Share};
use crate::cancel::Caller;

/// A context holds ioctls. A write to sysfs is stored as one with this number, which no driver uses,
/// and with the path and the value as its buffers.
const WRITE_TO_SYSFS: u32 = u32::MAX;

fn saved(path: &str, value: &[u8]) -> SavedIoctl {
    SavedIoctl {
        cmd: WRITE_TO_SYSFS,
        key: vec![digest(path).into()],
        buffers: vec![path.into(), value.into()],
        ..SavedIoctl::default()
    }
}

/// The path and the value, if `call` stands for a write to sysfs.
pub(super) fn parse(call: &SavedIoctl) -> Option<(&str, &[u8])> {
    match (call.cmd, &call.buffers[..]) {
        (WRITE_TO_SYSFS, [path, value]) => Some((str::from_utf8(path).ok()?, value)),
        _ => None,
    }
}

impl Share {
    fn open_setting(&self, path: &str, access: OFlag) -> Result<File> {
        if !self.bound_spec.allows(access) {
            return Err(Errno::EACCES);
        }
        let node = self.state.locked().node.clone().ok_or(Errno::ENODEV)?;
        node.open_setting(path, access).inspect_err(|errno| {
            if (*errno, access) == (Errno::EACCES, OFlag::O_WRONLY) {
                log::warn!(
                    "{}: cannot change {path} in sysfs: permission denied: let this user write \
                     that file, for instance with a udev rule",
                    self.label()
                );
            }
        })
    }

    /// Reading changes nothing, so it needs no turn.
    pub(crate) fn read_setting(&self, path: &str, into: &mut [u8]) -> Result<usize> {
        let mut file = self.open_setting(path, OFlag::O_RDONLY)?;
        file.read(into).map_err(|error| errno_of(&error))
    }

    /// Writes the real file. If guests take turns, first tells the arbiter how to undo that.
    pub(super) fn apply_setting(&self, path: &str, value: &[u8]) -> Result<usize> {
        let mut file = self.open_setting(path, OFlag::O_WRONLY)?;
        let mut before = vec![0; MAX_SETTING_SIZE];
        if self.changes_hands() {
            // A value that cannot be read back could not be undone for the next guest.
            let len = self.read_setting(path, &mut before)?;
            let original = saved(path, &before[..len]);
            (self.state.locked()).tell_arbiter(|member| Request::Original(member, original));
        }
        file.write(value).map_err(|error| errno_of(&error))
    }

    /// Fails with `EBUSY` while another guest has an exclusive node. If guests take turns and this
    /// guest's does not come soon, the write takes effect in its next turn, since a udev rule would
    /// not try again.
    pub(crate) fn write_setting(
        self: &Arc<Self>,
        caller: &Caller,
        path: &str,
        value: &[u8],
    ) -> Result<usize> {
        if !self.needs_admission() {
            let _claim = ClaimRef::new(self)?;
            return self.apply_setting(path, value);
        }
        let is_late = |result| [Errno::EAGAIN, Errno::EBUSY].map(negated).contains(&result);
        let admission = match self.enter(&mut Waiter::to_write_setting(caller)) {
            Ok(admission) => Some(admission),
            Err(result) if is_late(result) && self.changes_hands() => None,
            Err(RESTART) => return Err(Errno::EINTR),
            Err(result) => return Err(errno_in(result)),
        };
        let _recording = self.recording.locked();
        let len = match admission {
            Some(_) => ClaimRef::new(self).and_then(|_claim| self.apply_setting(path, value))?,
            None => {
                self.open_setting(path, OFlag::O_RDONLY)?;
                self.open_setting(path, OFlag::O_WRONLY)?;
                value.len()
            }
        };
        let mut state = self.state.locked();
        state.context.set(None, saved(path, value));
        state.needs_restore |= admission.is_none();
        drop(state);
        self.notifier.checkpoint_changed();
        Ok(len)
    }
}
