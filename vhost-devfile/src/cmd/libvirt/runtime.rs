// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The paths of a running domain's files, both libvirt's and ours.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use nix::unistd::{User, geteuid};

const SYSTEM: &str = "/run";
const DIRECTORY: &str = "virtio-devfile";

/// The runtime directory of one libvirtd, which holds its `libvirt/` and our directory.
pub struct Runtime(PathBuf);

impl Runtime {
    pub fn system() -> Self {
        Self(SYSTEM.into())
    }

    /// Chooses the directory as GLib does, since libvirt uses GLib's choice.
    pub fn session() -> Result<Self> {
        let directory = ["XDG_RUNTIME_DIR", "XDG_CACHE_HOME"]
            .into_iter()
            .find_map(|name| env::var_os(name).filter(|value| !value.is_empty()))
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache")));
        directory.map(Self).context("set XDG_RUNTIME_DIR")
    }

    /// The usual directory of a libvirtd that runs as this user.
    pub fn usual() -> Self {
        match geteuid() {
            user if user.is_root() => Self::system(),
            user => Self(format!("/run/user/{user}").into()),
        }
    }

    /// Derives the directory from a socket's path. The hook needs this, because libvirt removes the
    /// `XDG_*` variables from its environment.
    pub fn of_socket(socket: &Path) -> Option<Self> {
        let directory = socket
            .parent()
            .filter(|parent| parent.ends_with(DIRECTORY))?;
        Some(Self(directory.parent()?.into()))
    }

    /// Whether no other user can change the directory. Its path comes from a domain's XML, and a
    /// user who could change it could point root's hook at any file or process.
    pub fn is_safe(&self) -> bool {
        let is_ours = |path: &Path| {
            let owner = path.symlink_metadata().map(|it| it.uid());
            owner.is_ok_and(|owner| owner == 0 || owner == geteuid().as_raw())
        };
        self.0.ancestors().all(is_ours) && self.0.metadata().is_ok_and(|it| it.mode() & 0o002 == 0)
    }

    pub fn is_system(&self) -> bool {
        self.0 == Path::new(SYSTEM)
    }

    pub fn directory(&self) -> PathBuf {
        self.0.join(DIRECTORY)
    }

    pub fn create_directory(&self) -> Result<()> {
        let directory = self.directory();
        fs::create_dir_all(&directory)
            .and_then(|()| fs::set_permissions(&directory, PermissionsExt::from_mode(0o755)))
            .with_context(|| format!("cannot create {}", directory.display()))
    }

    /// The socket at which a domain's QEMU reaches the daemon of `group`, or with `None` its own.
    pub fn socket(&self, uuid: &str, group: Option<&str>) -> PathBuf {
        self.directory().join(match group {
            Some(group) => format!("{uuid}.{group}.sock"),
            None => format!("{uuid}.sock"),
        })
    }

    /// The directory in which a group's daemon has its sockets, each named by a domain's UUID.
    pub fn group_directory(&self, group: &str) -> PathBuf {
        self.directory().join(format!("{group}.group"))
    }

    /// The files in our directory.
    pub fn files(&self) -> Vec<PathBuf> {
        let entries = self.directory().read_dir().into_iter().flatten();
        entries.flatten().map(|entry| entry.path()).collect()
    }

    /// libvirt writes this file before QEMU runs.
    pub fn qemu_pid_file(&self, name: &str) -> PathBuf {
        let below = if self.is_system() { "" } else { "run/" };
        self.0.join(format!("libvirt/qemu/{below}{name}.pid"))
    }

    /// The daemon's `--record-file`. Unlike the other files, it outlasts a reboot.
    pub fn records(&self, name: &str) -> PathBuf {
        // Look the home directory up, because the hook has no $HOME.
        let user = User::from_uid(geteuid()).ok().flatten();
        let state = match user.filter(|_| !self.is_system()) {
            Some(user) => user.dir.join(".local/state"),
            None => "/var/lib".into(),
        };
        state.join(format!("vhost-devfile/libvirt/{name}.json"))
    }

    /// The system's log is beside libvirt's own logs, so that it is rotated with them.
    pub fn log(&self, name: &str) -> PathBuf {
        if self.is_system() {
            format!("/var/log/libvirt/qemu/{name}-devfile.log").into()
        } else {
            self.directory().join(format!("{name}.log"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_that_others_can_change_is_refused() {
        let base = tempfile::tempdir().unwrap();
        let runtime = Runtime(base.path().into());
        assert!(runtime.is_safe());
        if geteuid().is_root() {
            std::os::unix::fs::chown(&base, Some(1), None).unwrap();
            assert!(!runtime.is_safe());
            std::os::unix::fs::chown(&base, Some(0), None).unwrap();
        }
        fs::set_permissions(&base, PermissionsExt::from_mode(0o777)).unwrap();
        assert!(!runtime.is_safe());
    }
}
