// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest's open files, by handle.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use devfile_base::sys::Locked;
use devfile_protocol::{HANDLE_CLOSED, HANDLE_FOREIGN};
use nix::Result;
use nix::errno::Errno;

use crate::File;

type OpenFiles = BTreeMap<u32, Arc<File>>;

/// Holds `None` once the guest has gone.
pub(crate) struct FileTable(Mutex<Option<OpenFiles>>);

fn if_vacant(files: &mut Option<OpenFiles>, handle: u32) -> Result<&mut OpenFiles> {
    match files {
        None => Err(Errno::ENODEV),
        Some(_) if handle == HANDLE_CLOSED || handle == HANDLE_FOREIGN => Err(Errno::EPROTO),
        Some(files) if files.contains_key(&handle) => Err(Errno::EPROTO),
        Some(files) => Ok(files),
    }
}

impl FileTable {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Some(OpenFiles::new())))
    }

    pub(crate) fn get(&self, handle: u32) -> Result<Arc<File>> {
        self.0
            .locked()
            .as_ref()
            .and_then(|files| files.get(&handle))
            .cloned()
            .ok_or(Errno::EBADF)
    }

    /// Checks that [`Self::insert`] would succeed now. Call this before opening a file, because an
    /// open has side effects.
    pub(crate) fn check_vacant(&self, handle: u32) -> Result<()> {
        if_vacant(&mut self.0.locked(), handle).map(drop)
    }

    pub(crate) fn insert(&self, handle: u32, file: Arc<File>) -> Result<()> {
        // Insert a clone, so that a refused file is closed only after the mutex has been unlocked.
        if_vacant(&mut self.0.locked(), handle)?.insert(handle, file.clone());
        Ok(())
    }

    /// Dropping the returned reference closes the file, unless a call is still running on it.
    pub(crate) fn remove(&self, handle: u32) -> Result<Arc<File>> {
        self.0
            .locked()
            .as_mut()
            .and_then(|files| files.remove(&handle))
            .ok_or(Errno::EBADF)
    }

    pub(crate) fn all(&self) -> OpenFiles {
        self.0.locked().clone().unwrap_or_default()
    }

    /// Removes all files, and makes every later insertion fail.
    pub(crate) fn close(&self) -> Option<OpenFiles> {
        self.0.locked().take()
    }
}
