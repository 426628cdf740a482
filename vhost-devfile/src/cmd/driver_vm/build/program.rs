// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Copies the running program into an image, with the shared libraries that it has loaded.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::archive::Archive;
use crate::cmd::driver_vm::init;

/// Leads the loader to libraries that are outside its default directories.
const LOADER_CACHE: &str = "/etc/ld.so.cache";

pub fn add(archive: &mut Archive) -> Result<()> {
    let read = |path: &Path| fs::read(path).with_context(|| path.display().to_string());
    archive.add_file(init::PATH.as_ref(), &read("/proc/self/exe".as_ref())?)?;
    for library in libraries() {
        archive.add_file(&library, &read(&library)?)?;
    }
    match fs::read(LOADER_CACHE) {
        Ok(cache) => archive.add_file(LOADER_CACHE.as_ref(), &cache),
        Err(_) => Ok(()),
    }
}

/// The loaded libraries, including the dynamic loader. Each has the path at which the loader found
/// it, which is where the loader in the VM will look.
fn libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn note(
        info: *mut libc::dl_phdr_info,
        _size: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record whose name is a string, and our own pointer.
        let (name, paths) = unsafe {
            (
                CStr::from_ptr((*info).dlpi_name),
                &mut *paths.cast::<Vec<PathBuf>>(),
            )
        };
        paths.push(OsStr::from_bytes(name.to_bytes()).into());
        0
    }

    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `note` casts the pointer back to its real type, and is not called after this returns.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    // The program and the vDSO have no path.
    paths.retain(|path| path.is_absolute());
    paths
}
