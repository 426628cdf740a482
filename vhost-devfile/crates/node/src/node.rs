// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A node that has been found, and is held by an `O_PATH` descriptor.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use devfile_base::sandbox;
use devfile_base::sys::{self, negated};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, Group, faccessat};
use serde::{Deserialize, Serialize};

use crate::{Description, Error, Medium, Origin, last_component, sysfs, valid_name_like};

fn device_at(link: &Path) -> Option<u64> {
    Some(fs::metadata(link).ok()?.ino())
}

/// Whether a worker has this access to `inode`. A worker has no capabilities, so even one that runs
/// as root can be refused.
fn allows(inode: &File, mode: AccessFlags) -> bool {
    let pinned = sys::file::proc_path(inode.as_fd());
    let check = || faccessat(AT_FDCWD, &*pinned, mode, AtFlags::AT_EACCESS);
    sandbox::without_capabilities(check).is_ok()
}

/// The fields of a [`Node`] that the supervisor sends to a worker.
#[derive(Serialize, Deserialize)]
pub struct NodeParts {
    description: Description,
    sysfs_link: PathBuf,
    place: (u64, u64),
    device: Option<u64>,
    medium: Option<Medium>,
    is_writable: bool,
}

/// Opens a node in the way that its class needs. An error is a negated errno.
pub type Opener = Box<dyn Fn(&Node, OFlag) -> Result<OwnedFd, i64> + Send + Sync>;

/// Opens the file of one of a node's settings, with this access mode.
pub type SettingOpener = Box<dyn Fn(&str, OFlag) -> nix::Result<File> + Send + Sync>;

pub struct Node {
    pub description: Description,
    /// An `O_PATH` descriptor, which pins the inode without calling the driver's `open`.
    inode: File,
    /// The inode's `st_dev` and `st_ino`.
    place: (u64, u64),
    /// The path of the link to the device in sysfs, which need not exist.
    sysfs_link: PathBuf,
    /// The device's directory in sysfs, as it was when the node was found.
    sysfs: Option<PathBuf>,
    /// The inode number of the device's directory, which identifies the device: sysfs does not
    /// reuse it, and keeps it if the device moves.
    device: Option<u64>,
    /// Whether a worker may open the node for writing.
    is_writable: bool,

    // The node's class fills in the rest.
    pub medium: Option<Medium>,
    /// A second node that calls on this node reach, and that a worker is therefore given too.
    pub backing: Option<Arc<Node>>,
    /// Whether a backing node can appear later than this one.
    pub may_get_backing: bool,
    /// For a node with raw input: the directory in sysfs that holds the matching input devices.
    pub input_parent: Option<PathBuf>,
    /// If set, [`Self::open`] calls this function instead of a plain `open`.
    pub opener: Option<Opener>,
    /// Set in a worker, whose sandbox keeps it out of sysfs: [`Self::open_setting`] then calls this
    /// function.
    pub setting_opener: Option<SettingOpener>,
}

impl Node {
    /// Looks the node up without opening it, since opening a serial port resets some boards.
    ///
    /// The fields that depend on the node's class are left empty: `devfile_class::find` sets them.
    pub fn look_up(path: &Path) -> Result<Self, Error> {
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
        let is_block = metadata.file_type().is_block_device();
        if !is_block && !metadata.file_type().is_char_device() {
            return Err(Error::NotADevice(path.into()));
        }

        let (major, minor) = (libc::major(metadata.rdev()), libc::minor(metadata.rdev()));
        let link = sysfs::numbered_link(is_block, major, minor);
        let (device, sysfs) = (device_at(&link), fs::canonicalize(&link).ok());
        let name = match &sysfs {
            Some(directory) => last_component(directory),
            // Without a directory in sysfs, name the node after its path: /dev/pts/3 is "pts3", as
            // in the kernel.
            None => {
                let real = fs::canonicalize(path).map_err(failed)?;
                match real.strip_prefix("/dev") {
                    Ok(below) => below.to_string_lossy().replace('/', ""),
                    Err(_) => last_component(&real),
                }
            }
        };
        let subsystem = match &sysfs {
            _ if is_block => Some(sysfs::BLOCK.into()),
            Some(directory) => fs::read_link(directory.join("subsystem")).ok(),
            None => None,
        };
        let subsystem = last_component(&subsystem.unwrap_or_default());
        let description = Description {
            path: path.into(),
            origin: Origin::Path,
            name: valid_name_like(&name),
            is_raw_input: false,
            required_class: None,
            subsystem,
            major,
            minor,
        };
        Ok(Self {
            description,
            is_writable: allows(&inode, AccessFlags::W_OK),
            inode,
            place: (metadata.dev(), metadata.ino()),
            sysfs_link: link,
            sysfs,
            device,
            medium: None,
            backing: None,
            may_get_backing: false,
            input_parent: None,
            opener: None,
            setting_opener: None,
        })
    }

