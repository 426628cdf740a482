// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A device node on this machine.

pub mod disk;
pub mod evdev;
mod hidraw;
pub mod hold;
pub mod tap;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use devfile_protocol::{MAX_NODES, NAME_SIZE};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use nix::unistd::{AccessFlags, Group, faccessat};
use serde::{Deserialize, Serialize};

use self::disk::Medium;
use crate::message::negated;
use crate::{sandbox, sys};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: no such device node: check the path, or add --hotplug to wait for the device")]
    Missing(PathBuf),
    #[error("{0}: not a device node: name one, such as /dev/ttyUSB0")]
    NotADevice(PathBuf),
    #[error(
        "{0}: neither a macvtap nor a tap with one queue: make one with `ip link` or `ip tuntap`"
    )]
    NotATap(PathBuf),
    #[error("{0}: permission denied: add this user to the group \"{1}\"")]
    NotInGroup(PathBuf, String),
    #[error("{0}: permission denied: give this user access, for instance with a udev rule")]
    Denied(PathBuf),
    #[error(
        "{0}: not offered: what is typed for the guest would reach this machine too: give this \
         user access to {1} as well, for instance with a udev rule"
    )]
    CannotGrab(PathBuf, PathBuf),
    #[error("{0}: not offered: {1}: restart the daemon if this is the one to forward")]
    Stranger(PathBuf, String),
    #[error(
        "{0}: not offered: it is not the device on record, `{1}`: if this is the one to forward, \
         attach it again, or remove its line from the record file"
    )]
    NotAsRecorded(PathBuf, String),
    #[error("{0}: not offered: one daemon serves at most {MAX_NODES} nodes")]
    TooMany(PathBuf),
    #[error("{0}: {1}")]
    Other(PathBuf, io::Error),
}

pub fn is_missing<T>(found: &Result<T, Error>) -> bool {
    matches!(found, Err(Error::Missing(_)))
}

/// How a node was chosen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    Path,
    /// As one of a USB device's.
    Usb,
    /// Through a `related` line of another node's spec.
    Related,
}

/// What a spec is chosen by.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// The text of its `--device`, or a related node's path.
    pub path: PathBuf,
    pub origin: Origin,
    /// The kernel's name, such as `video0`.
    pub name: String,
    /// Empty for a node that sysfs does not know.
    pub subsystem: String,
    pub major: u32,
    pub minor: u32,
    /// A hidraw node whose reports are also the events of an input device, such as keystrokes.
    #[serde(default)]
    pub is_raw_input: bool,
    /// Such a node of a keyboard's on this machine.
    #[serde(default)]
    pub is_raw_keyboard: bool,
}

impl Description {
    pub fn is_disk(&self) -> bool {
        self.subsystem == disk::SUBSYSTEM
    }

    /// Whether it leads to stored data. Such a node is forwarded only by its own path.
    pub fn is_storage(&self) -> bool {
        disk::STORAGE.contains(&self.subsystem.as_str())
    }

    /// Where sysfs has the device, if it does.
    pub fn sysfs_link(&self) -> PathBuf {
        match self.subsystem.as_str() {
            tap::SUBSYSTEM => tap::sysfs_link(&self.name),
            _ => numbered_link(self.is_disk(), self.major, self.minor),
        }
    }
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.-".contains(c)
}

/// Whether a guest may be given `name`, which becomes a file name there.
pub fn is_valid_name(name: &str) -> bool {
    (1..NAME_SIZE).contains(&name.len()) && !name.starts_with('.') && name.chars().all(is_name_char)
}

pub fn valid_name_like(text: &str) -> String {
    let replace = |(at, c)| {
        if is_name_char(c) && (at, c) != (0, '.') {
            c
        } else {
            '_'
        }
    };
    text.chars()
        .enumerate()
        .map(replace)
        .take(NAME_SIZE - 1)
        .collect()
}

