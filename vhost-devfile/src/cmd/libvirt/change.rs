// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `attach` and `detach`: edit the definitions of a domain and of those that share a group with
//! it, and then update the ones that run.

use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::domain::Emulator;
use super::group::Group;
use super::live::Live;
use super::metadata::Entry;
use super::runtime::Runtime;
use super::selection::Selection;
use super::setting::Setting;
use super::virsh::Virsh;
use super::xml::Xml;
use super::{STDIN, apparmor, check, command_line, describe, domain, group, load, metadata};
use crate::cmd::qemu::{self, FrontEnd};

const UNCHANGED: &str = "nothing to change";
const POSTPONED: &str = "changed, from its next start on";
const SAVED: &str = "changed, except in its saved state: run this again when it has resumed";
const PLUGGED: &str = "changed. Until its next start, libvirt refuses internal snapshots of it";

#[derive(clap::Args)]
pub struct Change {
    /// A name or UUID; with -, read XML from standard input and print the result
    domain: String,

    #[command(flatten)]
    selection: Selection,

    /// Change a running domain even if that replugs other devices that are in use
    #[arg(long)]
    replug: bool,

    /// Shut a running domain down and start it again, if the change needs that
    #[arg(long)]
    restart: bool,

    /// Print the new XML, and leave the domain as it is
    #[arg(long, conflicts_with_all = ["replug", "restart"])]
    print: bool,
}

/// The definitions that a command may change. The first is of the domain that it names.
struct Domains {
    before: Vec<Xml>,
    after: Vec<Xml>,
    /// The groups that the first is in, or that the command names.
    groups: Vec<String>,
}

/// For XML that is only printed, whose emulator need not be on this machine.
fn guess_front_end(xml: &Xml, emulator: &Emulator) -> Result<FrontEnd> {
    let has_own = command_line::drivers(xml)?
        .iter()
        .any(|it| it == qemu::OWN_DEVICE);
    Ok(match emulator {
        Emulator::Other(_) => FrontEnd::Own,
        Emulator::Same if has_own => FrontEnd::Own,
        _ => FrontEnd::BorrowedDisk {
            has_reconnect_ms: true,
        },
    })
}

impl Change {
    fn only_prints(&self) -> bool {
        self.print || self.domain == STDIN
    }

    fn runtime(&self, virsh: &Virsh) -> Result<Runtime> {
        let uri = match self.domain.as_str() {
            STDIN => virsh.uri.clone().unwrap_or_default(),
            _ => virsh.actual_uri()?,
        };
        let is_session = uri.split('?').next().unwrap_or("").ends_with("/session");
        if !uri.contains(":///") && !uri.is_empty() && (is_session || !self.only_prints()) {
            bail!("{uri} is another machine: run this there, where the devices are");
        }
        if is_session {
            Runtime::session()
        } else {
            Ok(Runtime::system())
        }
    }

    fn load(&self, virsh: &Virsh) -> Result<Domains> {
        let first = load(virsh, &self.domain, true)?;
        let joined = metadata::daemons(&metadata::read(&first)?).into_iter();
        let groups = Vec::from_iter(joined.chain([self.selection.group()?]).flatten().unique());
        let mut before = vec![first];
        if !groups.is_empty() && self.domain != STDIN {
            let own = domain::uuid(&before[0])?;
            for uuid in virsh.persistent_domains()?.iter().filter(|it| **it != own) {
                let xml = virsh.definition(uuid, true)?;
                let entries = metadata::read(&xml).context(domain::name(&xml)?)?;
                if metadata::groups(&entries).any(|it| groups.contains(&it.name)) {
                    before.push(xml);
                }
            }
        }
        Ok(Domains {
            after: before.clone(),
            before,
            groups,
        })
    }

    pub fn attach(&self, virsh: &Virsh, spec: Option<&str>, emulator: &Emulator) -> Result<()> {
        let runtime = self.runtime(virsh)?;
        let mut domains = self.load(virsh)?;
        let named = self.selection.group()?;
        let added = match &named {
            None => self.selection.entries(spec, None)?,
            Some(name) => {
                let existing = group::find(&domains.before, name)?;
                let mut entries = self.selection.entries(spec, existing.as_ref())?;
                entries.extend(self.selection.new_input_records(existing.as_ref()));
                let new = Group {
                    name: name.clone(),
                    domains: Vec::new(),
                    driver_vm: self.selection.driver_vm()?,
                    entries,
                };
                existing
                    .into_iter()
                    .chain([new])
                    .map(Entry::Group)
                    .collect()
            }
        };
        let xml = &mut domains.after[0];
        domain::attach(xml, &added, emulator)?;
        let front_end = match check::emulator(xml) {
            Err(error) if self.only_prints() => {
                log::warn!("{error:#}: writing the options for a recent QEMU");
                guess_front_end(xml, emulator)?
            }
            result => result?,
        };
        domain::connect(xml, front_end, &runtime)?;
        if !self.only_prints() {
            check::daemons(xml)?;
        }
        if let Some(name) = &named {
            group::spread_settings(&mut domains.after, name)?;
        }
        if !self.only_prints()
            && runtime.is_system()
            && let Err(error) = apparmor::include_rules()
        {
            log::warn!("AppArmor may keep QEMU from its socket: {error:#}");
        }
        self.apply(virsh, domains)
    }

