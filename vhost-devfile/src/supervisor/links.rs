// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Finds the link nodes that match a `--link` pattern. In a driver VM, each link node leads to one
//! guest.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Context;
use devfile_base::sys;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

pub fn is_pattern(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().contains(&b'*')
}

/// Calls `found` for each path that matches, now or later. A path is reported only once, because
/// its worker stays when the node goes, and waits for it to return.
pub fn follow(pattern: &Path, found: impl Fn(PathBuf) + Send + 'static) -> anyhow::Result<()> {
    let failed = || format!("--link {}: cannot look for nodes", pattern.display());
    let text = pattern.to_str().with_context(failed)?.to_owned();
    glob::Pattern::new(&text).with_context(failed)?;
    let changes = Inotify::init(InitFlags::IN_CLOEXEC).with_context(failed)?;
    let directory = pattern.parent().filter(|it| *it != Path::new(""));
    let created = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO;
    let watch = changes.add_watch(directory.unwrap_or(Path::new(".")), created);
    watch.with_context(failed)?;
    Ok(sys::spawn("links", move || {
        let mut known = BTreeSet::new();
        loop {
            let paths = glob::glob(&text).into_iter().flatten().flatten();
            paths.filter(|it| known.insert(it.clone())).for_each(&found);
            match changes.read_events() {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return log::warn!("cannot watch for links any more: {errno}"),
            }
        }
    })?)
}
