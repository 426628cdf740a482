// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What sets a block node apart.

use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;

use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};

pub const SUBSYSTEM: &str = "block";

/// Missing from the `libc` crate.
const BLKGETDISKSEQ: libc::Ioctl = 0x8008_1280;

/// Where a disk says which it is, best first.
const SERIALS: [&str; 4] = ["wwid", "device/wwid", "serial", "device/serial"];

/// What is in a block node, which can change while the node stays.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Medium {
    /// The kernel's count, which goes up with each new disk, card or loop file.
    sequence: Option<u64>,
    /// The same after a reboot only if the disk has a serial number.
    pub label: String,
}

fn line(file: &Path) -> Option<String> {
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
        let disk = whole(sysfs);
        let sequence = line(&disk.join("diskseq")).and_then(|text| text.parse().ok());
        let serial = SERIALS.iter().find_map(|file| line(&disk.join(file)));
        let mut label = serial.unwrap_or_else(|| {
            let boot = line("/proc/sys/kernel/random/boot_id".as_ref()).unwrap_or_default();
            format!("disk {} of boot {boot}", sequence.unwrap_or(0))
        });
        if let Some(start) = line(&sysfs.join("start")) {
            label += &format!(" from sector {start}");
        }
        Self { sequence, label }
    }

    pub fn is_behind(&self, fd: BorrowedFd) -> bool {
        let mut now = 0u64;
        // SAFETY: the call writes one `u64`.
        let result = unsafe { libc::ioctl(fd.as_raw_fd(), BLKGETDISKSEQ, &raw mut now) };
        self.sequence.is_none_or(|own| result == 0 && own == now)
    }
}

/// A write that has been answered must not be in this machine's page cache alone, and a guest must
/// not write under a file system that is mounted here.
pub fn open_flags(wanted: OFlag) -> OFlag {
    let mut flags = wanted | OFlag::O_DIRECT;
    if wanted & OFlag::O_ACCMODE != OFlag::O_RDONLY {
        flags |= OFlag::O_EXCL;
    }
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label(files: &[(&str, &str)], node: &str) -> String {
        let disk = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = disk.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Medium::of(&disk.path().join(node)).label
    }

    #[test]
    fn a_partition_is_known_by_its_disk_and_its_start() {
        let files = [
            ("diskseq", "7\n"),
            ("device/wwid", "naa.1\n"),
            ("p1/partition", "1\n"),
            ("p1/start", "2048\n"),
        ];
        assert_eq!(label(&files, ""), "naa.1");
        assert_eq!(label(&files, "p1"), "naa.1 from sector 2048");
    }

    #[test]
    fn a_disk_without_a_serial_number_is_known_until_its_medium_changes() {
        let of = |sequence| label(&[("diskseq", sequence), ("serial", "\n")], "");
        assert_eq!(of("7\n"), of("7\n"));
        assert_ne!(of("7\n"), of("8\n"));
    }
}
