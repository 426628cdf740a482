// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest's open files, by handle.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use devfile_base::sys::Locked;
use devfile_protocol::{HANDLE_CLOSED, HANDLE_FOREIGN};
use nix::Result;
use nix::errno::Errno;

use crate::File;

type Open = BTreeMap<u32, Arc<File>>;

/// Holds `None` once the guest has gone.
pub struct Files(Mutex<Option<Open>>);

fn vacancy(files: &mut Option<Open>, handle: u32) -> Result<&mut Open> {
    match files {
        None => Err(Errno::ENODEV),
        Some(_) if handle == HANDLE_CLOSED || handle == HANDLE_FOREIGN => Err(Errno::EPROTO),
        Some(files) if files.contains_key(&handle) => Err(Errno::EPROTO),
        Some(files) => Ok(files),
    }
}

impl Files {
    pub fn new() -> Self {
        Self(Mutex::new(Some(Open::new())))
    }

    pub fn get(&self, handle: u32) -> Result<Arc<File>> {
        self.0
            .locked()
            .as_ref()
            .and_then(|files| files.get(&handle))
            .cloned()
            .ok_or(Errno::EBADF)
    }

    /// Checks that [`Self::insert`] would succeed now. Call this before opening a file, because an
    /// open has side effects.
    pub fn check_vacant(&self, handle: u32) -> Result<()> {
        vacancy(&mut self.0.locked(), handle).map(drop)
    }

    pub fn insert(&self, handle: u32, file: Arc<File>) -> Result<()> {
        // Insert a clone, so that a refused file is closed only after the mutex has been unlocked.
        vacancy(&mut self.0.locked(), handle)?.insert(handle, file.clone());
        Ok(())
    }

    /// Dropping the returned reference closes the file, unless a call is still running on it.
    pub fn remove(&self, handle: u32) -> Result<Arc<File>> {
        self.0
            .locked()
            .as_mut()
            .and_then(|files| files.remove(&handle))
            .ok_or(Errno::EBADF)
    }

    pub fn all(&self) -> Open {
        self.0.locked().clone().unwrap_or_default()
    }

    /// Removes all files, and makes every later insertion fail.
    pub fn close(&self) -> Option<Open> {
        self.0.locked().take()
    }
}
