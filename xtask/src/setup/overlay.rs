// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Lays our sources over a build tree, such as QEMU's or KVM's, touching only the files that must
//! change, so that the next build is incremental.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::checkout::{self, Snapshot};
use crate::cmd::Run;
use crate::command;

/// Makes `tree` equal to `pristine` with `overlay` applied. The file `journal` lists every path
/// that an overlay has ever changed in `tree`, so that those changes can be undone.
pub fn apply(overlay: &Snapshot, pristine: &Path, tree: &Path, journal: &Path) -> Result<()> {
    let wanted = changed_files(overlay, pristine)?;

    let earlier = fs::read_to_string(journal).unwrap_or_default();
    let mut paths: BTreeSet<_> = earlier.lines().map(PathBuf::from).collect();
    paths.extend(wanted.0.keys().cloned());
    let lines: String = paths.iter().map(|p| format!("{}\n", p.display())).collect();
    let next = journal.with_extension("new");
    fs::write(&next, lines)?;
    fs::rename(next, journal)?;

    for path in paths {
        let content = wanted.0.get(&path).cloned();
        let content = content.or_else(|| fs::read(pristine.join(&path)).ok());
        let file = tree.join(&path);
        match content {
            same if same == fs::read(&file).ok() => {}
            Some(content) => checkout::write(&file, content)?,
            None => fs::remove_file(&file)?,
        }
    }
    Ok(())
}

/// Returns the overlay's new files, and the patched versions of the files that its patches change.
fn changed_files(overlay: &Snapshot, pristine: &Path) -> Result<Snapshot> {
    let (stage, patch_dir) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let (patches, files): (Vec<_>, Vec<_>) = overlay
        .0
        .iter()
        .partition(|(path, _)| path.starts_with("patches"));
    let mut paths = BTreeSet::new();
    for (path, content) in files {
        checkout::write(&stage.path().join(path), content)?;
        paths.insert(path.clone());
    }
    for (name, patch) in patches {
        for path in patched_paths(&String::from_utf8_lossy(patch)) {
            paths.insert(path.into());
            let (original, staged) = (pristine.join(path), stage.path().join(path));
            if original.exists() && !staged.exists() {
                checkout::copy(&original, &staged)?;
            }
        }
        let file = patch_dir.path().join(name);
        checkout::write(&file, patch)?;
        command!("patch -p1 --force --silent --no-backup-if-mismatch --input {file}")
            .current_dir(stage.path())
            .run()
            .with_context(|| format!("{} does not apply to this tree", name.display()))?;
    }
    // Read the files by name. `Snapshot::take` would skip QEMU's target/ directory, taking it for
    // Cargo's.
    paths.retain(|path| stage.path().join(path).exists());
    let read = |path: PathBuf| Ok((path.clone(), fs::read(stage.path().join(path))?));
    Ok(Snapshot(
        paths.into_iter().map(read).collect::<Result<_>>()?,
    ))
}

fn patched_paths(patch: &str) -> impl Iterator<Item = &str> {
    patch.lines().filter_map(|line| {
        let name = line.strip_prefix("+++ ")?.split('\t').next()?;
        Some(name.split_once('/')?.1)
    })
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    const PATCH: &str = "--- a/old.c\n+++ b/old.c\n@@ -1 +1 @@\n-before\n+after\n";

    fn lay(dir: &Path, files: &[(&str, &str)]) {
        let files = files.iter().map(|&(path, text)| (path.into(), text.into()));
        let (pristine, tree) = (dir.join("pristine"), dir.join("tree"));
        apply(
            &Snapshot(files.collect()),
            &pristine,
            &tree,
            &dir.join("journal"),
        )
        .unwrap();
    }

    fn patched_tree() -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        checkout::write(&dir.path().join("pristine/old.c"), "before\n").unwrap();
        checkout::write(&dir.path().join("tree/old.c"), "before\n").unwrap();
        lay(dir.path(), &[("hw/new.c", "1"), ("patches/1.patch", PATCH)]);
        dir
    }

    #[test]
    fn an_unchanged_file_keeps_its_time() {
        let dir = patched_tree();
        let old = dir.path().join("tree/old.c");
        fs::File::open(&old)
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
        lay(dir.path(), &[("hw/new.c", "2"), ("patches/1.patch", PATCH)]);
        assert_eq!(fs::read(dir.path().join("tree/hw/new.c")).unwrap(), b"2");
        assert_eq!(fs::read(&old).unwrap(), b"after\n");
        assert_eq!(
            old.metadata().unwrap().modified().unwrap(),
            SystemTime::UNIX_EPOCH
        );
    }

    #[test]
    fn a_patch_reaches_a_directory_called_target() {
        let dir = patched_tree();
        checkout::write(&dir.path().join("pristine/target/old.c"), "before\n").unwrap();
        let patch = PATCH.replace("old.c", "target/old.c");
        lay(dir.path(), &[("patches/1.patch", &patch)]);
        let patched = fs::read(dir.path().join("tree/target/old.c"));
        assert_eq!(patched.unwrap(), b"after\n");
    }

    #[test]
    fn an_empty_overlay_restores_the_tree() {
        let dir = patched_tree();
        lay(dir.path(), &[]);
        assert_eq!(
            fs::read(dir.path().join("tree/old.c")).unwrap(),
            b"before\n"
        );
        assert!(!dir.path().join("tree/hw/new.c").exists());
    }
}
