// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Resolves a path one component at a time, to learn which links and directories it depends on.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::directory_watcher::WatchSet;

/// The kernel's limit on symbolic links in one path.
const MAX_LINKS: usize = 40;

/// Identifies an inode. The change time distinguishes it from a later inode that reuses its number.
#[derive(Clone, Debug, PartialEq)]
pub struct InodeStamp {
    inode: (u64, u64),
    changed: (i64, i64),
}

impl InodeStamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            inode: (metadata.dev(), metadata.ino()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// Returns the symbolic links that `path` goes through, and adds each place where its meaning could
/// change to `watch_set`.
pub fn follow(path: &Path, watch_set: &mut WatchSet) -> Vec<InodeStamp> {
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
                    // A directory on the way cannot be removed before the entry that we follow in
                    // it. So there is no need to watch its parent, which may be as busy as /tmp.
                    Ok(metadata) if metadata.is_dir() && after != Path::new("") => {
                        watch_set.directory(&entry);
                        directory = entry;
                    }
                    Ok(metadata) if metadata.is_symlink() => {
                        watch_set.entry(&entry);
                        links.push(InodeStamp::of(&metadata));
                        after = fs::read_link(&entry).unwrap_or_default().join(after);
                    }
                    Ok(_) => {
                        watch_set.entry(&entry);
                        break;
                    }
                    // Also watch the directory from its parent, as it may be removed or be made
                    // searchable. A watch on the directory itself does not report its removal while
                    // a file that was in it is open.
                    Err(_) => {
                        watch_set.entry(&entry);
                        watch_set.entry(&directory);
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
