// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The kernel and the initramfs that every VM boots.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::root::Root;
use crate::cache::CacheDir;
use crate::cmd::Run;

const MAKE_BOOT: &str = include_str!("../../scripts/make-boot.sh");
const INIT: &str = include_str!("../../scripts/initramfs-init.sh");

pub struct Boot {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
}

impl Boot {
    pub fn get(root: &Root) -> Result<Self> {
        let key = root.key.clone().with(MAKE_BOOT).with(INIT);
        let dir = CacheDir::open("boot")?.get(&key, "making the initramfs", |dir| {
            fs::write(dir.join("init"), INIT)?;
            fs::write(dir.join("make-boot.sh"), MAKE_BOOT)?;
            root.command(dir, "bash")
                .args(["make-boot.sh", &root.release])
                .run()
        })?;
        Ok(Self {
            kernel: dir.join("vmlinux"),
            initramfs: dir.join("initramfs.cpio"),
        })
    }
}
