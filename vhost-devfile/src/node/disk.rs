// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What sets a block node apart.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use devfile_spec::model::Call;
use serde::{Deserialize, Serialize};

use super::Description;

pub const SUBSYSTEM: &str = "block";
const SCSI_GENERIC: &str = "scsi_generic";

/// The subsystems whose nodes lead to stored data.
#[rustfmt::skip]
pub const STORAGE: &[&str] = &[
    SUBSYSTEM, SCSI_GENERIC, "bsg", "scsi_tape", "scsi_changer", "nvme", "nvme-generic", "mtd",
    "mmc_rpmb",
];

/// Missing from the `libc` crate.
const BLKGETDISKSEQ: libc::Ioctl = 0x8008_1280;
const BLKDISCARD: u32 = 0x1277;
const BLKZEROOUT: u32 = 0x127f;
const SG_IO: u32 = 0x2285;

/// Where a disk says which it is, best first.
const SERIALS: [&str; 4] = ["wwid", "device/wwid", "serial", "device/serial"];

/// What is in a block node, which can change while the node stays.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Medium {
    /// The kernel's count, which goes up with each new disk, card or loop file. 0 if it has none.
    pub sequence: u64,
    boot: String,
    /// For removable media, that of the drive.
    serial: Option<String>,
    is_removable: bool,
    /// A partition's first sector.
    start: Option<String>,
}

pub fn line(file: &Path) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// The directory of the disk that `sysfs` is, or is a partition of.
pub fn whole(sysfs: &Path) -> &Path {
    let above = sysfs.parent().filter(|_| sysfs.join("partition").exists());
    above.unwrap_or(sysfs)
}

impl Medium {
    pub fn of(sysfs: &Path) -> Self {
        let of_disk = |file| line(&whole(sysfs).join(file));
        Self {
            sequence: of_disk("diskseq").map_or(0, |text| text.parse().unwrap_or(0)),
            boot: line("/proc/sys/kernel/random/boot_id".as_ref()).unwrap_or_default(),
            serial: SERIALS.into_iter().find_map(of_disk),
            is_removable: of_disk("removable").is_some_and(|text| text != "0"),
            start: line(&sysfs.join("start")),
        }
    }

    /// What a disk keeps when it is replugged.
    pub fn label(&self) -> Vec<String> {
        let start = self.start.iter().map(|it| format!("from sector {it}"));
        self.serial.iter().cloned().chain(start).collect()
    }

    pub fn has_serial(&self) -> bool {
        self.serial.is_some()
    }

    /// Whether requests that were meant for `earlier` may go to this one.
    pub fn may_succeed(&self, earlier: &Self) -> bool {
        self.label() == earlier.label()
            && match self.boot == earlier.boot {
                true => self.sequence == earlier.sequence,
                false => self.has_serial() && !self.is_removable,
            }
    }
}

/// An open file leads to whatever is in the drive.
pub fn is_behind(sequence: u64, fd: BorrowedFd) -> bool {
    let mut now = 0u64;
    // SAFETY: the call writes one `u64`.
    let mut ask = || unsafe { libc::ioctl(fd.as_raw_fd(), BLKGETDISKSEQ, &raw mut now) };
    sequence == 0 || (ask() == 0 && now == sequence)
}

/// Where a SCSI generic node lists its disk, if it has one.
pub fn list_of(node: &Description) -> Option<PathBuf> {
    (node.subsystem == SCSI_GENERIC).then(|| node.sysfs_link().join("device/block"))
}

/// The path of the disk that a SCSI generic node's commands reach.
pub fn behind(node: &Description) -> Option<PathBuf> {
    let entry = fs::read_dir(list_of(node)?).ok()?.next()?.ok()?;
    Some(Path::new("/dev").join(entry.file_name()))
}

/// Whether the call needs a file that is open for writing.
pub fn may_write(call: Call) -> bool {
    matches!(
        call,
        Call::Write | Call::Ioctl(BLKDISCARD | BLKZEROOUT | SG_IO)
    )
}

/// The disk in the directory `sysfs`, and all that have sectors in common with it.
fn overlapping(sysfs: &Path) -> Vec<PathBuf> {
    let below = fs::read_dir(sysfs).into_iter().flatten().flatten();
    let partitions = below
        .map(|it| it.path())
        .filter(|it| it.join("partition").exists());
    partitions.chain([sysfs.into()]).collect()
}

/// Whether this machine has the disk or a part of it mounted, as swap, or under another disk. It
/// is not opened.
pub fn is_in_use(sysfs: &Path) -> bool {
    let Ok(sysfs) = fs::canonicalize(sysfs) else {
        return false;
    };
    // Both name a disk by a path, and the first also by its number.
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
        Medium::of(&disk.path().join(node))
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