pub fn last_component(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

fn numbered_link(is_disk: bool, major: u32, minor: u32) -> PathBuf {
    let kind = if is_disk { "block" } else { "char" };
    format!("/sys/dev/{kind}/{major}:{minor}").into()
}

fn device_at(link: &Path) -> Option<u64> {
    Some(fs::metadata(link).ok()?.ino())
}

/// Whether a worker has this access. Having no capabilities, not even root's always does.
fn allows(inode: &File, mode: AccessFlags) -> bool {
    let pinned = sys::file::proc_path(inode.as_fd());
    let check = || faccessat(AT_FDCWD, &*pinned, mode, AtFlags::AT_EACCESS);
    sandbox::without_capabilities(check).is_ok()
}

/// What a worker is told of a [`Node`].
#[derive(Serialize, Deserialize)]
pub struct Facts {
    description: Description,
    place: (u64, u64),
    device: Option<u64>,
    medium: Option<Medium>,
    is_writable: bool,
}

/// Opens a node that a worker cannot open itself.
pub type Delegate = Box<dyn Fn(OFlag) -> nix::Result<OwnedFd> + Send + Sync>;

pub struct Node {
    pub description: Description,
    /// An `O_PATH` descriptor: it pins the inode and never reaches the driver.
    inode: File,
    /// The inode's file system and number.
    place: (u64, u64),
    /// The device's directory, as it was when the node was found.
    sysfs: Option<PathBuf>,
    /// That directory's inode number. sysfs does not reuse it, and keeps it if the device moves.
    device: Option<u64>,
    medium: Option<Medium>,
    /// Whether a worker may open it for writing.
    is_writable: bool,
    /// For a SCSI generic node, the disk that its commands reach.
    pub disk: Option<Arc<Node>>,
    pub delegate: Option<Delegate>,
}

impl Node {
    /// Looks the node up without opening it, since opening a serial port resets some boards.
    pub fn find(path: &Path) -> Result<Self, Error> {
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => Error::Missing(path.into()),
            _ => Error::Other(path.into(), error),
        };
        let inode = File::options()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(path)
            .map_err(failed)?;
        let metadata = inode.metadata().map_err(failed)?;
        let is_disk = metadata.file_type().is_block_device();
        if !is_disk && !metadata.file_type().is_char_device() {
            return Err(Error::NotADevice(path.into()));
        }

        let (major, minor) = (libc::major(metadata.rdev()), libc::minor(metadata.rdev()));
        let link = numbered_link(is_disk, major, minor);
        let (device, sysfs) = (device_at(&link), fs::canonicalize(&link).ok());
        let name = match &sysfs {
            Some(directory) => last_component(directory),
            // /dev/pts/3 is "pts3", as the kernel has it.
            None => {
                let real = fs::canonicalize(path).map_err(failed)?;
                match real.strip_prefix("/dev") {
                    Ok(below) => below.to_string_lossy().replace('/', ""),
                    Err(_) => last_component(&real),
                }
            }
        };
        let subsystem = match &sysfs {
            _ if is_disk => Some(disk::SUBSYSTEM.into()),
            Some(directory) => fs::read_link(directory.join("subsystem")).ok(),
            None => None,
        };
        let subsystem = last_component(&subsystem.unwrap_or_default());
        let description = Description {
            path: path.into(),
            origin: Origin::Path,
            name: valid_name_like(&name),
            is_raw_input: subsystem == "hidraw" && hidraw::is_raw_input(&link),
            is_raw_keyboard: subsystem == "hidraw" && !hidraw::keyboards(&link).is_empty(),
            subsystem,
            major,
            minor,
        };
        let disk = disk::behind(&description).and_then(|path| Self::find(&path).ok());
        Ok(Self {
            description,
            is_writable: allows(&inode, AccessFlags::W_OK),
            disk: disk.filter(|it| it.description.is_disk()).map(Arc::new),
            delegate: None,
            inode,
            place: (metadata.dev(), metadata.ino()),
            medium: sysfs.as_deref().filter(|_| is_disk).map(Medium::of),
            sysfs,
            device,
        })
    }

    pub fn facts(&self) -> Facts {
        Facts {
            description: self.description.clone(),
            place: self.place,
            device: self.device,
            medium: self.medium.clone(),
            is_writable: allows(&self.inode, AccessFlags::W_OK),
        }
    }

    pub fn inode(&self) -> BorrowedFd<'_> {
        self.inode.as_fd()
    }

    /// Puts [`Self::facts`] and [`Self::inode`] together again.
    pub fn from_parts(facts: Facts, inode: File) -> Self {
        Self {
            description: facts.description,
            inode,
            place: facts.place,
            sysfs: None,
            device: facts.device,
            medium: facts.medium,
            is_writable: facts.is_writable,
            disk: None,
            delegate: None,
        }
    }

    /// The directory that the node itself is in, whatever links led to it.
    pub fn directory(&self) -> Option<PathBuf> {
        let real = fs::read_link(sys::file::proc_path(self.inode())).ok()?;
        Some(real.parent()?.into())
    }

    pub fn chosen_by(mut self, origin: Origin, text: &Path) -> Arc<Self> {
        self.description.origin = origin;
        self.description.path = text.into();
        Arc::new(self)
    }

    pub fn metadata(&self) -> io::Result<fs::Metadata> {
        self.inode.metadata()
    }

    /// The device's directory, with no link in its path.
    pub fn sysfs(&self) -> Option<&Path> {
        self.sysfs.as_deref()
    }

    pub fn medium(&self) -> Option<&Medium> {
        self.medium.as_ref()
    }

    /// Once this is false, the node's number may be another device's.
    pub fn is_present(&self) -> bool {
        // A node that was made by hand, as in a container, outlives its device.
        self.metadata().is_ok_and(|now| now.nlink() > 0)
            && device_at(&self.description.sysfs_link()) == self.device
    }

    /// Whether `later` is this node still, and not a successor.
    pub fn is_same(&self, later: &Self) -> bool {
        let disk = |node: &Self| node.disk.as_ref().map(|disk| disk.device);
        (self.place, self.device, &self.medium) == (later.place, later.device, &later.medium)
            && disk(self) == disk(later)
            && self.is_present()
    }

    /// Equal for all nodes that lead to one device, in any process.
    pub fn id(&self) -> (u64, u64) {
        self.device.map_or(self.place, |device| (0, device))
    }

    /// Whether both lead to one device.
    pub fn is_alias(&self, other: &Self) -> bool {
        match self.device.zip(other.device) {
            Some((own, others)) => own == others,
            None => self.place == other.place,
        }
    }

    /// Only a grab of its event node keeps a keyboard's keys from this machine.
    fn check_keyboards(&self) -> Result<(), Error> {
        let mut keyboards = hidraw::keyboards(&self.description.sysfs_link()).into_iter();
        let can_read = |node: Self| allows(&node.inode, AccessFlags::R_OK);
        match keyboards.find(|path| !Self::find(path).is_ok_and(can_read)) {
            Some(path) => Err(Error::CannotGrab(self.description.path.clone(), path)),
            None => Ok(()),
        }
    }

    /// Whether a worker could open the node, and the disk or keyboard that it has to hold for it.
    pub fn check_access(&self) -> Result<(), Error> {
        if allows(&self.inode, AccessFlags::R_OK) || allows(&self.inode, AccessFlags::W_OK) {
            if self.description.is_raw_keyboard {
                self.check_keyboards()?;
            }
            return self.disk.as_deref().map_or(Ok(()), Self::check_access);
        }
        let path = self.description.path.clone();
        let group = self
            .metadata()
            .ok()
            .filter(|metadata| metadata.gid() != 0 && metadata.mode() & 0o060 != 0)
            .and_then(|metadata| Group::from_gid(metadata.gid().into()).ok()?);
        Err(match group {
            Some(group) => Error::NotInGroup(path, group.name),
            None => Error::Denied(path),
        })
    }

    /// An error is the kernel's result: a negated errno.
    ///
    /// A disk is opened only for reading, whatever `flags` say: closing one that was open for
    /// writing has udev scan it, and start the volumes that it finds.
    pub fn open(&self, flags: OFlag) -> Result<OwnedFd, i64> {
        if !self.description.is_disk() {
            return self.open_as(flags);
        }
        if flags & OFlag::O_ACCMODE != OFlag::O_RDONLY && !self.is_writable {
            return Err(negated(Errno::EACCES));
        }
        self.open_disk(flags - OFlag::O_ACCMODE)
    }

    /// A write that has been answered must not be in this machine's page cache alone. Others are
    /// kept out by a [`hold::Hold`], not by this file.
    pub fn open_disk(&self, flags: OFlag) -> Result<OwnedFd, i64> {
        let file = self.open_as((flags | OFlag::O_DIRECT) - OFlag::O_EXCL)?;
        match (self.medium()).is_none_or(|it| disk::is_behind(it.sequence, file.as_fd())) {
            true => Ok(file),
            false => Err(negated(Errno::ENODEV)),
        }
    }

    fn open_as(&self, flags: OFlag) -> Result<OwnedFd, i64> {
        let present = || {
            self.is_present()
                .then_some(())
                .ok_or(negated(Errno::ENODEV))
        };
        present()?;
        let file = match &self.delegate {
            Some(open) => open(flags).map_err(negated)?,
            None => sys::file::reopen(self.inode.as_fd(), flags)?,
        };
        // The open went by the number, which may have changed hands in between.
        present().map(|()| file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_gives_a_valid_name() {
        assert_eq!(valid_name_like("../cciss!c0 ü"), "_._cciss_c0__");
        assert!(is_valid_name(&valid_name_like(&"x".repeat(200))));
    }

    #[test]
    fn names_that_could_mislead_a_guest_are_invalid() {
        for name in ["", ".", "..", "a/b", "a b", "a\n", &"x".repeat(NAME_SIZE)] {
            assert!(!is_valid_name(name), "{name:?}");
        }
    }
}
