// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Writes an initramfs in the kernel's "newc" cpio format. Every entry belongs to root and has no
//! date, so building needs no privilege, and the same input gives the same bytes.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};

const CONSOLE: (u32, u32) = (5, 1);

#[derive(Default)]
pub struct Archive {
    bytes: Vec<u8>,
    names: BTreeSet<PathBuf>,
}

impl Archive {
    pub fn add_directory(&mut self, path: &Path) {
        self.add(path, libc::S_IFDIR | 0o755, (0, 0), 0, &[]);
    }

    /// The kernel opens /dev/console for the first program, before anything is mounted.
    pub fn add_console(&mut self) {
        let path = Path::new("/dev/console");
        self.add(path, libc::S_IFCHR | 0o600, CONSOLE, 0, &[]);
    }

    /// If the path has been added before, the first content is kept.
    pub fn add_file(&mut self, path: &Path, content: &[u8]) -> Result<()> {
        let size = u32::try_from(content.len())
            .with_context(|| format!("{}: too large for an initramfs", path.display()))?;
        self.add(path, libc::S_IFREG | 0o755, (0, 0), size, content);
        Ok(())
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.put(b"TRAILER!!!", 0, (0, 0), 0, &[]);
        self.bytes
    }

    fn add(&mut self, path: &Path, mode: u32, device: (u32, u32), size: u32, content: &[u8]) {
        let name: PathBuf = path
            .components()
            .filter(|part| *part != Component::RootDir)
            .collect();
        let Some(parent) = name.parent() else {
            return;
        };
        self.add_directory(parent);
        if self.names.insert(name.clone()) {
            let name = name.as_os_str().as_encoded_bytes();
            self.put(name, mode, device, size, content);
        }
    }

    fn put(&mut self, name: &[u8], mode: u32, device: (u32, u32), size: u32, content: &[u8]) {
        let (inode, name_size) = (self.names.len(), name.len() + 1);
        let (major, minor) = device;
        let (owner, links, date, file_system, checksum) = (0, 1, 0, 0, 0);
        let header = format!(
            "070701{inode:08x}{mode:08x}{owner:08x}{owner:08x}{links:08x}{date:08x}{size:08x}\
             {file_system:016x}{major:08x}{minor:08x}{name_size:08x}{checksum:08x}"
        );
        for part in [&[header.as_bytes(), name, b"\0"].concat(), content] {
            self.bytes.extend(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }
}
