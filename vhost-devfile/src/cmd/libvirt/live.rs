// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Brings a running domain's daemons into line with its definition.
//!
//! libvirt keeps a second XML for a running domain, which goes into saved states and snapshots. Our
//! element in it always says what the domain has now, so the hook gives a restored domain the same.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use nix::unistd::geteuid;

use super::group_daemon::GroupDaemon;
use super::metadata::Entry;
use super::runtime::Runtime;
use super::service::Service;
use super::virsh::Virsh;
use super::xml::Xml;
use super::{apparmor, check, command_line, disk, domain, metadata};
use crate::cmd::qemu::FrontEnd;
use crate::cmd::status;
use crate::supervisor::status::snapshot::{Guest, State};

const IN_USE: &str = "devices are in use, and would be replugged: close them and run this again, \
                      or give --replug";

#[derive(Default)]
pub struct Outcome {
    pub has_changed: bool,
    pub has_new_disk: bool,
    /// Why some changes must wait for the domain's next start.
    pub obstacles: Vec<String>,
    /// A group's daemon runs with other settings, so the domain could not start now.
    pub has_stale_group: bool,
}

pub struct Live<'a> {
    pub virsh: &'a Virsh,
    pub runtime: &'a Runtime,
    pub uuid: &'a str,
    /// Whether a daemon may be restarted while a guest has its nodes open.
    pub may_replug: bool,
}

fn has_qemu_device(xml: &Xml, group: Option<&str>) -> Result<bool> {
    Ok(domain::sockets(xml)?
        .iter()
        .any(|it| it.0.as_deref() == group))
}

