// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Watches the directories in which nodes come and go. Unlike uevents, inotify also reports ptys,
//! links and permissions, and needs neither udev nor the initial network namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};

/// The entries that matter in a directory.
#[derive(Clone, Default)]
struct Entries {
    all: bool,
    names: BTreeSet<OsString>,
}

impl Entries {
    fn covers(&self, other: &Self) -> bool {
        self.all || (!other.all && self.names.is_superset(&other.names))
    }

    fn flags(&self) -> AddWatchFlags {
        let itself = AddWatchFlags::IN_ONLYDIR | AddWatchFlags::IN_MOVE_SELF;
        if !self.all && self.names.is_empty() {
            return itself;
        }
        itself
            | AddWatchFlags::IN_CREATE
            | AddWatchFlags::IN_DELETE
            | AddWatchFlags::IN_MOVE
            | AddWatchFlags::IN_ATTRIB
    }
}

/// What is to be watched, by directory.
#[derive(Default)]
pub struct WatchSet(BTreeMap<PathBuf, Entries>);

impl WatchSet {
    /// Watches for the directory being moved.
    pub fn directory(&mut self, path: &Path) {
        self.0.entry(path.into()).or_default();
    }

    /// Watches for the entry being created, removed or given other permissions.
    pub fn entry(&mut self, path: &Path) {
        if let (Some(directory), Some(name)) = (path.parent(), path.file_name()) {
            let entries = self.0.entry(directory.into()).or_default();
            entries.names.insert(name.into());
        }
    }

    /// Watches every directory in which the kernel may create a node. That excludes the mounts
    /// below /dev, such as /dev/shm.
    pub fn all_of_dev(&mut self) {
        if let Ok(dev) = fs::metadata("/dev") {
            self.tree("/dev".into(), dev.dev());
        }
    }

    fn tree(&mut self, directory: PathBuf, file_system: u64) {
        let entries = self.0.entry(directory.clone()).or_default();
        if std::mem::replace(&mut entries.all, true) {
            return;
        }
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir())
                && entry.metadata().is_ok_and(|it| it.dev() == file_system)
            {
                self.tree(entry.path(), file_system);
            }
        }
    }
}

pub struct DirectoryWatcher {
    inotify: Arc<Inotify>,
    watches: BTreeMap<WatchDescriptor, Entries>,
}

impl DirectoryWatcher {
    pub fn new() -> nix::Result<Self> {
        Ok(Self {
            inotify: Arc::new(Inotify::init(InitFlags::IN_CLOEXEC)?),
            watches: BTreeMap::new(),
        })
    }

    pub fn events(&self) -> Arc<Inotify> {
        self.inotify.clone()
    }

    /// Replaces all watches with `watch_set`. Returns whether a change may have been missed,
    /// because a watch is new or its directory has gone.
    pub fn set(&mut self, watch_set: &WatchSet) -> bool {
        let before = std::mem::take(&mut self.watches);
        let mut stale = false;
        for (directory, entries) in &watch_set.0 {
            match self.inotify.add_watch(directory, entries.flags()) {
                Ok(watch) => {
                    // Two paths may lead to the same directory, for which inotify has only one
                    // watch.
                    let merged = self.watches.entry(watch).or_default();
                    merged.all |= entries.all;
                    merged.names.extend(entries.names.iter().cloned());
                    if merged.flags() != entries.flags() {
                        let _ = self.inotify.add_watch(directory, merged.flags());
                    }
                }
                Err(Errno::ENOSPC) => log::warn!(
                    "{}: cannot watch for devices: raise the sysctl fs.inotify.max_user_watches",
                    directory.display()
                ),
                // The directory has just been removed, so the scan that found it is out of date.
                Err(Errno::ENOENT | Errno::ENOTDIR) => stale = true,
                Err(errno) => log::debug!("{}: cannot watch: {errno}", directory.display()),
            }
        }
        for watch in before.keys() {
            if !self.watches.contains_key(watch) {
                // This fails if the directory has been removed, which also removes its watch.
                let _ = self.inotify.rm_watch(*watch);
            }
        }
        let is_old = |(watch, entries)| before.get(watch).is_some_and(|old| old.covers(entries));
        stale || !self.watches.iter().all(is_old)
    }

    pub fn is_relevant(&self, event: &InotifyEvent) -> bool {
        let concerns = |entries: &Entries| match &event.name {
            Some(name) => entries.all || entries.names.contains(name),
            None => true,
        };
        event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW)
            || self.watches.get(&event.wd).is_some_and(concerns)
    }
}