    /// Sets the device that this node stands for, when many devices share one device file. `link`
    /// leads to `directory` in sysfs, whose inode number is `device`.
    pub fn set_device(&mut self, link: PathBuf, directory: PathBuf, device: u64) {
        (self.sysfs_link, self.sysfs, self.device) = (link, Some(directory), Some(device));
    }

    pub fn parts(&self) -> NodeParts {
        NodeParts {
            description: self.description.clone(),
            sysfs_link: self.sysfs_link.clone(),
            place: self.place,
            device: self.device,
            medium: self.medium.clone(),
            is_writable: allows(&self.inode, AccessFlags::W_OK),
        }
    }

    pub fn inode(&self) -> BorrowedFd<'_> {
        self.inode.as_fd()
    }

    /// Puts [`Self::parts`] and [`Self::inode`] together again, in a worker.
    pub fn from_parts(parts: NodeParts, inode: File) -> Self {
        Self {
            description: parts.description,
            inode,
            place: parts.place,
            sysfs_link: parts.sysfs_link,
            sysfs: None,
            device: parts.device,
            is_writable: parts.is_writable,
            medium: parts.medium,
            backing: None,
            may_get_backing: false,
            input_parent: None,
            opener: None,
            setting_opener: None,
        }
    }

    /// The directory that holds the device file itself, after following all symbolic links.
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

    /// The path of the link to the device in sysfs, which need not exist.
    pub fn sysfs_link(&self) -> &Path {
        &self.sysfs_link
    }

    /// Whether the device still exists. Once it does not, its device number may be reused by
    /// another.
    pub fn is_present(&self) -> bool {
        // Check sysfs too: a node made with `mknod`, as in a container, outlives its device.
        self.metadata().is_ok_and(|now| now.nlink() > 0)
            && device_at(&self.sysfs_link) == self.device
    }

    /// Whether `later`, the result of a later look-up, is still this node and not a replacement.
    pub fn is_same(&self, later: &Self) -> bool {
        let backing = |node: &Self| node.backing.as_ref().map(|it| it.device);
        (self.place, self.device, &self.medium) == (later.place, later.device, &later.medium)
            && backing(self) == backing(later)
            && self.is_present()
    }

    /// An id that is equal for all nodes that lead to the same device, in any process.
    pub fn id(&self) -> (u64, u64) {
        self.device.map_or(self.place, |device| (0, device))
    }

    /// Whether both nodes lead to the same device.
    pub fn is_alias(&self, other: &Self) -> bool {
        match self.device.zip(other.device) {
            Some((own, others)) => own == others,
            None => self.place == other.place,
        }
    }

    /// Whether a worker may open the node for reading.
    pub fn is_readable(&self) -> bool {
        allows(&self.inode, AccessFlags::R_OK)
    }

    /// Whether a worker could open the node for writing when the supervisor sent it.
    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Fails unless a worker could open the node and its backing node.
    pub fn check_permissions(&self) -> Result<(), Error> {
        if self.is_readable() || allows(&self.inode, AccessFlags::W_OK) {
            return self
                .backing
                .as_deref()
                .map_or(Ok(()), Self::check_permissions);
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

    /// Opens the node in the way that its class needs. An error is a negated errno.
    pub fn open(&self, flags: OFlag) -> Result<OwnedFd, i64> {
        match &self.opener {
            Some(open) => open(self, flags),
            None => self.open_plainly(flags),
        }
    }

    /// Opens the node with exactly these flags.
    pub fn open_plainly(&self, flags: OFlag) -> Result<OwnedFd, i64> {
        self.open_if_present(|| sys::file::reopen(self.inode.as_fd(), flags))
    }

    /// Opens the sysfs file `path`, with no more privilege than a worker has. The caller must have
    /// checked that the node's spec names it.
    pub fn open_setting(&self, path: &str, access: OFlag) -> nix::Result<File> {
        if let Some(open) = &self.setting_opener {
            return open(path, access);
        }
        let path = self.sysfs().ok_or(Errno::ENOENT)?.join(path);
        let flags = access & OFlag::O_ACCMODE | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let open = || nix::fcntl::open(&path, flags, Mode::empty()).map_err(negated);
        let opened = self.open_if_present(|| sandbox::without_capabilities(open));
        let file = File::from(opened.map_err(sys::errno_in)?);
        // A directory's descriptor would lead to other files.
        let is_file = file.metadata().is_ok_and(|it| it.is_file());
        is_file.then_some(file).ok_or(Errno::ENOENT)
    }

    /// Calls `open`, and fails with `ENODEV` if the device has gone before or during that.
    pub fn open_if_present(
        &self,
        open: impl FnOnce() -> Result<OwnedFd, i64>,
    ) -> Result<OwnedFd, i64> {
        let present = || {
            self.is_present()
                .then_some(())
                .ok_or(negated(Errno::ENODEV))
        };
        present()?;
        let file = open()?;
        // The kernel opens by device number, which may have passed to another device meanwhile.
        present().map(|()| file)
    }
}