impl Live<'_> {
    /// Updates those daemons for which `is_chosen` holds. Each is independent of the others, so an
    /// obstacle to one does not keep another's devices from being detached.
    pub fn update(
        &self,
        wanted: &[Entry],
        is_chosen: impl Fn(&Option<String>) -> bool,
    ) -> Result<Outcome> {
        let present = metadata::read(&self.virsh.running(self.uuid)?)?;
        let daemons = [&present, wanted].into_iter().flat_map(metadata::daemons);
        let mut outcome = Outcome::default();
        for group in daemons.unique().filter(is_chosen) {
            if let Err(error) = self.update_daemon(group.as_deref(), wanted, &mut outcome) {
                outcome.obstacles.push(format!("{error:#}"));
            }
        }
        Ok(outcome)
    }

    fn update_daemon(
        &self,
        group: Option<&str>,
        wanted: &[Entry],
        outcome: &mut Outcome,
    ) -> Result<()> {
        ensure!(
            geteuid().is_root() || !self.runtime.is_system(),
            "only root can change a running domain: run this again with sudo"
        );
        let xml = self.virsh.running(self.uuid)?;
        let service = Service::new(self.runtime, self.uuid, group);
        let present = metadata::read(&xml)?;
        let (old, others): (Vec<_>, _) = present.iter().cloned().partition(|it| it.is_for(group));
        let new = Vec::from_iter(wanted.iter().filter(|it| it.is_for(group)).cloned());
        let entries = [others, new.clone()].concat();

        if new.is_empty() {
            self.withdraw(&xml, group, &entries)?;
        } else if !has_qemu_device(&xml, group)? {
            self.renew_group(&xml, group, &new, outcome)?;
            ensure!(
                domain::has_shared_memory(&xml)?,
                "its memory is not shared yet"
            );
            self.plug(&xml, group, &entries)?;
            outcome.has_new_disk = true;
        } else {
            ensure!(
                !command_line::is_outdated(&xml)?,
                "it runs with an outdated QEMU device"
            );
            let mut is_renewed = self.renew_group(&xml, group, &new, outcome)?;
            // A group's acceptor does not depend on the group's settings.
            let is_stale = old != new && (group.is_none() || old.is_empty());
            if is_stale || !service.is_running() {
                if service.is_running() {
                    self.check_restart(&xml, &service.status_socket())?;
                }
                service.start(&xml, &entries)?;
                is_renewed = true;
            }
            if old != new {
                self.virsh.set_running_metadata(self.uuid, &entries)?;
            }
            if !self.reconnect_disk(&xml, group)? && old == new && !is_renewed {
                return Ok(());
            }
        }
        outcome.has_changed = true;
        Ok(())
    }

    /// Checks that the daemon at this status socket can be replaced without harm.
    fn check_restart(&self, xml: &Xml, status_socket: &Path) -> Result<()> {
        let guests = match status::guests(status_socket) {
            Err(_) if self.may_replug => return Ok(()),
            guests => guests?,
        };
        // The daemon cannot count the files of a guest whose calls KVM carries.
        let is_in_use = |guest: &Guest| guest.open_files > 0 || guest.kvm.is_some();
        ensure!(self.may_replug || !guests.iter().any(is_in_use), IN_USE);

        // QEMU 7.2 never connects again if it loses the daemon while the rings are stopped.
        let has_driver = |guest: &Guest| !matches!(guest.state, State::NoDriver);
        let can_connect = !guests.is_empty() || !disk::sockets(xml)?.is_empty();
        let is_started = can_connect && guests.iter().all(has_driver);
        let old = FrontEnd::BorrowedDisk {
            has_reconnect_ms: false,
        };
        ensure!(
            (is_started && !self.virsh.is_paused(self.uuid)?) || check::emulator(xml)? != old,
            "this QEMU can change daemons only while the guest runs and has loaded its driver"
        );
        Ok(())
    }

    /// Starts a group's daemon anew unless it is as `entries` say, and returns whether it did.
    fn renew_group(
        &self,
        xml: &Xml,
        name: Option<&str>,
        entries: &[Entry],
        outcome: &mut Outcome,
    ) -> Result<bool> {
        let Some(group) = name.and_then(|name| metadata::group(entries, name)) else {
            return Ok(false);
        };
        // The lock must not be held while we ask libvirt, whose hook may be waiting for it.
        let lock = || GroupDaemon::lock(self.runtime, &group.name);
        if lock()?.is_current(group) {
            return Ok(false);
        }
        let status_socket = lock()?.status_socket();
        if let Some(socket) = status_socket {
            let checked = self.check_restart(xml, &socket);
            outcome.has_stale_group |= checked.is_err();
            checked.with_context(|| {
                format!(
                    "the group {} stays as it is until all its domains have stopped",
                    group.name
                )
            })?;
        }
        let daemon = lock()?;
        daemon.stop()?;
        if !daemon.users().is_empty() {
            daemon.start(group)?;
        }
        Ok(true)
    }

    /// Plugs a disk in anew if it has lost its daemon, and returns whether it did. When libvirt 9.0
    /// hot-plugs a disk, it leaves out the option that would make QEMU reconnect.
    fn reconnect_disk(&self, xml: &Xml, group: Option<&str>) -> Result<bool> {
        let Some(element) = disk::find(xml, group)? else {
            return Ok(false);
        };
        let service = Service::new(self.runtime, self.uuid, group);
        let is_ours = |guest: &Guest| group.is_none() || guest.socket.ends_with(self.uuid);
        if status::guests(&service.status_socket())?
            .iter()
            .any(is_ours)
        {
            return Ok(false);
        }
        self.virsh.unplug(self.uuid, &element)?;
        let xml = self.virsh.running(self.uuid)?;
        ensure!(
            disk::find(&xml, group)?.is_none(),
            "the guest has not given up the old QEMU device yet: run this again"
        );
        let element = disk::element(&xml, group, &service.socket())?;
        self.virsh.plug(self.uuid, &element).map(|()| true)
    }

    fn plug(&self, xml: &Xml, group: Option<&str>, entries: &[Entry]) -> Result<()> {
        let service = Service::new(self.runtime, self.uuid, group);
        let plug = || {
            apparmor::reload_profile(xml)?;
            service.start(xml, entries)?;
            // The metadata comes first, since a state that is saved with the disk needs it.
            self.virsh.set_running_metadata(self.uuid, entries)?;
            let element = disk::element(xml, group, &service.socket())?;
            self.virsh.plug(self.uuid, &element)
        };
        plug().or_else(|error| {
            service.stop()?;
            self.virsh
                .set_running_metadata(self.uuid, &metadata::read(xml)?)?;
            Err(error)
        })
    }

    /// Takes a daemon's devices away, whether or not the guest lets go of the QEMU device.
    fn withdraw(&self, xml: &Xml, group: Option<&str>, entries: &[Entry]) -> Result<()> {
        if let Some(element) = disk::find(xml, group)?
            && let Err(error) = self.virsh.unplug(self.uuid, &element)
        {
            log::warn!("the disk stays, with no devices behind it: {error:#}");
        }
        self.virsh.set_running_metadata(self.uuid, entries)?;
        let service = Service::new(self.runtime, self.uuid, group);
        match has_qemu_device(&self.virsh.running(self.uuid)?, group)? {
            true => service.start(xml, entries),
            false => service.stop(),
        }
    }
}
