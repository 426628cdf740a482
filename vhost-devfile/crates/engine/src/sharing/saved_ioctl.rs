// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Makes the ioctls with which the engine itself reads and restores settings.
//!
//! Each is walked like a guest's ioctl, because its bytes may have come from a guest, from another
//! worker or from an earlier driver VM.

use std::os::fd::BorrowedFd;

use devfile_base::limits::MAX_CONTEXT;
use devfile_base::sys::errno_in;
use devfile_base::sys::file::fd_arg;
use devfile_base::sys::interrupt::syscall;
use devfile_ipc::arbiter::SavedIoctl;
use devfile_table::format::Escape;
use devfile_table::model::{Call, Effect, Model};
use devfile_table::{Buffer, DIR_IN, Reference, Source};
use nix::Result;
use nix::errno::Errno;

use crate::BoundSpec;
use crate::hooks::IoctlCopies;
use crate::ioctl::note_escape;
use crate::scratch::Scratch;

/// How often an interrupted getter is tried. The signal that cancels a guest's call repeats, but a
/// retry can fit between two signals.
const ATTEMPTS: usize = 4;

struct Walk<'a> {
    call: &'a SavedIoctl,
    scratch: Scratch,
    buffers: Vec<Buffer>,
    escapes: Vec<Escape>,
    /// The walk has read a spec variable, whose value only the guest driver knows.
    reads_variable: bool,
}

impl Source for Walk<'_> {
    fn fetch(&mut self, buffer: &Buffer) -> std::result::Result<(), i32> {
        // Refuse an argument with a flexible array, which the walk fetches twice.
        if buffer.parent.is_none() && !self.buffers.is_empty() {
            return Err(libc::EINVAL);
        }
        let valid = if buffer.address == 0 { 0 } else { buffer.len };
        let index = self
            .scratch
            .add(buffer.len, valid)
            .map_err(|it| it as i32)?;
        let saved = self.call.buffers.get(index).into_iter().flatten();
        let bytes = self.scratch.bytes_mut(index).iter_mut();
        bytes.zip(saved).for_each(|(to, from)| *to = *from);
        self.buffers.push(*buffer);
        Ok(())
    }

    fn refer(&mut self, _: &Reference) -> std::result::Result<(), i32> {
        Err(libc::EINVAL)
    }

    fn bytes(&self, index: u32) -> &[u8] {
        match self.buffers.get(index as usize) {
            Some(buffer) if buffer.dir & DIR_IN != 0 => self.scratch.bytes(index as usize),
            _ => &[],
        }
    }

    fn variable(&mut self, _index: usize) -> u64 {
        self.reads_variable = true;
        0
    }

    fn escape(&mut self, escape: Option<Escape>) -> std::result::Result<(), i32> {
        note_escape(&mut self.escapes, escape)
    }
}

/// Makes the ioctl `call` on `fd`. Returns the call with its buffers as the driver has left them.
pub fn run(bound_spec: &BoundSpec, fd: BorrowedFd, call: &SavedIoctl) -> Result<SavedIoctl> {
    let mut walk = Walk {
        call,
        scratch: Scratch::default(),
        buffers: Vec::new(),
        escapes: Vec::new(),
        reads_variable: false,
    };
    let request = devfile_table::Call {
        cmd: call.cmd,
        arg: call.arg,
        compat: false,
        max_bytes: MAX_CONTEXT.try_into().unwrap_or(u32::MAX),
    };
    let walked = bound_spec
        .spec
        .walk(&request, &mut walk)
        .map_err(|_| Errno::EINVAL)?;
    let (buffers, scratch) = (&walk.buffers, &mut walk.scratch);
    // Variables read as 0 here. That is harmless if one only decides a refusal, but a nested buffer
    // whose length depends on one would be too short.
    if walk.reads_variable && buffers.len() > 1 {
        return Err(Errno::EINVAL);
    }
    for &escape in &walk.escapes {
        let copies = IoctlCopies {
            fd,
            cmd: call.cmd,
            buffers,
            names: None,
            scratch,
        };
        bound_spec.run_escape(escape, &copies)?;
    }
    scratch.set_pointers(buffers, |scratch, index| scratch.address(index) as u64)?;
    let arg = match buffers.first() {
        Some(argument) if argument.address != 0 => scratch.address(0) as u64,
        _ => walked.wire_arg,
    };
    // SAFETY: according to the spec, the driver follows only the pointers just set, and stays
    // within their lengths. They point to scratch memory, to which no Rust reference is alive.
    let result = unsafe { syscall(libc::SYS_ioctl, [fd_arg(fd), call.cmd.into(), arg, 0, 0]) };
    if result < 0 {
        return Err(errno_in(result));
    }
    Ok(SavedIoctl {
        buffers: scratch.copies(buffers),
        ..call.clone()
    })
}

/// Reads a setting: calls the getter `get` with the argument of the call `set_call`. Returns the
/// setter call that would restore the value.
pub(super) fn read(
    bound_spec: &BoundSpec,
    fd: BorrowedFd,
    get: u32,
    set_call: &SavedIoctl,
) -> Result<SavedIoctl> {
    let getter = SavedIoctl {
        cmd: get,
        arg: 1,
        ..set_call.clone()
    };
    let mut attempts = (0..ATTEMPTS).map(|_| run(bound_spec, fd, &getter));
    let found = attempts.find(|result| *result != Err(Errno::EINTR));
    Ok(SavedIoctl {
        cmd: set_call.cmd,
        ..found.unwrap_or(Err(Errno::EINTR))?
    })
}

pub(super) fn getter(model: &Model, setter: u32) -> Option<u32> {
    model.rules.iter().find_map(|rule| match rule.effect {
        Effect::Save { get, set, .. } if set == setter => Some(get),
        _ => None,
    })
}

pub(super) fn read_again(
    bound_spec: &BoundSpec,
    fd: BorrowedFd,
    model: &Model,
    setting: &SavedIoctl,
) -> Result<SavedIoctl> {
    let get = getter(model, setting.cmd).ok_or(Errno::EINVAL)?;
    read(bound_spec, fd, get, setting)
}

pub(super) fn is_deferred(model: &Model, call: &SavedIoctl) -> bool {
    let mut rules = model.rules_for(Call::Ioctl(call.cmd));
    rules.any(|rule| rule.effect == Effect::Defer)
}
