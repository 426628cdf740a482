// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The names of operations, ioctls and errors, as traces and `status` print them.

use std::fmt;

use devfile_protocol as wire;
use devfile_table::Spec;
use devfile_table::format::{Entry, ioc_size};
use nix::errno::Errno;

/// The operations that are counted. The last stands for all unknown ones.
pub const OPERATIONS: [(u16, &str); 31] = [
    (wire::OP_READ, "read"),
    (wire::OP_WRITE, "write"),
    (wire::OP_IOCTL, "ioctl"),
    (wire::OP_COMMAND, "command"),
    (wire::OP_POLL, "poll"),
    (wire::OP_OPEN, "open"),
    (wire::OP_RELEASE, "close"),
    (wire::OP_MMAP, "mmap"),
    (wire::OP_MUNMAP, "munmap"),
    (wire::OP_LLSEEK, "lseek"),
    (wire::OP_FSYNC, "fsync"),
    (wire::OP_FLOCK, "flock"),
    (wire::OP_FASYNC, "fasync"),
    (wire::OP_CANCEL, "cancel"),
    (wire::OP_KEEP, "keep"),
    (wire::OP_UNKEEP, "unkeep"),
    (wire::OP_STORE, "store"),
    (wire::OP_FETCH, "fetch"),
    (wire::OP_CLOCK, "clock"),
    (wire::OP_FEATURES, "features"),
    (wire::OP_SPOOL_WRITE, "spool_write"),
    (wire::OP_SPOOL_READ, "spool_read"),
    (wire::OP_SPOOL_DROP, "spool_drop"),
    (wire::OP_REFILL, "refill"),
    (wire::OP_SHADOW, "shadow"),
    (wire::OP_UNSHADOW, "unshadow"),
    (wire::OP_SHADOW_READ, "shadow_read"),
    (wire::OP_SHADOW_WRITE, "shadow_write"),
    (wire::OP_SETTING_READ, "setting_read"),
    (wire::OP_SETTING_WRITE, "setting_write"),
    (u16::MAX, "unknown"),
];

/// The operation's index in [`OPERATIONS`]. `None` for the other operations of the control queue,
/// which no program causes.
pub(crate) fn operation_index(op: u16) -> Option<usize> {
    let known = OPERATIONS.iter().position(|(known, _)| *known == op);
    known.or((op >= wire::OP_OPEN).then_some(OPERATIONS.len() - 1))
}

pub(crate) fn operation_name(op: u16) -> &'static str {
    operation_index(op).map_or("control", |index| OPERATIONS[index].1)
}

/// `None` for a number that Linux does not use.
pub fn errno(number: u64) -> Option<Errno> {
    Some(Errno::from_raw(number.try_into().ok()?)).filter(|&errno| errno != Errno::UnknownErrno)
}

pub fn errno_name(number: u64) -> String {
    errno(number).map_or_else(|| format!("errno {number}"), |errno| format!("{errno:?}"))
}

pub fn describes(entry: &Entry, op: u16, cmd: u32) -> bool {
    entry.covers(cmd) && entry.is_command() == (op == wire::OP_COMMAND)
}

/// The number of an ioctl or a command, with its entry and name if a spec has it.
pub struct Ioctl<'a> {
    cmd: u32,
    pub known: Option<(&'a Entry, &'a str)>,
}

impl<'a> Ioctl<'a> {
    /// Looks the number up in `specs`, and takes the first entry that describes it.
    pub fn find(op: u16, cmd: u32, mut specs: impl Iterator<Item = &'a Spec>) -> Self {
        let known = specs.find_map(|spec| {
            let names = spec.ioctl_names().iter().map(String::as_str);
            let mut entries = spec.table().entries().iter().zip(names);
            entries.find(|(entry, _)| describes(entry, op, cmd))
        });
        Self { cmd, known }
    }
}

impl fmt::Display for Ioctl<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let cmd = self.cmd;
        match self.known {
            Some((entry, name)) if entry.first == entry.last => f.write_str(name),
            Some((entry, name)) => {
                let step = (cmd & entry.mask.get()) - entry.first.get();
                write!(f, "{name}+{step}")
            }
            None => {
                let directions = [
                    "_IOC_NONE",
                    "_IOC_WRITE",
                    "_IOC_READ",
                    "_IOC_READ|_IOC_WRITE",
                ];
                let direction = directions[(cmd >> 30) as usize];
                let ([number, kind, ..], size) = (cmd.to_le_bytes(), ioc_size(cmd));
                write!(f, "_IOC({direction}, {kind:#x}, {number:#x}, {size:#x})")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ioctl_is_named_by_its_entry_or_by_its_parts() {
        let specs = devfile_spec::builtin();
        let name = |cmd| Ioctl::find(wire::OP_IOCTL, cmd, specs.iter()).to_string();
        assert_eq!(name(0x5401), "TCGETS");
        assert_eq!(name(0x8123_4506), "EVIOCGNAME");
        assert_eq!(name(0x8008_4523), "EVIOCGBIT+3");
        assert_eq!(name(0x4010_ee02), "_IOC(_IOC_WRITE, 0xee, 0x2, 0x10)");
    }
}
