// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Where an installed system keeps a kernel, its modules and their firmware.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use devfile_spec::input;

use super::archive::Archive;

const RUNNING_RELEASE: &str = "/proc/sys/kernel/osrelease";

/// Larger than an uncompressed kernel with its debugging information.
const MAX_KERNEL_SIZE: u64 = 1 << 30;

pub struct System {
    root: PathBuf,
    pub release: String,
    /// The directory of this release's modules.
    pub modules: PathBuf,
    pub firmware: PathBuf,
}

impl System {
    pub fn find(root: &Path, release: Option<&str>) -> Result<Self> {
        // Make the root absolute, since glob does not keep the spelling of a relative path.
        let root = fs::canonicalize(root).with_context(|| format!("--root {}", root.display()))?;
        let in_lib = |name: &str| {
            let merged = root.join("usr/lib").join(name);
            let plain = root.join("lib").join(name);
            if merged.is_dir() { merged } else { plain }
        };
        let kernels = in_lib("modules");
        let entries = fs::read_dir(&kernels).into_iter().flatten().flatten();
        let mut installed: Vec<_> = entries
            .filter(|entry| entry.path().join("modules.dep").exists())
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .collect();
        installed.sort();
        if installed.is_empty() {
            bail!(
                "{}: has no kernel's modules: install a kernel, or name another system with --root",
                kernels.display()
            );
        }
        let release = match (release, &installed[..]) {
            (Some(release), _) => release.to_owned(),
            (None, [only]) if root != Path::new("/") => only.clone(),
            (None, _) => fs::read_to_string(RUNNING_RELEASE)?.trim().to_owned(),
        };
        if !installed.contains(&release) {
            bail!(
                "{}: has no modules for Linux {release}: give --release with one of {}",
                kernels.display(),
                installed.join(", ")
            );
        }
        Ok(Self {
            modules: kernels.join(&release),
            firmware: in_lib("firmware"),
            root,
            release,
        })
    }

    pub fn read_kernel(&self, given: Option<&Path>) -> Result<Vec<u8>> {
        let usual = [
            self.modules.join("vmlinuz"),
            self.root.join(format!("boot/vmlinuz-{}", self.release)),
        ];
        let installed = usual.iter().find(|path| path.exists());
        let path = given.unwrap_or(installed.unwrap_or(&usual[1]));
        input::read(path, MAX_KERNEL_SIZE).or_else(|error| {
            let advice = match error.kind() {
                ErrorKind::PermissionDenied => "have root copy it, and name the copy with --kernel",
                _ => "name its file with --kernel",
            };
            let path = path.display();
            bail!("{path}: cannot read the kernel: {error}: {advice}")
        })
    }

    /// Adds the firmware files that `pattern` matches, and returns whether there are any. The files
    /// keep their directories and compression, so that the VM's kernel chooses among them as it
    /// would on this system.
    pub fn add_firmware(&self, archive: &mut Archive, pattern: &str) -> Result<bool> {
        let base = glob::Pattern::escape(&self.firmware.to_string_lossy());
        let release = glob::Pattern::escape(&self.release);
        let mut found = false;
        for directory in [&format!("updates/{release}"), "updates", &release, "."] {
            for suffix in ["", ".zst", ".xz"] {
                let paths = glob::glob(&format!("{base}/{directory}/{pattern}{suffix}"))
                    .with_context(|| format!("firmware {pattern}"))?;
                for path in paths.flatten().filter(|path| path.is_file()) {
                    let content = fs::read(&path).with_context(|| path.display().to_string())?;
                    let name = path.strip_prefix(&self.firmware)?;
                    archive.add_file(&Path::new("/lib/firmware").join(name), &content)?;
                    found = true;
                }
            }
        }
        Ok(found)
    }
}
