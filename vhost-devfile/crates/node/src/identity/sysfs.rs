// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads a device's directory in sysfs. The device may be unplugged at any moment, so every read
//! returns an `Option`.

use std::fmt;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use devfile_protocol::identity::MAX_VALUE_SIZE;

pub(crate) struct Device(PathBuf);

impl Device {
    pub(crate) fn at(path: impl AsRef<Path>) -> Option<Self> {
        fs::canonicalize(path).ok().map(Self)
    }

    /// For a partition, its disk; otherwise the device itself.
    pub(crate) fn whole(&self) -> Self {
        Self(crate::sysfs::whole(&self.0).into())
    }

    /// The device's parent directories, nearest first.
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = Self> {
        self.0.ancestors().skip(1).map(|path| Self(path.into()))
    }

    /// The directories in the device's own, in the order of their names.
    pub(crate) fn children(&self) -> Vec<Self> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let directories = entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
        let mut paths = Vec::from_iter(directories.map(|entry| entry.path()));
        paths.sort();
        paths.into_iter().map(Self).collect()
    }

    pub(crate) fn name(&self) -> String {
        crate::last_component(&self.0)
    }

    /// A number that identifies the device: its directory's inode number. Sysfs gives each new
    /// directory a new one, even at the same path.
    pub(crate) fn key(&self) -> Option<u64> {
        Some(fs::metadata(&self.0).ok()?.ino())
    }

    /// The last component of the target of a link such as `subsystem` or `driver`.
    pub(crate) fn link(&self, name: &str) -> Option<String> {
        let target = fs::read_link(self.0.join(name)).ok()?;
        Some(target.file_name()?.to_str()?.into())
    }

    /// The first `MAX_VALUE_SIZE` bytes of a file.
    pub(crate) fn bytes(&self, path: &str) -> Option<Vec<u8>> {
        self.bytes_up_to(path, MAX_VALUE_SIZE)
    }

    pub(crate) fn bytes_up_to(&self, path: &str, limit: usize) -> Option<Vec<u8>> {
        let file = File::open(self.0.join(path)).ok()?;
        let mut bytes = Vec::new();
        file.take(limit as u64).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }

    /// The permission bits of a regular file.
    pub(crate) fn mode(&self, path: &str) -> Option<u32> {
        let metadata = fs::symlink_metadata(self.0.join(path)).ok()?;
        metadata.is_file().then(|| metadata.mode())
    }

    /// Reads the file that a spec's `attribute` line names, which may be in another class's device.
    pub(crate) fn attribute(&self, path: &str) -> Option<Vec<u8>> {
        let Some([class, file, rest]) = devfile_table::split_class_path(path) else {
            return self.bytes(path);
        };
        let member = self.text(file).filter(|it| crate::is_valid_name(it))?;
        Self::at(format!("/sys/class/{class}/{member}"))?.bytes(rest)
    }

    pub(crate) fn text(&self, path: &str) -> Option<String> {
        let bytes = self.bytes(path)?;
        let line = bytes.strip_suffix(b"\n").unwrap_or(&bytes);
        Some(String::from_utf8_lossy(line).into())
    }

    pub(crate) fn hex<T: TryFrom<u32>>(&self, path: &str) -> Option<T> {
        let text = self.text(path)?;
        let number = u32::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()?;
        number.try_into().ok()
    }

    pub(crate) fn decimal(&self, path: &str) -> Option<u8> {
        self.text(path)?.trim().parse().ok()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.display().fmt(formatter)
    }
}
