// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! An image: a directory with a kernel, an initramfs and a manifest.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use devfile_spec::input;
use serde::{Deserialize, Serialize};

const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";
const MANIFEST: &str = "manifest.json";

/// The driver of the USB controller that `run` gives the VM.
pub const USB_CONTROLLER: &str = "xhci_pci";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// The version of the daemon in the image.
    pub version: String,
    pub release: String,
    /// The modules, in load order.
    pub modules: Vec<String>,
    /// The modules that the user asked for but that are built into the kernel. The first release's
    /// manifests lack this field.
    #[serde(default)]
    pub built_in: Vec<String>,
    /// Whether the image can drive [`USB_CONTROLLER`].
    pub usb: bool,
}

pub struct Image {
    pub directory: PathBuf,
    pub manifest: Manifest,
}

impl Image {
    /// Replaces each file atomically, since `driver-vm run` may be restarting its VM from them.
    pub fn write(&self, kernel: &[u8], initramfs: &[u8]) -> Result<()> {
        let manifest = serde_json::to_vec_pretty(&self.manifest)?;
        let write_all = || -> std::io::Result<()> {
            fs::create_dir_all(&self.directory)?;
            let mut written = Vec::new();
            for (name, bytes) in [
                (KERNEL, kernel),
                (INITRAMFS, initramfs),
                (MANIFEST, &manifest),
            ] {
                let mut file = tempfile::Builder::new()
                    .permissions(Permissions::from_mode(0o666))
                    .tempfile_in(&self.directory)?;
                file.write_all(bytes)?;
                written.push((name, file));
            }
            for (name, file) in written {
                file.persist(self.directory.join(name))?;
            }
            Ok(())
        };
        write_all().with_context(|| format!("{}: cannot write the image", self.directory.display()))
    }

    pub fn open(directory: &Path) -> Result<Self> {
        let read = || -> Result<Manifest> {
            for name in [KERNEL, INITRAMFS] {
                input::open(&directory.join(name)).context(name)?;
            }
            let text =
                input::read(&directory.join(MANIFEST), input::MAX_TEXT_SIZE).context(MANIFEST)?;
            serde_json::from_slice(&text).context(MANIFEST)
        };
        let manifest = read().map_err(|error| {
            anyhow::anyhow!(
                "{}: not an image ({error:#}): make one with `vhost-devfile driver-vm build`",
                directory.display()
            )
        })?;
        Ok(Self {
            directory: directory.into(),
            manifest,
        })
    }

    pub fn kernel(&self) -> PathBuf {
        self.directory.join(KERNEL)
    }

    pub fn initramfs(&self) -> PathBuf {
        self.directory.join(INITRAMFS)
    }

    /// Refuses a memory size in which the kernel cannot even decompress itself, as the VM would
    /// then die without any message.
    pub fn check_memory(&self, mib: u32) -> Result<()> {
        let mut header = [0; 0x264];
        let read = File::open(self.kernel()).and_then(|file| file.read_exact_at(&mut header, 0));
        let kernel_end = read.ok().and_then(|()| unpacked_end(&header));
        let initramfs = fs::metadata(self.initramfs())?.len();
        let needed = initramfs.saturating_add(kernel_end.unwrap_or(0));
        let needed = needed.div_ceil(1 << 20);
        ensure!(
            u64::from(mib) > needed,
            "--memory {mib}: the kernel and initramfs of {} alone take {needed} MiB: give more",
            self.directory.display()
        );
        Ok(())
    }
}

/// `pref_address` plus `init_size` of the x86 boot protocol. An ELF kernel has no such header.
fn unpacked_end(header: &[u8]) -> Option<u64> {
    if !header.get(0x202..)?.starts_with(b"HdrS") {
        return None;
    }
    let start = u64::from_le_bytes(*header.get(0x258..)?.first_chunk()?);
    let size = u32::from_le_bytes(*header.get(0x260..)?.first_chunk()?);
    start.checked_add(size.into())
}
