// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Disks, and other nodes that lead to stored data.

mod calls;
mod lock;

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use devfile_base::sys::negated;
use devfile_engine::hooks::{Hooks, Target};
use devfile_node::sysfs::{BLOCK, NAME_ATTRIBUTES, line, whole};
use devfile_node::{Description, Medium, Node};
use nix::errno::Errno;
use nix::fcntl::OFlag;

use crate::{Class, Properties, device_lock_name};

const SCSI_GENERIC: &str = "scsi_generic";

/// The subsystems whose nodes lead to stored data.
#[rustfmt::skip]
const STORAGE: &[&str] = &[
    BLOCK, SCSI_GENERIC, "bsg", "scsi_tape", "scsi_changer", "nvme", "nvme-generic", "mtd",
    "mmc_rpmb",
];

/// Missing from the `libc` crate.
const BLKGETDISKSEQ: libc::Ioctl = 0x8008_1280;

/// The attributes that can hold a disk's serial number, best first.
const SERIALS: [&str; 4] = ["wwid", "device/wwid", "serial", "device/serial"];

pub(crate) struct Disk;

impl Class for Disk {
    fn properties(&self) -> Properties {
        Properties {
            subsystems: STORAGE,
            needs_own_path: true,
            // A disk can be resized, or get another medium.
            uevent_subsystem: Some(BLOCK),
            ..Properties::default()
        }
    }

    fn complete(&self, node: &mut Node) {
        let backing = backing_disk_path(&node.description).and_then(|path| crate::find(&path).ok());
        node.backing = backing.filter(|it| it.description.is_block()).map(Arc::new);
        node.may_get_backing = disk_list_dir(&node.description).is_some();
        if node.description.is_block() {
            node.medium = node.sysfs().map(medium_of);
        }
    }

    /// A block node is opened read-only, whatever `flags` say, until the guest first writes.
    /// Closing a block node that was open for writing makes udev scan it, and start the volumes
    /// that it finds.
    fn open(&self, node: &Node, flags: OFlag) -> Result<OwnedFd, i64> {
        if !node.description.is_block() {
            return node.open_plainly(flags);
        }
        if flags & OFlag::O_ACCMODE != OFlag::O_RDONLY && !node.is_writable() {
            return Err(negated(Errno::EACCES));
        }
        open_direct(node, flags - OFlag::O_ACCMODE)
    }

    /// A block node has a [`lock::DiskLock`] instead, which readers can share.
    fn lock_name(&self, node: &Node) -> Option<String> {
        (!node.description.is_block()).then(|| device_lock_name(node))
    }

    fn record_words(&self, node: &Node) -> Option<(Vec<String>, bool)> {
        let directory = node.sysfs()?;
        let medium = medium_of(directory);
        let read = |file| line(&whole(directory).join(file));
        let name = NAME_ATTRIBUTES.into_iter().find_map(read);
        let is_unique = medium.has_serial() || name.is_some();
        // Without a serial number or a name, only the kernel's name tells apart the disks behind
        // one controller.
        let name = name.or_else(|| (!is_unique).then(|| node.description.name.clone()));
        Some((name.into_iter().chain(medium.label()).collect(), is_unique))
    }

    fn hooks(&self, target: &Target) -> Option<Box<dyn Hooks>> {
        target.node.filter(|node| self.has(node))?;
        Some(Box::new(calls::DiskHooks))
    }
}

/// Opens a block node with `O_DIRECT`, because a write that the guest has seen complete must not be
/// only in this machine's page cache. `O_EXCL` is dropped, as a [`lock::DiskLock`] keeps others
/// out.
fn open_direct(node: &Node, flags: OFlag) -> Result<OwnedFd, i64> {
    let file = node.open_plainly((flags | OFlag::O_DIRECT) - OFlag::O_EXCL)?;
    match (node.medium.as_ref()).is_none_or(|it| has_medium(it.sequence, file.as_fd())) {
        true => Ok(file),
        false => Err(negated(Errno::ENODEV)),
    }
}

fn medium_of(sysfs: &Path) -> Medium {
    let of_disk = |file| line(&whole(sysfs).join(file));
    Medium {
        sequence: of_disk("diskseq").map_or(0, |text| text.parse().unwrap_or(0)),
        boot: line("/proc/sys/kernel/random/boot_id".as_ref()).unwrap_or_default(),
        serial: SERIALS.into_iter().find_map(of_disk),
        is_removable: of_disk("removable").is_some_and(|text| text != "0"),
        start: line(&sysfs.join("start")),
    }
}

