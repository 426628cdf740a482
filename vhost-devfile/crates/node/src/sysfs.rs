// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Small helpers for reading sysfs.

use std::fs;
use std::path::{Path, PathBuf};

/// The subsystem of every block special file.
pub const BLOCK: &str = "block";

/// The attributes that can name a device which has no serial number, best first.
pub const NAME_ATTRIBUTES: [&str; 5] = [
    "dm/uuid",
    "md/uuid",
    "loop/backing_file",
    "name",
    "device/id",
];

/// The link in `/sys/dev` for a device number.
pub fn numbered_link(is_block: bool, major: u32, minor: u32) -> PathBuf {
    let kind = if is_block { "block" } else { "char" };
    format!("/sys/dev/{kind}/{major}:{minor}").into()
}

/// The trimmed text of an attribute, or `None` if that is missing or empty.
pub fn line(file: &Path) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// The directory `sysfs` itself, or for a partition that of the whole device.
pub fn whole(sysfs: &Path) -> &Path {
    let above = sysfs.parent().filter(|_| sysfs.join("partition").exists());
    above.unwrap_or(sysfs)
}
