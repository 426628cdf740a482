// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Resolves a path step by step, to learn what it depends on.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::watch::Interests;

/// The kernel's limit.
const MAX_LINKS: usize = 40;

/// Tells an inode from a later one with its number.
#[derive(Clone, Debug, PartialEq)]
pub struct Stamp {
    inode: (u64, u64),
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            inode: (metadata.dev(), metadata.ino()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// Returns the symbolic links on the way, and notes each place where `path` could change.
pub fn follow(path: &Path, interests: &mut Interests) -> Vec<Stamp> {
    let mut links = Vec::new();
    let mut directory = PathBuf::new();
    let mut rest = std::path::absolute(path).unwrap_or_default();
    while links.len() <= MAX_LINKS {
        let mut components = rest.components();
        let Some(component) = components.next() else {
            break;
        };
        let mut after = components.as_path().to_owned();
        match component {
            Component::Normal(name) => {
                let entry = directory.join(name);
                match fs::symlink_metadata(&entry) {
                    // It cannot be removed before the entry that we follow in it, so its parent,
                    // which may be as busy as /tmp, need not wake us.
                    Ok(metadata) if metadata.is_dir() && after != Path::new("") => {
                        interests.directory(&entry);
                        directory = entry;
                    }
                    Ok(metadata) if metadata.is_symlink() => {
                        interests.entry(&entry);
                        links.push(Stamp::of(&metadata));
                        after = fs::read_link(&entry).unwrap_or_default().join(after);
                    }
                    Ok(_) => {
                        interests.entry(&entry);
                        break;
                    }
                    // The directory may now be removed, or be made searchable. Its own watch
                    // would not tell of a removal while a file that was in it is open.
                    Err(_) => {
                        interests.entry(&entry);
                        interests.entry(&directory);
                        break;
                    }
                }
            }
            Component::RootDir => directory = "/".into(),
            Component::ParentDir => drop(directory.pop()),
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = after;
    }
    links
}