/// Whether the medium with this sequence number is still in the drive. An open file is not tied to
/// a medium: it reaches whichever one is in the drive.
fn has_medium(sequence: u64, fd: BorrowedFd) -> bool {
    let mut now = 0u64;
    // SAFETY: the call writes one `u64`.
    let mut ask = || unsafe { libc::ioctl(fd.as_raw_fd(), BLKGETDISKSEQ, &raw mut now) };
    sequence == 0 || (ask() == 0 && now == sequence)
}

/// For a SCSI generic node, the sysfs directory that lists its disk if it has one.
fn disk_list_dir(node: &Description) -> Option<PathBuf> {
    (node.subsystem == SCSI_GENERIC).then(|| node.numbered_link().join("device/block"))
}

/// The path of the disk that a SCSI generic node's commands reach.
fn backing_disk_path(node: &Description) -> Option<PathBuf> {
    let entry = fs::read_dir(disk_list_dir(node)?).ok()?.next()?.ok()?;
    Some(Path::new("/dev").join(entry.file_name()))
}

/// The sysfs directories of the disk `sysfs` and of its partitions.
fn overlapping(sysfs: &Path) -> Vec<PathBuf> {
    let below = fs::read_dir(sysfs).into_iter().flatten().flatten();
    let partitions = below
        .map(|it| it.path())
        .filter(|it| it.join("partition").exists());
    partitions.chain([sysfs.into()]).collect()
}

/// Whether the node leads to a disk that this machine is using. Nothing is opened.
pub fn leads_to_disk_in_use(node: &Description) -> bool {
    match backing_disk_path(node) {
        Some(path) => Node::look_up(&path).is_ok_and(|disk| is_in_use(disk.sysfs_link())),
        None => node.is_block() && is_in_use(&node.numbered_link()),
    }
}

/// Whether this machine has the disk, or a part of it, mounted, in use as swap, or held by another
/// block device.
fn is_in_use(sysfs: &Path) -> bool {
    let Ok(sysfs) = fs::canonicalize(sysfs) else {
        return false;
    };
    // Both files name disks by path, and `mountinfo` also by device number.
    let tables = ["/proc/self/mountinfo", "/proc/swaps"].map(fs::read);
    let tables = tables.into_iter().flatten().flatten().collect::<Vec<u8>>();
    let tables = String::from_utf8_lossy(&tables);
    let number = |word: &str| match word.starts_with("/dev/") {
        true => {
            let node = fs::metadata(word)
                .ok()
                .filter(|it| it.file_type().is_block_device())?;
            Some(format!(
                "{}:{}",
                libc::major(node.rdev()),
                libc::minor(node.rdev())
            ))
        }
        false => Some(word.to_owned()),
    };
    let used = BTreeSet::from_iter(tables.split_whitespace().filter_map(number));
    let mut parts = overlapping(&sysfs);
    parts.push(whole(&sysfs).into());
    parts.iter().any(|part| {
        let has_holders = fs::read_dir(part.join("holders")).is_ok_and(|it| it.count() > 0);
        has_holders || line(&part.join("dev")).is_some_and(|number| used.contains(&number))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn medium(files: &[(&str, &str)], node: &str) -> Medium {
        let disk = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = disk.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        medium_of(&disk.path().join(node))
    }

    #[test]
    fn a_partition_is_known_by_its_disk_and_its_start() {
        let files = [
            ("device/wwid", "naa.1\n"),
            ("p1/partition", "1\n"),
            ("p1/start", "2048\n"),
        ];
        assert_eq!(medium(&files, "").label(), ["naa.1"]);
        assert_eq!(medium(&files, "p1").label(), ["naa.1", "from sector 2048"]);
    }

    fn disk(boot: &str, sequence: &str, serial: &str, removable: &str) -> Medium {
        let files = [
            ("diskseq", sequence),
            ("serial", serial),
            ("removable", removable),
        ];
        Medium {
            boot: boot.into(),
            ..medium(&files, "")
        }
    }

    #[test]
    fn within_a_boot_only_a_disk_that_has_stayed_is_the_same() {
        assert!(disk("a", "7", "", "1").may_succeed(&disk("a", "7", "", "1")));
        assert!(!disk("a", "8", "S", "0").may_succeed(&disk("a", "7", "S", "0")));
    }

    #[test]
    fn after_a_boot_only_a_fixed_disk_with_the_serial_number_is_the_same() {
        assert!(disk("b", "1", "S", "0").may_succeed(&disk("a", "7", "S", "0")));
        assert!(!disk("b", "7", "T", "0").may_succeed(&disk("a", "7", "S", "0")));
        assert!(!disk("b", "7", "", "0").may_succeed(&disk("a", "7", "", "0")));
        assert!(!disk("b", "7", "S", "1").may_succeed(&disk("a", "7", "S", "1")));
    }
}