    pub fn detach(&self, virsh: &Virsh) -> Result<()> {
        let mut domains = self.load(virsh)?;
        let present = metadata::read(&domains.before[0])?;
        let named = self.selection.group()?;
        let existing = named.as_ref().and_then(|it| metadata::group(&present, it));
        let mut removed = self.selection.entries(None, existing)?;
        removed.extend(self.selection.input_records(existing));
        if let Some(name) = named.clone() {
            removed = vec![Entry::Group(Group {
                name,
                entries: removed,
                ..Group::default()
            })];
        }
        for absent in domain::absent(&present, &removed)
            .into_iter()
            .flat_map(describe)
        {
            log::warn!("{absent} is not attached: `vhost-devfile libvirt list` shows what is");
        }
        domain::detach(&mut domains.after[0], &removed)?;
        if let Some(group) = existing.filter(|_| self.selection.has_entries()) {
            group::spread_settings(&mut domains.after, &group.name)?;
        }
        self.apply(virsh, domains)
    }

    fn apply(&self, virsh: &Virsh, mut domains: Domains) -> Result<()> {
        // With XML from standard input, the other domains are unknown.
        if self.domain != STDIN {
            for name in &domains.groups {
                group::recount(&mut domains.after, name)?;
            }
        }
        let first = &domains.after[0];
        if self.only_prints() {
            return Ok(io::stdout().write_all(first.text().as_bytes())?);
        }
        ensure!(
            virsh.persistent_domains()?.contains(&domain::uuid(first)?),
            "{} is transient: give --print, and create it from that",
            domain::name(first)?
        );
        let pairs = || domains.before.iter().zip(&domains.after);
        for (_, after) in pairs().filter(|(before, after)| before != after) {
            virsh.define(after)?;
        }
        for (index, (before, after)) in pairs().enumerate() {
            let only = (index > 0).then_some(&domains.groups[..]);
            let report = self.update_running(virsh, after, before != after, only)?;
            if index == 0 || report != UNCHANGED {
                writeln!(io::stdout(), "{}: {report}", domain::name(after)?)?;
            }
        }
        Ok(())
    }

    /// Returns what to tell the user. A domain that the command does not name has `only` these
    /// groups updated, and is never restarted.
    fn update_running(
        &self,
        virsh: &Virsh,
        xml: &Xml,
        is_redefined: bool,
        only: Option<&[String]>,
    ) -> Result<String> {
        let uuid = &domain::uuid(xml)?;
        if !virsh.is_active(uuid)? {
            return Ok(match is_redefined {
                false => UNCHANGED,
                true if virsh.has_saved_state(uuid)? => SAVED,
                true => POSTPONED,
            }
            .into());
        }
        let runtime = match self.runtime(virsh) {
            Ok(runtime) => runtime,
            Err(error) => return Ok(format!("{POSTPONED}: {error:#}")),
        };
        let live = Live {
            virsh,
            runtime: &runtime,
            uuid,
            may_replug: self.replug,
        };
        let is_chosen = |group: &Option<String>| {
            only.is_none_or(|only| group.as_ref().is_some_and(|it| only.contains(it)))
        };
        let entries = metadata::read(xml)?;
        let mut outcome = live.update(&entries, is_chosen)?;
        let emulator = Setting::Emulator.get(&virsh.running(uuid)?)?;
        if only.is_none() && !entries.is_empty() && Setting::Emulator.get(xml)? != emulator {
            outcome
                .obstacles
                .push("it runs with another emulator".into());
        }
        Ok(if outcome.obstacles.is_empty() {
            match (outcome.has_new_disk, is_redefined || outcome.has_changed) {
                (true, _) => PLUGGED,
                (false, true) => "changed",
                (false, false) => UNCHANGED,
            }
            .into()
        } else if self.restart && only.is_none() && !outcome.has_stale_group {
            log::info!("waiting for {} to shut down", domain::name(xml)?);
            virsh.restart(uuid)?;
            "changed, and started again".into()
        } else {
            let why = outcome.obstacles.iter().unique().join("; ");
            format!("{POSTPONED}: {why}")
        })
    }
}

/// Rewrites the QEMU options of every domain that has ours, to suit this release and the domain's
/// emulator as it is now.
pub fn refresh(virsh: &Virsh) -> Result<()> {
    let refresh = |uuid: &String| {
        let before = virsh.definition(uuid, true)?;
        let sockets = command_line::sockets(&before)?;
        let Some(runtime) = sockets.first().and_then(|it| Runtime::of_socket(&it.1)) else {
            return Ok(());
        };
        // A clone names its original's sockets, and must not get the devices unasked.
        if sockets
            .iter()
            .any(|(group, socket)| runtime.socket(uuid, group.as_deref()) != *socket)
        {
            return Ok(());
        }
        let (name, mut after) = (domain::name(&before)?, before.clone());
        check::emulator(&before)
            .and_then(|front_end| domain::connect(&mut after, front_end, &runtime))
            .with_context(|| name.clone())?;
        if after != before {
            virsh.define(&after)?;
            writeln!(io::stdout(), "{name}: {POSTPONED}")?;
        }
        anyhow::Ok(())
    };
    // One broken domain must not hold up the others.
    let errors = virsh
        .persistent_domains()?
        .iter()
        .filter_map(|it| refresh(it).err())
        .map(|it| format!("{it:#}"))
        .join("; ");
    ensure!(errors.is_empty(), errors);
    Ok(())
}
