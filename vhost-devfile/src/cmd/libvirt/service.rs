// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Starts and stops what serves one of a domain's sockets: its [acceptor], and any group's daemon.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::User;

use super::group_daemon::GroupDaemon;
use super::metadata::Entry;
use super::runtime::Runtime;
use super::xml::{Xml, plain};
use super::{acceptor, background, domain, metadata, xml};
use crate::supervisor::status::socket_beside;

/// A QEMU device on the command line cannot be unplugged, and needs a daemon even when all its
/// devices have been detached. That daemon waits for a node that never comes.
const NO_DEVICE: &str = "--device=/dev/nothing-is-attached";

pub struct Service<'a> {
    runtime: &'a Runtime,
    uuid: &'a str,
    group: Option<&'a str>,
}

impl<'a> Service<'a> {
    pub fn new(runtime: &'a Runtime, uuid: &'a str, group: Option<&'a str>) -> Self {
        Self {
            runtime,
            uuid,
            group,
        }
    }

    pub fn socket(&self) -> PathBuf {
        self.runtime.socket(self.uuid, self.group)
    }

    pub fn status_socket(&self) -> PathBuf {
        socket_beside(&self.socket())
    }

    fn pid_file(&self) -> PathBuf {
        self.socket().with_extension("pid")
    }

    pub fn is_running(&self) -> bool {
        background::is_running(&self.pid_file())
    }

    /// Serves the domain `xml` as `entries` say, in place of anything that has served it so far.
    pub fn start(&self, xml: &Xml, entries: &[Entry]) -> Result<()> {
        self.try_start(xml, entries)
            .inspect_err(|_| _ = self.stop())
    }

    fn try_start(&self, xml: &Xml, entries: &[Entry]) -> Result<()> {
        let name = domain::name(xml)?;
        let mut command = background::command()?;
        command.args(["libvirt", "gate"]);
        command.arg(self.runtime.qemu_pid_file(&name));
        if let Some(group) = self.group.and_then(|it| metadata::group(entries, it)) {
            let daemon = GroupDaemon::lock(self.runtime, &group.name)?;
            daemon.start(group)?;
            // With other settings, the domain could get a device that has been detached from it.
            ensure!(
                daemon.serves(self.uuid) && daemon.has_settings_of(group),
                "the group {} is running with other devices or domains than {name} names: stop \
                 its domains, or run `vhost-devfile libvirt attach {name} --replug`",
                group.name
            );
            self.stop_acceptor()?;
            let socket = daemon.socket(self.uuid);
            symlink(socket_beside(&socket), self.status_socket())?;
            command.arg("--group-socket").arg(socket);
        } else {
            let args = self.daemon_args(entries);
            self.stop()?;
            acceptor::check_daemon_args(&args)?;
            command.args(["--", "--status-socket"]);
            command.arg(self.status_socket()).args(args);
        }
        self.runtime.create_directory()?;
        let socket = self.socket();
        let listener = listen(&socket, qemu_user(xml)?)
            .with_context(|| format!("cannot create {}", socket.display()))?;
        command.stdin(OwnedFd::from(listener));
        background::start(command, &self.pid_file(), &self.runtime.log(&name)).map(drop)
    }

    fn daemon_args(&self, entries: &[Entry]) -> Vec<String> {
        if self.group.is_some() || !entries.iter().any(Entry::is_device) {
            return vec!["--hotplug".into(), NO_DEVICE.into()];
        }
        let mut args = metadata::daemon_args(entries);
        // Devices whose entries have no record are recorded in a file, because a hook cannot change
        // the domain's XML.
        let records = self.runtime.records(self.uuid);
        args.push(format!("--record-file={}", records.display()));
        args
    }

    fn stop_acceptor(&self) -> Result<()> {
        background::stop(&self.pid_file())?;
        background::remove(&self.status_socket())?;
        background::remove(&self.socket())
    }

    pub fn stop(&self) -> Result<()> {
        self.stop_acceptor()?;
        match self.group {
            Some(name) => GroupDaemon::lock(self.runtime, name)?.stop_if_unused(),
            None => Ok(()),
        }
    }
}

/// Stops every service of a domain. They are found by their files, as the domain's XML lacks a disk
/// that has been unplugged.
pub fn stop_all(runtime: &Runtime, uuid: &str) -> Result<()> {
    let files = runtime.files();
    let names = files.iter().filter_map(|it| it.file_name()?.to_str());
    let groups = names.filter_map(|it| {
        it.strip_prefix(uuid)?
            .strip_prefix('.')?
            .strip_suffix(".sock")
    });
    let stop = |group| Service::new(runtime, uuid, group).stop();
    // One failure must not leave the other services running.
    groups.map(Some).map(stop).fold(stop(None), Result::and)
}

fn listen(socket: &Path, owner: Option<u32>) -> io::Result<UnixListener> {
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    chown(socket, owner, None)?;
    Ok(listener)
}

/// The user that QEMU will run as, or `None` if that is libvirtd's own user.
fn qemu_user(xml: &Xml) -> Result<Option<u32>> {
    xml.read(|top| {
        let label = xml::children(top, plain("seclabel"))
            .filter(|label| label.attribute("model") == Some("dac"))
            .find_map(|label| xml::find(label, &[plain("label")])?.text());
        let Some((user, _group)) = label.and_then(|label| label.split_once(':')) else {
            return Ok(None);
        };
        // libvirt writes a numeric id with a plus sign, which matches no name and which `parse`
        // accepts.
        let id = match User::from_name(user) {
            Ok(Some(user)) => Ok(user.uid.as_raw()),
            _ => user.parse(),
        };
        id.map(Some)
            .with_context(|| format!("the domain's <seclabel> names the unknown user {user}"))
    })
}
