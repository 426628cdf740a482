// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Keeps what is slow to build, outside the checkout and under a hash of its inputs.

use std::env;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

/// Building an entry removes the others of its directory that have been unused for this long.
const KEEP_UNUSED: Duration = Duration::from_secs(3 * 24 * 3600);

/// A hash of everything that an entry is built from.
#[derive(Clone, Default)]
pub struct Key(Sha256);

impl Key {
    pub fn of(part: impl AsRef<[u8]>) -> Self {
        Self::default().with(part)
    }

    pub fn with(mut self, part: impl AsRef<[u8]>) -> Self {
        self.0.update(part);
        self.0.update([0]);
        self
    }

    pub fn name(&self) -> String {
        format!("{:x}", self.0.clone().finalize())[..16].to_owned()
    }
}

/// One directory of the cache. It holds the builds of one kind, such as QEMU, each named by its
/// key.
pub struct CacheDir(PathBuf);

impl CacheDir {
    pub fn open(name: &str) -> Result<Self> {
        let var = |name| {
            env::var_os(name)
                .filter(|v| !v.is_empty())
                .map(PathBuf::from)
        };
        let base = var("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let top = var("DEVFILE_CACHE").or_else(|| Some(base?.join("virtio-devfile")));
        let top = top.context("no home directory for the cache: set DEVFILE_CACHE")?;
        Self::at(std::path::absolute(top)?.join(name))
    }

    fn at(dir: PathBuf) -> Result<Self> {
        fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        Ok(Self(dir))
    }

    /// Returns the entry for `key`. If there is none, `build` fills an empty directory, which is
    /// then renamed, so an entry that exists is always complete. `doing` is printed as progress.
    pub fn get(
        &self,
        key: &Key,
        doing: &str,
        build: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let entry = self.0.join(key.name());
        if !entry.exists() {
            let _lock = self.lock()?;
            if !entry.exists() {
                eprintln!("xtask: {doing}");
                let start = Instant::now();
                // Each build gets a new directory, because a child of an interrupted build may
                // still be writing to the old one.
                let partial = tempfile::Builder::new()
                    .prefix("partial-")
                    .tempdir_in(&self.0)?;
                build(partial.path()).with_context(|| doing.to_owned())?;
                fs::rename(partial.keep(), &entry)?;
                eprintln!("xtask: done in {} s", start.elapsed().as_secs());
                self.prune(&entry);
            }
        }
        touch(&entry);
        Ok(entry)
    }

    /// Returns a lasting directory for incremental builds, and a lock. No other build uses the
    /// directory until the lock is dropped.
    pub fn workspace(&self, key: &Key) -> Result<(PathBuf, File)> {
        let lock = self.lock()?;
        let dir = self.0.join(key.name());
        fs::create_dir_all(&dir)?;
        touch(&dir);
        self.prune(&dir);
        Ok((dir, lock))
    }

    fn lock(&self) -> Result<File> {
        let file = File::create(self.0.join("lock"))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                eprintln!("xtask: waiting for another build in {}", self.0.display());
                file.lock()?;
            }
            other => other?,
        }
        Ok(file)
    }

    /// Removes old entries and what interrupted builds have left. The caller holds the lock.
    fn prune(&self, current: &Path) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let path = entry.path();
            let used = entry.metadata().and_then(|metadata| metadata.modified());
            let old = used.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > KEEP_UNUSED));
            let name = entry.file_name().to_string_lossy().into_owned();
            if path != current && path.is_dir() && (old || name.starts_with("partial-")) {
                // Rename first, so that an interruption cannot leave half an entry under its key.
                let doomed = self.0.join(format!("partial-{name}"));
                let _ = fs::rename(path, &doomed).and_then(|()| fs::remove_dir_all(doomed));
            }
        }
    }
}

fn touch(dir: &Path) {
    let _ = File::open(dir).and_then(|dir| dir.set_modified(SystemTime::now()));
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::thread;

    use super::*;

    #[test]
    fn a_failed_build_leaves_no_entry() {
        let dir = tempfile::tempdir().unwrap();
        let cache = CacheDir::at(dir.path().into()).unwrap();
        let fail = |out: &Path| {
            fs::write(out.join("half"), "")?;
            anyhow::bail!("interrupted")
        };
        cache.get(&Key::of("a"), "first", fail).unwrap_err();
        let entry = cache.get(&Key::of("a"), "second", |_| Ok(())).unwrap();
        assert_eq!(fs::read_dir(entry).unwrap().count(), 0);
    }

    #[test]
    fn concurrent_users_build_once() {
        let dir = tempfile::tempdir().unwrap();
        let cache = CacheDir::at(dir.path().into()).unwrap();
        let builds = AtomicUsize::new(0);
        let build = |_: &Path| {
            builds.fetch_add(1, Ordering::Relaxed);
            thread::sleep(Duration::from_millis(50));
            Ok(())
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| cache.get(&Key::of("a"), "building", build).unwrap());
            }
        });
        assert_eq!(builds.into_inner(), 1);
    }
}
